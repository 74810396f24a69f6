//! Commands for a cluster, from a thread that does not own it.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use banyan_tests::{Cluster, Finished, RunCaptured};

/// One release's `banyan`, in the directory and environment of a cluster's sandbox.
#[derive(Clone)]
pub struct Client {
    binary: PathBuf,
    directory: PathBuf,
    variables: Vec<(OsString, OsString)>,
    sockets: Vec<PathBuf>,
}

impl Client {
    pub fn new(cluster: &Cluster, binary: &Path) -> Self {
        let template = cluster.command(binary);
        let variables = template.get_envs();
        let variables = variables.filter_map(|(name, value)| Some((name.into(), value?.into())));
        Self {
            binary: binary.into(),
            directory: cluster.directory().into(),
            variables: variables.collect(),
            sockets: (0..cluster.size())
                .map(|node| cluster.socket(node))
                .collect(),
        }
    }

    /// Makes later commands try the agents in another order.
    pub fn shuffle(&mut self, random: &mut fastrand::Rng) {
        random.shuffle(&mut self.sockets);
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.join(name)
    }

    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(&self.binary);
        command
            .args(arguments.split_whitespace())
            .current_dir(&self.directory)
            .stdin(Stdio::null())
            .envs(self.variables.iter().cloned())
            .env(
                "BANYAN_SOCKET",
                std::env::join_paths(&self.sockets).unwrap(),
            );
        command
    }

    #[track_caller]
    pub fn run(&self, arguments: &str) -> Finished {
        self.command(arguments).run()
    }
}
