//! Builds the [`JobInfo`] that listings show for a job, including the reason why it waits.

use std::cell::{Cell, OnceCell};
use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use banyan_api::report::WaitReason;
use banyan_api::view::JobInfo;
use banyan_base::NodeSet;
use banyan_sched::units::format_duration;
use banyan_sched::{
    Attempt, Event, Forecast, Job, JobDefinition, JobId, JobSpec, Memory, Node, NodeCatalog, Part,
    PendingReason, Phase, PriorityFactors, ReservationAdvisor, ReservationObstacle,
    ResourceRequest, Restriction, Stamp, StepLog, Suspension, TimeLimit, Timestamp, User, count,
    fit_together, hostlist, would_fit,
};

use crate::federation::{Liveness, PeerViews};
use crate::{HealthReports, State};

/// The most unmet dependency conditions that a job's reason lists.
const MAX_SHOWN_CONDITIONS: usize = 4;
/// Bounds the cost of a listing. After checking jobs against this many nodes in all, a `JobDescriber` assumes
/// that the remaining jobs fit on nodes that are up.
const MAX_NODE_CHECKS: usize = 200_000;
/// The same bound for finding out whether jobs wait for a reservation.
const MAX_RESERVATION_CHECKS: usize = 2_000_000;

/// What a query needs besides the replicated state: the leader's soft state, and who is asking.
#[derive(Clone, Copy)]
pub struct ViewContext<'a> {
    /// The current time.
    pub now: Stamp,
    /// The nodes that the leader considers fit for jobs now. The set may include drained nodes, which get no
    /// jobs.
    pub usable_nodes: &'a NodeSet,
    /// The latest health report of each node.
    pub health_reports: &'a HealthReports,
    /// The leader's view of the linked instances.
    pub peer_views: &'a PeerViews,
    /// A recent forecast of start times, or `None` if the leader has made none for this query.
    pub forecast: Option<&'a Forecast>,
    /// The caller's uid, or `None` if the caller may see the details of other users' jobs.
    pub restricted_uid: Option<u32>,
}

impl ViewContext<'_> {
    /// Whether the caller must not learn the commands and paths of `owner`'s jobs.
    pub(crate) fn hides_jobs_of(&self, owner: &User) -> bool {
        self.restricted_uid.is_some_and(|uid| uid != owner.uid)
    }

    /// A job's log of steps, without what the caller must not learn.
    pub(crate) fn steps_of(&self, job: &Job, owner: &User) -> Option<Arc<StepLog>> {
        let mut steps = job.steps.clone()?;
        if self.hides_jobs_of(owner) {
            for record in &mut Arc::make_mut(&mut steps).records {
                (record.command, record.reason, record.files) = (String::new(), None, None);
            }
        }
        let suspensions = suspensions(job, self.now.wall);
        if !suspensions.is_empty() {
            Arc::make_mut(&mut steps).count_suspensions(&suspensions);
        }
        Some(steps)
    }
}

/// The periods for which the job has been suspended, as far as it has kept its events.
fn suspensions(job: &Job, now: Timestamp) -> Vec<Range<Timestamp>> {
    let (mut periods, mut since) = (Vec::new(), None);
    for (time, event) in &job.events {
        match event {
            Event::Suspend(_) => since = Some(*time),
            Event::Resume | Event::Requeue => {
                periods.extend(since.take().map(|since| since..*time))
            }
            _ => {}
        }
    }
    periods.extend(since.map(|since| since..end_time(job).unwrap_or(now)));
    periods
}

/// When the job freed its nodes for good. The time for staging out its burst buffer is not part of its run time.
fn end_time(job: &Job) -> Option<Timestamp> {
    if !matches!(job.phase, Phase::StagingOut(_) | Phase::Ended(_)) {
        return None;
    }
    let stage_out = job
        .events
        .iter()
        .rfind(|(_, event)| matches!(event, Event::StageOut));
    stage_out.or(job.events.last()).map(|&(time, _)| time)
}

