//! Gives libpmix its connections, and keeps it from opening a port.
//!
//! The library cannot take over an existing listening socket, and one that it opened itself would be open to
//! every user. So this binary defines `listen` and `accept`, which the loader prefers to those of the C
//! library. In a PMIx host, `listen` replaces the library's socket with a pipe, and `accept` reads a
//! connection's descriptor number from that pipe. In any other process the two functions are the plain system
//! calls.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::io::{self, PipeReader, PipeWriter, Write};
use std::net::TcpStream;
use std::os::fd::{AsRawFd, IntoRawFd};
use std::sync::OnceLock;

use libc::{sockaddr, socklen_t};

static PIPE: OnceLock<PipeReader> = OnceLock::new();
/// The descriptor that libpmix believes to be its listening socket, and which is really the pipe.
static REPLACED_SOCKET: OnceLock<c_int> = OnceLock::new();

/// The writing end of the pipe through which libpmix gets its connections. A process has at most one.
pub struct Handover(PipeWriter);

impl Handover {
    /// Makes the pipe. Call this before the library's server starts.
    pub fn prepare() -> io::Result<Self> {
        let (reader, writer) = io::pipe()?;
        PIPE.set(reader).or(Err(io::ErrorKind::AlreadyExists))?;
        Ok(Self(writer))
    }

    /// Whether the server has called `listen`, so that the pipe has replaced its socket.
    pub fn is_installed() -> bool {
        REPLACED_SOCKET.get().is_some()
    }

    pub fn pass_connection(&mut self, stream: TcpStream) -> io::Result<()> {
        stream.set_nodelay(true)?;
        self.0.write_all(&stream.into_raw_fd().to_ne_bytes())
    }
}

#[unsafe(no_mangle)]
extern "C" fn listen(socket: c_int, backlog: c_int) -> c_int {
    // SAFETY: neither call takes a pointer, and the caller owns `socket`.
    unsafe {
        match PIPE.get().filter(|_| REPLACED_SOCKET.set(socket).is_ok()) {
            Some(pipe) => libc::dup3(pipe.as_raw_fd(), socket, libc::O_CLOEXEC).min(0),
            None => libc::syscall(libc::SYS_listen, socket, backlog) as c_int,
        }
    }
}

/// # Safety
///
/// The same as for the C library's `accept`.
#[unsafe(no_mangle)]
unsafe extern "C" fn accept(socket: c_int, peer: *mut sockaddr, length: *mut socklen_t) -> c_int {
    let mut connection: c_int = -1;
    // SAFETY: the caller guarantees that `peer` and `length` are valid, and the read goes to `connection`.
    // A pipe write of one number is atomic, so the read gets all of it, or fails and sets `errno`.
    unsafe {
        if REPLACED_SOCKET.get() != Some(&socket) {
            return libc::syscall(libc::SYS_accept4, socket, peer, length, 0) as c_int;
        }
        if libc::read(socket, (&raw mut connection).cast(), size_of::<c_int>()) > 0 {
            libc::getpeername(connection, peer, length);
        }
    }
    connection
}
