//! The queue for the site's submit hook. Calls take turns one job at a time, so that a call with many jobs
//! does not delay the others.

use std::collections::{BTreeMap, VecDeque};

use banyan_api::message::{Call, CallId, Change, Request};
use banyan_sched::{JobKind, MAX_COMPONENTS, Submission};

use super::contents::{Contents, contents_of};
use crate::io::FilterTask;

/// The most runs of the hook at once.
const MAX_RUNNING: usize = 8;

#[derive(Default)]
pub struct SubmitFilter {
    calls: BTreeMap<CallId, FilteredCall>,
    /// The calls with jobs that have not yet been passed to the hook, in round-robin order.
    queue: VecDeque<CallId>,
    last_serial: u64,
    running: usize,
}

struct FilteredCall {
    serial: u64,
    jobs: usize,
    started: usize,
    finished: usize,
}

impl SubmitFilter {
    /// Queues the call if it has jobs for the hook, and returns whether it has.
    pub fn enqueue(&mut self, call: &mut Call) -> bool {
        let is_exec = matches!(&call.request, Request::Change(Change::Submit(job)) if job.spec.kind == JobKind::Exec);
        let jobs = match contents_of(&mut call.request) {
            Contents::Job(job) => usize::from(!is_exec) + job.components.len().min(MAX_COMPONENTS),
            Contents::BareJobs(jobs) => jobs.len(),
            Contents::Key(_)
            | Contents::Prefix(_)
            | Contents::Txn(_)
            | Contents::Listing { .. }
            | Contents::Nothing => 0,
        };
        self.enqueue_jobs(call.id, jobs)
    }

    /// Queues this many runs of the hook for a call, and returns whether there are any.
    pub fn enqueue_jobs(&mut self, call: CallId, jobs: usize) -> bool {
        if jobs == 0 {
            return false;
        }
        self.last_serial += 1;
        let filtered = FilteredCall {
            serial: self.last_serial,
            jobs,
            started: 0,
            finished: 0,
        };
        self.calls.insert(call, filtered);
        self.queue.push_back(call);
        true
    }

    pub fn remove(&mut self, call: CallId) {
        if self.calls.remove(&call).is_some() {
            self.queue.retain(|&other| other != call);
        }
    }

    pub fn next_task(&mut self) -> Option<FilterTask> {
        let call = self.queue.pop_front_if(|_| self.running < MAX_RUNNING)?;
        let filtered = self.calls.get_mut(&call)?;
        let task = FilterTask {
            call,
            serial: filtered.serial,
            job_index: filtered.started,
        };
        filtered.started += 1;
        self.running += 1;
        if filtered.started < filtered.jobs {
            self.queue.push_back(call);
        }
        Some(task)
    }

    /// Counts a finished run of the hook, and returns how many of the call's jobs the hook has yet to finish.
    /// Returns `None` if the call has been removed or repeated since.
    pub fn finish(&mut self, task: FilterTask) -> Option<usize> {
        self.running -= 1;
        let known = self.calls.get_mut(&task.call);
        let filtered = known.filter(|call| call.serial == task.serial)?;
        filtered.finished += 1;
        let left = filtered.jobs - filtered.finished;
        if left == 0 {
            self.calls.remove(&task.call);
        }
        Some(left)
    }
}

/// A copy of the job that `task` stands for. Each component of a heterogeneous job is a job of its own.
pub fn job_of(task: FilterTask, request: &mut Request) -> Option<Submission<()>> {
    match contents_of(request) {
        Contents::Job(job) => Some(Submission {
            spec: job.specs().nth(task.job_index)?.clone(),
            components: Vec::new(),
            ..job.clone().replace_inherited(()).0
        }),
        Contents::BareJobs(jobs) => jobs.get(task.job_index).cloned(),
        _ => None,
    }
}

pub fn replace_job(task: FilterTask, request: &mut Request, filtered: Submission<()>) {
    match contents_of(request) {
        Contents::Job(job) if task.job_index > 0 => {
            job.components[task.job_index - 1] = filtered.spec;
            job.hook_refusal = job.hook_refusal.take().or(filtered.hook_refusal);
        }
        Contents::Job(job) => {
            let filtered = Submission {
                components: std::mem::take(&mut job.components),
                hook_refusal: filtered.hook_refusal.or(job.hook_refusal.take()),
                ..filtered
            };
            (*job, _) = filtered.replace_inherited(std::mem::take(&mut job.inherited))
        }
        Contents::BareJobs(jobs) => jobs[task.job_index] = filtered,
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use banyan_api::message::LogPosition;

    use super::*;

    fn call(id: u64, jobs: usize) -> Call {
        Call {
            id: CallId(0, id),
            since: LogPosition(0),
            ticket: None,
            child: None,
            request: Request::Change(Change::SubmitAll {
                inherited: Default::default(),
                jobs: vec![Submission::default(); jobs],
            }),
        }
    }

    #[test]
    fn a_long_call_is_interleaved_with_a_short_one() {
        let mut submit_filter = SubmitFilter::default();
        submit_filter.enqueue(&mut call(1, 100));
        let running = Vec::from_iter(std::iter::from_fn(|| submit_filter.next_task()));
        assert_eq!(running.len(), MAX_RUNNING);
        submit_filter.enqueue(&mut call(2, 1));
        assert_eq!(submit_filter.finish(running[0]), Some(99));
        assert_eq!(submit_filter.finish(running[1]), Some(98));
        let next = std::iter::from_fn(|| submit_filter.next_task());
        assert!(next.map(|filter_task| filter_task.call.1).eq([1, 2]));
    }

    #[test]
    fn a_repeated_call_ignores_results_of_the_first() {
        let mut submit_filter = SubmitFilter::default();
        submit_filter.enqueue(&mut call(1, 2));
        let old = submit_filter.next_task().unwrap();
        submit_filter.remove(old.call);
        submit_filter.enqueue(&mut call(1, 1));
        let new = submit_filter.next_task().unwrap();
        assert!(submit_filter.next_task().is_none());
        assert_eq!(
            [old, new].map(|task| submit_filter.finish(task)),
            [None, Some(0)]
        );
    }
}
