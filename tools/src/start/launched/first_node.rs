//! The first node of an instance under a launcher: it runs the command, acts on the control messages of the
//! enclosing job's keeper, and shuts the instance down.

use std::cell::Cell;
use std::ffi::OsStr;
use std::io::{IsTerminal, stdin};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::rc::Rc;
use std::time::Duration;

use banyan_api::Client;
use banyan_api::client::{Error, SOCKET_VARIABLE};
use banyan_api::message::{Change, JobFilter, ShutdownMode};
use banyan_api::view::JobInfo;
use banyan_pmi::MPIRUN_DAEMONS;
use banyan_protocol::slurm::TASK_PID;
use banyan_protocol::subinstance::{ControlMessage, SCRIPT_FILE, id_prefix};
use banyan_sched::{Environment, JobKind, JobState, Timestamp, count};
use nix::sys::signal::kill;
use nix::unistd::{Pid, getpgid};

use super::activation::{self, WaitingSocket};
use super::local_agent::LocalAgent;
use super::step_recorder::StepRecorder;
use crate::failure::{Context, Failure, Outcome};
use crate::start::events::SupervisorEvent;
use crate::start::supervisor::Supervisor;
use crate::start::{agents, command};
use crate::subinstance::{EnclosingJob, host_files, mpirun};
use crate::{console, instance, job, subinstance, sys};

/// How often to check whether a script that was told to stop still has processes.
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// Runs the command and then shuts the instance down. `allocation` holds the variables that describe the
/// enclosing job, and is empty unless this is a subinstance.
pub async fn run(
    supervisor: &mut Supervisor<'_>,
    agent: &LocalAgent<'_>,
    allocation: &Environment,
    attempt: u32,
) -> Outcome<ExitStatus> {
    let (directory, job) = (
        &supervisor.plan.directory,
        EnclosingJob::from_variables(allocation),
    );
    let waiting_socket = match agent.pid.get() {
        None => Some(WaitingSocket::bind(directory)?),
        Some(_) => activation::open_command_socket(directory).map(|()| None)?,
    };
    let (mut is_up, mut recorder) = (waiting_socket.is_none(), None);
    let stopped_at = Rc::new(Cell::new(None));
    let serve = async {
        if let Some((socket, job)) = waiting_socket.zip(job.as_ref()) {
            agent.start_on_first_use(socket, job).await?;
            is_up = true;
        }
        match job.as_ref().filter(|_| !id_prefix(allocation).is_root()) {
            Some(job) => {
                let subinstance = || Client::new(directory.socket(0));
                let recorder = recorder.insert(StepRecorder::new(
                    subinstance(),
                    job,
                    attempt,
                    stopped_at.clone(),
                ));
                tokio::select! {
                    never = recorder.follow() => never,
                    never = host_files::follow(subinstance(), directory.path(), &job.request) => never,
                }
            }
            None => std::future::pending().await,
        }
    };
    let outcome = tokio::select! {
        biased;
        failure = serve => failure,
        outcome = run_command(supervisor, agent, allocation, &stopped_at) => outcome,
    };
    // An instance that never came up has no jobs, and is killed with the supervisor's other descendants.
    let Some(pid) = agent.pid.get().filter(|_| is_up) else {
        return outcome;
    };
    match shut_down(Client::new(directory.socket(0)), job.is_some(), recorder).await {
        Ok(()) => super::await_agent_exit(pid, &mut supervisor.events).await,
        // The command itself may have shut the instance down.
        Err(Error::NoAgent { .. }) => {}
        Err(error) => console::warn(&format!("cannot shut the instance down: {error}")),
    }
    outcome
}

