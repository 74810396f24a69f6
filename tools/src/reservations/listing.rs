//! Lists reservations, and finds those that hold on each node.

use std::collections::BTreeMap;
use std::time::Duration;

use banyan_api::Client;
use banyan_api::client::Error;
use banyan_api::reservation::ReservationInfo;
use banyan_jobspec::gres;
use banyan_jobspec::time_spec::unix_seconds;
use banyan_sched::{ReservationSpec, hostlist, units};
use serde::Serialize;

use super::times::Repeat;
use crate::calls::default_at_version_1;
use crate::console;
use crate::failure::Outcome;
use crate::table::{Cell, Table, abbreviate};

/// The reservations that hold on one node now.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct NodeReservations {
    /// Their names.
    pub names: Vec<String>,
    /// Whether any is for maintenance.
    pub is_maintenance: bool,
}

/// The reservations that hold now, for each node that has any.
pub async fn by_node(client: &mut Client) -> Result<BTreeMap<String, NodeReservations>, Error> {
    let mut nodes = BTreeMap::<_, NodeReservations>::new();
    let all = default_at_version_1(client.reservations().await)?;
    for reservation in all.iter().filter(|reservation| reservation.is_active) {
        for name in hostlist::expand(&reservation.nodelist).unwrap_or_default() {
            let node = nodes.entry(name).or_default();
            node.names.push(reservation.spec.name.clone());
            node.is_maintenance |= reservation.spec.is_maintenance;
        }
    }
    Ok(nodes)
}

/// A row of `reservation --json`. Scripts rely on these keys: none may be renamed or removed.
#[derive(Serialize)]
struct ReservationJson<'a> {
    name: &'a str,
    active: bool,
    start_time: f64,
    end_time: Option<f64>,
    duration: Option<f64>,
    repeat: Repeat,
    nodes: u32,
    nodelist: Vec<String>,
    cores: u64,
    cores_per_node: Option<u32>,
    partition: Option<&'a str>,
    constraint: Option<&'a str>,
    licenses: BTreeMap<&'a str, u64>,
    users: &'a [String],
    accounts: &'a [String],
    #[serde(flatten)]
    flags: BTreeMap<&'static str, bool>,
}

fn flags(spec: &ReservationSpec) -> [(&'static str, bool); 4] {
    [
        ("maintenance", spec.is_maintenance),
        ("automatic", spec.is_automatic),
        ("ignore_jobs", spec.ignores_jobs),
        ("static", spec.is_static),
    ]
}

fn json(reservation: &ReservationInfo) -> Outcome<ReservationJson<'_>> {
    let spec = &reservation.spec;
    Ok(ReservationJson {
        name: &spec.name,
        active: reservation.is_active,
        start_time: unix_seconds(reservation.start),
        end_time: reservation.end.map(unix_seconds),
        duration: spec.times.duration.as_ref().map(Duration::as_secs_f64),
        repeat: Repeat::of(spec.times),
        nodes: reservation.nodes,
        nodelist: hostlist::expand(&reservation.nodelist)?,
        cores: reservation.cores,
        cores_per_node: spec.cores_per_node,
        partition: spec.partition.as_deref(),
        constraint: spec.constraint.as_deref(),
        licenses: spec
            .licenses
            .iter()
            .map(|license| (&*license.name, license.count))
            .collect(),
        users: &spec.users,
        accounts: &spec.accounts,
        flags: flags(spec).into(),
    })
}

/// Prints the reservations as one JSON document.
pub(super) fn print_json(all: &[ReservationInfo]) -> Outcome {
    console::print_json(&all.iter().map(json).collect::<Outcome<Vec<_>>>()?)
}

/// A table with one row for each reservation.
pub(super) fn table(all: &[ReservationInfo]) -> Table {
    let mut table = Table::with_header(
        "RESERVATION STATE START DURATION REPEAT USERS ACCOUNTS FLAGS LICENCES CORES NODES NODELIST",
    );
    for reservation in all {
        let spec = &reservation.spec;
        let flags = Vec::from_iter(
            flags(spec)
                .into_iter()
                .filter_map(|(word, is_set)| is_set.then_some(word)),
        );
        table.push([
            Cell::new(&spec.name),
            Cell::new(if reservation.is_active {
                "active"
            } else {
                "upcoming"
            }),
            Cell::new(console::local_time_seconds(reservation.start)),
            Cell::new(
                spec.times
                    .duration
                    .map_or("unlimited".into(), units::format_duration),
            ),
            Cell::or_dash(
                spec.times
                    .recurrence
                    .map(|_| console::json_name(Repeat::of(spec.times))),
            ),
            Cell::or_dash(abbreviate(&spec.users)),
            Cell::or_dash(abbreviate(&spec.accounts)),
            Cell::or_dash(abbreviate(&flags)),
            Cell::or_dash((!spec.licenses.is_empty()).then(|| gres::format(&spec.licenses))),
            Cell::new(reservation.cores),
            Cell::new(reservation.nodes),
            Cell::hosts(&reservation.nodelist),
        ]);
    }
    table.without_empty_columns()
}
