//! `scancel`: cancels or signals jobs and steps.

use std::cmp::Reverse;
use std::ffi::OsString;

use banyan_api::message::{Change, JobFilter};
use banyan_api::report::Parts;
use banyan_jobspec::values::signal_number;
use banyan_sched::{JobState, Role, Signal};

use super::cluster::{Cluster, INVALID_JOB, failure_of, is_denial, recent_jobs};
use super::job::Job;
use super::job_list;
use super::selection::Selection;
use super::states::State;
use super::syntax::Support::{Accepted, Does, Refused};
use super::syntax::{Options, Syntax, complain, report_error, split_list};
use super::target::{StepName, Target};
use crate::console;
use crate::failure::{Context, Failure, Outcome};
use crate::job::JobName;

#[rustfmt::skip]
const SYNTAX: Syntax = Syntax {
    name: "scancel",
    operands: "[JOB[_INDEX][.STEP]]...",
    options: &[
        ("account=NAME", 'A', "SCANCEL_ACCOUNT", Does("Only jobs of this account")),
        ("admin-comment=TEXT", ' ', "", Refused("jobs have no administrator's comment")),
        ("batch", 'b', "SCANCEL_BATCH", Does("Signal only the script")),
        ("clusters|cluster=LIST", 'M', "SLURM_CLUSTERS", Does("The clusters: banyan, or its children")),
        ("cron", 'c', "", Accepted),
        ("ctld", ' ', "", Accepted),
        ("full", 'f', "SCANCEL_FULL", Does("Signal the script, its child processes and the steps")),
        ("hurry", 'H', "", Accepted),
        ("interactive", 'i', "SCANCEL_INTERACTIVE", Does("Ask before each job")),
        ("me", ' ', "", Does("Only your jobs")),
        ("name|jobname=NAME", 'n', "SCANCEL_NAME", Does("Only jobs with this name")),
        ("nodelist=HOSTLIST", 'w', "", Does("Only jobs on any of these nodes")),
        ("partition=NAME", 'p', "SCANCEL_PARTITION", Does("Only jobs of this partition")),
        ("qos=NAME", 'q', "SCANCEL_QOS", Does("Only jobs with this quality of service")),
        ("quiet", 'Q', "", Does("Do not report jobs that have ended")),
        ("reservation=NAME", 'R', "", Does("Only jobs in this reservation")),
        ("sibling=CLUSTER", ' ', "", Refused("a job has no siblings in other clusters")),
        ("signal=SIGNAL", 's', "", Does("Send this signal to the steps, and do not cancel")),
        ("state=STATE", 't', "SCANCEL_STATE", Does("Only jobs in this state: PENDING, RUNNING or SUSPENDED")),
        ("user=USER", 'u', "SCANCEL_USER", Does("Only the jobs of this user")),
        ("verbose", 'v', "SCANCEL_VERBOSE", Does("Say what is done, and report jobs that have ended")),
        ("wckey=KEY", ' ', "SCANCEL_WCKEY", Does("Only jobs with this workload key")),
    ],
};

const KILL: u8 = libc::SIGKILL as u8;
/// Slurm's text for a signal to a job that has not started.
const PENDING: &str = "Job is pending execution";
/// The text for a signal to a suspended job, or for anything done to one of its steps.
const SUSPENDED: &str = "Job is suspended";
/// Slurm's text for a job or step that has ended.
const ENDED: &str = "Job/step already completing or completed";

/// What is done to the jobs.
#[derive(Clone, Copy, PartialEq)]
enum Action {
    Cancel,
    Signal(Delivery),
}

/// A signal, and which of a job's processes get it.
#[derive(Clone, Copy, PartialEq)]
struct Delivery {
    number: u8,
    reaches_script: bool,
    reaches_steps: bool,
}

struct Cancellation<'a> {
    options: &'a Options,
    cluster: &'a Cluster,
    action: Action,
}

