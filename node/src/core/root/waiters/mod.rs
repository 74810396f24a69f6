//! Calls that wait for something to happen. One lasts for as long as its agent repeats it.

mod progress;

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use banyan_api::message::{Await, CallId, Error, ErrorKind, Query, Response, RunningJobs};
use banyan_api::view::Upkept;
use banyan_overlay::{PeerId, Rank, RankSet};
use banyan_sched::{JobId, LinkId};

use super::calls::reply;
use super::endings::Endings;
use super::rounds::Round;
use super::services::Moves;
use super::survey::Survey;
use super::watches::Watch;
use super::{Context, Gate, Root, reboots};
use crate::access::Caller;
use crate::core::post::Post;
use crate::protocol::ToAgent;
use crate::state::{Deletion, Service, Stall, State};
use crate::vitals::Examination;

/// Agents repeat their calls on every beat.
const EXPIRY: Duration = Duration::from_secs(4);
/// How long a call that reads much of the history lets others go first.
const PAUSE: Duration = Duration::from_millis(1);
/// The most of the administrator, and of each other user.
const MAX_WAITERS: usize = 65_536;
const MAX_USER_WAITERS: usize = 4096;

enum Goal {
    Nodes(u32),
    Idle(RankSet),
    Empty(Vec<String>),
    Jobs(Endings),
    Changes(Option<u64>),
    /// One that waits for a blob.
    Query(Query, Caller),
    Logs {
        job: JobId,
        from: u64,
        follow: bool,
    },
    DeleteOutput(Deletion, Gate),
    Events(Watch),
    Journal {
        after: u64,
        follow: bool,
    },
    Survey(Survey),
    Rebooted(RankSet),
    Upkeep(Round),
    Move(Service, Rank),
    Link(LinkId),
    Shutdown(RunningJobs),
}

struct Waiter {
    origin: Rank,
    tenant: Option<u32>,
    goal: Goal,
    renewed: Instant,
    owes_progress: bool,
}

#[derive(Default)]
pub struct Waiters(BTreeMap<CallId, Waiter>);

/// Those that run there, prepare or clean up.
fn jobs_on(state: &State, ranks: &RankSet) -> BTreeSet<JobId> {
    let running = state.shares_on(ranks).into_iter().map(|(id, _)| id.job);
    let stays = state.stays().filter(|stay| ranks.contains(stay.1));
    running.chain(stays.map(|stay| stay.0.job)).collect()
}

/// Those that are pending or active in these partitions. One that names several counts in each.
fn jobs_in(state: &State, partitions: &[String]) -> u64 {
    let loads = partitions
        .iter()
        .map(|name| state.jobs.partition_load(name));
    loads
        .map(|load| u64::from(load.pending + load.active))
        .sum()
}

impl Waiters {
    pub fn add(
        &mut self,
        cx: &mut Context,
        id: CallId,
        origin: Rank,
        caller: &Caller,
        wait: Await,
    ) -> Result<(), Error> {
        let state = cx.state;
        let goal = match wait {
            Await::Nodes { count } => Goal::Nodes(count),
            Await::Idle { hosts } => Goal::Idle(state.nodes.find_all(&hosts)?),
            Await::Empty { partitions } => Goal::Empty(state.find_partitions(&partitions)?),
            Await::Changes { after } => Goal::Changes(after),
            Await::Attach { job, .. } => {
                let job = state.find_job(job.into())?;
                Goal::Jobs(Endings::new(cx, caller, &[job.into()], false, true)?)
            }
            Await::Jobs { named, any } => Goal::Jobs(Endings::new(cx, caller, &named, any, false)?),
            Await::Logs { job, from, follow } => Goal::Logs {
                job: state.find_job(job)?,
                from,
                follow,
            },
            Await::DeleteOutput { jobs, uid } => {
                Goal::DeleteOutput(Deletion::new(state, caller, &jobs, uid)?, Gate::default())
            }
            Await::Events { scope, after } => Goal::Events(Watch::new(cx.now, scope, after)),
            Await::Journal { after, follow } => Goal::Journal { after, follow },
            Await::Survey => Goal::Survey(Survey::new(cx, id)),
            Await::Rebooted { hosts } => Goal::Rebooted(state.nodes.find_all(&hosts)?),
            Await::Upkeep(kind) => Goal::Upkeep(Round::new(cx, id, kind)),
            Await::MoveService { service, node } => {
                let unknown = || {
                    Error::new(
                        ErrorKind::NotFound,
                        format!("there is no service {service:?}; `banyan services` lists them"),
                    )
                };
                let service = Service::ALL
                    .into_iter()
                    .find(|known| known.name() == service)
                    .ok_or_else(unknown)?;
                Goal::Move(service, state.nodes.find(&node)?)
            }
            Await::Link(link) => Goal::Link(link),
            Await::Shutdown(mode) => Goal::Shutdown(mode),
        };
        self.insert(cx, id, (origin, caller.tenant()), goal)
    }

