//! The first node of a launched instance: it runs the command, passes on the keeper's instructions,
//! and shuts the instance down.

use std::ffi::OsStr;
use std::io::{IsTerminal, stdin};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use banyan_api::Client;
use banyan_api::client::Error;
use banyan_api::message::{Await, Change, JobFilter, Request, Response, RunningJobs};
use banyan_node::nest::{Instruction, SCRIPT_FILE};
use banyan_sched::{Environment, JobKind, JobState, count};
use nix::sys::signal::kill;
use nix::unistd::Pid;

use crate::failure::{Context, Failure, Outcome};
use crate::start::events::{Event, Events};
use crate::start::{Plan, agents, command};
use crate::{console, instance, job, nest, sys};

/// How often it looks whether a stopped script has any processes left.
const POLL_INTERVAL: Duration = Duration::from_millis(50);

pub async fn lead(
    plan: &Plan,
    agent: Pid,
    allocation: &Environment,
    events: &mut Events,
    user_group: Option<Pid>,
) -> Outcome {
    let outcome = run_command(plan, agent, allocation, events, user_group).await;
    let is_nest = !allocation.is_empty();
    match shut_down(Client::new(plan.directory.socket(0)), is_nest).await {
        Ok(()) => super::await_end(agent, events).await,
        // The command itself may have shut it down.
        Err(Error::NoAgent { .. }) => {}
        Err(error) => console::warn(&format!("cannot shut the instance down: {error}")),
    }
    outcome
}

async fn run_command(
    plan: &Plan,
    agent: Pid,
    allocation: &Environment,
    events: &mut Events,
    user_group: Option<Pid>,
) -> Outcome {
    let script = Some(plan.directory.path().join(SCRIPT_FILE)).filter(|it| it.exists());
    let words = match &script {
        Some(script) => {
            nest::script::invocation(script, &plan.command).cannot("read the job's script")?
        }
        None => plan.command.clone(),
    };
    let mut command = command::prepare(plan, &words)?;
    let mut group = user_group;
    if !allocation.is_empty() {
        let text = |bytes: &[u8]| OsStr::from_bytes(bytes).to_owned();
        command.envs(
            allocation
                .iter()
                .map(|(name, value)| (text(name), text(value))),
        );
        command.envs(nest::mpirun::settings(
            plan.directory.path(),
            &plan.directory.bin(),
        )?);
        // The script of `batch` is a task, and the command of `alloc` is not.
        if std::env::var_os("SLURM_PROCID").is_some() {
            sys::tell_own_pid(&mut command, "SLURM_TASK_PID")?;
        }
        group = if stdin().is_terminal() {
            user_group
        } else {
            Some(Pid::from_raw(0))
        };
    }
    let pid = command::spawn(command, group)?;
    // With a group of its own, what it has started can be told too.
    let all = if group == user_group {
        pid
    } else {
        Pid::from_raw(-pid.as_raw())
    };
    let (socket, mut is_stopped) = (plan.directory.socket(0), false);
    let see_to = |event| {
        match event {
            Event::Ended(ended, status) if ended == agent && !status.success() => {
                let cause = agents::cause_of_end(plan, 0, status);
                return Err(Failure::new(format!("the first agent has failed: {cause}")));
            }
            // As under Slurm, the children of a script get none.
            Event::Instruction(Instruction::SignalCommand(signal)) => sys::kill(pid, signal),
            Event::Instruction(Instruction::SignalJobs(signal)) => {
                if i32::from(signal) == libc::SIGKILL {
                    sys::kill(all, signal);
                }
                tokio::spawn(signal_jobs(socket.clone(), signal));
            }
            Event::Instruction(Instruction::Stop | Instruction::Quit) => {
                is_stopped = true;
                sys::kill(all, libc::SIGTERM as u8);
                tokio::spawn(cancel_jobs(socket.clone()));
            }
            _ => {}
        }
        Ok(())
    };
    let outcome = command::wait(pid, events, see_to).await;
    // What the script has started has the job's grace too, which the keeper ends.
    while is_stopped && kill(all, None).is_ok() {
        if let Ok(Event::Abandoned) = tokio::time::timeout(POLL_INTERVAL, events.next()).await {
            break;
        }
    }
    outcome
}

/// Jobs that end meanwhile may make it fail, which then needs no word.
async fn signal_jobs(socket: PathBuf, signal: u8) -> Result<(), Error> {
    let mut client = Client::new(socket);
    let jobs = client.jobs(&JobFilter::default()).await?;
    let running = jobs.iter().filter(|job| job.state == JobState::Running);
    let change = |jobs| Change::Signal {
        jobs,
        signal: signal.into(),
    };
    let names = Vec::from_iter(running.map(|job| job.id.into()));
    job::change_all(&mut client, &names, change).await
}

/// A `run` passes SIGTERM on by itself, and its tasks must not get two.
async fn cancel_jobs(socket: PathBuf) -> Result<(), Error> {
    let (mut client, mut names) = (Client::new(socket), Vec::new());
    for job in client.jobs(&JobFilter::default()).await? {
        let name = job.id.into();
        let has_run = job.state == JobState::Running
            && job::detail(&mut client, name).await?.spec.kind == JobKind::Foreground;
        names.extend((!has_run).then_some(name));
    }
    job::change_all(&mut client, &names, Change::Cancel).await
}

async fn shut_down(mut client: Client, tells_of_jobs: bool) -> Result<(), Error> {
    instance::leave_at_once(&mut client).await?;
    let jobs = client.jobs(&JobFilter::default()).await?;
    if tells_of_jobs && !jobs.is_empty() {
        let pending = jobs
            .iter()
            .filter(|job| job.state == JobState::Pending)
            .count();
        console::warn(&format!(
            "cancelling {} ({} running, {pending} pending); `banyan wait --all` would have waited for them",
            count(jobs.len() as u64, "unfinished job"),
            jobs.len() - pending
        ));
    }
    match client
        .call(Request::Await(Await::Shutdown(RunningJobs::Cancel)))
        .await?
    {
        Response::Stopping { .. } => Ok(()),
        _ => Err(Error::Unexpected),
    }
}
