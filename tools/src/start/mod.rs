//! `start`: a whole instance on this machine, for the length of one command.
//!
//! The process that the user started only relays signals. It forks the *warden*, which leaves the
//! user's process group and is the ancestor and subreaper of everything else. So however the first
//! process or its group ends, the warden sees its socket close, and can find all that must go.

mod agents;
mod directory;
mod sweep;
mod warden;

use std::ffi::OsString;
use std::io::Write;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::ExitStatus;

use clap::{Args, value_parser};
use nix::errno::Errno;
use nix::sys::prctl::set_child_subreaper;
use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use nix::sys::signalfd::SignalFd;
use nix::unistd::{ForkResult, Pid};

use self::directory::Directory;
use crate::agent::NodeOptions;
use crate::config::Config;
use crate::failure::{Context, Failure, Outcome};
use crate::run::signals;
use crate::sys;

/// The most agents on one machine. All their sockets must fit in one environment variable.
const MAX_AGENTS: u32 = 1024;
/// Added to a relayed signal's number if the terminal sent it, so that COMMAND has it already.
const FROM_TERMINAL: u8 = 0x80;

#[derive(Args)]
pub struct StartArgs {
    /// How many agents, named n0, n1, ... [default: as many as --state-dir holds, or 1]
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

/// What to start, all checked.
struct Plan {
    count: u32,
    directory: Directory,
    node: NodeOptions,
    /// The text of the configuration file, which may be a pipe that can be read only once.
    config: Option<String>,
    command: Vec<OsString>,
}

pub fn start(args: StartArgs) -> Outcome {
    let plan = plan(args)?;
    sys::keep_child_statuses()?;
    set_child_subreaper(true).cannot("become a subreaper")?;
    // A shell that replaced itself with this process may have left it children of its own.
    let strangers = sweep::children()?;
    let (relay, lifeline) = UnixStream::pair().cannot("make a socket pair")?;
    let watched: SigSet = signals::forwarded().chain([Signal::SIGCHLD]).collect();
    let original_mask = watched.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    match sys::fork().cannot("fork")? {
        ForkResult::Child => {
            drop(relay);
            warden::run(&plan, lifeline, original_mask)
        }
        ForkResult::Parent { child } => {
            drop(lifeline);
            let status = relay_signals(child, &watched, relay)?;
            if let Some(signal) = status.signal() {
                sweep::kill_descendants(&strangers)?;
                plan.directory.remove_if_scratch()?;
                return Err(Failure::new(format!(
                    "the process that watches the instance was ended by signal {signal}"
                )));
            }
            pass_on(status)
        }
    }
}

fn plan(args: StartArgs) -> Outcome<Plan> {
    let check = |path: &PathBuf| {
        Config::read(path).and_then(|text| Config::parse(&text, path).map(|_| text))
    };
    let config = args.node.config.as_ref().map(check).transpose()?;
    let directory = Directory::choose(args.state_dir.as_deref())?;
    let held = directory.nodes_held();
    let count = args.nodes.unwrap_or(held.max(1));
    if count < held {
        return Err(Failure::new(format!(
            "{} holds an instance of {held} nodes, which may have no council with {count}; use -N {held} or more",
            directory.path().display()
        )));
    }
    directory.check(count)?;
    Ok(Plan {
        count,
        directory,
        node: args.node,
        config,
        command: args.command,
    })
}

/// Tells the warden of each signal until it has ended.
fn relay_signals(warden: Pid, watched: &SigSet, mut relay: UnixStream) -> Outcome<ExitStatus> {
    let signals = SignalFd::new(watched).cannot("watch for signals")?;
    loop {
        if let Some((_, status)) = sys::reap(Some(warden))? {
            return Ok(status);
        }
        let info = match signals.read_signal() {
            Ok(Some(info)) if info.ssi_signo != Signal::SIGCHLD as u32 => info,
            Ok(_) | Err(Errno::EINTR) => continue,
            Err(errno) => return Err(errno).cannot("watch for signals"),
        };
        // The terminal's keys reach the whole group, but its hang-up may reach only this process.
        let from_terminal =
            info.ssi_code == libc::SI_KERNEL && info.ssi_signo != Signal::SIGHUP as u32;
        // If the warden has gone, the next turn finds out.
        let _ = relay
            .write_all(&[info.ssi_signo as u8 | if from_terminal { FROM_TERMINAL } else { 0 }]);
    }
}

/// Ends as a shell reports that a child has.
fn pass_on(status: ExitStatus) -> Outcome {
    match (status.signal(), status.code()) {
        (Some(signal), _) => Err(Failure::signalled(signal)),
        (_, Some(code @ 1..)) => Err(Failure::silent(code as u8)),
        _ => Ok(()),
    }
}
