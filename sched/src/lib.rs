//! What jobs are, where they stand, and where they go. No I/O, and no knowledge of agents.

mod fit;
pub mod hostlist;
mod id;
mod job;
mod launch;
mod layout;
pub mod pattern;
mod policy;
mod ranks;
mod spec;
mod standins;
mod status;
mod table;
pub mod units;

pub use fit::{Node, Unfit, check_fit, count};
pub use id::{AttemptId, JobId, JobName, KeeperId, NodeId};
pub use job::{
    Attempt, Client, Directive, Event, Failure, Job, Outcome, Phase, Setbacks, ShareEnd, Stamp,
    Trouble,
};
pub use launch::{Candidate, Fault, Launch, LaunchId, Resilience, Spare, Tolerate};
pub use layout::{Layout, Share};
pub use policy::{Placement, is_in_reach, schedule};
pub use ranks::{Distribution, RankMap, Stretch};
pub use spec::*;
pub use standins::{Remedy, deal, remedy};
pub use status::*;
pub use table::{
    Batch, Effect, EnvironmentId, Hold, JobTable, MAX_ACTIVE_JOBS, MAX_ATTEMPTS, MAX_ENDED_JOBS,
    Names, QueueFull,
};
