//! Runs many seeds on several threads, and goes on past those that fail or panic.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::num::NonZero;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, mpsc};
use std::thread;

use crate::scenario::Report;

/// As much as a main thread has.
const STACK_BYTES: usize = 8 << 20;

/// A run's digest, and why it has failed if it has.
fn try_seed(run: impl Fn(u64) -> Report, seed: u64) -> (String, Option<String>) {
    match catch_unwind(AssertUnwindSafe(|| run(seed))) {
        Ok(report) => (
            report.digest,
            report.verdict.err().map(|violation| violation.to_string()),
        ),
        Err(panic) => {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let message = text.or(panic.downcast_ref::<&str>().copied());
            (
                String::new(),
                Some(format!("panic: {}", message.unwrap_or_default())),
            )
        }
    }
}

/// Writes each failure and then a summary to `out`, and gives the seeds that have failed. The
/// output is in the order of the seeds, whatever the number of threads.
pub fn sweep(
    seeds: Range<u64>,
    threads: NonZero<usize>,
    run: impl Fn(u64) -> Report + Sync,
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
        let (mut early, mut due) = (BTreeMap::new(), seeds.start);
        for (seed, result) in results {
            early.insert(seed, result);
            while let Some((digest, failure)) = early.remove(&due) {
                digests.update(digest.as_bytes());
                if let Some(failure) = failure {
                    writeln!(out, "seed {due} FAILED: {failure}")?;
                    failed.push(due);
                }
                due += 1;
            }
        }
        io::Result::Ok(())
    })?;
    let count = seeds.end.saturating_sub(seeds.start);
    writeln!(
        out,
        "{} of {count} seeds passed",
        count - failed.len() as u64
    )?;
    if !failed.is_empty() {
        let list = Vec::from_iter(failed.iter().map(u64::to_string));
        writeln!(out, "failed seeds: {}", list.join(" "))?;
    }
    writeln!(out, "digest {:.32}", digests.finalize().to_hex())?;
    Ok(failed)
}
