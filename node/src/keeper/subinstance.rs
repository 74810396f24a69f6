//! Rewrites the command of a subinstance or a relay, so that it runs under a hidden subcommand of `banyan`.

use std::io;
use std::os::unix::ffi::OsStringExt;

use banyan_keeper::io::Spawn;
use banyan_protocol::subinstance::{RELAY_COMMAND, SUBINSTANCE_COMMAND};
use banyan_sched::{KeeperId, Role};

use super::temp_dirs::{self, JobTempDir};
use crate::process::OWN_BINARY;

/// Prefixes the command as `spawn.role` requires. For a subinstance, this also creates a temporary directory,
/// writes `spawn.subinstance_files` into it, and returns the directory.
pub fn prepare(keeper: KeeperId, spawn: &mut Spawn) -> io::Result<Option<JobTempDir>> {
    let (command, job, directory) = match spawn.role {
        Role::Tasks => return Ok(None),
        Role::Relay(job) => (RELAY_COMMAND, job, None),
        Role::Subinstance => {
            let (job, files) = (spawn.attempt.job, &spawn.subinstance_files);
            let directory = JobTempDir::for_subinstance(keeper, job, &spawn.user, files)?;
            (SUBINSTANCE_COMMAND, job, Some(directory))
        }
    };
    let path = temp_dirs::subinstance_path(keeper, job)
        .into_os_string()
        .into_vec();
    let prefix = [OWN_BINARY.into(), command.into(), path.into(), "--".into()];
    spawn.command.splice(..0, prefix);
    Ok(directory)
}
