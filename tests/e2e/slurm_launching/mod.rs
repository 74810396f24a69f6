//! `sbatch`, `srun`, `salloc`, `sattach` and `sbcast`, and what a step gets of its job.

mod differential;
mod flexible;
mod heterogeneous;
mod links;
mod options;
mod steps;

use std::ops::Deref;
use std::process::Command;

use banyan_tests::{Cluster, ClusterPlan, Finished, Network, RunCaptured};

/// A cluster with Slurm's commands on its PATH. It has a network of its own, because a real Slurm command
/// that is reached by mistake would look for its cluster through DNS.
struct Site {
    cluster: Cluster,
    network: Network,
}

impl Site {
    fn start(plan: ClusterPlan) -> Self {
        let network = Network::default();
        let cluster = plan.wrapper(network.wrapper()).fresh().start();
        cluster.run("slurm link bin").ok();
        Self { cluster, network }
    }

    /// Two nodes of four cores.
    fn usual() -> Self {
        Self::start(Cluster::plan(2).cores(4))
    }

    /// A shell on the site's network, which takes a script as its next argument.
    fn shell_command(&self) -> Command {
        let wrapper = self.network.wrapper();
        let mut command = self.cluster.command(&wrapper[0]);
        command.args(&wrapper[1..]).args(["sh", "-c"]);
        command
    }

    #[track_caller]
    fn sh(&self, script: &str) -> Finished {
        self.shell_command().arg(script).run()
    }
}

impl Deref for Site {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.cluster
    }
}
