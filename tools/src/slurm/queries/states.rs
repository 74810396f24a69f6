//! Slurm's codes for the states of jobs, and for their reasons.

use banyan_api::report::WaitReason;
use banyan_sched::{FailureCause, JobState};

use crate::slurm::limit_codes::restriction_code;

/// One of Slurm's job states.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct State {
    /// The full name.
    pub name: &'static str,
    /// The abbreviation.
    pub code: &'static str,
}

macro_rules! states {
    ($($name:ident $code:ident),* ; $($other:ident $other_code:ident),*) => {
        impl State {
            $(
                #[doc = concat!("The state with the code `", stringify!($code), "`.")]
                pub const $name: Self = Self { name: stringify!($name), code: stringify!($code) };
            )*
            /// Every state. No job has those after the constants above, but a filter may name them.
            pub const ALL: &[Self] = &[
                $(Self::$name,)*
                $(Self { name: stringify!($other), code: stringify!($other_code) }),*
            ];
        }
    };
}

states!(
    PENDING PD, RUNNING R, COMPLETED CD, CANCELLED CA, FAILED F, TIMEOUT TO, NODE_FAIL NF, OUT_OF_MEMORY OOM,
    COMPLETING CG, CONFIGURING CF, REQUEUED RQ, DEADLINE DL, SUSPENDED S, PREEMPTED PR, STAGE_OUT SO;
    BOOT_FAIL BF, RESIZING RS, RESV_DEL_HOLD RD, REQUEUE_FED RF,
    REQUEUE_HOLD RH, REVOKED RV, SIGNALING SI, SPECIAL_EXIT SE, STOPPED ST, EXPEDITING EX
);

impl State {
    /// The state with this name or code, in either case.
    pub fn parse(text: &str) -> Option<Self> {
        let is_named = |state: &Self| {
            [state.name, state.code]
                .iter()
                .any(|word| word.eq_ignore_ascii_case(text))
        };
        Self::ALL.iter().copied().find(is_named)
    }

    /// The state as accounting records have it. They know no state between pending and running, or between
    /// running and ended, and tools take such a state for an end.
    pub fn recorded(state: JobState, cause: Option<FailureCause>) -> Self {
        match (state, cause) {
            (JobState::Pending | JobState::Starting, _) => Self::PENDING,
            (JobState::Running, _) => Self::RUNNING,
            (JobState::Suspended, _) => Self::SUSPENDED,
            (JobState::Preempted, _) => Self::PREEMPTED,
            (JobState::Completed, _) => Self::COMPLETED,
            (JobState::Timeout, _) => Self::TIMEOUT,
            (JobState::Cancelled, _) | (_, Some(FailureCause::Dependency)) => Self::CANCELLED,
            (_, Some(FailureCause::Oom)) => Self::OUT_OF_MEMORY,
            (_, Some(FailureCause::NodeLost)) => Self::NODE_FAIL,
            (JobState::Failed, _) => Self::FAILED,
        }
    }
}

/// The code for what a job waits for. No code has a space, because tools split rows into words.
pub fn wait_code(reason: WaitReason) -> &'static str {
    match reason {
        WaitReason::AdminHold => "JobHeldAdmin",
        WaitReason::Hold => "JobHeldUser",
        WaitReason::Dependency => "Dependency",
        WaitReason::BeginTime => "BeginTime",
        WaitReason::PartitionStopped => "PartitionDown",
        WaitReason::ArrayLimit => "JobArrayTaskLimit",
        WaitReason::UserLimit => "AssocMaxJobsLimit",
        WaitReason::Restricted(restriction) => restriction_code(restriction),
        WaitReason::License => "Licenses",
        WaitReason::Reservation => "Reservation",
        WaitReason::ReservationGone => "ReservationDeleted",
        WaitReason::Reserved => "ReqNodeNotAvail,_May_be_reserved_for_other_job",
        WaitReason::Maintenance => "ReqNodeNotAvail,_Reserved_for_maintenance",
        WaitReason::BufferSpace => "BurstBufferResources",
        WaitReason::StageIn => "BurstBufferStageIn",
        WaitReason::NodesDown => "NodeDown",
        WaitReason::NodesUnavailable => "ReqNodeNotAvail",
        WaitReason::Priority => "Priority",
        WaitReason::Resources => "Resources",
    }
}

/// The code for why a job failed.
pub fn failure_code(cause: FailureCause) -> &'static str {
    match cause {
        // PSI/J fails on Slurm's codes for a signal and for a lack of memory. The state and the exit code
        // tell these causes apart.
        FailureCause::Exit | FailureCause::Signal | FailureCause::Oom => "NonZeroExitCode",
        FailureCause::NodeLost => "NodeDown",
        FailureCause::Launch => "JobLaunchFailure",
        FailureCause::Dependency => "DependencyNeverSatisfied",
    }
}