/// Describes the jobs of one listing. Use one describer for all of them: it caches what consecutive jobs with
/// the same request have in common.
pub struct JobDescriber<'a> {
    state: &'a State,
    context: ViewContext<'a>,
    /// This instance's nodes and its children's, gathered on first use.
    nodes: OnceCell<Vec<Node>>,
    /// Counts toward [`MAX_NODE_CHECKS`].
    node_checks: Cell<usize>,
    advisor: Option<ReservationAdvisor<'a>>,
    /// Counts toward [`MAX_RESERVATION_CHECKS`].
    reservation_checks: Cell<usize>,
    cached: Option<RequestSummary>,
}

/// What all pending jobs with the same resource request and partitions have in common.
struct RequestSummary {
    spec: Arc<JobSpec>,
    node_count: u32,
    unavailable_reason: OnceCell<Option<PendingReason>>,
    /// For the time limit of the last job that was looked at.
    obstacle: Option<(TimeLimit, Option<ReservationObstacle>)>,
}

impl<'a> JobDescriber<'a> {
    /// A describer with an empty cache.
    pub fn new(state: &'a State, context: ViewContext<'a>) -> Self {
        Self {
            state,
            context,
            nodes: OnceCell::new(),
            node_checks: Cell::new(0),
            advisor: None,
            reservation_checks: Cell::new(0),
            cached: None,
        }
    }

    /// Describes a job in the job table, or returns `None` if it is not there.
    pub fn describe(&mut self, id: JobId) -> Option<JobInfo> {
        let (job, definition) = self.state.jobs.get(id)?;
        Some(self.describe_job(id, job, definition.spec, definition.user))
    }

    /// Describes a job from the job table or from the history.
    pub fn describe_job(
        &mut self,
        id: JobId,
        job: &Job,
        spec: &Arc<JobSpec>,
        user: &User,
    ) -> JobInfo {
        self.describe_with_wait(id, job, spec, user).0
    }

    /// The terms of the priority in `info`, if it has one.
    pub(crate) fn priority_factors(&self, info: &JobInfo) -> Option<PriorityFactors> {
        let (rules, now) = (&self.state.settings.rules, self.context.now.uptime);
        (info.priority).and_then(|_| self.state.jobs.priority_factors(info.id, rules, now))
    }

