//! Submissions, and what clients have been told of the jobs that came of them.

use std::collections::{BTreeMap, BTreeSet};

use banyan_api::view::JobInfo;
use banyan_sched::{JobId, JobKind};

use super::{Invariant, Verdict};
use crate::job::Tag;
use crate::{Job, Time, Uid};

#[derive(Default)]
pub(crate) struct Jobs {
    /// Those that were not refused.
    submitted: BTreeMap<Tag, Job>,
    refused: BTreeSet<Tag>,
    acknowledged: BTreeMap<JobId, Tag>,
    /// The nodes on which each acknowledged exec started, of which some may have been released since.
    exec_nodes: BTreeMap<JobId, String>,
    /// The first report of each job's end to each user.
    ends: BTreeMap<JobId, BTreeMap<Uid, JobInfo>>,
    /// By whom and when each was submitted.
    origins: BTreeMap<Tag, (Uid, Time)>,
    /// Those whose client has died, given up, or closed a connection that was still open.
    hung_up: BTreeSet<Tag>,
}

impl Jobs {
    pub fn submit(&mut self, now: Time, tag: Tag, user: Uid, job: Job) {
        self.submitted.insert(tag, job);
        self.origins.insert(tag, (user, now));
    }

    pub fn hang_up(&mut self, tag: Tag) {
        self.hung_up.insert(tag);
    }

    pub fn has_hung_up(&self, tag: Tag) -> bool {
        self.hung_up.contains(&tag)
    }

    pub fn submitted_at(&self, tag: Tag) -> Time {
        self.origins[&tag].1
    }

    pub fn owner_of(&self, id: JobId) -> Option<Uid> {
        Some(self.origins.get(self.acknowledged.get(&id)?)?.0)
    }

    pub fn submission(&self, tag: Tag) -> Option<&Job> {
        self.submitted.get(&tag)
    }

    pub fn refuse(&mut self, tag: Tag) {
        self.refused
            .extend(self.submitted.remove(&tag).map(|_| tag));
    }

    pub fn acknowledge(&mut self, tag: Tag, id: JobId, nodes: &str) -> Verdict {
        self.exec_nodes
            .extend((!nodes.is_empty()).then(|| (id, nodes.into())));
        let earlier = self.acknowledged.insert(id, tag);
        Invariant::NothingLost.require(earlier.is_none(), || {
            format!("two submissions were given the id {id}")
        })
    }

    pub fn nodes_of_exec(&self, info: &JobInfo) -> String {
        self.exec_nodes
            .get(&info.id)
            .unwrap_or(&info.nodelist)
            .clone()
    }

    pub fn submission_of(&self, info: &JobInfo) -> Option<&Job> {
        self.submitted.get(&info.name.parse().ok()?)
    }

    /// Whether the job of that name was submitted to this instance, and is no guest.
    pub fn is_own(&self, name: &str) -> bool {
        name.parse()
            .is_ok_and(|tag| self.submitted.contains_key(&tag) || self.refused.contains(&tag))
    }

    /// Notes what a client is told of a job. Gives its submission if this is the first word of its end.
    pub fn observe(&mut self, viewer: Uid, info: &JobInfo) -> Verdict<Option<(Tag, Job)>> {
        let (id, Ok(tag)) = (info.id, info.name.parse()) else {
            return Ok(None);
        };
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
        let reports = self.ends.entry(id).or_default();
        let is_first = reports.is_empty();
        reports.entry(viewer).or_insert_with(|| info.clone());
        for (&user, earlier) in &*reports {
            // Not every user is told the whole reason.
            let reason = if user == viewer { info } else { earlier }.reason.clone();
            Invariant::NothingLost.require(
                *earlier
                    == JobInfo {
                        reason,
                        ..info.clone()
                    },
                || format!("{earlier:?} has become {info:?}"),
            )?;
        }
        Ok(is_first.then(|| (tag, job.clone())))
    }

    /// Judges a listing of all jobs, made when no submission is under way.
    pub fn check_listing(&self, listing: &[JobInfo]) -> Verdict {
        let mut batches = BTreeMap::<&str, (JobId, u32)>::new();
        for info in listing {
            let id = batch_of(info);
            let (first, members) = batches.entry(&info.name).or_insert((id, 0));
            Invariant::OnlyOnce.require(*first == id, || {
                format!("one submission became jobs {first} and {id}")
            })?;
            *members += 1;
        }
        self.acknowledged.iter().try_for_each(|(&id, tag)| {
            let Some(job) = self
                .submitted
                .get(tag)
                .filter(|job| job.kind != JobKind::Exec)
            else {
                return Ok(());
            };
            let is_whole = batches.get(&*tag.to_string()) == Some(&(id, job.array.unwrap_or(1)));
            Invariant::NothingLost.require(is_whole, || {
                format!("job {id} was acknowledged, but is not listed")
            })
        })
    }
}

fn batch_of(info: &JobInfo) -> JobId {
    info.array.map_or(info.id, |(array, _)| array)
}
