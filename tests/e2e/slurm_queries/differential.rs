//! The same queue and the same command lines, on real Slurm and on Banyan.

use std::process::Command;

use banyan_tests::{Cluster, RunCaptured, Slurm, wait_until};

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
tier = 1
[[partition]]
name = "short"
tier = 1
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

const SLURM_ACCOUNT_SETTINGS: &str = "PartitionName=other Nodes=ALL
AccountingStorageEnforce=limits,qos,safe
EnforcePartLimits=ANY
PriorityType=priority/multifactor
PriorityCalcPeriod=1
PriorityDecayHalfLife=0
PriorityUsageResetPeriod=NONE
PriorityWeightFairshare=12000
PriorityWeightQOS=5200
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
";

const BANYAN_ACCOUNT_SETTINGS: &str = r#"
[sched]
age_priority = 0
fair_share_priority = 12000
qos_priority = 5200
half_life = "unlimited"
fair_share_interval = "1s"
[[partition]]
name = "all"
default = true
[[partition]]
name = "other"
[[node]]
names = "n[0-1]"
memory = 1000
"#;

/// The normalised output and status of each of `lines` that is compared. Each line is a script for `sh`. One that
/// begins with `until ` is repeated until it succeeds, and is not compared. The nodes are `$A` and `$B`.
fn transcript(
    lines: &'static str,
    shell: impl Fn() -> Command,
    [a, b]: [&str; 2],
) -> Vec<(&'static str, String)> {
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
    for line in lines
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

/// Runs `lines` on two nodes of each system, and asserts that they give the same. Returns how many it compared.
fn compare(lines: &'static str, cpus: u32, slurm_settings: &str, banyan_settings: &str) -> usize {
    let (theirs, ours) = std::thread::scope(|scope| {
        let theirs = scope.spawn(|| {
            let slurm = Slurm::with_accounting(2, cpus, slurm_settings);
            transcript(lines, || slurm.command("sh"), ["s1", "s2"])
        });
        let cluster = super::start(Cluster::plan(2).cores(cpus).config(banyan_settings));
        let ours = transcript(lines, || cluster.command("sh"), ["n0", "n1"]);
        (theirs.join().unwrap(), ours)
    });
    let differences = theirs
        .iter()
        .zip(&ours)
        .filter(|(theirs, ours)| theirs != ours);
    let report = String::from_iter(differences.map(|((line, theirs), (_, ours))| {
        format!("$ {line}\n--- Slurm\n{theirs}--- Banyan\n{ours}\n")
    }));
    assert!(report.is_empty(), "\n{report}");
    ours.len()
}

#[test]
fn listings_and_errors_are_those_of_slurm() {
    assert!(
        compare(
            include_str!("lines.txt"),
            4,
            SLURM_SETTINGS,
            BANYAN_SETTINGS
        ) > 100
    );
}

#[test]
fn accounts_and_limits_are_those_of_slurm() {
    let lines = include_str!("account_lines.txt");
    assert!(compare(lines, 16, SLURM_ACCOUNT_SETTINGS, BANYAN_ACCOUNT_SETTINGS) > 50);
}

#[test]
#[ignore = "long"]
fn reservations_suspension_and_the_terms_of_preemption_are_those_of_slurm() {
    let lines = include_str!("reservation_lines.txt");
    assert!(compare(lines, 4, SLURM_SETTINGS, BANYAN_SETTINGS) > 30);
}

/// Slurm brings fair share up to date only once a minute.
#[test]
#[ignore = "long"]
fn fair_share_and_the_order_of_jobs_are_those_of_slurm() {
    let lines = include_str!("fair_share_lines.txt");
    assert!(compare(lines, 4, SLURM_ACCOUNT_SETTINGS, BANYAN_ACCOUNT_SETTINGS) > 10);
}
