//! The stored form of accounts, members and QOS, and the lookups in it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use imbl::{OrdMap, OrdSet};
use serde::{Deserialize, Serialize};

use crate::amounts::ResourceTime;
use crate::{
    AssociationId, JobMembership, JobSpec, Limits, PreemptionTerms, QosId, UsageFactor, User,
};

/// The name of the account at the top of the tree.
pub const ROOT_ACCOUNT: &str = "root";
/// The name of the QOS that always exists, and that everyone has unless an account says otherwise.
pub const DEFAULT_QOS: &str = "normal";
/// The most accounts, members and coordinators together.
pub const MAX_ASSOCIATIONS: usize = 100_000;

pub(super) const ROOT: AssociationId = AssociationId(0);
/// The membership of the user root in the root account.
pub(super) const ROOT_MEMBER: AssociationId = AssociationId(1);
pub(super) const ROOT_USER: &str = "root";
pub(super) const NORMAL: QosId = QosId(0);

/// An association's claim on the machine, compared with those of its siblings.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Shares {
    /// This many shares.
    Own(u32),
    /// An account's children compete as if they were children of its parent. A member ranks as high as anyone
    /// in its account can, whatever it has used.
    Parent,
}

impl Default for Shares {
    fn default() -> Self {
        Self::Own(1)
    }
}

/// An account, or a user's membership of an account.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "crate::is_default")])]
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Association {
    /// The name of the account, or of the member's user.
    pub name: String,
    pub is_member: bool,
    /// For a member: the only partition that the membership is for.
    pub partition: Option<String>,
    /// The account above. Only the root account has none.
    pub parent: Option<AssociationId>,
    pub description: String,
    pub organization: String,
    /// The users who manage everything below this account.
    pub coordinators: BTreeSet<String>,
    pub shares: Shares,
    pub limits: Limits,
    /// Whether a QOS that is neither granted nor revoked here is denied. Otherwise the parent decides.
    pub replaces_qos: bool,
    pub granted_qos: BTreeSet<QosId>,
    pub revoked_qos: BTreeSet<QosId>,
    pub default_qos: Option<QosId>,
}

/// What holds for a user in all of the user's accounts.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "crate::is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct UserDefaults {
    /// The account of the jobs that name none. It is unset once the user has left that account.
    pub account: Option<String>,
    /// The workload key of the jobs that name none.
    pub wckey: Option<String>,
    /// Whether the user is an operator, like those whom the setting `operators` names.
    pub is_operator: bool,
}

/// A user who is a member of at least one account.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct UserRecord {
    pub defaults: UserDefaults,
    /// `(account, member)` for each of the user's associations.
    pub memberships: BTreeSet<(AssociationId, AssociationId)>,
}

impl UserRecord {
    /// The user's associations in one account.
    pub fn members_of(&self, account: AssociationId) -> impl Iterator<Item = AssociationId> {
        let all = (account, ROOT)..=(account, AssociationId(u32::MAX));
        self.memberships.range(all).map(|&(_, member)| member)
    }
}

/// Which of a partition's limits do not bind the jobs of a QOS.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "crate::is_default")])]
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct QosExemptions {
    /// The partition's `max_time`.
    pub time: bool,
    /// The partition's `max_nodes`.
    pub nodes: bool,
    /// Those limits of the partition's QOS that the job's own QOS sets too.
    pub partition_qos: bool,
}

#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "crate::is_default")])]
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Qos {
    pub name: String,
    pub description: String,
    pub priority: u32,
    pub usage_factor: UsageFactor,
    pub exemptions: QosExemptions,
    pub limits: Limits,
    /// The QOS whose jobs the jobs of this one may preempt. These lists form no cycle.
    pub preempts: BTreeSet<QosId>,
    pub preemption: PreemptionTerms,
}

/// A set of jobs whose use is added up for limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Holder {
    /// The jobs of an association and of everything below it.
    Association(AssociationId),
    /// The jobs of a QOS, and of the partitions that carry it.
    Qos(QosId),
    /// Those of them that belong to one uid.
    QosUser(QosId, u32),
    /// Those of them that belong to one account.
    QosAccount(QosId, AssociationId),
    /// The jobs that were submitted before there were accounts, and have no membership yet.
    Nobody,
}

