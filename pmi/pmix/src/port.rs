//! The port at which tasks reach the host. Any user of the node can connect to it.

use std::io::{self, ErrorKind, Read};
use std::net::{TcpListener, TcpStream};
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use bstr::ByteSlice;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::owner::SocketTable;

/// The host may have `SPARE_DESCRIPTORS + DESCRIPTORS_PER_TASK × local tasks` descriptors open.
const SPARE_DESCRIPTORS: usize = 256;
const DESCRIPTORS_PER_TASK: usize = 8;
/// For `wait_for_task`: a libpmix client must name its job within its first `GREETING_BYTES`, and never pause
/// for as long as `GREETING_TIMEOUT`.
const GREETING_BYTES: usize = 4 << 10;
const GREETING_TIMEOUT: Duration = Duration::from_secs(5);

/// Accepts the tasks' connections, and closes those of other users at once. A connection is kept from libpmix
/// until the task has sent something, because libpmix blocks while it waits for a new connection's first
/// message, the greeting.
pub struct TaskListener {
    listener: TcpListener,
    sockets: SocketTable,
    awaiting_greeting: Vec<TcpStream>,
    max_descriptors: usize,
}

impl TaskListener {
    pub fn new(listener: TcpListener, local_tasks: usize) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        Ok(Self {
            sockets: SocketTable::open(&listener)?,
            listener,
            awaiting_greeting: Vec::new(),
            max_descriptors: SPARE_DESCRIPTORS + DESCRIPTORS_PER_TASK * local_tasks,
        })
    }

    /// Waits for a connection from this process's user on which data has arrived. Another user cannot cause
    /// an error here. After an error, keep the listener until the job ends: a task whose connection is
    /// refused would carry on as an MPI singleton, which is a job of one rank.
    pub fn next(&mut self) -> io::Result<TcpStream> {
        loop {
            let streams = self.awaiting_greeting.iter().map(AsFd::as_fd);
            let all = streams.chain([self.listener.as_fd()]);
            let mut waits = Vec::from_iter(all.map(|fd| PollFd::new(fd, PollFlags::POLLIN)));
            match poll(&mut waits, PollTimeout::NONE) {
                Ok(_) | Err(Errno::EINTR) => {}
                Err(errno) => return Err(errno.into()),
            }
            let ready = waits.iter().position(|wait| wait.any() != Some(false));
            match ready {
                Some(index) if index < self.awaiting_greeting.len() => {
                    let stream = self.awaiting_greeting.swap_remove(index);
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
        let own_uid = Some(nix::unistd::geteuid().as_raw());
        if owner.as_ref().is_ok_and(|owner| *owner != own_uid) {
            return Ok(());
        }
        // A new descriptor gets the lowest free number. So that number is a lower bound on how many
        // descriptors are open, including those of libpmix.
        let open = stream.as_raw_fd() as usize;
        self.awaiting_greeting.push(stream);
        owner?;
        match open < self.max_descriptors {
            true => Ok(()),
            false => Err(io::Error::other(format!(
                "the job has opened too many, and the host has {open} files open"
            ))),
        }
    }

    /// Waits for a client whose greeting names the job `name`, and leaves that client waiting. Closes any
    /// other connection.
    pub fn wait_for_task(&mut self, name: &str) -> io::Result<()> {
        loop {
            let mut stream = self.next()?;
            stream.set_read_timeout(Some(GREETING_TIMEOUT))?;
            let (mut greeting, mut length) = ([0; GREETING_BYTES], 0);
            while let Ok(count @ 1..) = stream.read(&mut greeting[length..]) {
                length += count;
                if greeting[..length].contains_str(name) {
                    self.awaiting_greeting.push(stream);
                    return Ok(());
                }
            }
        }
    }
}
