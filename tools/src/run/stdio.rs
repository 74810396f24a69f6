//! The threads that do blocking I/O on the standard streams, so that handling signals and talking to the
//! agent never wait for that I/O.

use std::io::stdin;
use std::os::fd::AsFd;
use std::time::Duration;
use std::{sync, thread};

use banyan_api::stream::{Delivery, OutputChannel};
use banyan_base::NodeId;
use bytes::Bytes;
use nix::errno::Errno;
use nix::poll::PollFlags;
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{getpgrp, read, tcgetpgrp};
use tokio::sync::mpsc;

use super::printer::{Labels, Printer};
use crate::failure::{Failure, Outcome};
use crate::{console, runtime};

const READ_BYTES: usize = 64 << 10;
/// How often a background process checks whether it may read its terminal again.
const FOREGROUND_POLL_INTERVAL: Duration = Duration::from_millis(100);

/// A command for the writer thread, which carries them out in order.
pub enum WriterCommand {
    /// Sets the prefix of the lines that follow.
    Label(Labels),
    /// Writes tasks' output. [`WriterEvent::Written`] follows.
    Print(Delivery),
    /// Writes one of Banyan's own messages.
    Warn(String),
    /// Writes a carriage return, which a terminal in raw mode does not add to a newline.
    CarriageReturn,
    /// The last command. The thread then ends, which closes the channel of its events.
    Finish,
}

/// A report from the writer thread.
pub enum WriterEvent {
    /// The node's output has been written, or discarded, up to this offset.
    Written(NodeId, u64),
    /// Standard output is broken, and later output is discarded.
    Broken(Failure),
}

/// Starts the writer thread. Neither channel needs a bound, because flow control lets the tasks send only a
/// few MiB of output beyond what has been reported as written.
pub fn spawn_writer() -> Outcome<(
    sync::mpsc::Sender<WriterCommand>,
    mpsc::UnboundedReceiver<WriterEvent>,
)> {
    let (commands, inbox) = sync::mpsc::channel();
    let (outbox, events) = mpsc::unbounded_channel();
    runtime::spawn_thread(move || write_output(inbox, |event| _ = outbox.send(event)))?;
    Ok((commands, events))
}

fn write_output(commands: sync::mpsc::Receiver<WriterCommand>, report: impl Fn(WriterEvent)) {
    let mut printer = Printer::new(Labels::None);
    let mut is_broken = false;
    for command in commands {
        // After the first failure, later output is discarded.
        let mut attempt = |write: &mut dyn FnMut() -> Outcome| {
            if !is_broken && let Err(failure) = write() {
                is_broken = true;
                report(WriterEvent::Broken(failure));
            }
        };
        match command {
            WriterCommand::Label(labels) => printer = Printer::new(labels),
            WriterCommand::Warn(message) => printer.warn(&message),
            WriterCommand::CarriageReturn => _ = console::write(OutputChannel::Stderr, b"\r"),
            WriterCommand::Print(delivery) => {
                attempt(&mut || printer.print(&delivery.chunks));
                report(WriterEvent::Written(delivery.node, delivery.end));
            }
            WriterCommand::Finish => return attempt(&mut || printer.finish()),
        }
    }
}

/// Starts a thread that reads standard input to its end. The process exits without waiting for it.
pub fn spawn_reader() -> Outcome<mpsc::Receiver<Bytes>> {
    let (pieces, input) = mpsc::channel(1);
    runtime::spawn_thread(move || read_input(&pieces))?;
    Ok(input)
}

fn read_input(pieces: &mpsc::Sender<Bytes>) {
    // With SIGTTIN blocked, reading the terminal from the background fails with EIO instead of stopping
    // the whole process.
    let _ = SigSet::from(Signal::SIGTTIN).thread_block();
    let stdin = stdin();
    let mut buffer = vec![0; READ_BYTES];
    let send = |bytes: &[u8]| pieces.blocking_send(Bytes::copy_from_slice(bytes));
    loop {
        let read_piece = || read(&stdin, &mut buffer);
        match console::retry_blocking(stdin.as_fd(), PollFlags::POLLIN, read_piece) {
            Ok(count @ 1..) if send(&buffer[..count]).is_ok() => {}
            Err(Errno::EIO) if tcgetpgrp(&stdin).is_ok_and(|group| group != getpgrp()) => {
                thread::sleep(FOREGROUND_POLL_INTERVAL);
            }
            // EBADF counts as the end, because nohup leaves standard input open only for writing.
            Ok(_) | Err(Errno::EBADF) => return,
            Err(errno) => {
                return console::warn(&format!(
                    "cannot read standard input, so the task gets no more input: {}",
                    errno.desc()
                ));
            }
        }
    }
}
