//! Slurm's commands. They are this binary under other names, and a thin layer over the same client.

mod clusters;
mod getopt;
mod launch;
mod limit_codes;
mod link;
mod queries;
mod sattach;
mod sbcast;

use std::ffi::OsString;
use std::path::Path;

use banyan_protocol::slurm::CLUSTER_NAME;

use self::clusters::cluster_name;
pub use self::launch::has_foreign_variables;
pub use self::link::{copy_link, find_real_command};
use crate::console;
use crate::failure::{Failure, Outcome};

/// The Slurm release whose behaviour the commands follow. Tools read it from `--version`.
const VERSION: &str = "25.11.0";

/// A command's main function. It gets the words after the command's name. The message of a failure is
/// printed as `NAME: error: MESSAGE`.
type Main = fn(Vec<OsString>) -> Outcome;

/// Every command, by name.
const COMMANDS: &[(&str, Main)] = &[
    // These start jobs or steps, or connect to them.
    ("salloc", launch::salloc::main),
    ("sattach", sattach::main),
    ("sbatch", launch::sbatch::main),
    ("sbcast", sbcast::main),
    ("srun", launch::srun::main),
    // These list and control jobs, nodes and partitions.
    ("sacct", queries::sacct),
    ("scancel", queries::scancel),
    ("scontrol", queries::scontrol),
    ("seff", queries::seff),
    ("sinfo", queries::sinfo),
    ("squeue", queries::squeue),
    ("sstat", queries::sstat),
    // These concern accounts, priorities and usage.
    ("sacctmgr", queries::sacctmgr),
    ("sprio", queries::sprio),
    ("sreport", queries::sreport),
    ("sshare", queries::sshare),
];

/// The words of this process, starting with the command's name, if it was started as one of Slurm's
/// commands.
pub fn invocation() -> Option<Vec<OsString>> {
    let mut words = Vec::from_iter(std::env::args_os());
    let name = Path::new(words.first()?).file_name()?.to_owned();
    let is_known = COMMANDS.iter().any(|(command, _)| name == *command);
    words[0] = name;
    is_known.then_some(words)
}

/// Runs `banyan slurm`. The first of `words` is the command's name.
pub fn run(mut words: Vec<OsString>) -> Outcome {
    let name = words.drain(..1.min(words.len())).next().unwrap_or_default();
    if name == "link" {
        return link::link(&words);
    }
    let Some((name, main)) = COMMANDS.iter().find(|(command, _)| name == *command) else {
        let names = Vec::from_iter(COMMANDS.iter().map(|(name, _)| *name)).join(", ");
        return Err(Failure::usage(format!(
            "there is no command {name:?}; use `link DIR`, or one of {names}"
        )));
    };
    console::set_program_name(name);
    main(words).map_err(|failure| Failure {
        message: failure.message.map(|message| format!("error: {message}")),
        ..failure
    })
}

/// Prints the line of `--version`.
fn print_version() -> Outcome {
    console::print(format!(
        "slurm {VERSION} (banyan {})\n",
        env!("CARGO_PKG_VERSION")
    ))
}