    /// Has a query asked again whenever a blob may have come.
    pub fn park(
        &mut self,
        cx: &Context,
        id: CallId,
        origin: Rank,
        caller: Caller,
        query: Query,
    ) -> Result<(), Error> {
        self.insert(
            cx,
            id,
            (origin, caller.tenant()),
            Goal::Query(query, caller),
        )
    }

    fn insert(
        &mut self,
        cx: &Context,
        id: CallId,
        (origin, tenant): (Rank, Option<u32>),
        goal: Goal,
    ) -> Result<(), Error> {
        let limit = tenant.map_or(MAX_WAITERS, |_| MAX_USER_WAITERS);
        if self.0.len() >= limit
            && self.0.values().filter(|it| it.tenant == tenant).count() >= limit
        {
            return Err(Error::refused(format!(
                "{limit} of your requests are waiting already"
            )));
        }
        self.0.insert(
            id,
            Waiter {
                origin,
                tenant,
                goal,
                renewed: cx.now,
                owes_progress: true,
            },
        );
        Ok(())
    }

    /// Says whether the call was waiting.
    pub fn renew(&mut self, now: Instant, id: CallId, origin: Rank) -> bool {
        self.0
            .get_mut(&id)
            .map(|waiter| {
                (waiter.origin, waiter.renewed, waiter.owes_progress) = (origin, now, true)
            })
            .is_some()
    }

    pub fn withdraw(&mut self, id: CallId) -> bool {
        self.0.remove(&id).is_some()
    }

    pub fn handle_beat(&mut self, now: Instant) {
        self.0.retain(|_, waiter| now < waiter.renewed + EXPIRY);
    }

    pub fn handle_directed(&mut self, job: JobId) {
        for waiter in self.0.values_mut() {
            if let Goal::Jobs(endings) = &waiter.goal {
                waiter.owes_progress |= endings.is_attached && endings.active.contains(&job);
            }
        }
    }

    pub fn handle_ended(&mut self, cx: &Context, job: JobId) {
        for waiter in self.0.values_mut() {
            if let Goal::Jobs(endings) = &mut waiter.goal {
                endings.handle_ended(cx, job);
            }
        }
    }

    pub fn handle_upkept(&mut self, call: CallId, peer: PeerId, report: Upkept) {
        if let Some(Goal::Upkeep(round)) = self.0.get_mut(&call).map(|waiter| &mut waiter.goal) {
            round.handle_report(peer, report);
        }
    }

    /// Says whether that survey has all its answers.
    pub fn handle_examined(
        &mut self,
        cx: &Context,
        call: CallId,
        ranks: &RankSet,
        found: &Examination,
    ) -> bool {
        let Some(Goal::Survey(survey)) = self.0.get_mut(&call).map(|waiter| &mut waiter.goal)
        else {
            return false;
        };
        survey.handle_examined(cx, ranks, found);
        survey.awaited.is_empty()
    }

    /// Where operators want the services. Of two wishes for one, the first is met first.
    pub fn moves(&self) -> Moves {
        let wishes = self
            .0
            .values()
            .rev()
            .filter_map(|waiter| match waiter.goal {
                Goal::Move(service, rank) => Some((service, rank)),
                _ => None,
            });
        wishes.collect()
    }

    /// Whether any waits for news from another instance.
    pub fn has_link(&self) -> bool {
        self.0
            .values()
            .any(|waiter| matches!(waiter.goal, Goal::Link(_)))
    }

    /// The shutdowns that are asked for.
    pub fn shutdowns(&self) -> impl Iterator<Item = RunningJobs> {
        self.0.values().filter_map(|waiter| {
            if let Goal::Shutdown(mode) = waiter.goal {
                Some(mode)
            } else {
                None
            }
        })
    }

