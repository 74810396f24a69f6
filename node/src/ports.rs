//! Binds network ports so that the IPv6 wildcard address also serves IPv4.

use std::io;
use std::net::{SocketAddr, TcpListener, UdpSocket};

use socket2::{Domain, Socket, Type};

/// The same backlog that the standard library uses.
const BACKLOG: i32 = 128;

/// Like [`UdpSocket::bind`], but `[::]` always serves IPv4 too.
pub fn bind_udp(address: SocketAddr) -> io::Result<UdpSocket> {
    let socket = open(address, Type::DGRAM)?;
    socket.bind(&address.into())?;
    Ok(socket.into())
}

/// Like [`TcpListener::bind`], but `[::]` always serves IPv4 too.
pub fn listen_tcp(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = open(address, Type::STREAM)?;
    socket.set_reuse_address(true)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    Ok(socket.into())
}

fn open(address: SocketAddr, kind: Type) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), kind, None)?;
    // Without this, the option would default to the host's `net.ipv6.bindv6only`.
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    Ok(socket)
}