/// All about a job that decides which limits apply to it, in one partition.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Consumer {
    pub membership: JobMembership,
    pub uid: u32,
    pub partition_qos: Option<QosId>,
}

/// The usage that fair share goes by.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct DecayedUsage {
    /// Billing-seconds. For an account, this is only the usage of its former members and accounts.
    pub seconds: f64,
    /// How much of the member's undecayed billing time is in `seconds` already.
    pub counted: i128,
}

/// Where an association stands in fair share, as of the last update.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FairShare {
    /// The decayed billing-seconds of the association and of everything below it.
    pub usage: f64,
    /// Its part of the shares of itself and its siblings.
    pub share_fraction: f64,
    /// Its part of its parent's usage.
    pub usage_fraction: f64,
    /// `share_fraction / usage_fraction`, which is infinite without usage. Of two siblings, the one with the
    /// higher value goes first, with everything below it. `None` for the root account, and for an account
    /// with [`Shares::Parent`].
    pub level: Option<f64>,
    /// For a member: its rank, from 1 for the last member, divided by the number of members.
    pub factor: Option<f64>,
}

/// The tree of accounts with their members, the QOS, and what each has used.
///
/// The root account, its member root and the QOS `normal` always exist. While there is no other association,
/// nothing is enforced. A clone shares nearly all its memory with the original, and so is cheap.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Accounts {
    /// Until the first edit, the accounts are not stored, and no load is counted.
    pub(super) is_edited: bool,
    /// The highest id of any association or QOS so far. No id is used twice.
    pub(super) last_id: u32,
    pub(super) associations: OrdMap<AssociationId, Arc<Association>>,
    /// `(parent, child)` for each association but the root account.
    pub(super) children: OrdSet<(AssociationId, AssociationId)>,
    pub(super) account_ids: OrdMap<String, AssociationId>,
    /// By login name, or by uid in decimal.
    pub(super) users: OrdMap<String, Arc<UserRecord>>,
    pub(super) qos: OrdMap<QosId, Arc<Qos>>,
    pub(super) qos_ids: OrdMap<String, QosId>,
    /// The name of the QOS of each partition that has one. This repeats the rules, because the loads are
    /// rebuilt from a checkpoint without them.
    pub(super) partition_qos: OrdMap<String, String>,
    /// What each association and QOS has been charged since its last reset. It never decays.
    pub(super) spent: OrdMap<Holder, ResourceTime>,
    pub(super) usage: Arc<BTreeMap<AssociationId, DecayedUsage>>,
    /// Computed from `usage`.
    #[serde(skip)]
    pub(super) fair_shares: Arc<BTreeMap<AssociationId, FairShare>>,
}

impl Default for Accounts {
    fn default() -> Self {
        let root = Association {
            name: ROOT_ACCOUNT.into(),
            replaces_qos: true,
            granted_qos: [NORMAL].into(),
            ..Association::default()
        };
        let member = Association {
            name: ROOT_USER.into(),
            is_member: true,
            parent: Some(ROOT),
            ..Association::default()
        };
        let mut user = UserRecord::default();
        user.defaults.account = Some(ROOT_ACCOUNT.into());
        user.memberships.insert((ROOT, ROOT_MEMBER));
        let normal = Qos {
            name: DEFAULT_QOS.into(),
            ..Qos::default()
        };
        Self {
            is_edited: false,
            last_id: ROOT_MEMBER.0,
            associations: OrdMap::unit(ROOT, Arc::new(root)).update(ROOT_MEMBER, Arc::new(member)),
            children: OrdSet::unit((ROOT, ROOT_MEMBER)),
            account_ids: OrdMap::unit(ROOT_ACCOUNT.into(), ROOT),
            users: OrdMap::unit(ROOT_USER.into(), Arc::new(user)),
            qos: OrdMap::unit(NORMAL, Arc::new(normal)),
            qos_ids: OrdMap::unit(DEFAULT_QOS.into(), NORMAL),
            partition_qos: OrdMap::new(),
            spent: OrdMap::new(),
            usage: Arc::default(),
            fair_shares: Arc::default(),
        }
    }
}

