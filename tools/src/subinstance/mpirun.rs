//! Making an MPI library's own `mpirun` span the nodes of a `batch` or `alloc` job. As under Slurm, it starts a daemon
//! on each node with `srun`, so its ranks are a step.

use std::ffi::OsString;
use std::path::Path;

use banyan_node::NODE_EXPORTS_VARIABLE;

use super::EnclosingJob;
use super::host_files::SLOTS_FILE;
use crate::sys;

/// The value of a variable.
enum Value {
    /// The path of the file of slots.
    Hosts,
    /// The path of Banyan's `srun`.
    Srun,
    /// The line of shell with which a rank takes its own node's variables, and then starts.
    RankScript,
    Text(&'static str),
}

/// The variables for MPICH, Intel MPI, Open MPI 4 and Open MPI 5.
const SETTINGS: [(&str, Value); 17] = [
    // The ranks take their variables from their node's daemon, and not from `mpirun` on the first node.
    ("HYDRA_ENV", Value::Text("none")),
    ("HYDRA_HOST_FILE", Value::Hosts),
    ("HYDRA_LAUNCHER", Value::Text("slurm")),
    ("HYDRA_LAUNCHER_EXEC", Value::Srun),
    ("HYDRA_RMK", Value::Text("user")),
    ("I_MPI_HYDRA_BOOTSTRAP", Value::Text("slurm")),
    ("I_MPI_HYDRA_BOOTSTRAP_EXEC", Value::Srun),
    ("I_MPI_HYDRA_HOST_FILE", Value::Hosts),
    // Intel MPI has no `HYDRA_ENV`, but starts each rank through this command, which it splits at spaces.
    (
        "I_MPI_GTOOL",
        Value::Text(r#"/bin/sh -c eval${IFS}"$BANYAN_RANK_SCRIPT":all"#),
    ),
    ("BANYAN_RANK_SCRIPT", Value::RankScript),
    // These replace the defaults of a task that has submitted the job, and hide any other batch system.
    ("OMPI_MCA_plm", Value::Text("^tm,lsf")),
    ("OMPI_MCA_ras", Value::Text("^tm,lsf")),
    ("PRTE_MCA_plm", Value::Text("^tm,lsf")),
    ("PRTE_MCA_ras", Value::Text("^pbs,lsf")),
    // Otherwise Open MPI 4 hides what `srun` says about a failure.
    ("OMPI_MCA_orte_leave_session_attached", Value::Text("1")),
    // Otherwise `mpirun` starts the ranks of its own node itself, outside the step.
    ("OMPI_MCA_ras_base_launch_orted_on_hn", Value::Text("1")),
    ("PRTE_MCA_ras_base_launch_orted_on_hn", Value::Text("1")),
];

/// Removes the [`SETTINGS`] variables if this process is in a subinstance. They are meant only for the
/// script. The jobs that the script submits have only a part of its resources, and may run on other nodes.
pub fn unset_variables() {
    if EnclosingJob::current().is_some() {
        sys::unset_variables(|name| SETTINGS.iter().any(|(setting, _)| *setting == name));
    }
}

/// The variables for the command of the subinstance in `directory`. `bin` has the links to this binary.
pub fn variables(directory: &Path, bin: &Path) -> impl Iterator<Item = (&'static str, OsString)> {
    let text_of = |value| match value {
        Value::Hosts => directory.join(SLOTS_FILE).into(),
        Value::Srun => bin.join("srun").into(),
        Value::RankScript => format!(r#"eval "${NODE_EXPORTS_VARIABLE}"; exec "$0" "$@""#).into(),
        Value::Text(text) => text.into(),
    };
    SETTINGS
        .map(|(name, value)| (name, text_of(value)))
        .into_iter()
}
