//! Jobs, the job table and the scheduler. This crate does no I/O, and knows nothing of agents or the log.
//!
//! - A [`Submission`] is what a user asks for, and [`Admission`] checks that it could ever run.
//! - The [`JobTable`] is the replicated state of all jobs. Its methods take a job through its life.
//! - [`Accounts`] hold the limits and the fair share of users, and what they have been charged.
//! - The [`StartPolicy`] says whether a job may start, or gives the [`PendingReason`].
//! - The [`Planner`] reads the table and proposes [`Placement`]s, which the table checks again.
//! - [`plan_delegations`] decides which jobs go to child instances.
//!
//! Modules import only from earlier layers: the model types (ids, specs, jobs, rules), then the table's
//! components (accounts, ledger, queue, quota, dependency index, federation), then the policy, the table, and the
//! planners.

mod accounting_rules;
mod accounts;
mod admission;
mod amounts;
mod array;
mod attempt_record;
mod buffer_space;
mod burst_buffer;
mod charge;
mod child_name;
mod consistency;
mod constraint;
mod cron;
mod definition;
mod dependency;
mod dependency_index;
mod federation;
mod footprint;
mod fractions;
mod handovers;
mod hardware;
mod history;
pub mod hostlist;
mod id;
mod job;
mod job_path;
mod job_reason;
mod job_size;
mod labels;
mod launch;
mod layout;
mod ledger;
mod limit;
mod long_command;
mod mail;
mod matcher;
mod mpi_world;
mod node;
pub mod pattern;
mod plan;
mod policy;
mod preemption;
mod priority;
mod process;
mod queue;
mod quota;
mod ranking;
mod ranks;
mod reason;
mod refinements;
mod remote_origin;
mod replacements;
mod request;
mod reservation;
mod resources;
mod rules;
mod sparse;
mod spec;
mod start_limits;
mod status;
mod steps;
mod table;
pub mod units;
mod version;