impl Accounts {
    /// Whether jobs need an account, and limits hold.
    pub fn is_enforced(&self) -> bool {
        self.associations.len() > 2
    }

    pub(crate) fn is_untouched(&self) -> bool {
        !self.is_edited
    }

    /// Whether the user's record makes the user an operator.
    pub fn has_operator(&self, user: &User) -> bool {
        (self.record_of(user)).is_some_and(|record| record.defaults.is_operator)
    }

    /// If a user has been added both by name and by uid, the record with the oldest membership counts. So a
    /// coordinator cannot hide a user's accounts by adding the other spelling.
    pub(super) fn record_of(&self, user: &User) -> Option<&UserRecord> {
        let record = match (
            self.users.get(&user.name),
            self.users.get(&user.uid.to_string()),
        ) {
            _ if user.uid == 0 => self.users.get(ROOT_USER),
            (Some(by_name), Some(by_uid)) if !Arc::ptr_eq(by_name, by_uid) => [by_name, by_uid]
                .into_iter()
                .min_by_key(|record| record.memberships.iter().map(|&(_, member)| member).min()),
            (by_name, by_uid) => by_name.or(by_uid),
        };
        record.map(Arc::as_ref)
    }

    /// The association, and then each account above it.
    pub(super) fn ancestry(
        &self,
        id: AssociationId,
    ) -> impl Iterator<Item = (AssociationId, &Association)> + Clone {
        let with_id = |id| Some((id, &**self.associations.get(&id)?));
        std::iter::successors(with_id(id), move |(_, below)| with_id(below.parent?))
    }

    pub(super) fn children_of(&self, id: AssociationId) -> impl Iterator<Item = AssociationId> {
        let all = (id, ROOT)..=(id, AssociationId(u32::MAX));
        self.children.range(all).map(|&(_, child)| child)
    }

    /// The association and everything below it, with each account before its children.
    pub(super) fn subtree(&self, id: AssociationId) -> Vec<AssociationId> {
        let (mut ids, mut next) = (vec![id], 0);
        while let Some(&parent) = ids.get(next) {
            ids.extend(self.children_of(parent));
            next += 1;
        }
        ids
    }

    pub(crate) fn account_id(&self, name: &str) -> Result<AssociationId, String> {
        (self.account_ids.get(&name.to_ascii_lowercase()).copied())
            .ok_or_else(|| format!("there is no account {name:?}; `banyan account` lists them"))
    }

    pub(super) fn qos_id(&self, name: &str) -> Result<QosId, String> {
        (self.qos_ids.get(&name.to_ascii_lowercase()).copied())
            .ok_or_else(|| format!("there is no QOS {name:?}; `banyan qos` lists them"))
    }

    /// The QOS with this id. An id is stored only while its QOS exists, except in jobs that have ended.
    pub(crate) fn qos(&self, id: QosId) -> &Qos {
        self.qos.get(&id).unwrap_or_else(|| &self.qos[&NORMAL])
    }

    /// The usage factor of a job's QOS.
    pub(crate) fn usage_factor(&self, spec: &JobSpec) -> UsageFactor {
        let membership = spec.membership();
        membership
            .map(|own| self.qos(own.qos).usage_factor)
            .unwrap_or_default()
    }

    /// Whether a partition's `max_time` does not bind the job. A local part has the time limit that its whole
    /// job was allowed.
    pub(crate) fn exempts_from_max_time(&self, spec: &JobSpec) -> bool {
        match spec.membership() {
            Some(own) => self.qos(own.qos).exemptions.time,
            None => spec.is_local_part() && self.is_enforced(),
        }
    }

    /// The name of a holder's account, user or QOS.
    pub(crate) fn owner_name(&self, holder: Holder) -> &str {
        match holder {
            Holder::Association(id) => self.associations.get(&id).map_or("", |found| &found.name),
            Holder::Qos(id) | Holder::QosUser(id, _) | Holder::QosAccount(id, _) => {
                &self.qos(id).name
            }
            Holder::Nobody => "",
        }
    }

