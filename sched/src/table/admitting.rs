//! The part of admission that depends on the table: reservations, extensions and heterogeneous jobs.

use std::time::Duration;

use super::JobTable;
use crate::matcher::{NodeMatcher, fit_together};
use crate::{
    Admission, Gres, GroupRole, Job, JobId, JobSpec, NodeShare, QueueState, Resources, Role,
    Submission, TimeLimit, User, count,
};

/// The most extensions of one job that have not ended.
const MAX_EXTENSIONS: usize = 256;

impl JobTable {
    /// Admits a new job with all its components, and returns its initial priority. See [`Admission::admit`]. Of
    /// an extension only the number of nodes counts, and the rest comes from its primary.
    pub fn admit(
        &self,
        now: Duration,
        admission: &mut Admission,
        submission: &mut Submission<()>,
        user: &User,
    ) -> Result<i64, String> {
        let spec = &mut submission.spec;
        if let Some(GroupRole::Extension(primary)) = spec.group {
            *spec = self.extension_of(
                now,
                admission,
                primary,
                spec.request.nodes.unwrap_or(1),
                user,
            )?;
            return admission.admit(spec, user, |_| false);
        } else if submission.components.is_empty() {
            return self.admit_spec(admission, spec, user);
        } else if spec.resilience.replaces_nodes {
            return Err(
                "the nodes of a heterogeneous job cannot be replaced; leave out --replace-nodes"
                    .into(),
            );
        }
        let count = submission.components.len() as u16 + 1;
        spec.group = Some(GroupRole::Component { offset: 0, count });
        spec.check()?;
        let asked = [&*spec]
            .into_iter()
            .chain(&submission.components)
            .filter_map(|own| own.time_limit.or(None))
            .min();
        spec.time_limit = asked.map_or(spec.time_limit, TimeLimit::Of);
        let priority = self.admit_spec(admission, spec, user)?;
        let partition = &admission.rules().partitions
            [admission.rules().require_partition(&spec.partitions[0])?];
        spec.time_limit = partition.time_limit(spec.time_limit).into();
        for (offset, component) in (1..).zip(&mut submission.components) {
            let JobSpec {
                name,
                labels,
                request,
                partitions,
                ..
            } = std::mem::take(component);
            let secondary = spec.as_secondary(GroupRole::Component { offset, count });
            *component = JobSpec {
                name,
                labels,
                request,
                partitions,
                ..secondary
            };
            if component.request.refinements.reservation.is_none() {
                component
                    .request
                    .refinements
                    .reservation
                    .clone_from(&spec.request.refinements.reservation);
            } else if component.request.refinements.reservation
                != spec.request.refinements.reservation
            {
                return Err(
                    "the components of a heterogeneous job share the first one's reservation"
                        .into(),
                );
            }
            self.admit_spec(admission, component, user)
                .map_err(|refusal| format!("component {offset}: {refusal}"))?;
        }
        admission.check_components(submission.specs(), user)?;
        let mut licenses = Resources::default();
        (submission.specs())
            .for_each(|own| licenses += &Resources::from_gres(&own.request.licenses));
        if !admission.rules().all_licenses().covers(&licenses) {
            return Err("the components together need more licences than there are; `banyan queue` lists them".into());
        }
        let own_nodes = Vec::from_iter(
            admission
                .nodes()
                .iter()
                .filter(|node| !node.id.is_remote())
                .cloned(),
        );
        match fit_together(
            &Vec::from_iter(submission.specs()),
            admission.rules(),
            &own_nodes,
            |_| true,
        ) {
            true => Ok(priority),
            false => Err(
                "each component needs nodes of its own, and the instance has too few; ask for less"
                    .into(),
            ),
        }
    }

    fn is_draining(&self, partition: &str) -> bool {
        self.queue_state(partition) == QueueState::Draining
    }

    fn admit_spec(
        &self,
        admission: &mut Admission,
        spec: &mut JobSpec,
        user: &User,
    ) -> Result<i64, String> {
        if let Some(name) = &spec.request.refinements.reservation
            && spec.partitions.is_empty()
        {
            spec.partitions
                .extend(self.require_reservation(name)?.spec.partition.clone());
        }
        let priority = admission.admit(spec, user, |name| self.is_draining(name))?;
        (spec.burst_buffer.iter())
            .try_for_each(|buffer| buffer.check(admission.rules().burst_buffer.as_ref()))?;
        self.check_reservation(admission, spec, user)?;
        Ok(priority)
    }

