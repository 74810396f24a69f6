//! Refuses a batch script where a command is expected. Its options would be ignored, and it would
//! lack the variables by which it tells its work and its directories from those of other jobs.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use banyan_sched::Process;

use super::{directives, script};

/// `instead` is what to type before the script's name.
pub fn refuse_batch_script(process: &Process, instead: &str) -> Result<(), String> {
    let Some(program) = process.command.first() else {
        return Ok(());
    };
    let path = |bytes: &[u8]| PathBuf::from(OsStr::from_bytes(bytes));
    // A file that cannot be read here may still run on the nodes.
    let text = find(&path(program), &path(&process.directory)).and_then(|file| script::peek(&file));
    match text.and_then(|text| directives::first(&text)) {
        Some((line, mark)) => Err(format!(
            "{program:?} is a batch script, whose {mark} in line {line} would be ignored; use `{instead} SCRIPT`"
        )),
        None => Ok(()),
    }
}

/// As a task would. A bare name that is not on PATH may be meant as for `batch`.
fn find(program: &Path, directory: &Path) -> Option<PathBuf> {
    let is_bare = !program.as_os_str().as_bytes().contains(&b'/');
    let search_path = std::env::var_os("PATH").filter(|_| is_bare);
    let places = search_path.iter().flat_map(std::env::split_paths);
    (places.chain([PathBuf::new()]))
        .map(|place| directory.join(place).join(program))
        .find(|file| file.is_file())
}
