//! Who may join a running instance, and under which name.

use std::net::UdpSocket;

use banyan_base::cbor::MAX_FRAME_BYTES;
use banyan_overlay::net::{Address, Channel, Command, ConnectionId, Event};
use banyan_quic::{ClusterKey, Identity, Transport};
use banyan_tests::{Cluster, RunCaptured, WAIT_TIMEOUT, free_address, wait_until};

#[test]
fn a_new_name_joins_and_takes_jobs() {
    let mut cluster = Cluster::up(3);
    let node = cluster.add_node();
    cluster.start_agent(node);
    cluster.await_up(4);
    assert_eq!(cluster.run("run -w n3 printenv BANYAN_NODE").ok(), "n3\n");
}

#[test]
fn an_empty_disk_takes_its_name_over_at_the_old_address_or_a_new_one() {
    let mut cluster = Cluster::up(5);
    for (node, moves) in [(1, false), (3, false), (4, true)] {
        cluster.crash(&[node]);
        cluster.wipe(node);
        if moves {
            cluster.move_to_new_port(node);
        }
        cluster.start_agent(node);
        wait_until("the new agent to be listed", || {
            cluster.node(node)["pid"] == cluster.pid(node)
        });
        cluster.await_up(5);
        assert_eq!(cluster.run(&format!("run -w n{node} echo hi")).ok(), "hi\n");
    }
    assert_eq!(cluster.list("nodes").len(), 5);
}

#[test]
fn the_name_of_a_live_agent_is_refused() {
    let cluster = Cluster::up(4);
    let (address, join) = (free_address(), cluster.join_list());
    let duplicate = cluster.run(&format!(
        "agent --key key --name n3 --listen {address} --join {join} --state-dir twin"
    ));
    let stderr = duplicate.exits(1).stderr;
    assert!(stderr.lines().last().unwrap().contains("n3"), "{stderr}");
    assert_eq!(cluster.node(3)["pid"], cluster.pid(3));
}

#[test]
fn two_instances_with_one_key_never_merge() {
    let ours = Cluster::up(3);
    let mut theirs = Cluster::plan(1).prepare();
    theirs.write("key", ours.read("key"));
    theirs.start_agent(0);
    theirs.await_up(1);
    theirs.run("kvs put owner them").ok();
    ours.run("kvs put owner us").ok();
    theirs.terminate(0);

    let (address, join) = (theirs.address(0), ours.join_list());
    let arguments =
        format!("agent --key key --name n0 --listen {address} --join {join} --state-dir n0");
    let misdirected = theirs.banyan(&arguments).start();
    misdirected.await_stderr("belongs to instance");
    assert_eq!(theirs.run("kvs get owner").ok(), "them");
    assert_eq!(ours.run("kvs get owner").ok(), "us");
    assert_eq!(
        (ours.list("nodes").len(), theirs.list("nodes").len()),
        (3, 1)
    );
    assert_eq!(ours.node(0)["pid"], ours.pid(0));
}

#[tokio::test]
async fn a_bad_frame_from_a_holder_of_the_key_closes_only_its_connection() {
    let mut cluster = Cluster::plan(3).prepare();
    cluster.write("key", "07".repeat(32));
    (0..3).for_each(|node| cluster.start_agent(node));
    cluster.await_up(3);
    let socket = UdpSocket::bind(free_address()).unwrap();
    let mut peer = Transport::new(socket, &Identity([1; 32]), ClusterKey([7; 32])).unwrap();
    let cases = [
        (0, Channel::Control, b"not CBOR".to_vec(), "malformed frame"),
        (1, Channel::Datagram, vec![0x81; 1000], "malformed frame"),
        (
            2,
            Channel::Bulk,
            vec![0; MAX_FRAME_BYTES + 1],
            "exceeds the limit",
        ),
    ];
    for (node, channel, frame, complaint) in cases {
        let id = ConnectionId::Outgoing(node as u64);
        peer.handle(Command::Dial(id, Address::Socket(cluster.address(node))));
        loop {
            match tokio::time::timeout(WAIT_TIMEOUT, peer.next())
                .await
                .unwrap()
            {
                Event::Connected { .. } => {
                    peer.handle(Command::Send(id, channel, frame.clone().into()))
                }
                Event::Frame(..) | Event::LinkConnected(..) => {}
                Event::Closed(..) => break,
            }
        }
        assert!(
            cluster.log(node).contains(complaint),
            "n{node}: {}",
            cluster.log(node)
        );
    }
    assert_eq!(cluster.run("run -N 3 echo hi").ok(), "hi\n".repeat(3));
}
