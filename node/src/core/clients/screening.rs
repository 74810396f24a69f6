//! Whose turn it is with the site's submit hook. Calls take turns job by job, so that a long stream
//! holds up nobody.

use std::collections::{BTreeMap, VecDeque};

use banyan_api::cron::CronChange;
use banyan_api::message::{Call, CallId, Change, Query, Request};
use banyan_sched::{JobKind, Submission};

/// The most runs of the hook at once.
const MAX_RUNNING: usize = 8;

/// One job of a call, on its way through the hook.
#[derive(Clone, Copy, Debug)]
pub struct Ticket {
    pub(super) call: CallId,
    /// Tells a call from its repetition, which begins anew.
    round: u64,
    index: usize,
}

#[derive(Default)]
pub struct Screening {
    calls: BTreeMap<CallId, Round>,
    /// The calls that have jobs to hand out.
    turns: VecDeque<CallId>,
    rounds: u64,
    running: usize,
}

struct Round {
    number: u64,
    jobs: usize,
    begun: usize,
    finished: usize,
}

impl Screening {
    /// Says whether the call has jobs for the hook, and so must wait.
    pub fn admit(&mut self, call: &Call) -> bool {
        let jobs = match &call.request {
            Request::Change(Change::Submit(job)) if job.spec.kind != JobKind::Exec => 1,
            Request::Change(Change::SubmitAll { jobs, .. }) if !jobs.is_empty() => jobs.len(),
            Request::Change(Change::Cron(CronChange::Add(..)))
            | Request::Query(Query::Trial(_)) => 1,
            _ => return false,
        };
        self.rounds += 1;
        let round = Round {
            number: self.rounds,
            jobs,
            begun: 0,
            finished: 0,
        };
        self.calls.insert(call.id, round);
        self.turns.push_back(call.id);
        true
    }

    pub fn forget(&mut self, call: CallId) {
        if self.calls.remove(&call).is_some() {
            self.turns.retain(|&other| other != call);
        }
    }

    pub fn next_turn(&mut self) -> Option<Ticket> {
        let call = self.turns.pop_front_if(|_| self.running < MAX_RUNNING)?;
        let round = self.calls.get_mut(&call)?;
        let index = round.begun;
        round.begun += 1;
        self.running += 1;
        self.turns
            .extend((round.begun < round.jobs).then_some(call));
        let round = round.number;
        Some(Ticket { call, round, index })
    }

    /// How many jobs of the call are left, unless it has been forgotten.
    pub fn finish(&mut self, ticket: Ticket) -> Option<usize> {
        self.running -= 1;
        let round = (self.calls.get_mut(&ticket.call)).filter(|it| it.number == ticket.round)?;
        round.finished += 1;
        let left = round.jobs - round.finished;
        if left == 0 {
            self.calls.remove(&ticket.call);
        }
        Some(left)
    }
}

impl Ticket {
    pub(super) fn job(self, request: &Request) -> Option<Submission<()>> {
        match request {
            Request::Change(Change::Submit(job) | Change::Cron(CronChange::Add(_, job))) => {
                Some(job.clone().replace_inherited(()).0)
            }
            Request::Change(Change::SubmitAll { jobs, .. }) => jobs.get(self.index).cloned(),
            Request::Query(Query::Trial(job)) => Some((**job).clone()),
            _ => None,
        }
    }

    pub(super) fn put_back(self, screened: Submission<()>, request: &mut Request) {
        match request {
            Request::Change(Change::Submit(job) | Change::Cron(CronChange::Add(_, job))) => {
                **job = screened
                    .replace_inherited(std::mem::take(&mut job.inherited))
                    .0
            }
            Request::Change(Change::SubmitAll { jobs, .. }) => jobs[self.index] = screened,
            Request::Query(Query::Trial(job)) => **job = screened,
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use banyan_api::message::Position;

    use super::*;

    fn call(id: u64, jobs: usize) -> Call {
        Call {
            id: CallId(0, id),
            since: Position(0),
            ticket: None,
            request: Request::Change(Change::SubmitAll {
                inherited: Default::default(),
                jobs: vec![Submission::default(); jobs],
            }),
        }
    }

    #[test]
    fn a_long_call_takes_turns_with_a_short_one() {
        let mut screening = Screening::default();
        screening.admit(&call(1, 100));
        let running = Vec::from_iter(std::iter::from_fn(|| screening.next_turn()));
        assert_eq!(running.len(), MAX_RUNNING);
        screening.admit(&call(2, 1));
        assert_eq!(screening.finish(running[0]), Some(99));
        assert_eq!(screening.finish(running[1]), Some(98));
        let next = std::iter::from_fn(|| screening.next_turn());
        assert!(next.map(|ticket| ticket.call.1).eq([1, 2]));
    }

    #[test]
    fn a_repeated_call_takes_no_answer_to_the_first() {
        let mut screening = Screening::default();
        screening.admit(&call(1, 2));
        let old = screening.next_turn().unwrap();
        screening.forget(old.call);
        screening.admit(&call(1, 1));
        let new = screening.next_turn().unwrap();
        assert!(screening.next_turn().is_none());
        assert_eq!([old, new].map(|it| screening.finish(it)), [None, Some(0)]);
    }
}