    /// Whether any QOS may preempt another.
    pub(crate) fn has_preempting_qos(&self) -> bool {
        self.qos.values().any(|qos| !qos.preempts.is_empty())
    }

    /// Whether the member belongs to the account `name`, or to an account below it.
    pub(crate) fn is_within(&self, member: AssociationId, name: &str) -> bool {
        let mut accounts = self.ancestry(member).filter(|(_, above)| !above.is_member);
        accounts.any(|(_, above)| above.name.eq_ignore_ascii_case(name))
    }

    /// Each QOS with its priority.
    pub(crate) fn qos_priorities(&self) -> impl Iterator<Item = (QosId, u32)> {
        self.qos.iter().map(|(&id, qos)| (id, qos.priority))
    }

    /// Whether the association may use the QOS.
    pub(crate) fn grants_qos(&self, id: AssociationId, qos: QosId) -> bool {
        let decision = self.ancestry(id).find_map(|(_, level)| {
            let is_granted = level.granted_qos.contains(&qos);
            (is_granted || level.replaces_qos || level.revoked_qos.contains(&qos))
                .then_some(is_granted)
        });
        decision.unwrap_or(false)
    }

    /// Every QOS that the association may use.
    pub(super) fn granted_qos(&self, id: AssociationId) -> BTreeSet<QosId> {
        let named = self.ancestry(id).flat_map(|(_, level)| &level.granted_qos);
        BTreeSet::from_iter(named.copied().filter(|&qos| self.grants_qos(id, qos)))
    }

    /// The default QOS that the association sets or inherits.
    pub(super) fn default_qos(&self, id: AssociationId) -> Option<QosId> {
        self.ancestry(id).find_map(|(_, level)| level.default_qos)
    }

    /// The account itself, or the account of a member.
    pub(super) fn account_of(&self, id: AssociationId) -> (AssociationId, &str) {
        let account = self.ancestry(id).find(|(_, level)| !level.is_member);
        account.map_or((ROOT, ROOT_ACCOUNT), |(id, account)| (id, &account.name))
    }

    /// Names an association for a message, as in `user "ada" in account "physics"`.
    pub(super) fn describe(&self, id: AssociationId) -> String {
        let account = format!("account {:?}", self.account_of(id).1);
        match self.associations.get(&id).filter(|found| found.is_member) {
            Some(member) => match &member.partition {
                Some(name) => format!("user {:?} in {account} and partition {name:?}", member.name),
                None => format!("user {:?} in {account}", member.name),
            },
            None => account,
        }
    }

    pub(crate) fn consumer(
        &self,
        membership: JobMembership,
        uid: u32,
        partition: &str,
    ) -> Consumer {
        let name = self.partition_qos.get(partition);
        Consumer {
            membership,
            uid,
            partition_qos: name.and_then(|name| self.qos_ids.get(name)).copied(),
        }
    }

    /// The consumer's QOS and its partition's, in the order in which their limits take precedence.
    pub(super) fn qos_in_order(&self, consumer: Consumer) -> impl Iterator<Item = QosId> + use<> {
        let own = consumer.membership.qos;
        let order = match consumer.partition_qos.filter(|&other| other != own) {
            Some(other) if !self.qos(own).exemptions.partition_qos => [Some(other), Some(own)],
            other => [Some(own), other],
        };
        order.into_iter().flatten()
    }

    /// Every holder that the consumer's jobs count for.
    pub(super) fn holders(&self, consumer: Consumer) -> impl Iterator<Item = Holder> {
        let member = consumer.membership.association;
        let (account, _) = self.account_of(member);
        let of_qos = self.qos_in_order(consumer).flat_map(move |qos| {
            let user = Holder::QosUser(qos, consumer.uid);
            [Holder::Qos(qos), user, Holder::QosAccount(qos, account)]
        });
        (self.ancestry(member).map(|(id, _)| Holder::Association(id))).chain(of_qos)
    }
}
