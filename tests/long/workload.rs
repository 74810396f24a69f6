//! A user who submits jobs and changes keys until told to stop, and audits each as it goes.
//!
//! Every command must succeed: no fault of these tests lasts as long as a client waits.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread::{self, JoinHandle};

use banyan_tests::wait_until;
use fastrand::Rng;

use crate::client::Client;
use crate::faults::FaultLog;
use crate::jobs::{AuditResult, Job, Output, TestJobSpec};
use crate::keys::Keys;

/// With this many jobs not yet audited, it waits for the oldest.
const MAX_OPEN_JOBS: usize = 4;
/// The last audit reads this many ended jobs again. The instance remembers far more.
const MAX_CLOSED_JOBS: usize = 200;

/// All that one user has been promised.
pub struct Expectations {
    name: String,
    client: Client,
    faults: FaultLog,
    keys: Keys,
    open: VecDeque<Job>,
    closed: VecDeque<Job>,
    results: BTreeMap<AuditResult, u64>,
}

pub struct Workload {
    thread: JoinHandle<Expectations>,
    rounds: Arc<AtomicU64>,
    is_stopping: Arc<AtomicBool>,
}

impl Workload {
    pub fn start(name: &str, client: Client, fault_log: &FaultLog, seed: u64) -> Self {
        let (rounds, is_stopping) = (Arc::<AtomicU64>::default(), Arc::<AtomicBool>::default());
        let mut expected = Expectations {
            name: name.into(),
            client,
            faults: fault_log.clone(),
            keys: Keys::new(name),
            open: VecDeque::new(),
            closed: VecDeque::new(),
            results: BTreeMap::new(),
        };
        let (count, stop) = (rounds.clone(), is_stopping.clone());
        let thread = thread::spawn(move || {
            let mut random = Rng::with_seed(seed);
            while !stop.load(Ordering::Relaxed) {
                expected.round(count.fetch_add(1, Ordering::Relaxed), &mut random);
            }
            expected
        });
        Self {
            thread,
            rounds,
            is_stopping,
        }
    }

    /// Fails if an audit has.
    #[track_caller]
    pub fn check(&self) {
        assert!(
            !self.thread.is_finished(),
            "a workload has failed; see above"
        );
    }

    /// Waits until a job that is submitted after this call has passed its audit.
    #[track_caller]
    pub fn await_progress(&self) {
        let goal = self.rounds.load(Ordering::Relaxed) + MAX_OPEN_JOBS as u64 + 1;
        wait_until("a workload to make progress", || {
            self.check();
            self.rounds.load(Ordering::Relaxed) >= goal
        });
    }

    /// Stops the workload. Its last jobs may still be queued or running.
    pub fn stop(self) -> Expectations {
        self.is_stopping.store(true, Ordering::Relaxed);
        self.thread
            .join()
            .expect("a workload has failed; see above")
    }
}

impl Expectations {
    fn round(&mut self, serial: u64, random: &mut Rng) {
        self.client.shuffle(random);
        self.keys.change_one(&self.client, random);
        let output =
            [Output::Stored, Output::Stored, Output::File, Output::Live][random.usize(..4)];
        let test_job_spec = TestJobSpec {
            name: format!("{}-{serial}", self.name),
            nodes: random.u32(1..=3),
            lines: [0, 1, 4, 4, 12, 12, 40][random.usize(..7)],
            status: [0, 0, 0, 3][random.usize(..4)],
            output,
            may_requeue: output != Output::Live && random.bool(),
            ..TestJobSpec::default()
        };
        self.open.push_back(test_job_spec.submit(&self.client));
        if self.open.len() == MAX_OPEN_JOBS {
            self.close_oldest();
        }
    }

    fn close_oldest(&mut self) {
        let mut job = self.open.pop_front().unwrap();
        *self.results.entry(job.audit(&self.faults)).or_default() += 1;
        self.closed.push_back(job);
        if self.closed.len() > MAX_CLOSED_JOBS {
            self.closed.pop_front();
        }
    }

    /// Audits every key, the jobs that were open, and once more those that ended last.
    pub fn audit(mut self) -> BTreeMap<AuditResult, u64> {
        self.closed.iter_mut().for_each(Job::audit_again);
        while !self.open.is_empty() {
            self.close_oldest();
        }
        self.keys.audit(&self.client);
        println!("the jobs of {}: {:?}", self.name, self.results);
        self.results
    }
}
