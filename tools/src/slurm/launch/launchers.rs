//! The steps by which another launcher, such as an `mpirun`, starts a daemon on each node.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::path::Path;

use banyan_api::Client;
use banyan_api::view::NodeState;
use banyan_jobspec::{CommandLine, RunArgs};
use banyan_pmi::MPIRUN_DAEMONS;
use banyan_sched::{JobSpec, hostlist};

use crate::failure::{Failure, Outcome};
use crate::subinstance::StepDefaults;

/// The options that `--external-launcher` overrides, by their native ids.
#[rustfmt::skip]
const NOT_FOR_LAUNCHERS: [&str; 14] = [
    "cpus_per_gpu", "cpus_per_task", "exclusive", "gpus", "gpus_per_node", "gpus_per_socket", "gpus_per_task", "gres",
    "mem", "mem_per_cpu", "mem_per_gpu", "ntasks_per_core", "ntasks_per_gpu", "ntasks_per_node",
];

/// `--external-launcher`: each task starts all the ranks of its node, so it must be free to use all that the
/// job has there.
pub fn make_launcher(command_line: &mut CommandLine<RunArgs>) -> StepDefaults {
    NOT_FOR_LAUNCHERS
        .iter()
        .for_each(|id| command_line.remove(id));
    command_line.set_if_absent("overlap", [] as [&str; 0]);
    command_line.set_if_absent("cpu_bind", ["none"]);
    command_line.set("gpu_bind", ["none"]);
    StepDefaults::Launcher
}

/// Whether the program is a daemon of an `mpirun`. Only the newest libraries say so with `--external-launcher`.
pub fn is_daemon(program: &OsStr) -> bool {
    let name = Path::new(program).file_name();
    MPIRUN_DAEMONS
        .iter()
        .any(|daemon| name == Some(daemon.as_ref()))
}

/// Ranks the daemons in the order of `mpirun`'s own list of nodes, and gives them the whole environment.
pub fn place_daemons(command_line: &mut CommandLine<RunArgs>) {
    // Open MPI names the nodes only if it wants fewer than this variable has. The job may have others by now.
    let layer = command_line.layer();
    let listed = layer.text("nodelist").map(String::from);
    let of_job = std::env::var("SLURM_NODELIST").ok().filter(|list| {
        let count = hostlist::expand(list).map(|names| names.len().to_string());
        count.ok().as_deref() == layer.text("ntasks")
    });
    if let Some(list) = listed.or(of_job) {
        // MPICH 4 leaves a comma at the end if it has more nodes than it needs.
        command_line.set("nodelist", [list.trim_end_matches(',')]);
        command_line.set("distribution", ["arbitrary"]);
    }
    command_line.remove("export");
}

/// Marks the step as one of daemons. Fails if it needs a node that the job has lost or released, for which it would
/// wait for ever.
pub async fn adapt_to_mpirun(client: &mut Client, spec: &mut JobSpec) -> Outcome {
    spec.process.is_launcher = true;
    let nodes = client.nodes().await?;
    let usable = nodes.iter().filter(|node| node.state != NodeState::Down);
    let usable = BTreeSet::from_iter(usable.map(|node| &*node.name));
    let wanted = hostlist::expand(spec.request.hosts.as_deref().unwrap_or_default())?;
    match wanted.iter().find(|name| !usable.contains(name.as_str())) {
        Some(name) => Err(Failure::new(format!(
            "mpirun wants {name}, which the job does not have now; give Open MPI --hostfile \"$BANYAN_HOSTFILE\", or use `banyan run`"
        ))),
        None => Ok(()),
    }
}
