//! The agent's event loop: it feeds inputs to the [`Agent`], and carries out its outputs.
//!
//! Each turn handles the inputs that are ready, then the timeouts, then all outputs. So the answers to many
//! inputs are sent together, and no peer is suspected while its answer waits to be read.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use banyan_agent::{Agent, Input, Now, Output, Setup};
use banyan_quic::Transport;
use banyan_sched::Timestamp;
use banyan_store::blob_store::BlobRequest;
use futures_util::FutureExt;
use tokio::signal::unix::Signal;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender};

use super::clients::Clients;
use super::disk::DiskTask;
use super::keeper_connection::KeeperConnection;
use super::prober::Prober;
use super::site_programs::ProgramRunner;
use super::submit_hook::{self, SubmitHook};
use super::worker::Worker;
use crate::Error;
use crate::log_file::LogTrimmer;
use crate::process::sleep_until;

/// The most inputs that one turn takes from each source.
const MAX_INPUTS_PER_SOURCE: usize = 256;
/// A deadline missed by this much means that the process did not run for a while.
const STALL_THRESHOLD: Duration = Duration::from_millis(20);
/// After a stall, the loop reads inputs until this many rounds in a row have brought none.
const QUIET_ROUNDS: usize = 3;
/// The most rounds of reading after a stall, even if inputs keep coming.
const MAX_CATCH_UP_ROUNDS: usize = 32;
/// How long an agent that exits waits for its last frames and writes.
const EXIT_TIMEOUT: Duration = Duration::from_secs(1);

/// All the sources of the agent's inputs, and the targets of its outputs.
pub struct Drivers {
    pub network: Transport,
    pub clients: Clients,
    pub keeper: KeeperConnection,
    pub disk: Worker<DiskTask>,
    pub blobs: Worker<BlobRequest>,
    pub submit_hook: Option<SubmitHook>,
    pub prober: Arc<Prober>,
    pub programs: ProgramRunner,
    /// The queue through which the `Prober`, the submit hook and the site's programs return their results.
    pub result_sender: UnboundedSender<Input>,
    pub results: UnboundedReceiver<Input>,
    pub sigterm: Signal,
    pub sigint: Signal,
    pub log_file: LogTrimmer,
}

pub async fn run(setup: Setup, mut drivers: Drivers) -> Result<(), Error> {
    let mut agent = Agent::new(now(), setup);
    let outcome = loop {
        if let ControlFlow::Break(outcome) = drivers.apply_outputs(&mut agent) {
            break outcome;
        }
        let deadline = agent.poll_timeout();
        tokio::select! {
            input = drivers.next() => agent.handle(now(), input),
            () = sleep_until(deadline) => {}
        }
        drivers.feed_ready_inputs(&mut agent);
        if deadline.is_some_and(|deadline| deadline.elapsed() > STALL_THRESHOLD) {
            drivers.catch_up(&mut agent).await;
        }
        let now = now();
        drivers.log_file.trim(now.instant);
        if agent.poll_timeout().is_some_and(|at| at <= now.instant) {
            agent.handle_timeout(now);
        }
    };
    let failure = drivers.keeper.failure.take();
    drivers.finish().await;
    failure.map_or(outcome.map_err(Error::Stopped), Err)
}

impl Drivers {
    async fn next(&mut self) -> Input {
        tokio::select! {
            event = self.network.next() => Input::Net(event),
            input = self.clients.next() => input,
            input = self.keeper.next() => input,
            input = self.disk.next() => input,
            input = self.blobs.next() => input,
            Some(input) = self.results.recv() => input,
            _ = self.sigterm.recv() => Input::Terminate,
            _ = self.sigint.recv() => Input::Terminate,
        }
    }

    /// Gives the agent the inputs that are ready, and returns how many there were.
    fn feed_ready_inputs(&mut self, agent: &mut Agent) -> usize {
        let mut batch = |ready: &mut dyn FnMut() -> Option<Input>| {
            std::iter::from_fn(ready)
                .take(MAX_INPUTS_PER_SOURCE)
                .map(|input| agent.handle(now(), input))
                .count()
        };
        batch(&mut || self.network.try_next().map(Input::Net))
            + batch(&mut || self.disk.next().now_or_never())
            + batch(&mut || self.blobs.next().now_or_never())
            + batch(&mut || self.keeper.next().now_or_never())
            + batch(&mut || self.clients.next().now_or_never())
    }

    /// Lets packets that arrived during a stall get from the kernel to the agent, before any timeout fires.
    async fn catch_up(&mut self, agent: &mut Agent) {
        let mut quiet_rounds = 0;
        for _ in 0..MAX_CATCH_UP_ROUNDS {
            tokio::task::yield_now().await;
            match self.feed_ready_inputs(agent) {
                0 => quiet_rounds += 1,
                _ => quiet_rounds = 0,
            }
            if quiet_rounds == QUIET_ROUNDS {
                break;
            }
        }
    }

    /// Carries out all outputs, and breaks at [`Output::Exit`].
    fn apply_outputs(&mut self, agent: &mut Agent) -> ControlFlow<Result<(), String>> {
        let now = now();
        while let Some(output) = agent.poll_output(now) {
            match output {
                Output::Net(command) => self.network.handle(command),
                Output::Client(client, frame) => self.clients.send(client, frame),
                Output::ClientIfRoom(client, frame) => self.clients.send_if_room(client, frame),
                Output::CloseClient(client) => self.clients.close(client),
                Output::Keeper(frame) => self.keeper.send(frame),
                Output::WriteLog(write) => self.disk.submit(DiskTask::WriteLog(write)),
                Output::BlobRequest(request) => self.blobs.submit(request),
                Output::SaveMeta(meta) => self.disk.submit(DiskTask::SaveMeta(meta)),
                Output::FilterSubmission(task, user, job) => {
                    let results = self.result_sender.clone();
                    submit_hook::start(self.submit_hook.clone(), task, user, job, results)
                }
                Output::FilterUpdate(task, update) => {
                    let results = self.result_sender.clone();
                    submit_hook::start_update(self.submit_hook.clone(), task, update, results)
                }
                Output::Probe(probe) => self.prober.start(probe, self.result_sender.clone()),
                Output::RunProgram(task, run) => {
                    self.programs.start(task, run, self.result_sender.clone())
                }
                Output::KillProgram(task) => self.programs.kill(task),
                Output::Exit(outcome) => return ControlFlow::Break(outcome),
            }
        }
        ControlFlow::Continue(())
    }

    async fn finish(self) {
        let all = async {
            tokio::join!(
                self.network.close(),
                self.clients.finish(),
                self.keeper.finish(),
                self.programs.finish(),
                self.disk.finish(),
                self.blobs.finish()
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
