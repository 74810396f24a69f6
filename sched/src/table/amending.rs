//! Changing jobs that are queued already.

use std::collections::BTreeMap;

use super::room::check_size;
use super::{Charge, JobTable, Past, Terms};
use crate::{
    Admission, Amendment, ClusterVersion, Event, JobId, JobSpec, JobState, QueueState, Rules,
    Seniority, Stamp, TimeLimit, Wish,
};

impl Amendment {
    /// The names of what it changes, each with whether a job that has left the queue can take that.
    fn parts(&self) -> impl Iterator<Item = (&'static str, bool)> {
        let parts = [
            ("name", self.name.is_some(), true),
            ("time limit", self.time_limit.is_some(), true),
            ("throttle", self.throttle.is_some(), true),
            ("nice", self.nice.is_some(), false),
            ("partition", self.partitions.is_some(), false),
            ("nodes", self.nodes.is_some(), false),
            ("tasks", self.tasks.is_some(), false),
            ("CPUs per task", self.cpus_per_task.is_some(), false),
            ("memory", self.memory.is_some(), false),
            ("node list", self.hosts.is_some(), false),
            ("excluded nodes", self.excluded.is_some(), false),
            ("constraint", self.constraint.is_some(), false),
            ("begin", self.begin.is_some(), false),
            ("dependency", self.dependency.is_some(), false),
        ];
        (parts.into_iter().filter(|part| part.1)).map(|(name, _, is_live)| (name, is_live))
    }

    fn applied_to(&self, spec: &JobSpec) -> JobSpec {
        fn set<T: Clone>(field: &mut T, new: &Option<T>) {
            new.iter().for_each(|new| field.clone_from(new));
        }
        let optional = |new: &Option<String>| new.clone().map(|it| (!it.is_empty()).then_some(it));
        let mut spec = spec.clone();
        set(&mut spec.name, &self.name);
        set(&mut spec.time_limit, &self.time_limit);
        set(&mut spec.nice, &self.nice);
        set(&mut spec.partitions, &self.partitions);
        let shape = &mut spec.shape;
        set(&mut shape.nodes, &self.nodes.map(|(least, _)| Some(least)));
        set(&mut shape.max_nodes, &self.nodes.map(|(_, most)| most));
        set(&mut shape.tasks, &self.tasks.map(Some));
        set(&mut shape.cpus_per_task, &self.cpus_per_task);
        set(&mut shape.memory, &self.memory);
        set(&mut shape.hosts, &optional(&self.hosts));
        set(&mut shape.excluded, &optional(&self.excluded));
        set(&mut shape.constraint, &optional(&self.constraint));
        spec
    }
}

/// Jobs that have one spec, and change alike.
struct Group {
    jobs: Vec<JobId>,
    spec: JobSpec,
    /// For pending jobs.
    points: Option<i64>,
}

impl JobTable {
    /// Changes those of `jobs`, which are in order, that can take the change. Unless all of those can
    /// run after it, and there are some, nothing changes.
    pub fn amend(
        &mut self,
        stamp: Stamp,
        admission: &mut Admission,
        past: &impl Past,
        jobs: &[JobId],
        amendment: &Amendment,
    ) -> Result<(), String> {
        let groups = self.check_amendment(admission, past, jobs, amendment)?;
        let charges = self.check_growth(&groups, amendment)?;
        let clause = Vec::from_iter(amendment.parts().map(|(name, _)| name)).join(", ");
        for (Group { jobs, spec, points }, (uid, charge)) in groups.into_iter().zip(charges) {
            if let (Some(throttle), Some(batch)) = (amendment.throttle, self.batch_of(jobs[0])) {
                (batch.array.iter_mut())
                    .for_each(|it| it.throttle = (throttle > 0).then_some(throttle));
            }
            self.last_amendment += 1;
            (self.charges).add_amendment(self.last_amendment, uid, charge);
            (self.amendments).insert(self.last_amendment, (Terms::new(spec), jobs.len() as u32));
            for &id in &jobs {
                self.adopt(
                    stamp,
                    admission.rules(),
                    id,
                    points,
                    Event::Amend(clause.clone()),
                );
                if let Some(begin) = amendment.begin {
                    self.defer(id, |it| it.begin = (begin > stamp.wall).then_some(begin));
                }
            }
            if let Some(dependency) = &amendment.dependency {
                self.depend(stamp, past, &jobs, dependency);
            }
            jobs.iter().for_each(|&id| _ = self.recall(stamp, id, None));
        }
        Ok(())
    }

    /// Refuses amended specs for which there is no room, and else says what each counts for, and to whom.
    fn check_growth(
        &self,
        groups: &[Group],
        amendment: &Amendment,
    ) -> Result<Vec<(u32, Charge)>, String> {
        let mut growth = 0;
        let check = |Group { jobs, spec, .. }: &Group| {
            let (_, of) = self.get(jobs[0]).ok_or("the job has gone")?;
            if self.version < ClusterVersion::V2 {
                return Ok((of.user.uid, Charge::default()));
            }
            check_size(spec)?;
            let charge = Charge::new(spec, amendment.dependency.as_ref(), jobs.len() as u64, 0);
            growth += charge.memory();
            self.check_memory(of.user, growth)?;
            Ok((of.user.uid, charge))
        };
        groups.iter().map(check).collect()
    }

