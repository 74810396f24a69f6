//! The value of each key in a line of a listing.

use banyan_sched::{AssociationInfo, QosInfo, UserDefaults};

use super::keys::Meaning;
use super::settings::EXEMPTION_FLAGS;
use crate::accounts::{shares_text, user_of};
use crate::slurm::CLUSTER_NAME;
use crate::slurm::queries::accounts::Accounts;
use crate::slurm::queries::values;

/// What one line describes. A key of something that the line lacks has no value.
#[derive(Clone, Copy)]
pub struct Row<'a> {
    /// Everything.
    pub accounts: &'a Accounts,
    /// An association, for its limits and shares.
    pub association: Option<&'a AssociationInfo>,
    /// An account, for its name and texts.
    pub account: Option<&'a AssociationInfo>,
    /// A user.
    pub user: Option<&'a (String, UserDefaults)>,
    /// A QOS.
    pub qos: Option<&'a QosInfo>,
    /// The name and the id of a trackable resource.
    pub tres: Option<(&'a str, u32)>,
    /// Whether what the association inherits is shown too.
    pub inherits: bool,
}

impl<'a> Row<'a> {
    /// A row that describes nothing.
    pub fn empty(accounts: &'a Accounts) -> Self {
        Self {
            accounts,
            association: None,
            account: None,
            user: None,
            qos: None,
            tres: None,
            inherits: true,
        }
    }

    /// The row of an association, with its account and its user.
    pub fn of_association(accounts: &'a Accounts, association: &'a AssociationInfo) -> Self {
        Self {
            association: Some(association),
            account: accounts.tree.account(&association.account),
            user: association.user.as_ref(),
            ..Self::empty(accounts)
        }
    }

    /// The row of a QOS.
    pub fn of_qos(accounts: &'a Accounts, qos: &'a QosInfo) -> Self {
        Self {
            qos: Some(qos),
            ..Self::empty(accounts)
        }
    }

    /// The value of a key.
    pub fn value(&self, meaning: Meaning) -> Option<String> {
        match (meaning, self.qos, self.tres) {
            (Meaning::Lacking, ..) => Some(String::new()),
            (_, Some(qos), _) => qos_value(qos, meaning),
            (Meaning::Id, _, Some((_, id))) => Some(id.to_string()),
            (Meaning::Type, _, Some((name, _))) => name.split('/').next().map(String::from),
            (Meaning::Name, _, Some((name, _))) => name.split('/').nth(1).map(String::from),
            (Meaning::Account, ..) => Some(self.account?.account.clone()),
            (Meaning::AdminLevel, ..) => Some(admin_level(self.user?).into()),
            (Meaning::Cluster, ..) => self.association.map(|_| CLUSTER_NAME.into()),
            (Meaning::DefaultAccount, ..) => self.user?.1.account.clone(),
            (Meaning::DefaultWckey | Meaning::Wckeys, ..) => self.user?.1.wckey.clone(),
            (Meaning::Description, ..) => Some(self.account?.description.clone()),
            (Meaning::Organization, ..) => Some(self.account?.organization.clone()),
            (Meaning::User, ..) => Some(self.user?.0.clone()),
            _ => self.association_value(self.association?, meaning),
        }
    }

    fn association_value(&self, own: &AssociationInfo, meaning: Meaning) -> Option<String> {
        Some(match meaning {
            Meaning::DefaultQos => {
                (own.default_qos.clone()).filter(|_| self.inherits || own.sets_default_qos)?
            }
            Meaning::Id => own.id.0.to_string(),
            Meaning::Limit(form) | Meaning::QosLimit(form) => form.format(|limit| {
                let inherited = own.inherited_limits.get(limit).filter(|_| self.inherits);
                own.limits.get(limit).or(inherited)
            }),
            Meaning::Parent if user_of(own).is_none() => {
                self.accounts.tree.parent(own)?.account.clone()
            }
            Meaning::ParentId => own.parent?.0.to_string(),
            Meaning::Partition => own.partition.clone()?,
            Meaning::Qos if self.inherits => own.qos.join(","),
            Meaning::Qos => own_qos(self.accounts, own),
            Meaning::Shares => shares_text(own.shares),
            _ => return None,
        })
    }
}

fn qos_value(qos: &QosInfo, meaning: Meaning) -> Option<String> {
    Some(match meaning {
        Meaning::Description => qos.description.clone(),
        Meaning::Flags => {
            let exemptions = qos.exemptions;
            let flags = EXEMPTION_FLAGS.into_iter().zip([
                exemptions.nodes,
                exemptions.time,
                exemptions.partition_qos,
            ]);
            let mut flags =
                Vec::from_iter(flags.filter_map(|(flag, is_set)| is_set.then_some(flag)));
            flags.sort_unstable();
            flags.join(",")
        }
        Meaning::Id => qos.id.0.to_string(),
        Meaning::Limit(form) | Meaning::QosLimit(form) => {
            form.format(|limit| qos.limits.get(limit))
        }
        Meaning::Name => qos.name.clone(),
        Meaning::GraceTime => values::duration(qos.preemption.grace.unwrap_or_default()),
        Meaning::Preempt => {
            let mut names = qos.preempts.clone();
            names.sort_unstable();
            names.join(",")
        }
        Meaning::PreemptExemptTime => values::duration(qos.preemption.exempt_time?),
        Meaning::PreemptMode => qos
            .preemption
            .mode
            .map_or("cluster", |mode| mode.name())
            .into(),
        Meaning::Priority => qos.priority.to_string(),
        Meaning::UsageFactor => format!("{:.6}", f64::from(qos.usage_factor.thousandths) / 1000.0),
        _ => return None,
    })
}

fn admin_level((name, defaults): &(String, UserDefaults)) -> &'static str {
    match defaults.is_operator {
        _ if name == "root" => "Administrator",
        true => "Operator",
        false => "None",
    }
}

/// The association's own list of QOS, or else its changes to its parent's list, as in `+high,-low`.
fn own_qos(accounts: &Accounts, own: &AssociationInfo) -> String {
    let revoked = match (own.replaces_qos, accounts.tree.parent(own)) {
        // Slurm reads an empty list as the parent's.
        (true, Some(parent)) if own.granted_qos.is_empty() => &parent.qos,
        (true, _) => return own.granted_qos.join(","),
        (false, _) => &own.revoked_qos,
    };
    let granted = own.granted_qos.iter().map(|name| format!("+{name}"));
    Vec::from_iter(granted.chain(revoked.iter().map(|name| format!("-{name}")))).join(",")
}
