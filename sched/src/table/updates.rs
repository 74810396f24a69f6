//! Applies updates to jobs that were submitted earlier, as `scontrol update` does.

use std::collections::BTreeMap;

use super::JobTable;
use crate::definition::ClassifiedSpec;
use crate::quota::{QuotaCharge, check_spec_size};
use crate::{
    Admission, ClusterVersion, Event, GroupRole, JobHistory, JobId, JobSpec, JobState, JobUpdate,
    PriorityKey, QueueState, Rules, Stamp,
};

impl JobUpdate {
    /// The name of a field that the update sets and that only a pending job can take, if there is one.
    pub fn pending_only_field(&self) -> Option<&'static str> {
        let mut fields = self.changed_fields();
        fields
            .find_map(|(name, is_allowed_while_active)| (!is_allowed_while_active).then_some(name))
    }

    /// The name of each field that the update sets, and whether that field can change after a job has left
    /// the queue.
    fn changed_fields(&self) -> impl Iterator<Item = (&'static str, bool)> {
        let fields = [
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
            ("reservation", self.reservation.is_some(), false),
            ("mail type", self.mail_types.is_some(), true),
            ("mail user", self.mail_recipients.is_some(), true),
            ("begin", self.begin.is_some(), false),
            ("dependency", self.dependency.is_some(), false),
        ];
        let labels = (self.labels.entries()).map(|(name, text)| (name, text.is_some(), true));
        (fields.into_iter().chain(labels).filter(|field| field.1))
            .map(|(name, _, is_allowed_while_active)| (name, is_allowed_while_active))
    }

    fn applied_to(&self, spec: &JobSpec) -> JobSpec {
        fn set<T: Clone>(field: &mut T, new: &Option<T>) {
            new.iter().for_each(|new| field.clone_from(new));
        }
        let optional =
            |new: &Option<String>| new.clone().map(|text| (!text.is_empty()).then_some(text));
        let mut spec = spec.clone();
        set(&mut spec.name, &self.name);
        spec.labels = spec.labels.updated(&self.labels);
        set(&mut spec.time_limit, &self.time_limit);
        set(&mut spec.nice, &self.nice);
        set(&mut spec.partitions, &self.partitions);
        let request = &mut spec.request;
        set(&mut request.nodes, &self.nodes.map(|(min, _)| Some(min)));
        set(&mut request.max_nodes, &self.nodes.map(|(_, max)| max));
        if self.nodes.is_some() && request.refinements.is_set() {
            request.refinements.node_counts.clear();
        }
        set(&mut request.tasks, &self.tasks.map(Some));
        set(&mut request.cpus_per_task, &self.cpus_per_task);
        set(&mut request.memory, &self.memory);
        set(&mut request.hosts, &optional(&self.hosts));
        set(&mut request.excluded, &optional(&self.excluded));
        set(&mut request.constraint, &optional(&self.constraint));
        if self.reservation.is_some() {
            set(
                &mut request.refinements.reservation,
                &optional(&self.reservation),
            );
        }
        if self.mail_types.is_some() || self.mail_recipients.is_some() {
            let mail = spec.mail.get_or_insert_default();
            set(&mut mail.types, &self.mail_types);
            set(&mut mail.recipients, &self.mail_recipients);
        }
        spec
    }
}

/// Jobs that have the same spec before the update, and so get the same spec from it.
struct UpdateGroup {
    jobs: Vec<JobId>,
    spec: JobSpec,
    /// The new initial priority. `None` unless the jobs are pending.
    priority: Option<i64>,
}

impl JobTable {
    /// Updates those of `jobs` that can take the update, and skips the others. `jobs` must be sorted.
    ///
    /// The update is atomic. It fails, and changes nothing, if no job can take it or if any job could not run
    /// after it.
    pub fn update(
        &mut self,
        stamp: Stamp,
        admission: &mut Admission,
        history: &impl JobHistory,
        jobs: &[JobId],
        update: &JobUpdate,
    ) -> Result<(), String> {
        self.recount(stamp.uptime);
        let groups = self.check_update(stamp, admission, history, jobs, update)?;
        let charges = self.check_update_quota(&groups, update)?;
        let field_names = Vec::from_iter(update.changed_fields().map(|(name, _)| name)).join(", ");
        for (group, (uid, charge)) in groups.into_iter().zip(charges) {
            let (jobs, spec) = (group.jobs, ClassifiedSpec::new(group.spec));
            if let Some(throttle) = update.throttle
                && let Some(record) = self.submission_mut(jobs[0])
                && let Some(array) = &mut record.array
            {
                array.throttle = (throttle > 0).then_some(throttle);
            }
            self.last_update_id += 1;
            let (update_id, job_count) = (self.last_update_id, jobs.len() as u32);
            self.quota_usage.add_update(update_id, uid, charge);
            self.updated_specs.insert(update_id, (spec, job_count));
            for &id in &jobs {
                self.record_user_event(stamp, id, Event::Update(field_names.clone()));
                let changes_limit = update.time_limit.is_some() || !self.has_cut_limit(id);
                self.apply_update(stamp, admission.rules(), id, group.priority, changes_limit);
                if let Some(begin) = update.begin {
                    self.update_deferred(id, |deferred| {
                        deferred.begin = (begin > stamp.wall).then_some(begin)
                    });
                }
            }
            if let Some(dependency) = &update.dependency {
                self.set_dependency(stamp, history, &jobs, dependency);
            }
            jobs.iter().for_each(|&id| _ = self.recall(stamp, id, None));
        }
        Ok(())
    }

