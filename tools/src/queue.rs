//! `queue`: lists the partitions and licences, and stops, starts or drains the queue.

use std::collections::BTreeMap;
use std::time::Duration;

use banyan_api::Client;
use banyan_api::message::{Await, Change};
use banyan_api::view::{BufferSpaceInfo, LicenseInfo, PartitionInfo, QueueInfo};
use banyan_sched::{PartitionAccounting, Policy, QueueState, is_default, units};
use clap::builder::styling::AnsiColor;
use clap::{Args, Subcommand};
use serde::Serialize;

use crate::accounts::preemption::{PreemptionTermsJson, preemption_cell};
use crate::cli::JsonArgs;
use crate::config::preemption::format_sharing;
use crate::failure::Outcome;
use crate::table::{Cell, Table, abbreviate};
use crate::{calls, console};

/// How often `stop --wait` checks whether jobs are still running.
const POLL_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Args)]
pub struct QueueArgs {
    #[command(subcommand)]
    command: Option<QueueCommand>,
    #[command(flatten)]
    status: JsonArgs,
}

#[derive(Subcommand)]
enum QueueCommand {
    /// List the partitions and licences (the default)
    Status(JsonArgs),
    /// Accept jobs but start none; running jobs continue
    Stop(QueueStateArgs),
    /// Accept jobs and start them
    Start(QueueStateArgs),
    /// Refuse new jobs, and start those that are queued
    Drain(QueueStateArgs),
}

#[derive(Args)]
struct QueueStateArgs {
    /// Only these partitions
    #[arg(short, long, value_name = "NAME,...", value_delimiter = ',')]
    partition: Vec<String>,
    /// Also wait until these partitions have no running jobs and, unless stopped, no pending ones
    #[arg(long)]
    wait: bool,
}

/// The output of `queue --json`. Scripts rely on these keys: none may be renamed or removed.
#[derive(Serialize)]
struct QueueJson<'a> {
    policy: Policy,
    partitions: Vec<PartitionJson<'a>>,
    licenses: &'a [LicenseInfo],
    burst_buffer: Option<BufferSpaceInfo>,
}

#[derive(Serialize)]
struct PartitionJson<'a> {
    name: &'a str,
    default: bool,
    state: QueueState,
    nodes: u32,
    nodelist: Vec<String>,
    default_time: Option<f64>,
    max_time: Option<f64>,
    max_nodes: Option<u32>,
    priority: i32,
    pending: u64,
    running: u64,
    suspended: u64,
    tier: u16,
    #[serde(flatten)]
    preemption: PreemptionTermsJson,
    sharing: String,
    qos: Option<&'a str>,
    #[serde(flatten)]
    access: BTreeMap<&'static str, Vec<&'a str>>,
}

/// The lists of who may use a partition, under their keys in the configuration.
fn access_lists(rules: &PartitionAccounting) -> BTreeMap<&'static str, Vec<&str>> {
    let lists = [
        ("allow_accounts", &rules.accounts.allowed),
        ("deny_accounts", &rules.accounts.denied),
        ("allow_qos", &rules.job_qos.allowed),
        ("deny_qos", &rules.job_qos.denied),
    ];
    let lists = lists.map(|(key, names)| (key, names.iter().map(String::as_str).collect()));
    let groups = rules.groups.iter().map(|group| group.name.as_str());
    BTreeMap::from_iter(
        lists
            .into_iter()
            .chain([("allow_groups", groups.collect())]),
    )
}

fn access_cell(rules: &PartitionAccounting) -> Cell {
    let lists = access_lists(rules).into_iter();
    let texts = lists.filter_map(|(key, names)| Some(format!("{key}={}", abbreviate(&names)?)));
    let texts = Vec::from_iter(texts);
    Cell::or_dash((!texts.is_empty()).then(|| texts.join("; ")))
}

/// Runs `banyan queue`.
pub async fn queue(mut client: Client, args: QueueArgs) -> Outcome {
    let as_json = args.status.json;
    match args.command.unwrap_or(QueueCommand::Status(args.status)) {
        QueueCommand::Status(status) if status.json || as_json => {
            print_json(&client.queue().await?)
        }
        QueueCommand::Status(_) => print(&client.queue().await?),
        QueueCommand::Stop(args) => set_state(client, args, QueueState::Stopped).await,
        QueueCommand::Start(args) => set_state(client, args, QueueState::Started).await,
        QueueCommand::Drain(args) => set_state(client, args, QueueState::Draining).await,
    }
}

