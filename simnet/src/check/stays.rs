//! Prologs and epilogs: on each node, a job's tasks lie between one of each.

use std::collections::{BTreeMap, BTreeSet};

use banyan_node::hooks::HookKind;
use banyan_sched::{JobId, LaunchId};

use super::{Invariant, Verdict};
use crate::Node;

#[derive(Default)]
pub(crate) struct Stays {
    /// Those whose prolog has begun and whose epilog has not ended, with the hook that began last and
    /// whether the prolog has succeeded.
    open: BTreeMap<(Node, JobId), (LaunchId, HookKind, bool)>,
    prologs: BTreeSet<(Node, LaunchId)>,
    /// How many hooks of each kind have begun on each node.
    counts: BTreeMap<(Node, &'static str), usize>,
}

impl Stays {
    pub fn count(&self, node: Node, kind: HookKind) -> usize {
        self.counts.get(&(node, kind.name())).copied().unwrap_or(0)
    }

    pub fn begin(&mut self, node: Node, id: LaunchId, kind: HookKind) -> Verdict {
        *self.counts.entry((node, kind.name())).or_default() += 1;
        let before = self.open.get(&(node, id.job)).copied();
        let is_ready = kind == HookKind::Resize && before.is_some_and(|stay| stay.2);
        self.open.insert((node, id.job), (id, kind, is_ready));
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
            self.open.remove(&(node, id.job));
        } else if let Some(stay) = self.open.get_mut(&(node, id.job))
            && kind == HookKind::Prolog
        {
            stay.2 = has_succeeded;
        }
    }

    /// A keeper that dies runs no epilog, and its successor knows of no prolog.
    pub fn lose(&mut self, node: Node) {
        self.open.retain(|&(other, _), _| other != node);
        self.prologs.retain(|&(other, _)| other != node);
    }

    pub fn check_start(&self, node: Node, job: JobId) -> Verdict {
        let stay = self.open.get(&(node, job));
        Invariant::Bracketed.require(stay.is_some_and(|it| it.2), || {
            format!("on n{node}, tasks of job {job} start after {stay:?}")
        })
    }

    /// A stay that has yet to have its epilog.
    pub fn unfinished(&self, node: Node) -> Option<LaunchId> {
        let mut open = self.open.iter().filter(|((other, _), _)| *other == node);
        open.next().map(|(_, &(id, ..))| id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tasks_need_a_prolog_that_has_succeeded_and_no_hook_comes_twice() {
        let (job, mut stays) = (JobId(1), Stays::default());
        let id = LaunchId { job, number: 1 };
        assert!(stays.begin(1, id, HookKind::Epilog).is_err());
        assert!(stays.begin(0, id, HookKind::Prolog).is_ok());
        assert!(stays.check_start(0, job).is_err());
        stays.end(0, id, HookKind::Prolog, true);
        assert!(stays.check_start(0, job).is_ok());
        assert!(stays.begin(0, id, HookKind::Epilog).is_ok());
        stays.end(0, id, HookKind::Epilog, true);
        assert!(stays.begin(0, id, HookKind::Prolog).is_err());
    }
}
