//! Stops the whole instance. A shutdown is not recorded in the log, so a restart finds none under way.

use std::time::{Duration, Instant};

use banyan_api::message::{Error, Response, ShutdownMode};
use banyan_base::NodeSet;
use banyan_protocol::ToAgent;
use banyan_sched::count;
use banyan_state::Command;

use super::waiters::Waiters;
use crate::leader::context::{Context, InFlight};

/// How long a shutdown waits for cancelled jobs beyond their `kill_grace`.
const KILL_MARGIN: Duration = Duration::from_secs(3);
const ROLL_CALL_TIMEOUT: Duration = Duration::from_secs(2);
/// The time between the answer to the client and the request to halt, so that the answer arrives first.
const HALT_DELAY: Duration = Duration::from_millis(20);

/// The stages of a shutdown, in order.
#[derive(Default)]
pub enum Shutdown {
    #[default]
    NotAsked,
    /// No more jobs start. The [`InFlight`] becomes idle once the job starts that were already proposed are
    /// applied.
    AwaitingJobs(InFlight),
    /// Cancelled jobs and epilogs have until this deadline to end. From here the shutdown continues even if
    /// its client is gone, as the client may have run in one of the cancelled jobs.
    Cancelling(Instant),
    /// The leader has asked every node that is up for a sign of life, so that its answer can name the nodes
    /// that may not stop. These nodes have yet to answer, and have until this deadline.
    RollCall(NodeSet, Instant),
    /// The clients have been answered, and the agents are told to halt at this time.
    Answered(Instant),
    Halting,
}

impl Shutdown {
    pub fn poll_timeout(&self) -> Option<Instant> {
        match self {
            Self::Cancelling(at) | Self::RollCall(_, at) | Self::Answered(at) => Some(*at),
            Self::NotAsked | Self::AwaitingJobs(_) | Self::Halting => None,
        }
    }

    pub fn handle_roll_call_ack(&mut self, nodes: &NodeSet) {
        if let Self::RollCall(silent, _) = self {
            *silent -= nodes;
        }
    }

    pub fn is_under_way(&self) -> bool {
        !matches!(self, Self::NotAsked)
    }

    pub fn advance(&mut self, cx: &mut Context, waiters: &mut Waiters) {
        while let Some(next) = self.next_stage(cx, waiters) {
            *self = next;
        }
    }

    /// Does the work of the current stage. Returns `None` to stay in it.
    fn next_stage(&self, cx: &mut Context, waiters: &mut Waiters) -> Option<Self> {
        let is_asked = waiters.shutdowns().next().is_some();
        let (state, jobs) = (cx.state, cx.state.jobs());
        let is_idle = jobs.active().len() == 0;
        let is_clean = is_idle && jobs.epilog_allocations().next().is_none();
        Some(match self {
            Self::NotAsked if is_asked => {
                let mut in_flight = InFlight::default();
                in_flight.track_proposed(cx);
                Self::AwaitingJobs(in_flight)
            }
            Self::AwaitingJobs(_) if !is_asked => Self::NotAsked,
            Self::AwaitingJobs(in_flight) if in_flight.is_idle(cx) => {
                let may_cancel = waiters.shutdowns().any(|mode| mode == ShutdownMode::Cancel);
                if is_idle || (may_cancel && cx.propose(Command::CancelRunning)) {
                    let kill_grace = state.settings().rules.kill_grace;
                    return Some(Self::Cancelling(cx.now + kill_grace + KILL_MARGIN));
                }
                let running = count(jobs.active().len() as u64, "running job");
                let error = Error::refused(format!(
                    "the instance has {running}; use --wait to let jobs finish, or --force to end them"
                ));
                waiters.answer_shutdowns(cx, |mode| mode == ShutdownMode::Refuse, &Err(error));
                let is_refused = waiters.shutdowns().next().is_none();
                return is_refused.then_some(Self::NotAsked);
            }
            Self::Cancelling(deadline) if is_clean || cx.now >= *deadline => {
                let up = state.nodes().up();
                cx.send_to_agents(up.clone(), ToAgent::RollCall);
                Self::RollCall(up.clone(), cx.now + ROLL_CALL_TIMEOUT)
            }
            Self::RollCall(silent, deadline) if silent.is_empty() || cx.now >= *deadline => {
                let running = jobs.running().flat_map(|attempt| attempt.remaining.keys());
                let mut abandoned = NodeSet::from_iter(running.copied());
                abandoned |= &state.node_allocations().map(|(_, node, _)| node).collect();
                abandoned |= silent;
                abandoned |= &state.nodes().down();
                let abandoned = state.nodes().hostlist(&abandoned);
                waiters.answer_shutdowns(cx, |_| true, &Ok(Response::Stopping { abandoned }));
                Self::Answered(cx.now + HALT_DELAY)
            }
            Self::Answered(at) if cx.now >= *at => {
                cx.overlay.halt();
                Self::Halting
            }
            _ => return None,
        })
    }
}
