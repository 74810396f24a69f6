//! The supervisor: the process that starts the agents and the command, and cleans up after them.

use std::os::unix::net::UnixStream;

use nix::sys::prctl::set_child_subreaper;
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{Pid, getpgrp, setpgid};

use super::events::SupervisorEvents;
use super::{Launcher, StartPlan, cleanup, launched, local};
use crate::failure::{Context, Outcome};
use crate::runtime;

/// What the supervisor works with while the instance runs.
pub struct Supervisor<'a> {
    /// The checked options of `start`.
    pub plan: &'a StartPlan,
    /// The exits of children, and the relayed signals.
    pub events: SupervisorEvents,
    /// The process group that the supervisor has left, and that the command joins.
    pub user_group: Option<Pid>,
}

/// The supervisor's main function. Whatever ends the instance, this function kills all descendants, and
/// removes the instance's directory if it is temporary. `parent_socket` closes when the process that the user
/// started exits.
pub fn run(
    plan: &StartPlan,
    launcher: Option<Launcher>,
    parent_socket: UnixStream,
    mut signal_mask: SigSet,
) -> Outcome {
    // A group whose leader is outside this PID namespace has id 0 here, so the command could not rejoin
    // it. In that case the supervisor stays in the group.
    let user_group = Some(getpgrp()).filter(|group| group.as_raw() != 0);
    if user_group.is_some() {
        setpgid(Pid::from_raw(0), Pid::from_raw(0)).cannot("leave the process group")?;
    }
    set_child_subreaper(true).cannot("become a subreaper")?;
    signal_mask.remove(Signal::SIGCHLD);
    signal_mask.thread_set_mask()?;
    let supervise = async {
        plan.directory.populate(plan.config_text.as_deref())?;
        let supervisor = &mut Supervisor {
            plan,
            events: SupervisorEvents::new(parent_socket)?,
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
            Err(_) => Ok(()),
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
