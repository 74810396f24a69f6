//! Describes associations and QOS for listings.

use serde::{Deserialize, Serialize};

use super::limiting::LimitChecker;
use super::model::{Association, FairShare, Holder, QosExemptions, Shares, UserDefaults};
use crate::{
    AssociationId, Limit, Limits, Measure, PerResource, PreemptionTerms, QosId, Scope, UsageFactor,
};

/// What some jobs hold and have used. Memory is in MiB, and billing is not scaled.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "crate::is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LoadInfo {
    /// How many of the jobs have not ended.
    pub submitted: u64,
    /// What the jobs that have left the queue hold.
    pub held: PerResource<f64>,
    /// `amount × seconds × usage factor` since the last reset, including the running jobs so far. This is
    /// what budgets count.
    pub spent: PerResource<f64>,
    /// What the running jobs may still add to `spent` before their time limits.
    pub remaining: PerResource<f64>,
}

/// A limit that adds up several jobs, and how much of it they take. The amounts have the unit of `value`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LimitUse {
    /// The limit.
    pub limit: Limit,
    /// Its value.
    pub value: u64,
    /// What is submitted, held or spent.
    pub used: f64,
    /// For a budget: what running jobs may still use, and other jobs therefore cannot.
    pub kept: f64,
}

impl LoadInfo {
    /// How much of a limit these jobs take.
    pub fn use_of(&self, limit: Limit, value: u64) -> LimitUse {
        let (used, kept) = match limit.1 {
            Measure::Submitted => (self.submitted as f64, 0.0),
            Measure::Wall => (0.0, 0.0),
            Measure::Held(kind) => (self.held[kind], 0.0),
            Measure::Time(kind) => (self.spent[kind], self.remaining[kind]),
            Measure::RunningTime(kind) => (self.remaining[kind], 0.0),
        };
        LimitUse {
            limit,
            value,
            used,
            kept,
        }
    }
}

/// An account, or a user's membership of an account.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "crate::is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct AssociationInfo {
    /// The association's id.
    pub id: AssociationId,
    /// The id of the account above. Only the root account has none.
    pub parent: Option<AssociationId>,
    /// The name of the account itself, or of a member's account.
    pub account: String,
    /// For a member: the user's name, and what holds for the user in all accounts.
    pub user: Option<(String, UserDefaults)>,
    /// For a member: the only partition that the membership is for.
    pub partition: Option<String>,
    /// An account's description.
    pub description: String,
    /// An account's organization.
    pub organization: String,
    /// An account's own coordinators. Those of the accounts above manage it too.
    pub coordinators: Vec<String>,
    /// The shares.
    pub shares: Shares,
    /// The limits that are set here.
    pub limits: Limits,
    /// The limits that are not set here, but come from an account above. Group limits are not inherited.
    pub inherited_limits: Limits,
    /// Whether `granted_qos` is the whole list of QOS, and not an addition to the parent's.
    pub replaces_qos: bool,
    /// The QOS that are granted here.
    pub granted_qos: Vec<String>,
    /// The parent's QOS that are revoked here.
    pub revoked_qos: Vec<String>,
    /// All QOS that may be used, sorted.
    pub qos: Vec<String>,
    /// The default QOS that is set here or inherited.
    pub default_qos: Option<String>,
    /// Whether `default_qos` is set here.
    pub sets_default_qos: bool,
    /// The jobs in and below the association.
    pub load: LoadInfo,
    /// Where the association stands in fair share.
    pub fair_share: FairShare,
}

