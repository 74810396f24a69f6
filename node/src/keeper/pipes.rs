//! Reads the tasks' standard output and error from their pipes.

use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;

use banyan_api::stream::OutputChannel;
use banyan_keeper::io::{Input, MAX_READ_BYTES};
use banyan_sched::{AttemptId, User, WindowSize};
use bytes::Bytes;
use nix::sys::termios::{OutputFlags, SetArg, tcgetattr, tcsetattr};
use tokio::net::unix::pipe;
use tokio::sync::{mpsc, watch};

use super::attempts::IoEvent;
use super::stdin::open_terminal;
use crate::credentials;

/// The most that an unprivileged process can make a pipe hold. If a pipe yields more than this after the
/// attempt's processes have been killed, some process has escaped and still writes to it, so the pipe is
/// closed.
pub const MAX_PIPE_BYTES: usize = 1 << 20;

/// How an attempt's pipes are read. The pipes close when the sender of this value is dropped.
#[derive(Clone, Copy, Default)]
pub struct ReadMode {
    pub paused: bool,
    /// Whether an empty pipe counts as ended, even if some process still holds it open.
    pub ends_when_empty: bool,
}

impl ReadMode {
    fn is_end(self, error: &io::Error) -> bool {
        self.ends_when_empty || error.kind() != ErrorKind::WouldBlock
    }

    /// Reads, and reads again if the stream seems to have ended. Linux moves a terminal's output to its reader
    /// in the background. A read can miss the last part, and find the terminal empty or closed. The next read
    /// waits for that part.
    fn confirm_end(self, mut read: impl FnMut() -> io::Result<Bytes>) -> io::Result<Bytes> {
        match read() {
            Err(error) if self.is_end(&error) => read(),
            outcome => outcome,
        }
    }
}

/// One output stream of one task.
pub struct PipeReader {
    pub attempt: AttemptId,
    pub rank: u32,
    pub channel: OutputChannel,
    pub read_mode: watch::Receiver<ReadMode>,
    pub events: mpsc::Sender<IoEvent>,
}

impl PipeReader {
    /// Creates a pipe, starts reading it, and returns the task's end. [`IoEvent::PipeClosed`] follows the
    /// last read. With `is_terminal` it creates a terminal instead, unless the system has none left.
    pub fn open(self, user: &User, is_terminal: bool) -> io::Result<OwnedFd> {
        let (reader, writer) = match is_terminal.then(open_raw_terminal) {
            Some(Ok((reader, writer))) => {
                (pipe::Receiver::from_owned_fd_unchecked(reader)?, writer)
            }
            None | Some(Err(_)) => {
                let (reader, writer) = io::pipe()?;
                (pipe::Receiver::from_owned_fd(reader.into())?, writer.into())
            }
        };
        credentials::chown_to(&writer, user)?;
        self.attach(reader);
        Ok(writer)
    }

    /// Like [`Self::open`], but reads an existing descriptor, such as a terminal.
    pub fn attach(mut self, reader: pipe::Receiver) {
        tokio::spawn(async move {
            self.pump(reader).await;
            let _ = self.events.send(IoEvent::PipeClosed(self.attempt)).await;
        });
    }

    /// Reads until the pipe ends, or the attempt is freed.
    async fn pump(&mut self, pipe: pipe::Receiver) {
        let mut drained = 0;
        while drained < MAX_PIPE_BYTES {
            let unpaused = self.read_mode.wait_for(|mode| !mode.paused);
            let Ok(read_mode) = unpaused.await.map(|mode| *mode) else {
                break;
            };
            if !read_mode.ends_when_empty {
                tokio::select! {
                    readable = pipe.readable() => if readable.is_err() {
                        break;
                    },
                    changed = self.read_mode.changed() => match changed {
                        Ok(()) => continue,
                        Err(_) => break,
                    },
                }
            }
            // All pipes queue for a permit, so they are served round-robin, with one read each.
            let Ok(permit) = self.events.reserve().await else {
                break;
            };
            if self.read_mode.borrow().paused {
                continue;
            }
            let read_more = || read_mode.confirm_end(|| read(&pipe));
            let outcome = match read_mode.ends_when_empty {
                // The runtime may not yet have noticed the last bytes.
                true => read_more(),
                false => pipe.try_io(read_more),
            };
            match outcome {
                Ok(bytes) if bytes.is_empty() => break,
                Ok(bytes) => {
                    if read_mode.ends_when_empty {
                        drained += bytes.len();
                    }
                    let read = Input::TaskOutput(self.attempt, self.rank, self.channel, bytes);
                    permit.send(IoEvent::Input(self.attempt, read));
                }
                Err(error) if read_mode.is_end(&error) => break,
                Err(_) => {}
            }
        }
    }
}

/// Opens a terminal that does not translate line ends. Returns the keeper's end and the task's.
fn open_raw_terminal() -> io::Result<(OwnedFd, OwnedFd)> {
    let (keeper_end, task_end) = open_terminal(WindowSize::default())?;
    let mut modes = tcgetattr(&task_end)?;
    modes.output_flags.remove(OutputFlags::OPOST);
    tcsetattr(&task_end, SetArg::TCSANOW, &modes)?;
    Ok((keeper_end, task_end))
}

pub fn read(pipe: &pipe::Receiver) -> io::Result<Bytes> {
    let mut buffer = [0; MAX_READ_BYTES];
    let length = nix::unistd::read(pipe, &mut buffer)?;
    Ok(Bytes::copy_from_slice(&buffer[..length]))
}

#[cfg(test)]
mod tests {
    use nix::errno::Errno;

    use super::*;

    /// A real terminal does this about once in 5,000 runs, and only on a busy machine.
    #[test]
    fn bytes_that_follow_the_seeming_end_of_a_terminal_are_read() {
        let after = |error: Errno, ends_when_empty| {
            let mut reads = [Err(error.into()), Ok(Bytes::from("last"))].into_iter();
            let mode = ReadMode {
                ends_when_empty,
                ..ReadMode::default()
            };
            mode.confirm_end(|| reads.next().unwrap()).ok()
        };
        assert_eq!(after(Errno::EIO, false).unwrap(), "last");
        assert_eq!(after(Errno::EAGAIN, true).unwrap(), "last");
        assert_eq!(after(Errno::EAGAIN, false), None);
    }
}
