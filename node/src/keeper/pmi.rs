//! The socket behind a task's `PMI_FD`.

use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use banyan_keeper::io::Input;
use banyan_sched::AttemptId;
use bytes::Bytes;
use tokio::net::UnixStream;
use tokio::sync::mpsc;

use super::attempts::IoEvent;

const READ_BYTES: usize = 8 << 10;
/// The most reads after a task has ended. Together they take more bytes than a socket can buffer. Any further
/// bytes come from a process that outlives the task.
const MAX_LAST_READS: usize = 64;

/// The keeper's end of a task's PMI socket. Dropping it closes the socket.
pub struct Socket {
    stream: Arc<UnixStream>,
    /// Needs no bound, as no request is read while a reply waits.
    replies: mpsc::UnboundedSender<Bytes>,
}

impl Socket {
    /// Creates a socket pair, and returns the keeper's end and the task's end.
    pub fn open(
        attempt: AttemptId,
        rank: u32,
        events: mpsc::Sender<IoEvent>,
    ) -> io::Result<(Self, OwnedFd)> {
        let (keeper_end, task_end) = std::os::unix::net::UnixStream::pair()?;
        keeper_end.set_nonblocking(true)?;
        let stream = Arc::new(UnixStream::from_std(keeper_end)?);
        let (replies, queue) = mpsc::unbounded_channel();
        tokio::spawn(serve(attempt, rank, stream.clone(), queue, events));
        Ok((Self { stream, replies }, task_end.into()))
    }

    pub fn send(&self, bytes: Bytes) {
        let _ = self.replies.send(bytes);
    }

    /// Reads what the task wrote just before it ended, which the runtime may not have noticed yet.
    pub fn read_remaining(self) -> impl Iterator<Item = Bytes> {
        let next = move || read(&self.stream).ok().filter(|bytes| !bytes.is_empty());
        std::iter::from_fn(next).take(MAX_LAST_READS)
    }
}

async fn serve(
    attempt: AttemptId,
    rank: u32,
    stream: Arc<UnixStream>,
    mut replies: mpsc::UnboundedReceiver<Bytes>,
    events: mpsc::Sender<IoEvent>,
) -> io::Result<()> {
    loop {
        tokio::select! {
            biased;
            reply = replies.recv() => match reply {
                Some(reply) => write(&stream, reply).await?,
                None => return Ok(()),
            },
            readable = stream.readable() => {
                readable?;
                // Get the permit before reading, so that bytes are always either in the socket or in the
                // queue, and `close_pmi` finds them in one of the two when the task is reaped.
                let permit = events.reserve().await.map_err(io::Error::other)?;
                match stream.try_io(tokio::io::Interest::READABLE, || read(&stream)) {
                    Ok(bytes) if bytes.is_empty() => return Ok(()),
                    Ok(bytes) => permit.send(IoEvent::Input(attempt, Input::Pmi(attempt, rank, bytes))),
                    Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                    Err(error) => return Err(error),
                }
            }
        }
    }
}

fn read(stream: &UnixStream) -> io::Result<Bytes> {
    let mut buffer = [0; READ_BYTES];
    let length = nix::unistd::read(stream, &mut buffer)?;
    Ok(Bytes::copy_from_slice(&buffer[..length]))
}

async fn write(stream: &UnixStream, mut bytes: Bytes) -> io::Result<()> {
    while !bytes.is_empty() {
        stream.writable().await?;
        match stream.try_write(&bytes) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            written => bytes = bytes.slice(written?..),
        }
    }
    Ok(())
}
