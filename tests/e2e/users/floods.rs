//! One user who takes all that the agent gives.

use std::process::Stdio;

use banyan_tests::RunCaptured;

use super::{ADA, BOB, multi_user_cluster};

/// Opens connections until it is refused, and then asks on all of them without pause. The frame is
/// the CBOR of a call for the nodes, with a new id each time.
const FLOOD: &str = r#"
import itertools, os, socket, struct
def text(word): return bytes([0x60 + len(word)]) + word.encode()
def call(serial):
    body = b'\xa1' + text('Call') + b'\xa3' + text('id') + b'\x82\x01\x1b' + struct.pack('>Q', serial) + text('since') + b'\x00'
    body += text('request') + b'\xa1' + text('Query') + b'\xa1' + text('Nodes') + b'\xa1' + text('from') + b'\x00'
    return struct.pack('>I', len(body)) + body
held = []
while True:
    held.append(socket.socket(socket.AF_UNIX))
    held[-1].connect(os.environ['BANYAN_SOCKET'])
    if b'Refusal' in held[-1].recv(4096): break
held.pop()
held[0].sendall(call(0))
assert b'n0' in held[0].recv(4096)
print('holding', len(held), flush=True)
for serial, each in zip(itertools.count(1), itertools.cycle(held)):
    each.sendall(call(serial))
"#;

#[test]
fn a_flood_of_connections_and_requests_locks_nobody_else_out() {
    let Some(cluster) = multi_user_cluster(1) else {
        return;
    };
    let mut flood = ADA.command(&cluster, "/usr/bin/python3");
    let mut flood = flood.args(["-c", FLOOD]).stdin(Stdio::null()).start();
    flood.await_stdout("holding", 1);
    ADA.run(&cluster, "nodes").fails(1, &["your limit of"]);
    for _ in 0..5 {
        assert_eq!(BOB.run(&cluster, "run id -u").ok(), "61002\n");
    }
    cluster.run("drain n0").ok();
    assert!(!flood.has_exited(), "{}", flood.stderr());
    flood.signal(banyan_tests::Signal::SIGKILL);
    banyan_tests::wait_until("the places to be free", || {
        ADA.run(&cluster, "nodes").status == 0
    });
}
