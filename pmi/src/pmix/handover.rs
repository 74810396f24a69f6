//! Gives libpmix its connections, and keeps it from opening a port.
//!
//! The library has no way to take over a socket, and its own would be open to every user. So this
//! binary defines `listen` and `accept`, which the loader prefers to those of the C library. In a
//! host, the first puts a pipe in the place of the library's socket. The second reads the number of a
//! connection from that pipe. In any other process they are the plain system calls.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::io::{self, PipeReader, PipeWriter, Write};
use std::net::TcpStream;
use std::os::fd::{AsRawFd, IntoRawFd};
use std::sync::OnceLock;

use libc::{sockaddr, socklen_t};

static PIPE: OnceLock<PipeReader> = OnceLock::new();
/// The descriptor that libpmix takes for its listening socket.
static REPLACED: OnceLock<c_int> = OnceLock::new();

/// See the module. A process has at most one.
pub struct Handover(PipeWriter);

impl Handover {
    /// To be called before the library's server starts.
    pub fn prepare() -> io::Result<Self> {
        let (reader, writer) = io::pipe()?;
        PIPE.set(reader).or(Err(io::ErrorKind::AlreadyExists))?;
        Ok(Self(writer))
    }

    /// Whether the server has started, and waits at the pipe.
    pub fn is_taken() -> bool {
        REPLACED.get().is_some()
    }

    pub fn give(&mut self, stream: TcpStream) -> io::Result<()> {
        stream.set_nodelay(true)?;
        self.0.write_all(&stream.into_raw_fd().to_ne_bytes())
    }
}

#[unsafe(no_mangle)]
extern "C" fn listen(socket: c_int, backlog: c_int) -> c_int {
    // SAFETY: neither call takes a pointer, and the caller owns `socket`.
    unsafe {
        match PIPE.get().filter(|_| REPLACED.set(socket).is_ok()) {
            Some(pipe) => libc::dup3(pipe.as_raw_fd(), socket, libc::O_CLOEXEC).min(0),
            None => libc::syscall(libc::SYS_listen, socket, backlog) as c_int,
        }
    }
}

/// # Safety
///
/// As for the C library's.
#[unsafe(no_mangle)]
unsafe extern "C" fn accept(socket: c_int, peer: *mut sockaddr, length: *mut socklen_t) -> c_int {
    let mut connection: c_int = -1;
    // SAFETY: the caller vouches for its pointers, and the other is that of `connection`. A write of
    // one number is atomic, so the read gives all of it, or fails and sets `errno`.
    unsafe {
        if REPLACED.get() != Some(&socket) {
            return libc::syscall(libc::SYS_accept4, socket, peer, length, 0) as c_int;
        }
        if libc::read(socket, (&raw mut connection).cast(), size_of::<c_int>()) > 0 {
            libc::getpeername(connection, peer, length);
        }
    }
    connection
}
