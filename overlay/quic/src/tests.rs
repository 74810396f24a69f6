//! The transport against itself, on loopback.

use banyan_base::cbor::MAX_FRAME_BYTES;
use banyan_overlay::PeerId;
use banyan_overlay::net::{Channel, CloseCause, MAX_DATAGRAM_BYTES, MAX_QUEUED_BYTES};
use bytes::Bytes;

use super::*;

const KEY: ClusterKey = ClusterKey([7; 32]);
const TIMEOUT: Duration = Duration::from_secs(30);

fn transport_at(address: &str, identity: u8, key: ClusterKey) -> Transport {
    let socket = UdpSocket::bind(address).unwrap();
    Transport::new(socket, &Identity([identity; 32]), key).unwrap()
}

fn transport(identity: u8) -> Transport {
    transport_at("127.0.0.1:0", identity, KEY)
}

async fn next(transport: &mut Transport) -> Event {
    timeout(TIMEOUT, transport.next())
        .await
        .expect("no event came")
}

async fn connected(transport: &mut Transport) -> (ConnectionId, PeerId, SocketAddr) {
    match next(transport).await {
        Event::Connected {
            connection,
            peer,
            address,
        } => (connection, peer, address),
        event => panic!("expected a connection, got {event:?}"),
    }
}

async fn frame(transport: &mut Transport) -> Bytes {
    match next(transport).await {
        Event::Frame(_, frame) => frame,
        event => panic!("expected a frame, got {event:?}"),
    }
}

async fn closed(transport: &mut Transport) -> (ConnectionId, CloseCause) {
    match next(transport).await {
        Event::Closed(id, cause) => (id, cause),
        event => panic!("expected a close, got {event:?}"),
    }
}

fn dial(from: &mut Transport, number: u64, to: SocketAddr) -> ConnectionId {
    let id = ConnectionId::Outgoing(number);
    from.handle(Command::Dial(id, Address::Socket(to)));
    id
}

/// Connects `a` to `b`, and returns the connection's id at each end.
async fn connect(
    a: &mut Transport,
    number: u64,
    b: &mut Transport,
) -> (ConnectionId, ConnectionId) {
    dial(a, number, b.address());
    (connected(a).await.0, connected(b).await.0)
}

fn cause_contains(cause: &CloseCause, words: &str) -> bool {
    matches!(cause, CloseCause::Other(text) if text.contains(words))
}

#[tokio::test]
async fn both_ends_learn_who_and_where_the_other_is() {
    let (mut a, mut b) = (transport(1), transport(2));
    let id = ConnectionId::Outgoing(5);
    a.handle(Command::Dial(
        id,
        Address::Named("localhost".into(), b.address().port()),
    ));
    assert_eq!(
        connected(&mut a).await,
        (id, Identity([2; 32]).peer(), b.address())
    );
    let (_, peer, address) = connected(&mut b).await;
    assert_eq!((peer, address), (Identity([1; 32]).peer(), a.address()));
}

#[tokio::test]
async fn an_agent_can_dial_itself() {
    let mut a = transport(1);
    let address = a.address();
    dial(&mut a, 0, address);
    for _ in 0..2 {
        assert_eq!(connected(&mut a).await.1, Identity([1; 32]).peer());
    }
}

#[tokio::test]
async fn every_channel_carries_its_longest_frame_both_ways() {
    let (mut a, mut b) = (transport(1), transport(2));
    let (at_a, at_b) = connect(&mut a, 0, &mut b).await;
    for (channel, length) in [
        (Channel::Datagram, MAX_DATAGRAM_BYTES),
        (Channel::Control, MAX_FRAME_BYTES),
        (Channel::Bulk, MAX_FRAME_BYTES),
    ] {
        let sent: Bytes = (0..length).map(|i| (i % 251) as u8).collect();
        a.handle(Command::Send(at_a, channel, sent.clone()));
        b.handle(Command::Send(at_b, channel, sent.clone()));
        assert!(
            frame(&mut b).await == sent && frame(&mut a).await == sent,
            "{channel:?}"
        );
    }
}

#[tokio::test]
async fn control_overtakes_bulk() {
    let (mut a, mut b) = (transport(1), transport(2));
    let (id, _) = connect(&mut a, 0, &mut b).await;
    for _ in 0..7 {
        a.handle(Command::Send(id, Channel::Bulk, vec![0; 1 << 20].into()));
    }
    frame(&mut b).await;
    a.handle(Command::Send(id, Channel::Control, "urgent".into()));
    let mut before = 0;
    while frame(&mut b).await != "urgent" {
        before += 1;
    }
    assert!(before < 4, "{before} bulk frames came first");
}

