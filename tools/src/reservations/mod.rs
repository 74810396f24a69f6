//! `reservation`: lists, makes, changes and deletes reservations.

mod listing;
mod times;

use banyan_api::Client;
use banyan_api::message::Change;
use banyan_api::reservation::{ReservationChange, ReservationInfo};
use banyan_jobspec::{gres, time_spec, values};
use banyan_sched::{Gres, ReservationSpec, ReservedNodes, Timestamp};
use clap::{Args, Subcommand};
use nix::unistd::User;

pub use self::listing::{NodeReservations, by_node};
pub use self::times::{Repeat, ReservationEnd, TimesUpdate};
use crate::cli::{parse_bool, parse_hostlist};
use crate::config::accounting::{parse_list, parse_name};
use crate::failure::{Failure, Outcome};
use crate::{calls, console};

/// These aliases make clap parse one word into a whole value.
type NameList = Vec<String>;
type LicenseList = Vec<Gres>;
type CoreCount = Option<u32>;

#[derive(Args)]
pub struct ReservationArgs {
    #[command(subcommand)]
    command: Option<ReservationCommand>,
    /// Print one JSON document
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum ReservationCommand {
    /// List the reservations (the default)
    #[command(alias = "ls")]
    List {
        /// Only these
        #[arg(value_name = "NAME")]
        names: Vec<String>,
    },
    /// Reserve nodes, cores or licences, and list the reservation
    Create(ReservationOptions),
    /// Change what is given of a reservation, and list it
    Update(ReservationOptions),
    /// Delete a reservation in which no job runs
    #[command(alias = "rm")]
    Delete {
        /// The reservation
        name: String,
    },
}

#[derive(Args)]
struct ReservationOptions {
    /// The name that jobs give to --reservation
    name: String,
    /// When it begins, such as now+1hour or 2027-01-20T08:00 [default: now]
    #[arg(long, value_name = "TIME", value_parser = time_spec::parse_future)]
    start: Option<Timestamp>,
    /// How long it lasts, such as 8h or unlimited; a bare number is minutes
    #[arg(short = 't', long, value_name = "DURATION", value_parser = ReservationEnd::parse_duration)]
    duration: Option<ReservationEnd>,
    /// When it ends
    #[arg(long, value_name = "TIME", conflicts_with = "duration", value_parser = ReservationEnd::parse_time)]
    end: Option<ReservationEnd>,
    /// How often it holds
    #[arg(long)]
    repeat: Option<Repeat>,
    /// Reserve these nodes
    #[arg(short = 'w', long, value_name = "HOSTLIST", group = "size", value_parser = parse_hostlist)]
    nodelist: Option<String>,
    /// Reserve this many nodes, or all, or none
    #[arg(short = 'N', long, value_name = "COUNT", group = "size", value_parser = parse_nodes)]
    nodes: Option<ReservedNodes>,
    /// Reserve this many cores, on as few nodes as can hold them
    #[arg(
        long,
        value_name = "COUNT",
        group = "size",
        conflicts_with = "cores_per_node"
    )]
    cores: Option<u32>,
    /// Reserve only this many cores of each node [default: all]
    #[arg(long, value_name = "COUNT", value_parser = parse_cores)]
    cores_per_node: Option<CoreCount>,
    /// Choose the nodes from this partition
    #[arg(short, long, value_name = "NAME")]
    partition: Option<String>,
    /// Choose nodes with these features
    #[arg(short = 'C', long, value_name = "FEATURES", value_parser = values::constraint)]
    constraint: Option<String>,
    /// Reserve these licences
    #[arg(short = 'L', long, value_name = "NAME[:COUNT],...", value_parser = gres::parse_licenses)]
    licenses: Option<LicenseList>,
    /// The users who may use it, by name or uid
    #[arg(short, long, value_name = "USER,...", value_parser = parse_users)]
    users: Option<NameList>,
    /// The accounts that may use it, with those below them
    #[arg(short = 'A', long, value_name = "NAME,...", value_parser = parse_accounts)]
    accounts: Option<NameList>,
    /// It is for maintenance: it needs no users, and overrides other reservations
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true", value_parser = parse_bool)]
    maintenance: Option<bool>,
    /// Its users' jobs run in it without --reservation
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true", value_parser = parse_bool)]
    automatic: Option<bool>,
    /// Take nodes and licences even if jobs will still have them; those jobs run on
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true", value_parser = parse_bool)]
    ignore_jobs: Option<bool>,
    /// Keep a node that is down or drained, and take no other for it
    #[arg(long = "static", value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true", value_parser = parse_bool)]
    is_static: Option<bool>,
}

fn parse_nodes(text: &str) -> Result<ReservedNodes, String> {
    match &*text.to_ascii_lowercase() {
        "all" => Ok(ReservedNodes::All),
        "none" => Ok(ReservedNodes::None),
        count => count
            .parse()
            .map(ReservedNodes::Count)
            .map_err(|_| "give a number, all or none; -w takes names".into()),
    }
}

