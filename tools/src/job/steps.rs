//! Presents the steps in a job's log.

use std::time::Duration;

use banyan_api::view::{JobDetail, JobInfo};
use banyan_sched::{JobKind, StepLog, StepRecord, count, units};

use super::{JobName, list};
use crate::console;
use crate::failure::{Failure, Outcome};
use crate::table::{Cell, Table};

/// Describes the steps of `job` that `name` stands for, as the instance inside `job` would have.
pub fn recorded_step(job: &JobDetail, name: &JobName) -> Outcome<Vec<JobDetail>> {
    let is_named = |step: &&StepRecord| name.names_step(step);
    let records = job.steps.iter().flat_map(|log| &log.records);
    let steps = Vec::from_iter(records.filter(is_named).map(|step| to_detail(job, step)));
    if steps.is_empty() {
        let (job, step) = (&name.instance, name.instance.join(name.id.into()));
        return Err(Failure::new(format!(
            "job {job} has kept no record of {step}; `banyan show {job}` gives the totals of its steps"
        )));
    }
    Ok(steps)
}

fn to_detail(job: &JobDetail, step: &StepRecord) -> JobDetail {
    let mut detail = JobDetail {
        info: job.info.step(step),
        uid: job.uid,
        cores: step.cores,
        ..JobDetail::default()
    };
    // A command that was cut inside quotes counts as one word.
    let words = shlex::split(&step.command).unwrap_or(vec![step.command.clone()]);
    detail.spec.process.command = words.into_iter().map(Into::into).collect();
    detail.spec.name = step.name.clone();
    if let Some(files) = step.files.clone() {
        let process = &mut detail.spec.process;
        (process.directory, process.output, process.error) =
            (files.directory, files.output, files.error);
        detail.spec.kind = match files.has_own_id {
            true => JobKind::Background { requeue: false },
            false => JobKind::Foreground,
        };
    }
    detail
}

/// Prints the steps of `job`, and their totals if some steps have no record.
pub fn print(job: &JobInfo, log: &StepLog) -> Outcome {
    let path = job.id.path();
    let mut table =
        Table::with_header("STEP STATE EXIT START TIME CPU MEMORY NODELIST COMMAND REASON");
    for step in &log.records {
        let info = job.step(step);
        let cpu_time = Duration::from_millis(step.usage.cpu_us / 1000);
        table.push([
            Cell::new(path.join(list::selector(info.id, info.array))),
            list::state_cell(step.state),
            Cell::or_dash(step.exit.map(list::describe_exit)),
            Cell::or_dash(step.began.map(console::local_time_seconds)),
            Cell::or_dash(list::run_time(&info, super::now()).map(units::format_duration)),
            Cell::or_dash(step.ended.map(|_| units::format_duration(cpu_time))),
            Cell::or_dash(
                step.ended
                    .map(|_| console::format_mebibytes(step.usage.peak_kib.div_ceil(1024))),
            ),
            Cell::hosts(&step.nodelist),
            Cell::new(&step.command),
            Cell::new(step.reason.as_deref().unwrap_or_default()),
        ]);
    }
    table.print()?;
    let shown = log
        .records
        .iter()
        .filter(|step| step.ended.is_some())
        .count() as u64;
    if shown < log.ended {
        console::print(format!(
            "{} ended, of which {shown} are listed; {} did not complete, and together they used {} of CPU time\n",
            count(log.ended, "step"),
            log.failed,
            units::format_duration(log.usage.cpu_time()),
        ))?;
    }
    Ok(())
}