    /// Ends the calls for a shutdown of the kinds that `which` picks.
    pub fn answer_shutdowns(
        &mut self,
        cx: &mut Context,
        which: impl Fn(RunningJobs) -> bool,
        result: &Result<Response, Error>,
    ) {
        for (id, waiter) in self.0.extract_if(
            ..,
            |_, waiter| matches!(waiter.goal, Goal::Shutdown(mode) if which(mode)),
        ) {
            reply(cx, waiter.origin, id, result.clone());
        }
    }
}

impl Root {
    pub(super) fn settle_waiters(&mut self, cx: &mut Context) {
        let mut waiters = std::mem::take(&mut self.waiters.0);
        waiters.retain(|&id, waiter| {
            if let Some(result) = self.outcome(cx, &mut waiter.goal) {
                reply(cx, waiter.origin, id, result);
                return false;
            }
            if std::mem::take(&mut waiter.owes_progress) {
                let progress = self.progress(cx, &waiter.goal);
                cx.overlay
                    .tell_agents(waiter.origin, ToAgent::Pending(id, progress));
            }
            true
        });
        let has_paused = |it: &Waiter| matches!(&it.goal, Goal::Jobs(it) if it.has_paused);
        self.resume_at = waiters.values().any(has_paused).then(|| cx.now + PAUSE);
        self.waiters.0 = waiters;
    }

    fn outcome(&mut self, cx: &mut Context, goal: &mut Goal) -> Option<Result<Response, Error>> {
        let (state, done) = (cx.state, |is_done: bool| {
            is_done.then_some(Ok(Response::Done))
        });
        match goal {
            Goal::Nodes(count) => {
                done(self.presence.usable().len() >= *count as usize && self.is_in_order(cx))
            }
            Goal::Idle(ranks) => done(jobs_on(state, ranks).is_empty()),
            Goal::Empty(partitions) => done(jobs_in(state, partitions) == 0),
            Goal::Jobs(endings) => Stall::outcome(endings.advance(cx)),
            Goal::Query(query, caller) => self.answer(cx, query, caller),
            &mut Goal::Changes(after) => {
                let page = Stall::outcome(
                    state
                        .feed
                        .read(after, &mut |hash| cx.blobs.get(cx.now, hash)),
                )?;
                let is_quiet = page.as_ref().is_ok_and(|it| after == Some(it.cursor));
                (!is_quiet).then(|| page.map(Response::Changes))
            }
            Goal::DeleteOutput(_, gate) if !gate.is_open(cx) => None,
            Goal::DeleteOutput(deletion, gate) => {
                let next = deletion.advance(state, &mut |hash| cx.blobs.get(cx.now, hash));
                let command = match Stall::outcome(next)? {
                    Ok(Some(command)) => command,
                    end => return Some(end.map(|_| Response::Done)),
                };
                if !gate.propose(cx, command) {
                    deletion.rewind();
                }
                None
            }
            Goal::Events(watch) => watch.advance(cx),
            &mut Goal::Journal { after, follow } => {
                let events = state.journal.read(after);
                (!follow || !events.is_empty()).then_some(Ok(Response::Journal(events)))
            }
            Goal::Survey(survey) => survey.advance(cx, &self.presence.chart).map(Ok),
            Goal::Rebooted(ranks) => reboots::outcome(state, ranks),
            Goal::Upkeep(round) => round.advance(cx).map(Ok),
            &mut Goal::Logs { job, from, follow } => {
                let page = Stall::outcome(
                    state.read_output(job, from, &mut |hash| cx.blobs.get(cx.now, hash)),
                )?;
                let is_quiet = page
                    .as_ref()
                    .is_ok_and(|it| follow && !it.ended && it.next <= from);
                (!is_quiet).then(|| page.map(Response::Logs))
            }
            &mut Goal::Move(service, rank) => match self.seats.objection(cx, service, rank) {
                Some(objection) => Some(Err(Error::refused(objection))),
                None => done(super::services::has_moved(state, service, rank)),
            },
            &mut Goal::Link(link) => self.kin.outcome(cx, link),
            Goal::Shutdown(_) => None,
        }
    }

    /// Whether the council has its size, and the services their owners.
    fn is_in_order(&self, cx: &Context) -> bool {
        let is_owned = |service| {
            cx.state
                .council
                .owner(service)
                .is_some_and(|ownership| self.presence.usable().contains(ownership.owner))
        };
        self.seats.is_complete() && Service::ALL.into_iter().all(is_owned)
    }
}
