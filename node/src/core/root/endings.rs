//! One call that waits for jobs to end, some of which may be in the history already.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use banyan_api::message::{Error, Response};
use banyan_api::view::{Ended, JobInfo};
use banyan_overlay::RankSet;
use banyan_sched::{Job, JobId, JobName, JobSpec, JobState, User};

use super::Context;
use crate::access::Caller;
use crate::state::{Describer, Ids, Outlook, Stall, Volume, notices};

/// How many volumes of the history a call reads before the agent turns to other things.
const VOLUMES_PER_TURN: usize = 8;

enum Awaited {
    Named(Ids),
    /// The background jobs of this uid.
    Own(u32),
}

pub struct Endings {
    awaited: Awaited,
    /// Those that have not ended.
    pub active: BTreeSet<JobId>,
    /// The volumes that were there at the start, and have not been gone through.
    volumes: Range<u64>,
    ended: Box<Ended>,
    any: bool,
    /// See [`Outlook::viewer`].
    viewer: Option<u32>,
    /// Whether the caller receives the job's output.
    pub is_attached: bool,
    /// Whether it has paused with more to read.
    pub has_paused: bool,
}

impl Awaited {
    fn has(&self, id: JobId, spec: &JobSpec, user: &User) -> bool {
        match self {
            Self::Named(ids) => ids.contains(id),
            Self::Own(uid) => user.uid == *uid && spec.is_awaited(),
        }
    }

    /// How many of the volume's jobs it has, and whether any of those may have failed.
    fn within(&self, volume: &Volume) -> (u64, bool) {
        match self {
            Self::Named(ids) => (
                volume.ids.count_common(ids),
                volume.failed.count_common(ids) > 0,
            ),
            Self::Own(uid) => {
                let own = volume.submitters.iter().find(|it| it.0 == *uid);
                (
                    own.map_or(0, |it| it.1.into()),
                    volume.failed.ranges().next().is_some(),
                )
            }
        }
    }
}

impl Endings {
    /// With no names, it is for the user's background jobs.
    pub fn new(
        cx: &Context,
        caller: &Caller,
        named: &[JobName],
        any: bool,
        is_attached: bool,
    ) -> Result<Self, Error> {
        let state = cx.state;
        let (awaited, jobs) = match named {
            [] => (
                Awaited::Own(caller.user.uid),
                state.jobs.listed(0).map(|(id, _)| id).collect(),
            ),
            _ => (
                Awaited::Named(state.find_ids(named)?),
                state.find_jobs(named)?,
            ),
        };
        let mut endings = Self {
            awaited,
            active: BTreeSet::new(),
            volumes: state.history.numbers(),
            ended: Box::default(),
            any,
            viewer: caller.tenant(),
            is_attached,
            has_paused: false,
        };
        for (id, (job, of)) in jobs
            .into_iter()
            .filter_map(|id| Some((id, state.jobs.get(id)?)))
        {
            match job.state().has_ended() {
                _ if !endings.awaited.has(id, of.spec, of.user) => {}
                true => endings.tally(cx, id, job, of.spec, of.user),
                false => _ = endings.active.insert(id),
            }
        }
        Ok(endings)
    }

    pub fn handle_ended(&mut self, cx: &Context, id: JobId) {
        if self.active.remove(&id)
            && let Some((job, of)) = cx.state.jobs.get(id)
        {
            self.tally(cx, id, job, of.spec, of.user);
        }
    }

    pub fn advance(&mut self, cx: &mut Context) -> Result<Response, Stall> {
        let (state, mut read) = (cx.state, 0);
        self.has_paused = false;
        while let Some(number) = self.volumes.clone().next() {
            let volume = state.history.volume(number);
            match volume.map(|it| (it, self.awaited.within(it))) {
                None | Some((_, (0, _))) => {}
                // Any job that has completed is as good as another for the worst.
                Some((_, (count, false))) if self.ended.worst.is_some() => {
                    self.ended.count += count
                }
                Some(_) if read == VOLUMES_PER_TURN => {
                    self.has_paused = true;
                    return Err(Stall::Coming);
                }
                Some((volume, _)) => {
                    for it in volume.read(&mut |hash| cx.blobs.get(cx.now, hash))? {
                        if self.awaited.has(it.id, &it.spec, &it.user) {
                            self.tally(cx, it.id, &it.job, &it.spec, &it.user);
                        }
                    }
                    read += 1;
                }
            }
            self.volumes.start += 1;
        }
        let is_over = self.active.is_empty() || (self.any && self.ended.count > 0);
        is_over
            .then(|| Response::Ended(self.ended.clone()))
            .ok_or(Stall::Coming)
    }

    fn tally(&mut self, cx: &Context, id: JobId, job: &Job, spec: &Arc<JobSpec>, user: &User) {
        let (ended, has_completed) = (&mut self.ended, job.state() == JobState::Completed);
        ended.count += 1;
        ended.unsuccessful += u64::from(!has_completed);
        if self.is_attached {
            ended.notices = notices(id, job);
        }
        if has_completed && ended.worst.is_some() {
            return;
        }
        let outlook = Outlook {
            now: cx.stamp,
            usable: &RankSet::default(),
            abroad: &Default::default(),
            pulses: &Default::default(),
            forecast: None,
            viewer: self.viewer,
        };
        let info = Describer::new(cx.state, outlook).describe_as(id, job, spec, user);
        if ended.worst.as_ref().map(JobInfo::exit_status) < Some(info.exit_status()) {
            ended.worst = Some(info);
        }
    }
}
