//! Measures how soon an urgent job runs after the last of its victims has exited, under Banyan and under Slurm.
//!
//! ```text
//! cargo bench -p banyan-tests --bench urgent
//! ```
//!
//! The exit status is 1 if Banyan's worst time misses its target.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, ExitCode};
use std::time::Duration;

use banyan_tests::{Cluster, RunCaptured, Slurm, print_header, print_row, wait_until};

const NODES: usize = 4;
/// Each has one core, and together they fill the nodes.
const VICTIMS: usize = 2 * NODES;
const TRIALS: usize = 21;
const TARGET: Duration = Duration::from_millis(200);

const VICTIM: &str = "#!/bin/sh
trap 'date +%s%N >>exits; exit' TERM
echo >>starts
sleep 600 & wait
";
const BANYAN_CONFIG: &str = r#"
[[partition]]
name = "all"
preempt = "cancel"

[[partition]]
name = "urgent"
tier = 1
"#;
const SLURM_CONFIG: &str = "PreemptType=preempt/partition_prio
PreemptMode=CANCEL
PartitionName=urgent Nodes=ALL PriorityTier=2
DefMemPerCPU=100
SchedulerParameters=sched_min_interval=0,sched_interval=1,bf_interval=1,batch_sched_delay=0
";

/// The latest of the times in `text`, which has one on each line, in nanoseconds.
fn latest(text: &str) -> Duration {
    let times = text.lines().map(|line| line.parse().unwrap());
    Duration::from_nanos(times.max().unwrap())
}

/// The time from the last victim's exit until the urgent job's last task runs. `submit` and `run` are the
/// commands that queue a script and run tasks.
fn trial(
    directory: &Path,
    [submit, run]: [&str; 2],
    command: impl Fn(&str) -> Command,
) -> Duration {
    let read = |name| fs::read_to_string(directory.join(name)).unwrap();
    for (name, text) in [("victim", VICTIM), ("starts", ""), ("exits", "")] {
        fs::write(directory.join(name), text).unwrap();
    }
    fs::set_permissions(directory.join("victim"), Permissions::from_mode(0o755)).unwrap();
    command(&format!("{submit} -a 1-{VICTIMS} ./victim"))
        .run()
        .ok();
    wait_until("the victims", || read("starts").lines().count() == VICTIMS);
    let mut urgent = command(&format!("{run} -p urgent -N {NODES} -c 2 date +%s%N"));
    let (started, exits) = (latest(&urgent.run().ok()), read("exits"));
    assert_eq!(exits.lines().count(), VICTIMS);
    started - latest(&exits)
}

fn main() -> ExitCode {
    print_header("trials");
    let cluster = Cluster::plan(NODES)
        .cores(2)
        .config(BANYAN_CONFIG)
        .fresh()
        .start();
    let under_banyan = |_| {
        trial(cluster.directory(), ["submit", "run"], |line| {
            cluster.banyan(line)
        })
    };
    let [_, worst] = print_row("Banyan", (0..TRIALS).map(under_banyan).collect());
    drop(cluster);

    let slurm = Slurm::new(NODES, SLURM_CONFIG);
    let under_slurm = |_| {
        trial(slurm.directory(), ["sbatch", "srun"], |line| {
            slurm.command(line)
        })
    };
    print_row("Slurm", (0..TRIALS).map(under_slurm).collect());
    if worst > TARGET {
        println!("missed: an urgent job must start within {TARGET:?} of its victims' exit");
    }
    ExitCode::from(u8::from(worst > TARGET))
}
