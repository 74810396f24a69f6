//! The simulator's main type, [`Sim`]: it creates instances and machines, and runs the event loop.

mod commands;
mod disk_images;
mod disk_space;
mod faults;
mod federation;
mod views;

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use banyan_agent::{AppliedEntry, Settings};
use banyan_overlay::PageCache;
use banyan_overlay::net::Address;

pub(crate) use self::commands::{await_jobs, jobs_query};
use self::disk_images::Clones;
pub use self::disk_images::DiskImage;
use crate::check::{AgentChecker, Checker, Fault, Observed, Timeline};
use crate::client::{ClientContext, Command, CommandId};
use crate::event_queue::{Event, EventQueue, millis};
use crate::job::{JOBS_PER_SHARED_CORE, SHARED_PARTITION, URGENT_PARTITION};
use crate::machine::{self, Machine, REBOOT_TIME};
use crate::network::Network;
use crate::trace::Trace;
use crate::{ADMINISTRATOR, Invariant, Node, Sabotage, SimResult, Time, Uid, Violation, node_name};
use banyan_sched::{Partition, PreemptionTerms, SharingLevel};

/// The bounds of the interval at which an awaited condition is polled. Within these bounds, the interval is
/// 1/16 of the time waited so far.
const MIN_POLL_INTERVAL: Duration = millis(2);
const MAX_POLL_INTERVAL: Duration = millis(100);
/// Lines of diagnostic logging are truncated to this length, as a command may carry a large value.
const MAX_LOG_CHARS: usize = 600;

/// The size and settings of a simulated instance.
#[derive(Clone, Debug)]
pub struct Config {
    /// How many machines there are at first.
    pub nodes: usize,
    /// The first `seed_nodes` machines are the agents' seeds, as given with `--join`.
    pub seed_nodes: usize,
    /// The number of cores of each machine.
    pub cores: u32,
    /// The instance's settings.
    pub settings: Settings,
    /// How long each hook takes, if the nodes have hooks.
    pub hook_time: Option<Duration>,
    /// How far a machine's clock may run fast or slow, in parts per million.
    pub max_drift_ppm: u16,
    /// If set, a log is compacted after this many bytes of entries, in place of the production threshold.
    pub compaction_bytes: Option<u64>,
    /// The CPU time that a replica spends on each change of a job's state, on top of the cost of its frames.
    pub job_change_cost: Duration,
    /// Whether limits and charges are checked, which costs a pass over the active jobs at each entry.
    pub checks_accounting: bool,
    /// What is broken on purpose, to show that a check can fail.
    pub sabotage: Sabotage,
    /// The seed of all random choices.
    pub seed: u64,
}

impl Config {
    /// An instance of `nodes` nodes with four cores each, and the default settings except for `fanout`.
    pub fn new(nodes: usize, fanout: u32) -> Self {
        let settings = Settings {
            fanout,
            ..Settings::default()
        };
        Self {
            nodes,
            seed_nodes: nodes.min(3),
            cores: 4,
            settings,
            hook_time: None,
            max_drift_ppm: 100,
            compaction_bytes: None,
            job_change_cost: Duration::ZERO,
            checks_accounting: false,
            sabotage: Sabotage::None,
            seed: 0,
        }
    }

    /// Adds [`URGENT_PARTITION`] and [`SHARED_PARTITION`]. The jobs of the first preempt all others on these terms.
    pub fn add_partitions(&mut self, terms: PreemptionTerms) {
        let partitions = &mut self.settings.rules.partitions;
        let [mut urgent, mut shared] = [URGENT_PARTITION, SHARED_PARTITION].map(|name| Partition {
            name: name.into(),
            is_default: false,
            ..partitions[0].clone()
        });
        urgent.tier = 1;
        (shared.sharing, shared.preemption) = (SharingLevel::Always(JOBS_PER_SHARED_CORE), terms);
        partitions[0].preemption = terms;
        partitions.extend([urgent, shared]);
    }
}