    /// Checks that the quotas have room for the updated specs, and returns the uid and the charge of each
    /// group.
    fn check_update_quota(
        &self,
        groups: &[UpdateGroup],
        update: &JobUpdate,
    ) -> Result<Vec<(u32, QuotaCharge)>, String> {
        let mut growth = 0;
        let check = |UpdateGroup { jobs, spec, .. }: &UpdateGroup| {
            let (_, definition) = self.get(jobs[0]).ok_or("the job has gone")?;
            if self.version < ClusterVersion::V2 {
                return Ok((definition.user.uid, QuotaCharge::default()));
            }
            check_spec_size(spec)?;
            let charge = QuotaCharge::new(spec, update.dependency.as_ref(), jobs.len() as u64, 0);
            growth += charge.memory;
            self.quota_usage.check_memory(definition.user, growth)?;
            Ok((definition.user.uid, charge))
        };
        groups.iter().map(check).collect()
    }

    /// Groups the jobs that can take the update, and builds and checks each group's new spec.
    fn check_update(
        &self,
        stamp: Stamp,
        admission: &mut Admission,
        history: &impl JobHistory,
        jobs: &[JobId],
        update: &JobUpdate,
    ) -> Result<Vec<UpdateGroup>, String> {
        let pending_only = update.pending_only_field();
        let mut groups = BTreeMap::<_, Vec<JobId>>::new();
        for (id, job) in jobs.iter().filter_map(|id| Some((*id, self.jobs.get(id)?))) {
            let is_pending = job.state() == JobState::Pending;
            if is_pending || (self.active.contains(&id) && pending_only.is_none()) {
                let allocation = job.allocation.as_ref().filter(|_| !is_pending);
                let partition = allocation.map(|allocation| &*allocation.partition);
                let key = (job.submission, job.update_id, partition);
                groups.entry(key).or_default().push(id);
            }
        }
        if update.changed_fields().next().is_none() {
            return Err("the update changes nothing".into());
        } else if groups.is_empty() {
            return Err(pending_only
                .map_or("a job that has ended cannot change".into(), |field| {
                    format!("the {field} of a job can change only while it is pending")
                }));
        }
        if let Some(dependency) = &update.dependency {
            dependency.check()?;
            self.check_cycle(history, jobs, dependency)?;
            let sizes =
                |jobs: &Vec<JobId>| Some((self.get(jobs[0])?.1.user.uid, jobs.len() as u64));
            self.check_probes(dependency, groups.values().filter_map(sizes))?;
        }
        // The limits must hold for all the jobs together.
        let mut loads = self.loads.sums.clone();
        let check = |((.., partition), jobs): ((_, _, Option<&str>), Vec<JobId>)| {
            let (job, definition) = self.get(jobs[0]).ok_or("the job has gone")?;
            if update.throttle.is_some() && job.index.is_none() {
                let id = definition.id;
                return Err(format!("job {id} is no array, and has no throttle"));
            }
            if let Some(dependency) = &update.dependency {
                self.check_dependency(history, dependency, jobs.len() as u64, job.index.is_some())?;
            }
            self.check_group_update(jobs[0], definition.spec, update)?;
            let mut spec = update.applied_to(definition.spec);
            spec.check()?;
            // A draining partition keeps the jobs that it has.
            let is_closed = |name: &str| {
                self.queue_state(name) == QueueState::Draining
                    && !definition.spec.partitions.iter().any(|named| named == name)
            };
            let (rules, old) = (admission.rules(), &**definition.spec);
            let priority = match partition {
                Some(_) => {
                    if old.accounting.is_some()
                        && (update.labels.account.is_some() || update.labels.qos.is_some())
                    {
                        return Err(
                            "the account and the QOS of a job can change only while it is pending"
                                .into(),
                        );
                    }
                    for &id in jobs
                        .iter()
                        .filter(|&&id| update.time_limit.is_some() || !self.has_cut_limit(id))
                    {
                        if let Some(asked) = update.time_limit {
                            self.check_gains_time(stamp, id, asked.or(None))?;
                        }
                        self.check_time_limit(&mut loads, rules, stamp, id, spec.time_limit)?;
                    }
                    None
                }
                None => {
                    let priority = admission.admit(&mut spec, definition.user, is_closed)?;
                    let name = spec.request.refinements.reservation.as_ref();
                    if update.reservation.is_some()
                        || name.is_none_or(|name| self.reservation(name).is_some())
                    {
                        self.check_reservation(admission, &spec, definition.user)?;
                    }
                    Some(priority)
                }
            };
            // A child may have started the job already, and it would then run under an account that was never
            // checked.
            if spec.membership() != old.membership()
                && jobs.iter().any(|&id| self.waits_in_child(id))
            {
                return Err("the job waits in a child instance; hold it before you change its account or QOS".into());
            }
            self.move_submitted(&mut loads, [old, &spec], definition.user.uid, jobs.len())?;
            Ok(UpdateGroup {
                jobs,
                spec,
                priority,
            })
        };
        groups.into_iter().map(check).collect()
    }

