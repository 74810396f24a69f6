//! `seff`: compares what a job has used with what it was given.

use std::ffi::OsString;
use std::time::Duration;

use banyan_api::message::JobFilter;
use banyan_api::report::Parts;
use banyan_sched::{Exit, JobState, Memory};

use super::job::Job;
use super::states::State;
use super::syntax::Support::{Does, Refused};
use super::syntax::{Syntax, complain};
use super::values;
use crate::console;
use crate::failure::{Failure, Outcome};
use crate::slurm::CLUSTER_NAME;

const SYNTAX: Syntax = Syntax {
    name: "seff",
    operands: "JOB",
    options: &[
        (
            "debug",
            'd',
            "",
            Refused("`banyan show --json` gives the raw data"),
        ),
        ("help", 'h', "", Does("Print this help")),
        ("version", 'v', "", Does("Print the version")),
    ],
};

/// Runs `seff`.
pub fn seff(words: Vec<OsString>) -> Outcome {
    SYNTAX.run(words, async |options, cluster| {
        let [id] = &options.operands[..] else {
            console::print(SYNTAX.help())?;
            return Err(Failure::silent(1));
        };
        let not_found = || complain("Job not found.").with_status(2);
        let targets = cluster.job_targets([id.as_str()], |_| not_found()).await?;
        let jobs = cluster
            .jobs(&targets, JobFilter::default(), Parts::default())
            .await?;
        // In Slurm the id of an array is also that of its last member.
        let lines = describe(jobs.last().ok_or_else(not_found)?);
        console::print(String::from_iter(
            lines.iter().map(|line| console::escape(line) + "\n"),
        ))
    })
}

fn describe(job: &Job) -> Vec<String> {
    let (info, tres) = (&job.info, job.tres());
    let (state, nodes) = (job.recorded_state(), tres.nodes.max(1));
    let mut lines = vec![format!("Job ID: {}", job.raw_id())];
    lines.extend(info.array.map(|_| format!("Array Job ID: {}", job.id())));
    lines.push(format!("Cluster: {CLUSTER_NAME}"));
    lines.push(format!(
        "User/Group: {}/{}",
        info.user,
        values::group_name(job.extras.gid)
    ));
    lines.push(match info.state.has_ended() {
        true => format!(
            "State: {} (exit code {})",
            state.name,
            if let Some(Exit::Code(code)) = info.exit {
                code
            } else {
                0
            }
        ),
        false => format!("State: {}", state.name),
    });
    match tres.cpus {
        1 => lines.push("Cores: 1".into()),
        cpus => lines.extend([
            format!("Nodes: {nodes}"),
            format!("Cores per node: {}", cpus / nodes),
        ]),
    }
    if state == State::PENDING {
        lines.push("Efficiency not available for jobs in the PENDING state.".into());
        return lines;
    }
    let usage = info.usage.unwrap_or_default();
    let core_time = Duration::from_secs(job.elapsed().as_secs().saturating_mul(tres.cpus));
    // Only the peak of the busiest node is known, so the other nodes are taken to have used as much.
    let (used_kib, given_kib) = (
        usage.peak_kib.saturating_mul(nodes),
        tres.memory_mib.saturating_mul(1024),
    );
    let (parts, unit) = match job.extras.request.memory {
        Memory::PerCpu(_) => (tres.cpus.max(1), "core"),
        _ => (nodes, "node"),
    };
    let cpu_share = percent(usage.cpu_time().as_secs(), core_time.as_secs());
    lines.extend([
        format!("CPU Utilized: {}", values::duration(usage.cpu_time())),
        format!(
            "CPU Efficiency: {cpu_share} of {} core-walltime",
            values::duration(core_time)
        ),
        format!("Job Wall-clock time: {}", values::duration(job.elapsed())),
        format!(
            "Memory Utilized: {}{}",
            size(used_kib),
            if nodes > 1 {
                " (estimated maximum)"
            } else {
                ""
            }
        ),
        format!(
            "Memory Efficiency: {} of {} ({}/{unit})",
            percent(used_kib, given_kib),
            size(given_kib),
            size(given_kib / parts)
        ),
    ]);
    if matches!(info.state, JobState::Running | JobState::Suspended) {
        lines.push(
            "WARNING: Efficiency statistics are complete only after the job has ended.".into(),
        );
    }
    lines
}

fn percent(part: u64, whole: u64) -> String {
    let fraction = if whole == 0 {
        0.0
    } else {
        part as f64 / whole as f64
    };
    format!("{:.2}%", 100.0 * fraction)
}

fn size(kibibytes: u64) -> String {
    let power = kibibytes.checked_ilog(1024).unwrap_or(1).min(4);
    let unit = ["KB", "MB", "GB", "TB", "PB"][power as usize];
    format!(
        "{:.2} {unit}",
        kibibytes as f64 / 1024_f64.powi(power as i32)
    )
}
