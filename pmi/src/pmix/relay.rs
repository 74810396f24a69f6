//! The port that tasks were told of. libpmix cannot take over a socket, so bytes are copied.

use std::io::{self, ErrorKind, Read};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use bstr::ByteSlice;

const STACK_BYTES: usize = 128 << 10;
/// A client names its job within this many bytes, and this soon.
const GREETING_BYTES: usize = 4 << 10;
const GREETING_TIMEOUT: Duration = Duration::from_secs(5);

/// Joins each connection to a new one to `server`, until that fails.
pub fn relay(listener: &TcpListener, server: SocketAddr) -> io::Error {
    loop {
        if let Err(error) = accept(listener).and_then(|task| join(task, server)) {
            return error;
        }
    }
}

fn accept(listener: &TcpListener) -> io::Result<TcpStream> {
    loop {
        match listener.accept() {
            Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
            outcome => return outcome.map(|(stream, _)| stream),
        }
    }
}

fn join(task: TcpStream, server: SocketAddr) -> io::Result<()> {
    let (task, server) = (Arc::new(task), Arc::new(TcpStream::connect(server)?));
    for (from, to) in [(task.clone(), server.clone()), (server, task)] {
        to.set_nodelay(true)?;
        let copy = move || {
            // However this ends, the other side learns of it as the end of the stream.
            let _ = io::copy(&mut &*from, &mut &*to);
            let _ = to.shutdown(Shutdown::Write);
        };
        thread::Builder::new().stack_size(STACK_BYTES).spawn(copy)?;
    }
    Ok(())
}

/// Waits for a client of the job `name`, and gives its connection. Any other is closed.
pub fn await_task(listener: &TcpListener, name: &str) -> io::Result<TcpStream> {
    loop {
        let mut stream = accept(listener)?;
        stream.set_read_timeout(Some(GREETING_TIMEOUT))?;
        let (mut greeting, mut length) = ([0; GREETING_BYTES], 0);
        while let Ok(count @ 1..) = stream.read(&mut greeting[length..]) {
            length += count;
            if greeting[..length].contains_str(name) {
                return Ok(stream);
            }
        }
    }
}
