//! Runs a scenario with many random seeds, on several threads. A run that fails or panics does not stop the
//! others.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::num::NonZero;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, mpsc};
use std::thread;

use crate::scenario::ScenarioReport;

/// The usual stack size of a main thread, so that a seed behaves the same here as when it runs alone.
const STACK_BYTES: usize = 8 << 20;

/// Runs one seed. Returns its digest, and a message if it failed or panicked.
fn try_seed(run: impl Fn(u64) -> ScenarioReport, seed: u64) -> (String, Option<String>) {
    match catch_unwind(AssertUnwindSafe(|| run(seed))) {
        Ok(report) => (report.digest, report.result.err().map(|e| e.to_string())),
        Err(panic) => {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let message = text.or(panic.downcast_ref::<&str>().copied());
            let failure = format!("panic: {}", message.unwrap_or_default());
            (String::new(), Some(failure))
        }
    }
}

/// Calls `run` for each seed, writes each failure and then a summary to `out`, and returns the seeds that
/// failed. The output is in seed order, whatever the number of threads.
pub fn run_seeds(
    seeds: Range<u64>,
    threads: NonZero<usize>,
    run: impl Fn(u64) -> ScenarioReport + Sync,
    out: &mut impl Write,
) -> io::Result<Vec<u64>> {
    let (mut digests, mut failed) = (blake3::Hasher::new(), Vec::new());
    let untried = Mutex::new(seeds.clone());
    let next_seed = || untried.lock().ok()?.next();
    thread::scope(|scope| {
        let (sender, results) = mpsc::channel();
        for _ in (0..threads.get()).zip(seeds.clone()) {
            let (sender, run) = (sender.clone(), &run);
            let work = move || {
                while let Some(seed) = next_seed()
                    && sender.send((seed, try_seed(run, seed))).is_ok()
                {}
            };
            thread::Builder::new()
                .stack_size(STACK_BYTES)
                .spawn_scoped(scope, work)?;
        }
        drop(sender);
        let (mut finished, mut next_to_report) = (BTreeMap::new(), seeds.start);
        for (seed, result) in results {
            finished.insert(seed, result);
            while let Some((digest, failure)) = finished.remove(&next_to_report) {
                digests.update(digest.as_bytes());
                if let Some(failure) = failure {
                    writeln!(out, "seed {next_to_report} FAILED: {failure}")?;
                    failed.push(next_to_report);
                }
                next_to_report += 1;
            }
        }
        io::Result::Ok(())
    })?;
    let count = seeds.end.saturating_sub(seeds.start);
    let passed = count - failed.len() as u64;
    writeln!(out, "{passed} of {count} seeds passed")?;
    if !failed.is_empty() {
        let list = Vec::from_iter(failed.iter().map(u64::to_string));
        writeln!(out, "failed seeds: {}", list.join(" "))?;
    }
    writeln!(out, "digest {:.32}", digests.finalize().to_hex())?;
    Ok(failed)
}
