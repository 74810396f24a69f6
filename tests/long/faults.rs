//! The record of what a test has done to its nodes. Only a fault in it excuses a job.

use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

/// How long the leader may take to hear of a task's start, or to hear that a node is back.
const LAG: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Impact {
    /// The node is out of reach, and its tasks run on.
    Unreachable,
    /// The node's tasks die.
    TasksLost,
}

#[derive(Debug)]
struct Fault {
    impact: Impact,
    nodes: Vec<usize>,
    start: SystemTime,
    end: Option<SystemTime>,
}

/// An attempt that did not run to the job's end.
#[derive(Debug)]
pub struct InterruptedAttempt {
    /// Unknown unless all its tasks started.
    pub nodes: Option<Vec<usize>>,
    /// When its first task started, or else when the job was submitted.
    pub start: SystemTime,
    /// A time by which it had been given up.
    pub end: SystemTime,
    pub may_requeue: bool,
}

#[derive(Clone, Default)]
pub struct FaultLog(Arc<Mutex<Vec<Fault>>>);

impl FaultLog {
    /// Records a fault that lasts until `inflict_and_mend` returns.
    pub fn during(&self, impact: Impact, nodes: &[usize], inflict_and_repair: impl FnOnce()) {
        let mut faults = self.0.lock().unwrap();
        let index = faults.len();
        faults.push(Fault {
            impact,
            nodes: nodes.into(),
            start: SystemTime::now(),
            end: None,
        });
        drop(faults);
        inflict_and_repair();
        self.0.lock().unwrap()[index].end = Some(SystemTime::now());
    }

    /// Whether a fault on one of its nodes, in its time, allows that under `docs/failures.md`.
    pub fn explains(&self, attempt: &InterruptedAttempt) -> bool {
        self.0.lock().unwrap().iter().any(|fault| {
            let is_there = (attempt.nodes.as_ref())
                .is_none_or(|nodes| nodes.iter().any(|node| fault.nodes.contains(node)));
            let is_then = fault.start <= attempt.end
                && fault.end.is_none_or(|end| attempt.start <= end + LAG);
            // No absence outlasts the grace, but a start that was never confirmed has none.
            let is_enough = fault.impact == Impact::TasksLost
                || (attempt.may_requeue && fault.start <= attempt.start + LAG);
            is_there && is_then && is_enough
        })
    }
}

#[test]
fn only_a_fault_on_its_nodes_and_in_its_time_excuses_an_attempt() {
    let fault_log = FaultLog::default();
    fault_log.during(Impact::TasksLost, &[1], || ());
    fault_log.during(Impact::Unreachable, &[2], || ());
    let is_excused = |node, start: u32, end: u32, may_requeue| {
        // The faults are at 5.
        let origin = SystemTime::now() - LAG * 5;
        fault_log.explains(&InterruptedAttempt {
            nodes: Some(vec![node]),
            start: origin + LAG * start,
            end: origin + LAG * end,
            may_requeue,
        })
    };
    assert!(is_excused(1, 0, 9, false) && is_excused(2, 5, 9, true));
    assert!(!is_excused(0, 0, 9, true), "another node");
    assert!(
        !is_excused(1, 0, 4, true) && !is_excused(1, 7, 9, true),
        "another time"
    );
    assert!(
        !is_excused(2, 0, 9, true) && !is_excused(2, 5, 9, false),
        "the grace"
    );
}
