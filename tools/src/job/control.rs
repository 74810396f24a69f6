//! `wait`, `cancel`, `requeue`, `suspend`, `resume`, `signal`, `hold` and `release`.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use banyan_api::Client;
use banyan_api::message::{Change, ErrorKind, JobFilter, Request};
use banyan_api::view::{EndedJobs, JobInfo};
use banyan_jobspec::values::signal_number;
use banyan_sched::{JobSelector, JobState};
use clap::Args;

use super::JobName;
use super::filter::FilterOptions;
use super::list::full_id;
use crate::calls;
use crate::failure::{Failure, Outcome};
use crate::instances::{Instances, RecordedStep};

/// The most jobs that one call may name. A longer list is split over several calls.
pub const MAX_JOBS_PER_CALL: usize = 4096;

#[derive(Args)]
pub struct WaitArgs {
    /// Jobs or arrays, or members such as 7_3
    #[arg(value_name = "ID", required_unless_present = "all")]
    pub jobs: Vec<JobName>,
    /// Wait for all your submitted jobs
    #[arg(long, conflicts_with = "jobs")]
    all: bool,
    /// Return as soon as any of the jobs has ended
    #[arg(long)]
    any: bool,
}

#[derive(Args)]
pub struct JobIdsArgs {
    /// Jobs or arrays, or members such as 7_3
    #[arg(value_name = "ID", required = true)]
    pub jobs: Vec<JobName>,
}

#[derive(Args)]
pub struct CancelArgs {
    /// Jobs or arrays, or members such as 7_3; with filters, only those that match
    #[arg(value_name = "ID", required_unless_present = "FilterOptions")]
    pub jobs: Vec<JobName>,
    #[command(flatten)]
    filter: FilterOptions,
}

#[derive(Args)]
pub struct RequeueArgs {
    /// Jobs, members such as 7_3, or arrays for their running members
    #[arg(value_name = "ID", required = true)]
    pub jobs: Vec<JobName>,
    /// Keep the jobs in the queue until they are released
    #[arg(short = 'H', long)]
    hold: bool,
}

#[derive(Args)]
pub struct SignalArgs {
    /// A name such as USR1 or SIGTERM, or a number
    #[arg(value_parser = signal_number)]
    signal: u8,
    /// For a batch job, signal only the script; for any other job, signal only the tasks and not
    /// their children
    #[arg(short, long)]
    batch: bool,
    /// Jobs or arrays, or members such as 7_3
    #[arg(value_name = "ID", required = true)]
    pub jobs: Vec<JobName>,
}

/// Runs `banyan wait`.
pub async fn wait(instances: &Instances, WaitArgs { mut jobs, all, any }: WaitArgs) -> Outcome {
    if any {
        instances.require_one(&jobs, "--any")?;
    }
    let recorded = instances.take_recorded(&mut jobs).await?;
    let is_done = !all && (jobs.is_empty() || (any && !recorded.is_empty()));
    let of_recorded = recorded_outcome(recorded);
    if is_done {
        return of_recorded;
    }
    let wait = async |mut client: Client, jobs: Vec<JobSelector>| match any || all {
        true => wait_outcome(client.await_jobs(jobs, any).await?),
        false => wait_for_all(&mut client, &jobs).await,
    };
    let mut outcome = instances.for_each(jobs.clone(), wait).await;
    if !any {
        outcome = (instances.or_recorded(outcome, jobs).await).and_then(recorded_outcome);
    }
    Failure::worse(of_recorded, outcome)
}

/// The outcome of waiting for steps that have ended.
pub fn recorded_outcome(steps: Vec<RecordedStep>) -> Outcome {
    let worst = steps
        .into_iter()
        .max_by_key(|step| step.detail.info.exit_status());
    worst.map_or(Ok(()), |step| {
        step.describe(|detail| {
            wait_outcome(EndedJobs {
                worst: Some(detail.info),
                ..EndedJobs::default()
            })
        })
    })
}

/// Waits until all `jobs` have ended, however many there are. An empty list returns at once.
pub async fn wait_for_all(client: &mut Client, jobs: &[JobSelector]) -> Outcome {
    let mut total = EndedJobs::default();
    for chunk in jobs.chunks(MAX_JOBS_PER_CALL) {
        let ended = client.await_jobs(chunk.to_vec(), false).await?;
        total.count += ended.count;
        total.unsuccessful += ended.unsuccessful;
        total.worst = (ended.worst.into_iter().chain(total.worst)).max_by_key(JobInfo::exit_status);
    }
    wait_outcome(total)
}