/// A quality of service.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "crate::is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct QosInfo {
    /// The QOS's id.
    pub id: QosId,
    /// The name.
    pub name: String,
    /// Free text.
    pub description: String,
    /// What the QOS adds to the priority of its jobs, before the site's weight.
    pub priority: u32,
    /// How many times its jobs' time counts, in budgets and in fair share.
    pub usage_factor: UsageFactor,
    /// The limits of partitions that do not bind its jobs.
    pub exemptions: QosExemptions,
    /// The limits.
    pub limits: Limits,
    /// The names of the QOS whose jobs its jobs may preempt.
    pub preempts: Vec<String>,
    /// How its own jobs are preempted.
    pub preemption: PreemptionTerms,
    /// The jobs of the QOS, and of the partitions that carry it.
    pub load: LoadInfo,
}

impl<'a> LimitChecker<'a> {
    /// The associations whose ids are at least `from`, by id.
    pub fn associations(self, from: AssociationId) -> impl Iterator<Item = AssociationInfo> + 'a {
        let associations = self.accounts.associations.range(from..);
        associations.map(move |(&id, association)| self.association_info(id, association))
    }

    /// The QOS whose ids are at least `from`, by id.
    pub fn qos(self, from: QosId) -> impl Iterator<Item = QosInfo> + 'a {
        self.accounts
            .qos
            .range(from..)
            .map(move |(&id, qos)| QosInfo {
                id,
                name: qos.name.clone(),
                description: qos.description.clone(),
                priority: qos.priority,
                usage_factor: qos.usage_factor,
                exemptions: qos.exemptions,
                preempts: (qos.preempts.iter())
                    .map(|&other| self.accounts.qos(other).name.clone())
                    .collect(),
                preemption: qos.preemption,
                limits: qos.limits.clone(),
                load: self.load_info(Holder::Qos(id)),
            })
    }

    fn association_info(self, id: AssociationId, association: &Association) -> AssociationInfo {
        let accounts = self.accounts;
        let qos_name = |id: QosId| accounts.qos(id).name.clone();
        let names = |ids: &std::collections::BTreeSet<QosId>| {
            let mut names = Vec::from_iter(ids.iter().copied().map(qos_name));
            names.sort_unstable();
            names
        };
        let mut inherited_limits = Limits::default();
        for (limit, value) in accounts
            .ancestry(id)
            .flat_map(|(_, level)| level.limits.iter())
        {
            let is_set = association
                .limits
                .get(limit)
                .or(inherited_limits.get(limit));
            if limit.0 != Scope::Group && is_set.is_none() {
                inherited_limits.set(limit, Some(value));
            }
        }
        let user = (accounts.users.get(&association.name)).filter(|_| association.is_member);
        AssociationInfo {
            id,
            parent: association.parent,
            account: accounts.account_of(id).1.into(),
            user: user.map(|user| (association.name.clone(), user.defaults.clone())),
            partition: association.partition.clone(),
            description: association.description.clone(),
            organization: association.organization.clone(),
            coordinators: Vec::from_iter(association.coordinators.iter().cloned()),
            shares: association.shares,
            limits: association.limits.clone(),
            inherited_limits,
            replaces_qos: association.replaces_qos,
            granted_qos: names(&association.granted_qos),
            revoked_qos: names(&association.revoked_qos),
            qos: names(&accounts.granted_qos(id)),
            default_qos: accounts.default_qos(id).map(qos_name),
            sets_default_qos: association.default_qos.is_some(),
            load: self.load_info(Holder::Association(id)),
            fair_share: accounts.fair_shares.get(&id).copied().unwrap_or_default(),
        }
    }

    fn load_info(self, holder: Holder) -> LoadInfo {
        let unscaled = |amount: i128, measure: Measure| amount as f64 / measure.scale() as f64;
        let used = |measure| unscaled(self.used(holder, measure), measure);
        LoadInfo {
            submitted: self.loads.submitted(holder),
            held: PerResource::from_fn(|kind| used(Measure::Held(kind))),
            spent: PerResource::from_fn(|kind| {
                unscaled(self.spent(holder, kind).max(0), Measure::Time(kind))
            }),
            remaining: PerResource::from_fn(|kind| used(Measure::RunningTime(kind))),
        }
    }
}
