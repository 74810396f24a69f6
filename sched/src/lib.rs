//! What jobs are, where they stand, and where they go. No I/O, and no knowledge of agents.

pub mod hostlist;
mod id;
pub mod pattern;
mod spec;
mod status;
pub mod units;

pub use id::{AttemptId, JobId, JobName, KeeperId, NodeId};
pub use spec::*;
pub use status::*;
