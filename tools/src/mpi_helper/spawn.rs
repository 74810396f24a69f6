//! `MPI_Comm_spawn`. The new ranks are a foreground job of their own, whose client is the helper. So they end with
//! their parent's job, and their output is part of its output.

use std::rc::Rc;
use std::time::Duration;

use banyan_api::Client;
use banyan_api::view::{JobDetail, JobInfo};
use banyan_pmi::MpiJob;
use banyan_pmi::helper::{Answer, SpawnedProgram};
use banyan_protocol::subinstance::LOCAL_JOB_ID;
use banyan_sched::{Environment, JobId, JobKind, JobPath, Memory, Submission, count, hostlist};
use bstr::{BString, ByteSlice};

use super::Answerer;
use super::room::{self, PlacementLock};
use crate::failure::{Failure, Outcome};
use crate::job::{self, FRONTEND};
use crate::run::programs::{self, Program};
use crate::run::{self, Reporter};
use crate::subinstance;

/// How long a spawn waits for cores. The ranks of an earlier spawn may be just about to exit.
pub const MAX_WAIT: Duration = Duration::from_secs(5);

/// Tells the parent's rank when its new job runs.
struct SpawnReporter {
    family: Rc<str>,
    /// Taken when the job starts.
    answerer: Option<Answerer>,
    lock: Option<PlacementLock>,
    why_waiting: Option<String>,
}

impl Reporter for SpawnReporter {
    fn waiting(&mut self, _: JobId, reason: String) -> Vec<String> {
        self.why_waiting = Some(reason);
        Vec::new()
    }

    fn running(&mut self, id: JobId) {
        self.lock = None;
        if let Some(answerer) = self.answerer.take() {
            answerer.send(Answer::Done(MpiJob::spawned_name(&self.family, id).into()));
        }
    }

    fn failed(&mut self, job: &JobInfo, mut failure: Failure) -> Failure {
        if let Some(reason) = self.why_waiting.take().filter(|_| job.start_time.is_none()) {
            failure.message = Some(format!(
                "its {} cannot start at once: {reason}",
                count(job.tasks, "rank")
            ));
        }
        failure
    }
}

/// Runs the job to its end. Only a job that has started can make this fail: one that cannot is its parent's concern.
pub async fn run(
    family: Rc<str>,
    programs: Vec<SpawnedProgram>,
    values: Environment,
    answerer: Answerer,
) -> Outcome {
    let mut reporter = SpawnReporter {
        family,
        answerer: Some(answerer),
        lock: None,
        why_waiting: None,
    };
    let outcome = async {
        let mut client = Client::from_env().patient();
        let own: JobPath = std::env::var(LOCAL_JOB_ID)
            .unwrap_or_default()
            .parse()
            .map_err(Failure::new)?;
        let own = own
            .split_last()
            .ok_or_else(|| Failure::new("this runs in no job"))?
            .1;
        let parent = client.job(own).await?;
        let mut submission = describe(&parent, programs)?;
        let world = &mut submission.spec.process.world;
        (world.family, world.parent_values) = (Some(reporter.family.to_string()), values);
        submission.spec.start_limits.max_wait = Some(MAX_WAIT);
        if let Some(ancestor) = room::ancestor(&parent.spec) {
            reporter.lock = Some(room::place(&mut client, &ancestor, &mut submission).await?)
        }
        run::run_without_stdin(client, submission, &mut reporter).await
    };
    match (outcome.await, reporter.answerer) {
        (Err(failure), Some(answerer)) => {
            answerer.refuse("MPI_Comm_spawn", failure);
            Ok(())
        }
        (outcome, _) => outcome,
    }
}

/// The job for these programs. Each task is like one of the parent's.
fn describe(parent: &JobDetail, programs: Vec<SpawnedProgram>) -> Outcome<Submission> {
    if programs.is_empty()
        || programs
            .iter()
            .any(|program| program.tasks == 0 || program.command.is_empty())
    {
        return Err(Failure::new(
            "each program needs a command and at least one rank",
        ));
    }
    let mut submission = job::inherit(JobKind::Foreground, &[], FRONTEND).map_err(job::failure)?;
    let (spec, own) = (&mut submission.spec, &parent.spec);
    let name = programs[0].command[0]
        .rsplit_str("/")
        .next()
        .unwrap_or_default()
        .to_str_lossy();
    spec.name = name[..name.floor_char_boundary(banyan_sched::MAX_JOB_NAME_BYTES)].into();
    (spec.labels, spec.time_limit) = (own.labels.clone(), own.time_limit);
    spec.partitions = own.partitions.clone();
    spec.process.mpi = own.process.mpi;
    spec.process.input = banyan_sched::Stdin::None;
    let request = &mut spec.request;
    request.tasks = Some(
        programs
            .iter()
            .map(|program| program.tasks)
            .fold(0, u32::saturating_add),
    );
    (request.cpus_per_task, request.threads_per_core) =
        (own.request.cpus_per_task, own.request.threads_per_core);
    if let Some(reservation) = &own.request.refinements.reservation {
        request.refinements.reservation = Some(reservation.clone());
    }
    if let Memory::PerCpu(_) = own.request.memory {
        request.memory = own.request.memory;
    }
    if let Some(hosts) = programs.iter().find_map(|program| program.hosts.as_ref()) {
        if programs
            .iter()
            .any(|program| program.hosts.as_ref() != Some(hosts))
        {
            return Err(Failure::new(
                "a different `host` for each program is not offered",
            ));
        }
        // A library lets `:SLOTS` follow each name.
        let hosts = hosts.to_string();
        let names = hosts.split(',').filter_map(|host| host.split(':').next());
        request.hosts = Some(hostlist::fold(names));
    }

    // Open MPI gives each program most of the parent's variables, so only those that differ go into the command.
    let mut common = programs[0].variables.clone();
    common.retain(|variable| {
        programs
            .iter()
            .all(|program| program.variables.contains(variable))
    });
    let into_program = |mut program: SpawnedProgram| {
        program
            .variables
            .retain(|variable| !common.contains(variable));
        let SpawnedProgram {
            tasks,
            command,
            variables,
            directory,
            ..
        } = program;
        Program {
            tasks,
            command,
            variables,
            directory,
        }
    };
    let mut programs = Vec::from_iter(programs.into_iter().map(into_program));
    if let [only] = &mut programs[..] {
        spec.process.command = std::mem::take(&mut only.command);
        spec.process.directory = absolute(&spec.process.directory, only.directory.take());
    } else {
        (spec.process.command, *spec.process.world) = programs::dispatch(&programs);
    }
    // A keeper passes on no inherited port, as that would be meant for the submitter.
    spec.process
        .variables
        .extend(common.extract_if(.., |(name, _)| name == "OMPI_PARENT_PORT"));
    submission.inherited.environment.extend(common);
    submission
        .inherited
        .environment
        .extend(subinstance::own_job_variables());
    Ok(submission)
}

fn absolute(current: &BString, directory: Option<BString>) -> BString {
    match directory {
        None => current.clone(),
        Some(directory) if directory.starts_with(b"/") => directory,
        Some(directory) => [current, &b"/"[..], &directory].concat().into(),
    }
}
