//! The keys of `sacctmgr`, each of which may be a condition, a setting and a field of a listing.

use banyan_sched::Measure::{self, Held, RunningTime, Submitted, Time, Wall};
use banyan_sched::ResourceKind::{self, Cpus, Jobs, Memory, Nodes};
use banyan_sched::Scope::{self, Account, Group, Job, Min, Node, User};

use self::Meaning::Lacking;
use super::limits::LimitForm;
use crate::slurm::queries::columns::Column;
use crate::slurm::queries::syntax::begins;

/// What a key stands for.
#[derive(Clone, Copy)]
#[allow(missing_docs, reason = "most are named like their keys")]
pub enum Meaning {
    Account,
    AdminLevel,
    Cluster,
    Coordinators,
    DefaultAccount,
    DefaultQos,
    DefaultWckey,
    Description,
    Flags,
    Format,
    GraceTime,
    Id,
    Name,
    Organization,
    Parent,
    ParentId,
    Partition,
    Preempt,
    PreemptExemptTime,
    PreemptMode,
    Priority,
    Qos,
    RawUsage,
    Shares,
    Type,
    UsageFactor,
    User,
    Wckeys,
    /// A limit of an association or a QOS.
    Limit(LimitForm),
    /// A limit that Slurm has only for a QOS.
    QosLimit(LimitForm),
    /// A note that has no effect in Slurm, and that Banyan does not store.
    Note,
    /// Something that Banyan lacks. It is listed as empty.
    Lacking,
}

/// One key.
pub struct Key {
    /// Its names, separated by `|`.
    names: &'static str,
    /// The length of its shortest abbreviation.
    shortest: usize,
    title: &'static str,
    width: i32,
    /// What it stands for.
    pub meaning: Meaning,
}

impl Key {
    /// The first key that `word` abbreviates, among those that make sense where the word stands.
    pub fn find(word: &str, makes_sense: impl Fn(Meaning) -> bool) -> Option<&'static Self> {
        let is_named = |key: &&Self| {
            word.len() >= key.shortest && key.names.split('|').any(|name| begins(name, word))
        };
        (KEYS.iter().filter(is_named)).find(|key| makes_sense(key.meaning))
    }

    /// The first name.
    pub fn name(&self) -> &'static str {
        self.names.split('|').next().unwrap_or_default()
    }
}

impl Column for Key {
    fn title(&self) -> &str {
        self.title
    }

    fn width(&self) -> i32 {
        self.width
    }

    fn overflows(&self) -> bool {
        match self.meaning {
            Meaning::Limit(form) | Meaning::QosLimit(form) => matches!(form, LimitForm::One(_)),
            meaning => matches!(meaning, Meaning::Id | Meaning::Priority | Meaning::Shares),
        }
    }
}

const fn key(
    names: &'static str,
    shortest: usize,
    title: &'static str,
    width: i32,
    meaning: Meaning,
) -> Key {
    Key {
        names,
        shortest,
        title,
        width,
        meaning,
    }
}

const fn one(scope: Scope, measure: Measure) -> LimitForm {
    LimitForm::One(banyan_sched::Limit(scope, measure))
}

const fn tres(scope: Scope, measure: fn(ResourceKind) -> Measure) -> LimitForm {
    LimitForm::Tres(scope, measure)
}

/// `Account`, as the listing of a tree has it.
pub const INDENTED_ACCOUNT: Key = key("Accounts", 1, "Account", -20, Meaning::Account);

