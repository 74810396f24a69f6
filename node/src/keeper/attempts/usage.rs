//! Measures the CPU time and the memory of all an attempt's processes together.
//!
//! A cgroup counts both. Without one, the kernel reports only the largest process, so the keeper samples the
//! sum: often while an attempt is young, and seldom later. An attempt that ends soon is never sampled.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use banyan_keeper::io::Input;
use banyan_sched::{AttemptId, Usage};
use nix::unistd::Pid;

use super::{AttemptIo, Attempts};
use crate::keeper::procfs;

/// The time between samples is a quarter of the youngest attempt's age, within these bounds.
const MIN_INTERVAL: Duration = Duration::from_millis(200);
const MAX_INTERVAL: Duration = Duration::from_secs(2);
/// After a sample, the keeper pauses this many times as long as the sample took, up to [`MAX_PAUSE`].
const PAUSE_FACTOR: u32 = 100;
const MAX_PAUSE: Duration = Duration::from_secs(30);

/// When the memory of all attempts is next sampled.
#[derive(Default)]
pub(super) struct SampleTimer {
    pub due_at: Option<Instant>,
    paused_until: Option<Instant>,
}

impl SampleTimer {
    fn schedule(&mut self, at: Instant) {
        let at = self.paused_until.map_or(at, |until| until.max(at));
        self.due_at = Some(self.due_at.map_or(at, |due_at| due_at.min(at)));
    }
}

impl Attempts {
    pub(super) fn start_sampling(&mut self, id: AttemptId) {
        let (now, attempt) = (Instant::now(), self.attempts.entry(id).or_default());
        let cgroup = attempt.confinement.cgroup.as_ref();
        if cgroup.is_none_or(|cgroup| cgroup.peak_kib().is_none()) {
            attempt.sampled_since = Some(now);
            self.sampler.schedule(now + MIN_INTERVAL);
        }
    }

    pub(super) fn sample_memory(&mut self) {
        let began = Instant::now();
        let (mut roots, mut youngest) = (None, None);
        for (id, attempt) in &mut self.attempts {
            youngest = youngest.max(attempt.sampled_since);
            if attempt
                .sampled_since
                .is_some_and(|since| since + MIN_INTERVAL <= began)
            {
                let roots: &mut BTreeMap<_, _> = roots.get_or_insert_with(|| self.tracker.roots());
                attempt.sample_memory(&procfs::trees(roots.remove(id).unwrap_or_default()));
            }
        }
        let now = Instant::now();
        self.sampler = SampleTimer {
            due_at: None,
            paused_until: Some(now + MAX_PAUSE.min((now - began) * PAUSE_FACTOR)),
        };
        if let Some(since) = youngest {
            (self.sampler).schedule(now + ((now - since) / 4).clamp(MIN_INTERVAL, MAX_INTERVAL));
        }
    }

    pub fn measure(&mut self, id: AttemptId) {
        let Some(attempt) = self.attempts.get_mut(&id) else {
            return;
        };
        let mut running = Usage::default();
        if attempt.sampled_since.is_some() {
            let processes = procfs::trees(self.tracker.roots().remove(&id).unwrap_or_default());
            attempt.sample_memory(&processes);
            running.cpu_us = processes.into_iter().filter_map(procfs::cpu_us).sum();
        }
        running.add(attempt.usage);
        (self.ready).push_back(Input::Measured(id, attempt.with_cgroup_usage(running)));
    }
}

impl AttemptIo {
    /// The processes mostly map the same programs, libraries and shared memory, so such pages count only for
    /// the process that has the most of them.
    fn sample_memory(&mut self, processes: &[Pid]) {
        let (mut private_kib, mut shared_kib) = (0, 0);
        for memory in processes
            .iter()
            .copied()
            .filter_map(procfs::resident_memory)
        {
            private_kib += memory.private_kib;
            shared_kib = memory.shared_kib.max(shared_kib);
        }
        self.usage.peak_kib = self.usage.peak_kib.max(private_kib + shared_kib);
    }

    /// `usage`, raised to what the attempt's cgroup has counted.
    pub(super) fn with_cgroup_usage(&self, usage: Usage) -> Usage {
        let Some(cgroup) = &self.confinement.cgroup else {
            return usage;
        };
        Usage {
            cpu_us: usage.cpu_us.max(cgroup.cpu_us().unwrap_or(0)),
            peak_kib: usage.peak_kib.max(cgroup.peak_kib().unwrap_or(0)),
        }
    }
}