    /// Refuses what would take a job of a group away from the others.
    fn check_group_update(
        &self,
        id: JobId,
        spec: &JobSpec,
        update: &JobUpdate,
    ) -> Result<(), String> {
        let is_shared = update.time_limit.is_some()
            || update.reservation.is_some()
            || update.begin.is_some()
            || update.dependency.is_some();
        let is_extension = matches!(spec.group, Some(GroupRole::Extension(_)));
        let changes_terms = update.pending_only_field().is_some()
            || update.labels.account.is_some()
            || update.labels.qos.is_some();
        match self.primary_of(id) {
            Some(primary) if is_shared || (is_extension && changes_terms) => {
                Err(format!("job {id} belongs to job {primary}, and cannot change this on its own"))
            }
            None if spec.group.is_some() && self.pending.contains(&id) && (update.time_limit.is_some() || update.reservation.is_some()) => {
                Err("a heterogeneous job cannot change its time limit or reservation while it is pending".into())
            }
            _ => Ok(()),
        }
    }

    /// Switches a job to the spec of the newest update, `last_update_id`.
    fn apply_update(
        &mut self,
        stamp: Stamp,
        rules: &Rules,
        id: JobId,
        priority: Option<i64>,
        changes_limit: bool,
    ) {
        let Some((_, definition)) = self.get(id) else {
            return;
        };
        let (update_id, submitted) = (self.last_update_id, definition.submission.submitted);
        let is_queued = self.pending.contains(&id);
        if is_queued {
            self.dequeue(id);
            self.count_pending(id, -1);
        }
        self.count_submitted(id, -1);
        self.unindex_name(id);
        self.unindex_start_limits(id);
        // A part keeps its place ahead of other jobs, as the other parts keep their nodes idle while it waits.
        let keeps_place = self.span(id).is_some() && self.version >= ClusterVersion::V2;
        let Some(job) = self.job_mut(id) else { return };
        if let Some(initial) = priority.filter(|_| !keeps_place) {
            job.priority_key =
                PriorityKey::new(submitted, initial).delayed(job.user_requeues().delay);
        }
        let old = std::mem::replace(&mut job.update_id, update_id);
        self.unref_update(old);
        self.count_submitted(id, 1);
        self.index_name(id);
        self.index_start_limits(id);
        if is_queued {
            self.count_pending(id, 1);
            self.enqueue(id);
        } else if let Some(asked) = self
            .spec(id)
            .filter(|_| changes_limit)
            .map(|spec| spec.time_limit)
            && let Some(allocation) = self.allocation(id)
        {
            // A job that waits in a child counts as pending, so its owner may raise its limit. But the child
            // may have started the job already. So the job gets the extra time only if the child returns it,
            // and it then leaves the queue again.
            let keeps_limit = self.waits_in_child(id) && allocation.is_extended_by(rules, asked);
            if self.version < ClusterVersion::V2 || !keeps_limit {
                self.set_time_limit(stamp, rules, id, asked);
            }
        }
    }

    /// Records that one job no longer uses an updated spec. The spec and its charge are dropped with the last
    /// job.
    pub(super) fn unref_update(&mut self, update_id: u64) {
        if let Some((_, jobs)) = self.updated_specs.get_mut(&update_id) {
            *jobs -= 1;
            if *jobs == 0 {
                self.updated_specs.remove(&update_id);
                self.quota_usage.remove_update(update_id);
            }
        }
    }
}
