//! The commands of `scontrol` that change nodes and partitions.

use banyan_api::Client;
use banyan_api::message::{Change, ShutdownMode};
use banyan_api::settings::Settings;
use banyan_jobspec::gres::parse_name;
use banyan_jobspec::values::{parse_bool, parse_hostlist};
use banyan_sched::{HostSet, NodeRule, Partition, QueueState, hostlist, units};

use super::{Assignment, keyword, partition_accounting, unsupported};
use crate::failure::{Failure, Outcome};
use crate::slurm::queries::cluster::{Cluster, failure_of};
use crate::slurm::queries::preemption;
use crate::slurm::queries::syntax::complain;

/// The hostlist for `nodes`, which may be `ALL`.
async fn hosts(cluster: &Cluster, nodes: &str) -> Outcome<String> {
    if !nodes.eq_ignore_ascii_case("all") {
        return parse_hostlist(nodes).map_err(Failure::new);
    }
    let all = cluster.call(Client::nodes).await?;
    Ok(hostlist::fold(all.iter().map(|node| node.name.as_str())))
}

async fn change(cluster: &Cluster, change: Change) -> Outcome {
    cluster
        .change(change)
        .await
        .map_err(failure_of("slurm_update"))
}

/// Changes the instance's settings as `edit` says.
async fn edit_settings(cluster: &Cluster, edit: impl FnOnce(&mut Settings) -> Outcome) -> Outcome {
    let mut settings = cluster.call(Client::settings).await?;
    edit(&mut settings)?;
    change(cluster, Change::Configure(Box::new(settings))).await
}

