//! The simulated instances, and the passing of their time.

mod commands;
mod copies;
mod family;
mod faults;
mod room;
mod views;

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use banyan_node::core::Settings;
use banyan_overlay::PageCache;
use banyan_overlay::net::Address;

use self::copies::Copies;
pub use self::copies::Image;
use crate::agenda::{Agenda, Event, millis};
use crate::check::{Cores, Ledger, Timeline, Watch};
use crate::client::{Command, Surroundings};
use crate::machine::{self, Machine, REBOOT_TIME};
use crate::network::Network;
use crate::trace::Trace;
use crate::{ADMINISTRATOR, Invariant, Node, Sabotage, Time, Uid, Verdict, Violation, name_of};

/// A condition that is awaited is looked at this often at first, and then ever less often.
const MIN_POLL_INTERVAL: Duration = millis(2);
const MAX_POLL_INTERVAL: Duration = millis(100);
/// A line of the log is cut here, as a command may carry a large value.
const MAX_NOTE_CHARS: usize = 600;

/// What a simulated instance is made of.
#[derive(Clone, Debug)]
pub struct Config {
    /// How many machines there are at first.
    pub nodes: usize,
    /// How many of the first of them make the `--join` list.
    pub seeds: usize,
    /// The cores of each.
    pub cores: u32,
    /// The instance's settings.
    pub settings: Settings,
    /// How long each hook takes, if the nodes have hooks.
    pub hook_time: Option<Duration>,
    /// How far a machine's clock may run fast or slow, in parts per million.
    pub max_drift_ppm: u16,
    /// After how many bytes of entries a log is compacted, if sooner than in production.
    pub compaction_bytes: Option<u64>,
    /// What an agent that holds the log spends on each change of a job's state, beside its frames.
    pub change_cost: Duration,
    /// What is broken on purpose, to show that a check can fail.
    pub sabotage: Sabotage,
    /// The seed of all random choices.
    pub seed: u64,
}

impl Config {
    /// That many nodes of four cores, with the default settings but for `fanout`.
    pub fn new(nodes: usize, fanout: u32) -> Self {
        let settings = Settings {
            fanout,
            ..Settings::default()
        };
        Self {
            nodes,
            seeds: nodes.min(3),
            cores: 4,
            settings,
            hook_time: None,
            max_drift_ppm: 100,
            compaction_bytes: None,
            change_cost: Duration::ZERO,
            sabotage: Sabotage::None,
            seed: 0,
        }
    }
}

/// What every machine and client acts upon.
pub(crate) struct Shared {
    /// The instance that is in view, whose `config` and `ledger` these are.
    site: Site,
    /// Those of the others.
    aside: BTreeMap<Site, (Config, Ledger)>,
    /// The instance of each command.
    pub homes: Vec<Site>,
    /// Who gives the next command.
    pub user: Uid,
    pub cores: Cores,
    pub config: Config,
    pub agenda: Agenda,
    pub network: Network,
    pub trace: Trace,
    pub ledger: Ledger,
    pub timeline: Timeline,
    pub pages: PageCache,
    /// The file system of output files.
    pub files: crate::SharedFiles,
    pub origin: Instant,
    pub rng: fastrand::Rng,
    violation: Option<Violation>,
}

/// An instance, by the order in which they were made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Site(pub usize);

impl Shared {
    /// Brings an instance into view, and gives the one that was.
    fn enter(&mut self, site: Site) -> Site {
        if let Some((config, ledger)) = self.aside.remove(&site) {
            let left = (
                std::mem::replace(&mut self.config, config),
                std::mem::replace(&mut self.ledger, ledger),
            );
            self.aside.insert(self.site, left);
        }
        std::mem::replace(&mut self.site, site)
    }

    pub fn ledger_of(&mut self, site: Site) -> &mut Ledger {
        self.aside
            .get_mut(&site)
            .map_or(&mut self.ledger, |(_, ledger)| ledger)
    }

    /// Ends the run if `verdict` is a violation.
    pub fn judge(&mut self, verdict: Verdict) {
        if self.violation.is_none() {
            self.violation = verdict.err();
        }
    }
}

