//! What a job with a limit of tasks on each socket needs of a node.
//!
//! The limit means that the tasks get at most `limit × CPUs per task` CPUs of one socket. The log counts only
//! a node's cores, and a keeper gives out the cores in the order in which jobs start there. So such a job is
//! allocated enough cores that any of them will do, and the keeper picks from what other jobs have left. For
//! example, two tasks with a limit of one need 33 cores of a node with two sockets of 32.

use crate::{Profile, ResourceRequest};

impl ResourceRequest {
    /// The most cores that the job's tasks need in one socket, if the job limits its tasks on each.
    pub fn max_cores_per_socket(&self) -> Option<u64> {
        let tasks = self.refinements.tasks_per_socket?.max(1);
        let cpus = u64::from(tasks) * u64::from(self.cpus_held_per_task());
        Some(cpus.div_ceil(self.cpus_per_core().into()))
    }

    /// The limit of tasks on a socket, and the CPUs of the whole cores that so many tasks take.
    fn full_socket(&self) -> Option<(u64, u64)> {
        let tasks = self.refinements.tasks_per_socket?.max(1);
        let cpus = self.max_cores_per_socket()? * u64::from(self.cpus_per_core());
        Some((tasks.into(), cpus))
    }

    /// The CPUs that `tasks` tasks take on one node. That includes the threads which the limit leaves unused.
    pub(super) fn cpus_for_tasks(&self, tasks: u32) -> u64 {
        let (tasks, each) = (u64::from(tasks), u64::from(self.cpus_held_per_task()));
        match self.full_socket() {
            Some((limit, cpus)) => tasks / limit * cpus + tasks % limit * each,
            None => tasks * each,
        }
    }

    /// The most tasks for which [`Self::cpus_for_tasks`] is at most `cpus`, and
    /// [`Self::cores_for_sockets`] is at most `cores`.
    pub(super) fn tasks_within(&self, profile: &Profile, cpus: u64, cores: u32) -> u64 {
        let each = u64::from(self.cpus_held_per_task());
        let Some(((limit, full), most)) = self.full_socket().zip(self.max_cores_per_socket())
        else {
            return cpus / each;
        };
        // In the worst case, the cores are in as few sockets as possible.
        let (cores, size) = (u64::from(cores), u64::from(profile.largest_socket()));
        let usable = cores / size * most.min(size) + (cores % size).min(most);
        let cpus = cpus.min(usable * u64::from(self.cpus_per_core()));
        cpus / full * limit + (cpus % full / each).min(limit - 1)
    }

    /// The fewest cores among which `tasks` tasks can keep the limit, whichever of the node's cores those
    /// are. It is 0 for a job without a limit.
    pub(super) fn cores_for_sockets(&self, profile: &Profile, tasks: u32) -> u64 {
        self.max_cores_per_socket().map_or(0, |most| {
            let size = u64::from(profile.largest_socket());
            let cpus = self.cpus_for_tasks(self.tasks_with_cpus(tasks));
            let used = cpus.div_ceil(self.cpus_per_core().into());
            let full_sockets = used.saturating_sub(1) / most.min(size);
            used.saturating_add(full_sockets.saturating_mul(size.saturating_sub(most)))
        })
    }
}
