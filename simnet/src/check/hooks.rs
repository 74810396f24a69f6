//! Checks that on each node a job's tasks run between one successful prolog and one epilog.

use std::collections::{BTreeMap, BTreeSet};

use banyan_protocol::hooks::HookKind;
use banyan_sched::{JobId, LaunchId};

use super::{Invariant, SimResult};
use crate::Node;

#[derive(Default)]
pub(crate) struct HookChecker {
    /// The node allocations whose prolog has begun and whose epilog has not ended. Each has its launch, the
    /// hook that began last, and whether tasks may start because the prolog has succeeded.
    open_allocations: BTreeMap<(Node, JobId), (LaunchId, HookKind, bool)>,
    /// Every prolog that has begun, so that a repeat is noticed.
    prologs: BTreeSet<(Node, LaunchId)>,
    /// How many hooks of each kind have begun on each node.
    counts: BTreeMap<(Node, &'static str), usize>,
}

impl HookChecker {
    pub fn count(&self, node: Node, kind: HookKind) -> usize {
        self.counts.get(&(node, kind.name())).copied().unwrap_or(0)
    }

    pub fn begin(&mut self, node: Node, id: LaunchId, kind: HookKind) -> SimResult {
        *self.counts.entry((node, kind.name())).or_default() += 1;
        let before = self.open_allocations.get(&(node, id.job)).copied();
        let is_ready = kind == HookKind::Resize && before.is_some_and(|allocation| allocation.2);
        self.open_allocations
            .insert((node, id.job), (id, kind, is_ready));
        let is_in_order = match (kind, before) {
            (HookKind::Prolog, None) => self.prologs.insert((node, id)),
            (HookKind::Prolog, _) | (_, None | Some((_, HookKind::Epilog, _))) => false,
            (_, Some((launch, ..))) => launch == id,
        };
        Invariant::Bracketed.require(is_in_order, || {
            format!("on n{node}, the {kind:?} of {id} follows {before:?}")
        })
    }

    pub fn end(&mut self, node: Node, id: LaunchId, kind: HookKind, has_succeeded: bool) {
        if kind == HookKind::Epilog {
            self.open_allocations.remove(&(node, id.job));
        } else if let Some(allocation) = self.open_allocations.get_mut(&(node, id.job))
            && kind == HookKind::Prolog
        {
            allocation.2 = has_succeeded;
        }
    }

    /// Called when the node's keeper dies. That keeper runs no epilog, and the next keeper does not know
    /// which prologs have run.
    pub fn forget_node(&mut self, node: Node) {
        self.open_allocations.retain(|&(other, _), _| other != node);
        self.prologs.retain(|&(other, _)| other != node);
    }

    pub fn check_start(&self, node: Node, job: JobId) -> SimResult {
        let allocation = self.open_allocations.get(&(node, job));
        Invariant::Bracketed.require(allocation.is_some_and(|open| open.2), || {
            format!("on n{node}, tasks of job {job} start after {allocation:?}")
        })
    }

    /// One of the launches on the node whose epilog has not yet ended, if there are any.
    pub fn awaiting_epilog(&self, node: Node) -> Option<LaunchId> {
        let mut open = self.open_allocations.iter();
        let (_, &(id, ..)) = open.find(|((other, _), _)| *other == node)?;
        Some(id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tasks_need_a_prolog_that_has_succeeded_and_no_hook_comes_twice() {
        let (job, mut hook_checker) = (JobId(1), HookChecker::default());
        let id = LaunchId { job, number: 1 };
        assert!(hook_checker.begin(1, id, HookKind::Epilog).is_err());
        assert!(hook_checker.begin(0, id, HookKind::Prolog).is_ok());
        assert!(hook_checker.check_start(0, job).is_err());
        hook_checker.end(0, id, HookKind::Prolog, true);
        assert!(hook_checker.check_start(0, job).is_ok());
        assert!(hook_checker.begin(0, id, HookKind::Epilog).is_ok());
        hook_checker.end(0, id, HookKind::Epilog, true);
        assert!(hook_checker.begin(0, id, HookKind::Prolog).is_err());
    }
}
