//! The socket behind a task's `PMI_FD`.

use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use banyan_sched::AttemptId;
use bytes::Bytes;
use tokio::net::UnixStream;
use tokio::sync::mpsc;

use super::attempts::Report;
use crate::keeper::io::Input;

const READ_BYTES: usize = 8 << 10;
/// More than a socket holds. Past it, what a task left behind comes from a process that outlives it.
const MAX_LAST_READS: usize = 64;

/// The keeper's end. Dropping it closes the socket.
pub struct Socket {
    stream: Arc<UnixStream>,
    /// Bounded, as nothing is read while a reply waits.
    replies: mpsc::UnboundedSender<Bytes>,
}

impl Socket {
    /// Also gives the task's end.
    pub fn open(
        attempt: AttemptId,
        rank: u32,
        reports: mpsc::Sender<Report>,
    ) -> io::Result<(Self, OwnedFd)> {
        let (own, theirs) = std::os::unix::net::UnixStream::pair()?;
        own.set_nonblocking(true)?;
        let stream = Arc::new(UnixStream::from_std(own)?);
        let (replies, queue) = mpsc::unbounded_channel();
        tokio::spawn(serve(attempt, rank, stream.clone(), queue, reports));
        Ok((Self { stream, replies }, theirs.into()))
    }

    pub fn send(&self, bytes: Bytes) {
        let _ = self.replies.send(bytes);
    }

    /// What the task wrote just before it ended, which the runtime may not have noticed yet.
    pub fn last_words(self) -> impl Iterator<Item = Bytes> {
        let next = move || read(&self.stream).ok().filter(|bytes| !bytes.is_empty());
        std::iter::from_fn(next).take(MAX_LAST_READS)
    }
}

async fn serve(
    attempt: AttemptId,
    rank: u32,
    stream: Arc<UnixStream>,
    mut replies: mpsc::UnboundedReceiver<Bytes>,
    reports: mpsc::Sender<Report>,
) -> Option<()> {
    loop {
        tokio::select! {
            biased;
            reply = replies.recv() => write(&stream, reply?).await.ok()?,
            readable = stream.readable() => {
                readable.ok()?;
                // With its place first, bytes are always either in the socket or in the queue.
                let place = reports.reserve().await.ok()?;
                match stream.try_io(tokio::io::Interest::READABLE, || read(&stream)) {
                    Ok(bytes) if bytes.is_empty() => return None,
                    Ok(bytes) => place.send(Report::Input(attempt, Input::Pmi(attempt, rank, bytes))),
                    Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                    Err(_) => return None,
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
