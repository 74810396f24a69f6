//! Refusing a batch script where a plain command is expected. Its directives would be ignored, and it would
//! lack Slurm's variables, such as `SLURM_JOB_ID`, with which such scripts keep their files apart from those
//! of other jobs.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use banyan_jobspec::directives;
use banyan_sched::{Process, value_of};

use super::script;

/// Fails if the program of `process` is a script with directives. `instead` is the command that the error
/// suggests, such as `banyan batch`.
pub fn refuse_batch_script(process: &Process, instead: &str) -> Result<(), String> {
    let Some(program) = process.command.first() else {
        return Ok(());
    };
    let path = |bytes: &[u8]| PathBuf::from(OsStr::from_bytes(bytes));
    let search_path = match value_of(&process.variables, "PATH") {
        Some(value) => Some(path(value).into_os_string()),
        None => std::env::var_os("PATH"),
    };
    // A file that cannot be read here may still run on the nodes.
    let text = find_program(&path(program), &path(&process.directory), search_path)
        .and_then(|file| script::peek(&file));
    match text.and_then(|text| directives::first(&text)) {
        Some((line, prefix)) => Err(format!(
            "{program:?} is a batch script, whose {prefix} in line {line} would be ignored; use `{instead} SCRIPT`"
        )),
        None => Ok(()),
    }
}

/// Searches PATH as a task would. A bare name that is not on PATH is also tried in `directory`, where
/// `batch` would find it.
fn find_program(
    program: &Path,
    directory: &Path,
    search_path: Option<OsString>,
) -> Option<PathBuf> {
    let is_bare = !program.as_os_str().as_bytes().contains(&b'/');
    let search_path = search_path.filter(|_| is_bare);
    let search_dirs = search_path.iter().flat_map(std::env::split_paths);
    (search_dirs.chain([PathBuf::new()]))
        .map(|search_dir| directory.join(search_dir).join(program))
        .find(|file| file.is_file())
}
