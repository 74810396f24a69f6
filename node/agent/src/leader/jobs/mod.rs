//! Takes jobs from the scheduler's choice to their end.

pub mod dispatch;
pub mod grace;
pub mod job_wait;
mod launch_tracker;
pub mod launches;
pub mod leases;
mod run_requests;
mod send_window;
