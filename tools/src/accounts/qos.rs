//! `qos`: listing and editing the qualities of service.

use banyan_api::Client;
use banyan_sched::{
    AccountEdit, IfExists, Limit, PreemptionMode, QosInfo, QosUpdate, UsageFactor, UsageOwner,
};
use clap::{Args, Subcommand};
use serde::Serialize;

use super::editing::Names;
use super::limits::{self, AmountsJson, LimitChange, ShownLimit, UseJson};
use super::preemption::{PreemptionOptions, PreemptionTermsJson, preemption_cell};
use super::tree::{pending, running};
use super::{Format, apply, subcommand_or, warn_of_no_accounts};
use crate::config::advice::SUSPENSION_KEEPS_MEMORY;
use crate::failure::{Failure, Outcome};
use crate::table::{Cell, Table, abbreviate};
use crate::{cli, console};

const COLUMNS: &str = "name description priority usage_factor exempt running pending limits used balance kept \
    preempt preempt_mode preempt_grace preempt_exempt";
const EXEMPTIONS: [&str; 3] = ["max_time", "max_nodes", "partition_qos"];

#[derive(Args)]
pub struct QosArgs {
    #[command(subcommand)]
    command: Option<QosCommand>,
    #[command(flatten)]
    format: Format,
}

#[derive(Subcommand)]
enum QosCommand {
    /// List the QOS, with their limits and use (the default)
    #[command(alias = "ls")]
    List(Format),
    /// Add a QOS; `banyan account set ACCOUNT --grant-qos QOS` then lets an account use it
    Add(QosSettings),
    /// Change a QOS
    Set(QosSettings),
    /// Remove a QOS that no unended job has
    #[command(alias = "rm")]
    Remove(QosNames),
    /// Set what a QOS has spent of its budgets to 0
    Reset(QosNames),
    /// List the limits that a QOS can have
    Limits(Format),
}

#[derive(Args)]
struct QosNames {
    /// The QOS, or several separated by commas
    #[arg(value_name = "QOS")]
    names: Names,
}

#[derive(Args)]
struct QosSettings {
    #[command(flatten)]
    qos: QosNames,
    /// Limits such as user_jobs=4 or job_wall=2h; the value `none` removes one
    #[arg(value_name = "LIMIT=VALUE", value_parser = limits::parse)]
    limits: Vec<LimitChange>,
    /// What the QOS adds to the priority of its jobs
    #[arg(long, value_name = "POINTS")]
    priority: Option<u32>,
    /// How many times its jobs' time counts, in budgets and in fair share
    #[arg(long, value_name = "FACTOR", value_parser = parse_usage_factor)]
    usage_factor: Option<UsageFactor>,
    /// Which of a partition's limits do not bind its jobs: max_time, max_nodes, partition_qos; or none
    #[arg(long, value_name = "LIST", value_parser = parse_exemptions)]
    exempt: Option<[bool; 3]>,
    #[command(flatten)]
    preemption: PreemptionOptions,
    /// Free text
    #[arg(long, value_name = "TEXT")]
    description: Option<String>,
}

fn parse_usage_factor(text: &str) -> Result<UsageFactor, String> {
    let max = f64::from(UsageFactor::MAX.thousandths) / 1000.0;
    match text.parse::<f64>() {
        Ok(factor) if factor == 0.0 || (0.001..=max).contains(&factor) => Ok(UsageFactor {
            thousandths: (factor * 1000.0).round() as u32,
        }),
        _ => Err(format!("a usage factor is 0, or from 0.001 to {max}")),
    }
}

/// Says for each of [`EXEMPTIONS`] whether the list has it.
fn parse_exemptions(list: &str) -> Result<[bool; 3], String> {
    let choices = Vec::from_iter(
        EXEMPTIONS
            .into_iter()
            .chain(["none"])
            .map(|word| (word, word)),
    );
    let words = list
        .split(',')
        .map(|word| cli::parse_choice(word, &choices));
    let words = words.collect::<Result<Vec<_>, _>>()?;
    Ok(EXEMPTIONS.map(|exemption| words.contains(&exemption)))
}