/// The part of the simulator that every machine and client can use while it handles an event.
pub(crate) struct Shared {
    /// The current instance, to which `config` and `checker` belong.
    instance: InstanceIndex,
    /// The config and checker of every other instance.
    other_instances: BTreeMap<InstanceIndex, (Config, Checker)>,
    /// The instance that each simulated user's command was given to, indexed by command id.
    pub command_instances: Vec<InstanceIndex>,
    /// The user who gives the next command.
    pub user: Uid,
    /// If the next command goes through the parent: the parent's name for the current instance.
    pub name_in_parent: Option<String>,
    pub config: Config,
    pub events: EventQueue,
    pub network: Network,
    pub trace: Trace,
    pub checker: Checker,
    pub timeline: Timeline,
    pub pages: PageCache,
    /// The file system of output files.
    pub files: crate::SharedFiles,
    pub start_instant: Instant,
    pub rng: fastrand::Rng,
    /// The first violation, which ends the run.
    violation: Option<Violation>,
}

/// Identifies a simulated instance. Instances are numbered from 0 in the order of their creation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct InstanceIndex(pub usize);

impl Shared {
    pub fn now(&self) -> Time {
        self.events.now()
    }

    /// Tells the checker that a fault of the machine begins (`is_active`) or ends.
    pub fn record_fault(&mut self, node: Node, fault: Fault, is_active: bool) {
        let now = self.now();
        self.timeline.faults.set(now, node, fault, is_active);
    }

    /// Has the checker judge entries that an agent of the current instance has applied.
    pub fn observe_entries(&mut self, entries: Vec<AppliedEntry>) {
        for applied in entries {
            let result =
                (self.checker).check_entry(self.events.now(), &mut self.timeline, &applied.state);
            self.record_result(result);
            let observed = Observed {
                now: self.now(),
                instance: self.instance,
                has_hooks: self.config.hook_time.is_some(),
                history: &mut self.timeline.accounting,
            };
            let result = self.checker.accounting.observe(observed, applied);
            self.record_result(result);
        }
    }

    /// Makes an instance the current one, and returns the previous one.
    fn switch_to(&mut self, instance: InstanceIndex) -> InstanceIndex {
        if let Some((config, checker)) = self.other_instances.remove(&instance) {
            let previous = (
                std::mem::replace(&mut self.config, config),
                std::mem::replace(&mut self.checker, checker),
            );
            self.other_instances.insert(self.instance, previous);
        }
        std::mem::replace(&mut self.instance, instance)
    }

    pub fn checker_of(&mut self, instance: InstanceIndex) -> &mut Checker {
        self.other_instances
            .get_mut(&instance)
            .map_or(&mut self.checker, |(_, checker)| checker)
    }

    /// Ends the run if `result` is a violation. Only the first violation is kept.
    pub fn record_result(&mut self, result: SimResult) {
        if self.violation.is_none() {
            self.violation = result.err();
        }
    }
}

/// The simulator: machines, their network and their users, in virtual time.
///
/// A test creates one with [`Sim::booted`], gives commands such as [`Sim::submit`] and [`Sim::put`], injects
/// faults such as [`Sim::crash`], and ends with [`Sim::audit`].
///
/// Time passes only inside methods that return a [`SimResult`], such as [`Sim::run_for`]. These check the
/// [`Invariant`]s as they go, and return the first violation.
///
/// *Views* are the methods that only inspect the simulation, such as [`Sim::leader`]. Commands and views
/// apply to the *current instance*, which is the first one until [`Sim::switch_to`] chooses another.
pub struct Sim {
    pub(crate) shared: Shared,
    pub(crate) machines: Vec<Machine>,
    pub(crate) commands: Vec<Command>,
    pub(crate) clones: Clones,
    /// Each instance's machines, and the checker of its agents.
    instances: Vec<(Range<Node>, AgentChecker)>,
}

impl Sim {
    /// Creates the machines of one instance, and starts no agent.
    pub fn new(config: Config) -> Self {
        let mut rng = fastrand::Rng::with_seed(config.seed);
        let nodes = config.nodes;
        let checker = Checker::new(InstanceIndex(0), &config.settings);
        let mut timeline = Timeline::default();
        timeline.max_drift = f64::from(config.max_drift_ppm) / 1e6;
        timeline.add_instance(config.settings.node_grace);
        let shared = Shared {
            instance: InstanceIndex(0),
            other_instances: BTreeMap::new(),
            command_instances: Vec::new(),
            user: ADMINISTRATOR,
            name_in_parent: None,
            config,
            events: EventQueue::default(),
            network: Network::new(rng.fork()),
            trace: Trace::default(),
            checker,
            timeline,
            pages: PageCache::default(),
            files: Default::default(),
            start_instant: Instant::now(),
            rng,
            violation: None,
        };
        let mut sim = Self {
            shared,
            machines: Vec::new(),
            commands: Vec::new(),
            clones: Clones::default(),
            instances: vec![(0..0, AgentChecker::default())],
        };
        for _ in 0..nodes {
            sim.add_machine();
        }
        sim
    }

