//! The keeper: it starts a node's tasks, and holds their output and status while the agent is away.

mod backlog;
mod binding;
mod environments;
mod files;
pub mod io;
mod launch;
mod lines;
mod mpi;
mod outbox;
mod run;
mod seats;
mod stay;
mod stays;
mod stdin;
mod streams;
#[cfg(test)]
mod tests;
mod variables;
pub mod writer;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use banyan_api::operations::Containment;
use banyan_api::stream::StreamMessage;
use banyan_overlay::{Destination, frame};
use banyan_sched::{AttemptId, ClusterVersion, KeeperId, NodeId, Turn};
use tracing::warn;

use crate::protocol::{
    Authority, ForKeeper, FromKeeper, Inventory, Order, Preparation, Routed, Site, ToKeeper,
    ToRoot, rank_of,
};
use backlog::Backlog;
use environments::Environments;
pub use io::{Input, Output};
use mpi::Mpi;
use run::Run;
use seats::Taken;
use stay::Stay;
use stays::{News, Stays};

/// How long a keeper that holds nothing waits for an agent. An order that names it may be on its
/// way while the agent restarts.
const LINGER: Duration = Duration::from_secs(3);
/// How long a new keeper waits for the agent that started it.
const FIRST_AGENT_TIMEOUT: Duration = Duration::from_secs(30);

enum Agent {
    Connected,
    /// With the time from which the keeper may exit, until that has come.
    Away(Option<Instant>),
    Halted,
}

/// See the module. It does no I/O.
pub struct Keeper {
    id: KeeperId,
    containment: Containment,
    agent: Agent,
    site: Option<Site>,
    stays: Stays,
    backlog: Backlog,
    environments: Environments,
    runs: BTreeMap<AttemptId, Run>,
    /// Runs that may have something to send.
    touched: BTreeSet<AttemptId>,
    /// The highest authority that has told it to forget an attempt or a launch. An order from a lower
    /// one may be for that, and must not start it again.
    floor: Authority,
    /// Why the node must be drained, if that was found in an attempt that had given it up.
    sickness: Option<String>,
    owes_inventory: bool,
    is_retiring: bool,
    has_exited: bool,
    outputs: VecDeque<Output>,
}

impl Keeper {
    /// A keeper that holds nothing. `id` is random.
    pub fn new(now: Instant, id: KeeperId, containment: Containment) -> Self {
        Self {
            id,
            containment,
            is_retiring: false,
            agent: Agent::Away(Some(now + FIRST_AGENT_TIMEOUT)),
            site: None,
            stays: Stays::default(),
            backlog: Backlog::default(),
            environments: Environments::default(),
            runs: BTreeMap::new(),
            touched: BTreeSet::new(),
            floor: Authority::default(),
            sickness: None,
            owes_inventory: false,
            has_exited: false,
            outputs: VecDeque::new(),
        }
    }

    /// Takes what the driver reports.
    pub fn handle(&mut self, now: Instant, input: Input) {
        match input {
            Input::AgentConnected | Input::AgentGone if matches!(self.agent, Agent::Halted) => {}
            Input::AgentConnected => self.agent = Agent::Connected,
            Input::AgentGone => {
                self.agent = Agent::Away(Some(now + LINGER));
                self.environments.forget_orders();
            }
            Input::Agent(bytes) => match frame::decode(&bytes) {
                Ok(message) => self.handle_agent(now, message),
                Err(error) => warn!("ignoring a malformed message from the agent: {error}"),
            },
            Input::HookEnded(id, kind, result) => {
                let out = &mut self.outputs;
                (self.stays).with(id, |stay| stay.handle_hook_ended(now, kind, result, out));
            }
            Input::DirectoryChecked(id, result) => self.stays.handle_checked(now, id, result),
            Input::SpawnFailed(id, task, error) => self.with(id, |run, out| {
                run.handle_spawn_failed(now, task, &error, out)
            }),
            Input::Read(id, task, channel, bytes) => {
                self.with(id, |run, _| run.handle_read(now, task, channel, bytes))
            }
            Input::Exited(id, task, exit) => {
                self.with(id, |run, out| run.handle_exited(now, task, exit, out))
            }
            Input::Pmi(id, task, bytes) => {
                self.with_mpi(id, |mpi, _| mpi.wiring.handle_pmi(now, task, &bytes))
            }
            Input::Pmix(id, message) => {
                self.with_mpi(id, |mpi, _| mpi.wiring.handle_pmix(now, message))
            }
            Input::OutOfMemory(id) => self.with(id, |run, _| run.handle_out_of_memory()),
            Input::Undying(id) => self.with(id, |run, _| run.handle_undying()),
            Input::Swept(id, usage) => self.with(id, |run, _| run.handle_swept(usage)),
            Input::InputWritten(id) => self.with(id, |run, _| run.stdin().handle_written()),
            Input::InputBroken(id) => self.with(id, |run, _| run.stdin().handle_broken()),
            Input::FilesWritten(id, result) => {
                self.with(id, |run, out| run.handle_files_written(now, result, out))
            }
        }
    }