    /// Like [`Self::describe_job`], and also gives what the job waits for as data.
    pub(crate) fn describe_with_wait(
        &mut self,
        id: JobId,
        job: &Job,
        spec: &Arc<JobSpec>,
        user: &User,
    ) -> (JobInfo, Option<WaitReason>) {
        let mut wait = None;
        let (start, now) = (job.last_start(), self.context.now);
        let known_node_count = start
            .map(|(_, nodes, _)| nodes)
            .or(job.launch().map(|launch| launch.node_count));
        let nodes = known_node_count.unwrap_or_else(|| self.request_summary(spec).node_count);
        let per_node = spec.request.tasks_per_node.unwrap_or(1);
        let (partition, time_limit) = match &job.allocation {
            Some(allocation) => (allocation.partition.clone(), allocation.time_limit),
            None => {
                let rules = &self.state.settings.rules;
                let first = spec.partitions.first();
                let time_limit = match first.and_then(|name| rules.partition_index(name)) {
                    Some(index) => rules.partitions[index].time_limit(spec.time_limit),
                    None => spec.time_limit.or(None),
                };
                (spec.partitions.join(","), time_limit)
            }
        };
        let mut info = JobInfo {
            id,
            name: spec.name.clone(),
            labels: spec.labels.clone(),
            user: user.name.clone(),
            state: job.state(),
            nodes,
            tasks: spec.request.tasks.unwrap_or(nodes.saturating_mul(per_node)),
            nodelist: start.map_or("", |(_, _, nodelist)| nodelist).into(),
            attempt: job.attempt_number(),
            array: job.index.map(|index| (job.submission, index)),
            submit_time: job.submit_time().unwrap_or_default(),
            start_time: start.map(|(time, ..)| time),
            end_time: end_time(job),
            time_limit,
            partition,
            is_held: job.is_held(),
            reservation: match &job.allocation {
                Some(allocation) => allocation.reservation.clone(),
                None => spec.request.refinements.reservation.clone(),
            },
            group: spec.group,
            suspended_time: (job.records.last().filter(|_| start.is_some()))
                .map_or(Duration::ZERO, |record| {
                    Duration::from_secs(record.suspended_seconds.into())
                }),
            ..JobInfo::default()
        };
        match &job.phase {
            Phase::Pending => {
                let forecast = self.context.forecast;
                let forecast_start = forecast.and_then(|forecast| forecast.starts.get(&id));
                let is_timed = !job.is_held() && self.state.jobs.dependency(job, 0).is_none();
                info.estimated_start = match &job.deferred {
                    Some(deferred) => deferred.begin.filter(|_| is_timed),
                    None => forecast_start.map(|at| now.wall.after(at.saturating_sub(now.uptime))),
                };
                if let Some(definition) = self.state.jobs.definition(job) {
                    info.priority = Some(self.state.jobs.priority(job, &definition, now.uptime));
                    let reason = self.pending_reason(id, job, &definition);
                    let deferral = match reason {
                        PendingReason::Group(primary) => self.deferral_of(primary),
                        _ => None,
                    };
                    let cause = deferral.as_ref().unwrap_or(&reason);
                    wait = Some(wait_reason(cause, &spec.request));
                    info.reason = Some(self.reason_text(reason, job, &definition));
                }
            }
            Phase::Delegated(delegated) => {
                wait = Some(WaitReason::Resources);
                let children = self.child_names(id, |_| true);
                let location = match delegated.is_recalled {
                    true => format!("coming back from {children}"),
                    false => format!("queued in {children}"),
                };
                let (table, definition) = (&self.state.jobs, self.state.jobs.definition(job));
                info.priority =
                    definition.map(|definition| table.priority(job, &definition, now.uptime));
                info.reason = self.unreachable_reason(id).or(Some(location));
            }
            Phase::Starting(_) => {
                info.reason = Some(match self.awaited_jobs(id) {
                    Some(jobs) => {
                        wait = Some(WaitReason::Resources);
                        format!("waiting for {jobs} to make room")
                    }
                    None => "waiting for its nodes to get ready".into(),
                })
            }
            Phase::StagingOut(outcome) => {
                info.reason = Some("waiting for its burst buffer to be staged out".into());
                (info.usage, info.time_left) = (outcome.usage, Some(Duration::ZERO));
            }
            Phase::Running(attempt) if attempt.desired_state.is_queued => {
                wait = Some(WaitReason::Resources);
                let queued = || Some(format!("waiting for its turn on {}", attempt.nodelist));
                info.reason = self.running_reason(attempt, user).or_else(queued);
            }
            Phase::Running(attempt) => {
                let by_limit =
                    time_limit.map(|limit| limit.saturating_sub(attempt.elapsed(now.uptime)));
                info.preemption = attempt.preemption.as_deref().copied();
                info.time_left = info
                    .preemption
                    .map_or(by_limit, |_| job.time_left(now.uptime));
                info.usage = Some(attempt.usage).filter(|usage| *usage != Default::default());
                info.reason = self.running_reason(attempt, user);
                if let Some(suspension) = &attempt.suspension {
                    info.suspended_time += now.uptime.saturating_sub(suspension.since);
                    info.reason = info
                        .reason
                        .or_else(|| self.suspension_reason(id, job, suspension));
                }
            }
            Phase::Ended(outcome) => {
                let is_hidden = self.context.hides_jobs_of(user) && outcome.is_private();
                let reason = outcome.reason.as_ref().filter(|_| !is_hidden);
                info.reason = reason.map(ToString::to_string);
                info.cause = outcome.cause;
                (info.exit, info.usage) = (outcome.exit, outcome.usage);
            }
        }
        (info, wait)
    }