/// The keys, in the order in which an abbreviation finds them.
#[rustfmt::skip]
const KEYS: &[Key] = {
    use Meaning::{Limit, QosLimit};
    &[
        key("Accounts|Acct", 1, "Account", 10, Meaning::Account),
        key("AdminLevel", 2, "Admin", 9, Meaning::AdminLevel),
        key("Clusters", 1, "Cluster", 10, Meaning::Cluster),
        key("Coordinators", 2, "Coord Accounts", 20, Meaning::Coordinators),
        key("Comment", 2, "Comment", 20, Meaning::Note),
        key("Classification", 3, "Class", 9, Meaning::Note),
        key("ControlHost", 8, "ControlHost", 15, Lacking),
        key("ControlPort", 8, "ControlPort", 12, Lacking),
        key("Descriptions", 1, "Descr", 20, Meaning::Description),
        key("DefaultAccount", 8, "Def Acct", 10, Meaning::DefaultAccount),
        key("DefaultQOS", 8, "Def QOS", 9, Meaning::DefaultQos),
        key("DefaultWCKey", 8, "Def WCKey", 10, Meaning::DefaultWckey),
        key("Format", 1, "", 0, Meaning::Format),
        key("FairShare|Shares", 1, "Share", 9, Meaning::Shares),
        key("Flags", 2, "Flags", 20, Meaning::Flags),
        key("GraceTime", 3, "GraceTime", 10, Meaning::GraceTime),
        key("GrpCPUs", 6, "GrpCPUs", 8, Limit(one(Group, Held(Cpus)))),
        key("GrpCPUMins", 7, "GrpCPUMins", 11, Limit(one(Group, Time(Cpus)))),
        key("GrpCPURunMins", 7, "GrpCPURunMins", 13, Limit(one(Group, RunningTime(Cpus)))),
        key("GrpJobs", 4, "GrpJobs", 7, Limit(one(Group, Held(Jobs)))),
        key("GrpJobsAccrue", 8, "GrpJobsAccrue", 13, Lacking),
        key("GrpMemory", 4, "GrpMem", 7, Limit(one(Group, Held(Memory)))),
        key("GrpNodes", 4, "GrpNodes", 8, Limit(one(Group, Held(Nodes)))),
        key("GrpSubmitJobs", 4, "GrpSubmit", 9, Limit(one(Group, Submitted))),
        key("GrpTRES", 7, "GrpTRES", 13, Limit(tres(Group, Held))),
        key("GrpTRESMins", 8, "GrpTRESMins", 13, Limit(tres(Group, Time))),
        key("GrpTRESRunMins", 8, "GrpTRESRunMins", 13, Limit(tres(Group, RunningTime))),
        key("GrpWall", 4, "GrpWall", 11, Limit(one(Group, Time(Jobs)))),
        key("IDs|Associations", 1, "ID", 6, Meaning::Id),
        key("LimitFactor", 6, "LimitFactor", 11, Lacking),
        key("MaxCPUsPerJob", 7, "MaxCPUs", 8, Limit(one(Job, Held(Cpus)))),
        key("MaxCPUsPerUser|MaxCPUsPU", 9, "MaxCPUsPU", 9, QosLimit(one(User, Held(Cpus)))),
        key("MaxCPUMinsPerJob", 7, "MaxCPUMins", 11, Limit(one(Job, Time(Cpus)))),
        key("MaxCPURunMinsPerUser|MaxCPURunMinsPU", 7, "MaxCPURunMinsPU", 15, Limit(one(User, RunningTime(Cpus)))),
        key("MaxJobs", 4, "MaxJobs", 7, Limit(one(User, Held(Jobs)))),
        key("MaxJobsPerUser|MaxJobsPU", 8, "MaxJobsPU", 9, QosLimit(one(User, Held(Jobs)))),
        key("MaxJobsPerAccount|MaxJobsPerAcct|MaxJobsPA", 9, "MaxJobsPA", 9, QosLimit(one(Account, Held(Jobs)))),
        key("MaxJobsAccrue", 8, "MaxJobsAccrue", 13, Lacking),
        key("MaxJobsAccruePerUser|MaxJobsAccruePU", 15, "MaxJobsAccruePU", 15, Lacking),
        key("MaxJobsAccruePerAccount|MaxJobsAccruePerAcct|MaxJobsAccruePA", 15, "MaxJobsAccruePA", 15, Lacking),
        key("MaxNodesPerJob", 4, "MaxNodes", 8, Limit(one(Job, Held(Nodes)))),
        key("MaxNodesPerUser|MaxNodesPU", 10, "MaxNodesPU", 10, QosLimit(one(User, Held(Nodes)))),
        key("MaxSubmitJobs", 4, "MaxSubmit", 9, Limit(one(User, Submitted))),
        key("MaxSubmitJobsPerUser|MaxSubmitJobsPU|MaxSubmitPU", 10, "MaxSubmitPU", 11, QosLimit(one(User, Submitted))),
        key("MaxSubmitJobsPerAccount|MaxSubmitJobsPerAcct|MaxSubmitJobsPA|MaxSubmitPA", 11, "MaxSubmitPA", 11, QosLimit(one(Account, Submitted))),
        key("MaxTRESPerJob|MaxTRESPJ", 7, "MaxTRES", 13, Limit(tres(Job, Held))),
        key("MaxTRESPerNode|MaxTRESPN", 9, "MaxTRESPerNode", 14, Limit(tres(Node, Held))),
        key("MaxTRESPerUser|MaxTRESPU", 9, "MaxTRESPU", 13, QosLimit(tres(User, Held))),
        key("MaxTRESPerAccount|MaxTRESPerAcct|MaxTRESPA", 9, "MaxTRESPA", 13, QosLimit(tres(Account, Held))),
        key("MaxTRESMinsPerJob|MaxTRESMinsPJ", 8, "MaxTRESMins", 13, Limit(tres(Job, Time))),
        key("MaxTRESRunMinsPerUser|MaxTRESRunMinsPU", 8, "MaxTRESRunMinsPU", 16, Limit(tres(User, RunningTime))),
        key("MaxTRESRunMinsPerAccount|MaxTRESRunMinsPerAcct|MaxTRESRunMinsPA", 16, "MaxTRESRunMinsPA", 16, QosLimit(tres(Account, RunningTime))),
        key("MaxWallDurationPerJob", 4, "MaxWall", 11, Limit(one(Job, Wall))),
        key("MinCPUsPerJob", 7, "MinCPUs", 8, QosLimit(one(Min, Held(Cpus)))),
        key("MinPrioThreshold", 4, "MinPrioThres", 12, Lacking),
        key("MinTRESPerJob", 7, "MinTRES", 13, QosLimit(tres(Min, Held))),
        key("Names", 1, "Name", 10, Meaning::Name),
        key("NewName", 3, "NewName", 10, Lacking),
        key("Organizations", 1, "Org", 20, Meaning::Organization),
        key("Partitions", 1, "Partition", 10, Meaning::Partition),
        key("ParentName|Parents", 2, "ParentName", 10, Meaning::Parent),
        key("ParentID", 7, "ParentID", 8, Meaning::ParentId),
        key("Priority", 2, "Priority", 10, Meaning::Priority),
        key("Preempt", 7, "Preempt", 10, Meaning::Preempt),
        key("PreemptExemptTime", 8, "PreemptExemptTime", 19, Meaning::PreemptExemptTime),
        key("PreemptMode", 8, "PreemptMode", 11, Meaning::PreemptMode),
        key("QOSLevel", 1, "QOS", 20, Meaning::Qos),
        key("RawUsage", 7, "RawUsage", 10, Meaning::RawUsage),
        key("RPC", 3, "RPC", 5, Lacking),
        key("Type", 2, "Type", 8, Meaning::Type),
        key("Users", 1, "User", 10, Meaning::User),
        key("UsageFactor", 6, "UsageFactor", 11, Meaning::UsageFactor),
        key("UsageThreshold", 6, "UsageThres", 10, Lacking),
        key("WCKeys", 1, "WCKey", 10, Meaning::Wckeys),
    ]
};

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_name_finds_its_own_key() {
        for key in KEYS {
            for name in key.names.split('|') {
                let found = Key::find(&name.to_lowercase(), |_| true);
                assert_eq!(found.map(|found| found.names), Some(key.names));
            }
        }
    }
}
