//! Runs the [`Keeper`] against real processes, pipes and files.

mod agent_connection;
mod attempts;
mod cgroups;
mod child;
mod file_threads;
mod mpirun;
mod output_files;
mod pipes;
mod pmi;
mod pmix;
mod process_tracker;
mod procfs;
mod program;
mod spawn;
mod stdin;
mod subinstance;
mod syscalls;
mod task_wrapper;
mod temp_dirs;
#[cfg(test)]
mod tests;
mod torch;

use std::fs;
use std::ops::ControlFlow;
use std::path::Path;
use std::time::Instant;

use banyan_api::operations::Containment;
use banyan_keeper::Keeper;
use banyan_keeper::io::Output;
use banyan_sched::KeeperId;
use futures_util::FutureExt;
use tokio::signal::unix::{SignalKind, signal};

use self::agent_connection::AgentConnection;
use self::attempts::Attempts;
use self::cgroups::Cgroups;
pub use self::mpirun::NODE_EXPORTS_VARIABLE;
pub use self::procfs::descendants_of_other_programs;
pub use self::task_wrapper::{TASK_WRAPPER_COMMAND, run_task_wrapper};
use crate::Error;
use crate::keeper_id::{self, ID_FILE};
use crate::log_file::LogTrimmer;
use crate::process::{self, sleep_until};
use crate::unix_socket::KEEPER_LOG;

/// The most inputs that one turn takes from each source.
const MAX_INPUTS_PER_SOURCE: usize = 64;

/// Runs a keeper on this thread, for the agent that started this process.
///
/// SIGTERM ends the keeper and all its tasks. So does the removal of the state directory, once no agent is
/// connected.
pub fn run_keeper(state_dir: &Path) -> Result<(), Error> {
    let state_dir = std::path::absolute(state_dir).map_err(Error::file("use", state_dir))?;
    // A keeper lives long, and must not keep a file system from being unmounted.
    std::env::set_current_dir("/").map_err(Error::system("enter /"))?;
    process::block_on(async {
        let id = KeeperId(getrandom::u64().map_err(Error::system("draw random numbers"))?);
        let mut agent = AgentConnection::from_stdin(&state_dir)?;
        let cgroups = Cgroups::acquire();
        let containment = cgroups
            .as_ref()
            .map_or(Containment::Affinity, |_| Containment::Cgroup);
        let mut attempts = Attempts::new(id, cgroups.clone())?;
        let id_file = state_dir.join(ID_FILE);
        replace_predecessor(&id_file, id, cgroups);
        let keeper = Keeper::new(Instant::now(), id, containment);
        let log = LogTrimmer::open(Some(&state_dir.join(KEEPER_LOG)));
        let outcome = serve(keeper, &mut agent, &mut attempts, log).await;
        attempts.kill_all().await;
        // No successor starts while the socket is open, so the id file is still this keeper's own.
        if agent.is_reachable() {
            let _ = fs::remove_file(id_file);
        }
        agent.finish().await;
        outcome
    })
}

/// Removes the processes, cgroups and directories that a killed predecessor has left, and records this
/// keeper's id so that a successor can do the same.
fn replace_predecessor(id_file: &Path, id: KeeperId, cgroups: Option<Cgroups>) {
    if let Some(dead) = keeper_id::read(id_file) {
        tokio::task::spawn_blocking(move || {
            process_tracker::kill_processes_of(dead);
            cgroups.inspect(|cgroups| cgroups.remove_all_of(dead));
            temp_dirs::remove_all_of(dead);
        });
    }
    keeper_id::write(id_file, id);
}

async fn serve(
    mut keeper: Keeper,
    agent: &mut AgentConnection,
    attempts: &mut Attempts,
    mut log: LogTrimmer,
) -> Result<(), Error> {
    let mut terminate = signal(SignalKind::terminate()).map_err(Error::system("handle signals"))?;
    while apply_outputs(&mut keeper, agent, attempts).is_continue() {
        let deadline = keeper.poll_timeout();
        tokio::select! {
            input = agent.next() => match input {
                Some(input) => keeper.handle(Instant::now(), input),
                None => break,
            },
            input = attempts.next() => keeper.handle(Instant::now(), input),
            () = sleep_until(deadline) => {}
            _ = terminate.recv() => break,
        }
        let now = Instant::now();
        log.trim(now);
        let from_agent = std::iter::from_fn(|| agent.next().now_or_never().flatten());
        for input in from_agent.take(MAX_INPUTS_PER_SOURCE) {
            keeper.handle(now, input);
        }
        for input in std::iter::from_fn(|| attempts.try_next()).take(MAX_INPUTS_PER_SOURCE) {
            keeper.handle(now, input);
        }
        if keeper.poll_timeout().is_some_and(|at| at <= now) {
            keeper.handle_timeout(now);
        }
    }
    Ok(())
}

/// Carries out all outputs, and breaks at [`Output::Exit`].
fn apply_outputs(
    keeper: &mut Keeper,
    agent: &AgentConnection,
    attempts: &mut Attempts,
) -> ControlFlow<()> {
    let now = Instant::now();
    while let Some(output) = keeper.poll_output(now) {
        match output {
            Output::Agent(frame) => agent.send(frame),
            Output::RunHook(launch, hook) => attempts.run_hook(launch, &hook),
            Output::KillHook(launch) => attempts.kill_hook(launch),
            Output::CheckDirectory(launch, user, path) => {
                attempts.check_directory(launch, user, path)
            }
            Output::Spawn(spawn) => attempts.spawn(*spawn),
            Output::StartHelper(spawn) => attempts.start_helper(*spawn),
            Output::Pmi(attempt, rank, bytes) => attempts.write_pmi(attempt, rank, bytes),
            Output::Pmix(attempt, message) => attempts.send_to_pmix_host(attempt, message),
            Output::Signal(attempt, signal) => attempts.signal(attempt, signal),
            Output::SignalTasks(attempt, signal) => attempts.signal_tasks(attempt, signal),
            Output::SignalRanks(attempt, signal) => attempts.signal_ranks(attempt, signal),
            Output::Freeze(attempt, is_frozen) => attempts.freeze(attempt, is_frozen),
            Output::InstructSubinstance(attempt, message) => {
                attempts.instruct_subinstance(attempt, message)
            }
            Output::Cleanup(attempt) => attempts.start_cleanup(attempt),
            Output::Measure(attempt) => attempts.measure(attempt),
            Output::ReadClock(attempt) => attempts.read_clock(attempt),
            Output::PauseReading(attempt) => attempts.pause_reading(attempt, true),
            Output::ResumeReading(attempt) => attempts.pause_reading(attempt, false),
            Output::WriteStdin(attempt, bytes) => attempts.write_stdin(attempt, bytes),
            Output::CloseStdin(attempt) => attempts.close_stdin(attempt),
            Output::ResizeTerminal(attempt, window) => attempts.resize_terminal(attempt, window),
            Output::WriteFiles(attempt, writes) => attempts.write_files(attempt, writes),
            Output::StopAwaitingReaders(attempt) => attempts.stop_awaiting_readers(attempt),
            Output::FreeAttempt(attempt) => attempts.free(attempt),
            Output::Exit => return ControlFlow::Break(()),
        }
    }
    ControlFlow::Continue(())
}
