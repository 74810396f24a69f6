//! Compares the rate of one-task jobs on real agents that have 10,000 users in 1,000 accounts with the rate on
//! agents that have no accounts.
//!
//! ```text
//! cargo bench -p banyan-tests --bench limits
//! ```
//!
//! The exit status is 1 if the rate with limits is more than 10% lower. `BANYAN_BENCH_JOBS` changes the number of
//! jobs in each turn.

#[allow(dead_code, reason = "the scheduler's benchmark uses the rest")]
#[path = "../../sched/benches/common/site.rs"]
mod site;

use std::process::ExitCode;
use std::time::Instant;

use banyan_api::Client;
use banyan_sched::ResourceKind;
use banyan_tests::Cluster;

use self::site::edits::{member, terms};
use self::site::site;

const NODES: usize = 4;
const DEFAULT_JOBS: usize = 5000;
/// How many turns each instance gets. The machine's speed drifts, so only neighbouring turns are compared.
const TURNS: usize = 7;
const TARGET: f64 = 0.9;
/// An account at the bottom of the tree, which has a budget.
const LAB: &str = "lab7";

/// Runs an array of jobs that do nothing, and returns the jobs per second.
fn rate(cluster: &Cluster, jobs: usize) -> f64 {
    let mut command = cluster.banyan(&format!(
        "submit --wait -A {LAB} -q bulk -t 10 -a 1-{jobs} /bin/true"
    ));
    let began = Instant::now();
    assert!(command.output().unwrap().status.success());
    jobs as f64 / began.elapsed().as_secs_f64()
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn main() -> ExitCode {
    let jobs =
        std::env::var("BANYAN_BENCH_JOBS").map_or(DEFAULT_JOBS, |text| text.parse().unwrap());
    let [plain, limited] = [(); 2].map(|()| Cluster::plan(NODES).fresh().start());
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap();
    let (mut client, mut edits) = (Client::new(limited.socket(0)), site());
    let mut own = member(nix::unistd::getuid().as_raw(), LAB, terms("user_jobs=5000"));
    // Accounts know the uid 0 only by its name.
    if let banyan_sched::AccountEdit::Member(name, ..) = &mut own
        && name.user == "0"
    {
        name.user = "root".into();
    }
    edits.push(own);
    runtime
        .block_on(client.edit_accounts(edits))
        .unwrap()
        .unwrap();

    let turns = Vec::from_iter((0..TURNS).map(|turn| match turn % 2 {
        0 => (rate(&plain, jobs), rate(&limited, jobs)),
        _ => {
            let first = rate(&limited, jobs);
            (rate(&plain, jobs), first)
        }
    }));
    let associations = runtime
        .block_on(Client::new(limited.socket(0)).associations())
        .unwrap();
    let is_charged = |info: &banyan_sched::AssociationInfo| {
        info.account == LAB && info.load.spent[ResourceKind::Cpus] > 0.0
    };
    assert!(
        associations.iter().any(is_charged),
        "the jobs ran under the limits"
    );

    let ratio = median(turns.iter().map(|(without, with)| with / without));
    println!(
        "{TURNS} turns of {jobs} jobs: {:.0}/s with limits and {:.0}/s without; the median ratio is {ratio:.2}",
        median(turns.iter().map(|turn| turn.1)),
        median(turns.iter().map(|turn| turn.0)),
    );
    if ratio < TARGET {
        println!("missed: a ratio of at least {TARGET}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