/// Succeeds if all jobs completed. Otherwise fails with the largest of their exit statuses.
pub fn wait_outcome(ended: EndedJobs) -> Outcome {
    let (count, unsuccessful) = (ended.count, ended.unsuccessful);
    let Some(worst) = ended.worst.filter(|job| job.exit_status() != 0) else {
        return Ok(());
    };
    let summary = if count > 1 {
        format!("{unsuccessful} of {count} jobs did not complete; ")
    } else {
        String::new()
    };
    Err(Failure::new(summary + &describe_end(&worst)).with_status(worst.exit_status()))
}

/// Describes the end of a job that did not complete, such as "job 7 reached its time limit".
pub fn describe_end(job: &JobInfo) -> String {
    let how = match (job.state, &job.reason) {
        (JobState::Cancelled, Some(reason)) if reason.starts_with("cancelled") => {
            format!("was {reason}")
        }
        (JobState::Cancelled, Some(reason)) => format!("was cancelled: {reason}"),
        (JobState::Cancelled, None) => "was cancelled".into(),
        (JobState::Preempted, Some(reason)) if reason.starts_with("preempted") => {
            format!("was {reason}")
        }
        (JobState::Preempted, _) => "was preempted".into(),
        (JobState::Timeout, _) => "reached its time limit".into(),
        (JobState::Failed, Some(reason)) => format!("failed: {reason}"),
        (JobState::Failed, None) => format!("failed with status {}", job.exit_status()),
        _ => "failed".into(),
    };
    format!("job {} {how}", full_id(job))
}

/// Runs `banyan cancel`.
pub async fn cancel(instances: &Instances, CancelArgs { jobs, filter }: CancelArgs) -> Outcome {
    let (is_by_id, mut outcome, mut unended) = (!jobs.is_empty(), Ok(()), Vec::new());
    for name in jobs {
        let mut names = vec![name];
        match instances.take_recorded(&mut names).await {
            Ok(_) => unended.extend(names),
            Err(failure) => outcome = Failure::worse(outcome, Err(failure)),
        }
    }
    if is_by_id && unended.is_empty() {
        return outcome;
    }
    let cancel = async |client: &mut Client, jobs| cancel_selected(client, jobs, &filter).await;
    let cancelled = for_known_jobs(instances, unended.clone(), cancel).await;
    Failure::worse(
        outcome,
        instances.or_recorded(cancelled, unended).await.map(drop),
    )
}

/// Like [`Instances::for_each_batch`], but reports the ids that their instance does not know, and runs `command`
/// for the others.
async fn for_known_jobs(
    instances: &Instances,
    names: Vec<JobName>,
    mut command: impl AsyncFnMut(&mut Client, Vec<JobSelector>) -> Outcome,
) -> Outcome {
    let run = async |client: &mut Client, jobs: Vec<JobSelector>| {
        if jobs.len() <= 1 {
            return command(client, jobs).await;
        }
        // A query fails for the first id that is unknown, so halve the list until that id is alone.
        let (mut outcome, mut known) = (Ok(()), Vec::new());
        let mut unchecked = vec![&jobs[..]];
        while let Some(part) = unchecked.pop() {
            match client.jobs_page(&JobFilter::named(part), 0).await {
                Ok(_) => known.extend(part),
                Err(error) if error.kind() != Some(ErrorKind::NotFound) => return Err(error.into()),
                Err(error) if part.len() == 1 => {
                    outcome = Failure::worse(outcome, Err(error.into()))
                }
                Err(_) => unchecked.extend(part.chunks(part.len().div_ceil(2)).rev()),
            }
        }
        match known.is_empty() {
            true => outcome,
            false => Failure::worse(outcome, command(client, known).await),
        }
    };
    instances.for_each_batch(names, run).await
}

/// Runs `banyan requeue`.
pub async fn requeue(instances: &Instances, RequeueArgs { jobs, hold }: RequeueArgs) -> Outcome {
    change_each(instances, jobs, |jobs| Change::Requeue {
        jobs,
        is_held: hold,
    })
    .await
}

/// Runs `banyan suspend` if `is_suspended` is true, and `banyan resume` if not.
pub async fn suspend(
    instances: &Instances,
    JobIdsArgs { jobs }: JobIdsArgs,
    is_suspended: bool,
) -> Outcome {
    change_each(instances, jobs, |jobs| Change::Suspend {
        jobs,
        is_suspended,
    })
    .await
}

/// Makes a call for each id, whose refusal says why that job cannot take the change.
async fn change_each(
    instances: &Instances,
    jobs: Vec<JobName>,
    change: impl Fn(Vec<JobSelector>) -> Change,
) -> Outcome {
    let call_each = async |mut client: Client, jobs: Vec<JobSelector>| {
        let mut outcome = Ok(());
        for job in jobs {
            match client.call(Request::Change(change(vec![job]))).await {
                Ok(_) => {}
                Err(error) if calls::is_refusal(&error) => {
                    outcome = Failure::worse(outcome, Err(error.into()))
                }
                Err(error) => return Failure::worse(outcome, Err(error.into())),
            }
        }
        outcome
    };
    instances.for_each(jobs, call_each).await
}

