//! Takes jobs from the scheduler's choice to their end.

pub mod dispatch;
pub mod grace;
pub mod job_wait;
mod launch_tracker;
pub mod launches;
pub mod leases;
pub mod observing;
mod run_requests;
mod send_window;
pub mod usage;