/// Runs `scancel`.
pub fn scancel(words: Vec<OsString>) -> Outcome {
    SYNTAX.run(words, async |options, cluster| {
        // Without its id, as from a variable that is not set, a filter would select all its jobs.
        if let Some(list) = (options.operands.iter()).find(|list| split_list(list).next().is_none())
        {
            return Err(Failure::new(format!("Invalid job id {list}")));
        }
        let ids = options.operands.iter().flat_map(|list| split_list(list));
        let targets = cluster.targets(ids, |id| Failure::new(format!("Invalid job id {id}")))?;
        let mut selection = Selection::new(&options)?;
        // Unlike the other commands, this one takes a single name.
        selection.names = Vec::from_iter(options.value("name").map(str::to_owned));
        if let Some(user) = selection.unknown_users().next() {
            return Err(Failure::new(format!("Invalid user name: {user}")));
        }
        let (action, state) = (chosen_action(&options)?, chosen_state(&options)?);
        // An option whose value is empty, as from a variable that is not set, must not select all jobs.
        if let Some(name) = Selection::empty_option(&options) {
            return Err(Failure::new(format!("--{name} has an empty value")));
        } else if targets.is_empty() && state.is_none() && !Selection::is_given(&options) {
            return Err(Failure::new("No job identification provided"));
        }
        let filter = match targets.is_empty() {
            true => selection.narrowing(JobFilter::default()),
            false => recent_jobs(),
        };
        let jobs = cluster.jobs(&targets, filter, Parts::default()).await;
        let jobs = jobs.map_err(failure_of("slurm_load_jobs"))?;
        let is_selected = |job: &&Job| {
            let own_state = job.recorded_state();
            selection.includes(job) && state.is_none_or(|state| state == own_state)
        };
        let cancellation = Cancellation {
            options: &options,
            cluster: &cluster,
            action,
        };
        match targets.is_empty() {
            true => {
                cancellation
                    .of_selected(jobs.iter().filter(is_selected).collect())
                    .await
            }
            false => cancellation.of_targets(&targets, &jobs, is_selected).await,
        }
    })
}

fn chosen_action(options: &Options) -> Outcome<Action> {
    let parse =
        |text| signal_number(text).map_err(|_| complain(&format!("Unknown job signal: {text}")));
    let number = options
        .value("signal")
        .map(parse)
        .transpose()?
        .unwrap_or(KILL);
    let (is_batch, is_full) = (options.has("batch"), options.has("full"));
    Ok(match number == KILL && (is_full || !is_batch) {
        true => Action::Cancel,
        false => Action::Signal(Delivery {
            number,
            reaches_script: is_batch || is_full,
            reaches_steps: is_full || !is_batch,
        }),
    })
}

fn chosen_state(options: &Options) -> Outcome<Option<State>> {
    let parse = |text| {
        let state = State::parse(text).filter(|state| ["PD", "R", "S"].contains(&state.code));
        state.ok_or_else(|| {
            complain(&format!("Invalid job state specified: {text}"));
            complain("Valid job states are PENDING, RUNNING, and SUSPENDED")
        })
    };
    options.value("state").map(parse).transpose()
}

