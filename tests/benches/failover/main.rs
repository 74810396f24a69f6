//! Measures how real agents with default settings recover from failures.
//!
//! ```text
//! cargo bench -p banyan-tests --bench failover -- [--trials=N] [--saturate=SECONDS] [ROW...]
//! ```
//!
//! Each trial has a new instance in a network namespace of its own. Times run from the fault until
//! a `banyan` command has seen the result, so they include starting that command. A row reports
//! its worst trial, and the exit status is 1 if any row misses its target.

mod scenarios;

use std::process::ExitCode;
use std::time::Duration;

/// How long the saturation row must last to count.
const SATURATION: Duration = Duration::from_secs(300);
const DEFAULT_TRIALS: usize = 3;

struct Row {
    name: &'static str,
    target: &'static str,
    measure: Measure,
}

enum Measure {
    /// A time that must not exceed this number of seconds.
    Within(u64, fn(usize) -> Result<Duration, String>),
    /// A guarantee that is kept or broken, with the evidence for either.
    Holds(fn(usize) -> Result<String, String>),
    /// One trial of the length that the options give.
    Saturation,
}

const ROWS: [Row; 10] = [
    Row {
        name: "ancestors",
        target: "parent and grandparent die: requests succeed within 1 s",
        measure: Measure::Within(1, scenarios::ancestors_die),
    },
    Row {
        name: "root",
        target: "the root dies: writes succeed within 2 s",
        measure: Measure::Within(2, scenarios::root_dies),
    },
    Row {
        name: "down-16",
        target: "one of 16 nodes dies: all know within 5 s",
        measure: Measure::Within(5, scenarios::node_dies::<16>),
    },
    Row {
        name: "down-64",
        target: "one of 64 nodes dies: all know within 5 s",
        measure: Measure::Within(5, scenarios::node_dies::<64>),
    },
    Row {
        name: "partition",
        target: "a busy 20 s partition: no minority write; all up within 5 s",
        measure: Measure::Within(5, scenarios::partition_heals),
    },
    Row {
        name: "rolling",
        target: "all agents restart in turn: same pids, whole output",
        measure: Measure::Holds(scenarios::rolling_restart),
    },
    Row {
        name: "power-cut",
        target: "all die, the council returns on new ports: nothing lost",
        measure: Measure::Holds(scenarios::power_cut),
    },
    Row {
        name: "half",
        target: "half the nodes die: a job sent to the rest ends within 10 s",
        measure: Measure::Within(10, scenarios::half_die::<true>),
    },
    Row {
        name: "half-blind",
        target: "the same, for a job that names no nodes",
        measure: Measure::Within(10, scenarios::half_die::<false>),
    },
    Row {
        name: "saturation",
        target: "busy cores and 5% loss for 5 minutes: no node marked down",
        measure: Measure::Saturation,
    },
];

struct Options {
    trials: usize,
    saturation: Duration,
    rows: Vec<&'static Row>,
}

fn parse(arguments: impl Iterator<Item = String>) -> Result<Options, String> {
    let mut options = Options {
        trials: DEFAULT_TRIALS,
        saturation: SATURATION,
        rows: Vec::new(),
    };
    for argument in arguments {
        let count = |text: &str| {
            let count = text.parse::<usize>().ok().filter(|&count| count > 0);
            count.ok_or(format!("{argument} needs a positive number"))
        };
        match argument.split_once('=') {
            Some(("--trials", text)) => options.trials = count(text)?,
            Some(("--saturate", text)) => {
                options.saturation = Duration::from_secs(count(text)? as u64)
            }
            // Cargo passes this.
            None if argument == "--bench" => {}
            _ => {
                let names = ROWS.map(|row| row.name).join(", ");
                let row = ROWS.iter().find(|row| row.name == argument);
                options
                    .rows
                    .push(row.ok_or(format!("there is no row {argument}; choose from {names}"))?);
            }
        }
    }
    if options.rows.is_empty() {
        options.rows.extend(&ROWS);
    }
    Ok(options)
}

/// What was measured, as `Ok` if it meets the target.
fn measure(row: &Row, options: &Options) -> Result<String, String> {
    let trials = 0..options.trials;
    match row.measure {
        Measure::Within(seconds, trial) => {
            let mut times = trials.map(trial).collect::<Result<Vec<_>, _>>()?;
            times.sort();
            let (best, worst) = (times[0], times[times.len() - 1]);
            let text = format!(
                "{:.2} s (best {:.2} s)",
                worst.as_secs_f64(),
                best.as_secs_f64()
            );
            if worst <= Duration::from_secs(seconds) {
                Ok(text)
            } else {
                Err(text)
            }
        }
        Measure::Holds(trial) => Ok(trials.map(trial).collect::<Result<Vec<_>, _>>()?.remove(0)),
        Measure::Saturation => scenarios::saturate(options.saturation),
    }
}

fn main() -> ExitCode {
    let options = match parse(std::env::args().skip(1)) {
        Ok(options) => options,
        Err(error) => {
            eprintln!("failover: {error}");
            return ExitCode::from(2);
        }
    };
    let print = |name: &str, target: &str, measured: &str, verdict: &str| {
        println!("| {name:10} | {target:60} | {measured:36} | {verdict:9} |");
    };
    print(
        "row",
        "target",
        &format!("measured (worst of {})", options.trials),
        "verdict",
    );
    print("---", "---", "---", "---");
    let mut status = ExitCode::SUCCESS;
    for row in &options.rows {
        let outcome = std::panic::catch_unwind(|| measure(row, &options));
        let is_short =
            matches!(row.measure, Measure::Saturation) && options.saturation < SATURATION;
        match outcome.unwrap_or(Err("failed; see above".into())) {
            Ok(measured) => print(
                row.name,
                row.target,
                &measured,
                if is_short { "too short" } else { "met" },
            ),
            Err(measured) => {
                print(row.name, row.target, &measured, "missed");
                status = ExitCode::FAILURE;
            }
        }
    }
    status
}
