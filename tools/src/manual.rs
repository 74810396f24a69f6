//! Man pages and shell completions, made from the definitions of the commands.

use std::path::Path;

use clap::{Command, CommandFactory};
use clap_complete::Shell;

use crate::cli::Cli;
use crate::console;
use crate::failure::{Context, Outcome};

/// The command line without its hidden commands, which the completions would otherwise offer.
fn public_commands() -> Command {
    let cli = Cli::command();
    let commands = cli
        .get_subcommands()
        .filter(|command| !command.is_hide_set());
    Command::new("banyan")
        .version(env!("CARGO_PKG_VERSION"))
        .args(cli.get_arguments().cloned())
        .subcommands(commands.cloned())
}

/// Runs `banyan completions`.
pub fn completions(shell: Shell) -> Outcome {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut public_commands(), "banyan", &mut script);
    console::print(script)
}

/// Runs `banyan man`.
pub fn man(directory: &Path) -> Outcome {
    std::fs::create_dir_all(directory)
        .and_then(|()| clap_mangen::generate_to(Cli::command(), directory))
        .cannot(format!("write the man pages to {}", directory.display()))
}
