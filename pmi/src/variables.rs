//! Which variables tie a process to its launcher, and so must not reach any other job.

/// How their names begin, under Banyan, Hydra, Slurm, Open MPI and Cray's launchers. The others with
/// these prefixes are settings, or say where a library is installed.
#[rustfmt::skip]
const OF_CONNECTION: [&str; 27] = [
    "PMI_APPNUM", "PMI_CONTROL_PORT", "PMI_FD", "PMI_HOSTNAME", "PMI_ID", "PMI_JOBID", "PMI_KVSNAME",
    "PMI_LOCAL_", "PMI_PORT", "PMI_RANK", "PMI_SHARED_SECRET", "PMI_SIZE", "PMI_SPAWNED", "PMI_UNIVERSE_SIZE",
    "PMIX_BFROP_BUFFER_TYPE", "PMIX_DSTORE_", "PMIX_GDS_MODULE", "PMIX_HOSTNAME", "PMIX_ID",
    "PMIX_KEEPALIVE_PIPE", "PMIX_NAMESPACE", "PMIX_PTL_MODULE", "PMIX_RANK", "PMIX_SECURITY_MODE",
    "PMIX_SERVER_", "PMIX_SYSTEM_TMPDIR", "PMIX_VERSION",
];

/// See the module.
pub fn is_of_connection(name: &[u8]) -> bool {
    (OF_CONNECTION.iter()).any(|stem| name.starts_with(stem.as_bytes()))
}
