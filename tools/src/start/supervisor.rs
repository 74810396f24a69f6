//! The supervisor: the process that starts the agents and the command, and cleans up after them.

use std::process::ExitStatus;

use nix::sys::prctl::set_child_subreaper;
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::Pid;

use super::events::{SignalSource, SupervisorEvents};
use super::{Launcher, StartPlan, cleanup, launched, local};
use crate::failure::{Context, Outcome};
use crate::runtime;

/// What the supervisor works with while the instance runs.
pub struct Supervisor<'a> {
    /// The checked options of `start`.
    pub plan: &'a StartPlan,
    /// The exits of children, and the relayed signals.
    pub events: SupervisorEvents,
    /// The process group that `start` was run in, which the command joins.
    pub user_group: Option<Pid>,
}

/// The supervisor's main function, which returns how the command ended. Whatever ends the instance, this function kills all descendants, and
/// removes the instance's directory if it is temporary.
pub fn run(
    plan: &StartPlan,
    launcher: Option<Launcher>,
    signals: SignalSource,
    user_group: Option<Pid>,
) -> Outcome<ExitStatus> {
    set_child_subreaper(true).cannot("become a subreaper")?;
    let supervise = async {
        plan.directory.populate(plan.config_text.as_deref())?;
        let supervisor = &mut Supervisor {
            plan,
            events: SupervisorEvents::new(signals)?,
            user_group,
        };
        match launcher {
            Some(launcher) => launched::supervise(supervisor, launcher).await,
            None => local::supervise(supervisor).await,
        }
    };
    let outcome = plan.directory.create().and_then(|()| {
        let lock = plan.directory.lock();
        let outcome = match &lock {
            Ok(_) => runtime::block_on(supervise),
            Err(_) => Ok(ExitStatus::default()),
        };
        let killed = cleanup::kill_descendants(&[]);
        let removed = plan.directory.remove_if_scratch();
        lock.and(killed).and(removed).and(outcome)
    });
    // This process is not in the terminal's foreground group. Block SIGTTOU, so that writing an error message
    // does not suspend the process.
    SigSet::from(Signal::SIGTTOU).thread_block()?;
    outcome
}
