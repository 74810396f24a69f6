//! What `-i`, `-o`, `-e` and `--pty` mean for a job's standard streams. A stream that is sent to itself, as in
//! `-o /dev/stdout`, goes where it would without the option.

use banyan_sched::{JobKind, JobSpec, ResourceRequest, Stdin, WindowSize, hostlist, pattern};
use bstr::{BString, ByteSlice};
use clap::builder::{OsStringValueParser, TypedValueParser};

use super::bytes;

const NULL_FILE: &str = "/dev/null";
/// A keeper opens a job's files, so these paths would lead to the keeper's descriptors.
const DESCRIPTOR_PREFIXES: [&str; 3] = ["/dev/std", "/dev/fd/", "/proc/self/fd/"];

/// Returns true for `truncate`, and false for `append`.
pub fn parse_open_mode(mode: &str) -> Result<bool, &'static str> {
    match &*mode.to_ascii_lowercase() {
        "append" => Ok(false),
        "truncate" => Ok(true),
        _ => Err("use append or truncate"),
    }
}

pub fn file_pattern() -> impl TypedValueParser<Value = BString> {
    OsStringValueParser::new()
        .map(bytes)
        .try_map(|name| pattern::check(name.as_ref()).map(|()| name))
}

pub fn set_input(spec: &mut JobSpec, name: Option<&BString>) -> Result<(), String> {
    if let Some(name) =
        name.filter(|&name| spec.kind != JobKind::Foreground || name != "/dev/stdin")
    {
        spec.process.input = parse(name, spec)?;
    }
    Ok(())
}

/// Standard error goes where standard output goes, until [`set_error`] says otherwise.
pub fn set_output(spec: &mut JobSpec, name: Option<&BString>) -> Result<(), String> {
    if let Some(name) = name.filter(|&name| name != "/dev/stdout") {
        (spec.process.output, spec.process.output_rank) = destination(parse(name, spec)?);
        spec.process.error_rank = spec.process.output_rank;
    }
    Ok(())
}

/// Call this after [`set_output`]. A value that names no file keeps standard error out of standard output's
/// file.
pub fn set_error(spec: &mut JobSpec, name: Option<&BString>) -> Result<(), String> {
    let Some(name) = name.filter(|&name| name != "/dev/stdout") else {
        return Ok(());
    };
    let stream = match name == "/dev/stderr" {
        true => Stdin::All,
        false => parse(name, spec)?,
    };
    (spec.process.error, spec.process.error_rank) = destination(stream);
    spec.process.separates_error = spec.process.output.is_some() && spec.process.error.is_none();
    Ok(())
}

/// Gives rank 0 a terminal, and keeps only that rank's output. The client fills in the terminal's size.
pub fn set_terminal(spec: &mut JobSpec) -> Result<(), String> {
    if spec.kind != JobKind::Foreground {
        return Err("a queued job has no terminal; use --pty with `banyan run`".into());
    }
    spec.process.terminal = Some(WindowSize::default());
    (spec.process.output_rank, spec.process.error_rank) = (Some(0), Some(0));
    Ok(())
}

/// Interprets the value of `-i`, `-o` or `-e`. The type [`Stdin`] serves for all three. For a background job,
/// as in sbatch, `all` and numbers are file names.
fn parse(name: &BString, spec: &JobSpec) -> Result<Stdin, String> {
    let is_foreground = spec.kind == JobKind::Foreground;
    let rank = name.to_str().ok().and_then(|name| name.parse().ok());
    match (rank.filter(|_| is_foreground), max_tasks(&spec.request)) {
        (Some(rank), Some(tasks)) if rank >= tasks => Err(format!(
            "a job of size {tasks} has no rank {rank}; for a file of that name, write ./{rank}"
        )),
        (Some(rank), _) => Ok(Stdin::Rank(rank)),
        _ if name.eq_ignore_ascii_case(b"none") => Ok(Stdin::None),
        _ if is_foreground && name.eq_ignore_ascii_case(b"all") => Ok(Stdin::All),
        _ if DESCRIPTOR_PREFIXES
            .iter()
            .any(|prefix| name.starts_with_str(prefix)) =>
        {
            Err(format!(
                "{name:?} is a descriptor of this command, which a job cannot open; name a file, or leave the option out and redirect `banyan run` or `banyan logs`"
            ))
        }
        _ => Ok(Stdin::File(name.clone())),
    }
}

/// The most tasks that a job with this request can get, if that is known without the scheduler.
fn max_tasks(request: &ResourceRequest) -> Option<u32> {
    let named_nodes = || Some(hostlist::expand(request.hosts.as_ref()?).ok()?.len() as u32);
    let nodes = match request.has_size() {
        true => request.max_nodes.or(request.nodes).max(named_nodes()),
        false => Some(1),
    };
    // A count of GPUs for the whole job may add nodes to those that are named.
    let nodes = nodes.filter(|_| request.nodes.is_some() || request.gpus.is_none());
    (request.tasks).or(nodes.map(|nodes| nodes.saturating_mul(request.tasks_per_node.unwrap_or(1))))
}

/// Splits the value of `-o` or `-e` into the file to write, and the only rank whose output is kept.
fn destination(stream: Stdin) -> (Option<BString>, Option<u32>) {
    match stream {
        Stdin::All => (None, None),
        Stdin::None => (Some(NULL_FILE.into()), None),
        Stdin::Rank(rank) => (None, Some(rank)),
        Stdin::File(file) => (Some(file), None),
    }
}
