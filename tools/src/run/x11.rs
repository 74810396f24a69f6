//! `--x11`: forwards the X connections of a job to the user's display.
//!
//! The client poses as an X display on its address in the cluster, as sshd does. The job gets a cookie of its
//! own, through a file in the user's home directory. The client checks that cookie, and replaces it with the
//! real one, so the real one never leaves this host.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use banyan_api::Client;
use banyan_jobspec::FORWARDS_X11;
use banyan_sched::{Process, value_of};
use tempfile::NamedTempFile;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, copy_bidirectional};
use tokio::net::{TcpListener, TcpSocket, TcpStream, UnixStream};
use tokio::task::{AbortHandle, JoinSet, yield_now};
use tokio::time::{sleep, timeout};

use crate::failure::{Context, Failure, Outcome};

/// Display N listens on this port plus N.
const FIRST_PORT: u16 = 6000;
/// The display numbers that are tried. Lower ones are left to real servers and to sshd.
const DISPLAYS: std::ops::Range<u16> = 100..1000;
/// The only kind of authorisation that is forwarded.
const COOKIE_KIND: &[u8] = b"MIT-MAGIC-COOKIE-1";
/// In an authority file, the address family that matches every host.
const ANY_HOST: u16 = u16::MAX;
/// The size of the fixed part of a connection's first message.
const HEADER_BYTES: usize = 12;
/// How long a new connection has to present the cookie.
const GREETING_TIMEOUT: Duration = Duration::from_secs(5);
/// The most connections at a time, which is as many as an X server takes by default. As many again may have
/// yet to present the cookie.
const MAX_CONNECTIONS: usize = 256;
/// How many connections the kernel queues. With a short queue, a burst would make it drop the job's.
const BACKLOG: u32 = 4096;
/// The pause after a failure to accept a connection, such as for lack of descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Forwards connections until it is dropped.
pub struct Forwarding {
    _listener: JoinSet<()>,
    _authority_file: NamedTempFile,
}

/// Where an X server listens.
#[derive(Debug, PartialEq)]
enum Server {
    Local(PathBuf),
    Remote(String, u16),
}

/// The user's display, and the cookies on both sides of the forwarding.
struct Display {
    server: Server,
    /// Empty if the display needs no cookie.
    real_cookie: Vec<u8>,
    job_cookie: [u8; 16],
}

/// If the job has `--x11`, starts to forward, and points the job's `DISPLAY` at this process.
pub async fn forward(client: &mut Client, process: &mut Process) -> Outcome<Option<Forwarding>> {
    if value_of(&process.variables, FORWARDS_X11).is_none() {
        return Ok(None);
    }
    let name = std::env::var("DISPLAY").unwrap_or_default();
    let (server, screen) = parse_display(&name).ok_or_else(|| {
        Failure::new(format!(
            "--x11 needs a display, but DISPLAY is {name:?}; log in with ssh -X"
        ))
    })?;
    let mut job_cookie = [0; 16];
    getrandom::fill(&mut job_cookie)?;
    let address = cluster_address(client).await?;
    let (listener, number) = listen(address).cannot("open a port for --x11")?;
    let file =
        write_authority(number, &job_cookie).cannot("write the cookie for --x11 to $HOME")?;
    let path = file.path().as_os_str().as_encoded_bytes();
    process.variables.extend([
        (
            "DISPLAY".into(),
            format!("{address}:{number}{screen}").into(),
        ),
        ("XAUTHORITY".into(), path.into()),
    ]);
    let display = Display {
        server,
        real_cookie: real_cookie(&name).unwrap_or_default(),
        job_cookie,
    };
    let mut tasks = JoinSet::new();
    tasks.spawn(serve(listener, Arc::new(display)));
    Ok(Some(Forwarding {
        _listener: tasks,
        _authority_file: file,
    }))
}

