//! Where each job was and when, in its own instance and in the children that it was lent to.

use std::collections::BTreeMap;

use banyan_sched::{Event, Job, JobId, LoanId, Phase, Trouble, hostlist};

use super::faults::{OPEN, Span, overlap};
use crate::job::Tag;
use crate::{Net, Node, Site, Time};

/// A submission and an index in its array, which name a job in every instance.
pub(super) type Member = (Tag, Option<u32>);

/// What one instance did with a job between two requeues, if it took it out of the queue at all.
#[derive(Clone, Debug)]
pub(super) struct Attempt {
    pub site: Site,
    job: JobId,
    /// How often the job had been requeued before.
    number: usize,
    pub is_guest: bool,
    /// From when it first left the queue until it last came back or ended.
    pub span: Span,
    /// When its tasks were ordered to start.
    pub started: Option<Time>,
    is_requeued: bool,
    /// Differs each time that the job leaves the queue.
    departure: (u32, Option<LoanId>),
    /// The machine that it was last granted ahead to, which no event names until it has started.
    queued_on: Option<Node>,
    events: Vec<Event>,
}

/// What has happened to a job since it was last looked at.
#[derive(Default)]
pub(super) struct News {
    pub has_left_queue: bool,
    /// It has started and is pending again, as if nothing had happened.
    pub is_back_without_requeue: bool,
    /// When it had last been out of the queue before.
    pub was_active_until: Option<Time>,
    /// The attempts that have lost a node, and were requeued or ran on.
    pub losses: Vec<Attempt>,
}

#[derive(Default)]
pub(super) struct Attempts(BTreeMap<Member, Vec<Attempt>>);

/// The instance's own machines in a hostlist.
fn machines(hosts: &str) -> impl Iterator<Item = Node> + use<> {
    let names = hostlist::expand(hosts).unwrap_or_default();
    (names.into_iter()).filter_map(|name| super::machine_called(&name))
}

fn lost_machine(event: &Event) -> Option<Node> {
    match event {
        Event::Trouble(Trouble::NodeLost, clause) => {
            clause.split([' ', ':']).find_map(super::machine_called)
        }
        _ => None,
    }
}

impl Attempt {
    /// An exec starts as it is submitted, and is never requeued.
    pub fn of_exec(site: Site, job: JobId, span: Span, nodelist: String) -> Self {
        Self {
            started: Some(span.start),
            events: vec![Event::Start { nodes: 0, nodelist }],
            ..Self::new(site, job, 0, span)
        }
    }

    pub fn is_stopped(&self) -> bool {
        (self.events.iter()).any(|event| {
            matches!(
                event,
                Event::Trouble(Trouble::Cancelled | Trouble::Timeout, _)
            )
        })
    }

    fn new(site: Site, job: JobId, number: usize, span: Span) -> Self {
        Self {
            site,
            job,
            number,
            is_guest: false,
            span,
            started: None,
            is_requeued: false,
            departure: (0, None),
            queued_on: None,
            events: Vec::new(),
        }
    }

    /// The machines that got its tasks.
    pub fn nodes(&self) -> impl Iterator<Item = Node> {
        let started = self.events.iter().flat_map(|event| match event {
            Event::Start { nodelist, .. } => machines(nodelist),
            _ => machines(""),
        });
        started.chain(self.queued_on.filter(|_| self.started.is_none()))
    }

    /// The machines that prepared for it.
    pub fn candidates(&self) -> impl Iterator<Item = Node> {
        self.events.iter().flat_map(|event| match event {
            Event::Prepare(hosts) | Event::Spare(hosts) => machines(hosts),
            _ => machines(""),
        })
    }

    /// The instances that it was lent to.
    pub fn children(&self) -> impl Iterator<Item = Site> {
        let lists = self.events.iter().filter_map(|event| match event {
            Event::Lend(names) => Some(names),
            _ => None,
        });
        (lists.flat_map(|names| names.split(", "))).filter_map(Net::site_called)
    }

    fn has(&self, is_wanted: impl Fn(&Event) -> bool) -> bool {
        self.events.iter().any(is_wanted)
    }
}

impl Attempts {
    pub fn follow(
        &mut self,
        now: Time,
        site: Site,
        member: Member,
        (id, job): (JobId, &Job),
        is_guest: bool,
    ) -> News {
        let attempts = self.0.entry(member).or_default();
        let is_own = |attempt: &Attempt| (attempt.site, attempt.job) == (site, id);
        let mut news = News {
            was_active_until: (attempts.iter().rfind(|attempt| is_own(attempt)))
                .map(|attempt| attempt.span.end.min(now)),
            ..News::default()
        };
        let is_active = !matches!(job.phase, Phase::Pending | Phase::Ended(_));
        let parts = Vec::from_iter(job.events.split(|(_, event)| *event == Event::Requeue));
        for (number, events) in parts.iter().enumerate() {
            let is_last = number + 1 == parts.len();
            let leaves_queue = |(_, event): &(_, Event)| {
                matches!(
                    event,
                    Event::Lend(_) | Event::Prepare(_) | Event::Start { .. }
                )
            };
            let known =
                (attempts.iter()).position(|attempt| is_own(attempt) && attempt.number == number);
            let attempt = match known {
                Some(at) if attempts[at].is_requeued && !is_last => continue,
                Some(at) => &mut attempts[at],
                None if is_last && !is_active && !events.iter().any(leaves_queue) => continue,
                None => attempts.push_mut(Attempt::new(site, id, number, now..now)),
            };
            let survives = |event: &Event| matches!(event, Event::Survive(_));
            let had_survived = attempt.has(survives);
            attempt.events = events.iter().map(|(_, event)| event.clone()).collect();
            attempt.started = (attempt.has(|event| matches!(event, Event::Start { .. })))
                .then(|| attempt.started.unwrap_or(now));
            (attempt.is_guest, attempt.is_requeued, attempt.span.end) = (is_guest, !is_last, now);
            if let Some(granted) = job.attempt().filter(|granted| is_last && granted.is_ahead) {
                attempt.queued_on = machines(&granted.nodelist).next();
            } else if !is_last && attempt.children().next().is_none() {
                // It may have been granted and lost within the entries of one turn.
                attempt.queued_on = attempt.events.iter().find_map(lost_machine);
            }
            news.is_back_without_requeue =
                is_last && attempt.started.is_some() && matches!(job.phase, Phase::Pending);
            if !is_last || (attempt.has(survives) && !had_survived) {
                news.losses.push(attempt.clone());
            }
            if is_last && is_active {
                let departure = (job.launches, job.loan());
                news.has_left_queue =
                    std::mem::replace(&mut attempt.departure, departure) != departure;
                attempt.span.end = OPEN;
            }
        }
        news
    }

    /// The last attempt of a job in its own instance.
    pub fn last(&self, member: Member) -> Option<&Attempt> {
        self.0
            .get(&member)?
            .iter()
            .rfind(|attempt| !attempt.is_guest)
    }

    /// `attempt`, and what children did for it, as far as that had come by its end.
    pub fn with_guests(&self, member: Member, attempt: &Attempt) -> Vec<Attempt> {
        let guests = (self.0.get(&member).into_iter().flatten())
            .filter(|guest| guest.is_guest && overlap(&guest.span, &attempt.span));
        let clip = |part: &Attempt| Attempt {
            span: part.span.start..part.span.end.min(attempt.span.end),
            ..part.clone()
        };
        [attempt].into_iter().chain(guests).map(clip).collect()
    }
}
