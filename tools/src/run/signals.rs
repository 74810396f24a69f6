//! Catching the signals that a foreground job's client forwards, and detecting a repeated Ctrl-C.

use std::future::poll_fn;
use std::task::Poll;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use tokio::signal::unix;

use crate::failure::{Context, Outcome};
use crate::sys;

/// Two SIGINTs this close together count as one that was sent both to this process and to its group.
const DUPLICATE_WINDOW: Duration = Duration::from_millis(50);
/// A SIGINT within this time of the previous one is a repeated Ctrl-C, which cancels the job.
const REPEAT_WINDOW: Duration = Duration::from_secs(1);

/// The signals to forward to a user's command. SIGHUP is left out if this process ignores it, as under
/// `nohup`.
pub fn forwarded() -> impl Iterator<Item = Signal> {
    use Signal::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
    let hang_up = Some(SIGHUP).filter(|&signal| !sys::is_ignored(signal));
    let others = [SIGINT, SIGTERM, SIGQUIT, SIGUSR1, SIGUSR2];
    others.into_iter().chain(hang_up)
}

/// A signal that this process has received.
pub struct CaughtSignal {
    /// Which signal it is.
    pub signal: Signal,
    /// Whether it is a quick second Ctrl-C.
    pub is_repeated: bool,
}

/// The stream of signals that this process catches.
pub struct Signals {
    streams: Vec<(Signal, unix::Signal)>,
    last_interrupt: Option<Instant>,
}

impl Signals {
    /// Starts catching the [`forwarded`] signals. With `has_terminal` it also catches SIGWINCH and SIGCONT,
    /// after which the terminal's size or modes may have changed.
    pub fn catch(has_terminal: bool) -> Outcome<Self> {
        let mut signals = Vec::from_iter(forwarded());
        if has_terminal {
            signals.extend([Signal::SIGWINCH, Signal::SIGCONT]);
        }
        let listen = |signal| unix::signal((signal as i32).into()).map(|stream| (signal, stream));
        let streams: Result<_, _> = signals.into_iter().map(listen).collect();
        Ok(Self {
            streams: streams.cannot("catch signals")?,
            last_interrupt: None,
        })
    }

    /// Waits for the next signal. It is cancel-safe.
    pub async fn next(&mut self) -> CaughtSignal {
        loop {
            let signal = poll_fn(|cx| {
                let caught = self.streams.iter_mut().find_map(|(signal, stream)| {
                    stream.poll_recv(cx).is_ready().then_some(*signal)
                });
                caught.map_or(Poll::Pending, Poll::Ready)
            })
            .await;
            let mut is_repeated = false;
            if signal == Signal::SIGINT {
                let gap = self.last_interrupt.map(|last| last.elapsed());
                if gap.is_some_and(|gap| gap < DUPLICATE_WINDOW) {
                    continue;
                }
                self.last_interrupt = Some(Instant::now());
                is_repeated = gap.is_some_and(|gap| gap < REPEAT_WINDOW);
            }
            return CaughtSignal {
                signal,
                is_repeated,
            };
        }
    }
}
