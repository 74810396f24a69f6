//! Reservations: nodes, cores or licences that are kept for some users during a span of wall time.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use banyan_base::{NodeId, NodeSet};
use serde::{Deserialize, Serialize};

use crate::request::check_reservation_name;
use crate::{Gres, Resources, Timestamp, hostlist, units};

const HOUR: Duration = Duration::from_secs(3600);
const DAY: Duration = Duration::from_secs(86_400);
const WEEK: Duration = Duration::from_secs(7 * 86_400);
/// The most bytes of a reservation's lists of nodes, users, accounts and licences together.
const MAX_LIST_BYTES: usize = 16 << 10;
/// A job is not started in a reservation with less time left.
const MIN_TIME_LEFT: Duration = Duration::from_secs(1);

/// How a reservation recurs. The periods are fixed, and do not follow daylight saving time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Recurrence {
    /// Every hour.
    Hourly,
    /// Every 24 hours, except on some days of each week. Bit `i` is set if the day that is `i` days after the
    /// reservation's start is left out.
    Daily(u8),
    /// Every 7 days.
    Weekly,
}

impl Recurrence {
    fn period(self) -> Duration {
        match self {
            Self::Hourly => HOUR,
            Self::Daily(_) => DAY,
            Self::Weekly => WEEK,
        }
    }

    fn skips(self, number: i64) -> bool {
        matches!(self, Self::Daily(skipped) if skipped >> (number % 7) & 1 == 1)
    }
}

/// When a reservation holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ReservationTimes {
    /// When it first begins.
    pub start: Timestamp,
    /// How long it lasts each time. `None` is for ever.
    pub duration: Option<Duration>,
    /// How it recurs, if it does.
    pub recurrence: Option<Recurrence>,
}

impl ReservationTimes {
    /// The end of a span that never ends.
    pub const NEVER: Timestamp = Timestamp(i64::MAX);

    /// The span that begins at `start`. Without a length it never ends.
    pub(crate) fn span(start: Timestamp, length: Option<Duration>) -> Range<Timestamp> {
        start..length.map_or(Self::NEVER, |length| start.after(length))
    }

    /// The spans that end after `time`, in order.
    pub fn spans_after(self, time: Timestamp) -> impl Iterator<Item = Range<Timestamp>> {
        let period = self
            .recurrence
            .map_or(0, |recurrence| recurrence.period().as_micros() as i64);
        let passed = time
            .0
            .saturating_sub(self.start.0)
            .checked_div(period)
            .unwrap_or(0)
            .max(0);
        let numbers = passed..if period == 0 { 1 } else { i64::MAX };
        let held =
            numbers.filter(move |&number| !self.recurrence.is_some_and(|rule| rule.skips(number)));
        let starts =
            held.map_while(move |number| self.start.0.checked_add(number.checked_mul(period)?));
        let spans = starts.map(move |start| Self::span(Timestamp(start), self.duration));
        spans.filter(move |span| span.end > time)
    }

    /// The span that includes `time`.
    pub fn span_at(self, time: Timestamp) -> Option<Range<Timestamp>> {
        self.spans_after(time)
            .next()
            .filter(|span| span.start <= time)
    }

    /// The start of the first span that overlaps `period`.
    pub(crate) fn first_overlap(self, period: &Range<Timestamp>) -> Option<Timestamp> {
        let next = self.spans_after(period.start).next();
        next.map(|span| span.start)
            .filter(|&start| start < period.end)
    }

    /// The first time from `now` on at which both hold.
    pub(crate) fn first_meeting(self, other: Self, now: Timestamp) -> Option<Timestamp> {
        // Once both have begun, each week is like the one before.
        let from = now.max(self.start).max(other.start);
        let mut spans = self
            .spans_after(from)
            .take_while(|span| span.start <= from.after(WEEK));
        spans.find_map(|span| {
            let start = span.start.max(from);
            Some(other.first_overlap(&(start..span.end))?.max(start))
        })
    }

    /// The first start or end after `time`.
    pub(crate) fn next_change(self, time: Timestamp) -> Option<Timestamp> {
        let span = self.spans_after(time).next()?;
        Some(if span.start > time {
            span.start
        } else {
            span.end
        })
        .filter(|&next| next < Self::NEVER)
    }
}

/// Which nodes a reservation asks for.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum ReservedNodes {
    /// None: it has only licences.
    #[default]
    None,
    /// All nodes of its partition, or of the instance.
    All,
    /// The nodes of this hostlist.
    Named(String),
    /// This many nodes.
    Count(u32),
    /// This many cores, spread evenly over as few nodes as can hold them.
    Cores(u32),
}