/// Runs the command. If the job is told to stop, this sets `stopped_at` to the time.
async fn run_command(
    supervisor: &mut Supervisor<'_>,
    agent: &LocalAgent<'_>,
    allocation: &Environment,
    stopped_at: &Cell<Option<Timestamp>>,
) -> Outcome<ExitStatus> {
    let Supervisor { plan, events, .. } = supervisor;
    let script = Some(plan.directory.path().join(SCRIPT_FILE)).filter(|path| path.exists());
    let (mut words, mut bash_env) = (plan.command.clone(), None);
    if let Some(script) = script {
        words = subinstance::script::invocation(&script, &words).cannot("read the job's script")?;
        bash_env = subinstance::script::path_keeper(&mut words, &plan.directory.bin())?;
    }
    let mut command = command::prepare(plan, &words)?;
    command.envs(bash_env.map(|file| (subinstance::script::BASH_ENV, file)));
    let mut group = supervisor.user_group;
    if EnclosingJob::from_variables(allocation).is_some() {
        for (name, value) in allocation {
            command.env(OsStr::from_bytes(name), OsStr::from_bytes(value));
        }
        command.env(SOCKET_VARIABLE, plan.directory.command_socket());
        let (directory, bin) = (plan.directory.path(), plan.directory.bin());
        command.envs(mpirun::variables(directory, &bin));
        // As in Slurm, the script of `batch` has a task's variables, and the command of `alloc` does not.
        if std::env::var_os("SLURM_PROCID").is_some() {
            sys::export_child_pid(&mut command, TASK_PID)?;
        }
        if !stdin().is_terminal() {
            group = Some(Pid::from_raw(0));
        }
    }
    let pid = command::spawn(command, group)?;
    // If the command has its own process group, its descendants can be signalled too.
    let process_or_group = match group == supervisor.user_group {
        true => pid,
        false => Pid::from_raw(-pid.as_raw()),
    };
    let socket = plan.directory.socket(0);
    let on_event = |event| {
        match event {
            SupervisorEvent::ChildExited(ended, status)
                if Some(ended) == agent.pid.get() && !status.success() =>
            {
                let cause = agents::describe_exit(plan, 0, status);
                return Err(Failure::new(format!("the first agent has failed: {cause}")));
            }
            // As under Slurm, the script's children do not get the signal.
            SupervisorEvent::Instruction(ControlMessage::SignalCommand(signal)) => {
                sys::kill(pid, signal)
            }
            // An `srun` would pass the signal on to its tasks, which are sent their own.
            SupervisorEvent::Instruction(ControlMessage::SignalCommandTree(signal)) => {
                (banyan_node::descendants_of_other_programs().into_iter())
                    .for_each(|process| sys::kill(process, signal))
            }
            SupervisorEvent::Instruction(ControlMessage::SignalJobs(signal)) => {
                if i32::from(signal) == libc::SIGKILL {
                    sys::kill(process_or_group, signal);
                }
                tokio::spawn(signal_jobs(socket.clone(), signal));
            }
            SupervisorEvent::Instruction(ControlMessage::Stop | ControlMessage::Quit) => {
                stopped_at.set(stopped_at.get().or(Some(job::now())));
                // On a terminal the command may share the group of this process, which ignores its own signals.
                let group = getpgid(Some(pid))
                    .ok()
                    .filter(|_| plan.directory.is_subinstance());
                let target = group.map_or(process_or_group, |group| Pid::from_raw(-group.as_raw()));
                sys::kill(target, libc::SIGTERM as u8);
                tokio::spawn(cancel_jobs(socket.clone()));
            }
            _ => {}
        }
        Ok(())
    };
    let outcome = command::wait(pid, events, on_event).await;
    // The script's remaining processes get the job's grace period too. The keeper kills them when that period
    // ends.
    while stopped_at.get().is_some() && kill(process_or_group, None).is_ok() {
        if let Ok(SupervisorEvent::ParentExited) =
            tokio::time::timeout(POLL_INTERVAL, events.next()).await
        {
            break;
        }
    }
    outcome
}

/// Signals all running jobs. This may fail if a job ends meanwhile, which is not worth reporting.
async fn signal_jobs(socket: PathBuf, signal: u8) -> Outcome {
    let mut client = Client::new(socket);
    let jobs = client.jobs(&JobFilter::default()).await?;
    let running = jobs.iter().filter(|job| job.state == JobState::Running);
    let change = |jobs| Change::Signal {
        jobs,
        signal: signal.into(),
    };
    let selectors = Vec::from_iter(running.map(|job| job.id.into()));
    job::change_all(&mut client, &selectors, change).await
}

/// Cancels all jobs except running foreground ones. The `banyan run` of such a job forwards SIGTERM itself,
/// and the tasks must not get the signal twice.
async fn cancel_jobs(socket: PathBuf) -> Outcome {
    let (mut client, mut selectors) = (Client::new(socket), Vec::new());
    for job in client.jobs(&JobFilter::default()).await? {
        let selector = job.id.into();
        let is_running_foreground = job.state == JobState::Running
            && client.job(selector).await?.spec.kind == JobKind::Foreground;
        selectors.extend((!is_running_foreground).then_some(selector));
    }
    job::change_all(&mut client, &selectors, Change::Cancel).await
}

async fn shut_down(
    mut client: Client,
    warns_of_jobs: bool,
    recorder: Option<StepRecorder>,
) -> Result<(), Error> {
    instance::leave_at_once(&mut client).await?;
    let jobs = client.jobs(&JobFilter::default()).await?;
    // After an abort, an `mpirun` does not wait for its daemons.
    let is_of_mpirun = |job: &JobInfo| MPIRUN_DAEMONS.contains(&&*job.name);
    if warns_of_jobs && !jobs.iter().all(is_of_mpirun) {
        let is_pending = |job: &&JobInfo| job.state == JobState::Pending;
        let pending = jobs.iter().filter(is_pending).count();
        console::warn(&format!(
            "the script has ended, so cancelling {} ({} running, {pending} pending); end it with `wait` for background steps, or `banyan wait --all` for submitted jobs",
            count(jobs.len() as u64, "unfinished job"),
            jobs.len() - pending
        ));
    }
    if let Some(recorder) = recorder
        && let Err(error) = recorder.finish(jobs).await
    {
        console::warn(&format!("cannot record the job's last steps: {error}"));
    }
    client.shutdown(ShutdownMode::Cancel).await.map(drop)
}
