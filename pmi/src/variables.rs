//! The environment variables that tie a process to its launcher, and so must not reach any other job.

/// The prefixes of these variables under Banyan, Hydra (MPICH's launcher), Slurm, Open MPI and Cray's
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