/// What an operator asks to reserve.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "crate::is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ReservationSpec {
    /// The name by which jobs ask for the reservation.
    pub name: String,
    /// When it holds.
    pub times: ReservationTimes,
    /// Its nodes.
    pub nodes: ReservedNodes,
    /// The partition from which its nodes are chosen.
    pub partition: Option<String>,
    /// A [`Constraint`](crate::Constraint) that the chosen nodes meet.
    pub constraint: Option<String>,
    /// The cores on each node, with their part of the node's memory. `None` reserves whole nodes.
    pub cores_per_node: Option<u32>,
    /// Its licences.
    pub licenses: Vec<Gres>,
    /// The names or uids of the users who may use it. If it has accounts too, a job must match both.
    pub users: Vec<String>,
    /// The accounts whose jobs may use it, together with the accounts below them.
    pub accounts: Vec<String>,
    /// Whether it is for maintenance. It may then overlap other reservations, which give way, and its nodes
    /// are never replaced.
    pub is_maintenance: bool,
    /// Whether the jobs of its users run in it without asking, if they fit.
    pub is_automatic: bool,
    /// Whether it may take nodes and licences from jobs that will still be running. Those run on.
    pub ignores_jobs: bool,
    /// Whether it keeps a node that is down or drained.
    pub is_static: bool,
}

impl ReservationSpec {
    /// Refuses a reservation that no instance could make.
    pub(crate) fn check(&self) -> Result<(), String> {
        check_reservation_name(&self.name)?;
        let ReservationTimes {
            duration,
            recurrence,
            ..
        } = self.times;
        let hosts = match &self.nodes {
            ReservedNodes::Named(hosts) => Some(hosts),
            _ => None,
        };
        let licenses = self.licenses.iter().map(|license| &license.name);
        let texts = self
            .users
            .iter()
            .chain(&self.accounts)
            .chain(licenses)
            .chain(hosts);
        let is_word = |text: &String| {
            !text.is_empty() && !text.contains(|c: char| c.is_control() || c.is_whitespace())
        };
        let fault = if texts.clone().map(|text| text.len() + 1).sum::<usize>() > MAX_LIST_BYTES {
            format!(
                "a reservation's nodes, users, accounts and licences take at most {MAX_LIST_BYTES} bytes"
            )
        } else if let Some(text) = texts.clone().find(|text| !is_word(text)) {
            format!("{text:?} is not a name")
        } else if duration
            .is_some_and(|length| !(MIN_TIME_LEFT..=units::MAX_DURATION).contains(&length))
        {
            "a reservation lasts from a second to ten years, or for ever".into()
        } else if recurrence
            .is_some_and(|rule| duration.is_none_or(|length| length >= rule.period()))
        {
            "a recurring reservation must end before it begins again".into()
        } else if recurrence.is_some_and(|rule| (0..7).all(|day| rule.skips(day))) {
            "a daily reservation must hold on some day of the week".into()
        } else if self.nodes == ReservedNodes::None
            && (self.licenses.is_empty() || self.cores_per_node.is_some())
        {
            "a reservation needs nodes, cores or licences".into()
        } else if matches!(
            self.nodes,
            ReservedNodes::Count(0) | ReservedNodes::Cores(0)
        ) || self.cores_per_node == Some(0)
            || self.licenses.iter().any(|license| license.count == 0)
        {
            "a reservation's counts are at least 1".into()
        } else if self.reserved_licenses().others.len() < self.licenses.len() {
            "the reservation names a licence twice".into()
        } else if self.users.is_empty() && self.accounts.is_empty() && !self.is_maintenance {
            "a reservation needs users or accounts, unless it is for maintenance".into()
        } else {
            return hosts.map_or(Ok(()), |list| {
                hostlist::check(list).map_err(|error| error.to_string())
            });
        };
        Err(fault)
    }

    pub(crate) fn reserved_licenses(&self) -> Resources {
        Resources::from_gres(&self.licenses)
    }
}

/// A reservation, and the nodes that it has been given.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reservation {
    /// What was asked for.
    pub spec: ReservationSpec,
    /// Its nodes.
    pub nodes: NodeSet,
    /// Each node that stands in for one which is down or drained, with that node.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub stand_ins: BTreeMap<NodeId, NodeId>,
    /// When it was made, or its spec or its nodes last changed.
    #[serde(default)]
    pub changed: Timestamp,
}

impl Reservation {
    /// Whether its jobs run on its own nodes, and not on any.
    pub(crate) fn has_nodes(&self) -> bool {
        self.spec.nodes != ReservedNodes::None
    }

    /// What it keeps of one of its nodes.
    pub fn share_of(&self, capacity: &Resources) -> Resources {
        let cores = self
            .spec
            .cores_per_node
            .unwrap_or(u32::MAX)
            .min(capacity.cores);
        Resources {
            cores,
            memory: capacity.memory.saturating_mul(cores.into()) / u64::from(capacity.cores.max(1)),
            ..Resources::default()
        }
    }

    /// Whether it keeps resources from a job of the reservation `own`, or of none.
    pub(crate) fn binds(&self, own: Option<&Self>) -> bool {
        own.is_none_or(|own| own.spec.name != self.spec.name && !own.spec.is_maintenance)
    }

