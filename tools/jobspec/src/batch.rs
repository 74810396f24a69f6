//! The options of `batch` and `alloc`, and reading them from a script's directives.

use std::path::PathBuf;

use clap::builder::Resettable;
use clap::{Arg, Args};

use crate::directives::Directive;
use crate::options::{OPTIONS, Step};
use crate::process::inheritance::Export;
use crate::{Frontend, JobOptions, Layer, OptionParser, SingleJobArgs, directives};

/// The options of `batch`.
#[derive(Args)]
#[command(mut_args(|arg| adapt_arg(arg, "The script and its arguments [default: standard input]")))]
pub struct BatchArgs {
    /// Inside an allocation, queue the job in that allocation and not in the enclosing instance
    #[arg(long)]
    here: bool,
    /// Add the variables of your login shell on the node; --export without ALL implies this
    #[arg(long, value_name = "L", num_args = 0..=1, require_equals = true, default_missing_value = "L")]
    #[arg(value_parser = parse_login_mode)]
    get_user_env: Option<()>,
    /// A TOML file of settings for the instance inside the job
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    #[allow(missing_docs, reason = "clap would make it a heading")]
    #[command(flatten)]
    pub job: SingleJobArgs,
}

/// The options of `alloc`.
#[derive(Args)]
#[command(mut_args(|arg| adapt_arg(arg, "What to run on the first node [default: your shell]")))]
pub struct AllocArgs {
    /// A TOML file of settings for the instance inside the job
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    #[allow(missing_docs, reason = "clap would make it a heading")]
    #[command(flatten)]
    pub job: JobOptions,
}

/// Checks the value of `--get-user-env`. Slurm once took a timeout and a mode there, and now ignores them.
fn parse_login_mode(text: &str) -> Result<(), &'static str> {
    match text.trim_start_matches(|c: char| c.is_ascii_digit()) {
        "" | "L" | "l" | "S" | "s" | "yes" => Ok(()),
        _ => Err("leave the value out"),
    }
}

/// Whether a batch script with these options gets the user's login environment on its node.
pub fn wants_login_environment(options: &Layer) -> bool {
    options.has("get_user_env") || options.value("export").is_some_and(Export::implies_login)
}

/// The ids of the options that belong to a `run` inside the job.
fn run_only_options() -> impl Iterator<Item = &'static str> {
    let options = OPTIONS.iter().filter(|option| option.step == Step::RunOnly);
    options.map(|option| option.id)
}

/// Makes COMMAND optional, with `operands` as its help text, and hides the [`run_only_options`].
fn adapt_arg(arg: Arg, operands: &'static str) -> Arg {
    match arg.get_id().as_str() {
        "command" => arg
            .help(operands)
            .required_unless_present(Resettable::Reset),
        id if run_only_options().any(|other| other == id) => arg.hide(true),
        _ => arg,
    }
}

/// Refuses the options that belong to `run`. The message starts with `location`, which names the script and
/// line if the options come from a directive.
pub fn check_options(layer: &Layer, location: &str) -> Result<(), String> {
    match run_only_options().find(|id| layer.has(id)) {
        Some(id) => Err(format!(
            "{location}--{} belongs to `banyan run`, inside the job",
            id.replace('_', "-")
        )),
        None => Ok(()),
    }
}

/// Reads the options in a script's directives, as a layer for each component. Later lines override earlier ones.
pub fn read_directives(
    parser: &mut OptionParser<BatchArgs>,
    text: &[u8],
    name: &str,
    frontend: Frontend,
) -> Result<Vec<Layer>, String> {
    let (mut components, mut merged) = (Vec::new(), Layer::default());
    for directive in directives::read_and_warn(text, name, frontend)? {
        if directive.is_separator() {
            components.push(std::mem::take(&mut merged));
            continue;
        }
        let location = directives::location(name, directive.line);
        let layer = native_directive(parser, &directive, &location)?;
        merged = parser.merge_lines(merged, layer);
    }
    components.push(merged);
    Ok(components)
}

/// Reads one directive as options of `batch`. Each message starts with `location`.
pub fn native_directive(
    parser: &mut OptionParser<BatchArgs>,
    directive: &Directive,
    location: &str,
) -> Result<Layer, String> {
    let layer = parser.layer_from_words(&directive.words);
    let layer = layer.map_err(|error| format!("{location}{error}"))?;
    if layer.has("command") || layer.has("wrap") || layer.has("here") {
        return Err(format!(
            "{location}a directive holds only options of the job, and {:?} is none",
            directive.words.join(" ")
        ));
    }
    check_options(&layer, location)?;
    Ok(layer)
}