    /// Starts an instance of `nodes` nodes, and waits until it has [converged](Self::await_convergence).
    pub fn booted(nodes: usize, fanout: u32) -> SimResult<Self> {
        Self::booted_with(Config::new(nodes, fanout))
    }

    /// Starts an instance from `config`, and waits until it has converged.
    pub fn booted_with(config: Config) -> SimResult<Self> {
        let mut sim = Self::new(config);
        sim.boot()?;
        Ok(sim)
    }

    /// Starts every agent of the current instance, and waits until the instance has converged.
    pub(crate) fn boot(&mut self) -> SimResult {
        self.all_nodes().for_each(|node| self.start(node));
        self.await_convergence().map(drop)
    }

    /// Creates the machines of another instance, and makes that the current instance. Starts no agent.
    pub fn add_instance(&mut self, config: Config) -> InstanceIndex {
        let instance = InstanceIndex(self.instances.len());
        let first = self.machines.len();
        let nodes = config.nodes;
        self.instances.push((first..first, AgentChecker::default()));
        let checker = Checker::new(instance, &config.settings);
        let shared = &mut self.shared;
        shared.timeline.add_instance(config.settings.node_grace);
        shared.other_instances.insert(instance, (config, checker));
        shared.switch_to(instance);
        (0..nodes).for_each(|_| _ = self.add_machine());
        instance
    }

    /// Makes an instance the current one, to which commands and views apply.
    pub fn switch_to(&mut self, instance: InstanceIndex) -> &mut Self {
        self.shared.switch_to(instance);
        self
    }

    /// The instance to which commands and views apply.
    pub fn current_instance(&self) -> InstanceIndex {
        self.shared.instance
    }

    /// Calls `act` with the machine's instance as the current one, and then switches back.
    fn with_instance_of<T>(&mut self, node: Node, act: impl FnOnce(&mut Self) -> T) -> T {
        let instance = self.shared.timeline.node_instances[node];
        let before = self.shared.switch_to(instance);
        let result = act(self);
        self.shared.switch_to(before);
        result
    }

    /// Calls `act` on a command's client, with the command's instance as the current one.
    fn with_client(&mut self, id: CommandId, act: impl FnOnce(&mut Command, &mut ClientContext)) {
        let (shared, machines) = (&mut self.shared, &mut self.machines[..]);
        let before = shared.switch_to(shared.command_instances[id.0]);
        let mut context = ClientContext { shared, machines };
        act(&mut self.commands[id.0], &mut context);
        self.shared.switch_to(before);
    }

    /// Adds a machine to the instance that was created last. Starts no agent.
    pub fn add_machine(&mut self) -> Node {
        let instance = InstanceIndex(self.instances.len() - 1);
        self.instances[instance.0].0.end += 1;
        let (node, shared) = (self.machines.len(), &mut self.shared);
        let machine = Machine::new(node, shared);
        shared.network.add_machine(node, machine.address.ip());
        shared.timeline.node_instances.push(instance);
        self.machines.push(machine);
        node
    }

    /// Starts the machine's agent from its state directory, unless it runs already.
    pub fn start(&mut self, node: Node) {
        if self.is_running(node) {
            return;
        }
        let _span = self.log_span(node);
        tracing::debug!("the agent starts");
        self.with_instance_of(node, |sim| {
            let address =
                |seed: Node| Address::Named(node_name(seed), sim.machines[seed].address.port());
            let clone = sim.clones.machines.get(&node).cloned();
            let (name, instance) = clone.unwrap_or((node_name(node), sim.current_instance()));
            let nodes = sim.instances[instance.0].0.clone();
            let seeds = nodes.take(sim.config().seed_nodes).map(address).collect();
            sim.machines[node].start_agent(&mut sim.shared, name, seeds)
        });
    }

