//! Feeds the [`Core`], and carries out what it says.
//!
//! Each turn takes the inputs that are ready, then the timeouts, then all outputs. So answers to
//! many inputs leave together, and no peer is doubted while its answer waits to be read.

use std::ops::ControlFlow;
use std::time::{Duration, Instant, SystemTime};

use banyan_overlay::quic::Transport;
use banyan_sched::Timestamp;
use futures_util::FutureExt;
use tokio::signal::unix::{Signal, SignalKind, signal};

use super::archive::Archivist;
use super::clients::Clients;
use super::disk::Disk;
use super::keeper_link::KeeperLink;
use super::prober::Prober;
use super::submit_hook::Screener;
use crate::core::{Core, Input, Now, Output, Setup};
use crate::driver::Error;
use crate::driver::log_file::LogFile;
use crate::driver::process::sleep_until;

/// The most inputs that one turn takes from each source.
const BATCH: usize = 256;
/// A deadline missed by this much means that the process did not run for a while.
const STALL: Duration = Duration::from_millis(20);
/// After a stall, the network runs until it has had no news for this many rounds…
const QUIET_ROUNDS: usize = 3;
/// …or for this many rounds in all.
const MAX_CATCH_UP_ROUNDS: usize = 32;
/// How long an agent that exits waits for its last frames and writes.
const EXIT_TIMEOUT: Duration = Duration::from_secs(1);

/// Everything that the core talks to.
pub struct Sources {
    pub network: Transport,
    pub clients: Clients,
    pub keeper: KeeperLink,
    pub disk: Disk,
    pub archive: Archivist,
    pub screener: Screener,
    pub prober: Prober,
    pub termination: Termination,
    pub log_file: LogFile,
}

/// The signals that ask an agent to stop.
pub struct Termination([Signal; 2]);

impl Termination {
    pub fn listen() -> Result<Self, Error> {
        let listen = |kind| signal(kind).map_err(Error::system("handle signals"));
        Ok(Self([
            listen(SignalKind::terminate())?,
            listen(SignalKind::interrupt())?,
        ]))
    }

    async fn next(&mut self) -> Input {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => Input::Terminate,
            _ = interrupt.recv() => Input::Terminate,
        }
    }
}

pub async fn run(setup: Setup, mut sources: Sources) -> Result<(), Error> {
    let mut core = Core::new(now(), setup);
    let outcome = loop {
        if let ControlFlow::Break(outcome) = sources.obey(&mut core) {
            break outcome;
        }
        let deadline = core.poll_timeout();
        tokio::select! {
            input = sources.next() => core.handle(now(), input),
            () = sleep_until(deadline) => {}
        }
        sources.feed(&mut core);
        if deadline.is_some_and(|deadline| deadline.elapsed() > STALL) {
            sources.catch_up(&mut core).await;
        }
        let now = now();
        sources.log_file.trim(now.instant);
        if core
            .poll_timeout()
            .is_some_and(|deadline| deadline <= now.instant)
        {
            core.handle_timeout(now);
        }
    };
    let failure = sources.keeper.take_failure();
    sources.finish().await;
    failure.map_or(outcome.map_err(Error::Stopped), Err)
}

impl Sources {
    async fn next(&mut self) -> Input {
        tokio::select! {
            event = self.network.next() => Input::Net(event),
            input = self.clients.next() => input,
            input = self.keeper.next() => input,
            input = self.disk.next() => input,
            input = self.archive.next() => input,
            input = self.screener.next() => input,
            input = self.prober.next() => input,
            input = self.termination.next() => input,
        }
    }

    /// Hands over the inputs that are ready, and returns how many there were.
    fn feed(&mut self, core: &mut Core) -> usize {
        let mut batch = |ready: &mut dyn FnMut() -> Option<Input>| {
            std::iter::from_fn(ready)
                .take(BATCH)
                .map(|input| core.handle(now(), input))
                .count()
        };
        batch(&mut || self.network.try_next().map(Input::Net))
            + batch(&mut || self.disk.next().now_or_never())
            + batch(&mut || self.archive.next().now_or_never())
            + batch(&mut || self.keeper.next().now_or_never())
            + batch(&mut || self.clients.next().now_or_never())
    }

    /// Lets packets that arrived during a stall make their way from the kernel to the core.
    async fn catch_up(&mut self, core: &mut Core) {
        let mut quiet = 0;
        for _ in 0..MAX_CATCH_UP_ROUNDS {
            tokio::task::yield_now().await;
            quiet = if self.feed(core) == 0 { quiet + 1 } else { 0 };
            if quiet == QUIET_ROUNDS {
                break;
            }
        }
    }

    /// Carries out all outputs, and breaks at [`Output::Exit`].
    fn obey(&mut self, core: &mut Core) -> ControlFlow<Result<(), String>> {
        let now = now();
        while let Some(output) = core.poll_output(now) {
            match output {
                Output::Net(command) => self.network.handle(command),
                Output::Client(client, frame) => self.clients.send(client, frame),
                Output::ClientIfRoom(client, frame) => self.clients.send_if_room(client, frame),
                Output::CloseClient(client) => self.clients.close(client),
                Output::Keeper(frame) => self.keeper.send(frame),
                Output::Log(write) => self.disk.log(write),
                Output::Archive(task) => self.archive.submit(task),
                Output::Remember(memory) => self.disk.remember(memory),
                Output::Screen(ticket, user, job) => self.screener.start(ticket, user, job),
                Output::Probe(probe) => self.prober.start(probe),
                Output::Exit(outcome) => return ControlFlow::Break(outcome),
            }
        }
        ControlFlow::Continue(())
    }

    async fn finish(self) {
        let Self {
            network,
            clients,
            keeper,
            disk,
            archive,
            ..
        } = self;
        let all = async {
            tokio::join!(
                network.close(),
                clients.finish(),
                keeper.finish(),
                disk.finish(),
                archive.finish()
            )
        };
        let _ = tokio::time::timeout(EXIT_TIMEOUT, all).await;
    }
}

pub fn now() -> Now {
    let since_1970 = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    Now {
        instant: Instant::now(),
        wall: Timestamp(since_1970.as_micros() as i64),
    }
}
