//! Reservations as `scontrol` and `sinfo` list them.

use banyan_api::Client;
use banyan_api::reservation::ReservationInfo;
use banyan_jobspec::gres;
use banyan_sched::ReservedNodes;

use super::cluster::{Cluster, failure_of};
use super::values::{self, Value};
use crate::calls::default_at_version_1;
use crate::console;
use crate::failure::Outcome;
use crate::reservations::Repeat;

/// What Slurm prints in place of an empty list.
pub const NO_RESERVATIONS: &str = "No reservations in the system";
/// The flags that make a reservation recur.
pub const REPEAT_FLAGS: [(&str, Repeat); 5] = [
    ("HOURLY", Repeat::Hourly),
    ("DAILY", Repeat::Daily),
    ("WEEKDAY", Repeat::Weekdays),
    ("WEEKEND", Repeat::Weekends),
    ("WEEKLY", Repeat::Weekly),
];

/// The cluster's reservations, by name.
pub async fn all(cluster: &Cluster) -> Outcome<Vec<ReservationInfo>> {
    let read = async |client: &mut Client| default_at_version_1(client.reservations().await);
    cluster
        .call(read)
        .await
        .map_err(failure_of("slurm_load_reservations"))
}

fn state(reservation: &ReservationInfo) -> &'static str {
    if reservation.is_active {
        "ACTIVE"
    } else {
        "INACTIVE"
    }
}

fn flags(ReservationInfo { spec, .. }: &ReservationInfo) -> String {
    let repeat = REPEAT_FLAGS
        .into_iter()
        .find(|&(_, repeat)| repeat == Repeat::of(spec.times));
    let flags = [
        spec.is_maintenance.then_some("MAINT"),
        spec.ignores_jobs.then_some("IGNORE_JOBS"),
        repeat.map(|(name, _)| name),
        matches!(spec.nodes, ReservedNodes::Named(_) | ReservedNodes::All).then_some("SPEC_NODES"),
        (spec.nodes == ReservedNodes::All).then_some("ALL_NODES"),
        (spec.nodes == ReservedNodes::None).then_some("ANY_NODES"),
        spec.is_static.then_some("STATIC"),
        spec.is_automatic.then_some("MAGNETIC"),
    ];
    Vec::from_iter(flags.into_iter().flatten()).join(",")
}

fn or_null(text: String) -> Value<'static> {
    Value::or_null(Some(text).filter(|text| !text.is_empty()))
}

/// The lines of `scontrol show reservation`.
pub fn record(reservation: &ReservationInfo) -> Vec<String> {
    let (spec, cores) = (&reservation.spec, reservation.cores);
    vec![
        format!(
            "ReservationName={} StartTime={} EndTime={} Duration={}",
            spec.name,
            values::time(reservation.start),
            Value::time_or(reservation.end, "Unknown"),
            values::limit(spec.times.duration)
        ),
        format!(
            "Nodes={} NodeCnt={} CoreCnt={cores} Features={} PartitionName={} Flags={}",
            or_null(reservation.nodelist.clone()),
            reservation.nodes,
            Value::or_null(spec.constraint.as_ref()),
            Value::or_null(spec.partition.as_ref()),
            flags(reservation)
        ),
        format!(
            "TRES={}",
            Value::or_null((cores > 0).then(|| format!("cpu={cores}")))
        ),
        format!(
            "Users={} Groups=(null) Accounts={} Licenses={} State={} BurstBuffer=(null) Watts=n/a",
            or_null(spec.users.join(",")),
            or_null(spec.accounts.join(",")),
            Value::or_null((!spec.licenses.is_empty()).then(|| gres::format(&spec.licenses))),
            state(reservation)
        ),
        "MaxStartDelay=(null)".into(),
    ]
}

/// Runs `sinfo --reservation`.
pub async fn print_table(cluster: &Cluster, has_header: bool) -> Outcome {
    const HEADER: [&str; 6] = [
        "RESV_NAME",
        "STATE",
        "START_TIME",
        "END_TIME",
        "DURATION",
        "NODELIST",
    ];
    let all = all(cluster).await?;
    if all.is_empty() {
        return console::print(format!("{NO_RESERVATIONS}\n"));
    }
    let width = all
        .iter()
        .map(|own| own.spec.name.len())
        .fold(HEADER[0].len(), usize::max);
    let rows = all.iter().map(|own| {
        [
            own.spec.name.clone(),
            state(own).into(),
            values::time(own.start),
            Value::time_or(own.end, "Unknown").to_string(),
            values::limit(own.spec.times.duration),
            or_null(own.nodelist.clone()).to_string(),
        ]
    });
    let line = |[name, state, start, end, duration, nodes]: [String; 6]| {
        format!("{name:width$}  {state:>8}  {start:>19}  {end:>19}  {duration:>11}  {nodes}\n")
    };
    let header = has_header.then(|| HEADER.map(String::from));
    console::print(String::from_iter(header.into_iter().chain(rows).map(line)))
}