/// Runs `update NodeName=`.
pub async fn update_nodes(
    cluster: &Cluster,
    nodes: &str,
    assignments: &[Assignment<'_>],
) -> Outcome {
    const STATES: &[(&str, usize)] = &[
        ("DOWN", 3),
        ("DRAIN", 3),
        ("FAIL", 3),
        ("IDLE", 3),
        ("RESUME", 3),
        ("UNDRAIN", 3),
    ];
    let (mut state, mut reason, mut weight) = (None, None, None);
    for assignment in assignments {
        match keyword(
            assignment.key,
            &[("State", 1), ("Reason", 1), ("Weight", 1)],
        ) {
            Some("State") => {
                state = Some(
                    keyword(assignment.value, STATES).ok_or_else(|| assignment.unsupported())?,
                )
            }
            Some("Reason") => {
                reason = Some(assignment.value.trim_matches('"').to_owned())
                    .filter(|text| !text.is_empty())
            }
            Some(_) => weight = Some(assignment.parse(str::parse::<u32>)?),
            None => return Err(assignment.unsupported()),
        }
    }
    let hosts = hosts(cluster, nodes).await?;
    let names = HostSet::try_from(hosts.clone())?;
    let new_state = match (state, reason) {
        (Some("DOWN" | "DRAIN" | "FAIL"), None) => {
            return Err(complain(
                "You must specify a reason when DOWNING or DRAINING a node. Request denied",
            ));
        }
        (Some("DOWN"), reason) => Some(Change::NodeDown { hosts, reason }),
        (Some("DRAIN" | "FAIL"), reason) => Some(Change::Drain { hosts, reason }),
        (Some(_), _) => Some(Change::Undrain { hosts }),
        (None, Some(_)) => return Err(unsupported("a Reason without a State")),
        (None, None) if weight.is_none() => return Err(complain("No changes specified")),
        (None, None) => None,
    };
    if weight.is_some() {
        let with_weight = |weight| NodeRule {
            names: names.clone(),
            weight,
            ..NodeRule::default()
        };
        let add_rule = |settings: &mut Settings| {
            settings
                .rules
                .nodes
                .retain(|rule| *rule != with_weight(rule.weight));
            settings.rules.nodes.push(with_weight(weight));
            Ok(())
        };
        edit_settings(cluster, add_rule).await?;
    }
    match new_state {
        Some(new_state) => change(cluster, new_state).await,
        None => Ok(()),
    }
}

/// Runs `update PartitionName=` or, with `is_new`, `create PartitionName=`.
pub async fn update_partition(
    cluster: &Cluster,
    name: &str,
    assignments: &[Assignment<'_>],
    is_new: bool,
) -> Outcome {
    let is_state = |assignment: &&Assignment| keyword(assignment.key, &[("State", 2)]).is_some();
    let (states, others): (Vec<_>, Vec<_>) = assignments.iter().partition(is_state);
    let state = states.last().map(|state| {
        match keyword(state.value, &[("UP", 1), ("DOWN", 2), ("DRAIN", 2)]) {
            Some("UP") => Ok(QueueState::Started),
            Some("DOWN") => Ok(QueueState::Stopped),
            Some(_) => Ok(QueueState::Draining),
            None => Err(state.unsupported()),
        }
    });
    let state = state.transpose()?;
    let edit = |settings: &mut Settings| {
        let rules = &mut settings.rules;
        if is_new && rules.partition_index(name).is_some() {
            return Err(Failure::new(format!("there is a partition {name} already")));
        } else if is_new {
            let name = parse_name(name).map_err(Failure::new)?;
            // As in Slurm, a new partition has no nodes unless it is given some.
            let nodes = Some(HostSet::default());
            rules.partitions.push(Partition {
                name,
                nodes,
                ..Partition::default()
            });
        }
        let index = rules.require_partition(name).map_err(Failure::new)?;
        for assignment in &others {
            edit_partition(&mut rules.partitions, index, assignment)?;
        }
        let partition = &rules.partitions[index];
        if exceeds(partition.default_time, partition.max_time)
            || exceeds(partition.default_nodes, partition.max_nodes)
        {
            return Err(Failure::new(format!(
                "the default time or size of partition {name} would exceed its maximum"
            )));
        }
        Ok(())
    };
    if is_new || !others.is_empty() {
        edit_settings(cluster, edit).await?;
    }
    match state {
        Some(state) => {
            change(
                cluster,
                Change::Queue {
                    partitions: vec![name.into()],
                    state,
                },
            )
            .await
        }
        None if assignments.is_empty() && !is_new => Err(complain("No changes specified")),
        None => Ok(()),
    }
}

fn exceeds<T: Ord>(default: Option<T>, most: Option<T>) -> bool {
    most.is_some() && default > most
}

fn edit_partition(partitions: &mut [Partition], index: usize, assignment: &Assignment) -> Outcome {
    const KEYS: &[(&str, usize)] = &[
        ("Default", 7),
        ("DefaultTime", 8),
        ("GraceTime", 5),
        ("MaxNodes", 4),
        ("MaxTime", 4),
        ("Nodes", 5),
        ("OverSubscribe", 5),
        ("PreemptMode", 3),
        ("PriorityJobFactor", 9),
        ("PriorityTier", 9),
    ];
    let is_any = |words: &[&str]| {
        words
            .iter()
            .any(|word| word.eq_ignore_ascii_case(assignment.value))
    };
    let partition = &mut partitions[index];
    let Some(key) = keyword(assignment.key, KEYS) else {
        return partition_accounting::edit(&mut partition.accounting, assignment);
    };
    match key {
        "DefaultTime" if is_any(&["none"]) => partition.default_time = None,
        "DefaultTime" => partition.default_time = assignment.parse(units::parse_time_limit)?,
        "MaxTime" => partition.max_time = assignment.parse(units::parse_time_limit)?,
        "MaxNodes" if is_any(&["unlimited", "infinite"]) => partition.max_nodes = None,
        "MaxNodes" => {
            partition.max_nodes = Some(assignment.parse(str::parse::<std::num::NonZeroU32>)?.get())
        }
        "Nodes" if is_any(&["all"]) => partition.nodes = None,
        "Nodes" => {
            partition.nodes = Some(assignment.parse(|list| HostSet::try_from(list.to_owned()))?)
        }
        "GraceTime" => {
            partition.preemption.grace =
                Some(assignment.parse(units::parse_duration)?).filter(|grace| !grace.is_zero())
        }
        "OverSubscribe" => partition.sharing = assignment.parse(preemption::parse_oversubscribe)?,
        "PreemptMode" => partition.preemption.mode = assignment.parse(preemption::parse_mode)?,
        "PriorityTier" => partition.tier = assignment.parse(str::parse)?,
        "PriorityJobFactor" => partition.priority = assignment.parse(str::parse)?,
        _ => {
            let is_default = assignment.parse(|text| parse_bool(&text.to_ascii_lowercase()))?;
            partitions
                .iter_mut()
                .for_each(|other| other.is_default &= !is_default);
            partitions[index].is_default = is_default;
        }
    }
    Ok(())
}

/// Runs `delete PartitionName=`.
pub async fn delete_partition(cluster: &Cluster, name: &str) -> Outcome {
    let remove = |settings: &mut Settings| {
        let index = settings
            .rules
            .require_partition(name)
            .map_err(Failure::new)?;
        settings.rules.partitions.remove(index);
        Ok(())
    };
    edit_settings(cluster, remove).await
}

/// Runs `delete NodeName=`.
pub async fn delete_nodes(cluster: &Cluster, nodes: &str) -> Outcome {
    let hosts = hosts(cluster, nodes).await?;
    change(cluster, Change::NodeRemove { hosts }).await
}

/// Runs `reboot`. Banyan always drains the nodes first and resumes them afterwards, as `ASAP` and
/// `nextstate=RESUME` ask.
pub async fn reboot(cluster: &Cluster, words: &[&str]) -> Outcome {
    let is_usual = |word: &&str| {
        ["asap", "nextstate=resume"]
            .iter()
            .any(|usual| usual.eq_ignore_ascii_case(word))
    };
    let words = Vec::from_iter(words.iter().copied().filter(|word| !is_usual(word)));
    if let Some(word) = words
        .iter()
        .find(|word| word.contains('=') || word.eq_ignore_ascii_case("force"))
    {
        return Err(unsupported(&format!("reboot {word}")));
    }
    let [nodes] = words[..] else {
        return Err(complain("Missing node list. Specify ALL|<NodeList>"));
    };
    let hosts = hosts(cluster, nodes).await?;
    let max_parallel = hostlist::expand(&hosts)?.len() as u32;
    change(
        cluster,
        Change::Reboot {
            hosts,
            max_parallel,
        },
    )
    .await
}

/// Runs `cancel_reboot`, which also undrains the nodes.
pub async fn cancel_reboot(cluster: &Cluster, nodes: &str) -> Outcome {
    let hosts = hosts(cluster, nodes).await?;
    change(cluster, Change::Undrain { hosts }).await
}

/// Runs `shutdown`. It is refused while jobs run, because they would not outlive it as they do in Slurm.
pub async fn shutdown(cluster: &Cluster) -> Outcome {
    let stop = async |client: &mut Client| client.shutdown(ShutdownMode::Refuse).await;
    cluster.call(stop).await.map(drop)
}
