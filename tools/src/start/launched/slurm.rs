//! Finding out how many CPUs and how much memory Slurm has given to this task. Slurm hides other jobs'
//! GPUs, but it binds CPUs and limits memory only if the site has set that up.

use std::process::Command;

use banyan_sched::Memory;
use banyan_sched::units::parse_mebibytes;

use super::launcher::{env_number, env_text};
use crate::slurm::find_real_command;

/// This task's CPUs. Without `-c`, the tasks on a node divide their step's CPUs evenly.
pub fn cpus() -> u32 {
    let share = || {
        let tasks = env_text("SLURM_GTIDS")?.split(',').count() as u32;
        Some(env_number::<u32>("SLURM_CPUS_ON_NODE")? / tasks)
    };
    let cpus = env_number("SLURM_CPUS_PER_TASK").or_else(share);
    cpus.unwrap_or(1).max(1)
}

/// The job's memory request. An `srun` outside an allocation sets no variable for it, so this may run
/// `scontrol`. Call it on one task only, to limit the load on Slurm's controller.
pub fn memory() -> Option<Memory> {
    let from_scontrol = || {
        let job = env_text("SLURM_JOB_ID")?;
        let output = Command::new(find_real_command("scontrol")?)
            .args(["show", "job", &job])
            .output()
            .ok()?;
        parse_job_memory(&String::from_utf8_lossy(&output.stdout))
    };
    (env_number("SLURM_MEM_PER_CPU").map(Memory::PerCpu))
        .or(env_number("SLURM_MEM_PER_NODE").map(Memory::PerNode))
        .or_else(from_scontrol)
}

fn parse_job_memory(job: &str) -> Option<Memory> {
    // Look only at the line with the memory. The job's name comes earlier, and may contain any text.
    let line = job
        .lines()
        .find(|text| text.trim_start().starts_with("MinCPUsNode="))?;
    let mib = |name| {
        let value = line.split(' ').find_map(|field| field.strip_prefix(name))?;
        parse_mebibytes(value).ok()
    };
    (mib("MinMemoryCPU=").map(Memory::PerCpu)).or(mib("MinMemoryNode=").map(Memory::PerNode))
}
