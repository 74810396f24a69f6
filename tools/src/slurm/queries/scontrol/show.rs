//! `scontrol show`, for everything but jobs and steps.

use std::collections::BTreeMap;

use banyan_api::Client;
use banyan_api::view::PartitionInfo;
use banyan_jobspec::hosts;
use banyan_sched::hostlist;

use super::show_config::show_config;
use super::{Session, keyword, partition_accounting, unsupported};
use crate::console;
use crate::failure::{Context, Failure, Outcome};
use crate::slurm::VERSION;
use crate::slurm::queries::cluster::{Cluster, failure_of};
use crate::slurm::queries::node::{Node, partition_state};
use crate::slurm::queries::node_fields::load;
use crate::slurm::queries::sizes::Tres;
use crate::slurm::queries::syntax::complain;
use crate::slurm::queries::values::{self, Value};
use crate::slurm::queries::{preemption, reservations};

#[rustfmt::skip]
const ENTITIES: &[(&str, usize)] = &[
    ("aliases", 2), ("assoc_mgr", 2), ("bbstat", 2), ("burstbuffer", 2), ("config", 1), ("daemons", 1),
    ("dwstat", 2), ("federations", 1), ("hostnames", 5), ("hostlist", 5), ("hostlistsorted", 9), ("jobs", 1),
    ("jobid", 1), ("licenses", 1), ("nodes", 1), ("nodename", 1), ("partitions", 1), ("partitionname", 1),
    ("reservations", 1), ("reservationname", 1), ("slurmd", 2), ("steps", 2), ("topology", 1), ("topoconf", 5),
];

impl Session {
    /// Runs `show ENTITY [NAME]` or `show ENTITY=NAME`.
    pub(super) async fn show(&self, entity: &str, names: &[&str]) -> Outcome {
        let (word, name) = match (entity.split_once('='), names) {
            (Some((word, name)), []) => (word, Some(name)),
            (None, [] | [_]) => (entity, names.first().copied()),
            _ => return Err(complain("too many arguments for keyword:show")),
        };
        let invalid = || complain(&format!("invalid entity:{word} for keyword:show "));
        match keyword(word, ENTITIES).ok_or_else(invalid)? {
            "jobs" | "jobid" => self.show_jobs(name).await,
            "steps" => self.show_steps(name).await,
            "nodes" | "nodename" => self.show_nodes(name).await,
            "partitions" | "partitionname" => self.show_partitions(name).await,
            "licenses" => self.show_licenses(name).await,
            "burstbuffer" => self.show_burst_buffer().await,
            "topology" => self.show_topology(name).await,
            "config" => show_config(&self.cluster, name).await,
            "reservations" | "reservationname" => self.show_reservations(name).await,
            "hostnames" => show_hostnames(name),
            entity @ ("hostlist" | "hostlistsorted") => show_hostlist(name, entity != "hostlist"),
            entity => Err(unsupported(&format!("show {entity}"))),
        }
    }

    async fn show_nodes(&self, list: Option<&str>) -> Outcome {
        let read = async |client: &mut Client| Node::all(client, true).await;
        let nodes = self
            .cluster
            .call(read)
            .await
            .map_err(failure_of("slurm_load_node"))?;
        let record = |node| node_record(node, self.has_details);
        let Some(names) = list.map(hostlist::expand_typed).transpose()? else {
            return self.print_records(nodes.iter().map(record), "No nodes in the system");
        };
        let by_name = BTreeMap::from_iter(nodes.iter().map(|node| (&node.info.name, node)));
        for name in &names {
            let node = by_name
                .get(name)
                .ok_or_else(|| self.not_found("Node", name))?;
            self.print_records([record(node)], "")?;
        }
        Ok(())
    }

    async fn show_partitions(&self, name: Option<&str>) -> Outcome {
        let read = async |client: &mut Client| {
            Ok((client.queue().await?, Node::all(client, false).await?))
        };
        let (mut queue, nodes) = self
            .cluster
            .call(read)
            .await
            .map_err(failure_of("slurm_load_partitions"))?;
        queue
            .partitions
            .retain(|partition| name.is_none_or(|name| name == partition.name));
        match name {
            Some(name) if queue.partitions.is_empty() => Err(self.not_found("Partition", name)),
            _ => self.print_records(
                queue
                    .partitions
                    .iter()
                    .map(|partition| partition_record(partition, &nodes)),
                "",
            ),
        }
    }

