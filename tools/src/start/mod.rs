//! `start`: runs an instance for the duration of one command. Either all its agents run on this machine,
//! or a PMI launcher starts one `start` for each node.
//!
//! The process that the user started only relays signals. It forks the *supervisor*, which leaves the
//! user's process group and is the ancestor and subreaper of all other processes. The two processes share a
//! socket pair. When the first process ends for any reason, even a SIGKILL to its whole group, the supervisor
//! sees the socket close, and kills all its descendants.
//!
//! A node of a subinstance is only the supervisor, because a keeper cleans up after it.

mod agents;
mod cleanup;
mod command;
mod directory;
mod events;
mod launched;
mod local;
mod supervisor;

use std::ffi::{OsStr, OsString};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::Command;

use banyan_protocol::subinstance::CONFIG_FILE;
use clap::{Args, value_parser};
use nix::sys::prctl::set_child_subreaper;
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{ForkResult, Pid, getpgrp, setpgid};

use self::command::outcome_from_status;
pub use self::command::user_shell;
pub use self::directory::InstanceDirectory;
use self::events::SignalSource;
pub use self::launched::{DETAILS_REQUEST, Launcher, ParentJob, print_primary_details};
use crate::agent::NodeOptions;
use crate::config::Config;
use crate::failure::{Context, Failure, Outcome};
use crate::{subinstance, sys};

/// The most agents on one machine. The paths of all their sockets must fit in one environment variable.
const MAX_AGENTS: u32 = 1024;

#[derive(Args)]
pub struct StartArgs {
    /// How many agents, named n0, n1, ... [default: one for each task of a PMI launcher,
    /// or as many as --state-dir holds, or 1]
    #[arg(short = 'N', long, value_name = "COUNT", value_parser = value_parser!(u32).range(1..=i64::from(MAX_AGENTS)))]
    nodes: Option<u32>,
    /// Keep the state here, where a later `start` resumes it [default: scratch, removed at the end]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// Put Banyan's sbatch, srun and so on first on PATH, before those of a real Slurm [default: last]
    #[arg(long)]
    slurm: bool,
    #[command(flatten)]
    node: NodeOptions,
    /// What to run once all agents are up [default: your shell]
    #[arg(trailing_var_arg = true)]
    command: Vec<OsString>,
}

#[derive(Args)]
pub struct SubinstanceArgs {
    directory: PathBuf,
    #[arg(last = true)]
    command: Vec<OsString>,
}

/// The checked options of `start`.
struct StartPlan {
    /// How many agents run on this machine.
    agent_count: u32,
    directory: InstanceDirectory,
    node_options: NodeOptions,
    /// The text of the configuration file. It is kept, as the file may be a pipe that can be read only once.
    config_text: Option<String>,
    /// Whether Banyan's Slurm commands come before a real Slurm's on PATH.
    prefers_own_slurm: bool,
    command: Vec<OsString>,
}

impl StartPlan {
    /// A command for a child of the supervisor.
    fn child_command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        if self.directory.is_subinstance() {
            // This supervisor blocks the signals that it reads.
            sys::unblock_signals_in(&mut command);
        }
        command
    }
}

/// Runs `banyan start`.
pub fn start(args: StartArgs) -> Outcome {
    let launcher = match args.nodes {
        None => Launcher::detect(false)?,
        Some(_) => None,
    };
    if launcher.is_some() && args.state_dir.is_some() {
        return Err(Failure::usage(
            "under a launcher an instance is always new; leave out --state-dir, or give -N",
        ));
    }
    run(&plan(args)?, launcher)
}