#[tokio::test]
async fn frames_sent_before_a_close_arrive_in_order() {
    let (mut a, mut b) = (transport(1), transport(2));
    let (at_a, at_b) = connect(&mut a, 0, &mut b).await;
    for number in 0..5000 {
        a.handle(Command::Send(
            at_a,
            Channel::Control,
            number.to_string().into(),
        ));
    }
    a.handle(Command::Close(at_a));
    b.handle(Command::Send(at_b, Channel::Control, "too late".into()));
    for number in 0..5000 {
        assert_eq!(frame(&mut b).await, number.to_string());
    }
    assert_eq!(closed(&mut b).await.0, at_b);
    // The end that closed gets no event for that, so its next event is the new connection.
    connect(&mut a, 1, &mut b).await;
}

#[tokio::test]
async fn closing_the_transport_delivers_last_frames_and_tells_peers() {
    let (mut a, mut b) = (transport(1), transport(2));
    let (at_a, at_b) = connect(&mut a, 0, &mut b).await;
    a.handle(Command::Send(at_a, Channel::Control, "goodbye".into()));
    a.close().await;
    assert_eq!(frame(&mut b).await, "goodbye");
    assert_eq!(closed(&mut b).await.0, at_b);
}

#[tokio::test]
async fn a_wrong_key_is_named_to_the_dialler_and_hidden_from_the_protocols() {
    let (mut a, mut b) = (transport(1), transport(2));
    let mut stranger = transport_at("127.0.0.1:0", 3, ClusterKey([8; 32]));
    let id = dial(&mut stranger, 0, b.address());
    assert_eq!(closed(&mut stranger).await, (id, CloseCause::WrongKey));
    let id = dial(&mut b, 0, stranger.address());
    assert_eq!(closed(&mut b).await, (id, CloseCause::WrongKey));
    dial(&mut a, 0, b.address());
    assert_eq!(connected(&mut b).await.1, Identity([1; 32]).peer());
    assert!(stranger.try_next().is_none());
}

#[tokio::test]
async fn a_listener_that_echoes_the_proof_is_not_believed() {
    let mut a = transport(1);
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    let echo = endpoint::open(socket, &Identity([2; 32])).unwrap();
    let id = dial(&mut a, 0, echo.local_addr().unwrap());
    let connection = echo.accept().await.unwrap().await.unwrap();
    let (mut send, mut receive) = connection.accept_bi().await.unwrap();
    let mut proof = [0; 32];
    receive.read_exact(&mut proof).await.unwrap();
    send.write_all(&proof).await.unwrap();
    assert_eq!(closed(&mut a).await, (id, CloseCause::WrongKey));
}

#[tokio::test]
async fn an_oversized_frame_closes_only_its_connection() {
    let (mut a, mut b) = (transport(1), transport(2));
    let (healthy, _) = connect(&mut a, 0, &mut b).await;
    for (number, channel) in [(1, Channel::Control), (2, Channel::Bulk)] {
        let (at_a, at_b) = connect(&mut a, number, &mut b).await;
        a.handle(Command::Send(
            at_a,
            channel,
            vec![0; MAX_FRAME_BYTES + 1].into(),
        ));
        let (id, cause) = closed(&mut b).await;
        assert!(
            id == at_b && cause_contains(&cause, "exceeds the limit"),
            "{cause:?}"
        );
        assert_eq!(closed(&mut a).await.0, at_a);
    }
    a.handle(Command::Send(
        healthy,
        Channel::Control,
        "still here".into(),
    ));
    assert_eq!(frame(&mut b).await, "still here");
}

#[tokio::test]
async fn packets_that_are_not_quic_are_ignored() {
    let (mut a, mut b) = (transport(1), transport(2));
    let (id, _) = connect(&mut a, 0, &mut b).await;
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..50 {
        let mut packet = vec![0; random.usize(..1400)];
        random.fill(&mut packet);
        socket.send_to(&packet, b.address()).unwrap();
    }
    a.handle(Command::Send(id, Channel::Control, "still here".into()));
    assert_eq!(frame(&mut b).await, "still here");
}

