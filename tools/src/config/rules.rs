//! Reading the tables of the configuration file, which hold the scheduling rules.

use banyan_base::cbor;
use banyan_jobspec::gres;
use banyan_sched::{
    GPU, Gres, HostSet, MAX_ACTIVE_JOBS, MAX_CORES, MAX_PARTITIONS, MAX_PER_NODE, NodeRule,
    NodeSelection, Partition, Policy, Rules, Switch, hostlist, is_feature_name, units,
};

use super::accounting::{self, PRIORITY_KEYS};
use super::entry::{ConfigError, Entry, Section};
use super::{preemption, switches};
use crate::cli;

/// The names of the file's tables.
pub const TABLES: [&str; 5] = ["sched", "partition", "node", "switch", "licenses"];
/// The keys under `[sched]`, besides [`PRIORITY_KEYS`].
pub const SCHED_KEYS: [&str; 10] = [
    "policy",
    "backfill_slots",
    "max_switch_wait",
    "selection",
    "size_priority",
    "max_user_jobs",
    "max_user_running",
    "kill_grace",
    "retention",
    "reserved_memory",
];
/// The name that `backfill_slots` had in release 0.1.
pub const OLD_SLOTS_KEY: &str = "reservations";
const PARTITION_KEYS: [&str; 8] = [
    "name",
    "nodes",
    "default",
    "default_time",
    "max_time",
    "default_nodes",
    "max_nodes",
    "priority",
];
const NODE_KEYS: [&str; 9] = [
    "names",
    "cores",
    "threads_per_core",
    "memory",
    "reserved_memory",
    "gpus",
    "gres",
    "features",
    "weight",
];
const POLICIES: [(&str, Policy); 4] = [
    ("fcfs", Policy::Fcfs),
    ("easy", Policy::Easy),
    ("conservative", Policy::Conservative),
    ("hybrid", Policy::Hybrid),
];
const SELECTIONS: [(&str, NodeSelection); 3] = [
    ("first_fit", NodeSelection::FirstFit),
    ("best_fit", NodeSelection::BestFit),
    ("least_loaded", NodeSelection::LeastLoaded),
];

/// The encoded rules must fit in one log entry.
const MAX_RULE_BYTES: usize = 512 << 10;
/// Limits the total number of hosts that the rules name, because every voter keeps the hostlists expanded in
/// memory.
const MAX_NAMED_HOSTS: usize = 1_000_000;
const MAX_THREADS_PER_CORE: u32 = 64;

/// Builds the [`Rules`]: call [`Self::read`] for each table of the file, and then [`Self::finish`].
pub struct RulesBuilder {
    rules: Rules,
    named_hosts: usize,
}

impl Default for RulesBuilder {
    fn default() -> Self {
        let mut rules = Rules::default();
        rules.partitions.clear();
        Self {
            rules,
            named_hosts: 0,
        }
    }
}

impl RulesBuilder {
    /// Reads an entry whose key is one of [`TABLES`].
    pub fn read(&mut self, table: &Entry) -> Result<(), ConfigError> {
        match table.key {
            "sched" => self.sched(&table.section()?)?,
            "licenses" => self.licenses(&table.section()?)?,
            key => {
                let sections = table.sections()?;
                for section in &sections {
                    match key {
                        "partition" => self.partition(section)?,
                        "node" => self.node(section)?,
                        _ => self.switch(section)?,
                    }
                }
                if key == "switch" {
                    switches::link(&mut self.rules.switches, &sections)?;
                    self.rules.check().map_err(|fault| table.error(fault))?;
                }
            }
        }
        match cbor::encoded_size(&self.rules) {
            ..=MAX_RULE_BYTES => Ok(()),
            _ => Err(table.error(format!(
                "the tables take more than {MAX_RULE_BYTES} bytes; join those that are alike with hostlists"
            ))),
        }
    }

    /// Returns the rules, with the default partition if the file has defined none.
    pub fn finish(mut self) -> Rules {
        if self.rules.partitions.is_empty() {
            self.rules.partitions = Rules::default().partitions;
        }
        self.rules
    }

