//! The commands of `scontrol` that act on jobs, apart from `update`.

use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;

use banyan_api::Client;
use banyan_api::message::{Change, JobFilter};
use banyan_api::report::Parts;
use banyan_sched::JobState;

use super::{keyword, unsupported};
use crate::console;
use crate::failure::{Context, Failure, Outcome};
use crate::slurm::queries::cluster::{Cluster, INVALID_JOB, recent_jobs};
use crate::slurm::queries::job::Job;
use crate::slurm::queries::job_list;
use crate::slurm::queries::syntax::{complain, split_list};

/// Slurm's text for a change to a job that has ended.
const ALREADY_ENDED: &str = "Job has already finished";
/// Slurm's text for a change that a pending job cannot take.
const PENDING: &str = "Job is pending execution";
/// Slurm's text for a change that only a pending job can take.
pub const NOT_PENDING: &str = "Job is no longer pending execution";

/// Calls `change` for each id in `words`, with those of its jobs that have not ended. A word may be a list,
/// `JobId=LIST` or `JobName=NAME`. A failure is reported, and does not keep `change` from the other ids.
pub async fn for_each_id(
    cluster: &Cluster,
    words: &[&str],
    mut change: impl AsyncFnMut(Vec<&Job>) -> Outcome,
) -> Outcome {
    const KEYS: &[(&str, usize)] = &[("JobId", 3), ("JobName", 4), ("Name", 4)];
    let (mut ids, mut by_name) = (Vec::new(), Vec::new());
    for word in words {
        match word
            .split_once('=')
            .map(|(key, value)| (keyword(key, KEYS), value))
        {
            Some((Some("JobId"), list)) => ids.extend(split_list(list)),
            Some((Some(_), name)) => {
                let filter = JobFilter {
                    names: vec![name.into()],
                    ..JobFilter::default()
                };
                by_name.push((name, cluster.jobs(&[], filter, Parts::default()).await?));
            }
            _ => ids.extend(split_list(word)),
        }
    }
    let invalid = |id: &str| complain(&format!("{INVALID_JOB} for job {id}"));
    let targets = cluster.job_targets(ids, invalid).await?;
    if let Some(step) = targets.iter().find(|target| target.step.is_some()) {
        return Err(invalid(&step.text));
    }
    let jobs = match targets.is_empty() {
        true if by_name.is_empty() => return Err(complain(INVALID_JOB)),
        true => Vec::new(),
        false => {
            cluster
                .jobs(&targets, recent_jobs(), Parts::default())
                .await?
        }
    };
    let by_id = targets
        .iter()
        .map(|target| (&*target.text, job_list::named(&jobs, &target.job)));
    let by_name = by_name.iter().flat_map(|(name, jobs)| {
        let mut groups = Vec::from(job_list::by_owner(Vec::from_iter(jobs)));
        groups.retain(|jobs| !jobs.is_empty());
        // An unknown name is reported like an unknown id.
        groups.resize(groups.len().max(1), Vec::new());
        groups.into_iter().map(|jobs| (*name, jobs))
    });
    let mut outcome = Ok(());
    for (id, mut jobs) in by_id.chain(by_name) {
        let is_known = !jobs.is_empty();
        jobs.retain(|job| !job.info.state.has_ended());
        let result = match jobs.is_empty() {
            true => Err(Failure::new(if is_known {
                ALREADY_ENDED
            } else {
                INVALID_JOB
            })),
            false => change(jobs).await,
        };
        if let Err(failure) = result {
            outcome = Err(failure.message.map_or(Failure::silent(1), |message| {
                complain(&with_job(&message, id))
            }));
        }
    }
    outcome
}

/// Makes a message name its job once. Slurm's own phrases, which begin with a capital, end in `for job ID`.
fn with_job(message: &str, id: &str) -> String {
    let words = Vec::from_iter(message.split([' ', ':', ',', ';']));
    let is_slurms = message.starts_with(|first: char| first.is_ascii_uppercase());
    match message.split_once(": ") {
        _ if words.windows(2).any(|pair| pair == ["job", id]) => message.into(),
        Some((phrase, cause)) if is_slurms => format!("{phrase} for job {id}: {cause}"),
        None if is_slurms => format!("{message} for job {id}"),
        _ => format!("job {id}: {message}"),
    }
}

/// Runs `hold`, `uhold` or `release`.
pub async fn hold(cluster: &Cluster, command: &str, words: &[&str]) -> Outcome {
    let (is_held, uid) = (command != "release", nix::unistd::geteuid().as_raw());
    let change = async |mut jobs: Vec<&Job>| {
        jobs.retain(|job| {
            if is_held {
                job.info.state == JobState::Pending
            } else {
                job.info.is_held
            }
        });
        if is_held && jobs.is_empty() {
            return Err(Failure::new(NOT_PENDING));
        } else if command == "uhold" && jobs.iter().any(|job| job.extras.uid != uid) {
            return Err(Failure::new(
                "uhold is not supported: only an operator can release an operator's hold",
            ));
        }
        cluster
            .change_jobs(&jobs, |jobs| Ok(Change::Hold { jobs, is_held }))
            .await
    };
    for_each_id(cluster, words, change).await
}

