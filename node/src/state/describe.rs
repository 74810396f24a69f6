//! Where a job stands, and what it waits for.

use std::cell::{Cell, OnceCell};
use std::collections::BTreeSet;
use std::sync::Arc;

use banyan_api::view::JobInfo;
use banyan_overlay::RankSet;
use banyan_sched::{
    Attempt, Catalog, Forecast, Job, JobId, JobSpec, Memory, Node, Part, Phase, QueueState, Shape,
    Stamp, Submitted, User, count, hostlist, would_fit,
};

use super::kin::{Abroad, Reach};
use super::{Pulses, State};
use crate::protocol::rank_of;

/// How many of a job's open conditions its reason names.
const MAX_CONDITIONS: usize = 4;
/// After looking at so many nodes, a describer takes the remaining jobs to be in reach.
const MAX_LOOKS: usize = 200_000;

/// What the leader knows of the queue beyond the state.
#[derive(Clone, Copy)]
pub struct Outlook<'a> {
    /// The time.
    pub now: Stamp,
    /// The nodes that can be given jobs, unless they are drained.
    pub usable: &'a RankSet,
    /// How the nodes are doing.
    pub pulses: &'a Pulses,
    /// How the children stand.
    pub abroad: &'a Abroad,
    /// A recent one, if it is worth its cost.
    pub forecast: Option<&'a Forecast>,
    /// The uid of whoever asks, unless they may see all that other users' jobs run.
    pub viewer: Option<u32>,
}

impl Outlook<'_> {
    /// Whether the viewer must not learn what this user's jobs run, or where.
    pub(super) fn hides(&self, owner: &User) -> bool {
        self.viewer.is_some_and(|uid| uid != owner.uid)
    }
}

/// Describes jobs, working out once what holds for a run of them that are alike.
pub struct Describer<'a> {
    state: &'a State,
    outlook: Outlook<'a>,
    resources: OnceCell<Vec<Node>>,
    looks: Cell<usize>,
    last: Option<Prospect>,
}

/// What holds for all jobs of one shape and partitions that have not started.
struct Prospect {
    spec: Arc<JobSpec>,
    nodes: u32,
    out_of_reach: OnceCell<Option<&'static str>>,
}

impl<'a> Describer<'a> {
    /// See the type.
    pub fn new(state: &'a State, outlook: Outlook<'a>) -> Self {
        let (resources, looks, last) = Default::default();
        Self {
            state,
            outlook,
            resources,
            looks,
            last,
        }
    }

    /// A job of the table.
    pub fn describe(&mut self, id: JobId) -> Option<JobInfo> {
        let (job, of) = self.state.jobs.get(id)?;
        Some(self.describe_as(id, job, of.spec, of.user))
    }

