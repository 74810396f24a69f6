//! `sbatch`, `srun` and `salloc`. They translate their options, and then do what `batch`, `run` and `alloc`
//! do.

mod errors;
mod help;
mod heterogeneous;
mod launchers;
mod phrases;
mod reporter;
pub mod salloc;
pub mod sbatch;
mod shell;
pub mod srun;
mod table;
mod target;
mod task_exits;
mod translate;
mod variables;

use std::ffi::OsString;

use banyan_api::Client;
use banyan_jobspec::components::SEPARATOR;
use banyan_protocol::slurm::is_job_variable;
use banyan_sched::{MAX_COMPONENTS, Submission, value_of};
use clap::Args;

pub use self::target::{Target, find_target, has_foreign_variables, refuse_foreign_id};
use super::getopt::{self, Arguments, Order};
use crate::failure::Outcome;
use crate::job::FRONTEND;
use crate::{console, subinstance};

/// One of the three commands that start jobs.
#[derive(Clone, Copy, PartialEq)]
enum Program {
    Sbatch,
    Srun,
    Salloc,
}

impl Program {
    fn name(self) -> &'static str {
        match self {
            Self::Sbatch => "sbatch",
            Self::Srun => "srun",
            Self::Salloc => "salloc",
        }
    }

    /// Splits `words` into options and operands. `location` begins the message of an error.
    fn parse(self, words: Vec<OsString>, location: &str) -> Outcome<Arguments> {
        let specs = Vec::from_iter(self.rows().map(|row| (row.0, row.1, row.2)));
        getopt::parse(&specs, Order::OptionsFirst, words)
            .map_err(|message| errors::syntax(self.name(), &format!("{location}{message}")))
    }

    /// Parses the words of each component of a heterogeneous job, or of the only one. `srun` has a command in
    /// each component. The other two have one after the last, which becomes the first's.
    fn parse_components(self, words: Vec<OsString>) -> Outcome<Vec<Arguments>> {
        let (mut components, mut rest) = (Vec::new(), Some(words));
        while let Some(words) = rest.take() {
            if components.len() == MAX_COMPONENTS {
                return Err(errors::invalid(format!(
                    "a heterogeneous job has at most {MAX_COMPONENTS} components"
                )));
            }
            let mut arguments = self.parse(words, "")?;
            let end = arguments.operands.iter().position(|word| word == SEPARATOR);
            if let Some(end) = end.filter(|&end| end == 0 || self == Self::Srun) {
                rest = Some(arguments.operands.drain(end..).skip(1).collect());
            }
            components.push(arguments);
        }
        // A component without a command has the next one's.
        for index in (1..components.len()).rev() {
            if components[index - 1].operands.is_empty() {
                components[index - 1].operands = components[index].operands.clone();
            }
        }
        Ok(components)
    }

    /// Parses the command line. Returns `None` if it asks for help or the version, which have then been
    /// printed. `T` has the native options. The result has the first component, and the later ones.
    fn parse_command_line<T: Args>(
        self,
        words: Vec<OsString>,
    ) -> Outcome<Option<(Arguments, Vec<Arguments>)>> {
        let mut components = self.parse_components(words)?;
        for (name, value) in components.iter().flat_map(|component| &component.options) {
            let printed = match *name {
                "help" => console::print(help::help::<T>(self)),
                "usage" => console::print(help::usage::<T>(self)),
                "version" => super::print_version(),
                "mpi" if value.as_ref().is_some_and(|value| value == "list") => {
                    console::print("MPI plugin types are...\n\tnone\n\tpmi2\n\tpmix\n")
                }
                _ => continue,
            };
            return printed.map(|()| None);
        }
        Ok(Some((components.remove(0), components)))
    }
}

/// The value that the option was last given.
fn last_value<'a>(arguments: &'a Arguments, name: &str) -> Option<&'a OsString> {
    let option = arguments.options.iter().rfind(|option| option.0 == name);
    option?.1.as_ref()
}

/// Passes on the user's `SLURM_*` variables to a new job. Outside a job, even those that describe a job are the
/// user's own, as in `SLURM_ARRAY_TASK_ID=7 sbatch`. The new job's own values replace them.
fn export_slurm_variables(submission: &mut Submission) {
    export_slurm_settings(submission);
    // A script may have unset the job's id, but every job also has a list of nodes.
    let signs_of_job = ["SLURM_JOB_ID", "SLURM_JOBID", "SLURM_JOB_NODELIST"];
    if signs_of_job
        .iter()
        .all(|name| std::env::var_os(name).is_none())
    {
        // The keeper would take this one for the submitter's directory.
        let own = subinstance::own_job_variables().filter(|(name, _)| name != "SLURM_SUBMIT_DIR");
        submission.spec.process.variables.splice(..0, own);
    }
}

/// Passes on the user's `SLURM_*` settings, which no `--export` holds back.
fn export_slurm_settings(submission: &mut Submission) {
    let environment = &mut submission.inherited.environment;
    for (name, value) in (FRONTEND.inherited)().environment {
        if name.starts_with(b"SLURM_")
            && !is_job_variable(&name)
            && value_of(environment, &name.to_string()).is_none()
        {
            environment.push((name, value));
        }
    }
}

/// Prints the line of `--test-only`. Scripts read it by the positions of its words. No id is given out and no
/// nodes are chosen, so it has 0 and "any" in their places.
async fn print_dry_run(mut client: Client, submission: Submission) -> Outcome {
    let cpus_per_task = submission.spec.request.cpus_per_task;
    let job = client.dry_run(submission.replace_inherited(()).0).await;
    let job = job.map_err(|error| errors::refusal("allocation failure", error.into()))?;
    let time = (job.estimated_start).map_or("Unknown".into(), console::local_time_seconds);
    let cpus = u64::from(job.tasks) * u64::from(cpus_per_task);
    console::warn(&format!(
        "Job 0 to start at {time} using {cpus} processors on nodes any in partition {}",
        job.partition
    ));
    Ok(())
}