    /// The time since the simulation began.
    pub fn now(&self) -> Time {
        self.shared.now()
    }

    /// A hash of every frame sent so far and its time. A replay gives the same digest.
    pub fn digest(&self) -> String {
        self.shared.trace.digest()
    }

    /// Lets time pass.
    pub fn run_for(&mut self, time: Duration) -> SimResult {
        let end = self.now() + time;
        while self.shared.violation.is_none()
            && let Some(event) = self.shared.events.advance(end)
        {
            self.handle(event);
            self.deliver_arrivals();
        }
        self.shared.violation.clone().map_or(Ok(()), Err)
    }

    /// Lets time pass until `is_done` is true, and returns how long that took. Fails after `limit`, with
    /// `what` in the message.
    pub fn run_until(
        &mut self,
        limit: Duration,
        what: &str,
        mut is_done: impl FnMut(&Self) -> bool,
    ) -> SimResult<Duration> {
        self.run_while(limit, |sim| {
            (!is_done(sim)).then(|| format!("no sign that {what}"))
        })
    }

    /// Lets time pass while `obstacle` returns a reason to wait. Fails with that reason after `limit`.
    pub(crate) fn run_while(
        &mut self,
        limit: Duration,
        mut obstacle: impl FnMut(&Self) -> Option<String>,
    ) -> SimResult<Duration> {
        let start = self.now();
        while let Some(obstacle) = obstacle(self) {
            let waited = self.now() - start;
            Invariant::Recovery
                .require(waited < limit, || format!("after {limit:?}, {obstacle}"))?;
            let interval = (waited / 16).clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL);
            self.run_for(interval.min(limit - waited))?;
        }
        Ok(self.now() - start)
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Network(event) => self.shared.network.handle(&mut self.shared.events, event),
            Event::Machine(node, machine::Event::PowerOff) => {
                self.crash(node);
                let events = &mut self.shared.events;
                events.schedule_machine(events.now() + REBOOT_TIME, node, machine::Event::PowerOn);
            }
            Event::Machine(node, machine::Event::PowerOn) => self.start(node),
            Event::Machine(node, event) => {
                let _span = self.log_span(node);
                self.with_instance_of(node, |sim| {
                    // A clone, which runs on a copy of another machine's disk, is not checked. Its log lists
                    // running jobs, but its machine has no cores.
                    if sim.machines[node].handle(&mut sim.shared, event)
                        && !sim.clones.machines.contains_key(&node)
                    {
                        sim.check_agent(node);
                    }
                });
            }
            Event::Client(id, event) => {
                let seconds = self.now().as_secs_f64();
                let _span = tracing::error_span!("", "{seconds:.6} command {}", id.0).entered();
                self.with_client(id, |command, context| command.handle(context, event));
            }
        }
    }

    /// Checks an agent of the current instance after its turn.
    fn check_agent(&mut self, node: Node) {
        let (_, agent_checker) = &mut self.instances[self.shared.instance.0];
        let result = agent_checker.check(&self.machines, node, &self.shared.config);
        let result = result.and(self.check_clones(node));
        let (now, shared) = (self.now(), &mut self.shared);
        let timeline = &mut shared.timeline;
        let observed = timeline.observe_agent(now, &self.machines, node, &shared.checker);
        shared.record_result(result.and(observed));
    }

    /// Moves what the network has delivered into the agents' inboxes.
    fn deliver_arrivals(&mut self) {
        while let Some((node, arrival)) = self.shared.network.poll_arrival() {
            self.machines[node].receive(&mut self.shared.events, arrival);
        }
    }

    /// Labels log lines with the virtual time and the node, until the guard is dropped.
    fn log_span(&self, node: Node) -> tracing::span::EnteredSpan {
        tracing::error_span!("", "{:.6} n{node}", self.now().as_secs_f64()).entered()
    }

    fn log(&self, what: std::fmt::Arguments) {
        let seconds = self.now().as_secs_f64();
        tracing::info!("{seconds:.6} {:.MAX_LOG_CHARS$}", what.to_string());
    }
}