    fn sched(&mut self, section: &Section) -> Result<(), ConfigError> {
        let rules = &mut self.rules;
        for entry in &section.entries {
            let jobs = || entry.number(1..=MAX_ACTIVE_JOBS as u32);
            match entry.key {
                "policy" => {
                    rules.policy = entry.scalar(|text| cli::parse_choice(text, &POLICIES))?
                }
                OLD_SLOTS_KEY if section.get("backfill_slots").is_some() => {
                    return Err(entry.error(
                        "reservations is the old name of backfill_slots; keep only backfill_slots",
                    ));
                }
                "backfill_slots" | OLD_SLOTS_KEY => rules.backfill_slots = jobs()?,
                "max_switch_wait" => rules.max_switch_wait = entry.scalar(units::parse_duration)?,
                "selection" => {
                    rules.selection = entry.scalar(|text| cli::parse_choice(text, &SELECTIONS))?
                }
                "size_priority" => rules.size_priority = entry.number(i32::MIN..=i32::MAX)?,
                "max_user_jobs" => rules.max_user_jobs = jobs()?,
                "max_user_running" => rules.max_user_running = Some(jobs()?),
                "kill_grace" => rules.kill_grace = entry.scalar(units::parse_duration)?,
                "retention" => rules.retention = entry.scalar(cli::parse_timeout)?,
                "reserved_memory" => {
                    rules.reserved_memory = entry.scalar(units::parse_mebibytes)?
                }
                key if PRIORITY_KEYS.contains(&key) => {}
                _ => return Err(entry.unknown_key(&[&SCHED_KEYS[..], &PRIORITY_KEYS].concat())),
            }
        }
        rules.priority = accounting::read_priority(section)?;
        if rules.max_user_running > Some(rules.max_user_jobs) {
            let limit = rules.max_user_jobs;
            let message = format!("max_user_running is more than max_user_jobs, which is {limit}");
            return Err(section.error("max_user_running", message));
        }
        Ok(())
    }

    fn licenses(&mut self, section: &Section) -> Result<(), ConfigError> {
        for entry in &section.entries {
            let name = gres::parse_name(entry.key).map_err(|error| entry.error(error))?;
            let count = entry.number(0..=u32::MAX.into())?;
            self.rules.licenses.insert(name, count);
        }
        Ok(())
    }

    fn partition(&mut self, section: &Section) -> Result<(), ConfigError> {
        let mut new = Partition::default();
        for entry in &section.entries {
            let nodes = || entry.number(1..=hostlist::MAX_HOSTS as u32);
            match entry.key {
                "name" => new.name = entry.scalar(gres::parse_name)?,
                // As in Slurm, "ALL" means every node.
                "nodes" if entry.list(cli::parse_hostlist)? == "ALL" => {}
                "nodes" => new.nodes = Some(self.hosts(entry)?),
                "default" => new.is_default = entry.scalar(cli::parse_bool)?,
                "default_time" => new.default_time = entry.scalar(units::parse_time_limit)?,
                "max_time" => new.max_time = entry.scalar(units::parse_time_limit)?,
                "default_nodes" => new.default_nodes = Some(nodes()?),
                "max_nodes" => new.max_nodes = Some(nodes()?),
                "priority" => new.priority = entry.number(i32::MIN..=i32::MAX)?,
                key if accounting::PARTITION_KEYS.contains(&key) => {}
                key if preemption::PARTITION_KEYS.contains(&key) => {}
                _ => {
                    let known = [
                        &PARTITION_KEYS[..],
                        &accounting::PARTITION_KEYS,
                        &preemption::PARTITION_KEYS,
                    ]
                    .concat();
                    return Err(entry.unknown_key(&known));
                }
            }
        }
        preemption::read_partition(section, &mut new)?;
        new.accounting = accounting::read_partition(section)?;
        section.require("name")?;
        self.check_partition(&new, section)?;
        self.rules.partitions.push(new);
        Ok(())
    }

    fn check_partition(&self, new: &Partition, section: &Section) -> Result<(), ConfigError> {
        let earlier = &self.rules.partitions;
        let (key, message) = if earlier.len() == MAX_PARTITIONS {
            let message = format!("there are at most {MAX_PARTITIONS} partitions");
            ("name", message)
        } else if earlier.iter().any(|other| other.name == new.name) {
            let message = format!("there is a partition {:?} already", new.name);
            ("name", message)
        } else if new.is_default
            && let Some(other) = earlier.iter().find(|other| other.is_default)
        {
            let message = format!("{:?} is the default partition already", other.name);
            ("default", message)
        } else if let Some(limit) = new.max_time
            && section.get("default_time").is_some()
            && new.default_time.is_none_or(|time| time > limit)
        {
            let limit = units::format_duration(limit);
            let message = format!("default_time is longer than max_time, which is {limit}");
            ("default_time", message)
        } else if let Some(limit) = new.max_nodes
            && new.default_nodes > Some(limit)
        {
            let message = format!("default_nodes is more than max_nodes, which is {limit}");
            ("default_nodes", message)
        } else {
            return Ok(());
        };
        Err(section.error(key, message))
    }