fn parse_cores(text: &str) -> Result<CoreCount, String> {
    match text {
        "all" => Ok(None),
        count => count
            .parse()
            .map(Some)
            .map_err(|_| "give a number, or all".into()),
    }
}

/// Parses a list of users, which may be empty.
pub fn parse_users(list: &str) -> Result<Vec<String>, String> {
    parse_list(list, |name| allowed_name(name).map(str::to_owned))
}

/// Parses a list of accounts, which may be empty.
pub fn parse_accounts(list: &str) -> Result<Vec<String>, String> {
    parse_list(list, |name| parse_name(allowed_name(name)?))
}

/// In Slurm, a `-` before a name shuts that user or account out.
fn allowed_name(name: &str) -> Result<&str, String> {
    match name.starts_with('-') {
        true => Err("a reservation lists who may use it, and cannot list who may not".into()),
        false => Ok(name),
    }
}

/// Warns of the users who may be misspelt. Another node may know them, so they are not refused.
pub fn warn_of_unknown_users(users: &[String]) {
    let is_unknown =
        |user: &&String| user.parse::<u32>().is_err() && matches!(User::from_name(user), Ok(None));
    for user in users.iter().filter(is_unknown) {
        console::warn(&format!(
            "taking {user:?} as a user, although this node knows none of that name"
        ));
    }
}

/// Runs `banyan reservation`.
pub async fn reservation(mut client: Client, args: ReservationArgs) -> Outcome {
    let client = &mut client;
    let listed = match args
        .command
        .unwrap_or(ReservationCommand::List { names: Vec::new() })
    {
        ReservationCommand::List { names } => {
            let mut all = calls::default_at_version_1(client.reservations().await)?;
            names
                .iter()
                .try_for_each(|name| find(&all, name).map(drop))?;
            all.retain(|own| names.is_empty() || names.contains(&own.spec.name));
            all
        }
        ReservationCommand::Create(options) if options.duration.or(options.end).is_none() => {
            return Err(Failure::usage("give --duration or --end"));
        }
        ReservationCommand::Create(options) => {
            store(client, options.applied_to(None)?, ReservationChange::Create).await?
        }
        ReservationCommand::Update(options) => {
            let all = client.reservations().await?;
            let old = find(&all, &options.name)?;
            store(
                client,
                options.applied_to(Some(old))?,
                ReservationChange::Update,
            )
            .await?
        }
        ReservationCommand::Delete { name } => {
            return calls::change(client, Change::Reservation(ReservationChange::Delete(name)))
                .await;
        }
    };
    match args.json {
        true => listing::print_json(&listed),
        false => listing::table(&listed).print(),
    }
}

fn find<'a>(all: &'a [ReservationInfo], name: &str) -> Outcome<&'a ReservationInfo> {
    (all.iter().find(|own| own.spec.name == name)).ok_or_else(|| {
        Failure::new(format!(
            "there is no reservation {name:?}; `banyan reservation` lists them"
        ))
    })
}

/// Makes the change, and returns the reservation as the instance then lists it.
async fn store(
    client: &mut Client,
    spec: ReservationSpec,
    change: fn(Box<ReservationSpec>) -> ReservationChange,
) -> Outcome<Vec<ReservationInfo>> {
    calls::change(client, Change::Reservation(change(Box::new(spec.clone())))).await?;
    warn_of_unknown_users(&spec.users);
    let mut all = client.reservations().await?;
    all.retain(|own| own.spec.name == spec.name);
    Ok(all)
}

impl ReservationOptions {
    fn applied_to(self, old: Option<&ReservationInfo>) -> Outcome<ReservationSpec> {
        let times = TimesUpdate {
            start: self.start,
            end: self.duration.or(self.end),
            repeat: self.repeat,
        };
        let times = times.applied_to(old).map_err(Failure::usage)?;
        let spec = old.map(|old| old.spec.clone()).unwrap_or_default();
        let nodes = (self.nodelist.map(ReservedNodes::Named))
            .or(self.cores.map(ReservedNodes::Cores))
            .or(self.nodes);
        let text = |new: Option<String>, old| new.or(old).filter(|text| !text.is_empty());
        Ok(ReservationSpec {
            name: self.name,
            times,
            nodes: nodes.unwrap_or(spec.nodes),
            partition: text(self.partition, spec.partition),
            constraint: text(self.constraint, spec.constraint),
            cores_per_node: self.cores_per_node.unwrap_or(spec.cores_per_node),
            licenses: self.licenses.unwrap_or(spec.licenses),
            users: self.users.unwrap_or(spec.users),
            accounts: self.accounts.unwrap_or(spec.accounts),
            is_maintenance: self.maintenance.unwrap_or(spec.is_maintenance),
            is_automatic: self.automatic.unwrap_or(spec.is_automatic),
            ignores_jobs: self.ignore_jobs.unwrap_or(spec.ignores_jobs),
            is_static: self.is_static.unwrap_or(spec.is_static),
        })
    }
}
