//! The warnings of `config check` about settings that are valid, but may not do what their author expects.

use std::collections::BTreeMap;

use banyan_api::view::NodeInfo;
use banyan_sched::{GPU, HostSet, Partition, PreemptionMode, QosInfo, Rules, SHARD, hostlist};

/// What whoever chooses the mode `suspend` must know.
pub const SUSPENSION_KEEPS_MEMORY: &str = "a suspended job keeps its memory, and by default a job holds node \
    memory × its cores / node cores; so suspension makes room only if jobs ask for less with --mem or --mem-per-cpu";

/// The warnings for `rules`. `nodes` and `qos` are those of the instance, if one answers.
pub(super) fn warnings(rules: &Rules, nodes: &[NodeInfo], qos: &[QosInfo]) -> Vec<String> {
    let (mut warnings, mut suspended) = (Vec::new(), Vec::new());
    for partition in &rules.partitions {
        let (name, mode) = (&partition.name, partition.preemption.mode);
        let preempts =
            |other: &Partition| other.tier > partition.tier && share_nodes(partition, other);
        if mode.is_some_and(|mode| mode != PreemptionMode::Off)
            && !rules.partitions.iter().any(preempts)
        {
            warnings.push(format!(
                "partition {name:?} has a preempt mode, but no partition of a higher tier shares its nodes; only a QOS can preempt its jobs"
            ));
        }
        if mode == Some(PreemptionMode::Suspend) {
            suspended.push(format!("partition {name:?}"));
        }
    }
    let suspends = |qos: &&QosInfo| qos.preemption.mode == Some(PreemptionMode::Suspend);
    suspended.extend(
        qos.iter()
            .filter(suspends)
            .map(|qos| format!("QOS {:?}", qos.name)),
    );
    if !suspended.is_empty() {
        let owners = suspended.join(", ");
        warnings.push(format!(
            "the jobs of {owners} are preempted by suspension: {SUSPENSION_KEEPS_MEMORY}"
        ));
    }
    warnings.extend(shard_warnings(rules, nodes));
    warnings
}

fn names(set: &HostSet) -> Vec<String> {
    hostlist::expand(&String::from(set.clone())).unwrap_or_default()
}

fn share_nodes(one: &Partition, other: &Partition) -> bool {
    match (&one.nodes, &other.nodes) {
        (Some(one), Some(other)) => names(one).iter().any(|name| other.contains(name)),
        _ => true,
    }
}

/// The count of a generic resource that the rules give each node.
fn configured_counts(rules: &Rules, resource: &str) -> BTreeMap<String, u64> {
    let mut counts = BTreeMap::new();
    for rule in &rules.nodes {
        if let Some(gres) = rule.gres.iter().find(|gres| gres.name == resource) {
            counts.extend(
                names(&rule.names)
                    .into_iter()
                    .map(|name| (name, gres.count)),
            );
        }
    }
    counts
}

fn shard_warnings(rules: &Rules, nodes: &[NodeInfo]) -> Vec<String> {
    let mut gpus = BTreeMap::from_iter(
        nodes
            .iter()
            .map(|node| (node.name.clone(), u64::from(node.gpus))),
    );
    gpus.extend(configured_counts(rules, GPU));
    let (shards, mut faults) = (
        configured_counts(rules, SHARD),
        BTreeMap::<_, Vec<_>>::new(),
    );
    for (name, &count) in shards.iter().filter(|&(_, &count)| count > 0) {
        let fault = match gpus.get(name) {
            None | Some(0) => {
                "shards divide a node's GPUs, but no GPU is configured or known".to_owned()
            }
            Some(gpus) if count % gpus != 0 => {
                format!("{count} shards do not divide evenly among {gpus} GPUs")
            }
            Some(_) => continue,
        };
        faults.entry(fault).or_default().push(name.as_str());
    }
    let line = |(fault, mut names): (String, Vec<&str>)| {
        names.sort_by(|one, other| hostlist::natural_order(one, other));
        format!("{fault} on {}", hostlist::fold(names))
    };
    faults.into_iter().map(line).collect()
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use crate::config::Config;

    fn warnings(text: &str) -> Vec<String> {
        let config = Config::parse(text, Path::new("file")).unwrap();
        super::warnings(&config.settings.rules, &[], &[])
    }

    #[test]
    fn a_mode_needs_a_higher_tier_on_the_same_nodes() {
        let with = |other: &str| {
            warnings(&format!("partition = [{{name = 'a', nodes = 'n[1-2]', preempt = 'cancel'}}, {{name = 'b', {other}}}]")).len()
        };
        let others = [
            "tier = 1",
            "tier = 1, nodes = 'n2'",
            "tier = 1, nodes = 'n3'",
            "tier = 0",
        ];
        assert_eq!(others.map(with), [0, 0, 1, 1]);
    }

    #[test]
    fn shards_must_divide_the_gpus_of_any_rule() {
        let text = "node = [{names = 'n[1-4]', gres = 'shard:8'}, {names = 'n1', gpus = 2}, {names = 'n2', gpus = 3}]";
        let expected = [
            "8 shards do not divide evenly among 3 GPUs on n2",
            "shards divide a node's GPUs, but no GPU is configured or known on n[3-4]",
        ];
        assert_eq!(warnings(text), expected);
    }
}
