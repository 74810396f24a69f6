//! Prints `usage --machine`.

use banyan_api::usage::{Hours, MachineTime};
use banyan_sched::ResourceKind;
use serde_json::{Map, Value};

use super::{AMOUNTS, UsageArgs, hours, print_table, seconds};
use crate::failure::Outcome;
use crate::table::{Cell, Table};
use crate::{console, csv};

/// Prints a row for each part of the time, and one for the capacity.
pub(super) fn print(time: &MachineTime, period: Hours, args: &UsageArgs) -> Outcome {
    use ResourceKind::{Cpus, Gpus, Memory};
    let parts = [
        ("allocated", &time.allocated),
        ("idle", &time.idle),
        ("reserved", &time.reserved),
        ("maintenance", &time.maintenance),
        ("down", &time.down),
        ("capacity", &time.capacity),
    ];
    let amounts = (AMOUNTS.iter()).filter(|(kind, ..)| matches!(kind, Cpus | Memory | Gpus));
    let objects = parts.map(|(name, part)| {
        let values = (amounts.clone()).map(|&(kind, key, _)| (key, seconds(part, kind).into()));
        let entries = values.chain([("state", Value::from(name))]);
        Map::from_iter(entries.map(|(key, value)| (key.into(), value)))
    });
    if args.json {
        return console::print_json(&objects);
    } else if args.csv {
        let keys = Vec::from_iter(amounts.map(|&(_, key, _)| key));
        return csv::print(&format!("state {}", keys.join(" ")), objects);
    }
    let titles = Vec::from_iter(amounts.clone().map(|&(.., title)| title));
    let mut table = Table::with_header(&format!("STATE {}", titles.join(" ")));
    for (name, part) in parts {
        let cells = amounts.clone().map(|&(kind, ..)| {
            Cell::or_dash((time.capacity[kind] > 0).then(|| {
                let percent = 100.0 * part[kind] as f64 / time.capacity[kind] as f64;
                format!("{} ({percent:.1}%)", hours(part, kind))
            }))
        });
        table.push([Cell::new(name)].into_iter().chain(cells));
    }
    print_table(&table.without_empty_columns(), period)
}