    async fn show_licenses(&self, name: Option<&str>) -> Outcome {
        let mut licenses = self.cluster.call(Client::queue).await?.licenses;
        licenses.retain(|license| name.is_none_or(|name| name == license.name));
        let separator = if self.is_one_line { " " } else { "\n    " };
        let mut reserved = BTreeMap::<_, u64>::new();
        for reservation in reservations::all(&self.cluster)
            .await?
            .into_iter()
            .filter(|own| own.is_active)
        {
            for license in reservation.spec.licenses {
                *reserved.entry(license.name).or_default() += license.count;
            }
        }
        let records = licenses.iter().map(|license| {
            let (name, total, free) = (&license.name, license.total, license.free);
            let (used, reserved) = (total.saturating_sub(free), reserved.get(name).unwrap_or(&0));
            format!("LicenseName={name}{separator}Total={total} Used={used} Free={free} Reserved={reserved} Remote=no\n")
        });
        match name {
            Some(name) if licenses.is_empty() => Err(self.not_found("License", name)),
            None if licenses.is_empty() => {
                self.print_records([], "No licenses configured in Slurm.")
            }
            _ => console::print(String::from_iter(records)),
        }
    }

    async fn show_burst_buffer(&self) -> Outcome {
        let Some(space) = self.cluster.call(Client::queue).await?.burst_buffer else {
            return Ok(());
        };
        let (total, used) = (space.capacity_mib, space.used_mib);
        let free = total.saturating_sub(used);
        console::print(format!(
            "Name=banyan DefaultPool=(null) Granularity=1MiB TotalSpace={total}MiB FreeSpace={free}MiB UsedSpace={used}MiB\n"
        ))
    }

    async fn show_reservations(&self, name: Option<&str>) -> Outcome {
        let mut all = reservations::all(&self.cluster).await?;
        all.retain(|own| name.is_none_or(|name| name == own.spec.name));
        match name {
            Some(name) if all.is_empty() => Err(self.not_found("Reservation", name)),
            _ => self.print_records(
                all.iter().map(reservations::record),
                reservations::NO_RESERVATIONS,
            ),
        }
    }
}

fn node_record(node: &Node, has_details: bool) -> Vec<String> {
    let (info, (address, port)) = (&node.info, node.address());
    let (name, cpus, features) = (&info.name, info.cores, Value::or_null(node.features()));
    let configured = Tres {
        cpus: cpus.into(),
        memory_mib: info.memory_mib,
        billing: cpus.into(),
        gpus: info.gpus.into(),
        nodes: 0,
    };
    let allocated = Tres {
        cpus: node.allocated_cpus().into(),
        memory_mib: node.allocated_memory(),
        gpus: node.allocated_gpus().into(),
        ..Tres::default()
    };
    let free_memory = Value::number_or(info.available_memory_mib, "N/A");
    let reason = info
        .reason
        .as_ref()
        .map(|reason| match node.reason_time.map(values::time) {
            Some(time) => format!(
                "Reason={reason} [{}@{time}]",
                node.reason_user.as_deref().unwrap_or("banyan")
            ),
            None => format!("Reason={reason}"),
        });
    let lines = [
        Some(format!(
            "NodeName={name} CoresPerSocket={}",
            node.cores_per_socket()
        )),
        Some(format!(
            "CPUAlloc={} CPUEfctv={cpus} CPUTot={cpus} CPULoad={}",
            allocated.cpus,
            load(node)
        )),
        Some(format!("AvailableFeatures={features}")),
        Some(format!("ActiveFeatures={features}")),
        Some(format!("Gres={}", Value::or_null(node.gres()))),
        has_details.then(|| format!("GresUsed={}", Value::or_null(node.gres_used()))),
        Some(format!(
            "NodeAddr={address} NodeHostName={name} Port={port} Version={VERSION}"
        )),
        Some(format!(
            "RealMemory={} AllocMem={} FreeMem={free_memory} Sockets={} Boards=1",
            info.memory_mib,
            allocated.memory_mib,
            node.sockets()
        )),
        Some(format!(
            "State={} ThreadsPerCore={} TmpDisk={} Weight={} Owner=N/A MCS_label=N/A",
            node.complete_state(),
            info.threads_per_core,
            node.tmp_disk(),
            info.weight
        )),
        (!info.partitions.is_empty()).then(|| format!("Partitions={}", info.partitions.join(","))),
        Some(format!("CfgTRES={}", configured.list())),
        Some(format!("AllocTRES={}", allocated.list())),
        reason,
        node.reservation()
            .map(|name| format!("ReservationName={name}")),
    ];
    lines.into_iter().flatten().collect()
}

