//! The fields that `sinfo` prints, for both `-o` and `-O`.

use std::rc::Rc;

use banyan_api::view::PartitionInfo;
use banyan_sched::hostlist;

use self::Grouping::{Merged, OfPartition, Splits, Summed};
use super::format::{Field, field};
use super::node::{Node, partition_state};
use super::preemption;
use super::values::{NOT_APPLICABLE, NULL, Value};

/// One line of `sinfo`: nodes that are alike in all that the format shows.
pub struct Group {
    /// The nodes' partition. If the format shows nothing of partitions, it is the first one.
    pub partition: Rc<PartitionInfo>,
    /// The position of that partition in the configuration.
    pub position: usize,
    /// The nodes. There are none in the line of a partition that has no selected node.
    pub nodes: Vec<Rc<Node>>,
}

/// How a field decides which nodes share a line.
#[derive(Clone, Copy, PartialEq)]
pub enum Grouping {
    /// It describes the partition. Different values get different lines.
    OfPartition,
    /// It describes a node. Different values get different lines.
    Splits,
    /// Different values get different lines only with `--exact`.
    Merged,
    /// It describes all nodes of the line together.
    Summed,
}

/// The fields. A field for something that Banyan lacks has the value that Slurm prints when it is not set.
#[rustfmt::skip]
pub const NODE_FIELDS: &[Field<Group, Grouping>] = &[
    field(' ', "AllocMem", "ALLOCMEM", Splits, |group| group.first(|node| node.allocated_memory().into())),
    field('S', "AllocNodes", "ALLOCNODES", Summed, |_| "all".into()),
    field('a', "Available", "AVAIL", OfPartition, |group| partition_state(group.partition.state).into()),
    field('V', "Cluster", "CLUSTER", Summed, |_| NOT_APPLICABLE),
    field(' ', "Comment", "COMMENT", Summed, |_| NULL),
    field('Y', "Cores", "CORES", Merged, |group| group.least(|node| node.cores_per_socket().into())),
    field('c', "CPUs", "CPUS", Merged, |group| group.least(|node| node.info.cores.into())),
    field('O', "CPUsLoad", "CPU_LOAD", Merged, |group| group.range(load)),
    field('C', "CPUsState", "CPUS(A/I/O/T)", Summed, cpu_counts),
    field('L', "DefaultTime", "DEFAULTTIME", OfPartition, |group| Value::duration_or(group.partition.default_time, "n/a")),
    field('d', "Disk", "TMP_DISK", Merged, |group| group.least(Node::tmp_disk)),
    field(' ', "Extra", "EXTRA", Summed, |_| NULL),
    field('f', "Features", "AVAIL_FEATURES", Splits, |group| group.first(|node| Value::or_null(node.features()))),
    field('b', "features_act", "ACTIVE_FEATURES", Splits, |group| group.first(|node| Value::or_null(node.features()))),
    field('e', "FreeMem", "FREE_MEM", Merged, |group| group.range(|node| Value::number_or(node.info.available_memory_mib, "N/A"))),
    field('G', "Gres", "GRES", Splits, |group| group.first(|node| Value::or_null(node.gres()))),
    field(' ', "GresUsed", "GRES_USED", Splits, |group| group.first(|node| Value::or_null(node.gres_used()))),
    field('g', "Groups", "GROUPS", OfPartition, allowed_groups),
    field('B', "MaxCPUsPerNode", "MAX_CPUS_PER_NODE", Summed, |_| "UNLIMITED".into()),
    field('m', "Memory", "MEMORY", Merged, |group| group.least(|node| node.info.memory_mib)),
    field('o', "NodeAddr", "NODE_ADDR", Splits, |group| group.first(|node| node.address().0.into())),
    field('A', "NodeAI", "NODES(A/I)", Summed, |group| joined(&node_counts(group)[..2])),
    field('F', "NodeAIOT", "NODES(A/I/O/T)", Summed, |group| joined(&node_counts(group))),
    field('n', "NodeHost", "HOSTNAMES", Splits, |group| group.first(|node| node.info.name.as_str().into())),
    field('N', "NodeList", "NODELIST", Summed, |group| hostlist::fold(group.nodes.iter().map(|node| &*node.info.name)).into()),
    field('D', "Nodes", "NODES", Summed, |group| group.nodes.len().into()),
    field('h', "OverSubscribe", "OVERSUBSCRIBE", OfPartition, |group| preemption::oversubscribe(group.partition.sharing).into()),
    field('P', "Partition", "PARTITION", OfPartition, |group| format!("{}{}", group.partition.name, if group.partition.is_default { "*" } else { "" }).into()),
    field('R', "PartitionName", "PARTITION", OfPartition, |group| group.partition.name.as_str().into()),
    field(' ', "Port", "PORT", Splits, |group| group.first(|node| node.address().1.into())),
    // For `--sort=#P`.
    field('#', "Position", "POSITION", OfPartition, |group| group.position.into()),
    field('M', "PreemptMode", "PREEMPT_MODE", OfPartition, |group| preemption::mode_name(group.partition.preemption.mode).into()),
    field(' ', "Priority", "PRIO_TIER", OfPartition, |group| u32::from(group.partition.tier).into()),
    field('I', "PriorityJobFactor", "PRIO_JOB_FACTOR", OfPartition, |group| group.partition.priority.into()),
    field('p', "PriorityTier", "PRIO_TIER", OfPartition, |group| u32::from(group.partition.tier).into()),
    field('E', "Reason", "REASON", Splits, |group| group.first(|node| node.info.reason.as_deref().unwrap_or("none").into())),
    field('i', "Reservation", "RESERVATION", Splits, |group| group.nodes.first().and_then(|node| node.reservation()).unwrap_or_default().into()),
    field('r', "Root", "ROOT", Summed, |_| "no".into()),
    field('s', "Size", "JOB_SIZE", OfPartition, job_size),
    field('z', "SocketCoreThread", "S:C:T", Merged, sockets_cores_threads),
    field('X', "Sockets", "SOCKETS", Merged, |group| group.least(|node| node.sockets().into())),
    field('t', "StateCompact", "STATE", Splits, |group| group.first(|node| Value::ranked(node.state_rank(), node.state(true)))),
    field(' ', "StateComplete", "STATECOMPLETE", Splits, |group| group.first(|node| node.complete_state().to_lowercase().into())),
    field('T', "StateLong", "STATE", Splits, |group| group.first(|node| Value::ranked(node.state_rank(), node.state(false)))),
    field('Z', "Threads", "THREADS", Merged, |group| group.least(|node| node.info.threads_per_core.into())),
    field('l', "Time", "TIMELIMIT", OfPartition, |group| Value::duration_or(group.partition.max_time, "infinite")),
    field('H', "TimeStamp", "TIMESTAMP", Splits, |group| group.first(|node| Value::time_or(node.reason_time, "Unknown"))),
    field('u', "User", "USER", Splits, |group| group.first(|node| node.reason_user.as_deref().unwrap_or("Unknown").into())),
    field('U', "UserLong", "USER", Splits, |group| group.first(user_with_uid)),
    field('v', "Version", "VERSION", Summed, |_| crate::slurm::VERSION.into()),
    field('w', "Weight", "WEIGHT", Merged, |group| group.least(|node| node.info.weight.into())),
];