/// Machines, their network and their users, in virtual time.
///
/// Commands and views are of one instance, which is the first unless [`Net::at`] has chosen another.
/// Whatever lets time pass also checks the [`Invariant`]s, and stops at the first that is broken.
pub struct Net {
    pub(crate) shared: Shared,
    pub(crate) machines: Vec<Machine>,
    pub(crate) commands: Vec<Command>,
    pub(crate) copies: Copies,
    /// The machines of each instance, and what is known of its agents.
    sites: Vec<(Range<Node>, Watch)>,
}

impl Net {
    /// Machines on which nothing runs yet.
    pub fn new(config: Config) -> Self {
        let mut rng = fastrand::Rng::with_seed(config.seed);
        let (nodes, ledger) = (config.nodes, Ledger::new(Site(0), &config.settings));
        let mut timeline = Timeline::default();
        timeline.add_instance(config.settings.node_grace);
        let shared = Shared {
            site: Site(0),
            aside: BTreeMap::new(),
            homes: Vec::new(),
            user: ADMINISTRATOR,
            cores: Cores::default(),
            config,
            agenda: Agenda::default(),
            network: Network::new(rng.fork()),
            trace: Trace::default(),
            ledger,
            timeline,
            pages: PageCache::default(),
            files: Default::default(),
            origin: Instant::now(),
            rng,
            violation: None,
        };
        let mut net = Self {
            shared,
            machines: Vec::new(),
            commands: Vec::new(),
            copies: Copies::default(),
            sites: vec![(0..0, Watch::default())],
        };
        for _ in 0..nodes {
            net.add_machine();
        }
        net
    }

    /// An instance of `nodes` nodes that has started and settled.
    pub fn booted(nodes: usize, fanout: u32) -> Verdict<Self> {
        Self::booted_with(Config::new(nodes, fanout))
    }

    /// An instance that has started and settled.
    pub fn booted_with(config: Config) -> Verdict<Self> {
        let mut net = Self::new(config);
        net.all().for_each(|node| net.start(node));
        net.settle()?;
        Ok(net)
    }

    /// The machines of one more instance, on which nothing runs yet. It comes into view.
    pub fn add_site(&mut self, config: Config) -> Site {
        let (site, first, nodes) = (Site(self.sites.len()), self.machines.len(), config.nodes);
        self.sites.push((first..first, Watch::default()));
        let ledger = Ledger::new(site, &config.settings);
        self.shared
            .timeline
            .add_instance(config.settings.node_grace);
        self.shared.aside.insert(site, (config, ledger));
        self.shared.enter(site);
        (0..nodes).for_each(|_| _ = self.add_machine());
        site
    }

    /// Brings an instance into view.
    pub fn at(&mut self, site: Site) -> &mut Self {
        self.shared.enter(site);
        self
    }

    /// The instance that is in view.
    pub fn site(&self) -> Site {
        self.shared.site
    }

    /// Acts with the machine's instance in view.
    fn with_site_of<T>(&mut self, node: Node, act: impl FnOnce(&mut Self) -> T) -> T {
        let site = self.sites.partition_point(|(nodes, _)| nodes.end <= node);
        let before = self.shared.enter(Site(site));
        let result = act(self);
        self.shared.enter(before);
        result
    }

    /// One more machine for the last instance, on which nothing runs yet.
    pub fn add_machine(&mut self) -> Node {
        self.sites.last_mut().expect("there is an instance").0.end += 1;
        let (node, shared) = (self.machines.len(), &mut self.shared);
        let machine = Machine::new(
            node,
            shared.origin,
            shared.config.max_drift_ppm,
            shared.rng.fork(),
        );
        shared
            .network
            .add_machine(name_of(node), machine.address.ip());
        shared.timeline.add_machine(Site(self.sites.len() - 1));
        self.machines.push(machine);
        node
    }

    /// Starts the machine's agent from its state directory, unless it runs already.
    pub fn start(&mut self, node: Node) {
        if !self.is_running(node) {
            let _span = self.span(node);
            tracing::debug!("the agent starts");
            self.with_site_of(node, |net| {
                let address =
                    |seed: Node| Address::Named(name_of(seed), net.machines[seed].address.port());
                let copy = net.copies.machines.get(&node).cloned();
                let (name, site) = copy.unwrap_or((name_of(node), net.site()));
                let seeds = net.sites[site.0].0.clone().take(net.shared.config.seeds);
                let seeds = seeds.map(address).collect();
                net.machines[node].start_agent(&mut net.shared, name, seeds)
            });
        }
    }

