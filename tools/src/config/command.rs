//! `config show`, `check` and `apply`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use banyan_api::Client;
use banyan_api::message::Change;
use banyan_node::Settings;
use clap::{Args, Subcommand};
use nix::unistd::{AccessFlags, access};

use super::{Config, DEFAULT_PATH, advice, groups, render};
use crate::failure::{Failure, Outcome};
use crate::{calls, console};

/// How long `check` waits for the running instance's settings, to compare them with the file.
const COMPARISON_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Args)]
pub struct ConfigArgs {
    #[command(subcommand)]
    command: Option<ConfigCommand>,
    /// Print one JSON document
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum ConfigCommand {
    /// Print the instance's settings as a configuration file (the default)
    Show,
    /// Check a file, and list what applying it would change
    Check {
        /// The file
        #[arg(default_value = DEFAULT_PATH)]
        file: PathBuf,
    },
    /// Apply a file's settings to the running instance, and list the changes
    Apply {
        /// The file
        #[arg(default_value = DEFAULT_PATH)]
        file: PathBuf,
    },
}

/// Runs `banyan config`.
pub async fn config(mut client: Client, args: ConfigArgs) -> Outcome {
    let changes = match args.command.unwrap_or(ConfigCommand::Show) {
        ConfigCommand::Show => {
            let document = render::document(&client.settings().await?);
            return match args.json {
                true => console::print_json(&document),
                false => console::print(toml::to_string(&document)?),
            };
        }
        ConfigCommand::Check { file } => check(client, &file).await?,
        ConfigCommand::Apply { file } => {
            let config = load_with_groups(&file)?;
            let old = client.settings().await?;
            let new = config.into_settings(&old);
            let changes = render::differences(&old, &new);
            calls::change(&mut client, Change::Configure(Box::new(new))).await?;
            changes
        }
    };
    match args.json {
        true => console::print_json(&changes),
        false => console::print(String::from_iter(
            changes.iter().map(|change| console::escape(change) + "\n"),
        )),
    }
}

/// Reads `file`, and fails unless this node knows all of its groups.
fn load_with_groups(file: &Path) -> Outcome<Config> {
    let mut config = Config::load(file)?;
    groups::resolve(config.settings.groups_mut(), groups::LOOKUP_TIMEOUT)
        .map_err(|fault| Failure::new(format!("{}: {fault}", file.display())))?;
    Ok(config)
}

/// Validates `file`, and returns how it differs from the instance's settings, if an instance answers.
async fn check(client: Client, file: &Path) -> Outcome<Vec<String>> {
    let config = load_with_groups(file)?;
    for program in config.programs() {
        if let Err(errno) = access(program, AccessFlags::X_OK) {
            let (program, cause) = (program.display(), errno.desc());
            console::warn(&format!("{program} cannot be run on this node: {cause}"));
        }
    }
    let mut client = client.on_notice(|_| {});
    let (mut old, mut nodes, mut qos) = (None, Vec::new(), Vec::new());
    let read = async {
        old = Some(client.settings().await?);
        nodes = client.nodes().await?;
        client.qos().await.map(|all| qos = all)
    };
    // The file is checked with whatever the instance has told in time.
    let _ = tokio::time::timeout(COMPARISON_TIMEOUT, read).await;
    for warning in advice::warnings(&config.settings.rules, &nodes, &qos) {
        console::warn(&warning);
    }
    let Some(old) = old else {
        console::warn(&format!(
            "{} is sound; no instance answers to compare it with",
            file.display()
        ));
        return Ok(Vec::new());
    };
    let changes = render::differences(&old, &config.into_settings(&old));
    let verdict = if changes.is_empty() {
        "and has the instance's settings"
    } else {
        "and `banyan config apply` would change this:"
    };
    console::warn(&format!("{} is sound, {verdict}", file.display()));
    Ok(changes)
}

impl Config {
    /// The settings that replace `old`. The fanout keeps its old value if the file does not set it.
    fn into_settings(self, old: &Settings) -> Settings {
        Settings {
            fanout: self.fanout.unwrap_or(old.fanout),
            ..self.settings
        }
    }

    /// The paths of all hooks and scripts that the file names.
    fn programs(&self) -> impl Iterator<Item = &Path> {
        let hooks = [&self.hooks.prolog, &self.hooks.epilog, &self.hooks.resize];
        let scripts = &self.scripts;
        let others = [&self.submit_hook, &scripts.health, &scripts.reboot];
        let hooks = hooks
            .into_iter()
            .flatten()
            .map(|path| OsStr::from_bytes(path).as_ref());
        let hooks = hooks.chain(self.settings.site_programs().map(Path::new));
        hooks.chain(others.into_iter().flatten().map(PathBuf::as_path))
    }
}
