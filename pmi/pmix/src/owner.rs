//! Finds out which user owns the other end of a TCP connection within this machine. libpmix believes the uid
//! that a client sends, so the kernel is asked instead.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4, TcpListener, TcpStream};

use nix::sys::socket::{AddressFamily, SockFlag, SockProtocol, SockType, socket};

/// From `linux/sock_diag.h` and `linux/inet_diag.h`. Offsets count from the netlink header.
const SOCK_DIAG_BY_FAMILY: u16 = 20;
const REQUEST_BYTES: u32 = 72;
const STATE_OFFSET: usize = 17;
const UID_OFFSET: usize = 80;
const INODE_OFFSET: usize = 84;
const LISTENING: u8 = 10;

/// The kernel's table of TCP sockets.
pub enum SocketTable {
    Netlink(File),
    /// `/proc/net/tcp`, which is slower, for a kernel without `tcp_diag`.
    Proc,
}

#[derive(Debug, PartialEq)]
struct Socket {
    state: u8,
    uid: u32,
    /// The inode number is 0 once no process has the socket open. The kernel may then report root as the
    /// socket's owner.
    inode: u32,
}

impl SocketTable {
    /// Uses netlink if a test query finds `listener`, and otherwise `/proc`.
    pub fn open(listener: &TcpListener) -> io::Result<Self> {
        let (local, nowhere) = (v4(listener.local_addr()?)?, Ipv4Addr::UNSPECIFIED);
        let (kind, protocol) = (SockType::Datagram, SockProtocol::NetlinkSockDiag);
        let flags = SockFlag::SOCK_CLOEXEC;
        let netlink = socket(AddressFamily::Netlink, kind, flags, protocol);
        let netlink = netlink.ok().map(|socket| Self::Netlink(socket.into()));
        let works = |socket_table: &Self| {
            let found = socket_table.find(local, SocketAddrV4::new(nowhere, 0));
            found.is_ok_and(|found| found.is_some())
        };
        Ok(netlink.filter(works).unwrap_or(Self::Proc))
    }

    /// The uid that owns the other end of `stream`, or `None` if that end is closed.
    pub fn owner_of_peer(&self, stream: &TcpStream) -> io::Result<Option<u32>> {
        let Ok(peer) = stream.peer_addr() else {
            return Ok(None);
        };
        let found = self.find(v4(peer)?, v4(stream.local_addr()?)?)?;
        // If the connection has been reset meanwhile, another socket may have the peer's address.
        let is_peer = |socket: &Socket| {
            socket.state != LISTENING && socket.inode != 0 && stream.peer_addr().is_ok()
        };
        Ok(found.filter(is_peer).map(|socket| socket.uid))
    }

    fn find(&self, local: SocketAddrV4, remote: SocketAddrV4) -> io::Result<Option<Socket>> {
        match self {
            Self::Netlink(netlink) => query_netlink(netlink, local, remote),
            Self::Proc => search_proc(local, remote),
        }
    }
}

fn v4(address: SocketAddr) -> io::Result<SocketAddrV4> {
    match address {
        SocketAddr::V4(address) => Ok(address),
        SocketAddr::V6(_) => Err(io::ErrorKind::Unsupported.into()),
    }
}

fn query_netlink(
    mut netlink: &File,
    local: SocketAddrV4,
    remote: SocketAddrV4,
) -> io::Result<Option<Socket>> {
    let request = [
        // The header: length, type, flags, and no sequence number or port.
        &REQUEST_BYTES.to_ne_bytes()[..],
        &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
        &(libc::NLM_F_REQUEST as u16).to_ne_bytes(),
        &[0; 8],
        // TCP over IPv4, in any state.
        &[libc::AF_INET as u8, libc::IPPROTO_TCP as u8, 0, 0],
        &[0xff; 4],
        &local.port().to_be_bytes(),
        &remote.port().to_be_bytes(),
        &local.ip().octets(),
        &[0; 12],
        &remote.ip().octets(),
        &[0; 12],
        // No interface, and no cookie.
        &[0; 4],
        &[0xff; 8],
    ];
    netlink.write_all(&request.concat())?;
    let mut reply = [0; 512];
    let length = netlink.read(&mut reply)?;
    let word = |offset: usize| u32::from_ne_bytes(std::array::from_fn(|byte| reply[offset + byte]));
    if reply[4..6] == SOCK_DIAG_BY_FAMILY.to_ne_bytes() && length >= INODE_OFFSET + 4 {
        let (state, uid, inode) = (reply[STATE_OFFSET], word(UID_OFFSET), word(INODE_OFFSET));
        return Ok(Some(Socket { state, uid, inode }));
    }
    match word(size_of::<libc::nlmsghdr>()).wrapping_neg() as i32 {
        libc::ENOENT => Ok(None),
        errno => Err(io::Error::from_raw_os_error(errno)),
    }
}

fn search_proc(local: SocketAddrV4, remote: SocketAddrV4) -> io::Result<Option<Socket>> {
    let wanted = [local, remote].map(|address| {
        let ip = u32::from_ne_bytes(address.ip().octets());
        format!("{ip:08X}:{:04X}", address.port())
    });
    let parse = |line: &str| {
        let fields = Vec::from_iter(line.split_ascii_whitespace());
        (fields.get(1..3)? == wanted).then_some(Socket {
            state: u8::from_str_radix(fields.get(3)?, 16).ok()?,
            uid: fields.get(7)?.parse().ok()?,
            inode: fields.get(9)?.parse().ok()?,
        })
    };
    for line in BufReader::new(File::open("/proc/net/tcp")?).lines() {
        if let Some(socket) = parse(&line?) {
            return Ok(Some(socket));
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_tables_know_the_owner_of_a_peer_until_it_closes() {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let own = nix::unistd::geteuid().as_raw();
        for socket_table in [SocketTable::open(&listener).unwrap(), SocketTable::Proc] {
            let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
            let (stream, _) = listener.accept().unwrap();
            assert_eq!(socket_table.owner_of_peer(&stream).unwrap(), Some(own));
            drop(client);
            assert_eq!(socket_table.owner_of_peer(&stream).unwrap(), None);
        }
    }
}