    /// The first few jobs that this one waits for on its nodes, such as `job 7` or `jobs 7, 9`.
    fn awaited_jobs(&self, id: JobId) -> Option<String> {
        let jobs = BTreeSet::from_iter(
            self.state
                .jobs
                .awaited_jobs(id)
                .take(4 * MAX_SHOWN_CONDITIONS),
        );
        let shown =
            Vec::from_iter(jobs.iter().take(MAX_SHOWN_CONDITIONS).map(JobId::to_string)).join(", ");
        match jobs.len() {
            0 => None,
            1 => Some(format!("job {shown}")),
            2..=MAX_SHOWN_CONDITIONS => Some(format!("jobs {shown}")),
            _ => Some(format!("jobs {shown} and more")),
        }
    }

    fn suspension_reason(&self, id: JobId, job: &Job, suspension: &Suspension) -> Option<String> {
        let cause = job.events.iter().rev().find_map(|(_, event)| match event {
            Event::Suspend(reason) => Some(reason.to_string()),
            _ => None,
        });
        if suspension.is_by_operator {
            Some("suspended until an operator resumes it".into())
        } else if let Some(other) = self
            .state
            .jobs
            .reservation_before_resume(self.context.now, id)
        {
            Some(format!(
                "waiting for the reservation {:?} to end",
                other.spec.name
            ))
        } else {
            self.awaited_jobs(id)
                .map(|jobs| format!("waiting for {jobs} to free its cores"))
                .or(cause)
        }
    }

    /// Selects parts of a delegated job with `is_included`, and returns the names of the child instances that
    /// have them.
    fn child_names(&self, id: JobId, is_included: impl Fn(&Part) -> bool) -> String {
        let delegation = self.state.jobs.delegation_of(id);
        let parts = delegation.into_iter().flat_map(|found| &found.parts);
        Vec::from_iter(parts.filter(|part| is_included(part)).map(Part::child_name)).join(", ")
    }

    fn unreachable_reason(&self, id: JobId) -> Option<String> {
        let is_silent = |part: &Part| {
            let view = self.context.peer_views.get(&part.link);
            view.is_some_and(|view| view.liveness != Liveness::Alive)
        };
        let names = self.child_names(id, is_silent);
        (!names.is_empty()).then(|| format!("waiting for {names}, which is unreachable"))
    }

    /// Why a running attempt is being ended, or else which lost nodes or children it waits for.
    fn running_reason(&self, attempt: &Attempt, owner: &User) -> Option<String> {
        if let Some((cause, reason)) = &attempt.end_cause
            && !(self.context.hides_jobs_of(owner) && cause.is_private())
        {
            return Some(reason.to_string());
        } else if attempt.is_delegated() {
            return self.unreachable_reason(attempt.id.job);
        }
        let nodes = &self.state.nodes;
        let down = &NodeSet::from_iter(attempt.remaining.keys().copied()) - nodes.up();
        (!down.is_empty()).then(|| format!("waiting for {}, which is down", nodes.hostlist(&down)))
    }

    /// The first thing that keeps a pending job from starting.
    fn pending_reason(
        &mut self,
        id: JobId,
        job: &Job,
        definition: &JobDefinition,
    ) -> PendingReason {
        let policy = self
            .state
            .jobs
            .policy(&self.state.settings.rules, self.context.now.uptime);
        let is_behind = |forecast: &Forecast| !forecast.partition_heads.contains(&id);
        let shortage = match policy.may_start(job, definition) {
            Err(reason @ PendingReason::License(_)) => reason,
            Err(PendingReason::BufferSpace) if self.state.jobs.buffer(id).is_some() => {
                return PendingReason::StageIn;
            }
            Err(reason) => return reason,
            Ok(()) if self.context.forecast.is_some_and(is_behind) => PendingReason::Priority,
            Ok(()) => PendingReason::Resources,
        };
        let foreseen = || self.context.forecast?.restriction(definition).cloned();
        let primary = self
            .state
            .jobs
            .primary_of(id)
            .filter(|&primary| !self.state.is_running(primary));
        (policy.restriction(definition).or_else(foreseen))
            .or(primary.map(PendingReason::Group))
            .or_else(|| self.unavailable_reason(job, definition.spec))
            .or_else(|| self.reason_of_components(id))
            .or_else(|| {
                self.reservation_obstacle(job, definition)
                    .map(PendingReason::Reservation)
            })
            .unwrap_or(shortage)
    }

