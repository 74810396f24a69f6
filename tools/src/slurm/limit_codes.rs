//! Slurm's codes for the rules of accounts that keep a job waiting, or refuse it.

use banyan_sched::{Limit, Measure, ResourceKind, Restriction, Scope};

/// The code for a restriction.
pub fn restriction_code(restriction: Restriction) -> &'static str {
    match restriction {
        Restriction::NoAccount => "InvalidAccount",
        Restriction::AccountNotAllowed => "AccountNotAllowed",
        Restriction::QosNotAllowed => "QOSNotAllowed",
        Restriction::AssociationLimit(limit) => {
            of_association(limit).unwrap_or("AssociationResourceLimit")
        }
        Restriction::QosLimit(limit) => of_qos(limit).unwrap_or("QOSResourceLimit"),
    }
}

/// Chooses among the codes for CPUs, memory, nodes, GPUs and billing.
fn by_kind(kind: ResourceKind, codes: [&'static str; 5]) -> Option<&'static str> {
    use ResourceKind::*;
    let position = [Cpus, Memory, Nodes, Gpus, Billing]
        .iter()
        .position(|&other| other == kind);
    Some(codes[position?]).filter(|code| !code.is_empty())
}

/// `None` for a limit that Slurm lacks.
#[rustfmt::skip]
fn of_association(Limit(scope, measure): Limit) -> Option<&'static str> {
    use Measure::*;
    use ResourceKind::Jobs;
    match (scope, measure) {
        (Scope::Group, Submitted) => Some("AssocGrpSubmitJobsLimit"),
        (Scope::Group, Held(Jobs)) => Some("AssocGrpJobsLimit"),
        (Scope::Group, Time(Jobs)) => Some("AssocGrpWallLimit"),
        (Scope::Group, Held(kind)) => by_kind(kind, ["AssocGrpCpuLimit", "AssocGrpMemLimit", "AssocGrpNodeLimit", "AssocGrpGRES", "AssocGrpBilling"]),
        (Scope::Group, Time(kind)) => by_kind(kind, ["AssocGrpCPUMinutesLimit", "AssocGrpMemMinutes", "AssocGrpNodeMinutes", "AssocGrpGRESMinutes", "AssocGrpBillingMinutes"]),
        (Scope::Group, RunningTime(kind)) => by_kind(kind, ["AssocGrpCPURunMinutesLimit", "AssocGrpMemRunMinutes", "AssocGrpNodeRunMinutes", "AssocGrpGRESRunMinutes", "AssocGrpBillingRunMinutes"]),
        (Scope::User, Submitted) => Some("AssocMaxSubmitJobLimit"),
        (Scope::User, Held(Jobs)) => Some("AssocMaxJobsLimit"),
        (Scope::Job, Wall) => Some("AssocMaxWallDurationPerJobLimit"),
        (Scope::Job, Held(kind)) => by_kind(kind, ["AssocMaxCpuPerJobLimit", "AssocMaxMemPerJob", "AssocMaxNodePerJobLimit", "AssocMaxGRESPerJob", "AssocMaxBillingPerJob"]),
        (Scope::Job, Time(kind)) => by_kind(kind, ["AssocMaxCpuMinutesPerJobLimit", "AssocMaxMemMinutesPerJob", "AssocMaxNodeMinutesPerJob", "AssocMaxGRESMinutesPerJob", "AssocMaxBillingMinutesPerJob"]),
        (Scope::Node, Held(kind)) => by_kind(kind, ["AssocMaxCpuPerNode", "AssocMaxMemPerNode", "", "AssocMaxGRESPerNode", ""]),
        _ => None,
    }
}

/// `None` for a limit that Slurm lacks.
#[rustfmt::skip]
fn of_qos(Limit(scope, measure): Limit) -> Option<&'static str> {
    use Measure::*;
    use ResourceKind::Jobs;
    match (scope, measure) {
        (Scope::Group, Submitted) => Some("QOSGrpSubmitJobsLimit"),
        (Scope::Group, Held(Jobs)) => Some("QOSGrpJobsLimit"),
        (Scope::Group, Time(Jobs)) => Some("QOSGrpWallLimit"),
        (Scope::Group, Held(kind)) => by_kind(kind, ["QOSGrpCpuLimit", "QOSGrpMemLimit", "QOSGrpNodeLimit", "QOSGrpGRES", "QOSGrpBilling"]),
        (Scope::Group, Time(kind)) => by_kind(kind, ["QOSGrpCPUMinutesLimit", "QOSGrpMemoryMinutes", "QOSGrpNodeMinutes", "QOSGrpGRESMinutes", "QOSGrpBillingMinutes"]),
        (Scope::Group, RunningTime(kind)) => by_kind(kind, ["QOSGrpCPURunMinutesLimit", "QOSGrpMemoryRunMinutes", "QOSGrpNodeRunMinutes", "QOSGrpGRESRunMinutes", "QOSGrpBillingRunMinutes"]),
        (Scope::Account, Submitted) => Some("MaxSubmitJobsPerAccount"),
        (Scope::Account, Held(Jobs)) => Some("MaxJobsPerAccount"),
        (Scope::Account, Held(kind)) => by_kind(kind, ["MaxCpuPerAccount", "MaxMemoryPerAccount", "MaxNodePerAccount", "MaxGRESPerAccount", "MaxBillingPerAccount"]),
        (Scope::Account, RunningTime(kind)) => by_kind(kind, ["MaxCpuRunMinsPerAccount", "MaxMemoryRunMinsPerAccount", "MaxNodeRunMinsPerAccount", "MaxGRESRunMinsPerAccount", "MaxBillingRunMinsPerAccount"]),
        (Scope::User, Submitted) => Some("QOSMaxSubmitJobPerUserLimit"),
        (Scope::User, Held(Jobs)) => Some("QOSMaxJobsPerUserLimit"),
        (Scope::User, Held(kind)) => by_kind(kind, ["QOSMaxCpuPerUserLimit", "QOSMaxMemoryPerUser", "QOSMaxNodePerUserLimit", "QOSMaxGRESPerUser", "QOSMaxBillingPerUser"]),
        (Scope::User, RunningTime(kind)) => by_kind(kind, ["MaxCpuRunMinsPerUser", "MaxMemoryRunMinsPerUser", "MaxNodeRunMinsPerUser", "MaxGRESRunMinsPerUser", "MaxBillingRunMinsPerUser"]),
        (Scope::Job, Wall) => Some("QOSMaxWallDurationPerJobLimit"),
        (Scope::Job, Held(kind)) => by_kind(kind, ["QOSMaxCpuPerJobLimit", "QOSMaxMemoryPerJob", "QOSMaxNodePerJobLimit", "QOSMaxGRESPerJob", "QOSMaxBillingPerJob"]),
        (Scope::Job, Time(kind)) => by_kind(kind, ["QOSMaxCpuMinutesPerJobLimit", "QOSMaxMemoryMinutesPerJob", "QOSMaxNodeMinutesPerJob", "QOSMaxGRESMinutesPerJob", "QOSMaxBillingMinutesPerJob"]),
        (Scope::Node, Held(kind)) => by_kind(kind, ["QOSMaxCpuPerNode", "QOSMaxMemoryPerNode", "", "QOSMaxGRESPerNode", ""]),
        (Scope::Min, Held(kind)) => by_kind(kind, ["QOSMinCpuNotSatisfied", "QOSMinMemory", "QOSMinNode", "QOSMinGRES", "QOSMinBilling"]),
        _ => None,
    }
}
