//! The commands that queue, list and control jobs.

mod attach;
mod control;
mod file_reader;
pub mod files;
mod filter;
mod follow;
mod frontend;
pub mod hook;
mod list;
mod logs;
mod name;
mod show;
mod steps;
mod stream;
mod submit;
mod summary;
mod update;

pub use attach::{AttachArgs, attach, observe};
pub use banyan_jobspec::inherit;
pub use banyan_jobspec::time_spec::{now, unix_seconds};
pub use control::{
    CancelArgs, JobIdsArgs, MAX_JOBS_PER_CALL, RequeueArgs, SignalArgs, WaitArgs, cancel,
    change_all, describe_end, hold, requeue, signal, suspend, wait,
};
pub use frontend::{FRONTEND, failure, resolve};
pub use list::{JobsArgs, jobs, table};
pub use logs::{LogsArgs, logs};
pub use name::JobName;
pub use show::{ShowArgs, TimeleftArgs, print_script, quote, show, timeleft};
pub use steps::recorded_step;
pub use submit::{print_dry_run, send_submission, submit};
pub use update::{UpdateArgs, update};
