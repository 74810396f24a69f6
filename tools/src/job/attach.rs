//! `attach`: follows the output of a running job or step.

use banyan_api::Client;
use banyan_api::stream::Chunk;
use banyan_api::view::JobInfo;
use banyan_sched::{JobSelector, JobState};
use clap::Args;

use super::JobName;
use super::control::{recorded_outcome, wait_outcome};
use super::list::full_id;
use crate::console;
use crate::failure::{Failure, Outcome};
use crate::instances::Instances;
use crate::run::{Labels, Printer};

#[derive(Args)]
pub struct AttachArgs {
    /// A job, a member such as 7_3, or a step such as 7.0
    #[arg(value_name = "ID")]
    pub job: JobName,
    /// Start each line with its task's rank
    #[arg(short, long)]
    pub label: bool,
}

/// Runs `banyan attach`. The outcome is the job's own, as with `wait`.
pub async fn attach(instances: &Instances, AttachArgs { job, label }: AttachArgs) -> Outcome {
    let mut printer = Printer::new(Labels::ranks_if(label));
    let outcome = observe(instances, job, |chunks| printer.print(chunks)).await;
    outcome.and(printer.finish())
}

/// Passes the latest and all further output of one job to `on_output`, and returns the job's outcome.
pub async fn observe(
    instances: &Instances,
    job: JobName,
    mut on_output: impl FnMut(&[Chunk]) -> Outcome,
) -> Outcome {
    if job.selector().is_none() {
        return Err(Failure::usage("name one member of the array, as in 7_3"));
    }
    let mut names = vec![job];
    if let Some(step) = instances.take_recorded(&mut names).await?.pop() {
        return step.describe(|step| Err(has_ended(&step.info)));
    }
    let (mut has_end, mut has_printed) = (false, true);
    let mut on_output = |chunks: &[Chunk]| on_output(chunks).inspect_err(|_| has_printed = false);
    let follow = async |mut client: Client, jobs: Vec<JobSelector>| {
        for job in jobs {
            let info = client.job(job).await?.info;
            if info.state.has_ended() {
                return Err(has_ended(&info));
            } else if info.state == JobState::Suspended {
                console::warn(&format!("job {} is suspended", full_id(&info)));
            } else if info.state != JobState::Running {
                let reason = (info.reason.as_ref()).map(|reason| format!(": {reason}"));
                let (id, reason) = (full_id(&info), reason.unwrap_or_default());
                console::warn(&format!("waiting for job {id} to start{reason}"));
            }
            let ended = client.observe(job, &mut on_output).await?;
            has_end = true;
            wait_outcome(ended)?;
        }
        Ok(())
    };
    let outcome = instances.for_each(names.clone(), follow).await;
    if has_end || !has_printed {
        return outcome;
    }
    let recorded = instances.or_recorded(outcome, names).await?;
    if !recorded.is_empty() {
        console::warn("the step's job has ended, so the last output may be missing");
    }
    recorded_outcome(recorded)
}

fn has_ended(job: &JobInfo) -> Failure {
    let id = full_id(job);
    Failure::new(format!("job {id} has ended; try `banyan logs {id}`"))
}
