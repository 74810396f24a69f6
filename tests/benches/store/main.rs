//! Measures the key-value store on 16 durable agents with fanout 2, from a deepest leaf.
//!
//! ```text
//! cargo bench -p banyan-tests --bench store -- [GROUP...]
//! ```
//!
//! Each group has an instance of its own. The exit status is 1 if any row misses its target.

mod bulk;
mod load;
mod rates;

use std::process::ExitCode;

use banyan_tests::Cluster;

type Group = (&'static str, fn(&mut Report));

/// `large` is first, as it counts the memory of every process that has ended before.
const GROUPS: [Group; 5] = [
    ("large", bulk::large),
    ("rates", rates::rates),
    ("million", rates::million),
    ("overwrites", bulk::overwrites),
    ("broadcast", bulk::broadcast),
];

#[derive(Default)]
struct Report {
    has_missed: bool,
}

impl Report {
    fn row(&mut self, work: &str, target: &str, measured: &str, is_met: bool) {
        self.has_missed |= !is_met;
        let verdict = if is_met { "met" } else { "missed" };
        println!("| {work:48} | {target:24} | {measured:40} | {verdict:6} |");
    }

    fn at_least(&mut self, work: &str, target: f64, measured: f64, unit: &str) {
        let [wanted, got] = [target, measured].map(|number| format!("{number:.0}{unit}"));
        self.row(
            work,
            &format!("at least {wanted}"),
            &got,
            measured >= target,
        );
    }

    fn at_most(&mut self, work: &str, target: f64, measured: f64, unit: &str) {
        let [wanted, got] = [target, measured].map(|number| format!("{number:.0}{unit}"));
        self.row(work, &format!("at most {wanted}"), &got, measured <= target);
    }
}

/// An instance with fanout 2, and the node that is farthest from its root.
fn instance(count: usize) -> (Cluster, usize) {
    let cluster = Cluster::plan(count).fanout(2).start();
    let tree = cluster.await_balanced_tree(2);
    let depth = |node: &usize| std::iter::successors(Some(*node), |node| tree[node]).count();
    let leaf = (0..count).max_by_key(depth).expect("there are nodes");
    (cluster, leaf)
}

fn main() -> ExitCode {
    let named = Vec::from_iter(
        std::env::args()
            .skip(1)
            .filter(|argument| argument != "--bench"),
    );
    let names = GROUPS.map(|(name, _)| name);
    if let Some(unknown) = named
        .iter()
        .find(|argument| !names.contains(&argument.as_str()))
    {
        eprintln!(
            "store: there is no group {unknown}; choose from {}",
            names.join(", ")
        );
        return ExitCode::from(2);
    }
    let mut report = Report::default();
    for (name, measure) in GROUPS {
        if named.is_empty() || named.iter().any(|argument| argument == name) {
            measure(&mut report);
        }
    }
    ExitCode::from(u8::from(report.has_missed))
}
