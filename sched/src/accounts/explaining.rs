//! Words what keeps a job from starting: the rule or the limit, whose it is, and how much of it is in use.

use serde::{Deserialize, Serialize};

use super::limiting::{AppliedLimit, Breach, Obstacle, UNLIMITED};
use super::model::{Accounts, Consumer, Holder};
use crate::units::format_duration;
use crate::{Limit, Measure, Partition, Scope};

/// The kind of rule of the accounts that keeps a job waiting.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Restriction {
    /// The job's user is no member of its account, at least not in its partition.
    NoAccount,
    /// The partition does not take the job's account.
    AccountNotAllowed,
    /// The job's account or partition does not allow its QOS, or the partition's own QOS is not defined.
    QosNotAllowed,
    /// A limit of an account or a member.
    AssociationLimit(Limit),
    /// A limit of the job's or the partition's QOS.
    QosLimit(Limit),
}

impl Accounts {
    /// The kind of an obstacle, and a clause that describes it.
    pub(crate) fn explain(
        &self,
        obstacle: Obstacle,
        consumer: Consumer,
        partition: &Partition,
    ) -> (Restriction, String) {
        let (member, name) = (consumer.membership.association, &partition.name);
        let qos = &self.qos(consumer.membership.qos).name;
        match obstacle {
            Obstacle::OtherPartition => (
                Restriction::NoAccount,
                format!("{} cannot use partition {name:?}", self.describe(member)),
            ),
            Obstacle::QosNotGranted => {
                let granted = self.granted_qos(member).into_iter();
                let names = Vec::from_iter(granted.map(|id| format!("{:?}", self.qos(id).name)));
                let choice = match names.is_empty() {
                    true => "nor any other".to_owned(),
                    false => format!("only {}", names.join(", ")),
                };
                let member = self.describe(member);
                let text = format!("{member} may not use QOS {qos:?}, {choice}");
                (Restriction::QosNotAllowed, text)
            }
            Obstacle::AccountNotAllowed => {
                let (_, account) = self.account_of(member);
                let text = format!("partition {name:?} does not allow account {account:?}");
                (Restriction::AccountNotAllowed, text)
            }
            Obstacle::QosNotAllowed => (
                Restriction::QosNotAllowed,
                format!("partition {name:?} does not allow QOS {qos:?}"),
            ),
            Obstacle::UnknownPartitionQos => {
                let qos = partition.accounting.qos.as_deref().unwrap_or_default();
                let text = format!("partition {name:?} carries QOS {qos:?}, which is not defined");
                (Restriction::QosNotAllowed, text)
            }
            Obstacle::Limit(breach) => self.explain_breach(breach),
        }
    }

    pub(super) fn explain_breach(&self, breach: Breach) -> (Restriction, String) {
        let limit @ Limit(scope, measure) = breach.applied.limit;
        let show = |amount: i128| measure.format_value(amount as f64 / measure.scale() as f64);
        let (used, needed) = (show(breach.used.unwrap_or(0)), show(breach.needed));
        let needs = match measure {
            Measure::Submitted => format!("this adds {needed}"),
            _ if breach.needed == UNLIMITED => "the job has no time limit".to_owned(),
            _ if limit.is_budget() && breach.needed == 1 => "nothing is left".to_owned(),
            Measure::Time(_) | Measure::RunningTime(_) => {
                let time = format_duration(breach.time_limit.unwrap_or_default());
                let factor = f64::from(breach.usage_factor.thousandths) / 1000.0;
                match scope.is_shared() && factor != 1.0 {
                    true => format!(
                        "the job needs {needed} for its time limit of {time}, at a usage factor of {factor}"
                    ),
                    false => format!("the job needs {needed} for its time limit of {time}"),
                }
            }
            _ => format!("the job needs {needed}"),
        };
        let detail = match measure {
            _ if !scope.is_shared() || breach.used.is_none() => needs,
            Measure::Submitted => format!("{used} submitted, and {needs}"),
            Measure::Time(_) => format!("{used} spent by or kept for other jobs, and {needs}"),
            _ => format!("{used} in use, and {needs}"),
        };
        let restriction = match breach.applied.owner {
            Holder::Association(_) => Restriction::AssociationLimit(limit),
            _ => Restriction::QosLimit(limit),
        };
        let verb = if scope == Scope::Min {
            "fall short of"
        } else {
            "exceed"
        };
        let name = self.describe_limit(breach.applied);
        (
            restriction,
            format!("the job would {verb} {name}: {detail}"),
        )
    }

    /// Names a limit for a message, as in `the limit group_cpus=64 of account "physics"`.
    pub(crate) fn describe_limit(&self, applied: AppliedLimit) -> String {
        let value = applied.limit.1.format_value(applied.value as f64);
        let owner = self.describe_owner(applied.owner);
        format!("the limit {}={value} of {owner}", applied.limit)
    }

    /// Names the association or the QOS of a holder.
    pub(crate) fn describe_owner(&self, holder: Holder) -> String {
        match holder {
            Holder::Association(id) => self.describe(id),
            Holder::Qos(id) | Holder::QosUser(id, _) | Holder::QosAccount(id, _) => {
                format!("QOS {:?}", self.qos(id).name)
            }
            Holder::Nobody => "nobody".into(),
        }
    }
}
