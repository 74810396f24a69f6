//! Prepares a node for the daemon of an `mpirun`, which then starts the ranks itself.

use std::io;
use std::os::unix::ffi::OsStrExt;

use banyan_keeper::io::Spawn;
use banyan_pmi::MPIRUN_DAEMONS;
use banyan_pmi::pmix::memory_variables;
use banyan_sched::value_of;
use bstr::{BString, ByteSlice};
use nix::unistd::Pid;

use super::temp_dirs::JobTempDir;

/// The variable with lines of shell that export this node's values of the [`NODE_VARIABLES`]. Intel's `mpirun` gives
/// all ranks the first node's variables, so its ranks run these lines first.
pub const NODE_EXPORTS_VARIABLE: &str = "BANYAN_NODE_EXPORTS";
#[rustfmt::skip]
const NODE_VARIABLES: [&str; 16] = [
    "BANYAN_ENCLOSING_SOCKETS", "BANYAN_HOSTFILE", "BANYAN_JOB_PATH", "BANYAN_LINEAGE", "BANYAN_LOCAL_JOB_ID",
    "BANYAN_NODE", "BANYAN_NODE_INDEX", "BANYAN_PARENT_SOCKET", "BANYAN_SOCKET", "CUDA_VISIBLE_DEVICES",
    "GPU_DEVICE_ORDINAL", "HIP_VISIBLE_DEVICES", "HOSTNAME", "PATH", "ROCR_VISIBLE_DEVICES", "SLURMD_NODENAME",
];
/// These say where Open MPI's daemons keep their files. By default, the daemons of all nodes on one host would share a
/// directory, and one fails if another creates or clears that at the same moment.
const SESSION_VARIABLES: [&str; 2] = ["OMPI_MCA_orte_tmpdir_base", "PRTE_MCA_prte_tmpdir_base"];

/// Makes the directory for the files of the daemon and its ranks, and adds the variables to `spawn`.
pub fn prepare(spawn: &mut Spawn, tracking_id: &str) -> io::Result<JobTempDir> {
    let directory = JobTempDir::in_shm(tracking_id, &spawn.user)?;
    let path = BString::from(directory.path().as_os_str().as_bytes());
    let sessions = SESSION_VARIABLES.map(|name| (name.into(), path.clone()));
    // They come first, so that the job's own values count.
    spawn
        .environment
        .splice(..0, memory_variables(&path).into_iter().chain(sessions));
    // A node has one daemon. A copy for each task would let a job multiply its variables in the keeper's memory.
    if let Some(task) = spawn.tasks.first_mut() {
        let mut exports = BString::default();
        for name in NODE_VARIABLES {
            if let Some(value) =
                value_of(&task.environment, name).or(value_of(&spawn.environment, name))
            {
                exports.extend(
                    [
                        b"export ",
                        name.as_bytes(),
                        b"='",
                        &value.replace("'", r"'\''"),
                        b"';",
                    ]
                    .concat(),
                );
            }
        }
        task.environment
            .push((NODE_EXPORTS_VARIABLE.into(), exports));
    }
    Ok(directory)
}

pub fn is_daemon(process: Pid) -> bool {
    // The kernel cuts a name to 15 bytes.
    let name = std::fs::read(format!("/proc/{process}/comm")).unwrap_or_default();
    MPIRUN_DAEMONS.iter().any(|daemon| {
        daemon
            .bytes()
            .take(15)
            .eq(name.trim_ascii_end().iter().copied())
    })
}
