//! The events that the supervisor handles: the exits of its children, and the signals that its parent relays
//! over a socket. That parent is the `banyan start` process that the user ran.

use std::collections::VecDeque;
use std::io::Write;
use std::os::unix::net;
use std::process::ExitStatus;

use banyan_protocol::subinstance::ControlMessage;
use nix::errno::Errno;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::SignalFd;
use nix::unistd::Pid;
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;
use tokio::signal::unix::{self, SignalKind};

use crate::failure::{Context, Failure, Outcome};
use crate::run::signals;
use crate::sys;

/// Each relayed message has two bytes: a kind and a signal number. This kind means that a process sent the
/// signal. The other kinds are [`FROM_TERMINAL`] and those of [`ControlMessage`].
const FROM_PROCESS: u8 = 0x80;
/// This kind means that the terminal sent the signal, so the command has received it directly too.
const FROM_TERMINAL: u8 = 0x81;

/// Something that the supervisor must react to.
pub enum SupervisorEvent {
    /// A child of the supervisor has exited, and has been reaped.
    ChildExited(Pid, ExitStatus),
    /// The supervisor's parent has received a signal.
    Signal {
        /// Which signal it was.
        signal: Signal,
        /// Whether the terminal sent it to the whole process group, so that it needs no forwarding.
        from_terminal: bool,
    },
    /// A control message from the keeper of the enclosing job.
    Instruction(ControlMessage),
    /// The supervisor's parent is gone.
    ParentExited,
}

impl SupervisorEvent {
    /// The failure with which `start` exits if this event interrupts it.
    pub fn into_failure(self) -> Failure {
        Failure::signalled(match self {
            Self::Signal { signal, .. } => signal as i32,
            Self::Instruction(ControlMessage::SignalJobs(signal)) => signal.into(),
            Self::Instruction(_) => libc::SIGTERM,
            Self::ChildExited(..) | Self::ParentExited => return Failure::silent(1),
        })
    }
}

/// The signals that the supervisor's parent blocks, and reads in [`relay_signals`].
pub fn watched_signals() -> SigSet {
    sys::with_sigrtmin(signals::forwarded().chain([Signal::SIGCHLD]).collect())
}

/// Relays each signal to the supervisor until the supervisor exits, and returns its exit status.
pub fn relay_signals(
    supervisor: Pid,
    watched: &SigSet,
    mut relay: net::UnixStream,
) -> Outcome<ExitStatus> {
    let signals = SignalFd::new(watched).cannot("watch for signals")?;
    loop {
        if let Some((_, status)) = sys::reap(Some(supervisor))? {
            return Ok(status);
        }
        let info = match signals.read_signal() {
            Ok(Some(info)) if info.ssi_signo != Signal::SIGCHLD as u32 => info,
            Ok(_) | Err(Errno::EINTR) => continue,
            Err(errno) => return Err(errno).cannot("watch for signals"),
        };
        let message = match info.ssi_signo as i32 {
            signal if signal == libc::SIGRTMIN() => (info.ssi_ptr as u16).to_be_bytes(),
            // Keys such as Ctrl-C signal the whole group, but a hang-up may reach only this process.
            signal if info.ssi_code == libc::SI_KERNEL && signal != libc::SIGHUP => {
                [FROM_TERMINAL, signal as u8]
            }
            signal => [FROM_PROCESS, signal as u8],
        };
        // If the supervisor has exited, the next iteration reaps it.
        let _ = relay.write_all(&message);
    }
}

/// The supervisor's source of [`SupervisorEvent`]s.
pub struct SupervisorEvents {
    parent_socket: UnixStream,
    child_ended: unix::Signal,
    /// The first byte of a message whose second byte has not been read yet.
    pending_kind: Option<u8>,
    /// Signals for the command that arrived before it had started.
    deferred_signals: VecDeque<u8>,
}

impl SupervisorEvents {
    /// Starts listening to `parent_socket`, the supervisor's end of the relay, and for SIGCHLD.
    pub fn new(parent_socket: net::UnixStream) -> Outcome<Self> {
        parent_socket.set_nonblocking(true)?;
        Ok(Self {
            parent_socket: UnixStream::from_std(parent_socket)?,
            child_ended: unix::signal(SignalKind::child())?,
            pending_kind: None,
            deferred_signals: VecDeque::new(),
        })
    }

    /// Waits for the next event. Deferred signals come first. It is cancel-safe.
    pub async fn next(&mut self) -> SupervisorEvent {
        match self.deferred_signals.pop_front() {
            Some(signal) => SupervisorEvent::Instruction(ControlMessage::SignalCommand(signal)),
            None => self.receive().await,
        }
    }

    /// Like [`Self::next`], for use before the command has started. A signal for the command is deferred.
    /// A signal for jobs is dropped, as there are no jobs yet. The exception is SIGKILL, which is returned.
    pub async fn next_before_command(&mut self) -> SupervisorEvent {
        loop {
            match self.receive().await {
                SupervisorEvent::Instruction(ControlMessage::SignalCommand(signal)) => {
                    self.deferred_signals.push_back(signal)
                }
                SupervisorEvent::Instruction(ControlMessage::SignalJobs(signal))
                    if i32::from(signal) != libc::SIGKILL => {}
                event => return event,
            }
        }
    }

    async fn receive(&mut self) -> SupervisorEvent {
        loop {
            if let Ok(Some((pid, status))) = sys::reap(None) {
                return SupervisorEvent::ChildExited(pid, status);
            }
            let byte = tokio::select! {
                byte = self.parent_socket.read_u8() => byte,
                _ = self.child_ended.recv() => continue,
            };
            let Ok(byte) = byte else {
                return SupervisorEvent::ParentExited;
            };
            let Some(kind) = self.pending_kind.take() else {
                self.pending_kind = Some(byte);
                continue;
            };
            if let Some(message) = ControlMessage::from_bytes([kind, byte]) {
                return SupervisorEvent::Instruction(message);
            } else if let Ok(signal) = Signal::try_from(i32::from(byte)) {
                return SupervisorEvent::Signal {
                    signal,
                    from_terminal: kind == FROM_TERMINAL,
                };
            }
        }
    }
}
