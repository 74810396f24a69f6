//! Reaping tasks, and killing what they leave behind.

use std::time::{Duration, Instant};

use banyan_sched::{AttemptId, Exit};

use super::{Attempts, Phase};
use crate::driver::keeper::lineage::{self, Owner, SIGKILL};
use crate::driver::keeper::pmix::Pmix;
use crate::driver::keeper::{pmi, procfs, syscalls};
use crate::keeper::io::Input;

/// How often a sweep looks again while processes are left.
const SWEEP_INTERVAL: Duration = Duration::from_millis(10);
/// After this, a sweep leaves behind what will not die.
const SWEEP_TIMEOUT: Duration = Duration::from_secs(5);

impl Attempts {
    pub(super) fn reap(&mut self) {
        while let Some(child) = syscalls::ended_child() {
            let payer = self.lineage.payer(child);
            let Some((exit, usage)) = syscalls::reap(child) else {
                break;
            };
            if let Some(attempt) = payer.and_then(|id| self.attempts.get_mut(&id)) {
                attempt.usage.add(usage);
            }
            self.given_up.remove(&child);
            let failure = self.spawner.reaped(child);
            if let Some((id, rank)) = self.lineage.reaped(child) {
                let cgroup = self
                    .attempts
                    .get(&id)
                    .and_then(|it| it.confinement.cgroup.as_ref());
                if exit != Exit::Code(0) && cgroup.is_some_and(|it| it.has_run_out_of_memory()) {
                    self.ready.push_back(Input::OutOfMemory(id));
                }
                self.close_pmi(id, rank);
                self.ready.push_back(match failure {
                    Some(error) => Input::SpawnFailed(id, rank, error),
                    None => Input::Exited(id, rank, exit),
                });
            } else {
                self.hooks.reaped(child, failure.map_or(Ok(exit), Err));
            }
        }
        // What a sweep waits for may just have ended.
        self.sweep_at = self.sweep_at.map(|_| Instant::now());
    }

    /// A task that aborts exits without waiting, and its abort must be heard before its exit.
    fn close_pmi(&mut self, id: AttemptId, rank: u32) {
        while let Ok(report) = self.reports.try_recv() {
            self.digest(report);
        }
        let socket = self
            .attempts
            .get_mut(&id)
            .and_then(|it| it.pmi.remove(&rank));
        let words = socket.into_iter().flat_map(pmi::Socket::last_words);
        self.ready
            .extend(words.map(|bytes| Input::Pmi(id, rank, bytes)));
    }

    pub fn sweep(&mut self, id: AttemptId) {
        let now = Instant::now();
        let attempt = self.attempts.entry(id).or_default();
        attempt.phase = Phase::Killing { since: now };
        attempt.pmix.iter_mut().for_each(Pmix::hang_up);
        attempt.confinement.cgroup.iter().for_each(|it| it.kill());
        self.sweep_at = Some(now);
    }

    pub(super) fn continue_sweeps(&mut self) {
        let now = Instant::now();
        let mut orphans = self.lineage.orphans();
        self.sweep_at = None;
        let mut emptied = Vec::new();
        for (&id, attempt) in &mut self.attempts {
            let Phase::Killing { since } = attempt.phase else {
                continue;
            };
            let left = orphans.remove(&Owner::Attempt(id)).unwrap_or_default();
            let patience = match left.is_empty() {
                false => SWEEP_TIMEOUT,
                // In the middle of an exec or exit, a process shows no mark. It gets a second look.
                true if orphans.contains_key(&Owner::Unknown) => SWEEP_INTERVAL,
                true => Duration::ZERO,
            };
            if now < since + patience {
                self.sweep_at = Some(now + SWEEP_INTERVAL);
            } else {
                if !left.is_empty() {
                    tracing::warn!("{id} leaves {} processes that do not die", left.len());
                    self.ready.push_back(Input::Undying(id));
                }
                self.lineage.forget(id);
                attempt.confinement.cgroup = None;
                attempt.phase = Phase::Draining;
                attempt.flow.send_modify(|flow| flow.draining = true);
                let memory = attempt.pmix.take().map(Pmix::into_directory);
                emptied.push((id, memory.into_iter().chain(attempt.nest.take()).collect()));
            }
            lineage::signal_trees(left, SIGKILL);
        }
        lineage::signal_trees(orphans.remove(&Owner::Nobody).unwrap_or_default(), SIGKILL);
        for (id, directories) in emptied {
            let is_removing = self.remove_directories(id, directories);
            let attempt = self.attempts.entry(id).or_default();
            attempt.is_removing = is_removing;
            self.ready.extend(attempt.finish_sweep(id));
        }
    }

    /// Kills every descendant of the keeper, and waits a while for them to end.
    pub async fn kill_all(&mut self) {
        let deadline = Instant::now() + SWEEP_TIMEOUT;
        loop {
            self.reap();
            let children = procfs::own_children();
            if children.is_empty() || Instant::now() >= deadline {
                return;
            }
            lineage::signal_trees(children, SIGKILL);
            let _ = tokio::time::timeout(SWEEP_INTERVAL, self.child_ended.recv()).await;
        }
    }
}
