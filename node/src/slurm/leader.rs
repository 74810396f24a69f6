//! What the leader adds to a job's own variables, as it is submitted and as it is started.

use std::sync::Arc;
use std::time::Duration;

use banyan_api::cron::CronChange;
use banyan_api::message::Change;
use banyan_overlay::InstanceId;
use banyan_sched::{Array, Job, Role, Sharing, Submission};

use super::{ID_OFFSET, Variables, job, per_node};
use crate::protocol::Order;

/// Offsets have 19 digits, far from any id that Slurm or an outermost instance gives, and leave room
/// for a job's id in a shell's signed arithmetic.
const OFFSETS: std::ops::Range<u64> = 10_u64.pow(18)..9 * 10_u64.pow(18);
/// A longer value would crowd the order, and is left out.
const MAX_VALUE_BYTES: usize = 16 << 10;
/// Slurm expects a job without a limit to end after a year.
const UNLIMITED: Duration = Duration::from_secs(365 * 86_400);

/// Every instance numbers its jobs from 1. One that is `enclosed` in a job shares its file systems
/// with many others, so it adds an offset that follows from its random id.
///
/// The variables are stored with the job, and so go along if it is lent, even as part of an array.
pub fn annotate_change(change: &mut Change, enclosed: Option<InstanceId>) {
    let offset = enclosed.map(|id| OFFSETS.start + id.0 % (OFFSETS.end - OFFSETS.start));
    match change {
        Change::Submit(job) | Change::Cron(CronChange::Add(_, job)) => annotate(job, offset),
        Change::SubmitAll { jobs, .. } => jobs.iter_mut().for_each(|job| annotate(job, offset)),
        _ => {}
    }
}

fn annotate<I>(job: &mut Submission<I>, offset: Option<u64>) {
    let process = &mut job.spec.process;
    if offset.is_some() || process.role == Role::Nest {
        let of_array = job.array.iter().flat_map(|array| describe_array(array).0);
        process.variables.extend(of_array);
    }
    let offset = offset.map(|offset| (ID_OFFSET.into(), offset.to_string().into()));
    process.variables.extend(offset);
}

fn describe_array(array: &Array) -> Variables {
    let mut variables = Variables::default();
    // The log refuses any other.
    if let Some((indices, step)) = array.bounds() {
        variables.set("ARRAY_TASK_COUNT", array.size());
        variables.set("ARRAY_TASK_MIN", indices.start());
        variables.set("ARRAY_TASK_MAX", indices.end());
        variables.set("ARRAY_TASK_STEP", step.unwrap_or(1));
    }
    variables
}

/// Adds to the variables of a `batch` or `alloc` job what no keeper knows. An old keeper knows nothing
/// of Slurm's variables, but passes these on, and so also gets the rest that describe the whole job.
pub fn annotate_order(order: &mut Order, job: &Job, has_old_keeper: bool) {
    if order.spec.process.role != Role::Nest {
        return;
    }
    let mut variables = match has_old_keeper {
        true => job::describe(order),
        false => Variables::default(),
    };
    let shape = &order.spec.shape;
    if let Some(attempt) = job
        .attempt()
        .filter(|_| shape.sharing == Sharing::Exclusive)
    {
        let cores = order.layout.shares().map(|share| {
            // Of a node in another instance, only the tasks are known.
            let held = attempt.remaining.get(&share.node);
            held.map_or(shape.cores_for(share.tasks), |(_, held)| held.cores.into())
        });
        let cpus = cores.map(|cores| job::cpus(shape, cores));
        variables.set("JOB_CPUS_PER_NODE", per_node(cpus));
    }
    if let Some((start, ..)) = job.last_start() {
        let limit = job.grant.as_ref().and_then(|grant| grant.time_limit);
        let end = start.after(limit.unwrap_or(UNLIMITED));
        for (name, time) in [("JOB_START_TIME", start), ("JOB_END_TIME", end)] {
            variables.set(name, time.0 / 1_000_000);
        }
    }
    let own = &mut Arc::make_mut(&mut order.spec).process.variables;
    own.extend(variables.within(MAX_VALUE_BYTES));
}
