//! Small reads and writes.

use banyan_api::message::{Query, Read, Request};

use crate::load::{Load, commit, small_put};
use crate::{Report, instance};

const SECONDS: u64 = 5;
const IN_FLIGHT: usize = 512;
const KEYS_PER_TXN: usize = 1000;

fn key(number: usize) -> String {
    format!("bench/{number}")
}

fn fill(load: &mut Load, count: usize) {
    let txn = |first| commit((first..first + KEYS_PER_TXN).map(|number| small_put(key(number))));
    load.run(4, (0..count).step_by(KEYS_PER_TXN).map(txn));
}

fn any_write(count: usize) -> Request {
    commit([small_put(key(fastrand::usize(..count)))])
}

pub fn rates(report: &mut Report) {
    const KEYS: usize = 10_000;
    let (cluster, leaf) = instance(16);
    let mut load = Load::new(&cluster.socket(leaf));
    fill(&mut load, KEYS);
    let write = || any_write(KEYS);
    let read = || Request::Query(Query::Get(key(fastrand::usize(..KEYS))));
    let cached = || Request::Read(Read::Cached(key(fastrand::usize(..KEYS))));
    let rows: [(_, _, _, fn() -> Request); 5] = [
        ("commits, one at a time", 500.0, 1, write),
        ("commits, 512 in flight", 10_000.0, IN_FLIGHT, write),
        ("linearizable reads, one at a time", 1500.0, 1, read),
        (
            "linearizable reads, 512 in flight",
            20_000.0,
            IN_FLIGHT,
            read,
        ),
        ("cached reads, one at a time", 20_000.0, 1, cached),
    ];
    for (work, target, in_flight, next) in rows {
        report.at_least(work, target, load.run_for(SECONDS, in_flight, next), "/s");
    }
}

/// Many writes in flight run through several checkpoints, and so pay for the index as well.
pub fn million(report: &mut Report) {
    let (cluster, leaf) = instance(16);
    let mut load = Load::new(&cluster.socket(leaf));
    let [few, many] = [1000, 1_000_000].map(|count| {
        fill(&mut load, count);
        [(SECONDS, 1), (3 * SECONDS, IN_FLIGHT)]
            .map(|(seconds, in_flight)| load.run_for(seconds, in_flight, || any_write(count)))
    });
    for (index, how) in ["one at a time", "512 in flight"].into_iter().enumerate() {
        let (few, many) = (few[index], many[index]);
        report.row(
            &format!("a write among 1,000,000 keys, {how}"),
            "twice that among 1,000",
            &format!("{:.2} times ({many:.0}/s, {few:.0}/s)", few / many),
            few <= 2.0 * many,
        );
    }
}