/// Splits `[HOST]:NUMBER[.SCREEN]` into the server and the `.SCREEN`.
fn parse_display(name: &str) -> Option<(Server, &str)> {
    let (host, rest) = name.rsplit_once(':')?;
    let (number, screen) = rest.split_at(rest.find('.').unwrap_or(rest.len()));
    let number: u16 = number.parse().ok()?;
    let server = match host {
        "" | "unix" => Server::Local(format!("/tmp/.X11-unix/X{number}").into()),
        host => Server::Remote(host.into(), FIRST_PORT.checked_add(number)?),
    };
    Some((server, screen))
}

/// The address from which this host reaches the instance's nodes.
async fn cluster_address(client: &mut Client) -> Outcome<IpAddr> {
    let nodes = client.nodes().await?;
    let node = nodes
        .iter()
        .find_map(|node| node.address.parse::<SocketAddr>().ok());
    let node =
        node.ok_or_else(|| Failure::new("--x11 needs the address of a node, and none is known"))?;
    let any: IpAddr = match node {
        SocketAddr::V4(_) => [0_u8; 4].into(),
        SocketAddr::V6(_) => [0_u8; 16].into(),
    };
    // Connecting a UDP socket sends nothing, but makes the kernel choose a route.
    let socket = UdpSocket::bind((any, 0))?;
    socket.connect(node).cannot("find a route to the nodes")?;
    Ok(socket.local_addr()?.ip())
}

/// Listens as the first free display, and returns its number too.
fn listen(address: IpAddr) -> io::Result<(TcpListener, u16)> {
    for number in DISPLAYS {
        let socket = match address {
            IpAddr::V4(_) => TcpSocket::new_v4()?,
            IpAddr::V6(_) => TcpSocket::new_v6()?,
        };
        socket.set_reuseaddr(true)?;
        let bound = socket.bind((address, FIRST_PORT + number).into());
        match bound.and_then(|()| socket.listen(BACKLOG)) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
            result => return Ok((result?, number)),
        }
    }
    Err(io::ErrorKind::AddrInUse.into())
}

/// Writes an authority file that only the user can read, and that has the job's cookie for this display.
fn write_authority(number: u16, cookie: &[u8]) -> io::Result<NamedTempFile> {
    let home = std::env::home_dir().ok_or(io::ErrorKind::NotFound)?;
    let mut file = NamedTempFile::with_prefix_in(".Xauthority-banyan-", home)?;
    let mut entry = ANY_HOST.to_be_bytes().to_vec();
    for field in [b"", number.to_string().as_bytes(), COOKIE_KIND, cookie] {
        entry.extend((field.len() as u16).to_be_bytes());
        entry.extend(field);
    }
    file.write_all(&entry)?;
    // Other nodes read the file through a network file system while it is still open here.
    file.as_file().sync_all()?;
    Ok(file)
}

/// Asks `xauth` for the cookie of the user's display.
fn real_cookie(display: &str) -> Option<Vec<u8>> {
    // sshd files the cookie of `localhost:N` under the local socket.
    let name = display
        .strip_prefix("localhost:")
        .map(|rest| format!("unix:{rest}"));
    let mut xauth = Command::new("xauth");
    xauth.arg("list").arg(name.as_deref().unwrap_or(display));
    let listed = String::from_utf8(xauth.stdin(Stdio::null()).output().ok()?.stdout).ok()?;
    let mut words = listed.split_whitespace();
    words.find(|word| word.as_bytes() == COOKIE_KIND)?;
    data_encoding::HEXLOWER_PERMISSIVE
        .decode(words.next()?.as_bytes())
        .ok()
}

