//! `start`: runs an instance for the duration of one command. Either all its agents run on this machine,
//! or a PMI launcher starts one `start` for each node.
//!
//! The process that the user started only relays signals. It forks the *supervisor*, which leaves the
//! user's process group and is the ancestor and subreaper of all other processes. The two processes share a
//! socket pair. When the first process ends for any reason, even a SIGKILL to its whole group, the supervisor
//! sees the socket close, and kills all its descendants.

mod agents;
mod cleanup;
mod command;
mod directory;
mod events;
mod launched;
mod local;
mod supervisor;

use std::ffi::OsString;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;

use banyan_protocol::subinstance::CONFIG_FILE;
use clap::{Args, value_parser};
use nix::sys::prctl::set_child_subreaper;
use nix::sys::signal::SigSet;
use nix::unistd::ForkResult;

use self::command::outcome_from_status;
pub use self::command::user_shell;
pub use self::directory::InstanceDirectory;
pub use self::launched::{Launcher, ParentJob};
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
    command: Vec<OsString>,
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
    run(&plan(args)?, launcher, SigSet::thread_get_mask()?)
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
        command,
    };
    // The keeper has started this process with all signals blocked.
    run(&plan, Some(launcher), SigSet::empty())
}

/// Forks the supervisor, which runs with the signal mask `original_mask`, and relays signals to it.
fn run(plan: &StartPlan, launcher: Option<Launcher>, original_mask: SigSet) -> Outcome {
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
            supervisor::run(plan, launcher, parent_socket, original_mask)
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
        command: args.command,
    })
}
