//! One call that waits for jobs to end, some of which may be in the history already.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use banyan_api::message::{Error, Response};
use banyan_api::view::{EndedJobs, JobInfo};
use banyan_base::NodeSet;
use banyan_protocol::Caller;
use banyan_sched::{Job, JobId, JobSelector, JobSpec, JobState, User};
use banyan_state::{
    BlobReadError, BlobResult, HistorySegment, JobDescriber, JobIdSet, ViewContext, job_notices,
};

use crate::leader::context::Context;

/// How many segments of the history a call reads before it yields to the agent's other work.
const SEGMENTS_PER_STEP: usize = 8;

enum AwaitedJobs {
    Named(JobIdSet),
    /// The background jobs of this uid.
    OfUser(u32),
}

pub struct JobWait {
    awaited: AwaitedJobs,
    /// The awaited jobs that have not ended.
    pub active: BTreeSet<JobId>,
    /// The numbers of the history segments that existed when the call began, and are still to be searched.
    segments: Range<u64>,
    ended: Box<EndedJobs>,
    waits_for_any: bool,
    /// The caller's uid, or `None` for the administrator. It limits which jobs' details the answer shows.
    restricted_uid: Option<u32>,
    /// Whether the caller receives the job's output.
    pub is_attached: bool,
    /// Whether the caller gets a copy of the job's output.
    pub is_observing: bool,
    /// Whether the last step stopped at `SEGMENTS_PER_STEP`, with more segments to read.
    pub has_yielded: bool,
}

impl AwaitedJobs {
    fn contains(&self, id: JobId, spec: &JobSpec, user: &User) -> bool {
        match self {
            Self::Named(ids) => ids.contains(id),
            Self::OfUser(uid) => user.uid == *uid && spec.counts_in_wait_all(),
        }
    }

    /// How many of the segment's jobs are awaited, and whether any of those may have failed.
    fn count_in_segment(&self, segment: &HistorySegment) -> (u64, bool) {
        match self {
            Self::Named(ids) => (
                segment.ids.count_common(ids),
                segment.failed.count_common(ids) > 0,
            ),
            Self::OfUser(uid) => (segment.awaited_jobs_of(*uid), !segment.failed.is_empty()),
        }
    }
}

impl JobWait {
    /// If `named` is empty, the call waits for all of the user's background jobs.
    pub fn new(
        cx: &Context,
        caller: &Caller,
        named: &[JobSelector],
        waits_for_any: bool,
        is_attached: bool,
    ) -> Result<Self, Error> {
        let state = cx.state;
        let (awaited, jobs) = match named {
            [] => (
                AwaitedJobs::OfUser(caller.user.uid),
                state.jobs().listed(0).map(|(id, _)| id).collect(),
            ),
            _ => (
                AwaitedJobs::Named(state.find_ids(named)?),
                state.find_jobs(named)?,
            ),
        };
        let mut job_wait = Self {
            awaited,
            active: BTreeSet::new(),
            segments: 0..state.history().next_number(),
            ended: Box::default(),
            waits_for_any,
            restricted_uid: caller.restricted_uid(),
            is_attached,
            is_observing: false,
            has_yielded: false,
        };
        for id in jobs {
            let Some((job, submission)) = state.jobs().get(id) else {
                continue;
            };
            let (spec, user) = (submission.spec, submission.user);
            match job.state().has_ended() {
                _ if !job_wait.awaited.contains(id, spec, user) => {}
                true => job_wait.record_end(cx, id, job, spec, user),
                false => _ = job_wait.active.insert(id),
            }
        }
        Ok(job_wait)
    }

    pub fn handle_ended(&mut self, cx: &Context, id: JobId) {
        if self.active.remove(&id)
            && let Some((job, submission)) = cx.state.jobs().get(id)
        {
            self.record_end(cx, id, job, submission.spec, submission.user);
        }
    }

    /// Searches more of the history, and returns the answer if the wait is over. Otherwise fails with
    /// `BlobReadError::Pending`.
    pub fn advance(&mut self, cx: &mut Context) -> BlobResult<Response> {
        let (state, mut read) = (cx.state, 0);
        self.has_yielded = false;
        let end = self.segments.end;
        let segments = state.history().segments_from(self.segments.start);
        for (number, segment) in segments.take_while(|&(number, _)| number < end) {
            match self.awaited.count_in_segment(segment) {
                (0, _) => {}
                // These jobs all succeeded, so none has a higher exit status than `ended.worst`. Count them
                // without reading the segment.
                (count, false) if self.ended.worst.is_some() => self.ended.count += count,
                _ if read == SEGMENTS_PER_STEP => {
                    self.has_yielded = true;
                    return Err(BlobReadError::Pending);
                }
                _ => {
                    for record in segment.read(&mut |hash| cx.blob(hash))? {
                        if self.awaited.contains(record.id, &record.spec, &record.user) {
                            self.record_end(cx, record.id, &record.job, &record.spec, &record.user);
                        }
                    }
                    read += 1;
                }
            }
            self.segments.start = number + 1;
        }
        let is_over = self.active.is_empty() || (self.waits_for_any && self.ended.count > 0);
        is_over
            .then(|| Response::Ended(self.ended.clone()))
            .ok_or(BlobReadError::Pending)
    }

    fn record_end(&mut self, cx: &Context, id: JobId, job: &Job, spec: &Arc<JobSpec>, user: &User) {
        let (ended, has_completed) = (&mut self.ended, job.state() == JobState::Completed);
        ended.count += 1;
        ended.unsuccessful += u64::from(!has_completed);
        if self.is_attached {
            ended.notices = job_notices(id, job);
        }
        if has_completed && ended.worst.is_some() {
            return;
        }
        let view_context = ViewContext {
            now: cx.stamp,
            usable_nodes: &NodeSet::default(),
            peer_views: &Default::default(),
            health_reports: &Default::default(),
            forecast: None,
            restricted_uid: self.restricted_uid,
        };
        let info = JobDescriber::new(cx.state, view_context).describe_job(id, job, spec, user);
        if ended.worst.as_ref().map(JobInfo::exit_status) < Some(info.exit_status()) {
            ended.worst = Some(info);
        }
    }
}
