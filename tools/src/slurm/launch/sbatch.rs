//! `sbatch`.

use std::ffi::{OsStr, OsString};
use std::io::Read;
use std::path::{Path, PathBuf};

use banyan_api::Client;
use banyan_api::message::MAX_CALL_BYTES;
use banyan_api::view::JobInfo;
use banyan_jobspec::batch::{BatchArgs, check_options, native_directive};
use banyan_jobspec::{CommandLine, Layer, SubmitMode, directives};
use banyan_sched::{Environment, Exit, JobState};
use bstr::{BString, ByteSlice};

use super::translate::{OwnOptions, Translator};
use super::{Program, errors};
use crate::failure::{Context, Failure, Outcome};
use crate::job::FRONTEND;
use crate::runtime::block_on;
use crate::slurm::{cluster_name, clusters};
use crate::subinstance::{self, script};
use crate::{choose_instances, console};

const ACTION: &str = "Batch job submission failed";

/// A script, and the command whose first word names the job.
struct Script {
    text: BString,
    command: Vec<OsString>,
}

/// Runs `sbatch`.
pub fn main(words: Vec<OsString>) -> Outcome {
    let Some((arguments, later)) = Program::Sbatch.parse_command_line::<BatchArgs>(words)? else {
        return Ok(());
    };
    let mut components = std::iter::once(&arguments).chain(&later);
    let wrap = components
        .find_map(|component| super::last_value(component, "wrap"))
        .cloned();
    let Script { text, command } = read_script(wrap.as_deref(), arguments.operands)?;
    let name = command[0].to_string_lossy();
    let mut translator = Translator::<BatchArgs>::new(Program::Sbatch, false);
    let mut directives = match wrap {
        Some(_) => vec![Layer::default()],
        None => read_directives(&mut translator, &text, &name)?,
    };
    let mut defaults = directives.remove(0);
    if !super::has_foreign_variables() {
        defaults = translator.with_variables(defaults)?;
    }
    translator.add_components(later, directives)?;
    let typed = translator.layer(arguments.options, "")?;
    let (command_line, own) = translator.finish(typed, defaults, &command)?;
    check_options(command_line.layer(), "").map_err(errors::invalid)?;
    let is_foreign = |line: &[u8]| line.starts_with(b"#PBS ") || line.starts_with(b"#BSUB ");
    if !own.has("ignore-pbs") && directives::header_lines(&text).any(|(_, line)| is_foreign(line)) {
        console::warn("warning: #PBS and #BSUB lines are not read; write them as #SBATCH lines");
    }
    let instances = choose_instances(None, false, None, true)?;
    block_on(async {
        let child = own.child();
        if let Some(name) = &child {
            let message = |known| format!("'{name}' is an invalid entry for --cluster; {known}");
            clusters::require_child(&instances, name, message).await?;
        }
        clusters::set_addressed_child(child.as_deref());
        let submit = async |client| submit(client, command_line, &own, text).await;
        instances.or_child(child).in_default(submit).await
    })
}

fn read_script(wrap: Option<&OsStr>, operands: Vec<OsString>) -> Outcome<Script> {
    if let Some(line) = wrap {
        if !operands.is_empty() {
            return Err(Failure::new(
                "Script arguments not permitted with --wrap option",
            ));
        }
        let text = [b"#!/bin/sh\n", line.as_encoded_bytes(), b"\n"].concat();
        return Ok(Script {
            text: text.into(),
            command: vec!["wrap".into()],
        });
    }
    let path = operands.first().map(|name| find_script(name)).transpose()?;
    let text = script::read(path.as_deref())
        .map_err(|why| Failure::new(format!("This does not look like a batch script: {why}")))?;
    let command = if path.is_some() {
        operands
    } else {
        vec!["sbatch".into()]
    };
    Ok(Script { text, command })
}

/// Looks for a script in the working directory, and then on PATH.
fn find_script(name: &OsStr) -> Outcome<PathBuf> {
    let is_bare = !name.as_encoded_bytes().contains(&b'/');
    let search_path = std::env::var_os("PATH").filter(|_| is_bare);
    let directories = search_path.iter().flat_map(std::env::split_paths);
    let mut paths = [PathBuf::new()]
        .into_iter()
        .chain(directories)
        .map(|path| path.join(name));
    (paths.find(|path| path.exists() && !path.is_dir()))
        .ok_or_else(|| Failure::new(format!("Unable to open file {}", name.display())))
}