    /// For a heterogeneous job: the limit or the lack of nodes that stops its components together.
    fn reason_of_components(&self, id: JobId) -> Option<PendingReason> {
        let (table, rules) = (&self.state.jobs, &self.state.settings.rules);
        let components = table
            .components(id)
            .filter_map(|id| Some(table.get(JobId(id))?.1));
        let components = Vec::from_iter(components);
        let lacks_nodes = || {
            let specs = Vec::from_iter(components.iter().map(|own| &**own.spec));
            let takes_jobs = |node: &Node| !node.id.is_remote() && node.keeper.is_some();
            (!specs.is_empty() && self.node_checks.get() <= MAX_NODE_CHECKS).then_some(())?;
            self.node_checks
                .set(self.node_checks.get() + 2 * specs.len() * self.all_nodes().len());
            (!fit_together(&specs, rules, self.all_nodes(), takes_jobs))
                .then_some(PendingReason::NodesDown)
        };
        let policy = table.policy(rules, self.context.now.uptime);
        policy.joint_restriction(&components).or_else(lacks_nodes)
    }

    fn all_nodes(&self) -> &[Node] {
        let (state, context) = (self.state, self.context);
        self.nodes.get_or_init(|| {
            state.with_child_nodes(state.sched_nodes(context.usable_nodes), context.peer_views)
        })
    }

    /// The hold, dependency, begin time or burst buffer that the job waits for, and so all of its group.
    fn deferral_of(&self, id: JobId) -> Option<PendingReason> {
        let table = &self.state.jobs;
        let (job, definition) = table.get(id).filter(|(job, _)| job.deferred.is_some())?;
        let policy = table.policy(&self.state.settings.rules, self.context.now.uptime);
        policy.may_start(job, &definition).err()
    }

    fn reservation_obstacle(
        &mut self,
        job: &Job,
        definition: &JobDefinition,
    ) -> Option<ReservationObstacle> {
        let (state, context) = (self.state, self.context);
        let (table, rules) = (&state.jobs, &state.settings.rules);
        let own = ReservationAdvisor::own_obstacle(table, rules, context.now, definition);
        if own.is_some() || table.reservations().next().is_none() {
            return own;
        }
        let summary = self.cached.as_mut()?;
        let time_limit = definition.spec.time_limit;
        if summary
            .obstacle
            .as_ref()
            .is_none_or(|(known, _)| *known != time_limit)
        {
            (self.reservation_checks.get() <= MAX_RESERVATION_CHECKS).then_some(())?;
            let new = || {
                ReservationAdvisor::new(
                    table,
                    rules,
                    state.sched_nodes(context.usable_nodes),
                    context.now,
                )
            };
            let examine = || {
                self.reservation_checks
                    .set(self.reservation_checks.get() + 1)
            };
            summary.obstacle = Some((
                time_limit,
                self.advisor
                    .get_or_insert_with(new)
                    .obstacle(job, definition, examine),
            ));
        }
        summary.obstacle.as_ref()?.1.clone()
    }