/// Runs one node of a subinstance. The keeper has created its directory.
pub fn run_subinstance(SubinstanceArgs { directory, command }: SubinstanceArgs) -> Outcome {
    let launcher =
        Launcher::detect(true)?.ok_or_else(|| Failure::new("only a keeper runs this"))?;
    let mut node_options = NodeOptions::default();
    if directory.join(CONFIG_FILE).exists() {
        // Relative paths in the configuration start from the job's working directory.
        node_options.config = Some(std::path::absolute(CONFIG_FILE)?);
    }
    let plan = StartPlan {
        agent_count: 1,
        directory: InstanceDirectory::from_keeper(directory),
        node_options,
        config_text: None,
        prefers_own_slurm: true,
        command,
    };
    subinstance::clear_environment();
    let is_secondary = launcher
        .parent
        .as_ref()
        .is_some_and(|parent| parent.primary.is_some());
    if launcher.rank == 0 && !is_secondary {
        subinstance::load_login_environment()?;
    }
    // The keeper has started this process with all signals blocked, so none has been lost.
    let source = SignalSource::Own(events::catch_own_signals()?);
    let status = supervisor::run(&plan, Some(launcher), source, Some(getpgrp()))?;
    // The keeper takes the end of this process for that of the command.
    status.signal().into_iter().for_each(sys::die_of);
    outcome_from_status(status)
}

/// Forks the supervisor, and relays signals to it.
fn run(plan: &StartPlan, launcher: Option<Launcher>) -> Outcome {
    let mut original_mask = SigSet::thread_get_mask()?;
    subinstance::clear_environment();
    sys::reset_sigchld()?;
    set_child_subreaper(true).cannot("become a subreaper")?;
    // A shell that started this process with `exec` may have left it child processes. These must not be
    // killed.
    let inherited_children = cleanup::children()?;
    let (relay, parent_socket) = UnixStream::pair().cannot("make a socket pair")?;
    let watched = events::watched_signals();
    watched.thread_block()?;
    match sys::fork().cannot("fork")? {
        ForkResult::Child => {
            drop(relay);
            let user_group = leave_process_group()?;
            original_mask.remove(Signal::SIGCHLD);
            original_mask.thread_set_mask()?;
            outcome_from_status(supervisor::run(
                plan,
                launcher,
                SignalSource::Parent(parent_socket),
                user_group,
            )?)
        }
        ForkResult::Parent { child } => {
            drop((parent_socket, launcher));
            let status = events::relay_signals(child, &watched, relay)?;
            if let Some(signal) = status.signal() {
                cleanup::kill_descendants(&inherited_children)?;
                plan.directory.remove_if_scratch()?;
                return Err(Failure::new(format!(
                    "the process that watches the instance was ended by signal {signal}"
                )));
            }
            outcome_from_status(status)
        }
    }
}

/// Moves this process into a process group of its own, and returns the group that it has left.
fn leave_process_group() -> Outcome<Option<Pid>> {
    // A group whose leader is outside this PID namespace has id 0 here, so the command could not rejoin
    // it. In that case the supervisor stays in the group.
    let user_group = Some(getpgrp()).filter(|group| group.as_raw() != 0);
    if user_group.is_some() {
        setpgid(Pid::from_raw(0), Pid::from_raw(0)).cannot("leave the process group")?;
    }
    Ok(user_group)
}

fn plan(args: StartArgs) -> Outcome<StartPlan> {
    let config = args.node.config.as_deref();
    let config_text = config.map(Config::read_checked).transpose()?;
    let directory = InstanceDirectory::choose(args.state_dir.as_deref())?;
    let stored_nodes = directory.stored_node_count();
    let agent_count = args.nodes.unwrap_or(stored_nodes.max(1));
    if agent_count < stored_nodes {
        return Err(Failure::new(format!(
            "{} holds an instance of {stored_nodes} nodes, whose council may have no majority with only {agent_count}; use -N {stored_nodes} or more",
            directory.path().display()
        )));
    }
    directory.check(agent_count)?;
    Ok(StartPlan {
        agent_count,
        directory,
        node_options: args.node,
        config_text,
        prefers_own_slurm: args.slurm,
        command: args.command,
    })
}
