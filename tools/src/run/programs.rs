//! Jobs whose ranks run several programs. Every task starts a shell, which replaces itself with the task's program.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use banyan_jobspec::{CommandLine, RunArgs};
use banyan_pmi::PROGRAM_VARIABLE;
use banyan_sched::{Environment, MpiWorld};
use bstr::{BString, ByteSlice};

use super::MultiProg;
use crate::failure::{Failure, Outcome};

/// One of the programs of a job.
#[derive(Default)]
pub struct Program {
    /// How many ranks run it. They follow those of the program before.
    pub tasks: u32,
    /// The program and its arguments.
    pub command: Vec<BString>,
    /// The variables that only its ranks have.
    pub variables: Environment,
    /// Its working directory, if that is not the job's.
    pub directory: Option<BString>,
}

fn quote(word: &[u8]) -> Vec<u8> {
    [b" '", &word.replace("'", r"'\''")[..], b"'"].concat()
}

/// The command of every task of a job that runs these programs, and the job's world.
pub fn dispatch(programs: &[Program]) -> (Vec<BString>, MpiWorld) {
    let mut script = BString::from(format!("case ${PROGRAM_VARIABLE} in\n"));
    for (number, program) in programs.iter().enumerate() {
        script.extend(format!("{number})").bytes());
        for (name, value) in &program.variables {
            script.extend(
                [
                    b" export",
                    &quote(&[name, &b"="[..], value].concat())[..],
                    b";",
                ]
                .concat(),
            );
        }
        if let Some(directory) = &program.directory {
            script.extend([b" cd --", &quote(directory)[..], b" || exit 125;"].concat());
        }
        script.extend(b" set --");
        script.extend(program.command.iter().flat_map(|word| quote(word)));
        script.extend(b";;\n");
    }
    // As for a single program, one that is not on the PATH is sought in the working directory.
    script.extend(
        br#"esac; command -v "$1" >/dev/null && exec "$@"; [ -f "./$1" ] && exec ./"$@"; [ -e "$1" ] && exec "$@"
printf 'banyan: cannot run "%s": No such file or directory\n' "$1" >&2; exit 127"#,
    );
    let command = vec!["/bin/sh".into(), "-c".into(), script, "banyan".into()];
    (
        command,
        MpiWorld::of_programs(programs.iter().map(|program| program.tasks)),
    )
}

/// What a command line says about its job's programs, beyond what it has become as a single command.
pub enum Programs {
    /// There is one, or the parts are still separate.
    Unchanged,
    /// It was several parts.
    Merged(MpiWorld),
    /// It had `--multi-prog`.
    FromFile(MultiProg),
}

/// Turns `--multi-prog`, or parts that differ only in their commands and `-n`, into one part with one command.
/// Other parts stay separate.
pub fn merge_parts(parts: &mut Vec<CommandLine<RunArgs>>) -> Outcome<Programs> {
    let has_file = parts.iter().any(|part| part.layer().has("multi_prog"));
    let name = parts[0]
        .command()
        .first()
        .and_then(|program| Path::new(program).file_name())
        .map(OsString::from);
    let (command, programs) = match &mut parts[..] {
        [only] if has_file && let [path, arguments @ ..] = only.command() => {
            let file = MultiProg::read(path.as_ref())?;
            let command = file.command(arguments);
            if let Some(count) = file.task_count() {
                only.set_if_absent("ntasks", [count.to_string()]);
            }
            (command, Programs::FromFile(file))
        }
        [_] => return Ok(Programs::Unchanged),
        [_, later @ ..]
            if !has_file
                && later
                    .iter()
                    .all(|part| !part.has_other_options(&["command", "ntasks"])) =>
        {
            let programs = parts
                .iter()
                .map(read_program)
                .collect::<Outcome<Vec<_>>>()?;
            let tasks: u64 = programs
                .iter()
                .map(|program| u64::from(program.tasks))
                .sum();
            parts.truncate(1);
            parts[0].set("ntasks", [tasks.to_string()]);
            let (command, world) = dispatch(&programs);
            let command = command
                .into_iter()
                .map(|word| OsString::from_vec(word.into()));
            (command.collect(), Programs::Merged(world))
        }
        _ => return keep_parts(parts),
    };
    parts[0].set("command", command);
    if let Some(name) = name {
        parts[0].set_default("job_name", [name]);
    }
    Ok(programs)
}

/// Gives each of several parts the options of the one before, except those of its size and nodes.
pub fn keep_parts(parts: &mut [CommandLine<RunArgs>]) -> Outcome<Programs> {
    if parts.iter().any(|part| part.layer().has("multi_prog")) {
        return Err(Failure::usage(
            "--multi-prog cannot be combined with ':'; give each part its command",
        ));
    }
    for index in 1..parts.len() {
        let (earlier, later) = parts.split_at_mut(index);
        later[0].carry_over(&earlier[index - 1]);
    }
    Ok(Programs::Unchanged)
}

fn read_program(part: &CommandLine<RunArgs>) -> Outcome<Program> {
    let tasks = part.layer().text("ntasks").map_or(Ok(1), str::parse);
    match (tasks, part.command()) {
        (Ok(tasks @ 1..), command @ [_, ..]) => Ok(Program {
            tasks,
            command: command.iter().map(|word| word.as_bytes().into()).collect(),
            ..Program::default()
        }),
        _ => Err(Failure::usage(
            "each part before or after a ':' needs a command, and its -n must be a count; for an argument that is a colon, put -- before the command",
        )),
    }
}