    /// The time since the simulation began.
    pub fn now(&self) -> Time {
        self.shared.agenda.now()
    }

    /// Stands for every frame that has been sent, and when.
    pub fn digest(&self) -> String {
        self.shared.trace.digest()
    }

    /// Lets time pass.
    pub fn run_for(&mut self, time: Duration) -> Verdict {
        let end = self.now() + time;
        while self.shared.violation.is_none()
            && let Some(event) = self.shared.agenda.advance(end)
        {
            self.handle(event);
            self.deliver_arrivals();
        }
        self.shared.violation.clone().map_or(Ok(()), Err)
    }

    /// Lets time pass until `is_done`, and says how long that took. Fails after `limit`.
    pub fn run_until(
        &mut self,
        limit: Duration,
        what: &str,
        mut is_done: impl FnMut(&Self) -> bool,
    ) -> Verdict<Duration> {
        self.run_while(limit, |net| {
            (!is_done(net)).then(|| format!("no sign that {what}"))
        })
    }

    /// Lets time pass for as long as `obstacle` names one. Fails after `limit`.
    pub(crate) fn run_while(
        &mut self,
        limit: Duration,
        mut obstacle: impl FnMut(&Self) -> Option<String>,
    ) -> Verdict<Duration> {
        let start = self.now();
        while let Some(obstacle) = obstacle(self) {
            let waited = self.now() - start;
            Invariant::Recovery
                .require(waited < limit, || format!("after {limit:?}, {obstacle}"))?;
            self.run_for(
                (waited / 16)
                    .clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL)
                    .min(limit - waited),
            )?;
        }
        Ok(self.now() - start)
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Network(event) => self.shared.network.handle(&mut self.shared.agenda, event),
            Event::Machine(node, machine::Event::PowerOff) => {
                self.crash(node);
                let event = Event::Machine(node, machine::Event::PowerOn);
                self.shared.agenda.plan(self.now() + REBOOT_TIME, event);
            }
            Event::Machine(node, machine::Event::PowerOn) => self.start(node),
            Event::Machine(node, event) => {
                let _span = self.span(node);
                self.with_site_of(node, |net| {
                    // A copy has jobs in its log, and no cores.
                    if net.machines[node].handle(&mut net.shared, event)
                        && !net.copies.machines.contains_key(&node)
                    {
                        let (_, watch) = &mut net.sites[net.shared.site.0];
                        let verdict = watch.check(&net.machines, node, &net.shared.config);
                        net.shared.judge(verdict.and(net.check_copies(node)));
                        let Shared {
                            agenda,
                            ledger,
                            timeline,
                            ..
                        } = &mut net.shared;
                        let verdict = timeline.follow(agenda.now(), &net.machines, node, ledger);
                        net.shared.judge(verdict);
                    }
                });
            }
            Event::Client(id, event) => {
                let _span =
                    tracing::error_span!("", "{:.6} command {}", self.now().as_secs_f64(), id.0)
                        .entered();
                let before = self.shared.enter(self.shared.homes[id.0]);
                let mut around = Surroundings {
                    shared: &mut self.shared,
                    machines: &mut self.machines,
                };
                self.commands[id.0].handle(&mut around, event);
                self.shared.enter(before);
            }
        }
    }

    fn deliver_arrivals(&mut self) {
        while let Some((node, arrival)) = self.shared.network.poll_arrival() {
            self.machines[node].receive(&mut self.shared.agenda, arrival);
        }
    }

    /// Marks what is logged with the time and the node.
    fn span(&self, node: Node) -> tracing::span::EnteredSpan {
        tracing::error_span!("", "{:.6} n{node}", self.now().as_secs_f64()).entered()
    }

    fn note(&self, what: std::fmt::Arguments) {
        tracing::info!(
            "{:.6} {:.MAX_NOTE_CHARS$}",
            self.now().as_secs_f64(),
            what.to_string()
        );
    }
}
