//! The Slurm variables that the leader adds to a job, when it is submitted and when it is started.

use std::sync::Arc;
use std::time::Duration;

use banyan_api::cron::CronChange;
use banyan_api::message::Change;
use banyan_overlay::InstanceId;
use banyan_sched::{Array, Job, Role, Sharing, Submission, value_of};

use super::{ID_OFFSET, ID_OFFSETS, Variables, format_per_node, job, slot_count};
use crate::RunRequest;
use crate::subinstance::HAS_STEP_IDS;

/// A variable with a longer value would make the run request too large, and is left out.
const MAX_VALUE_BYTES: usize = 16 << 10;
/// Slurm expects a job without a time limit to end after a year.
const UNLIMITED_DURATION: Duration = Duration::from_secs(365 * 86_400);

/// Adds the id offset, the array variables and [`HAS_STEP_IDS`] to the jobs that `change` submits.
///
/// `enclosed` is this instance's id if it runs inside a job. Every instance numbers its jobs from 1, but one
/// inside a job shares its file systems with many other instances. So its Slurm job ids get an offset, which
/// is derived from its random instance id.
///
/// The variables are stored with the job, so they go along if the job, or part of its array, is delegated.
pub fn annotate_change(change: &mut Change, enclosed: Option<InstanceId>) {
    let offset = enclosed.map(|id| ID_OFFSETS.start + id.0 % (ID_OFFSETS.end - ID_OFFSETS.start));
    match change {
        Change::Submit(job) | Change::Cron(CronChange::Add(_, job)) => {
            annotate_submission(job, offset)
        }
        Change::SubmitAll { jobs, .. } => jobs
            .iter_mut()
            .for_each(|job| annotate_submission(job, offset)),
        _ => {}
    }
}

fn annotate_submission<I>(job: &mut Submission<I>, offset: Option<u64>) {
    let process = &mut job.spec.process;
    if offset.is_some() || process.role == Role::Subinstance {
        let variables = job.array.iter().flat_map(|array| array_variables(array).0);
        process.variables.extend(variables);
    }
    if process.role == Role::Subinstance {
        process.variables.push((HAS_STEP_IDS.into(), "1".into()));
    }
    let offset = offset.map(|offset| (ID_OFFSET.into(), offset.to_string().into()));
    process.variables.extend(offset);
}

fn array_variables(array: &Array) -> Variables {
    let mut variables = Variables::default();
    // An array without bounds is invalid, and is refused when the entry is applied.
    if let Some((indices, step)) = array.bounds() {
        variables.set("ARRAY_TASK_COUNT", array.size());
        variables.set("ARRAY_TASK_MIN", indices.start());
        variables.set("ARRAY_TASK_MAX", indices.end());
        variables.set("ARRAY_TASK_STEP", step.unwrap_or(1));
    }
    variables
}

/// Adds the variables that no keeper can compute to the run request of a job of `batch`, `alloc` or `srun`.
///
/// A keeper of an older release computes no Slurm variables, but passes on those in the request. So with
/// `has_old_keeper`, all variables that describe the whole job are added too.
pub fn annotate_run_request(run_request: &mut RunRequest, job: &Job, has_old_keeper: bool) {
    let process = &run_request.spec.process;
    if process.role != Role::Subinstance
        && value_of(&process.variables, "SLURM_SUBMIT_HOST").is_none()
    {
        return;
    }
    let mut variables = match has_old_keeper {
        true => job::job_variables(run_request),
        false => Variables::default(),
    };
    let request = &run_request.spec.request;
    if request.sharing == Sharing::Exclusive
        && let Some(attempt) = job.attempt()
    {
        let cores = run_request.layout.shares().map(|share| {
            // For a node in another instance, only the number of tasks is known.
            let held = attempt.remaining.get(&share.node);
            held.map_or(request.cores_of(share), |(_, held)| held.cores.into())
        });
        let cores = Vec::from_iter(cores);
        let shares = job::task_counts(run_request).zip(&cores);
        let slots = shares.map(|(tasks, &cores)| slot_count(request, tasks, cores));
        variables.set("TASKS_PER_NODE", format_per_node(slots));
        let cpus = cores.iter().map(|&cores| job::cpu_count(request, cores));
        variables.set("JOB_CPUS_PER_NODE", format_per_node(cpus));
    }
    if let Some((start, ..)) = job.last_start() {
        let allocation = job.allocation.as_ref();
        let limit = allocation.and_then(|allocation| allocation.time_limit);
        let reservation = allocation.and_then(|allocation| allocation.reservation.as_ref());
        variables.set_some("JOB_RESERVATION", reservation);
        let end = start.after(limit.unwrap_or(UNLIMITED_DURATION));
        for (name, time) in [("JOB_START_TIME", start), ("JOB_END_TIME", end)] {
            variables.set(name, time.0 / 1_000_000);
        }
    }
    let job_variables = &mut Arc::make_mut(&mut run_request.spec).process.variables;
    job_variables.extend(variables.without_long_values(MAX_VALUE_BYTES));
}