impl Group {
    fn first(&self, value: fn(&Node) -> Value) -> Value<'_> {
        self.nodes.first().map_or("n/a".into(), |node| value(node))
    }

    /// The lowest number of any node, and `+` if others have more.
    fn least(&self, number: fn(&Node) -> u64) -> Value<'_> {
        let numbers = || self.nodes.iter().map(|node| number(node));
        let least = numbers().min().unwrap_or(0);
        let mark = if numbers().any(|other| other > least) {
            "+"
        } else {
            ""
        };
        Value::ranked(least, format!("{least}{mark}"))
    }

    /// The lowest value, and the highest if that differs.
    fn range(&self, value: fn(&Node) -> Value) -> Value<'_> {
        let values = || self.nodes.iter().map(|node| value(node));
        match values()
            .min_by(Value::compare)
            .zip(values().max_by(Value::compare))
        {
            Some((mut lowest, highest)) => {
                if lowest.text != highest.text {
                    lowest.text = format!("{lowest}-{highest}").into();
                }
                lowest
            }
            None => NOT_APPLICABLE,
        }
    }
}

/// The load average.
pub fn load(node: &Node) -> Value<'_> {
    let value = |load: f64| Value::ranked((load * 100.0) as i64, format!("{load:.2}"));
    node.info.load.map_or(NOT_APPLICABLE, value)
}

fn joined(counts: &[u64]) -> Value<'static> {
    Vec::from_iter(counts.iter().map(u64::to_string))
        .join("/")
        .into()
}

/// How many nodes are allocated, idle and neither, and their total.
fn node_counts(group: &Group) -> [u64; 4] {
    let count = |is_counted: fn(&Node) -> bool| {
        group.nodes.iter().filter(|node| is_counted(node)).count() as u64
    };
    let (busy, total) = (count(Node::is_busy), group.nodes.len() as u64);
    let idle = count(|node| node.is_in_service() && !node.is_busy());
    [busy, idle, total - busy - idle, total]
}

fn cpu_counts(group: &Group) -> Value<'_> {
    let mut counts = [0; 4];
    for node in &group.nodes {
        counts[0] += u64::from(node.allocated_cpus());
        counts[if node.is_in_service() { 1 } else { 2 }] += u64::from(node.info.free_cores);
        counts[3] += u64::from(node.info.cores);
    }
    joined(&counts)
}

fn allowed_groups(group: &Group) -> Value<'_> {
    let groups = group.partition.accounting.groups.iter();
    match Vec::from_iter(groups.map(|allowed| &*allowed.name)) {
        names if names.is_empty() => "all".into(),
        names => names.join(",").into(),
    }
}

fn job_size(group: &Group) -> Value<'_> {
    match group.partition.max_nodes {
        Some(1) => "1".into(),
        Some(most) => format!("1-{most}").into(),
        None => "1-infinite".into(),
    }
}

fn sockets_cores_threads(group: &Group) -> Value<'_> {
    let sockets = group.least(|node| node.sockets().into());
    let cores = group.least(|node| node.cores_per_socket().into());
    let threads = group.least(|node| node.info.threads_per_core.into());
    format!("{sockets}:{cores}:{threads}").into()
}

fn user_with_uid(node: &Node) -> Value<'_> {
    let name = node.reason_user.as_deref();
    match name.map(nix::unistd::User::from_name) {
        Some(Ok(Some(user))) => format!("{}({})", user.name, user.uid).into(),
        _ => name.unwrap_or("Unknown").into(),
    }
}
