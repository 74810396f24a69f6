//! `batch` and `alloc`.

use std::ffi::OsString;
use std::io::{IsTerminal, stdin, stdout};
use std::path::{Path, PathBuf};

use banyan_api::Client;
use banyan_sched::{JobKind, Role, Submission};
use bstr::BString;
use clap::builder::Resettable;
use clap::{Arg, Args};

use super::{directives, script, slurm};
use crate::config::Config;
use crate::failure::{Context, Failure, Outcome};
use crate::job::{self, JobOptions, Layer, Parser, SingleArgs, Typed};
use crate::{console, run, start};

/// These are about how tasks are started, which `run` does inside.
const FOR_RUN: [&str; 10] = [
    "overlap",
    "cpu_bind",
    "mpi",
    "kill_on_bad_exit",
    "k0",
    "k1",
    "label",
    "pty",
    "task_prolog",
    "task_epilog",
];
/// What Slurm keeps books by, each with any letter.
const BOOKKEEPING: [(&str, Option<char>); 6] = [
    ("account", Some('A')),
    ("qos", Some('q')),
    ("mail-type", None),
    ("mail-user", None),
    ("comment", None),
    ("wckey", None),
];
/// The text of a configuration travels with the job's script and environment.
const MAX_CONFIG_BYTES: usize = 64 << 10;

#[derive(Args)]
#[command(args(bookkeeping()), mut_args(|arg| for_nest(arg, "The script and its arguments [default: standard input]")))]
pub struct BatchArgs {
    /// Inside an allocation, queue the job there, and not beside the allocation
    #[arg(long)]
    here: bool,
    /// A TOML file of settings for the instance inside the job
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    job: SingleArgs,
}

#[derive(Args)]
#[command(args(bookkeeping()), mut_args(|arg| for_nest(arg, "What to run on the first node [default: your shell]")))]
pub struct AllocArgs {
    /// A TOML file of settings for the instance inside the job
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    job: JobOptions,
}

fn bookkeeping() -> impl Iterator<Item = Arg> {
    (BOOKKEEPING.into_iter()).map(|(long, short)| Arg::new(long).long(long).short(short).hide(true))
}

fn for_nest(arg: Arg, operands: &'static str) -> Arg {
    match arg.get_id().as_str() {
        "command" => arg
            .help(operands)
            .required_unless_present(Resettable::Reset),
        id if FOR_RUN.contains(&id) => arg.hide(true),
        _ => arg,
    }
}

/// Refuses the options that a nest has no use for, and says which it ignores.
fn vet(layer: &Layer, place: &str) -> Result<(), String> {
    for (long, _) in BOOKKEEPING.iter().filter(|(long, _)| layer.has(long)) {
        console::warn(&format!(
            "{place}ignoring --{long}, as Banyan keeps no accounts and sends no mail"
        ));
    }
    match FOR_RUN.iter().find(|id| layer.has(id)) {
        Some(id) => Err(format!(
            "{place}--{} belongs to `banyan run`, inside the job",
            id.replace('_', "-")
        )),
        None => Ok(()),
    }
}

/// The options of a script, of which later lines win.
fn read_directives(
    parser: &mut Parser<BatchArgs>,
    text: &[u8],
    name: &str,
) -> Result<Layer, String> {
    let place = |line| format!("{name}, line {line}: ");
    let (directives, late) = directives::read(text).map_err(|(line, fault)| place(line) + fault)?;
    if let Some(line) = late {
        console::warn(&(place(line) + "ignoring a directive after the first command"));
    }
    directives
        .into_iter()
        .try_fold(Layer::default(), |all, directive| {
            let place = place(directive.line);
            let layer = parser
                .words(&directive.words)
                .map_err(|fault| format!("{place}{fault}"))?;
            if layer.has("command") || layer.has("wrap") || layer.has("here") {
                return Err(format!(
                    "{place}a directive holds only options of the job, and {:?} is none",
                    directive.words.join(" ")
                ));
            }
            vet(&layer, &place)?;
            Ok(parser.merge(all, layer))
        })
}

pub async fn batch(client: Client, mut typed: Typed<BatchArgs>) -> Outcome {
    vet(typed.layer(), "").map_err(Failure::usage)?;
    let (mut script, path) = (
        None,
        typed.layer().first_operand("command").map(PathBuf::from),
    );
    if !typed.layer().has("wrap") {
        let name = path
            .as_ref()
            .map_or("standard input".into(), |it| it.display().to_string());
        let text = script::read(path.as_deref()).cannot(format!("use the script {name}"))?;
        typed
            .underlay(|parser| read_directives(parser, &text, &name))
            .map_err(Failure::new)?;
        script = Some(text);
    }
    if script.is_some() && path.is_none() {
        typed.suggest("command", ["batch"]);
    }
    let (BatchArgs { config, job, .. }, _, options) = typed.into_defaults()?;
    let (mut submission, errand) = job.into_submission()?;
    let pattern = if submission.array.is_some() {
        "banyan-%A_%a.out"
    } else {
        "banyan-%j.out"
    };
    submission.spec.process.output.get_or_insert(pattern.into());
    make_nest(&mut submission, &options, script, config.as_deref())?;
    job::hand_in(client, submission, errand).await
}

pub async fn alloc(client: Client, mut typed: Typed<AllocArgs>) -> Outcome {
    vet(typed.layer(), "").map_err(Failure::usage)?;
    if !typed.layer().has("command") && !typed.layer().has("wrap") {
        typed.suggest("command", [start::user_shell()]);
        if stdin().is_terminal() && stdout().is_terminal() {
            typed.suggest("pty", [] as [OsString; 0]);
        }
    }
    let (AllocArgs { config, job }, _, options) = typed.into_defaults()?;
    let is_test = job.test_only;
    let mut submission = job.into_submission(JobKind::Foreground)?;
    make_nest(&mut submission, &options, None, config.as_deref())?;
    match is_test {
        true => job::print_trial(client, submission).await,
        false => run::attend(client, submission).await,
    }
}

fn make_nest(
    submission: &mut Submission,
    options: &Layer,
    script: Option<BString>,
    config: Option<&Path>,
) -> Outcome {
    submission.spec.process.role = Role::Nest;
    submission.inherited.script = script;
    slurm::describe(submission, options);
    let Some(path) = config else { return Ok(()) };
    let text = Config::read(path)?;
    Config::parse(&text, path)?;
    if text.len() > MAX_CONFIG_BYTES {
        let fault = format!("it is longer than {} KiB", MAX_CONFIG_BYTES >> 10);
        return Err(fault).cannot(format!("store the configuration {}", path.display()));
    }
    submission.inherited.config = Some(text.into());
    Ok(())
}
