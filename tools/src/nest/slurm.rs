//! Those of Slurm's variables that only the submitter of a `batch` or `alloc` job knows.

use std::os::unix::ffi::{OsStrExt, OsStringExt};

use banyan_sched::{JobKind, Submission};
use bstr::BString;
use nix::unistd::gethostname;

use crate::job::Layer;
use crate::sys;

/// Each is set only if its option was given.
const OF_OPTIONS: [(&str, &str); 9] = [
    ("SLURM_CPUS_PER_TASK", "cpus_per_task"),
    ("SLURM_DISTRIBUTION", "distribution"),
    ("SLURM_EXPORT_ENV", "export"),
    ("SLURM_GPUS", "gpus"),
    ("SLURM_GPUS_PER_NODE", "gpus_per_node"),
    ("SLURM_GPUS_PER_TASK", "gpus_per_task"),
    ("SLURM_JOB_ACCOUNT", "account"),
    ("SLURM_JOB_DEPENDENCY", "dependency"),
    ("SLURM_JOB_QOS", "qos"),
];
/// A longer option is not stored a second time. Any path fits.
const MAX_VALUE_BYTES: usize = 4 << 10;

/// Adds them to the job's own variables. `options` are all that it was made from.
pub fn describe(submission: &mut Submission, options: &Layer) {
    let (kind, process) = (submission.spec.kind, &mut submission.spec.process);
    let given = OF_OPTIONS.map(|(name, id)| (name, options.value(id).map(BString::from)));
    let open_mode = (process.truncate).map(|truncates| if truncates { "t" } else { "a" });
    // sbatch, unlike salloc, says where it was called whatever `--chdir` is.
    let is_batch = kind != JobKind::Foreground;
    let directory = std::env::current_dir().ok().filter(|_| is_batch);
    let others = [
        ("SLURM_OPEN_MODE", open_mode.map(BString::from)),
        (
            "SLURM_PRIO_PROCESS",
            is_batch.then(|| sys::niceness().to_string().into()),
        ),
        (
            "SLURM_SUBMIT_DIR",
            directory.map(|path| path.as_os_str().as_bytes().into()),
        ),
        (
            "SLURM_SUBMIT_HOST",
            gethostname().ok().map(|host| host.into_vec().into()),
        ),
    ];
    for (name, value) in given.into_iter().chain(others) {
        let value = value.filter(|value| value.len() <= MAX_VALUE_BYTES);
        (process.variables).extend(value.map(|value| (name.into(), value)));
    }
}
