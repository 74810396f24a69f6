//! Decides when to plan delegations. The leader plans them itself, whoever owns `sched`, because only the
//! leader hears from the children.

use std::time::Instant;

use banyan_base::cbor;
use banyan_protocol::SchedScope;
use banyan_raft::MAX_COMMAND_BYTES;
use banyan_sched::{DelegationAction, JobId, plan_delegations};
use banyan_state::Command;
use banyan_state::federation::PeerViews;

use crate::leader::context::{Context, InFlight};
use crate::scheduler::throttle_deadline;

/// A log entry holds several steps, each a `DelegationAction`. No further step is added once the entry has
/// this many bytes.
const TARGET_ENTRY_BYTES: usize = 256 << 10;
/// The largest step that is sure to fit as the last one of an entry.
const MAX_STEP_BYTES: usize = MAX_COMMAND_BYTES - TARGET_ENTRY_BYTES - 1024;

#[derive(Default)]
pub struct Delegator {
    is_dirty: bool,
    throttled_until: Option<Instant>,
    in_flight: InFlight,
}

impl Delegator {
    pub fn mark_dirty(&mut self) {
        self.is_dirty = true;
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        self.throttled_until.filter(|_| self.is_dirty)
    }

    /// Plans and proposes delegations, if anything has changed. While the instance is stopping, the plan
    /// takes back every job that it can.
    pub fn propose_delegations(
        &mut self,
        cx: &mut Context,
        scope: &SchedScope,
        is_stopping: bool,
        peer_views: &PeerViews,
    ) {
        self.throttled_until.take_if(|until| cx.now >= *until);
        let table = cx.state.jobs();
        if self.throttled_until.is_some()
            || !self.in_flight.is_idle(cx)
            || !std::mem::take(&mut self.is_dirty)
        {
            return;
        }
        let has_work = table.has_queued_jobs() || table.waiting_delegations().next().is_some();
        if !has_work || cx.state.federation().children().next().is_none() {
            return;
        }
        let targets = match is_stopping {
            true => Vec::new(),
            false => cx.state.targets(&scope.nodes, peer_views),
        };
        let plan_input = cx.state.plan_input(cx.stamp, &scope.blocked);
        let (steps, cost) = plan_delegations(&plan_input, targets.iter());
        self.throttled_until = throttle_deadline(cx.now, cost);
        if !steps.is_empty() {
            self.in_flight
                .propose(cx, Command::Delegations(fit_into_one_entry(steps)));
        }
    }
}

/// Keeps as many steps as fit into one entry, and fails a job whose step alone is too large. The log would
/// refuse an oversized entry each time, and no job behind it would ever be delegated.
fn fit_into_one_entry(steps: Vec<DelegationAction>) -> Vec<DelegationAction> {
    let (mut entry, mut bytes) = (Vec::new(), 0);
    for step in steps {
        let size = cbor::encode(&step).len();
        entry.push(match step {
            DelegationAction::Delegate(plan) if size > MAX_STEP_BYTES => {
                DelegationAction::FailTooLarge(JobId(plan.jobs.start))
            }
            step => step,
        });
        bytes += size;
        if bytes >= TARGET_ENTRY_BYTES {
            break;
        }
    }
    entry
}

#[cfg(test)]
mod tests {
    use banyan_sched::{DelegationPlan, NamedLayout};

    use super::*;

    fn delegation(job: u64, bytes: usize) -> DelegationAction {
        DelegationAction::Delegate(DelegationPlan {
            jobs: job..job + 1,
            update_id: 0,
            partition: 0,
            size: Default::default(),
            parts: Vec::new(),
            layout: Some(NamedLayout {
                nodelist: "n".repeat(bytes),
                tasks: Vec::new(),
            }),
        })
    }

    #[test]
    fn an_entry_fits_the_log_whatever_is_delegated() {
        let entry = |bytes| {
            fit_into_one_entry(vec![
                delegation(1, TARGET_ENTRY_BYTES - 99),
                delegation(2, bytes),
                delegation(3, 1),
            ])
        };
        let (fits, overflows) = (entry(MAX_STEP_BYTES - 99), entry(MAX_STEP_BYTES));
        assert!(matches!(
            fits[..],
            [DelegationAction::Delegate(_), DelegationAction::Delegate(_)]
        ));
        assert!(cbor::encode(&Command::Delegations(fits)).len() < MAX_COMMAND_BYTES);
        assert!(matches!(
            overflows[..],
            [_, DelegationAction::FailTooLarge(JobId(2))]
        ));
    }
}
