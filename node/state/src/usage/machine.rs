//! Records the machine's time, apart from what is allocated, which comes from the charges.

use std::time::Duration;

use banyan_api::usage::RowKind;
use banyan_sched::{ResourceAmounts, Stamp, Timestamp};
use imbl::Vector;
use serde::{Deserialize, Serialize};

use super::span::{RowSink, Span, wall_ms};
use crate::vectors::partition_point;

/// If the wall time and the uptime since the last sample differ by more than this, a new [`Run`] begins.
const MAX_SKEW_MS: u64 = 2000;
/// With more earlier runs than this, the first gap between them is turned into rows.
pub(super) const MAX_RUNS: usize = 256;

/// What the nodes have, and how much of that is free for each reason.
#[derive(Clone, Copy, Debug, Default)]
pub struct MachineLevels {
    /// All that the nodes have.
    pub capacity: ResourceAmounts,
    /// What is free on nodes that are down, or drained by a fault.
    pub down: ResourceAmounts,
    /// What is free on nodes that an operator has drained, or that reboot.
    pub maintenance: ResourceAmounts,
    /// What is free on the other nodes, if eligible jobs wait.
    pub reserved: ResourceAmounts,
}

/// A span of wall time in which the instance ran, and its clock did not jump.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Run {
    start_ms: u64,
    end_ms: u64,
    /// The machine's capacity at the end.
    capacity: ResourceAmounts,
}

impl Run {
    /// The rows of the outage from the end of this run to `end`.
    fn outage_rows(&self, end: u64, sink: RowSink) {
        let start = self.end_ms;
        for kind in [RowKind::Capacity, RowKind::Down] {
            Span { start, end }.machine_rows(kind, self.capacity, sink);
        }
    }

    /// Extends this run over one that starts no earlier.
    fn merge(&mut self, later: &Self) {
        if later.end_ms >= self.end_ms {
            (self.end_ms, self.capacity) = (later.end_ms, later.capacity);
        }
    }
}

/// When the instance has run.
///
/// An outage looks just like a clock that jumps ahead. So the gaps between runs are not stored as rows, which
/// could not be taken back once the clock is corrected. Each report derives them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct MachineClock {
    /// The earlier runs, sorted by their starts. They may overlap.
    runs: Vector<Run>,
    /// The run that ends at the last sample.
    current: Run,
    /// The instance's uptime at the last sample.
    uptime: Duration,
}

impl MachineClock {
    pub fn new(now: Stamp) -> Self {
        let current = Run {
            start_ms: wall_ms(now.wall),
            end_ms: wall_ms(now.wall),
            capacity: ResourceAmounts::default(),
        };
        Self {
            runs: Vector::new(),
            current,
            uptime: now.uptime,
        }
    }

    pub fn sampled_at(&self) -> Duration {
        self.uptime
    }

    /// Gives the rows for the time since the last sample, in which the machine has had these `levels`.
    pub fn advance(&mut self, now: Stamp, levels: MachineLevels, sink: RowSink) {
        let (start, wall) = (self.current.end_ms, wall_ms(now.wall));
        let elapsed = now.uptime.saturating_sub(self.uptime);
        let expected = wall_ms(Timestamp(start as i64 * 1000).after(elapsed));
        let has_jumped = wall.abs_diff(expected) > MAX_SKEW_MS;
        let end = if has_jumped {
            expected
        } else {
            wall.max(start)
        };
        for (kind, amounts) in [
            (RowKind::Capacity, levels.capacity),
            (RowKind::Down, levels.down),
            (RowKind::Maintenance, levels.maintenance),
            (RowKind::Reserved, levels.reserved),
        ] {
            Span { start, end }.machine_rows(kind, amounts, sink);
        }
        self.uptime = self.uptime.max(now.uptime);
        (self.current.end_ms, self.current.capacity) = (end, levels.capacity);
        if has_jumped {
            self.runs = self.all_runs();
            (self.current.start_ms, self.current.end_ms) = (wall, wall);
        }
        if self.runs.len() > MAX_RUNS {
            let second = self.runs.remove(1);
            self.runs[0].outage_rows(second.start_ms, sink);
            self.runs[0].merge(&second);
        }
    }

    /// Gives the rows for the gaps between the runs, up to the last sample.
    pub fn outage_rows(&self, sink: RowSink) {
        let mut runs = self.all_runs();
        let Some(mut covered) = runs.pop_front() else {
            return;
        };
        for run in &runs {
            covered.outage_rows(run.start_ms.min(self.current.end_ms), sink);
            covered.merge(run);
        }
    }

    fn all_runs(&self) -> Vector<Run> {
        let mut runs = self.runs.clone();
        let is_earlier = |run: &Run| run.start_ms <= self.current.start_ms;
        runs.insert(partition_point(&runs, is_earlier), self.current);
        runs
    }
}
