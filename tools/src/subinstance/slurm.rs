//! The Slurm variables whose values only the submitter of a job or a step knows.

use std::os::unix::ffi::{OsStrExt, OsStringExt};

use banyan_jobspec::Layer;
use banyan_jobspec::batch::wants_login_environment;
use banyan_protocol::slurm::{GET_USER_ENV, is_job_variable};
use banyan_sched::{JobKind, Process, Role, Submission};
use bstr::BString;
use nix::unistd::gethostname;

use crate::sys;

/// Each variable with the option whose value it holds. It is set only if the option was given. The keeper
/// replaces the account and the QOS by those that the job has when it starts.
const OPTION_VARIABLES: [(&str, &str); 12] = [
    ("SLURM_CPUS_PER_TASK", "cpus_per_task"),
    ("SLURM_DISTRIBUTION", "distribution"),
    ("SLURM_EXPORT_ENV", "export"),
    ("SLURM_GPU_BIND", "gpu_bind"),
    ("SLURM_GPUS", "gpus"),
    ("SLURM_GPUS_PER_NODE", "gpus_per_node"),
    ("SLURM_GPUS_PER_SOCKET", "gpus_per_socket"),
    ("SLURM_GPUS_PER_TASK", "gpus_per_task"),
    ("SLURM_JOB_ACCOUNT", "account"),
    ("SLURM_JOB_DEPENDENCY", "dependency"),
    ("SLURM_JOB_QOS", "qos"),
    ("SLURM_MEM_BIND", "mem_bind"),
];
/// Like [`OPTION_VARIABLES`], for a step. They replace the job's.
const STEP_VARIABLES: [(&str, &str); 5] = [
    ("SLURM_CPUS_PER_TASK", "cpus_per_task"),
    ("SLURM_DISTRIBUTION", "distribution"),
    ("SLURM_GPUS_PER_TASK", "gpus_per_task"),
    ("SLURM_JOB_NAME", "job_name"),
    ("SLURM_NTASKS_PER_NODE", "ntasks_per_node"),
];
/// A longer value gets no variable, so that it is not stored twice. Every path fits in this limit.
const MAX_VALUE_BYTES: usize = 4 << 10;

/// Adds the variables to the job. `options` are the job's merged options, from all sources.
pub fn add_submit_variables(submission: &mut Submission, options: &Layer) {
    let (kind, process) = (submission.spec.kind, &mut submission.spec.process);
    let given = OPTION_VARIABLES.map(|(name, id)| (name, options.value(id).map(BString::from)));
    let open_mode = (process.truncate).map(|truncates| if truncates { "t" } else { "a" });
    // sbatch, unlike salloc, reports the directory that it was called in, whatever `--chdir` says.
    let is_batch = kind != JobKind::Foreground;
    let directory = std::env::current_dir().ok().filter(|_| is_batch);
    let directory = directory.map(|path| path.as_os_str().as_bytes().into());
    let has_tasks = is_batch || process.role == Role::Tasks;
    let niceness = has_tasks.then(|| sys::niceness().to_string().into());
    let host = gethostname().ok().map(|host| host.into_vec().into());
    let has_login = is_batch && wants_login_environment(options);
    let others = [
        (GET_USER_ENV, has_login.then(|| "1".into())),
        ("SLURM_OPEN_MODE", open_mode.map(BString::from)),
        ("SLURM_PRIO_PROCESS", niceness),
        ("SLURM_SUBMIT_DIR", directory),
        ("SLURM_SUBMIT_HOST", host),
    ];
    add_all(process, given.into_iter().chain(others));
}

/// Adds the variables to a step. `options` are the step's merged options, with those that it inherits.
pub fn add_step_variables(submission: &mut Submission, options: &Layer) {
    let given = STEP_VARIABLES.map(|(name, id)| (name, options.value(id).map(BString::from)));
    add_all(&mut submission.spec.process, given);
    (submission.inherited.environment).extend(own_job_variables());
}

/// Those of this process's variables that describe a job, which a submission lacks by default. No `--export`
/// holds them back from a step.
pub fn own_job_variables() -> impl Iterator<Item = (BString, BString)> {
    let variables = std::env::vars_os();
    let variables = variables.map(|(name, value)| (name.into_vec(), value.into_vec()));
    (variables.filter(|(name, _)| is_job_variable(name)))
        .map(|(name, value)| (name.into(), value.into()))
}

fn add_all<'a>(
    process: &mut Process,
    variables: impl IntoIterator<Item = (&'a str, Option<BString>)>,
) {
    for (name, value) in variables {
        let value = value.filter(|value| value.len() <= MAX_VALUE_BYTES);
        (process.variables).extend(value.map(|value| (name.into(), value)));
    }
}
