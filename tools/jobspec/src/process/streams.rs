//! What `-i`, `-o` and `-e` mean for a job's standard streams.

use banyan_sched::{JobKind, Process, Stdin};
use bstr::{BString, ByteSlice};

/// A keeper opens a job's files, so these paths would lead to the keeper's descriptors.
const DESCRIPTOR_PREFIXES: [&str; 3] = ["/dev/std", "/dev/fd/", "/proc/self/fd/"];

/// The values of `-i`, `-o` and `-e`. The type [`Stdin`] serves for all three.
pub struct Streams {
    input: Option<Stdin>,
    output: Option<Stdin>,
    error: Option<Stdin>,
}

impl Streams {
    /// Interprets the three values, for a job of this kind and number of tasks. A stream that is sent to
    /// itself, as in `-o /dev/stdout`, goes where it would without the option.
    pub fn new(
        [mut input, mut output, mut error]: [Option<BString>; 3],
        kind: JobKind,
        tasks: Option<u32>,
    ) -> Result<Self, String> {
        input.take_if(|name| kind == JobKind::Foreground && *name == "/dev/stdin");
        output.take_if(|name| *name == "/dev/stdout");
        // Without -e, standard error goes where standard output goes.
        error
            .take_if(|name| *name == "/dev/stdout" || (*name == "/dev/stderr" && output.is_none()));
        let parse = |name: Option<_>| name.map(|name| parse(name, kind, tasks)).transpose();
        Ok(Self {
            input: parse(input)?,
            output: parse(output)?,
            error: parse(error)?,
        })
    }

    /// Sets the streams of `process`. With a terminal, only rank 0's output is kept by default.
    pub fn apply(self, process: &mut Process) {
        let default = process.terminal.map(|_| Stdin::Rank(0));
        process.input = self.input.unwrap_or_default();
        (process.output, process.output_rank) = destination(self.output.or(default));
        (process.error, process.error_rank) = match self.error {
            None => (None, process.output_rank),
            error => destination(error),
        };
    }
}

/// For a background job, as in sbatch, `all` and numbers are file names.
fn parse(name: BString, kind: JobKind, tasks: Option<u32>) -> Result<Stdin, String> {
    let is_foreground = kind == JobKind::Foreground;
    let rank = name.to_str().ok().and_then(|name| name.parse().ok());
    match (rank.filter(|_| is_foreground), tasks) {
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
        _ => Ok(Stdin::File(name)),
    }
}

/// Splits the value of `-o` or `-e` into the file to write, and the only rank whose output is kept.
fn destination(stream: Option<Stdin>) -> (Option<BString>, Option<u32>) {
    match stream {
        None | Some(Stdin::All) => (None, None),
        Some(Stdin::None) => (Some("/dev/null".into()), None),
        Some(Stdin::Rank(rank)) => (None, Some(rank)),
        Some(Stdin::File(file)) => (Some(file), None),
    }
}
