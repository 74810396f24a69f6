//! The commands that queue, list and control jobs.

mod control;
mod filter;
mod follow;
mod frontend;
pub mod hook;
mod list;
mod logs;
mod show;
mod stream;
mod submit;
mod summary;
mod update;

pub use banyan_jobspec::inherit;
pub use banyan_jobspec::time_spec::{now, unix_seconds};
pub use control::{
    CancelArgs, JobIdsArgs, SignalArgs, WaitArgs, cancel, change_all, describe_end, hold, signal,
    wait,
};
pub use frontend::{FRONTEND, failure, resolve};
pub use list::{JobsArgs, jobs, table};
pub use logs::{LogsArgs, logs};
pub use show::{ShowArgs, TimeleftArgs, show, timeleft};
pub use submit::{print_dry_run, send_submission, submit};
pub use update::{UpdateArgs, update};
