//! How many batch scripts a second, beside Slurm on the same nodes and with the same commands.

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use banyan_tests::{Cluster, Slurm};

use crate::table::Table;
use crate::time;

const NODES: usize = 4;
/// Slurm keeps a CPU for about a second for each job, and needs this many to be bound by the machine.
const CPUS: u32 = 64;
const SCRIPTS: u64 = 1200;
const SCRIPTS_VARIABLE: &str = "BANYAN_BENCH_SCRIPTS";
const CLIENTS: usize = 4;
const MAX_WAIT: Duration = Duration::from_secs(600);

/// After Slurm's guide to high throughput. Its sample delays are for a long queue on a large cluster,
/// and would leave these nodes idle.
const SLURM_SETTINGS: &str = "SchedulerType=sched/builtin
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
SelectTypeParameters=CR_CPU
PriorityType=priority/basic
AccountingStorageType=accounting_storage/none
JobAcctGatherType=jobacct_gather/none
JobCompType=jobcomp/none
ProctrackType=proctrack/pgid
SlurmctldPort=6817-6820
MaxJobCount=100000
MaxArraySize=100001
MinJobAge=5
SlurmctldDebug=error
SlurmdDebug=error
";

/// From the first submission until all scripts have run. Each adds a byte to a file, so that neither
/// system is asked how far it is.
fn rate(mut shell: Command, directory: &Path, program: &str, count: u64, is_array: bool) -> f64 {
    std::fs::write(directory.join("job.sh"), "#!/bin/sh\necho >>done\n").unwrap();
    let submit = format!("{program} -o /dev/null");
    let line = match is_array {
        true => format!("{submit} -a 1-{count} job.sh"),
        false => format!("seq {count} | xargs -P {CLIENTS} -I @ {submit} job.sh"),
    };
    let began = Instant::now();
    time(shell.args(["-c", &line]));
    while !std::fs::metadata(directory.join("done")).is_ok_and(|done| done.len() >= count) {
        assert!(began.elapsed() < MAX_WAIT, "`{line}` has not run them all");
        std::thread::sleep(Duration::from_millis(20));
    }
    count as f64 / began.elapsed().as_secs_f64()
}

pub fn beside_slurm(table: &mut Table) {
    let count = std::env::var(SCRIPTS_VARIABLE).map_or(SCRIPTS, |count| count.parse().unwrap());
    for (shape, is_array) in [("one by one", false), ("as an array", true)] {
        let ours = {
            let cluster = Cluster::plan(NODES).cores(CPUS).fresh().start();
            let (shell, directory) = (cluster.command("sh"), cluster.directory());
            rate(shell, directory, "banyan batch", count, is_array)
        };
        let slurm = Slurm::with_cpus(NODES, CPUS, SLURM_SETTINGS);
        let theirs = rate(
            slurm.command("sh"),
            slurm.directory(),
            "sbatch",
            count,
            is_array,
        );
        table.report(
            &format!("{count} batch scripts on {NODES} nodes of {CPUS} CPUs, {shape}"),
            &format!("{ours:.0}/s"),
            &format!("Slurm {theirs:.0}/s"),
        );
    }
}
