//! Connects the `banyan_jobspec` crate to this command's terminal and exit statuses.

use std::sync::LazyLock;

use banyan_jobspec::{CommandLine, Error, Frontend, Resolved, read_inherited};
use banyan_sched::Inherited;

use crate::console;
use crate::failure::{Failure, Outcome};

static INHERITED: LazyLock<Inherited> = LazyLock::new(read_inherited);

/// Sends warnings to standard error, and reads what jobs inherit only once.
pub const FRONTEND: Frontend = Frontend {
    warn: console::warn,
    inherited: || INHERITED.clone(),
};

/// Parses the options of `command_line`, with defaults from this process's environment.
pub fn resolve<T: clap::Args>(command_line: CommandLine<T>) -> Outcome<Resolved<T>> {
    command_line.resolve(FRONTEND).map_err(Failure::usage)
}

/// Converts `error` to a [`Failure`], which determines the command's exit status.
pub fn failure(error: Error) -> Failure {
    match error {
        Error::Usage(message) => Failure::usage(message),
        Error::Other(message) => Failure::new(message),
    }
}