    fn node(&mut self, section: &Section) -> Result<(), ConfigError> {
        let mut new = NodeRule::default();
        for entry in &section.entries {
            let memory = || entry.scalar(units::parse_mebibytes).map(Some);
            match entry.key {
                "names" => new.names = self.hosts(entry)?,
                "cores" => new.cores = Some(entry.number(0..=MAX_CORES)?),
                "threads_per_core" => {
                    new.threads_per_core = Some(entry.number(1..=MAX_THREADS_PER_CORE)?)
                }
                "memory" => new.memory = memory()?,
                "reserved_memory" => new.reserved_memory = memory()?,
                "gpus" => {
                    entry.scalar(|text| add_gres(&mut new.gres, vec![gres::parse_gpus(text)?]))?
                }
                "gres" => entry.list(|text| add_gres(&mut new.gres, gres::parse(text)?))?,
                "features" => new.features = entry.list(features)?,
                "weight" => new.weight = Some(entry.number(0..=u32::MAX)?),
                _ => return Err(entry.unknown_key(&NODE_KEYS)),
            }
        }
        section.require("names")?;
        if new.memory.is_some() && new.reserved_memory >= new.memory {
            let message = "reserved_memory leaves none of the nodes' memory for jobs";
            return Err(section.error("reserved_memory", message));
        }
        self.rules.nodes.push(new);
        Ok(())
    }

    fn switch(&mut self, section: &Section) -> Result<(), ConfigError> {
        let mut new = Switch::default();
        for entry in &section.entries {
            match entry.key {
                "name" => new.name = entry.scalar(gres::parse_name)?,
                "nodes" => new.nodes = self.hosts(entry)?,
                "switches" => {}
                _ => return Err(entry.unknown_key(&["name", "nodes", "switches"])),
            }
        }
        section.require("name")?;
        if section.get("nodes").or(section.get("switches")).is_none() {
            return Err(section.error("nodes", "this [[switch]] needs nodes or switches"));
        }
        let earlier = &self.rules.switches;
        if earlier.iter().any(|other| other.name == new.name) {
            let message = format!("there is a switch {:?} already", new.name);
            return Err(section.error("name", message));
        }
        self.rules.switches.push(new);
        Ok(())
    }

    fn hosts(&mut self, entry: &Entry) -> Result<HostSet, ConfigError> {
        let list = entry.list(cli::parse_hostlist)?;
        let names = hostlist::expand(&list).map_err(|error| entry.bad_value(error))?;
        // A name that no node can have, as in "n1;n2", would quietly match nothing.
        for name in &names {
            hostlist::check_path(name).map_err(|error| entry.bad_value(error))?;
        }
        self.named_hosts += names.len();
        if self.named_hosts > MAX_NAMED_HOSTS {
            let message = format!("the file names more than {MAX_NAMED_HOSTS} hosts in all");
            return Err(entry.error(message));
        }
        list.try_into().map_err(|error| entry.bad_value(error))
    }
}

fn add_gres(gres: &mut Vec<Gres>, more: Vec<Gres>) -> Result<(), String> {
    for new in more {
        if gres.iter().any(|other| other.name == new.name) {
            let name = new.name;
            return Err(format!(
                "{name:?} comes twice, but a node has one kind of it"
            ));
        }
        if new.name == GPU && new.count > MAX_PER_NODE.into() {
            return Err(format!("a node has at most {MAX_PER_NODE} GPUs"));
        }
        gres.push(new);
    }
    Ok(())
}

fn features(list: &str) -> Result<Vec<String>, String> {
    let check = |name: &str| match is_feature_name(name) {
        true => Ok(name.to_owned()),
        false => Err(format!(
            "{name:?} is not a feature's name, of letters, digits and any of _-.=:+"
        )),
    };
    gres::split_list(list).map(check).collect()
}