    /// A job of the table or of the history.
    pub fn describe_as(
        &mut self,
        id: JobId,
        job: &Job,
        spec: &Arc<JobSpec>,
        user: &User,
    ) -> JobInfo {
        let (start, now) = (job.last_start(), self.outlook.now);
        let width = start
            .map(|(_, nodes, _)| nodes)
            .or(job.launch().map(|it| it.width));
        let nodes = width.unwrap_or_else(|| self.prospect(spec).nodes);
        let per_node = spec.shape.tasks_per_node.unwrap_or(1);
        let time_limit = job.grant.as_ref().map_or_else(
            || {
                let rules = &self.state.settings.rules;
                let first = spec.partitions.first().and_then(|name| rules.find(name));
                first.map_or(spec.time_limit.or(None), |it| {
                    rules.partitions[it].time_limit(spec.time_limit)
                })
            },
            |grant| grant.time_limit,
        );
        let mut info = JobInfo {
            id,
            name: spec.name.clone(),
            user: user.name.clone(),
            state: job.state(),
            nodes,
            tasks: spec.shape.tasks.unwrap_or(nodes.saturating_mul(per_node)),
            nodelist: start.map_or("", |(_, _, nodelist)| nodelist).into(),
            attempt: job.attempt_number(),
            array: job.index.map(|index| (job.batch, index)),
            submit_time: job
                .events
                .first()
                .map(|&(time, _)| time)
                .unwrap_or_default(),
            start_time: start.map(|(time, ..)| time),
            time_limit,
            partition: (job.grant.as_ref())
                .map_or_else(|| spec.partitions.join(","), |it| it.partition.clone()),
            is_held: job.is_held(),
            ..JobInfo::default()
        };
        match &job.phase {
            Phase::Pending => {
                let foreseen = self.outlook.forecast.and_then(|it| it.starts.get(&id));
                let foreseen =
                    foreseen.map(|start| now.wall.after(start.saturating_sub(now.uptime)));
                let is_timed = !job.is_held() && self.state.jobs.dependency(job, 0).is_none();
                let begin = || job.deferred.as_ref()?.begin.filter(|_| is_timed);
                info.estimated_start = if job.deferred.is_some() {
                    begin()
                } else {
                    foreseen
                };
                info.priority = Some(job.seniority.points(now.uptime));
                info.reason = (self.state.jobs.submitted(job)).map(|of| self.reason(id, job, &of));
            }
            Phase::Lent(lent) => {
                let (children, how) = (
                    self.children(id, |_| true),
                    if lent.is_recalled {
                        "coming back from"
                    } else {
                        "queued in"
                    },
                );
                info.priority = Some(job.seniority.points(now.uptime));
                info.reason = self.silence(id).or(Some(format!("{how} {children}")));
            }
            Phase::Starting(_) => info.reason = Some("waiting for its nodes to get ready".into()),
            Phase::Running(attempt) if attempt.directive.is_queued => {
                let turn = || format!("waiting for its turn on {}", attempt.nodelist);
                info.reason = Some(self.trouble(attempt, user).unwrap_or_else(turn));
            }
            Phase::Running(attempt) => {
                let elapsed = now.uptime.saturating_sub(attempt.began);
                info.time_left = time_limit.map(|limit| limit.saturating_sub(elapsed));
                info.usage = Some(attempt.usage).filter(|usage| *usage != Default::default());
                info.reason = self.trouble(attempt, user);
            }
            Phase::Ended(outcome) => {
                let is_hidden = self.outlook.hides(user) && outcome.is_private();
                info.reason = outcome.reason.clone().filter(|_| !is_hidden);
                info.cause = outcome.cause;
                (info.exit, info.usage) = (outcome.exit, outcome.usage);
                info.end_time = job.events.last().map(|&(time, _)| time);
            }
        }
        info
    }

    /// The names of those children that have a lent job, and that `counts` picks.
    fn children(&self, id: JobId, counts: impl Fn(&Part) -> bool) -> String {
        let parts = self
            .state
            .jobs
            .loan_of(id)
            .into_iter()
            .flat_map(|loan| &loan.parts);
        Vec::from_iter(parts.filter(|it| counts(it)).map(Part::name)).join(", ")
    }

    fn silence(&self, id: JobId) -> Option<String> {
        let is_silent = |part: &Part| {
            self.outlook
                .abroad
                .get(&part.link)
                .is_some_and(|it| it.reach != Reach::Near)
        };
        let silent = Some(self.children(id, is_silent)).filter(|names| !names.is_empty());
        silent.map(|names| format!("waiting for {names}, which is unreachable"))
    }

    fn trouble(&self, attempt: &Attempt, owner: &User) -> Option<String> {
        let (nodes, ranks) = (
            &self.state.nodes,
            attempt.remaining.keys().copied().map(rank_of),
        );
        let down = RankSet::from_iter(ranks.filter(|&rank| !nodes.up().contains(rank)));
        let waiting = || match attempt.is_lent() {
            true => self.silence(attempt.id.job),
            false => (!down.is_empty())
                .then(|| format!("waiting for {}, which is down", nodes.hostlist(&down))),
        };
        attempt
            .trouble
            .clone()
            .filter(|(trouble, _)| !(self.outlook.hides(owner) && trouble.is_private()))
            .map(|(_, reason)| reason)
            .or_else(waiting)
    }

