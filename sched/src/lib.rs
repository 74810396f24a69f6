//! What jobs are, where they stand, and where they go. No I/O, and no knowledge of agents.

mod admission;
mod amounts;
mod array;
mod constraint;
mod demand;
mod dependency;
mod footprint;
mod hardware;
pub mod hostlist;
mod id;
mod job;
mod launch;
mod layout;
mod loan;
mod long_command;
mod node;
pub mod pattern;
mod plan;
mod priority;
mod process;
mod ranks;
mod rules;
mod schedule;
mod shape;
mod spec;
mod standins;
mod status;
mod table;
pub mod units;
mod version;

pub use admission::Admission;
pub use amounts::Amounts;
pub use array::{Array, MAX_ARRAY_SIZE};
pub use constraint::{Constraint, is_feature_name};
pub use demand::Way;
pub use dependency::{Condition, Dependency, MAX_CONDITIONS, Milestone};
pub use hardware::{Hardware, MAX_CORES, MAX_CPUS};
pub use id::{AttemptId, JobId, JobName, KeeperId, NodeId};
pub use job::*;
pub use launch::{Candidate, Fault, Launch, LaunchId, Resilience, Spare, Tolerate};
pub use layout::{Layout, Share};
pub use loan::*;
pub use long_command::{LongCommand, StoredCommand, abridge_command};
pub use node::{Catalog, GPU, Node, Profile};
pub use plan::{Forecast, Paces, Placement, Planner, Situation, Venue, plan_loans, would_fit};
pub use priority::Seniority;
pub use process::*;
pub use ranks::{Distribution, RankMap, Stretch};
pub use rules::*;
pub use schedule::Schedule;
pub use shape::*;
pub use spec::*;
pub use standins::{Remedy, deal, remedy};
pub use status::*;
pub use table::{
    ArrayNote, Effect, EnvironmentId, Hold, JobTable, Loan, LoanPlan, LoanStep, MAX_ACTIVE_JOBS,
    MAX_ATTEMPTS, Origin, Part, PartPlan, PartitionLoad, Past, Retired, Submitted, Transition,
    Turn,
};
pub use version::ClusterVersion;

/// A number and its noun, such as `1 node` or `2 nodes`.
pub fn count(number: impl Into<u64>, noun: &str) -> String {
    match number.into() {
        1 => format!("1 {noun}"),
        number => format!("{number} {noun}s"),
    }
}

/// Fields that have their defaults are not stored, as a queue has many jobs that say little.
pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