#[tokio::test]
async fn a_full_bulk_channel_drops_and_a_full_control_channel_closes() {
    const FRAME_BYTES: usize = 1_000_000;
    let fitting = MAX_QUEUED_BYTES / FRAME_BYTES;
    let (mut a, mut b) = (transport(1), transport(2));
    let (id, _) = connect(&mut a, 0, &mut b).await;
    let mut flood = |channel| {
        for _ in 0..2 * fitting {
            a.handle(Command::Send(id, channel, vec![0; FRAME_BYTES].into()));
        }
        a.handle(Command::Send(id, channel, "last".into()));
    };
    flood(Channel::Bulk);
    for _ in 0..fitting {
        assert_eq!(frame(&mut b).await.len(), FRAME_BYTES);
    }
    assert!(frame(&mut b).await == "last");
    flood(Channel::Control);
    assert!(cause_contains(&closed(&mut a).await.1, "too much waited"));
}

#[tokio::test]
async fn a_dial_into_silence_fails_unless_it_was_called_off() {
    let mut a = transport(1);
    let silent = UdpSocket::bind("127.0.0.1:0").unwrap();
    let called_off = dial(&mut a, 0, silent.local_addr().unwrap());
    let id = dial(&mut a, 1, silent.local_addr().unwrap());
    a.handle(Command::Close(called_off));
    assert_eq!(
        closed(&mut a).await,
        (id, CloseCause::Other("no answer".into()))
    );
    assert!(a.try_next().is_none());
}

#[test]
fn a_restarted_agent_resets_the_connections_of_its_former_self() {
    let runtime = || {
        tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .unwrap()
    };
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    let start = || Transport::new(socket.try_clone().unwrap(), &Identity([2; 32]), KEY).unwrap();
    let (here, doomed) = (runtime(), runtime());
    let mut a = here.block_on(async { transport(1) });
    let (crash, crashed) = tokio::sync::oneshot::channel::<()>();
    let id = std::thread::scope(|scope| {
        scope.spawn(|| {
            // This runtime is never run again, so like a crashed agent it sends no closing packets.
            doomed.block_on(async {
                let b = start();
                crashed.await.unwrap();
                std::mem::forget(b);
            });
        });
        here.block_on(async {
            let id = dial(&mut a, 0, socket.local_addr().unwrap());
            connected(&mut a).await;
            crash.send(()).unwrap();
            id
        })
    });
    here.block_on(async {
        let _b = start();
        a.handle(Command::Send(id, Channel::Control, vec![0; 100].into()));
        assert!(cause_contains(&closed(&mut a).await.1, "reset"));
    });
}

#[tokio::test]
async fn another_instance_connects_only_with_a_key_that_is_expected() {
    let (mut a, mut b) = (
        transport_at("127.0.0.1:0", 1, ClusterKey([8; 32])),
        transport(2),
    );
    let (expected, id) = (LinkKey([1; 32]), ConnectionId::ToLink(9));
    b.handle(Command::ExpectLinks(vec![LinkKey([0; 32]), expected]));
    for (number, key) in [(0, LinkKey([2; 32])), (1, LinkKey(KEY.0))] {
        a.handle(Command::DialLink(
            ConnectionId::ToLink(number),
            b.address(),
            key,
        ));
        assert_eq!(closed(&mut a).await.1, CloseCause::WrongKey);
    }
    a.handle(Command::DialLink(id, b.address(), expected));
    assert!(
        matches!(next(&mut a).await, Event::LinkConnected(connected_id, _, key) if (connected_id, key) == (id, expected))
    );
    assert!(
        matches!(next(&mut b).await, Event::LinkConnected(ConnectionId::FromLink(_), _, key) if key == expected)
    );

    b.handle(Command::DropLinks);
    assert_eq!(closed(&mut a).await.0, id);
    a.handle(Command::DialLink(
        ConnectionId::ToLink(10),
        b.address(),
        expected,
    ));
    assert_eq!(closed(&mut a).await.0, ConnectionId::ToLink(10));
}

#[tokio::test]
async fn the_key_of_a_link_is_no_cluster_key() {
    let (mut a, mut b) = (
        transport_at("127.0.0.1:0", 1, ClusterKey([1; 32])),
        transport(2),
    );
    b.handle(Command::ExpectLinks(vec![LinkKey([1; 32])]));
    let id = dial(&mut a, 0, b.address());
    assert_eq!(closed(&mut a).await, (id, CloseCause::WrongKey));
}