/// Runs `banyan qos`.
pub async fn qos(mut client: Client, args: QosArgs) -> Outcome {
    match subcommand_or(args.command, QosCommand::List, args.format)? {
        QosCommand::List(format) => {
            let all = client.qos().await?;
            format.print(COLUMNS, all.iter().map(json), || table(&all))
        }
        QosCommand::Add(settings) => change(client, settings, IfExists::Refuse).await,
        QosCommand::Set(settings) => change(client, settings, IfExists::Required).await,
        QosCommand::Remove(qos) => {
            let edits = qos.names.0.into_iter().map(AccountEdit::RemoveQos);
            apply(&mut client, edits.collect()).await
        }
        QosCommand::Reset(qos) => {
            let owners = qos.names.0.into_iter().map(UsageOwner::Qos);
            apply(&mut client, owners.map(AccountEdit::ResetUsage).collect()).await
        }
        QosCommand::Limits(format) => limits::print_names(format, Limit::is_for_qos),
    }
}

async fn change(mut client: Client, settings: QosSettings, if_exists: IfExists) -> Outcome {
    let [exempts_time, exempts_nodes, exempts_partition_qos] =
        settings.exempt.map_or([None; 3], |flags| flags.map(Some));
    let update = QosUpdate {
        description: settings.description,
        priority: settings.priority,
        usage_factor: settings.usage_factor,
        exempts_time,
        exempts_nodes,
        exempts_partition_qos,
        limits: settings.limits,
        ..settings.preemption.into_update()
    };
    if if_exists == IfExists::Required && update == QosUpdate::default() {
        return Err(Failure::usage("say what to change; see --help"));
    }
    let names = settings.qos.names.0.into_iter();
    let edits = names.map(|name| AccountEdit::Qos(name, if_exists, update.clone()));
    apply(&mut client, edits.collect()).await?;
    if update.preempt_mode == Some(Some(PreemptionMode::Suspend)) {
        console::warn(SUSPENSION_KEEPS_MEMORY);
    }
    if !client.has_accounts().await? {
        warn_of_no_accounts();
    }
    Ok(())
}

/// A row of `qos --json`. Scripts rely on these keys: none may be renamed or removed.
#[derive(Serialize)]
struct QosJson<'a> {
    name: &'a str,
    description: &'a str,
    priority: u32,
    usage_factor: f64,
    exempt: Vec<&'static str>,
    running: u64,
    pending: u64,
    limits: AmountsJson,
    #[serde(flatten)]
    taken: UseJson,
    preempt: &'a [String],
    #[serde(flatten)]
    preemption: PreemptionTermsJson,
}

fn shown_limits(qos: &QosInfo) -> impl Iterator<Item = ShownLimit> {
    (qos.limits.iter()).map(|limit| ShownLimit::new(limit, &qos.load, false))
}

fn json(qos: &QosInfo) -> QosJson<'_> {
    let (shown, exempts) = (Vec::from_iter(shown_limits(qos)), qos.exemptions);
    let flags = [exempts.time, exempts.nodes, exempts.partition_qos];
    let exempt = EXEMPTIONS.into_iter().zip(flags);
    QosJson {
        name: &qos.name,
        description: &qos.description,
        priority: qos.priority,
        usage_factor: f64::from(qos.usage_factor.thousandths) / 1000.0,
        exempt: Vec::from_iter(exempt.filter_map(|(word, is_set)| is_set.then_some(word))),
        running: running(&qos.load),
        pending: pending(&qos.load),
        limits: limits::values(&shown),
        taken: UseJson::new(&shown),
        preempt: &qos.preempts,
        preemption: qos.preemption.into(),
    }
}

fn table(all: &[QosInfo]) -> Table {
    let has_preemption = all
        .iter()
        .any(|qos| !qos.preempts.is_empty() || qos.preemption != Default::default());
    let more = if has_preemption {
        "PREEMPTS PREEMPTION "
    } else {
        ""
    };
    let mut table = Table::with_header(&format!(
        "QOS PRIORITY USAGE_FACTOR EXEMPT {more}RUNNING PENDING DESCRIPTION LIMITS"
    ));
    for qos in all {
        let row = json(qos);
        let mut cells = vec![
            Cell::new(row.name),
            Cell::new(row.priority),
            Cell::new(row.usage_factor),
            Cell::or_dash(abbreviate(&row.exempt)),
        ];
        if has_preemption {
            cells.extend([
                Cell::or_dash(abbreviate(row.preempt)),
                preemption_cell(qos.preemption),
            ]);
        }
        cells.extend([
            Cell::new(row.running),
            Cell::new(row.pending),
            Cell::or_dash(Some(row.description).filter(|text| !text.is_empty())),
            limits::summary(shown_limits(qos)),
        ]);
        table.push(cells);
    }
    table
}