    /// What is left of `free`, on one of its nodes, for a job from outside. `unused` gives what its own jobs
    /// have not taken of its share. `None` if the job may not have the node at all.
    pub(crate) fn room_outside(
        &self,
        mut free: Resources,
        unused: impl FnOnce() -> Resources,
    ) -> Option<Resources> {
        self.spec
            .cores_per_node
            .filter(|_| !free.restricts_neighbours())?;
        free.take(&unused());
        Some(free)
    }

    /// Like [`Self::room_outside`], for one of its own jobs.
    pub(crate) fn room_inside(
        &self,
        mut free: Resources,
        unused: impl FnOnce() -> Resources,
    ) -> Resources {
        if self.spec.cores_per_node.is_some() {
            free.cores = free.cores.min(unused().cores);
        }
        free
    }

    /// The time limit of a job that starts in the reservation `now`, and has asked for `limit`. The job ends with
    /// the reservation. `None` if it must wait: the reservation does not hold now, the job needs `min_time` and
    /// less is left, or the job can have all its time when the reservation recurs.
    pub(crate) fn time_limit(
        &self,
        now: Timestamp,
        limit: Option<Duration>,
        min_time: Option<Duration>,
    ) -> Option<Option<Duration>> {
        let times = self.spec.times;
        let left = match times.span_at(now)?.end {
            ReservationTimes::NEVER => return Some(limit),
            end => Duration::from_secs(end.since(now).as_secs()),
        };
        let fits_next_time =
            limit.filter(|&limit| times.recurrence.is_some() && Some(limit) < times.duration);
        let needed = min_time
            .into_iter()
            .chain(fits_next_time)
            .min()
            .unwrap_or_default();
        let cut = limit.map_or(left, |limit| limit.min(left));
        (left >= needed.max(MIN_TIME_LEFT) || Some(cut) == limit).then_some(Some(cut))
    }
}

/// Keeps only as many of the `free` licences as a reservation's own job may take. Of a licence that the
/// reservation has, that is what is `unused` there.
pub(crate) fn licenses_inside(free: &mut Resources, reserved: &[Gres], unused: &Resources) {
    for license in reserved {
        let excess = free
            .count_of(&license.name)
            .saturating_sub(unused.count_of(&license.name));
        *free -= &Resources::from_counts([(&license.name, excess)]);
    }
}

/// Why a reservation keeps a job waiting. The wording follows "waiting".
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the wording describes each variant")]
pub enum ReservationObstacle {
    #[error("for its reservation {0:?} to begin")]
    NotBegun(String),
    #[error(
        "for the reservation {0:?}, which has ended or was deleted; `banyan update --reservation` can change that"
    )]
    Gone(String),
    #[error("for the reservation {0:?}, which its user or account may not use")]
    Denied(String),
    /// The job would fit but for a reservation that it is not in. With `fitting_limit` it would end in time.
    #[error("for the reservation {name:?} to end{}", advice(*fitting_limit))]
    InTheWay {
        name: String,
        is_maintenance: bool,
        fitting_limit: Option<Duration>,
    },
}

fn advice(fitting_limit: Option<Duration>) -> String {
    let limit = fitting_limit.map(units::format_duration);
    limit.map_or(String::new(), |limit| {
        format!("; with a time limit of {limit} it would end before that begins")
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn at_hour(hour: u64) -> Timestamp {
        Timestamp(0).after(HOUR * hour as u32)
    }

    /// Times that begin and end on whole hours, within the first 60 days.
    fn times() -> impl Strategy<Value = ReservationTimes> {
        let recurrence = prop_oneof![
            Just(None),
            Just(Some(Recurrence::Weekly)),
            (0..127_u8).prop_map(|skipped| Some(Recurrence::Daily(skipped))),
        ];
        (0..400_u64, 1..24_u32, recurrence).prop_map(|(start, hours, recurrence)| {
            ReservationTimes {
                start: at_hour(start),
                duration: Some(HOUR * hours),
                recurrence,
            }
        })
    }

    /// A second definition of when a reservation holds, which looks at one hour.
    fn holds(times: ReservationTimes, hour: u64) -> bool {
        let Some(since) = hour.checked_sub(times.start.since(Timestamp(0)).as_secs() / 3600) else {
            return false;
        };
        let length = times.duration.unwrap().as_secs() / 3600;
        match times.recurrence {
            None => since < length,
            Some(Recurrence::Daily(skipped)) => {
                since % 24 < length && skipped >> (since / 24 % 7) & 1 == 0
            }
            Some(_) => since % 168 < length,
        }
    }

    proptest! {
        #[test]
        fn spans_and_meetings_agree_with_a_look_at_every_hour(one in times(), other in times(), now in 0..500_u64) {
            prop_assert_eq!(one.span_at(at_hour(now)).is_some(), holds(one, now));
            let change = (now + 1..1440).find(|&hour| holds(one, hour) != holds(one, now));
            prop_assert_eq!(one.next_change(at_hour(now)), change.map(at_hour));
            let meeting = (now..1440).find(|&hour| holds(one, hour) && holds(other, hour));
            prop_assert_eq!(one.first_meeting(other, at_hour(now)), meeting.map(at_hour));
        }
    }
}
