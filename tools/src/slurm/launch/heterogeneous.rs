//! `srun A : B`. Inside a job it is one step of several parts. Outside, it makes a heterogeneous allocation
//! whose command is the same `srun`.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use banyan_jobspec::FORWARDS_X11;
use banyan_jobspec::components::is_shape;
use banyan_sched::Process;

use super::errors;
use crate::failure::{Context, Outcome};
use crate::job::FRONTEND;
use crate::run::Prepared;
use crate::slurm::getopt::Arguments;
use crate::subinstance;

/// The options that describe one part, and are not in the native table under these names.
const OTHER_SHAPE_OPTIONS: [&str; 5] = [
    "het-group",
    "relative",
    "tasks-per-node",
    "tres-bind",
    "tres-per-task",
];

/// Gives each of the `later` parts the options of the one before, except those of its size and nodes.
pub fn carry_options_over(first: &Arguments, later: &mut [Arguments]) -> Outcome {
    let mut previous = first;
    for part in later {
        let is_carried =
            |name: &str| !OTHER_SHAPE_OPTIONS.contains(&name) && !is_shape(&name.replace('-', "_"));
        let carried = previous
            .options
            .iter()
            .filter(|option| is_carried(option.0));
        part.options.splice(..0, carried.cloned());
        if part.options.iter().any(|option| option.0 == "multi-prog") {
            return Err(errors::invalid(
                "--multi-prog cannot be combined with ':'; give each part its command",
            ));
        }
        previous = part;
    }
    Ok(())
}

/// Turns a new job with several components into an allocation that runs `srun` with `words`. The options for
/// the tasks are left to that `srun`.
pub fn make_allocation(prepared: &mut Prepared, words: Vec<OsString>) -> Outcome {
    let submission = &mut prepared.submission;
    let directory = std::env::current_dir().cannot("find the current directory")?;
    let words = ["srun".into()].into_iter().chain(words);
    let mut variables = std::mem::take(&mut submission.spec.process.variables);
    variables.retain(|(name, _)| name == FORWARDS_X11);
    let process = Process {
        variables,
        command: words.map(|word| word.into_vec().into()).collect(),
        directory: directory.into_os_string().into_vec().into(),
        umask: submission.spec.process.umask,
        terminal: submission.spec.process.terminal,
        warning: submission.spec.process.warning,
        ..Process::default()
    };
    for spec in std::iter::once(&mut submission.spec).chain(&mut submission.components) {
        spec.process = process.clone();
    }
    submission.inherited.environment = (FRONTEND.inherited)().environment;
    subinstance::make_subinstance(submission, &prepared.options, None, None)
}
