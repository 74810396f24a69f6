//! The port that tasks were told of, and to which any user of the node can connect.

use std::io::{self, ErrorKind, Read};
use std::net::{TcpListener, TcpStream};
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use bstr::ByteSlice;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::owner::Sockets;

/// The host may have this many descriptors open, and this many more for each task.
const SPARE_DESCRIPTORS: usize = 256;
const DESCRIPTORS_PER_TASK: usize = 8;
/// A client names its job within this many bytes, and this soon after the first.
const GREETING_BYTES: usize = 4 << 10;
const GREETING_TIMEOUT: Duration = Duration::from_secs(5);

/// Closes other users' connections at once. It holds the job's own until they speak, because libpmix
/// does nothing else while it waits for a greeting.
pub struct Port {
    listener: TcpListener,
    sockets: Sockets,
    silent: Vec<TcpStream>,
    max_descriptors: usize,
}

impl Port {
    pub fn new(listener: TcpListener, local_tasks: usize) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        Ok(Self {
            sockets: Sockets::open(&listener)?,
            listener,
            silent: Vec::new(),
            max_descriptors: SPARE_DESCRIPTORS + DESCRIPTORS_PER_TASK * local_tasks,
        })
    }

    /// Waits for a connection of this user that has sent something. No error is another user's doing.
    /// After one, keep this until the job ends: a task that is refused would go on as a singleton.
    pub fn next(&mut self) -> io::Result<TcpStream> {
        loop {
            let all = (self.silent.iter().map(AsFd::as_fd)).chain([self.listener.as_fd()]);
            let mut waits = Vec::from_iter(all.map(|fd| PollFd::new(fd, PollFlags::POLLIN)));
            match poll(&mut waits, PollTimeout::NONE) {
                Ok(_) | Err(Errno::EINTR) => {}
                Err(errno) => return Err(errno.into()),
            }
            let ready = waits.iter().position(|wait| wait.any() != Some(false));
            match ready {
                Some(index) if index < self.silent.len() => {
                    let stream = self.silent.swap_remove(index);
                    if stream.peek(&mut [0]).is_ok_and(|count| count > 0) {
                        return Ok(stream);
                    }
                }
                _ => self.accept()?,
            }
        }
    }

    fn accept(&mut self) -> io::Result<()> {
        use ErrorKind::{ConnectionAborted, WouldBlock};
        let stream = match self.listener.accept() {
            Ok((stream, _)) => stream,
            Err(error) if matches!(error.kind(), ConnectionAborted | WouldBlock) => return Ok(()),
            Err(error) => return Err(error),
        };
        let owner = self.sockets.owner_of_peer(&stream);
        let own = Some(nix::unistd::geteuid().as_raw());
        if owner.as_ref().is_ok_and(|owner| *owner != own) {
            return Ok(());
        }
        // A new descriptor has the lowest free number, which so counts those that libpmix has.
        let open = stream.as_raw_fd() as usize;
        self.silent.push(stream);
        owner?;
        match open < self.max_descriptors {
            true => Ok(()),
            false => Err(io::Error::other(format!(
                "the job has opened too many, and the host has {open} files open"
            ))),
        }
    }

    /// Waits for a client of the job `name`, and leaves it waiting. Any other is closed.
    pub fn await_task(&mut self, name: &str) -> io::Result<()> {
        loop {
            let mut stream = self.next()?;
            stream.set_read_timeout(Some(GREETING_TIMEOUT))?;
            let (mut greeting, mut length) = ([0; GREETING_BYTES], 0);
            while let Ok(count @ 1..) = stream.read(&mut greeting[length..]) {
                length += count;
                if greeting[..length].contains_str(name) {
                    self.silent.push(stream);
                    return Ok(());
                }
            }
        }
    }
}
