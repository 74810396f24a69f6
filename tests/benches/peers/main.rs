//! Measures Banyan beside Slurm, Hydra, Serf, and the bare cost of spawning and of QUIC.
//!
//! ```text
//! cargo bench -p banyan-tests --bench peers [-- SECTION...]
//! ```
//!
//! The exit status is 1 if a row misses its target.

mod idle;
mod jobs;
mod launching;
mod output;
mod scripts;
mod slurm_commands;
mod table;

use std::process::{Command, ExitCode};
use std::time::Instant;

use table::Table;

type Section = fn(&mut Table);

const SECTIONS: [(&str, Section); 11] = [
    ("rate", jobs::rate),
    ("scripts", scripts::beside_slurm),
    ("commands", slurm_commands::beside_slurm),
    ("streams", jobs::streams),
    ("launch", launching::beside_peers),
    ("output", output::beside_relay),
    ("idle", idle::beside_serf),
    ("noise", idle::noise),
    ("phases", launching::phases),
    ("large", launching::large),
    ("endurance", jobs::endurance),
];

/// The seconds that a command takes, which must succeed.
fn time(command: &mut Command) -> f64 {
    let began = Instant::now();
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?} gave {output:?}");
    began.elapsed().as_secs_f64()
}

fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn main() -> ExitCode {
    let named = Vec::from_iter(
        std::env::args()
            .skip(1)
            .filter(|argument| argument != "--bench"),
    );
    let known = SECTIONS.map(|(name, _)| name);
    if let Some(name) = named
        .iter()
        .find(|argument| !known.contains(&argument.as_str()))
    {
        eprintln!(
            "there is no section {name:?}, but these: {}",
            known.join(", ")
        );
        return ExitCode::from(2);
    }
    let mut table = Table::begin();
    for (name, section) in SECTIONS {
        if named.is_empty() || named.iter().any(|argument| argument == name) {
            section(&mut table);
        }
    }
    table.status()
}