    /// The text that a listing shows for a pending job's reason.
    fn reason_text(&self, reason: PendingReason, job: &Job, definition: &JobDefinition) -> String {
        let with_exclusions = |text: &str| match &job.launch_failures {
            Some(failures) if !failures.excluded.is_empty() => {
                let nodes = self.state.nodes.nodelist(failures.excluded.iter().copied());
                format!("{text}; its directory was not found on {nodes}")
            }
            _ => text.into(),
        };
        match reason {
            PendingReason::AdminHold => "held by an operator; only one can release it".into(),
            PendingReason::Hold => "held; `banyan release` lets it go".into(),
            PendingReason::Dependency => {
                let dependency = self.state.jobs.dependency(job, MAX_SHOWN_CONDITIONS + 1);
                let mut dependency = dependency.unwrap_or_default();
                let is_cut = dependency.conditions.len() > MAX_SHOWN_CONDITIONS;
                let more = if is_cut { " and more" } else { "" };
                dependency.conditions.truncate(MAX_SHOWN_CONDITIONS);
                format!("waiting for its dependency {dependency}{more}")
            }
            PendingReason::BeginTime => "waiting for its begin time".into(),
            PendingReason::BufferSpace => "waiting for space in the burst buffer".into(),
            PendingReason::StageIn => "waiting for its burst buffer to be staged in".into(),
            PendingReason::Reservation(obstacle) => format!("waiting {obstacle}"),
            PendingReason::Group(primary) => {
                format!("waiting for job {primary}, to which it belongs")
            }
            PendingReason::PartitionStopped => "waiting for the queue, which is stopped".into(),
            PendingReason::ArrayLimit(limit) => {
                let members = count(limit, "member");
                format!("waiting for its array, which runs {members} at a time")
            }
            PendingReason::UserLimit(limit) => {
                let jobs = count(limit, "running job");
                format!("waiting for its user's limit of {jobs}")
            }
            PendingReason::NoAccount => {
                let (table, advice) = (
                    &self.state.jobs,
                    "`banyan update` can change its account and QOS",
                );
                let definition = table.definition(job);
                match definition
                    .and_then(|own| table.accounts().missing_membership(own.spec, own.user))
                {
                    Some(cause) => format!("waiting because {cause}; {advice}"),
                    None => format!("waiting for an account; {advice}"),
                }
            }
            PendingReason::Restricted(_, clause) => format!("waiting because {clause}"),
            PendingReason::License(name) => {
                with_exclusions(&format!("waiting for the licence {name}"))
            }
            PendingReason::NodesDown => {
                let text = with_exclusions("waiting for nodes that are down or drained");
                match &*Vec::from_iter(self.refusing_children(job)).join(", ") {
                    "" => text,
                    children => format!("{text}; it was refused by {children}"),
                }
            }
            PendingReason::NodesRemoved => {
                with_exclusions("waiting for nodes to join, as those that it needs were removed")
            }
            PendingReason::Priority => with_exclusions("waiting behind jobs of higher priority"),
            PendingReason::Resources => {
                let (request, mut resources) = (&definition.spec.request, vec!["cores"]);
                let has_memory = request.memory != Memory::Proportional;
                let has_memory = has_memory || request.memory_per_gpu().is_some();
                resources.extend(has_memory.then_some("memory"));
                resources.extend(request.gpus.as_ref().map(|_| "GPUs"));
                resources.extend(request.gres.iter().map(|gres| &*gres.name));
                let mut text = format!("waiting for free {}", resources.join(" and "));
                if request.refinements.is_contiguous {
                    text += " on consecutive nodes";
                }
                let (rules, now) = (&self.state.settings.rules, self.context.now.uptime);
                if let Some((switches, end)) = request
                    .refinements
                    .max_switches
                    .zip(definition.switch_wait_end(job, rules, now))
                {
                    let left = format_duration(Duration::from_secs((end - now).as_secs()));
                    let noun = if switches == 1 { "switch" } else { "switches" };
                    text += &format!(" under {switches} leaf {noun}, or on any nodes in {left}");
                }
                with_exclusions(&text)
            }
        }
    }