impl Cancellation<'_> {
    /// Acts on the jobs that the filters have selected. Those that the user may not control are left alone.
    async fn of_selected(&self, mut jobs: Vec<&Job>) -> Outcome {
        jobs.retain(|job| self.action == Action::Cancel || has_nodes(job));
        let [own, others] = job_list::by_owner(self.confirmed(jobs)?);
        self.apply(self.action, own).await?;
        match self.apply(self.action, others).await {
            Err(failure) if is_denial(&failure) => Ok(()),
            outcome => outcome,
        }
    }

    /// Acts on the named jobs and steps. An error about one does not spare the others.
    async fn of_targets(
        &self,
        targets: &[Target],
        jobs: &[Job],
        is_selected: impl Fn(&&Job) -> bool,
    ) -> Outcome {
        let (mut outcome, mut whole) = (Ok(()), Vec::new());
        for target in targets {
            let named = job_list::named(jobs, &target.job);
            let mut active = Vec::from_iter(
                named
                    .iter()
                    .copied()
                    .filter(|job| !job.info.state.has_ended()),
            );
            if active.is_empty() {
                outcome = outcome.and(self.report_missing(target, !named.is_empty()));
            }
            active.retain(&is_selected);
            let active = self.confirmed(active)?;
            let result = match &target.step {
                _ if active.is_empty() => Ok(()),
                Some(step) => self.apply_to_step(step, active).await,
                None if self.action != Action::Cancel
                    && !active.iter().any(|job| has_nodes(job)) =>
                {
                    Err(Failure::new(PENDING))
                }
                None if self.action != Action::Cancel
                    && active
                        .iter()
                        .all(|job| job.info.state == JobState::Suspended) =>
                {
                    Err(Failure::new(SUSPENDED))
                }
                None => {
                    whole.extend(active);
                    Ok(())
                }
            };
            outcome = outcome.and(result.map_err(|failure| kill_error(&target.text, failure)));
        }
        for jobs in job_list::by_owner(whole) {
            let id = jobs.first().map(|job| job.id()).unwrap_or_default();
            let result = self.apply(self.action, jobs).await;
            outcome = outcome.and(result.map_err(|failure| kill_error(&id, failure)));
        }
        outcome
    }

    /// A job that has ended needs no cancelling, but it cannot be signalled.
    fn report_missing(&self, target: &Target, has_ended: bool) -> Outcome {
        let is_cancel = self.action == Action::Cancel;
        if self.options.has("quiet") || (is_cancel && !self.options.has("verbose")) {
            return Ok(());
        }
        if is_cancel {
            console::warn(&format!("Terminating job {}", target.text));
        }
        let reason = match has_ended && is_cancel {
            true => ENDED,
            false => INVALID_JOB,
        };
        let failure = kill_error(&target.text, Failure::new(reason));
        if is_cancel { Ok(()) } else { Err(failure) }
    }

    /// With `--interactive`, keeps only the jobs that the user confirms.
    fn confirmed<'a>(&self, jobs: Vec<&'a Job>) -> Outcome<Vec<&'a Job>> {
        if !self.options.has("interactive") {
            return Ok(jobs);
        }
        let (mut confirmed, verb) = (
            Vec::new(),
            if self.action == Action::Cancel {
                "Cancel"
            } else {
                "Signal"
            },
        );
        for job in jobs {
            let (id, name, partition) = (job.id(), &job.info.name, &job.info.partition);
            let question = format!("{verb} job_id={id} name={name} partition={partition} [y/n]? ");
            loop {
                console::print(console::escape(&question))?;
                let mut answer = String::new();
                std::io::stdin()
                    .read_line(&mut answer)
                    .cannot("read the answer")?;
                match answer.chars().next() {
                    Some('y' | 'Y') => break confirmed.push(job),
                    Some('n' | 'N') | None => break,
                    Some(_) => {}
                }
            }
        }
        Ok(confirmed)
    }

    async fn apply(&self, action: Action, mut jobs: Vec<&Job>) -> Outcome {
        if self.options.has("verbose") {
            jobs.iter().for_each(|job| match action {
                Action::Cancel => console::warn(&format!("Terminating job {}", job.id())),
                Action::Signal(Delivery { number, .. }) => {
                    console::warn(&format!("Signal {number} to job {}", job.id()))
                }
            });
        }
        let Action::Signal(delivery) = action else {
            // Pending and newer jobs go first, so that none starts because an earlier one has gone.
            jobs.sort_by_key(|job| (job.info.state != JobState::Pending, Reverse(job.info.id)));
            let cancel = |jobs| Ok(Change::Cancel(jobs));
            return self.cluster.change_jobs(&jobs, cancel).await;
        };
        let in_state = |state| {
            jobs.iter()
                .copied()
                .filter(move |job| job.info.state == state)
        };
        self.signal(delivery, &Vec::from_iter(in_state(JobState::Running)))
            .await?;
        // A job that is starting has no process to signal yet.
        let mut outcome = Ok(());
        for job in in_state(JobState::Starting) {
            let result = match self.cluster.state_after_start(job).await? {
                JobState::Running => self.signal(delivery, &[job]).await,
                JobState::Pending => Err(Failure::new(PENDING)),
                _ => Err(Failure::new(ENDED)),
            };
            outcome = outcome.and(result.map_err(|failure| kill_error(&job.id(), failure)));
        }
        outcome
    }

    /// Sends a signal to running jobs.
    async fn signal(&self, delivery: Delivery, jobs: &[&Job]) -> Outcome {
        let Delivery {
            number,
            reaches_script,
            reaches_steps,
        } = delivery;
        for (is_wanted, skips_children) in [(reaches_steps, false), (reaches_script, true)] {
            // The tasks of a job without a script get the signal once.
            let is_reached = |job: &&Job| {
                is_wanted
                    && (job.extras.role == Role::Subinstance || !(skips_children && reaches_steps))
            };
            let jobs = Vec::from_iter(jobs.iter().copied().filter(is_reached));
            let signal = Signal {
                number,
                skips_children,
                is_full: skips_children && reaches_steps,
            };
            self.cluster
                .change_jobs(&jobs, |jobs| Ok(Change::Signal { jobs, signal }))
                .await?;
        }
        Ok(())
    }

    async fn apply_to_step(&self, step: &StepName, jobs: Vec<&Job>) -> Outcome {
        let has_tasks = |job: &&Job| job.extras.role != Role::Subinstance;
        match (step, self.action) {
            _ if !jobs.iter().any(|job| has_nodes(job)) => Err(Failure::new(INVALID_JOB)),
            // The instance inside a suspended job is stopped too, and would not answer.
            _ if jobs.iter().all(|job| job.info.state == JobState::Suspended) => {
                Err(Failure::new(SUSPENDED))
            }
            (StepName::Batch, _) if !jobs.iter().all(|job| job.is_batch()) => {
                Err(Failure::new(INVALID_JOB))
            }
            // A job ends with its script.
            (StepName::Batch, Action::Cancel) => self.apply(Action::Cancel, jobs).await,
            (StepName::Batch, Action::Signal(delivery)) => {
                let to_script = Delivery {
                    reaches_script: true,
                    reaches_steps: false,
                    ..delivery
                };
                self.apply(Action::Signal(to_script), jobs).await
            }
            (StepName::Numbered(name), _) if !jobs.iter().any(has_tasks) => {
                self.apply_inside(name).await
            }
            (StepName::Numbered(name), _) if name.is_first_step() => {
                self.apply(self.action, jobs).await
            }
            _ => Err(Failure::new(INVALID_JOB)),
        }
    }

    /// Acts on jobs of the instance inside another job.
    async fn apply_inside(&self, name: &JobName) -> Outcome {
        let (mut names, mut jobs) = (vec![name.clone()], Vec::new());
        // A step of an earlier attempt has ended, and its instance is gone.
        if self
            .cluster
            .instances
            .take_recorded(&mut names)
            .await?
            .is_empty()
        {
            jobs = self.cluster.jobs_named(name).await?;
            if jobs.is_empty() {
                return Err(Failure::new(INVALID_JOB));
            }
        }
        let active = Vec::from_iter(jobs.iter().filter(|job| !job.info.state.has_ended()));
        match self.action {
            Action::Signal(_) if active.is_empty() => Err(Failure::new(ENDED)),
            Action::Signal(_) if !active.iter().any(|job| has_nodes(job)) => {
                Err(Failure::new(PENDING))
            }
            action => self.apply(action, active).await,
        }
    }
}

/// Whether `job` runs, is suspended, or is about to run.
fn has_nodes(job: &Job) -> bool {
    matches!(
        job.info.state,
        JobState::Starting | JobState::Running | JobState::Suspended
    )
}

/// Reports a failure for the job with this id at once, so that the command can go on. One without a message has
/// been reported.
fn kill_error(id: &str, failure: Failure) -> Failure {
    if let Some(reason) = failure.message {
        report_error(&format!("Kill job error on job id {id}: {reason}"));
    }
    Failure::silent(1)
}