/// Reads `#SBATCH` lines as Slurm's options, and `#BANYAN` lines as those of `banyan batch`. Returns a
/// layer for each component.
fn read_directives(
    translator: &mut Translator<BatchArgs>,
    text: &[u8],
    name: &str,
) -> Outcome<Vec<Layer>> {
    let lines = directives::read_and_warn(text, name, FRONTEND).map_err(errors::invalid)?;
    let (mut components, mut merged) = (Vec::new(), Layer::default());
    for directive in lines {
        if directive.is_separator() {
            components.push(std::mem::take(&mut merged));
            continue;
        }
        let location = directives::location(name, directive.line);
        let layer = if directive.is_sbatch {
            let words = directive.words.iter().map(OsString::from).collect();
            let arguments = Program::Sbatch.parse(words, &location)?;
            let wrap = super::last_value(&arguments, "wrap").map(|_| OsStr::new("--wrap"));
            if let Some(word) = wrap.or(arguments.operands.first().map(OsString::as_os_str)) {
                return Err(errors::invalid(format!(
                    "{location}Invalid directive found in batch script: {}",
                    word.display()
                )));
            }
            let layer = translator.layer(arguments.options, &location)?;
            check_options(&layer, &location).map_err(errors::invalid)?;
            layer
        } else {
            native_directive(&mut translator.parser, &directive, &location)
                .map_err(errors::invalid)?
        };
        merged = translator.parser.merge_lines(merged, layer);
    }
    components.push(merged);
    Ok(components)
}

async fn submit(
    mut client: Client,
    command_line: CommandLine<BatchArgs>,
    own: &OwnOptions,
    script: BString,
) -> Outcome {
    let refusal = |failure| errors::refusal(ACTION, failure);
    let resolved =
        (command_line.resolve_without_sbatch_variables(FRONTEND)).map_err(errors::invalid)?;
    let has_export = resolved.layer.has("export");
    let (mut submission, mode) =
        subinstance::batch_submission(resolved, Some(script), "slurm").map_err(refusal)?;
    if let Some(file) = own.get("export-file") {
        let environment = &mut submission.inherited.environment;
        environment.retain(|(name, _)| has_export || name.starts_with(b"BANYAN_"));
        environment.extend(read_export_file(file)?);
    }
    super::export_slurm_variables(&mut submission);
    if own.child().is_some() {
        // To the commands inside the job, the child is the instance itself, and its name means nothing.
        let environment = &mut submission.inherited.environment;
        environment.retain(|(name, _)| clusters::VARIABLES.iter().all(|variable| name != variable));
    }
    if mode == SubmitMode::TestOnly {
        return super::print_dry_run(client, submission).await;
    }
    let id = client.submit(submission).await;
    let id = id.map_err(|error| refusal(error.into()))?;
    let line = match (own.has("parsable"), own.has("clusters")) {
        (true, true) => format!("{id};{}\n", cluster_name()),
        (true, false) => format!("{id}\n"),
        (false, true) => format!("Submitted batch job {id} on cluster {}\n", cluster_name()),
        (false, false) => format!("Submitted batch job {id}\n"),
    };
    if !own.has("quiet") {
        console::print(line).map_err(|_| {
            Failure::new(format!(
                "job {id} is queued, but its id could not be written"
            ))
        })?;
    }
    if mode != SubmitMode::QueueAndWait {
        return Ok(());
    }
    let ended = client.await_jobs(vec![id.into()], false).await?;
    match ended.worst.as_ref().map_or(0, wait_status) {
        0 => Ok(()),
        status => Err(Failure::silent(status)),
    }
}

/// The status of `sbatch --wait`: the script's, or 1 if the script did not exit by itself.
fn wait_status(job: &JobInfo) -> u8 {
    match (job.state, job.exit) {
        (JobState::Completed, _) => 0,
        (JobState::Failed, Some(Exit::Code(code @ 1..))) => code,
        _ => 1,
    }
}

/// Reads the value of `--export-file`, which names a file or a descriptor.
fn read_export_file(name: &OsStr) -> Outcome<Environment> {
    let path = match name.to_str().and_then(|text| text.parse::<u32>().ok()) {
        Some(descriptor) => format!("/dev/fd/{descriptor}").into(),
        None => Path::new(name).to_owned(),
    };
    let mut bytes = Vec::new();
    // A longer file makes the request too large, which the client reports.
    let limit = MAX_CALL_BYTES as u64 + 1;
    (std::fs::File::open(&path).and_then(|file| file.take(limit).read_to_end(&mut bytes)))
        .cannot(format!("read --export-file {}", name.display()))?;
    let entries = bytes
        .split_str("\0")
        .filter_map(|entry| entry.split_once_str("="));
    Ok(entries
        .map(|(name, value)| (name.into(), value.into()))
        .collect())
}