    /// The names of the child instances that have refused the job. It is not sent to them again.
    fn refusing_children(&self, job: &Job) -> impl Iterator<Item = &'a str> {
        let links = job
            .launch_failures
            .iter()
            .flat_map(|failures| &failures.refused_by);
        let state = self.state;
        links.filter_map(move |id| Some(&*state.federation.links.get(id)?.name))
    }

    /// Why the job would not fit even if all usable nodes were idle, or `None` if it would fit.
    fn unavailable_reason(&mut self, job: &Job, spec: &Arc<JobSpec>) -> Option<PendingReason> {
        self.request_summary(spec);
        let find_reason = || {
            let (state, nodes) = (self.state, self.all_nodes());
            let refusing = Vec::from_iter(self.refusing_children(job));
            let is_refused = |node: &Node| {
                (node.profile.name.split_once('/'))
                    .is_some_and(|(child, _)| refusing.contains(&child))
            };
            let fits = |needs_keeper: bool| {
                would_fit(job, spec, &state.settings.rules, nodes, |node| {
                    self.node_checks.set(self.node_checks.get() + 1);
                    (node.keeper.is_some() || !needs_keeper) && !is_refused(node)
                })
            };
            if self.node_checks.get() > MAX_NODE_CHECKS || fits(true) {
                None
            } else if job.launch_failures.is_some() || fits(false) {
                Some(PendingReason::NodesDown)
            } else {
                Some(PendingReason::NodesRemoved)
            }
        };
        // A job with launch failures has its own set of excluded nodes, so it neither uses nor fills the
        // cache.
        match &self.cached {
            Some(summary) if job.launch_failures.is_none() => {
                summary.unavailable_reason.get_or_init(find_reason).clone()
            }
            _ => find_reason(),
        }
    }

    fn request_summary(&mut self, spec: &Arc<JobSpec>) -> &RequestSummary {
        let is_alike = |other: &JobSpec| {
            (&other.request, &other.partitions) == (&spec.request, &spec.partitions)
        };
        self.cached
            .take_if(|summary| !Arc::ptr_eq(&summary.spec, spec) && !is_alike(&summary.spec));
        self.cached.get_or_insert_with(|| {
            let request = &spec.request;
            let hosts = request.hosts.as_deref();
            let hosts = hosts.and_then(|list| hostlist::expand(list).ok());
            let named = hosts.map(|hosts| BTreeSet::from_iter(hosts).len() as u32);
            let counts = request.tasks.zip(request.tasks_per_node);
            let for_tasks = counts.map(|(tasks, per_node)| tasks.div_ceil(per_node));
            let nodes = request.nodes.or(named.max(for_tasks)).unwrap_or(1);
            RequestSummary {
                spec: spec.clone(),
                node_count: nodes.min(request.tasks.unwrap_or(u32::MAX)),
                unavailable_reason: OnceCell::new(),
                obstacle: None,
            }
        })
    }
}

fn wait_reason(reason: &PendingReason, request: &ResourceRequest) -> WaitReason {
    match reason {
        PendingReason::AdminHold => WaitReason::AdminHold,
        PendingReason::Hold => WaitReason::Hold,
        PendingReason::Dependency => WaitReason::Dependency,
        PendingReason::BeginTime => WaitReason::BeginTime,
        PendingReason::BufferSpace => WaitReason::BufferSpace,
        PendingReason::StageIn => WaitReason::StageIn,
        PendingReason::Reservation(obstacle) => match obstacle {
            ReservationObstacle::NotBegun(_) | ReservationObstacle::Denied(_) => {
                WaitReason::Reservation
            }
            ReservationObstacle::Gone(_) => WaitReason::ReservationGone,
            ReservationObstacle::InTheWay {
                is_maintenance: true,
                ..
            } => WaitReason::Maintenance,
            ReservationObstacle::InTheWay { .. } => WaitReason::Reserved,
        },
        PendingReason::PartitionStopped => WaitReason::PartitionStopped,
        PendingReason::ArrayLimit(_) => WaitReason::ArrayLimit,
        PendingReason::UserLimit(_) => WaitReason::UserLimit,
        PendingReason::NoAccount => WaitReason::Restricted(Restriction::NoAccount),
        &PendingReason::Restricted(restriction, _) => WaitReason::Restricted(restriction),
        PendingReason::License(_) => WaitReason::License,
        PendingReason::NodesDown if request.hosts.is_none() => WaitReason::NodesDown,
        PendingReason::NodesDown | PendingReason::NodesRemoved => WaitReason::NodesUnavailable,
        PendingReason::Priority => WaitReason::Priority,
        PendingReason::Resources | PendingReason::Group(_) => WaitReason::Resources,
    }
}