/// Runs `requeue` or, with `is_held`, `requeuehold`.
pub async fn requeue(cluster: &Cluster, words: &[&str], is_held: bool) -> Outcome {
    // Only a job that has not ended can be requeued, which is what `Incomplete` asks for.
    let words = Vec::from_iter(
        words
            .iter()
            .copied()
            .filter(|word| !word.eq_ignore_ascii_case("incomplete")),
    );
    if let Some(word) = words
        .iter()
        .find(|word| word.to_ascii_lowercase().starts_with("state="))
    {
        return Err(unsupported(word));
    }
    let change = async |mut jobs: Vec<&Job>| {
        jobs.retain(|job| job.info.state != JobState::Pending);
        if jobs.is_empty() {
            return Err(Failure::new(PENDING));
        } else if !jobs.iter().all(|job| job.is_background()) {
            return Err(Failure::new("Only batch jobs are accepted or processed"));
        }
        cluster
            .change_jobs(&jobs, |jobs| Ok(Change::Requeue { jobs, is_held }))
            .await
    };
    for_each_id(cluster, &words, change).await
}

/// Runs `suspend` or `resume`.
pub async fn suspend(cluster: &Cluster, words: &[&str], is_suspended: bool) -> Outcome {
    let change = async |mut jobs: Vec<&Job>| {
        jobs.retain(|job| job.info.state != JobState::Pending);
        if jobs.is_empty() {
            return Err(Failure::new(PENDING));
        }
        jobs.retain(|job| is_suspended || job.info.state == JobState::Suspended);
        if jobs.is_empty() {
            return Err(Failure::new("Job is not suspended"));
        }
        cluster
            .change_jobs(&jobs, |jobs| Ok(Change::Suspend { jobs, is_suspended }))
            .await
    };
    for_each_id(cluster, words, change).await
}

/// The jobs of one id, whether or not they have ended. There is at least one.
async fn jobs_of(cluster: &Cluster, id: &str) -> Outcome<Vec<Job>> {
    let targets = cluster
        .job_targets([id], |_| Failure::new(INVALID_JOB))
        .await?;
    let jobs = cluster
        .jobs(&targets, JobFilter::default(), Parts::default())
        .await?;
    if jobs.is_empty() {
        Err(Failure::new(INVALID_JOB))
    } else {
        Ok(jobs)
    }
}

/// Runs `wait_job`: waits while the job's nodes prepare, and fails unless the job then runs.
pub async fn wait_until_ready(cluster: &Cluster, id: &str) -> Outcome {
    let jobs = jobs_of(cluster, id).await?;
    match cluster.state_after_start(&jobs[0]).await? {
        JobState::Running | JobState::Suspended => Ok(()),
        _ => Err(Failure::new(format!("Job {id} no longer running"))),
    }
}

/// Runs `write batch_script`.
pub async fn write_script(cluster: &Cluster, id: &str, file: Option<&str>) -> Outcome {
    let read = async {
        let jobs = jobs_of(cluster, id).await?;
        let job = jobs
            .iter()
            .find(|job| !job.info.state.has_ended())
            .unwrap_or(&jobs[0]);
        let read = async |client: &mut Client| client.script(job.info.id.into()).await;
        let script = cluster.call_in(&job.instance, read).await?;
        script.ok_or_else(|| Failure::new(format!("job {id} has no script")))
    };
    let script = read.await.map_err(|failure: Failure| {
        complain(&format!(
            "job script retrieval failed: {}",
            failure.message.unwrap_or_default()
        ))
    })?;
    let path = match file {
        Some("-") => return crate::job::print_script(&script),
        Some(path) => path.to_owned(),
        None => format!("slurm-{id}.sh"),
    };
    // The script may hold secrets, which only its owner could read until now.
    let mut options = std::fs::File::options();
    options.write(true).mode(0o600);
    if file.is_some() {
        options.create(true).truncate(true);
    } else {
        // The job's owner can predict this name, and may have made it a link.
        let _ = std::fs::remove_file(&path);
        options.create_new(true);
    }
    let file = options.open(&path);
    file.and_then(|mut file| file.write_all(&script))
        .cannot(format!("write {path}"))?;
    console::print(format!(
        "batch script for job {id} written to {}\n",
        console::escape(&path)
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_names_its_job_once() {
        for (message, expected) in [
            (ALREADY_ENDED, "Job has already finished for job 8"),
            ("Denied: it is held", "Denied for job 8: it is held"),
            ("the job needs 8", "job 8: the job needs 8"),
            ("bad update of job 8: no", "bad update of job 8: no"),
            ("job 80 has ended", "job 8: job 80 has ended"),
        ] {
            assert_eq!(with_job(message, "8"), expected);
        }
    }
}
