//! `batch` and `alloc`: submitting a job that runs a subinstance.

use std::ffi::OsString;
use std::io::{IsTerminal, stderr};
use std::path::{Path, PathBuf};

use banyan_api::Client;
use banyan_jobspec::batch::{AllocArgs, BatchArgs, check_options, read_directives};
use banyan_jobspec::{CommandLine, Layer, Resolved, SubmitMode, burst_buffer};
use banyan_sched::{JobKind, Role, Submission};
use bstr::BString;
use clap::Args;

use super::{script, slurm};
use crate::config::Config;
use crate::failure::{Context, Failure, Outcome};
use crate::job::{self, FRONTEND};
use crate::run::{AllocReporter, Prepared};
use crate::{run, start};

/// The limit on `--config`, whose text is sent in one request with the job's script and environment.
const MAX_CONFIG_BYTES: usize = 64 << 10;

/// Runs `banyan batch`.
pub async fn batch(client: Client, mut command_line: CommandLine<BatchArgs>) -> Outcome {
    check_components(&mut command_line)?;
    let path = command_line.layer().first_operand("command");
    let (path, mut script) = (path.map(PathBuf::from), None);
    if !command_line.layer().has("wrap") {
        let name = path.as_deref().unwrap_or(Path::new("standard input"));
        let name = name.display().to_string();
        let text = script::read(path.as_deref()).cannot(format!("use the script {name}"))?;
        command_line
            .set_base_layer(|parser| read_directives(parser, &text, &name, FRONTEND))
            .map_err(Failure::new)?;
        script = Some(text);
        if path.is_none() {
            command_line.set_if_absent("command", ["batch"]);
        }
    }
    let (submission, mode) = batch_submission(job::resolve(command_line)?, script, "banyan")?;
    job::send_submission(client, submission, mode).await
}

/// Divides the command line into the components of a heterogeneous job, if it has several, and checks them.
fn check_components<T: Args>(command_line: &mut CommandLine<T>) -> Outcome {
    let check = |layer: &Layer| match layer.has("here") {
        true => Err("give --here before the first ':'".into()),
        false => check_options(layer, ""),
    };
    command_line
        .split_components(check)
        .map_err(Failure::usage)?;
    check_options(command_line.layer(), "").map_err(Failure::usage)
}

/// Builds a batch job. `prefix` begins the name of its default output file.
pub fn batch_submission(
    Resolved {
        options,
        components,
        layer,
        ..
    }: Resolved<BatchArgs>,
    script: Option<BString>,
    prefix: &str,
) -> Outcome<(Submission, SubmitMode)> {
    let submission = options.job.into_submission(FRONTEND);
    let (mut submission, mode) = submission.map_err(job::failure)?;
    for component in components {
        let (component, _) = component
            .job
            .into_submission(FRONTEND)
            .map_err(job::failure)?;
        submission.components.push(component.spec);
    }
    let pattern = match submission.array {
        Some(_) => format!("{prefix}-%A_%a.out"),
        None => format!("{prefix}-%j.out"),
    };
    submission.spec.process.output.get_or_insert(pattern.into());
    if let Some(script) = &script {
        burst_buffer::add_script_lines(&mut submission.spec, script).map_err(Failure::usage)?;
    }
    make_subinstance(&mut submission, &layer, script, options.config.as_deref())?;
    Ok((submission, mode))
}

/// Runs `banyan alloc`.
pub async fn alloc(client: Client, command_line: CommandLine<AllocArgs>) -> Outcome {
    prepare_alloc(command_line)?
        .run(client, &mut AllocReporter)
        .await
}

/// Builds a job from the options of `alloc`.
pub fn prepare_alloc(mut command_line: CommandLine<AllocArgs>) -> Outcome<Prepared> {
    check_components(&mut command_line)?;
    let is_shell = !command_line.layer().has("command") && !command_line.layer().has("wrap");
    if is_shell {
        command_line.set_if_absent("command", [start::user_shell()]);
    }
    // A terminal would merge the two output streams, and translate their line ends.
    let is_redirected = ["input", "output", "error"]
        .iter()
        .any(|id| command_line.layer().has(id));
    if run::terminal::is_interactive() && !is_redirected && (is_shell || stderr().is_terminal()) {
        command_line.set_if_absent("pty", [] as [OsString; 0]);
    }
    let Resolved {
        options,
        components,
        layer,
        ..
    } = job::resolve(command_line)?;
    let is_test = options.job.test_only;
    let submission = options.job.into_submission(JobKind::Foreground, FRONTEND);
    let mut submission = submission.map_err(job::failure)?;
    for component in components {
        let component = component.job.into_submission(JobKind::Foreground, FRONTEND);
        submission
            .components
            .push(component.map_err(job::failure)?.spec);
    }
    make_subinstance(&mut submission, &layer, None, options.config.as_deref())?;
    Ok(Prepared {
        submission,
        options: layer,
        is_test,
    })
}

/// Turns `submission` into a job that runs a subinstance, with its script and configuration.
pub fn make_subinstance(
    submission: &mut Submission,
    options: &Layer,
    script: Option<BString>,
    config: Option<&Path>,
) -> Outcome {
    for spec in std::iter::once(&mut submission.spec).chain(&mut submission.components) {
        spec.process.role = Role::Subinstance;
    }
    submission.inherited.script = script;
    slurm::add_submit_variables(submission, options);
    let Some(path) = config else { return Ok(()) };
    let text = Config::read_checked(path)?;
    if text.len() > MAX_CONFIG_BYTES {
        let message = format!("it is longer than {} KiB", MAX_CONFIG_BYTES >> 10);
        return Err(message).cannot(format!("store the configuration {}", path.display()));
    }
    submission.inherited.config = Some(text.into());
    Ok(())
}
