//! Making an MPI library's own `mpirun` span the nodes of a `batch` or `alloc` job. Variables point it at the
//! job's host file, and at this binary as its remote shell.

use std::ffi::{OsStr, OsString};
use std::os::unix::fs::symlink;
use std::path::Path;

use banyan_api::Client;
use banyan_sched::JobKind;

use super::{EnclosingJob, SLOTS_FILE};
use crate::failure::{Context, Failure, Outcome};
use crate::{agent, job, run, sys};

/// When it is started under this name, the binary acts as the remote shell.
const SHELL_NAME: &str = "banyan-rsh";

/// Begins each command line of the remote shell. It puts Open MPI's session directory beside the socket of
/// the node's agent. By default the daemons of all nodes on one host would share a directory, and a daemon
/// fails if another one creates or clears that directory at the same moment.
const OWN_SESSION_DIRECTORY: &str = r#"export OMPI_MCA_orte_tmpdir_base="${BANYAN_SOCKET%/*}";"#;

/// The value of a variable.
enum Value {
    /// The path of the file of slots.
    Hosts,
    /// The remote shell's path.
    Shell,
    Text(&'static str),
}

/// The variables for MPICH, Intel MPI, Open MPI 4 and Open MPI 5.
const SETTINGS: [(&str, Value); 21] = [
    ("HYDRA_HOST_FILE", Value::Hosts),
    ("HYDRA_LAUNCHER", Value::Text("rsh")),
    ("HYDRA_LAUNCHER_EXEC", Value::Shell),
    ("HYDRA_RMK", Value::Text("user")),
    ("I_MPI_HYDRA_HOST_FILE", Value::Hosts),
    ("I_MPI_HYDRA_BOOTSTRAP", Value::Text("rsh")),
    ("I_MPI_HYDRA_BOOTSTRAP_EXEC", Value::Shell),
    ("OMPI_MCA_orte_default_hostfile", Value::Hosts),
    // By default, a node that the file lists once gets a slot for each core.
    ("OMPI_MCA_orte_set_default_slots", Value::Text("1")),
    ("OMPI_MCA_plm", Value::Text("^slurm,tm,lsf")),
    ("OMPI_MCA_ras", Value::Text("^slurm,tm,lsf")),
    ("OMPI_MCA_plm_rsh_agent", Value::Shell),
    ("OMPI_MCA_plm_rsh_no_tree_spawn", Value::Text("1")),
    // A daemon that detached from its shell would be killed when that shell exits.
    ("OMPI_MCA_orte_leave_session_attached", Value::Text("1")),
    ("PRTE_MCA_prte_default_hostfile", Value::Hosts),
    ("PRTE_MCA_prte_set_default_slots", Value::Text("1")),
    ("PRTE_MCA_plm", Value::Text("ssh")),
    ("PRTE_MCA_ras", Value::Text("^slurm,pbs,lsf")),
    ("PRTE_MCA_plm_ssh_agent", Value::Shell),
    ("PRTE_MCA_plm_ssh_no_tree_spawn", Value::Text("1")),
    ("PRTE_MCA_prte_leave_session_attached", Value::Text("1")),
];

/// Removes the [`SETTINGS`] variables if this process is in a subinstance. They are meant only for the
/// script. The jobs that the script submits have only a part of its resources, and may run on other nodes.
pub fn unset_variables() {
    if EnclosingJob::current().is_some() {
        sys::unset_variables(|name| SETTINGS.iter().any(|(setting, _)| *setting == name));
    }
}

/// Links the remote shell into `bin`, and returns the variables for the command of the subinstance in
/// `directory`.
pub fn prepare_variables(directory: &Path, bin: &Path) -> Outcome<Vec<(&'static str, OsString)>> {
    let shell = bin.join(SHELL_NAME);
    symlink(agent::own_binary()?, &shell).cannot(format!("create {}", shell.display()))?;
    let text_of = |value| match value {
        Value::Hosts => directory.join(SLOTS_FILE).into(),
        Value::Shell => shell.clone().into(),
        Value::Text(text) => text.into(),
    };
    Ok(SETTINGS.map(|(name, value)| (name, text_of(value))).into())
}

/// The arguments of this process, if it was started as the remote shell.
pub fn shell_arguments() -> Option<Vec<OsString>> {
    let mut words = std::env::args_os();
    (Path::new(&words.next()?).file_name()? == SHELL_NAME).then(|| words.collect())
}

/// Acts as `rsh [-OPTION...] HOST WORD...`, by running the words as an exec on HOST.
pub async fn remote_shell(client: Client, arguments: Vec<OsString>) -> Outcome {
    let mut words = arguments
        .into_iter()
        .skip_while(|word| word.as_encoded_bytes().starts_with(b"-"));
    let host = words.next().and_then(|word| word.into_string().ok());
    let host = host.ok_or_else(|| Failure::usage(format!("use {SHELL_NAME} HOST COMMAND")))?;
    let words = std::iter::once(OWN_SESSION_DIRECTORY.into()).chain(words);
    let line = Vec::from_iter(words).join(OsStr::new(" "));
    let command = vec!["/bin/sh".into(), "-c".into(), line];
    let mut submission =
        job::inherit(JobKind::Exec, &command, job::FRONTEND).map_err(job::failure)?;
    submission.spec.request.hosts = Some(host);
    (submission.inherited.environment).extend(super::own_job_variables());
    run::run_without_stdin(client, submission).await
}