/// Open OnDemand needs every word of this record to be `KEY=VALUE`, with neither part empty.
fn partition_record(partition: &PartitionInfo, nodes: &[Node]) -> Vec<String> {
    let mut tres = Tres::default();
    for Node { info, .. } in nodes
        .iter()
        .filter(|node| node.info.partitions.contains(&partition.name))
    {
        tres.cpus += u64::from(info.cores);
        tres.memory_mib += info.memory_mib;
        tres.gpus += u64::from(info.gpus);
        tres.nodes += 1;
    }
    let accounting = &partition.accounting;
    let tres = tres.billed(&accounting.billing);
    let or_null = |text: String| Value::or_null(Some(text).filter(|text| !text.is_empty()));
    let default_time = partition
        .default_time
        .filter(|&time| Some(time) != partition.max_time);
    let default_time = default_time.map_or("NONE".into(), values::duration);
    let max_nodes = Value::number_or(partition.max_nodes, "UNLIMITED");
    let state = partition_state(partition.state).to_uppercase();
    let mut lines = vec![
        format!("PartitionName={}", partition.name),
        partition_accounting::access_line(accounting),
        format!(
            "AllocNodes=ALL Default={} QoS={}",
            if partition.is_default { "YES" } else { "NO" },
            accounting.qos.as_deref().unwrap_or("N/A")
        ),
        format!(
            "DefaultTime={default_time} DisableRootJobs=NO ExclusiveUser=NO GraceTime={} Hidden=NO",
            partition.preemption.grace.unwrap_or_default().as_secs()
        ),
        format!(
            "MaxNodes={max_nodes} MaxTime={} MinNodes=0 LLN=NO MaxCPUsPerNode=UNLIMITED",
            values::limit(partition.max_time)
        ),
        format!("Nodes={}", or_null(partition.nodelist.clone())),
        format!(
            "PriorityJobFactor={} PriorityTier={} RootOnly=NO ReqResv=NO OverSubscribe={}",
            partition.priority,
            partition.tier,
            preemption::oversubscribe(partition.sharing)
        ),
        format!(
            "OverTimeLimit=NONE PreemptMode={}",
            preemption::mode_name(partition.preemption.mode)
        ),
        format!(
            "State={state} TotalCPUs={} TotalNodes={} SelectTypeParameters=NONE",
            tres.cpus, partition.nodes
        ),
        "JobDefaults=(null)".into(),
        "DefMemPerNode=UNLIMITED MaxMemPerNode=UNLIMITED".into(),
        format!("TRES={}", or_null(tres.list())),
    ];
    lines.extend(partition_accounting::billing_line(&accounting.billing));
    lines
}

/// Runs `scontrol getaddrs`.
pub async fn addresses(cluster: &Cluster, list: &str) -> Outcome {
    let nodes = cluster.call(Client::nodes).await?;
    let addresses = BTreeMap::from_iter(nodes.iter().map(|node| (&node.name, &node.address)));
    hostlist::expand_typed(list)?.iter().try_for_each(|name| {
        let address = addresses
            .get(name)
            .ok_or_else(|| Failure::new(format!("Invalid node name {name}")))?;
        console::print(format!("{name}: {address}\n"))
    })
}

fn show_hostnames(list: Option<&str>) -> Outcome {
    let variable = std::env::var("SLURM_JOB_NODELIST").or_else(|_| std::env::var("SLURM_NODELIST"));
    let list = list
        .or(variable.as_deref().ok())
        .ok_or_else(|| Failure::new("host list is empty"))?;
    let names = hostlist::expand_typed(&as_list(list))
        .map_err(|error| Failure::new(format!("Invalid hostlist: {error}")))?;
    console::print(String::from_iter(names.into_iter().map(|name| name + "\n")))
}

fn show_hostlist(source: Option<&str>, is_sorted: bool) -> Outcome {
    let list = match source.ok_or_else(|| complain("invalid encode argument"))? {
        "-" => std::io::read_to_string(std::io::stdin()).cannot("read the hosts")?,
        path if path.starts_with('/') => hosts::nodelist(path).map_err(Failure::new)?,
        list => list.to_owned(),
    };
    let mut names = hostlist::expand_typed(&as_list(&list))?;
    if is_sorted {
        names.sort_by(|one, other| hostlist::natural_order(one, other));
    }
    console::print(hostlist::fold(names.iter().map(String::as_str)) + "\n")
}

/// Slurm also separates hosts by white space.
fn as_list(text: &str) -> String {
    Vec::from_iter(text.split_whitespace()).join(",")
}
