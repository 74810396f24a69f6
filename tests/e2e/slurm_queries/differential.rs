//! The same queue and the same command lines, on real Slurm and on Banyan.

use std::process::Command;

use banyan_tests::{Cluster, RunCaptured, Slurm, wait_until};

/// Each line is a script for `sh`. One that begins with `until ` is repeated until it succeeds, and is not
/// compared. The nodes are `$A` and `$B`.
const LINES: &str = include_str!("lines.txt");

/// Runs the line `$1`, and replaces what must differ: times, and the names of nodes, users and directories.
const RUNNER: &str = r#"
export SBATCH_ACCOUNT=root SBATCH_QOS=normal
sh -c "$1" >stdout 2>stderr
status=$?
{ cat stdout; grep . stderr | sed 's/^/stderr: /'; } | sed -E "
    s/[0-9]{4}-[0-9]{2}-[0-9]{2}T[0-9:]{8}/YYYY-MM-DDThh:mm:ss/g
    s/^[A-Z][a-z]{2} [A-Z][a-z]{2} [0-9 :]{16}$/DATE/
    s/(^|[ |=])[0-4]:[0-9]{2}($|[ |])/\1m:ss\2/g
    s/(^|[ |=])00:0[0-4]:[0-9]{2}/\1hh:mm:ss/g
    s/\b$A\b/nA/g; s/\b$B\b/nB/g; s/\b(s\[1-2|n\[0-1)\]/n[A-B]/g
    s|$PWD|DIR|g
    s/CLUSTER: (test|banyan)/CLUSTER: name/
    s/$(printf %8.8s "$(id -un)")/    root/g; s/\b$(id -un)\b/root/g"
echo "status $status"
"#;

const SLURM_SETTINGS: &str = "Licenses=matlab:5
PartitionName=short Nodes=s2 MaxTime=30 DefaultTime=10 MaxNodes=1
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
";

const BANYAN_SETTINGS: &str = r#"
[[partition]]
name = "all"
default = true
[[partition]]
name = "short"
nodes = "n1"
max_time = 30
default_time = 10
max_nodes = 1
[[node]]
names = "n[0-1]"
memory = 1000
[licenses]
matlab = 5
"#;

/// The normalised output and status of each line that is compared.
fn transcript(shell: impl Fn() -> Command, [a, b]: [&str; 2]) -> Vec<(&'static str, String)> {
    let run = |line| {
        let mut shell = shell();
        shell
            .env("A", a)
            .env("B", b)
            .env("TZ", &*super::NOON_ZONE)
            .args(["-c", RUNNER, "runner", line]);
        shell.run().ok()
    };
    let mut results = Vec::new();
    for line in LINES
        .lines()
        .filter(|line| !line.is_empty() && !line.starts_with('#'))
    {
        match line.strip_prefix("until ") {
            Some(test) => wait_until(test, || run(test).ends_with("status 0\n")),
            None => results.push((line, run(line))),
        }
    }
    results
}

#[test]
fn listings_and_errors_are_those_of_slurm() {
    let (theirs, ours) = std::thread::scope(|scope| {
        let theirs = scope.spawn(|| {
            let slurm = Slurm::with_accounting(2, 4, SLURM_SETTINGS);
            transcript(|| slurm.command("sh"), ["s1", "s2"])
        });
        let cluster = super::start(Cluster::plan(2).cores(4).config(BANYAN_SETTINGS));
        let ours = transcript(|| cluster.command("sh"), ["n0", "n1"]);
        (theirs.join().unwrap(), ours)
    });
    assert!(ours.len() > 100);
    let differences = theirs
        .iter()
        .zip(&ours)
        .filter(|(theirs, ours)| theirs != ours);
    let report = String::from_iter(differences.map(|((line, theirs), (_, ours))| {
        format!("$ {line}\n--- Slurm\n{theirs}--- Banyan\n{ours}\n")
    }));
    assert!(report.is_empty(), "\n{report}");
}
