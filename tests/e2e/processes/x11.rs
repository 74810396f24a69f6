//! `--x11`, against a socket that stands in for the user's X server.

use std::io::{Read, Write};
use std::net::TcpListener;

use banyan_tests::{Cluster, RunCaptured};

/// Greets the display as an X client does, first with a wrong cookie, and prints each answer. Meanwhile it holds
/// more idle connections than the display takes, of which the oldest must have given way.
const CLIENT: &str = r#"
import os, select, socket, struct, subprocess
host, number = os.environ["DISPLAY"].split(":")
cookie = bytes.fromhex(subprocess.check_output(["xauth", "list"], text=True).split()[-1])
address = (host, 6000 + int(float(number)))
idle = [socket.create_connection(address) for _ in range(300)]
for sent in [bytes(16), cookie]:
    server = socket.create_connection(address)
    server.sendall(struct.pack("<cxHHHHxx", b"l", 11, 0, 18, 16) + b"MIT-MAGIC-COOKIE-1\0\0" + sent)
    print(server.makefile().read())
closed = select.select(idle, [], [], 0)[0]
print(idle[0] in closed, idle[100] in closed)
"#;

#[test]
fn only_the_jobs_cookie_reaches_the_display_and_becomes_the_real_one() {
    let cluster = Cluster::up(1);
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let number = server.local_addr().unwrap().port() - 6000;
    let real = "41".repeat(16);
    cluster
        .shell(&format!("xauth -f real add unix:{number} . {real}"))
        .exits(0);
    cluster.write("client.py", CLIENT);
    let greeting = std::thread::spawn(move || {
        let (mut stream, mut greeting) = (server.accept().unwrap().0, [0; 48]);
        stream.read_exact(&mut greeting).unwrap();
        stream.write_all(b"welcome").unwrap();
        greeting
    });
    let mut run = cluster.banyan("run --x11 python3 client.py");
    run.env("DISPLAY", format!("localhost:{number}.0"))
        .env("XAUTHORITY", cluster.path("real"))
        .env("HOME", cluster.directory());
    assert_eq!(run.run().ok(), "\nwelcome\nTrue False\n");
    assert_eq!(greeting.join().unwrap()[32..], [0x41; 16]);
    assert!(!cluster.shell("ls -a").ok().contains(".Xauthority"));
    run.env_remove("DISPLAY")
        .run()
        .fails(1, &["--x11", "DISPLAY"]);
}