    /// Refuses an admitted job that could never run in the reservation that it names, or on the instance's own
    /// nodes if it is bound to those.
    pub(super) fn check_reservation(
        &self,
        admission: &Admission,
        spec: &JobSpec,
        user: &User,
    ) -> Result<(), String> {
        if !spec.is_local() {
            return Ok(());
        }
        let (rules, nodes) = (admission.rules(), admission.nodes());
        let name = spec.request.refinements.reservation.as_ref();
        let reservation = name
            .map(|name| self.require_reservation(name))
            .transpose()?;
        let mut matcher = NodeMatcher::new(&spec.request, nodes);
        let fits = matcher.find_choice(&spec.partitions, rules, |matcher| {
            matcher.place(0..nodes.len(), |position| {
                let node = Some(&nodes[position]).filter(|node| !node.id.is_remote())?;
                let mut room = node.profile.capacity.clone();
                if let Some(own) = reservation.filter(|own| own.has_nodes()) {
                    own.nodes.contains(node.id).then_some(())?;
                    room = own.room_inside(room, || own.share_of(&node.profile.capacity));
                }
                matcher.offer(position, node, &room)
            })
        });
        let Some((name, reservation)) = name.zip(reservation) else {
            return fits.map(drop).ok_or(
                "such a job cannot run in a child instance, and this one has no room for it".into(),
            );
        };
        let reserved = reservation.spec.reserved_licenses();
        let is_short =
            |license: &&Gres| (1..license.count).contains(&reserved.count_of(&license.name));
        if !self
            .policy(rules, Duration::ZERO)
            .may_use(reservation, spec, user)
        {
            Err(format!(
                "the reservation {name:?} is not for this user or account"
            ))
        } else if let Some(license) = spec.request.licenses.iter().find(is_short) {
            Err(format!(
                "the reservation {name:?} has only {} of the licence {:?}",
                reserved.count_of(&license.name),
                license.name
            ))
        } else if spec
            .start_limits
            .min_time
            .zip(reservation.spec.times.duration)
            .is_some_and(|(least, all)| least > all)
        {
            Err(format!(
                "the reservation {name:?} is shorter than the job's --time-min"
            ))
        } else {
            let nodes = count(reservation.nodes.len() as u64, "node");
            let partitions = spec.partitions.join(",");
            fits.map(drop).ok_or(format!(
                "the job does not fit in the reservation {name:?}, which has {nodes}, within partition {partitions:?}; ask for less"
            ))
        }
    }

    /// The spec of a job that adds `nodes` nodes to `primary`. Refuses it if a job of the whole size would be
    /// refused.
    fn extension_of(
        &self,
        now: Duration,
        admission: &mut Admission,
        primary: JobId,
        nodes: u32,
        user: &User,
    ) -> Result<JobSpec, String> {
        let found = self
            .get(primary)
            .filter(|(_, definition)| definition.user.uid == user.uid);
        let (job, definition) =
            found.ok_or_else(|| format!("you have no job {primary} that has not ended"))?;
        let (own, secondaries) = (definition.spec, self.secondaries_of(primary));
        let running = job
            .attempt()
            .filter(|attempt| !attempt.is_leaving())
            .zip(job.allocation.as_ref());
        let (attempt, allocation) =
            running.ok_or_else(|| format!("job {primary} is not running"))?;
        let fault = if own.process.role != Role::Subinstance {
            "has a fixed number of tasks; only a job of `batch` or `alloc` can grow".into()
        } else if let Some(primary) = self.primary_of(primary) {
            format!("is a part of job {primary}; extend that one")
        } else if attempt.is_delegated() || own.remote_origin.is_some() {
            "runs for a parent or in a child instance, and cannot grow".into()
        } else if secondaries.len() >= MAX_EXTENSIONS {
            format!("has {MAX_EXTENSIONS} extensions already")
        } else {
            String::new()
        };
        if !fault.is_empty() {
            return Err(format!("job {primary} {fault}"));
        }
        let max_of =
            |field: fn(NodeShare) -> u32| attempt.layout.shares().map(field).max().unwrap_or(1);
        let mut spec = own.extension(
            primary,
            nodes,
            [max_of(|share| share.tasks), max_of(|share| share.gpus)],
        );
        spec.partitions = vec![allocation.partition.clone()];
        spec.request
            .refinements
            .reservation
            .clone_from(&allocation.reservation);
        let time_left = allocation
            .time_limit
            .map(|limit| limit.saturating_sub(attempt.elapsed(now)));
        spec.time_limit = time_left
            .map(|left| Duration::from_secs(left.as_secs().max(1)))
            .into();
        let node_count = |&id: &JobId| {
            let (job, definition) = self.get(id).filter(|_| self.components(id).is_empty())?;
            let running = Job::attempt(job).map(|attempt| attempt.nodes().count() as u32);
            running.or(definition.spec.request.nodes)
        };
        let total = secondaries
            .iter()
            .filter_map(node_count)
            .fold(attempt.nodes().count() as u32, u32::saturating_add);
        let mut whole = spec.clone();
        whole.request.nodes = Some(total.saturating_add(nodes));
        let checked = (whole.check())
            .and_then(|()| admission.admit(&mut whole, user, |name| self.is_draining(name)))
            .and_then(|_| self.check_reservation(admission, &whole, user));
        checked.map_err(|refusal| {
            format!(
                "job {primary} cannot grow to {}: {refusal}",
                count(total.saturating_add(nodes), "node")
            )
        })?;
        Ok(spec)
    }
}