pub use accounting_rules::{AccessList, BillingWeights, Group, PartitionAccounting, PriorityRules};
pub use accounts::{
    AccountEdit, Accounts, AssociationInfo, DEFAULT_QOS, DecidingLevel, EditRefusal, Editor,
    FairShare, IfExists, LimitUse, LoadInfo, MAX_ASSOCIATIONS, MemberName, QosChange,
    QosExemptions, QosInfo, QosUpdate, ROOT_ACCOUNT, Restriction, ShareTree, Shares, TermsUpdate,
    UsageOwner, UserDefaults, check_account_name,
};
pub use admission::Admission;
pub use amounts::{PerResource, ResourceAmounts, ResourceKind, UsageFactor};
pub use array::{Array, MAX_ARRAY_SIZE};
pub use attempt_record::AttemptRecord;
pub use buffer_space::{BufferStage, HeldBuffer};
pub use burst_buffer::{BurstBuffer, BurstBufferRules, MAX_DIRECTIVE_BYTES};
pub use charge::{Charge, ChargePlace, Holding};
pub use child_name::ChildName;
pub use constraint::{Constraint, is_feature_name};
pub use cron::CronSchedule;
pub use definition::JobDefinition;
pub use dependency::{Condition, Dependency, MAX_CONDITIONS, Milestone};
pub use federation::delegations::{Delegation, DelegationAction, DelegationPlan, Part, PartPlan};
pub use federation::messages::{DelegationRequest, JobBatch, JobCommand, JobMessage, JobReport};
pub use federation::probes::{ProbeAnswer, ProbeId, ProbeRequest};
pub use fractions::{Fractions, MAX_JOBS_PER_CORE, SHARD};
pub use hardware::{Hardware, MAX_CORES, MAX_CPUS, NodeDetails};
pub use history::{ArraySummary, JobHistory, RetiredJob};
pub use id::{
    AssociationId, AttemptId, DelegationId, EnvironmentId, JobId, JobMembership, JobSelector,
    KeeperId, LinkId, QosId,
};
pub use job::{
    Allocation, Attempt, Client, Deferred, Delegated, DesiredState, Event, Job, LaunchFailures,
    MAX_ATTEMPTS, MAX_RECORDED_ATTEMPTS, MpiFailure, Outcome, Phase, ShareEnd, Signal,
    UserRequeues,
};
pub use job_path::{JobPath, name_jobs_inside};
pub use job_reason::{JobFact, JobReason, NodeLoss, worse_end};
pub use job_size::JobSize;
pub use labels::{Labels, MAX_LABEL_BYTES};
pub use launch::{
    Candidate, Choice, EpilogAllocation, Launch, LaunchFault, LaunchId, Placement, Resilience,
    Spare, Tolerate,
};
pub use layout::{Layout, NamedLayout, NodeShare, Runner};
pub use ledger::PartitionLoad;
pub use limit::{Limit, Limits, MAX_LIMIT_VALUE, Measure, Scope};
pub use long_command::truncate_command;
pub use mail::{MailRequest, MailType, MailTypes, is_mail_address};
pub use matcher::fit_together;
pub use mpi_world::MpiWorld;
pub use node::{GPU, Node, NodeCatalog, Profile};
pub use plan::{
    CompletionRates, Forecast, PlanInput, Planner, ReservationAdvisor, Target, plan_delegations,
    would_fit,
};
pub use policy::{PendingReason, StartPolicy};
pub use preemption::{Preemption, PreemptionMode, PreemptionTerms, Suspension};
pub use priority::PriorityKey;
pub use process::{
    Binding, Environment, Inherited, LongCommand, Mpi, Process, Rlimit, Role, Stdin, StoredCommand,
    WarningSignal, WindowSize, value_of,
};
pub use queue::QueuePos;
pub use quota::MAX_ACTIVE_JOBS;
pub use ranking::PriorityFactors;
pub use ranks::{Distribution, RankBlock, RankMap};
pub use reason::Reason;
pub use refinements::{
    CpuOrder, DeviceBinding, DeviceChoice, MAX_LIST_ENTRIES, MAX_OVERCOMMITTED_TASKS, Refinements,
};
pub use remote_origin::{JobSpan, RemoteOrigin};
pub use replacements::{ReplacementPlan, distribute_tasks, plan_replacements};
pub use request::{Gpus, Gres, MAX_PER_NODE, MAX_TASKS, Memory, Per, ResourceRequest, Sharing};
pub use reservation::{
    Recurrence, Reservation, ReservationObstacle, ReservationSpec, ReservationTimes, ReservedNodes,
};
pub use resources::Resources;
pub use rules::{
    HostSet, MAX_PARTITIONS, NodeRule, NodeSelection, Partition, Policy, QueueState, Rules,
    SharingLevel, Switch,
};
pub use sparse::{SharedDefault, Sparse};
pub use spec::{
    Deferral, GroupRole, JobAccounting, JobKind, JobSpec, JobUpdate, MAX_COMPONENTS,
    MAX_JOB_NAME_BYTES, Submission, SubmitterInfo, TimeLimit, User,
};
pub use start_limits::StartLimits;
pub use status::{
    EndCause, Exit, FailureCause, JobState, Stamp, Timestamp, Usage, describe_signal,
};
pub use steps::{MAX_STEP_LOG_BYTES, StepFiles, StepLog, StepRecord};
pub use table::{Effect, JobTable, RequeueRefusal, SuspendRefusal, Transition};
pub use version::ClusterVersion;

/// A number and its noun, such as `1 node` or `2 nodes`.
pub fn count(number: impl Into<u64>, noun: &str) -> String {
    match number.into() {
        1 => format!("1 {noun}"),
        number => format!("{number} {noun}s"),
    }
}

/// For serde's `skip_serializing_if`. Fields that have their default values are not stored, as a queue has
/// many jobs that set few options.
pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
