//! Reaps the keeper's children, and kills the processes that an attempt's tasks leave behind.

use std::time::{Duration, Instant};

use banyan_keeper::io::Input;
use banyan_sched::{AttemptId, Exit};

use super::{Attempts, CleanupPhase};
use crate::keeper::pmix::Pmix;
use crate::keeper::process_tracker::{self, ChildKind, Owner, SIGKILL};
use crate::keeper::{procfs, syscalls};

/// How often the cleanup of an attempt checks whether its killed processes have gone.
const CLEANUP_INTERVAL: Duration = Duration::from_millis(10);
/// After this long, a cleanup gives up on the processes that have not died.
const CLEANUP_TIMEOUT: Duration = Duration::from_secs(5);

impl Attempts {
    pub(super) fn reap(&mut self) {
        while let Some(child) = syscalls::ended_child() {
            let charged_attempt = self.tracker.attempt_to_charge(child);
            let Some((exit, usage)) = syscalls::reap(child) else {
                break;
            };
            if let Some(attempt) = charged_attempt.and_then(|id| self.attempts.get_mut(&id)) {
                attempt.usage.add(usage);
            }
            self.given_up.remove(&child);
            let failure = self.spawner.handle_reaped(child);
            if let Some(ChildKind::Task(id, rank)) = self.tracker.handle_reaped(child) {
                if exit != Exit::Code(0)
                    && let Some(attempt) = self.attempts.get(&id)
                    && let Some(cgroup) = &attempt.confinement.cgroup
                    && cgroup.has_run_out_of_memory()
                {
                    self.ready.push_back(Input::OutOfMemory(id));
                }
                self.close_pmi(id, rank);
                self.ready.push_back(match failure {
                    Some(error) => Input::SpawnFailed(id, rank, error),
                    None => Input::Exited(id, rank, exit),
                });
            } else {
                self.handle_hook_reaped(child, failure.map_or(Ok(exit), Err));
            }
        }
        // A process that a cleanup waits for may just have ended, so check again now.
        self.cleanup_at = self.cleanup_at.map(|_| Instant::now());
    }

    /// Reports an ended task's last PMI messages. A task that aborts exits without waiting for a reply, and
    /// the keeper must hear of the abort before the exit.
    fn close_pmi(&mut self, id: AttemptId, rank: u32) {
        while let Ok(event) = self.events.try_recv() {
            self.handle_event(event);
        }
        let attempt = self.attempts.get_mut(&id);
        if let Some(socket) = attempt.and_then(|attempt| attempt.pmi.remove(&rank)) {
            let input = |bytes| Input::Pmi(id, rank, bytes);
            self.ready.extend(socket.read_remaining().map(input));
        }
    }

    pub fn start_cleanup(&mut self, id: AttemptId) {
        let now = Instant::now();
        let attempt = self.attempts.entry(id).or_default();
        attempt.phase = CleanupPhase::Killing { since: now };
        attempt.pmix.iter_mut().for_each(Pmix::disconnect);
        if let Some(cgroup) = &attempt.confinement.cgroup {
            cgroup.kill();
        }
        self.cleanup_at = Some(now);
    }

    /// Kills the orphans of each attempt that is being cleaned up: the processes that the keeper has
    /// inherited because their parents died. Once none is left, or time is up, the attempt moves on to
    /// emptying its pipes and removing its directories.
    pub(super) fn continue_cleanups(&mut self) {
        let now = Instant::now();
        let mut orphans = self.tracker.orphans();
        self.cleanup_at = None;
        let mut emptied = Vec::new();
        for (&id, attempt) in &mut self.attempts {
            let CleanupPhase::Killing { since } = attempt.phase else {
                continue;
            };
            let left = orphans.remove(&Owner::Attempt(id)).unwrap_or_default();
            let max_wait = match left.is_empty() {
                false => CLEANUP_TIMEOUT,
                // An orphan of unknown owner may be this attempt's: in the middle of an `exec` or `exit`
                // call, a process shows no tracking id (see `process_tracker`). So check once more.
                true if orphans.contains_key(&Owner::Unknown) => CLEANUP_INTERVAL,
                true => Duration::ZERO,
            };
            if now < since + max_wait {
                self.cleanup_at = Some(now + CLEANUP_INTERVAL);
            } else {
                if !left.is_empty() {
                    tracing::warn!("{id} leaves {} processes that do not die", left.len());
                    self.ready.push_back(Input::Unkillable(id));
                }
                self.tracker.forget(id);
                attempt.usage = attempt.with_cgroup_usage(attempt.usage);
                (attempt.confinement.cgroup, attempt.sampled_since) = (None, None);
                attempt.phase = CleanupPhase::EmptyingPipes;
                attempt
                    .read_mode
                    .send_modify(|mode| mode.ends_when_empty = true);
                let shm_directory = attempt.pmix.take().map(|pmix| pmix.directory);
                let directories = [shm_directory, attempt.directory.take()];
                emptied.push((id, directories.into_iter().flatten().collect()));
            }
            process_tracker::signal_trees(left, SIGKILL);
        }
        let of_ended_attempts = orphans.remove(&Owner::EndedAttempt).unwrap_or_default();
        process_tracker::signal_trees(of_ended_attempts, SIGKILL);
        for (id, directories) in emptied {
            let is_removing = self.remove_directories(id, directories);
            let attempt = self.attempts.entry(id).or_default();
            attempt.is_removing_directories = is_removing;
            self.ready.extend(attempt.finish_cleanup(id));
        }
    }

    /// Kills every descendant of the keeper, and waits a while for them to end.
    pub async fn kill_all(&mut self) {
        let deadline = Instant::now() + CLEANUP_TIMEOUT;
        loop {
            self.reap();
            let children = procfs::own_children();
            if children.is_empty() || Instant::now() >= deadline {
                return;
            }
            process_tracker::signal_trees(children, SIGKILL);
            let _ = tokio::time::timeout(CLEANUP_INTERVAL, self.child_ended.recv()).await;
        }
    }
}
