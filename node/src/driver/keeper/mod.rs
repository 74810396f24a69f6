//! Runs the [`Keeper`] against real processes, pipes and files.

mod agent_link;
mod attempts;
mod cgroups;
mod child;
mod directory;
mod escort;
mod file_threads;
mod files;
mod hooks;
mod lineage;
mod nest;
mod pipes;
mod pmi;
mod pmix;
mod procfs;
mod program;
mod spawn;
mod stdin;
mod syscalls;
#[cfg(test)]
mod tests;

use std::fs;
use std::ops::ControlFlow;
use std::path::Path;
use std::time::Instant;

use banyan_api::operations::Containment;
use banyan_sched::KeeperId;
use futures_util::FutureExt;
use tokio::signal::unix::{SignalKind, signal};

use self::agent_link::AgentLink;
use self::attempts::Attempts;
use self::cgroups::Cgroups;
pub use self::escort::{ESCORT_COMMAND, run_escort};
use super::Error;
use super::keeper_id::{self, ID_FILE};
use super::local::KEEPER_LOG;
use super::log_file::LogFile;
use super::process::{self, sleep_until};
use crate::keeper::Keeper;
use crate::keeper::io::Output;

/// The most inputs that one turn takes from each source.
const BATCH: usize = 64;

/// Runs a keeper on this thread, for the agent that started this process.
///
/// SIGTERM ends it and all its tasks. So does the removal of the state directory, once no agent
/// is connected.
pub fn run_keeper(state_dir: &Path) -> Result<(), Error> {
    let state_dir = std::path::absolute(state_dir).map_err(Error::file("use", state_dir))?;
    // A keeper lives long, and must not keep a file system from being unmounted.
    std::env::set_current_dir("/").map_err(Error::system("enter /"))?;
    process::block_on(async {
        let id = KeeperId(getrandom::u64().map_err(Error::system("draw random numbers"))?);
        let mut agent = AgentLink::inherit(&state_dir)?;
        let cgroups = Cgroups::claim();
        let containment = cgroups
            .as_ref()
            .map_or(Containment::Affinity, |_| Containment::Cgroup);
        let mut attempts = Attempts::new(id, cgroups.clone())?;
        let id_file = state_dir.join(ID_FILE);
        succeed(&id_file, id, cgroups);
        let keeper = Keeper::new(Instant::now(), id, containment);
        let log = LogFile::open(Some(&state_dir.join(KEEPER_LOG)));
        let outcome = serve(keeper, &mut agent, &mut attempts, log).await;
        attempts.kill_all().await;
        // No successor starts while the socket is open, so the file is not yet another's.
        if agent.is_reachable() {
            let _ = fs::remove_file(id_file);
        }
        agent.finish().await;
        outcome
    })
}

/// Clears away what a killed predecessor's tasks left, and notes this keeper's id for the next.
fn succeed(id_file: &Path, id: KeeperId, cgroups: Option<Cgroups>) {
    if let Some(dead) = keeper_id::read(id_file) {
        tokio::task::spawn_blocking(move || {
            lineage::kill_heirs_of(dead);
            cgroups.inspect(|it| it.remove_all_of(dead));
            directory::remove_all_of(dead);
        });
    }
    keeper_id::write(id_file, id);
}

async fn serve(
    mut keeper: Keeper,
    agent: &mut AgentLink,
    attempts: &mut Attempts,
    mut log: LogFile,
) -> Result<(), Error> {
    let mut terminate = signal(SignalKind::terminate()).map_err(Error::system("handle signals"))?;
    while obey(&mut keeper, agent, attempts).is_continue() {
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
        for input in std::iter::from_fn(|| agent.next().now_or_never().flatten()).take(BATCH) {
            keeper.handle(now, input);
        }
        for input in std::iter::from_fn(|| attempts.try_next()).take(BATCH) {
            keeper.handle(now, input);
        }
        if keeper
            .poll_timeout()
            .is_some_and(|deadline| deadline <= now)
        {
            keeper.handle_timeout(now);
        }
    }
    Ok(())
}

/// Carries out all outputs, and breaks at [`Output::Exit`].
fn obey(keeper: &mut Keeper, agent: &AgentLink, attempts: &mut Attempts) -> ControlFlow<()> {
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
            Output::Pmi(attempt, rank, bytes) => attempts.write_pmi(attempt, rank, bytes),
            Output::Pmix(attempt, message) => attempts.tell_host(attempt, message),
            Output::Signal(attempt, signal) => attempts.signal(attempt, signal),
            Output::SignalTasks(attempt, signal) => attempts.signal_tasks(attempt, signal),
            Output::Instruct(attempt, instruction) => attempts.instruct(attempt, instruction),
            Output::Sweep(attempt) => attempts.sweep(attempt),
            Output::PauseReading(attempt) => attempts.pause_reading(attempt, true),
            Output::ResumeReading(attempt) => attempts.pause_reading(attempt, false),
            Output::WriteInput(attempt, bytes) => attempts.write_input(attempt, bytes),
            Output::CloseInput(attempt) => attempts.close_input(attempt),
            Output::Resize(attempt, window) => attempts.resize(attempt, window),
            Output::WriteFiles(attempt, writes) => attempts.write_files(attempt, writes),
            Output::Release(attempt) => attempts.release(attempt),
            Output::Exit => return ControlFlow::Break(()),
        }
    }
    ControlFlow::Continue(())
}