    /// Does what is due.
    pub fn handle_timeout(&mut self, now: Instant) {
        if let Agent::Away(exit_at) = &mut self.agent {
            exit_at.take_if(|at| *at <= now);
        }
        self.stays.handle_timeout(now, &mut self.outputs);
        self.environments.handle_timeout(now);
        for (&id, run) in self
            .runs
            .iter_mut()
            .filter(|(_, run)| run.poll_timeout().is_some_and(|at| at <= now))
        {
            run.handle_timeout(now, &mut self.outputs);
            self.touched.insert(id);
        }
    }

    /// When to call [`Self::handle_timeout`].
    pub fn poll_timeout(&self) -> Option<Instant> {
        let exit_at = if let Agent::Away(at) = self.agent {
            at
        } else {
            None
        };
        self.runs
            .values()
            .filter_map(Run::poll_timeout)
            .chain(self.stays.poll_timeout())
            .chain(self.backlog.poll_timeout())
            .chain(self.environments.poll_timeout())
            .chain(exit_at)
            .min()
    }

    /// The next thing for the driver to do.
    pub fn poll_output(&mut self, now: Instant) -> Option<Output> {
        if self.outputs.is_empty() {
            self.flush(now);
        }
        self.outputs.pop_front()
    }

    /// Says whether there may be more to do.
    fn advance_stays(&mut self, now: Instant) -> bool {
        for run in self.touched.iter().filter_map(|id| self.runs.get(id)) {
            self.stays.follow(now, run, &mut self.outputs);
        }
        let mut has_more = false;
        for (id, news) in self.stays.flush(now, &mut self.outputs) {
            has_more |= !matches!(news, News::Over(_));
            match news {
                News::Over(sickness) => self.with(id, |run, _| run.handle_stay_over(sickness)),
                News::Ready => {
                    let taken = self.taken();
                    self.with(id, |run, out| run.proceed(now, &taken, out));
                }
                News::Failed => {
                    self.with(id, |run, _| run.give_back());
                    self.give_back(None);
                }
            }
        }
        while let Some(run) = self
            .backlog
            .admit(&self.runs)
            .and_then(|id| self.runs.get_mut(&id))
        {
            self.stays.add_ahead(now, run.admit());
            has_more = true;
        }
        has_more
    }

    fn give_back(&mut self, behind: Option<Turn>) {
        for id in self.backlog.behind(behind) {
            self.with(id, |run, _| run.give_back());
        }
    }

    fn taken(&self) -> Taken {
        self.runs.values().filter_map(Run::holding).collect()
    }