    fn check_amendment(
        &self,
        admission: &mut Admission,
        past: &impl Past,
        jobs: &[JobId],
        amendment: &Amendment,
    ) -> Result<Vec<Group>, String> {
        let fixed = amendment.parts().find(|&(_, is_live)| !is_live);
        let mut groups = BTreeMap::<_, Vec<JobId>>::new();
        for (id, job) in jobs.iter().filter_map(|id| Some((*id, self.jobs.get(id)?))) {
            let is_pending = job.state() == JobState::Pending;
            if is_pending || (self.active.contains(&id) && fixed.is_none()) {
                let partition =
                    (job.grant.as_ref().filter(|_| !is_pending)).map(|it| &*it.partition);
                groups
                    .entry((job.batch, job.amendment, partition))
                    .or_default()
                    .push(id);
            }
        }
        if amendment.parts().next().is_none() {
            return Err("the update changes nothing".into());
        } else if groups.is_empty() {
            return Err(
                fixed.map_or("a job that has ended cannot change".into(), |(part, _)| {
                    format!("the {part} of a job can change only while it is pending")
                }),
            );
        }
        if let Some(dependency) = &amendment.dependency {
            dependency.check()?;
            self.check_circle(past, jobs, dependency)?;
        }
        let check = |((.., partition), jobs): ((_, _, Option<&str>), Vec<JobId>)| {
            let (job, of) = self.get(jobs[0]).ok_or("the job has gone")?;
            if amendment.throttle.is_some() && job.index.is_none() {
                return Err(format!("job {} is no array, and has no throttle", of.id));
            }
            if let Some(dependency) = &amendment.dependency {
                self.check_dependency(past, dependency, jobs.len() as u64, job.index.is_some())?;
            }
            let mut spec = amendment.applied_to(of.spec);
            spec.check()?;
            // A draining partition keeps the jobs that it has.
            let is_closed = |name: &str| {
                self.queue_state(name) == QueueState::Draining
                    && !of.spec.partitions.iter().any(|it| it == name)
            };
            let rules = admission.rules();
            let points = match partition {
                Some(name) => rules.partitions[rules.look_up(name)?]
                    .check_time(spec.time_limit)
                    .map(|()| None)?,
                None => Some(admission.admit(&mut spec, is_closed)?),
            };
            Ok(Group { jobs, spec, points })
        };
        groups.into_iter().map(check).collect()
    }

    /// Gives a job the last amendment.
    fn adopt(
        &mut self,
        stamp: Stamp,
        rules: &Rules,
        id: JobId,
        points: Option<i64>,
        event: Event,
    ) -> Option<()> {
        let (number, submitted) = (self.last_amendment, self.batch_of(id)?.submitted);
        let is_queued = self.pending.contains(&id);
        if is_queued {
            self.dequeue(id);
            self.load(id, |loads, _, of| loads.count_pending(of, -1));
        }
        self.unindex_name(id);
        self.record_request(stamp, id, event);
        let job = self.job_mut(id)?;
        job.seniority = points.map_or(job.seniority, |it| Seniority::new(submitted, it));
        let old = std::mem::replace(&mut job.amendment, number);
        self.drop_amendment(old);
        self.index_name(id);
        let asked = self.get(id)?.1.spec.time_limit;
        if is_queued {
            self.load(id, |loads, _, of| loads.count_pending(of, 1));
            self.enqueue(id);
        } else if self.version < ClusterVersion::V2 || !self.would_extend_loan(rules, id, asked) {
            self.limit(rules, id, asked);
        }
        Some(())
    }

    /// A job that waits in a child counts as pending, so its owner may raise its limit. But the child may
    /// have started it already, so it gets the time only if it comes back and is granted anew.
    fn would_extend_loan(&self, rules: &Rules, id: JobId, asked: TimeLimit) -> bool {
        let lent = self.jobs.get(&id).filter(|job| job.lent().is_some());
        let grant = lent.and_then(|job| job.grant.as_ref());
        grant.is_some_and(|grant| grant.is_extended_by(rules, asked))
    }

    /// Gives an active job another time limit, if its partition allows that.
    pub(super) fn limit(&mut self, rules: &Rules, id: JobId, asked: TimeLimit) -> Option<()> {
        let grant = self.job_mut(id)?.grant.as_mut()?;
        let partition = &rules.partitions[rules.find(&grant.partition)?];
        partition.check_time(asked).ok()?;
        let limit = partition.time_limit(asked);
        if std::mem::replace(&mut grant.time_limit, limit) != limit {
            self.direct(id, |directive| directive.time_limit = limit);
            self.wish(id, Wish::Limit(limit));
        }
        Some(())
    }

    pub(super) fn drop_amendment(&mut self, number: u64) {
        if let Some((_, jobs)) = self.amendments.get_mut(&number) {
            *jobs -= 1;
            if *jobs == 0 {
                self.amendments.remove(&number);
                self.charges.remove_amendment(number);
            }
        }
    }
}