async fn set_state(mut client: Client, args: QueueStateArgs, state: QueueState) -> Outcome {
    let partitions = args.partition;
    let change = Change::Queue {
        partitions: partitions.clone(),
        state,
    };
    calls::change(&mut client, change).await?;
    if args.wait && state == QueueState::Stopped {
        let is_busy = |partition: &PartitionInfo| {
            partition.running > 0 && (partitions.is_empty() || partitions.contains(&partition.name))
        };
        while client.queue().await?.partitions.iter().any(is_busy) {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    } else if args.wait {
        calls::wait(&mut client, Await::Empty { partitions }).await?;
    }
    Ok(())
}

fn print_json(queue: &QueueInfo) -> Outcome {
    let partitions = queue.partitions.iter().map(|partition| {
        Ok(PartitionJson {
            name: &partition.name,
            default: partition.is_default,
            state: partition.state,
            nodes: partition.nodes,
            nodelist: banyan_sched::hostlist::expand(&partition.nodelist)?,
            default_time: partition.default_time.as_ref().map(Duration::as_secs_f64),
            max_time: partition.max_time.as_ref().map(Duration::as_secs_f64),
            max_nodes: partition.max_nodes,
            priority: partition.priority,
            pending: partition.pending,
            running: partition.running.saturating_sub(partition.suspended),
            suspended: partition.suspended,
            tier: partition.tier,
            preemption: partition.preemption.into(),
            sharing: format_sharing(partition.sharing),
            qos: partition.accounting.qos.as_deref(),
            access: access_lists(&partition.accounting),
        })
    });
    console::print_json(&QueueJson {
        policy: queue.policy,
        partitions: partitions.collect::<Outcome<_>>()?,
        licenses: &queue.licenses,
        burst_buffer: queue.burst_buffer,
    })
}

/// A table with one row for each partition.
pub fn partitions(queue: &QueueInfo) -> Table {
    let mut table = Table::with_header(
        "PARTITION STATE PENDING RUNNING SUSPENDED DEFAULT_TIME MAX_TIME MAX_NODES PRIORITY TIER PREEMPTION SHARING QOS ACCESS NODES NODELIST",
    );
    for partition in &queue.partitions {
        let colour = match partition.state {
            QueueState::Started => AnsiColor::Green,
            QueueState::Stopped | QueueState::Draining => AnsiColor::Yellow,
        };
        let mark = if partition.is_default { "*" } else { "" };
        table.push([
            Cell::new(format!("{}{mark}", partition.name)),
            Cell::coloured(console::json_name(partition.state), colour),
            Cell::new(partition.pending),
            Cell::new(partition.running.saturating_sub(partition.suspended)),
            Cell::or_dash(Some(partition.suspended).filter(|&count| count != 0)),
            Cell::or_dash(partition.default_time.map(units::format_duration)),
            Cell::or_dash(partition.max_time.map(units::format_duration)),
            Cell::or_dash(partition.max_nodes),
            Cell::or_dash(Some(partition.priority).filter(|&priority| priority != 0)),
            Cell::or_dash(Some(partition.tier).filter(|&tier| tier != 0)),
            preemption_cell(partition.preemption),
            Cell::or_dash(
                (!is_default(&partition.sharing)).then(|| format_sharing(partition.sharing)),
            ),
            Cell::or_dash(partition.accounting.qos.as_ref()),
            access_cell(&partition.accounting),
            Cell::new(partition.nodes),
            Cell::hosts(&partition.nodelist),
        ]);
    }
    table.without_empty_columns()
}

fn print(queue: &QueueInfo) -> Outcome {
    partitions(queue).print()?;
    if !queue.licenses.is_empty() {
        let mut table = Table::with_header("LICENCE TOTAL FREE");
        for license in &queue.licenses {
            table.push([
                Cell::new(&license.name),
                Cell::new(license.total),
                Cell::new(license.free),
            ]);
        }
        console::print("\n")?;
        table.print()?;
    }
    if let Some(space) = queue.burst_buffer {
        console::print(format!(
            "\nburst buffer: {} of {} MiB in use; {} staging in, {} ready, {} staging out\n",
            space.used_mib, space.capacity_mib, space.staging_in, space.ready, space.staging_out
        ))?;
    }
    console::print(format!("\npolicy: {}\n", console::json_name(queue.policy)))
}
