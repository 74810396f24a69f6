//! What jobs are, where they stand, and where they go. No I/O, and no knowledge of agents.

mod fit;
pub mod hostlist;
mod id;
mod job;
mod layout;
pub mod pattern;
mod policy;
mod ranks;
mod spec;
mod status;
mod table;
pub mod units;

pub use fit::{Node, Unfit, check_fit, count};
pub use id::{AttemptId, JobId, JobName, KeeperId, NodeId};
pub use job::{
    Attempt, Client, Directive, Event, Failure, Job, Outcome, Phase, ShareEnd, Stamp, Trouble,
};
pub use layout::{Layout, Share};
pub use policy::{Placement, is_in_reach, schedule};
pub use ranks::{Distribution, RankMap, Stretch};
pub use spec::*;
pub use status::*;
pub use table::{
    Batch, Effect, EnvironmentId, JobTable, MAX_ACTIVE_JOBS, MAX_ATTEMPTS, MAX_ENDED_JOBS,
    QueueFull,
};
