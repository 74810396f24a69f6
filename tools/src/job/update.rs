//! `update`: changes pending or running jobs.

use std::collections::BTreeMap;
use std::time::Duration;

use banyan_api::Client;
use banyan_api::message::{Change, JobFilter};
use banyan_api::view::JobInfo;
use banyan_jobspec::options::UpdateOptions;
use banyan_jobspec::values;
use banyan_sched::{JobSelector, JobState, JobUpdate, TimeLimit, units};
use clap::Args;

use super::control::{JobIdsArgs, MAX_JOBS_PER_CALL, Skipped};
use super::list::full_id;
use crate::failure::{Failure, Outcome};
use crate::instances::Instances;
use crate::{calls, cli};

#[derive(Args)]
// The options that are changed most often have a lower display order, and come first in the help.
#[command(args_override_self = true, next_display_order = 10)]
#[command(
    after_help = "A running job takes only -J, --comment, -t, --mail-type, --mail-user and --release-nodes. \
                        An empty -w, -x, -C, -d or --reservation removes what the job had."
)]
pub struct UpdateArgs {
    #[command(flatten)]
    pub ids: JobIdsArgs,
    #[command(flatten)]
    options: UpdateOptions,
    /// The new time limit; +DURATION extends the current limit, and -DURATION shortens it
    #[arg(short = 't', long, value_name = "[+|-]DURATION")]
    #[arg(allow_hyphen_values = true, value_parser = new_limit, display_order = 1)]
    time: Option<NewLimit>,
    /// How many members of the array may run at once; 0 means no limit
    #[arg(long, value_name = "COUNT")]
    throttle: Option<u32>,
    /// End the job's tasks on these nodes and free the nodes; the job continues on the others
    #[arg(long, value_name = "HOSTLIST", value_parser = cli::parse_hostlist)]
    release_nodes: Option<String>,
}

/// The value of `-t`: a new time limit, or a change to the current one.
#[derive(Clone, Copy)]
enum NewLimit {
    To(TimeLimit),
    By(Adjustment),
}

#[derive(Clone, Copy)]
enum Adjustment {
    Longer(Duration),
    Shorter(Duration),
}

fn new_limit(text: &str) -> Result<NewLimit, String> {
    let step = |text| match units::parse_time_limit(text) {
        Ok(Some(step)) => Ok(step),
        Ok(None) => Err("a limit changes by a duration longer than 0".to_owned()),
        Err(error) => Err(error.to_string()),
    };
    match text.split_at_checked(1) {
        Some(("+", amount)) => step(amount).map(Adjustment::Longer).map(NewLimit::By),
        Some(("-", amount)) => step(amount).map(Adjustment::Shorter).map(NewLimit::By),
        _ => (values::time_limit(text).map(NewLimit::To)).map_err(|error| error.to_string()),
    }
}

impl Adjustment {
    /// The time limit that `job` would get.
    fn apply_to(self, job: &JobInfo) -> Outcome<Duration> {
        let problem = match (self, job.time_limit) {
            (Self::Longer(amount), Some(limit)) => return Ok(limit + amount),
            (Self::Shorter(amount), Some(limit)) if amount < limit => {
                return Ok(limit - amount);
            }
            (_, Some(limit)) => format!("a limit of only {}", units::format_duration(limit)),
            (_, None) => "no time limit".to_owned(),
        };
        Err(Failure::new(format!(
            "job {} has {problem}; give -t the whole new limit",
            full_id(job)
        )))
    }
}

/// Runs `banyan update`.
pub async fn update(instances: &Instances, args: UpdateArgs) -> Outcome {
    let update = async |client: &mut Client, jobs| update_selected(client, jobs, &args).await;
    instances
        .for_each_batch(args.ids.jobs.clone(), update)
        .await
}

async fn update_selected(
    client: &mut Client,
    jobs: Vec<JobSelector>,
    args: &UpdateArgs,
) -> Outcome {
    let job_update = JobUpdate {
        throttle: args.throttle,
        ..args.options.to_update().map_err(Failure::usage)?
    };
    let make_change = |jobs: &[JobSelector], time_limit| Change::Update {
        jobs: jobs.to_vec(),
        review: None,
        update: Box::new(JobUpdate {
            time_limit,
            ..job_update.clone()
        }),
    };
    let mut changes = Vec::new();
    match args.time {
        None if job_update == JobUpdate::default() => {}
        None => changes.push(make_change(&jobs, None)),
        Some(NewLimit::To(limit)) => changes.push(make_change(&jobs, Some(limit))),
        Some(NewLimit::By(adjustment)) => {
            for (limit, jobs) in group_by_new_limit(client, &jobs, adjustment).await? {
                for chunk in jobs.chunks(MAX_JOBS_PER_CALL) {
                    changes.push(make_change(chunk, Some(TimeLimit::Of(limit))));
                }
            }
        }
    }
    if let Some(hosts) = &args.release_nodes {
        for &job in &jobs {
            let hosts = hosts.clone();
            changes.push(Change::ReleaseNodes { job, hosts });
        }
    }
    if changes.is_empty() {
        return Err(Failure::usage("say what to change, as with -t; see --help"));
    }
    let is_pending_only = job_update.pending_only_field().is_some();
    let takes_update =
        |state: JobState| state == JobState::Pending || !(is_pending_only || state.has_ended());
    let skipped = Skipped::find(client, &jobs, takes_update).await?;
    for change in changes {
        calls::change(client, change).await?;
    }
    skipped.report(match is_pending_only {
        true => "not pending",
        false => "finished",
    })
}

/// Groups the active jobs among `named` by the time limit that each one gets.
async fn group_by_new_limit(
    client: &mut Client,
    named: &[JobSelector],
    adjustment: Adjustment,
) -> Outcome<BTreeMap<Duration, Vec<JobSelector>>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    let jobs = client.jobs(&JobFilter::named(named)).await?;
    for job in jobs.iter().filter(|job| !job.state.has_ended()) {
        let limit = adjustment.apply_to(job)?;
        groups.entry(limit).or_default().push(job.id.into());
    }
    if groups.is_empty() {
        return Err(Failure::new(
            "the job has ended, so its limit cannot change",
        ));
    }
    Ok(groups)
}