    fn flush(&mut self, now: Instant) {
        while self.advance_stays(now) {}
        let due = self.backlog.take_due(now);
        self.touched.extend(&due);
        for id in std::mem::take(&mut self.touched) {
            let Some(run) = self.runs.get_mut(&id) else {
                continue;
            };
            if run.is_done() {
                if let Some(sickness) = run.unreported_sickness() {
                    (self.sickness, self.owes_inventory) = (Some(sickness), true);
                }
                self.runs.remove(&id);
                self.outputs.push_back(Output::Release(id));
            } else {
                run.flush(now, &mut self.outputs, || {
                    !due.contains(&id) && self.backlog.withhold(now, id)
                });
            }
        }
        let is_empty =
            self.runs.is_empty() && self.stays.is_empty() && !self.environments.has_orders();
        // It gives no last inventory, which would bring it orders.
        let retires = self.is_retiring && is_empty && self.sickness.is_none();
        if std::mem::take(&mut self.owes_inventory) && !retires {
            self.environments.forget_orders();
            let inventory = Inventory {
                keeper: self.id,
                version: ClusterVersion::LATEST,
                containment: self.containment,
                is_retiring: self.is_retiring,
                attempts: self.runs.values().map(Run::held).collect(),
                stays: self.stays.ids(),
                sickness: self.sickness.clone(),
            };
            self.outputs
                .push_back(Output::Agent(frame::encode(&FromKeeper::Inventory(
                    inventory,
                ))));
        }
        let is_unneeded =
            retires || is_empty && matches!(self.agent, Agent::Away(None) | Agent::Halted);
        if is_unneeded && !std::mem::replace(&mut self.has_exited, true) {
            self.outputs.push_back(Output::Exit);
        }
    }

    fn with(&mut self, id: AttemptId, act: impl FnOnce(&mut Run, &mut VecDeque<Output>)) {
        if let Some(run) = self.runs.get_mut(&id) {
            act(run, &mut self.outputs);
            self.touched.insert(id);
        }
    }

    fn with_mpi(&mut self, id: AttemptId, act: impl FnOnce(&mut Mpi, &Order)) {
        self.with(id, |run, _| run.with_mpi(act));
    }

    fn with_all(&mut self, act: impl Fn(&mut Run, &mut VecDeque<Output>)) {
        self.runs
            .values_mut()
            .for_each(|run| act(run, &mut self.outputs));
        self.touched.extend(self.runs.keys());
    }

    fn handle_agent(&mut self, now: Instant, message: ToKeeper) {
        match message {
            ToKeeper::Attached(site) => {
                (self.site, self.owes_inventory) = (Some(site), true);
                self.with_all(|run, _| run.resend(now));
            }
            ToKeeper::Recheck => self.owes_inventory = true,
            ToKeeper::Blob(hash, bytes) => {
                for (authority, order) in self.environments.handle_blob(now, hash, &bytes) {
                    self.begin_run(now, authority, order);
                }
                self.ask_for_environments(now);
            }
            ToKeeper::Retire => self.is_retiring = true,
            ToKeeper::Halt => {
                (self.agent, self.site) = (Agent::Halted, None);
                self.stays.abandon(&mut self.outputs);
                self.environments.forget_orders();
                self.with_all(|run, out| {
                    run.handle_stay_over(None);
                    run.forget(now, None, out);
                });
            }
            ToKeeper::Deliver(from, bytes) => match frame::decode(&bytes) {
                Ok(ForKeeper::Prepare(authority, order)) => self.prepare(authority, *order),
                Ok(ForKeeper::Dismiss(authority, id)) => {
                    self.floor = self.floor.max(authority);
                    (self.environments).forget(authority, |order| order.launch == id);
                    self.stays.dismiss(now, id, authority, &mut self.outputs);
                }
                Ok(ForKeeper::GiveBack(turn)) => self.give_back(Some(turn)),
                Ok(ForKeeper::Drained) => self.sickness = None,
                Ok(ForKeeper::Run(authority, order)) => self.handle_order(now, authority, *order),
                Ok(ForKeeper::Forget(authority, id)) => {
                    self.floor = self.floor.max(authority);
                    (self.environments).forget(authority, |order| order.attempt == id);
                    self.with(id, |run, out| run.forget(now, Some(authority), out));
                }
                Ok(ForKeeper::Fence(id, message)) => {
                    self.with_mpi(id, |mpi, order| mpi.handle_fence(now, order, from, message))
                }
                Ok(ForKeeper::Departed(id, nodes)) => {
                    self.with_mpi(id, |mpi, order| mpi.handle_ended(now, order, &nodes))
                }
                Ok(ForKeeper::Stream(StreamMessage { attempt, body })) => {
                    self.with(attempt, |run, out| run.handle_stream(now, from, body, out));
                }
                Err(error) => warn!("ignoring a malformed order: {error}"),
            },
        }
    }