/// Accepts connections for ever. Anybody can connect, so those that have yet to present the cookie are limited
/// apart from the others, and a new one displaces the oldest. Otherwise idle ones could keep the job out.
async fn serve(listener: TcpListener, display: Arc<Display>) {
    let (mut greetings, mut relays) = (JoinSet::new(), JoinSet::new());
    let mut newcomers = VecDeque::<AbortHandle>::new();
    loop {
        // The order keeps a flood of connections from delaying those that have their cookie.
        tokio::select! {
            biased;
            // The job's program reports a connection that has failed.
            Some(_) = relays.join_next() => {}
            Some(greeted) = greetings.join_next() => {
                if let Ok(Ok((stream, greeting))) = greeted && relays.len() < MAX_CONNECTIONS {
                    relays.spawn(relay(stream, greeting, display.clone()));
                }
            }
            accepted = listener.accept() => match accepted {
                Ok((stream, _)) => {
                    newcomers.retain(|task| !task.is_finished());
                    if newcomers.len() >= MAX_CONNECTIONS && let Some(oldest) = newcomers.pop_front() {
                        oldest.abort();
                    }
                    newcomers.push_back(greetings.spawn(await_cookie(stream, display.clone())));
                    // Lets an aborted task close its connection, and a new one read what has arrived.
                    yield_now().await;
                }
                Err(_) => sleep(ACCEPT_PAUSE).await,
            },
        }
    }
}

/// Returns the connection and its first message for the server, if it presents the job's cookie in time.
async fn await_cookie(
    mut stream: TcpStream,
    display: Arc<Display>,
) -> io::Result<(TcpStream, Vec<u8>)> {
    let greeting = timeout(GREETING_TIMEOUT, replace_cookie(&mut stream, &display)).await??;
    Ok((stream, greeting))
}

async fn relay(stream: TcpStream, greeting: Vec<u8>, display: Arc<Display>) -> io::Result<()> {
    stream.set_nodelay(true)?;
    match &display.server {
        Server::Local(path) => join(stream, UnixStream::connect(path).await?, &greeting).await,
        Server::Remote(host, port) => {
            let server = TcpStream::connect((&**host, *port)).await?;
            server.set_nodelay(true)?;
            join(stream, server, &greeting).await
        }
    }
}

async fn join(
    mut stream: TcpStream,
    mut server: impl AsyncRead + AsyncWrite + Unpin,
    greeting: &[u8],
) -> io::Result<()> {
    server.write_all(greeting).await?;
    copy_bidirectional(&mut stream, &mut server).await.map(drop)
}

/// Reads a connection's first message, and returns it with the real cookie in place of the job's.
async fn replace_cookie(stream: &mut TcpStream, display: &Display) -> io::Result<Vec<u8>> {
    let mut header = [0; HEADER_BYTES];
    stream.read_exact(&mut header).await?;
    let expected = greeting(header, &display.job_cookie);
    let mut received = vec![0; expected.len()];
    received[..HEADER_BYTES].copy_from_slice(&header);
    stream.read_exact(&mut received[HEADER_BYTES..]).await?;
    // Hashes are compared in constant time.
    match blake3::hash(&received) == blake3::hash(&expected) {
        true => Ok(greeting(header, &display.real_cookie)),
        false => Err(io::ErrorKind::PermissionDenied.into()),
    }
}

/// The first message of a client that sends this `header` and `cookie`. The header's first byte gives the
/// byte order, and its bytes 6 to 9 the lengths of the cookie's kind and value.
fn greeting(header: [u8; HEADER_BYTES], cookie: &[u8]) -> Vec<u8> {
    let kind = if cookie.is_empty() { b"" } else { COOKIE_KIND };
    let mut message = header.to_vec();
    for (offset, field) in [(6, kind), (8, cookie)] {
        let length = match header[0] {
            b'B' => (field.len() as u16).to_be_bytes(),
            _ => (field.len() as u16).to_le_bytes(),
        };
        message[offset..offset + 2].copy_from_slice(&length);
        message.extend(field);
        message.resize(message.len().next_multiple_of(4), 0);
    }
    message
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_display_is_a_socket_or_a_port() {
        let local = Server::Local("/tmp/.X11-unix/X1".into());
        assert_eq!(parse_display(":1"), Some((local, "")));
        let remote = Server::Remote("localhost".into(), 6010);
        assert_eq!(parse_display("localhost:10.0"), Some((remote, ".0")));
        for name in ["", "host", "host:x", "host:65535"] {
            assert_eq!(parse_display(name), None, "{name}");
        }
    }
}
