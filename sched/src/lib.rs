//! What jobs are, where they stand, and where they go. No I/O, and no knowledge of agents.

mod id;
mod spec;
mod status;

pub use id::{AttemptId, JobId, JobName, KeeperId, NodeId};
pub use spec::*;
pub use status::*;