    fn prepare(&mut self, authority: Authority, order: Preparation) {
        let (id, job) = (order.launch, order.launch.job);
        let attempts = AttemptId { job, number: 0 }..=AttemptId {
            job,
            number: u32::MAX,
        };
        let has_run = self.runs.range(attempts).any(|(_, run)| run.launch() == id);
        if !self.stays.with(id, |stay| stay.handle_question())
            && let Some(site) = self
                .site
                .clone()
                .filter(|_| authority >= self.floor && !has_run)
        {
            self.stays.add(Stay::new(authority, order, site));
        }
    }

    fn handle_order(&mut self, now: Instant, authority: Authority, order: Order) {
        let id = order.attempt;
        if let Some(run) = self.runs.get_mut(&id) {
            run.direct(now, order.directive, &mut self.outputs);
            self.report_holding(id);
        } else if authority >= self.floor && self.site.is_some() {
            match self.environments.complete(now, authority, order) {
                Some(order) => self.begin_run(now, authority, order),
                None => self.ask_for_environments(now),
            }
        }
    }

    fn ask_for_environments(&mut self, now: Instant) {
        let wants = self.environments.take_wants(now).into_iter();
        (self.outputs)
            .extend(wants.map(|hash| Output::Agent(frame::encode(&FromKeeper::Want(hash)))));
    }

    fn begin_run(&mut self, now: Instant, authority: Authority, order: Order) {
        let id = order.attempt;
        let Some(site) = self.site.clone() else {
            return;
        };
        let position = order.layout.position_of(site.node, self.id);
        let share = position.and_then(|at| order.layout.shares().nth(at as usize));
        let Some((position, share)) = position.zip(share) else {
            // The order names an earlier keeper, so the root has yet to hear of this one.
            return self.owes_inventory = true;
        };
        let run = if let Some(ahead) = order.ahead.clone() {
            self.backlog.add(authority, id, ahead);
            let mut run = Run::new(now, authority, order, site, Default::default(), false);
            run.wait(now, &mut self.outputs);
            run
        } else {
            let is_staying = self.stays.with(order.launch, |stay| stay.handle_tasks(id));
            let placement = binding::place(&order.spec, share, &site.topology, &self.taken());
            let mut run = Run::new(
                now,
                authority,
                order,
                site,
                (position, placement),
                is_staying,
            );
            run.begin(now, &mut self.outputs);
            run
        };
        self.runs.insert(id, run);
        self.report_holding(id);
    }

    fn report_holding(&mut self, id: AttemptId) {
        self.with(id, |run, out| {
            out.push_back(post(
                None,
                false,
                &Routed::Root(ToRoot::Holding(id, run.held().revision)),
            ))
        });
    }
}

/// To a node, or else to the root.
fn post(to: Option<NodeId>, bulk: bool, message: &Routed) -> Output {
    let to_node = |node| Destination::Ranks(rank_of(node).into());
    post_to(to.map_or(Destination::Root, to_node), bulk, message)
}

fn post_to(to: Destination, bulk: bool, message: &Routed) -> Output {
    Output::Agent(frame::encode(&FromKeeper::Send {
        to,
        bulk,
        payload: frame::encode(message),
    }))
}

fn post_to_keeper(node: NodeId, bulk: bool, message: StreamMessage) -> Output {
    post(
        Some(node),
        bulk,
        &Routed::Keeper(frame::encode(&ForKeeper::Stream(message))),
    )
}