    /// The first thing that keeps a pending job from starting.
    fn reason(&mut self, id: JobId, job: &Job, of: &Submitted) -> String {
        let (jobs, rules) = (&self.state.jobs, &self.state.settings.rules);
        let is_stopped = |name: &String| jobs.queue_state(name) == QueueState::Stopped;
        if job.has_imposed_hold() {
            "held by an operator; only one can release it".into()
        } else if job.is_held() {
            "held; `banyan release` lets it go".into()
        } else if let Some(mut dependency) = jobs.dependency(job, MAX_CONDITIONS + 1) {
            let more = if dependency.conditions.len() > MAX_CONDITIONS {
                " and more"
            } else {
                ""
            };
            dependency.conditions.truncate(MAX_CONDITIONS);
            format!("waiting for its dependency {dependency}{more}")
        } else if job.deferred.is_some() {
            "waiting for its begin time".into()
        } else if of.spec.partitions.iter().all(is_stopped) {
            "waiting for the queue, which is stopped".into()
        } else if let (0, Some(most)) = (of.array_allowance(), of.throttle()) {
            format!(
                "waiting for its array, which runs {} at a time",
                count(most, "member")
            )
        } else if let (0, Some(most)) = (jobs.user_allowance(rules, of), rules.max_user_running) {
            format!(
                "waiting for its user's limit of {}",
                count(most, "running job")
            )
        } else {
            let mut reason = self
                .out_of_reach(job, of.spec)
                .map_or_else(|| self.lack(id, &of.spec.shape), Into::into);
            if let Some(it) = job.setbacks.as_ref().filter(|it| !it.shunned.is_empty()) {
                let nodes = self.state.nodes.fold(it.shunned.iter().copied());
                reason += &format!("; its directory was not found on {nodes}");
            }
            reason
        }
    }

    fn lack(&self, id: JobId, shape: &Shape) -> String {
        let free = || self.state.jobs.free_licenses(&self.state.settings.rules);
        if let Some(license) = shape
            .licenses
            .iter()
            .find(|it| free().other(&it.name) < it.count)
        {
            return format!("waiting for the licence {}", license.name);
        } else if self
            .outlook
            .forecast
            .is_some_and(|it| !it.firsts.contains(&id))
        {
            return "waiting behind jobs of higher priority".into();
        }
        let mut things = vec!["cores"];
        things.extend((shape.memory != Memory::Proportional).then_some("memory"));
        things.extend(shape.gpus.as_ref().map(|_| "GPUs"));
        things.extend(shape.gres.iter().map(|gres| &*gres.name));
        format!("waiting for free {}", things.join(" and "))
    }

    fn out_of_reach(&mut self, job: &Job, spec: &Arc<JobSpec>) -> Option<&'static str> {
        self.prospect(spec);
        let judge = || {
            let own = || self.state.resources(self.outlook.usable);
            let nodes = (self.resources)
                .get_or_init(|| self.state.with_children(own(), self.outlook.abroad));
            let fits = |needs_keeper: bool| {
                would_fit(job, spec, &self.state.settings.rules, nodes, |node| {
                    self.looks.set(self.looks.get() + 1);
                    node.keeper.is_some() || !needs_keeper
                })
            };
            if self.looks.get() > MAX_LOOKS || fits(true) {
                None
            } else if job.setbacks.is_some() || fits(false) {
                Some("waiting for nodes that are down or drained")
            } else {
                Some("waiting for nodes to join, as those that it needs were removed")
            }
        };
        // The nodes that one job shuns say nothing of its siblings.
        match &self.last {
            Some(last) if job.setbacks.is_none() => *last.out_of_reach.get_or_init(judge),
            _ => judge(),
        }
    }

    fn prospect(&mut self, spec: &Arc<JobSpec>) -> &Prospect {
        let is_alike =
            |it: &JobSpec| (&it.shape, &it.partitions) == (&spec.shape, &spec.partitions);
        self.last
            .take_if(|it| !Arc::ptr_eq(&it.spec, spec) && !is_alike(&it.spec));
        self.last.get_or_insert_with(|| {
            let shape = &spec.shape;
            let hosts = shape
                .hosts
                .as_deref()
                .and_then(|it| hostlist::expand(it).ok());
            let named = hosts.map(|hosts| BTreeSet::from_iter(hosts).len() as u32);
            let for_tasks = shape
                .tasks
                .zip(shape.tasks_per_node)
                .map(|(all, each)| all.div_ceil(each));
            let nodes = shape.nodes.or(named.max(for_tasks)).unwrap_or(1);
            Prospect {
                spec: spec.clone(),
                nodes: nodes.min(shape.tasks.unwrap_or(u32::MAX)),
                out_of_reach: OnceCell::new(),
            }
        })
    }
}
