//! Records submissions, and checks what clients are told about the resulting jobs.

use std::collections::{BTreeMap, BTreeSet};

use banyan_api::view::JobInfo;
use banyan_sched::{JobId, JobKind};

use super::{Invariant, SimResult};
use crate::job::SubmissionTag;
use crate::{Job, Time, Uid};

/// Who is told about a job. Through the parent, even the administrator is shown only what any user is.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Viewer {
    pub uid: Uid,
    pub is_guest: bool,
}

#[derive(Default)]
pub(crate) struct Submissions {
    /// The submissions that were not refused.
    submitted: BTreeMap<SubmissionTag, Job>,
    refused: BTreeSet<SubmissionTag>,
    acknowledged: BTreeMap<JobId, SubmissionTag>,
    /// The nodes on which each acknowledged exec started. Some of the nodes may have been removed from the
    /// exec since.
    exec_nodes: BTreeMap<JobId, String>,
    /// The first report of each job's end to each viewer.
    end_reports: BTreeMap<JobId, BTreeMap<Viewer, JobInfo>>,
    /// Who made each submission, and when.
    submitters: BTreeMap<SubmissionTag, (Uid, Time)>,
    /// The submissions whose client has died, given up, or closed a connection that was still open.
    disconnected: BTreeSet<SubmissionTag>,
}

impl Submissions {
    pub fn submit(&mut self, now: Time, tag: SubmissionTag, user: Uid, job: Job) {
        self.submitted.insert(tag, job);
        self.submitters.insert(tag, (user, now));
    }

    pub fn record_disconnect(&mut self, tag: SubmissionTag) {
        self.disconnected.insert(tag);
    }

    pub fn has_disconnected(&self, tag: SubmissionTag) -> bool {
        self.disconnected.contains(&tag)
    }

    pub fn submitted_at(&self, tag: SubmissionTag) -> Time {
        self.submitters[&tag].1
    }

    pub fn submitter(&self, tag: SubmissionTag) -> Uid {
        self.submitters[&tag].0
    }

    pub fn owner_of(&self, id: JobId) -> Option<Uid> {
        Some(self.submitters.get(self.acknowledged.get(&id)?)?.0)
    }

    pub fn submission(&self, tag: SubmissionTag) -> Option<&Job> {
        self.submitted.get(&tag)
    }

    pub fn refuse(&mut self, tag: SubmissionTag) {
        self.refused
            .extend(self.submitted.remove(&tag).map(|_| tag));
    }

    pub fn acknowledge(&mut self, tag: SubmissionTag, id: JobId, nodes: &str) -> SimResult {
        self.exec_nodes
            .extend((!nodes.is_empty()).then(|| (id, nodes.into())));
        let earlier = self.acknowledged.insert(id, tag);
        Invariant::NothingLost.require(earlier.is_none(), || {
            format!("two submissions were given the id {id}")
        })
    }

    pub fn nodes_of_exec(&self, info: &JobInfo) -> String {
        let nodes = self.exec_nodes.get(&info.id);
        nodes.unwrap_or(&info.nodelist).clone()
    }

    pub fn submission_of(&self, info: &JobInfo) -> Option<&Job> {
        self.submitted.get(&info.name.parse().ok()?)
    }

    /// Whether the job of that name was submitted to this instance, and not delegated to it.
    pub fn was_submitted_here(&self, name: &str) -> bool {
        name.parse()
            .is_ok_and(|tag| self.submitted.contains_key(&tag) || self.refused.contains(&tag))
    }

    /// Records and checks what a client is told about a job. Returns the job's submission if this is the
    /// first report of the job's end.
    pub fn observe(
        &mut self,
        viewer: Viewer,
        info: &JobInfo,
    ) -> SimResult<Option<(SubmissionTag, Job)>> {
        let (id, Ok(tag)) = (info.id, info.name.parse()) else {
            return Ok(None);
        };
        if is_secondary(info) {
            return Ok(None);
        }
        Invariant::OnlyOnce.require(!self.refused.contains(&tag), || {
            format!("job {id} exists, but was refused")
        })?;
        let Some(job) = self.submitted.get(&tag) else {
            return Ok(None);
        };
        let may_repeat = job.kind == JobKind::Background { requeue: true };
        Invariant::OnlyOnce.require(may_repeat || info.attempt <= 1, || {
            format!("job {id} was requeued")
        })?;
        if !info.state.has_ended() {
            return Ok(None);
        }
        let reports = self.end_reports.entry(id).or_default();
        let is_first = reports.is_empty();
        reports.entry(viewer).or_insert_with(|| info.clone());
        for (&user, earlier) in &*reports {
            // The `reason` field may differ between users, as not every user is shown all of it.
            let mut expected = info.clone();
            if user != viewer {
                expected.reason = earlier.reason.clone();
            }
            Invariant::NothingLost.require(*earlier == expected, || {
                format!("{earlier:?} has become {info:?}")
            })?;
        }
        Ok(is_first.then(|| (tag, job.clone())))
    }

    /// Checks that each acknowledged submission is listed exactly once, with all its members if it is an
    /// array. No submission may be in flight while the listing is made.
    pub fn check_listing(&self, listing: &[JobInfo]) -> SimResult {
        let mut listed = BTreeMap::<&str, (JobId, u32)>::new();
        for info in listing {
            let id = submission_id_of(info);
            let (first, members) = listed.entry(&info.name).or_insert((id, 0));
            Invariant::OnlyOnce.require(*first == id, || {
                format!("one submission became jobs {first} and {id}")
            })?;
            *members += 1;
        }
        self.acknowledged.iter().try_for_each(|(&id, tag)| {
            let job = self.submitted.get(tag);
            let Some(job) = job.filter(|job| job.kind != JobKind::Exec) else {
                return Ok(());
            };
            let is_complete =
                listed.get(&*tag.to_string()) == Some(&(id, job.array_size.unwrap_or(1)));
            Invariant::NothingLost.require(is_complete, || {
                format!("job {id} was acknowledged, but is not listed")
            })
        })
    }
}

/// The job's own id, or the id of its array.
pub(super) fn submission_id_of(info: &JobInfo) -> JobId {
    info.array.map_or(info.id, |(array, _)| array)
}

/// Whether the job belongs to another job of its group. It has that job's name.
pub(super) fn is_secondary(info: &JobInfo) -> bool {
    info.group
        .is_some_and(|role| role.primary(info.id) != info.id)
}
