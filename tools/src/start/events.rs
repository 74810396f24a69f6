//! The events that the supervisor handles: the exits of its children, and the signals that its parent relays
//! over a socket. That parent is the `banyan start` process that the user ran. The supervisor of a subinstance
//! has a keeper for its parent, and reads its own signals.

use std::collections::VecDeque;
use std::io::Write;
use std::os::unix::net;
use std::process::ExitStatus;

use banyan_protocol::subinstance::ControlMessage;
use nix::errno::Errno;
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd, siginfo};
use nix::unistd::Pid;
use tokio::io::AsyncReadExt;
use tokio::io::unix::AsyncFd;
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
/// The signal that tells the supervisor of a subinstance that its keeper has died.
const KEEPER_DIED: Signal = Signal::SIGPWR;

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
        // If the supervisor has exited, the next iteration reaps it.
        let _ = relay.write_all(&encode(&info));
    }
}

/// For the supervisor of a subinstance: blocks exactly the signals that it handles, and returns a descriptor
/// from which to read them.
pub fn catch_own_signals() -> Outcome<SignalFd> {
    let mut watched = watched_signals();
    watched.remove(Signal::SIGCHLD);
    watched.add(KEEPER_DIED);
    // The keeper has asked for SIGKILL, which would leave the subinstance's processes behind.
    set_pdeathsig(KEEPER_DIED)?;
    watched.thread_set_mask()?;
    SignalFd::with_flags(&watched, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)
        .cannot("watch for signals")
}

/// The message for a signal.
fn encode(info: &siginfo) -> [u8; 2] {
    match info.ssi_signo as i32 {
        signal if signal == libc::SIGRTMIN() => (info.ssi_ptr as u16).to_be_bytes(),
        // Keys such as Ctrl-C signal the whole group, but a hang-up may reach only this process.
        signal if info.ssi_code == libc::SI_KERNEL && signal != libc::SIGHUP => {
            [FROM_TERMINAL, signal as u8]
        }
        signal => [FROM_PROCESS, signal as u8],
    }
}

/// Where the supervisor learns of signals.
pub enum SignalSource {
    /// From its parent, over this socket. The socket closes when the parent exits.
    Parent(net::UnixStream),
    /// From [`catch_own_signals`].
    Own(SignalFd),
}

/// A [`SignalSource`] that is registered with the runtime.
enum SignalReader {
    /// The socket, and the first byte of a message whose second byte has not been read yet.
    Parent(UnixStream, Option<u8>),
    Own(AsyncFd<SignalFd>),
}

impl SignalReader {
    /// The next message, or `None` if the supervisor's parent is gone. It is cancel-safe.
    async fn next(&mut self) -> Option<[u8; 2]> {
        loop {
            match self {
                Self::Parent(socket, pending_kind) => {
                    let byte = socket.read_u8().await.ok()?;
                    match pending_kind.take() {
                        Some(kind) => return Some([kind, byte]),
                        None => *pending_kind = Some(byte),
                    }
                }
                Self::Own(signals) => {
                    let mut ready = signals.readable().await.ok()?;
                    match signals.get_ref().read_signal().ok()? {
                        Some(info) if info.ssi_pid == std::process::id() => {}
                        Some(info) => {
                            return (info.ssi_signo != KEEPER_DIED as u32).then(|| encode(&info));
                        }
                        None => ready.clear_ready(),
                    }
                }
            }
        }
    }
}

/// The supervisor's source of [`SupervisorEvent`]s.
pub struct SupervisorEvents {
    signals: SignalReader,
    child_ended: unix::Signal,
    /// Signals for the command that arrived before it had started.
    deferred_signals: VecDeque<u8>,
}

impl SupervisorEvents {
    /// Starts listening to `source`, and for SIGCHLD.
    pub fn new(source: SignalSource) -> Outcome<Self> {
        let signals = match source {
            SignalSource::Parent(socket) => {
                socket.set_nonblocking(true)?;
                SignalReader::Parent(UnixStream::from_std(socket)?, None)
            }
            SignalSource::Own(signals) => SignalReader::Own(sys::register_signals(signals)?),
        };
        Ok(Self {
            signals,
            child_ended: unix::signal(SignalKind::child())?,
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
                SupervisorEvent::Instruction(
                    ControlMessage::SignalCommand(signal)
                    | ControlMessage::SignalCommandTree(signal),
                ) => self.deferred_signals.push_back(signal),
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
            let message = tokio::select! {
                message = self.signals.next() => message,
                _ = self.child_ended.recv() => continue,
            };
            let Some([kind, byte]) = message else {
                return SupervisorEvent::ParentExited;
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