async fn cancel_selected(
    client: &mut Client,
    mut jobs: Vec<JobSelector>,
    filter: &FilterOptions,
) -> Outcome {
    if !filter.is_empty() {
        let mut found = client.jobs(&filter.clone().into_filter(jobs)).await?;
        found.retain(|job| !job.state.has_ended() && filter.matches_labels(job));
        // Cancel pending jobs first, and newer jobs before older ones. Otherwise a job that is yet to be
        // cancelled could start, because a cancelled job has freed its cores or met its dependency.
        found.sort_by_key(|job| (job.state != JobState::Pending, Reverse(job.id)));
        jobs = found.iter().map(|job| job.id.into()).collect();
    }
    change_all(client, &jobs, Change::Cancel).await
}

/// Applies `change` to any number of jobs, in calls of at most [`MAX_JOBS_PER_CALL`].
pub async fn change_all(
    client: &mut Client,
    jobs: &[JobSelector],
    change: impl Fn(Vec<JobSelector>) -> Change,
) -> Outcome {
    for chunk in jobs.chunks(MAX_JOBS_PER_CALL) {
        calls::change(client, change(chunk.to_vec())).await?;
    }
    Ok(())
}

/// Runs `banyan hold` if `is_held` is true, and `banyan release` if not.
pub async fn hold(
    instances: &Instances,
    JobIdsArgs { jobs }: JobIdsArgs,
    is_held: bool,
) -> Outcome {
    let hold = async |client: &mut Client, jobs| hold_selected(client, jobs, is_held).await;
    for_known_jobs(instances, jobs, hold).await
}

async fn hold_selected(client: &mut Client, jobs: Vec<JobSelector>, is_held: bool) -> Outcome {
    let is_pending = |state| state == JobState::Pending;
    let change = Change::Hold {
        jobs: jobs.clone(),
        is_held,
    };
    // A job that is not held can start at any moment. So look at the jobs while they are held: after a hold,
    // and before a release.
    if is_held {
        calls::change(client, change).await?;
        return (Skipped::find(client, &jobs, is_pending).await?).report("not pending");
    }
    let skipped = Skipped::find(client, &jobs, is_pending).await?;
    calls::change(client, change).await?;
    skipped.report("not pending")
}

/// The IDs that a change will skip, because none of their jobs is in a state to take it. The instance
/// refuses a change only if it skips every ID.
pub struct Skipped(Vec<String>);

impl Skipped {
    pub async fn find(
        client: &mut Client,
        ids: &[JobSelector],
        takes_change: impl Fn(JobState) -> bool,
    ) -> Outcome<Self> {
        if ids.len() == 1 {
            return Ok(Self(Vec::new()));
        }
        let mut taken = BTreeSet::new();
        for job in client.jobs(&JobFilter::named(ids)).await? {
            if takes_change(job.state) {
                let (array, index) = job.array.unzip();
                let array = array.unwrap_or(job.id);
                taken.extend([(job.id, None), (array, None), (array, index)]);
            }
        }
        let skipped = ids.iter().filter(|id| !taken.contains(&(id.id, id.index)));
        Ok(Self(skipped.map(ToString::to_string).collect()))
    }

    /// Fails if any ID was skipped. `state` says what is wrong with those jobs.
    pub fn report(self, state: &str) -> Outcome {
        let ids = self.0.join(" ");
        match ids.is_empty() {
            true => Ok(()),
            false => Err(Failure::new(format!(
                "done, except for the jobs that are {state}: {ids}"
            ))),
        }
    }
}

/// Runs `banyan signal`.
pub async fn signal(instances: &Instances, args: SignalArgs) -> Outcome {
    let mut outcome = Ok(());
    for names in args
        .jobs
        .chunk_by(|one, other| one.is_script == other.is_script)
    {
        let signal = banyan_sched::Signal {
            skips_children: args.batch || names[0].is_script,
            ..args.signal.into()
        };
        let send = async |client: &mut Client, jobs: Vec<JobSelector>| {
            let skipped = Skipped::find(client, &jobs, |state| state == JobState::Running).await?;
            calls::change(client, Change::Signal { jobs, signal }).await?;
            skipped.report("not running")
        };
        outcome = Failure::worse(
            outcome,
            instances.for_each_batch(names.to_vec(), send).await,
        );
    }
    outcome
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn signals_are_named_as_kill_names_them() {
        for text in ["TERM", "sigterm", "SIGTERM", "15"] {
            assert_eq!(signal_number(text), Ok(15));
        }
        for text in ["", "0", "65", "TREM", "SIG"] {
            assert!(signal_number(text).is_err(), "{text}");
        }
    }
}
