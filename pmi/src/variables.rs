//! The variables and the daemons by which launchers reach their ranks.

use banyan_sched::{Environment, value_of};

/// The prefixes of the variables that tie a process to its launcher, under Banyan, Hydra (MPICH's launcher), Slurm, Open MPI and Cray's
/// launchers. Other `PMI_` and `PMIX_` variables are settings, or say where a library is installed.
#[rustfmt::skip]
const LAUNCHER_VARIABLE_PREFIXES: [&str; 27] = [
    "PMI_APPNUM", "PMI_CONTROL_PORT", "PMI_FD", "PMI_HOSTNAME", "PMI_ID", "PMI_JOBID", "PMI_KVSNAME",
    "PMI_LOCAL_", "PMI_PORT", "PMI_RANK", "PMI_SHARED_SECRET", "PMI_SIZE", "PMI_SPAWNED", "PMI_UNIVERSE_SIZE",
    "PMIX_BFROP_BUFFER_TYPE", "PMIX_DSTORE_", "PMIX_GDS_MODULE", "PMIX_HOSTNAME", "PMIX_ID",
    "PMIX_KEEPALIVE_PIPE", "PMIX_NAMESPACE", "PMIX_PTL_MODULE", "PMIX_RANK", "PMIX_SECURITY_MODE",
    "PMIX_SERVER_", "PMIX_SYSTEM_TMPDIR", "PMIX_VERSION",
];

/// Whether the variable `name` ties a process to its PMI or PMIx launcher, as `PMI_FD` does. A job must not
/// inherit such a variable from the process that submits it.
pub fn is_launcher_variable(name: &[u8]) -> bool {
    (LAUNCHER_VARIABLE_PREFIXES.iter()).any(|prefix| name.starts_with(prefix.as_bytes()))
}

/// The programs that an `mpirun` starts on each node, and which then start the ranks.
pub const MPIRUN_DAEMONS: [&str; 4] = ["hydra_bstrap_proxy", "hydra_pmi_proxy", "orted", "prted"];

/// In a job of several programs, the variable with the number of a task's program.
pub const PROGRAM_VARIABLE: &str = "BANYAN_APPNUM";

/// The variable that turns Open MPI 5's fault tolerance on.
pub(crate) const FAULT_TOLERANCE_VARIABLE: &str = "OMPI_MCA_mpi_ft_enable";

/// Whether a job with these variables has a library that can go on without a rank. Any other would wait for ever.
pub fn is_fault_tolerant(environments: [&Environment; 2]) -> bool {
    let value = environments
        .into_iter()
        .rev()
        .find_map(|variables| value_of(variables, FAULT_TOLERANCE_VARIABLE));
    value.is_some_and(|value| {
        ["1", "t", "true", "y", "yes", "enabled"]
            .iter()
            .any(|word| value == word)
    })
}
