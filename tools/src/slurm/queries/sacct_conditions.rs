//! The period of `sacct`, and its other conditions that `squeue` and `scancel` lack.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use banyan_api::report::WaitReason;
use banyan_jobspec::time_spec;
use banyan_jobspec::values::node_range;
use banyan_sched::{Timestamp, units};

use super::accounting_fields::blocking_reason;
use super::job::Job;
use super::states::State;
use super::syntax::{Options, complain, fatal};
use super::target::Target;
use super::values;
use crate::failure::{Failure, Outcome};

/// The conditions that only `sacct` has.
pub struct Conditions<'a> {
    /// `None` is the distant past.
    pub start: Option<Timestamp>,
    /// `None` is now.
    pub end: Option<Timestamp>,
    states: Vec<State>,
    /// Whether jobs that are not yet free to start are listed.
    lists_blocked: bool,
    groups: Vec<&'a str>,
    features: Vec<&'a str>,
    reasons: Vec<&'a str>,
    nodes: Option<RangeInclusive<u64>>,
    cpus: Option<RangeInclusive<u64>>,
    time_limits: Option<RangeInclusive<Duration>>,
}

impl<'a> Conditions<'a> {
    /// Reads the options. The default period depends on whether there are `targets`.
    pub fn new(options: &'a Options, targets: &[Target]) -> Outcome<Self> {
        let state = |text| {
            State::parse(text)
                .ok_or_else(|| fatal(&format!("unrecognized job state value '{text}'")))
        };
        let states = options
            .list("state")
            .into_iter()
            .map(state)
            .collect::<Outcome<Vec<_>>>()?;
        let parse_time = |text| {
            let time = time_spec::parse_past(text);
            time.map_err(|_| complain(&format!("Invalid time specification (pos=0): {text}")))
        };
        // Slurm's times are whole seconds, so a period has all of its first and last second.
        let whole = |time| Timestamp(values::seconds(time) * 1_000_000);
        let given_start = options.value("starttime").map(parse_time).transpose()?;
        let start = match given_start {
            None if !targets.is_empty() => None,
            None => Some(parse_time(if states.is_empty() { "today" } else { "now" })?),
            given => given,
        };
        let end = options.value("endtime").map(parse_time).transpose()?;
        let end = end.or(given_start.filter(|_| !states.is_empty()));
        let (start, end) = (
            start.map(whole),
            end.map(|end| Timestamp(whole(end).0 + 999_999)),
        );
        if let Some((start, end)) = start.zip(end).filter(|(start, end)| start > end) {
            let (start, end) = (values::time(start), values::time(end));
            return Err(Failure::new(format!(
                "Start time ({start}) requested is after end time ({end})."
            )));
        }
        let range = |name| {
            let range = options.parsed(name, node_range)?;
            Outcome::Ok(range.map(|(least, most)| least.into()..=most.unwrap_or(least).into()))
        };
        let limit = |name| {
            let limit = options.parsed(name, units::parse_time_limit)?;
            Outcome::Ok(limit.map(|limit| limit.unwrap_or(Duration::MAX)))
        };
        let longest = limit("timelimit-max")?;
        Ok(Self {
            start,
            end,
            lists_blocked: !targets.is_empty() && states.is_empty(),
            states,
            groups: options.list("gid"),
            features: options.list("constraints"),
            reasons: options.list("reason"),
            nodes: range("nnodes")?,
            cpus: range("ncpus")?,
            time_limits: limit("timelimit-min")?
                .map(|shortest| shortest..=longest.unwrap_or(shortest)),
        })
    }

    /// Whether something that lasted from `from` until `to` reached into the period. `None` is now.
    fn overlaps(&self, from: Option<Timestamp>, to: Option<Timestamp>) -> bool {
        from.is_some_and(|from| self.end.is_none_or(|end| from <= end))
            && to.is_none_or(|to| Some(to) >= self.start)
    }

    /// Whether `job`, in this state, meets all conditions.
    pub fn includes(&self, job: &Job, state: State) -> bool {
        let (info, gid) = (&job.info, job.extras.gid);
        let is_early = job.extras.wait == Some(WaitReason::BeginTime);
        let eligible = job
            .extras
            .eligible_time
            .filter(|&time| !is_early || Some(time) <= self.end);
        let had = |&wanted: &State| match wanted {
            State::PENDING => self.overlaps(eligible, info.start_time.or(info.end_time)),
            State::RUNNING => self.overlaps(info.start_time, info.end_time),
            State::SUSPENDED => state == wanted && self.overlaps(job.extras.suspend_time, None),
            _ => wanted == state && self.overlaps(info.end_time, info.end_time),
        };
        let is_listed = eligible.is_some() || self.lists_blocked || info.end_time.is_some();
        let constraint = job.extras.request.constraint.as_deref().unwrap_or_default();
        let has_feature = |name: &&str| {
            constraint
                .split(|c| "&|,[]()!".contains(c))
                .any(|own| own == *name)
        };
        let is_group = |group: &&str| group.parse() == Ok(gid) || *group == values::group_name(gid);
        is_listed
            && self.overlaps(Some(info.submit_time), info.end_time)
            && (self.states.is_empty() || self.states.iter().any(had))
            && (self.groups.is_empty() || self.groups.iter().any(is_group))
            && self.features.iter().all(has_feature)
            && (self.reasons.is_empty()
                || self
                    .reasons
                    .iter()
                    .any(|reason| reason.eq_ignore_ascii_case(blocking_reason(job))))
            && self
                .nodes
                .as_ref()
                .is_none_or(|range| range.contains(&job.tres().nodes))
            && self
                .cpus
                .as_ref()
                .is_none_or(|range| range.contains(&job.tres().cpus))
            && self
                .time_limits
                .as_ref()
                .is_none_or(|range| range.contains(&info.time_limit.unwrap_or(Duration::MAX)))
    }

    /// Moves the starts and ends of a job and its steps into the period.
    pub fn truncate(&self, job: &mut Job) {
        let last = self.end.unwrap_or(job.now).min(job.now);
        let cut = |start: &mut Option<Timestamp>, end: &mut Option<Timestamp>| {
            let into_period = |time: Timestamp| time.min(last).max(self.start.unwrap_or_default());
            (*start, *end) = (
                start.map(into_period),
                end.or(start.and(Some(last))).map(into_period),
            );
        };
        cut(&mut job.info.start_time, &mut job.info.end_time);
        let steps = job
            .extras
            .steps
            .iter_mut()
            .flat_map(|log| &mut Arc::make_mut(log).records);
        steps.for_each(|step| cut(&mut step.began, &mut step.ended));
    }
}
