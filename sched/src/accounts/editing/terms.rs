//! Edits the QOS, and the shares, limits and QOS lists of associations.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::{Draft, check_account_name, set_text};
use crate::accounts::edits::{IfExists, QosChange, QosUpdate, TermsUpdate};
use crate::accounts::model::{Association, Holder, NORMAL, Qos, ROOT};
use crate::{AssociationId, Limit, Limits, MAX_LIMIT_VALUE, QosId, UsageFactor};

const MAX_QOS: usize = 1024;
/// The most limits of one association or QOS.
const MAX_LIMITS: usize = 48;
/// The most QOS that one association grants or revokes.
const MAX_QOS_CHANGES: usize = 128;

impl Draft<'_> {
    pub(super) fn update_terms(
        &mut self,
        id: AssociationId,
        terms: &TermsUpdate,
    ) -> Result<(), String> {
        let mut new = Association::clone(&self.accounts.associations[&id]);
        new.shares = terms.shares.unwrap_or(new.shares);
        update_limits(
            &mut new.limits,
            &terms.limits,
            Limit::is_for_association,
            "only a QOS",
        )?;
        self.needs_recount |= terms
            .limits
            .iter()
            .any(|(limit, _)| limit.counts_distinct_nodes());
        for change in &terms.qos {
            match change {
                QosChange::Inherit | QosChange::Clear => {
                    let is_inherited = *change == QosChange::Inherit;
                    new.replaces_qos = !is_inherited || id == ROOT;
                    new.granted_qos =
                        BTreeSet::from_iter((is_inherited && id == ROOT).then_some(NORMAL));
                    new.revoked_qos.clear();
                }
                QosChange::Grant(name) => {
                    let qos = self.accounts.qos_id(name)?;
                    new.revoked_qos.remove(&qos);
                    new.granted_qos.insert(qos);
                }
                QosChange::Revoke(name) => {
                    let qos = self.accounts.qos_id(name)?;
                    new.granted_qos.remove(&qos);
                    new.revoked_qos.extend((!new.replaces_qos).then_some(qos));
                }
            }
        }
        if new.granted_qos.len() + new.revoked_qos.len() > MAX_QOS_CHANGES {
            return Err(format!(
                "an account or a member names at most {MAX_QOS_CHANGES} QOS"
            ));
        }
        if let Some(name) = &terms.default_qos {
            new.default_qos = (!name.is_empty())
                .then(|| self.accounts.qos_id(name))
                .transpose()?;
        }
        let default_qos = new.default_qos;
        self.accounts.associations.insert(id, Arc::new(new));
        match default_qos.filter(|&qos| !self.accounts.grants_qos(id, qos)) {
            Some(qos) if terms.default_qos.is_some() || !terms.qos.is_empty() => Err(format!(
                "{} could not use its default QOS {:?}; grant that QOS, or choose another default",
                self.accounts.describe(id),
                self.accounts.qos(qos).name
            )),
            _ => Ok(()),
        }
    }

    pub(super) fn update_qos(
        &mut self,
        name: &str,
        if_exists: IfExists,
        update: &QosUpdate,
    ) -> Result<(), String> {
        let (id, mut qos) = match (self.accounts.qos_id(name), if_exists) {
            (Ok(_), IfExists::Refuse) => return Err(format!("there is a QOS {name:?} already")),
            (Err(unknown), IfExists::Required) => return Err(unknown),
            (Ok(id), _) => (id, self.accounts.qos(id).clone()),
            _ if self.accounts.qos.len() >= MAX_QOS => {
                return Err(format!("there are at most {MAX_QOS} QOS"));
            }
            (Err(_), _) => {
                let name = check_account_name(name)?.to_ascii_lowercase();
                (
                    QosId(self.accounts.next_id()?),
                    Qos {
                        name,
                        ..Qos::default()
                    },
                )
            }
        };
        set_text(&mut qos.description, &update.description)?;
        qos.priority = update.priority.unwrap_or(qos.priority);
        qos.usage_factor = update.usage_factor.unwrap_or(qos.usage_factor);
        if qos.usage_factor.thousandths > UsageFactor::MAX.thousandths {
            return Err(format!(
                "a usage factor is at most {}",
                UsageFactor::MAX.thousandths / 1000
            ));
        }
        let exemptions = &mut qos.exemptions;
        exemptions.time = update.exempts_time.unwrap_or(exemptions.time);
        exemptions.nodes = update.exempts_nodes.unwrap_or(exemptions.nodes);
        exemptions.partition_qos = update
            .exempts_partition_qos
            .unwrap_or(exemptions.partition_qos);
        update_limits(
            &mut qos.limits,
            &update.limits,
            Limit::is_for_qos,
            "only an account or a member",
        )?;
        let terms = &mut qos.preemption;
        terms.mode = update.preempt_mode.unwrap_or(terms.mode);
        terms.grace = update.preempt_grace.unwrap_or(terms.grace);
        terms.exempt_time = update.preempt_exempt_time.unwrap_or(terms.exempt_time);
        terms.check()?;
        self.update_preempts(id, &mut qos, &update.preempts)?;
        self.accounts.qos_ids.insert(qos.name.clone(), id);
        self.accounts.qos.insert(id, Arc::new(qos));
        self.needs_recount = true;
        Ok(())
    }

    /// Changes which QOS the QOS `id` may preempt. Refuses a cycle, in which jobs would preempt each other for
    /// ever.
    fn update_preempts(
        &self,
        id: QosId,
        qos: &mut Qos,
        changes: &[QosChange],
    ) -> Result<(), String> {
        for change in changes {
            match change {
                QosChange::Inherit | QosChange::Clear => qos.preempts.clear(),
                QosChange::Grant(name) if name.eq_ignore_ascii_case(&qos.name) => {
                    _ = qos.preempts.insert(id)
                }
                QosChange::Grant(name) => _ = qos.preempts.insert(self.accounts.qos_id(name)?),
                QosChange::Revoke(name) => _ = qos.preempts.remove(&self.accounts.qos_id(name)?),
            }
        }
        if qos.preempts.len() > MAX_QOS_CHANGES {
            return Err(format!("a QOS preempts at most {MAX_QOS_CHANGES} others"));
        }
        let mut paths = Vec::from_iter(
            qos.preempts
                .iter()
                .map(|&victim| (victim, qos.name.clone())),
        );
        let mut seen = BTreeSet::new();
        while let Some((victim, path)) = paths.pop().filter(|_| !changes.is_empty()) {
            if victim == id {
                return Err(format!(
                    "preemption would go round in a cycle: {path} preempts {}",
                    qos.name
                ));
            } else if seen.insert(victim) {
                let Qos { name, preempts, .. } = self.accounts.qos(victim);
                paths.extend(
                    preempts
                        .iter()
                        .map(|&next| (next, format!("{path} preempts {name}"))),
                );
            }
        }
        Ok(())
    }

    pub(super) fn remove_qos(&mut self, name: &str) -> Result<(), String> {
        let id = self.accounts.qos_id(name)?;
        let mut partitions = self.context.rules.partitions.iter();
        let mut associations = self.accounts.associations.iter();
        if id == NORMAL {
            return Err(format!("QOS {name:?} cannot be removed"));
        } else if let Some(partition) = partitions.find(|partition| {
            (partition.accounting.qos.as_ref()).is_some_and(|qos| qos.eq_ignore_ascii_case(name))
        }) {
            return Err(format!(
                "partition {:?} carries QOS {name:?}",
                partition.name
            ));
        } else if let Some((&owner, _)) =
            associations.find(|(_, other)| other.default_qos == Some(id))
        {
            return Err(format!(
                "QOS {name:?} is the default of {}",
                self.accounts.describe(owner)
            ));
        }
        self.check_has_no_jobs(Holder::Qos(id))?;
        for (&other, association) in &self.accounts.associations.clone() {
            if association.granted_qos.contains(&id) || association.revoked_qos.contains(&id) {
                let association = self.accounts.association_mut(other);
                association.granted_qos.remove(&id);
                association.revoked_qos.remove(&id);
            }
        }
        for (other, mut qos) in self.accounts.qos.clone() {
            if qos.preempts.contains(&id) {
                Arc::make_mut(&mut qos).preempts.remove(&id);
                self.accounts.qos.insert(other, qos);
            }
        }
        self.accounts.spent.remove(&Holder::Qos(id));
        self.accounts.qos_ids.remove(&name.to_ascii_lowercase());
        self.accounts.qos.remove(&id);
        Ok(())
    }
}

/// `others` says who could have a limit that `is_allowed` rejects.
fn update_limits(
    limits: &mut Limits,
    changes: &[(Limit, Option<u64>)],
    is_allowed: fn(Limit) -> bool,
    others: &str,
) -> Result<(), String> {
    for &(limit, value) in changes {
        if !limit.is_for_association() && !limit.is_for_qos() {
            return Err(format!("there is no limit {limit}"));
        } else if !is_allowed(limit) {
            return Err(format!("{others} can have the limit {limit}"));
        } else if value > Some(MAX_LIMIT_VALUE) {
            return Err(format!("the value of {limit} is too large"));
        }
        limits.set(limit, value);
    }
    match limits.iter().len() {
        ..=MAX_LIMITS => Ok(()),
        _ => Err(format!(
            "an account, a member or a QOS has at most {MAX_LIMITS} limits"
        )),
    }
}
