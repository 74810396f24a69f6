//! Chooses the association and the QOS of a new job.

use super::model::{Accounts, NORMAL, UserRecord};
use crate::{AssociationId, JobMembership, JobSpec, Labels, User};

/// A message lists at most this many of a user's accounts.
const MAX_LISTED_ACCOUNTS: usize = 8;

impl Accounts {
    /// The membership of a user's job in a partition. `account` and `qos` are the names that the job gives.
    /// Whether the member may use the QOS is not checked here.
    pub(crate) fn membership(
        &self,
        user: &User,
        account: Option<&str>,
        qos: Option<&str>,
        partition: &str,
    ) -> Result<JobMembership, String> {
        let name = &user.name;
        let record = (self.record_of(user))
            .ok_or_else(|| format!("user {name:?} has no account; ask an operator for one"))?;
        let accounts = || record.memberships.iter().map(|&(account, _)| account);
        let account = match account.or(record.defaults.account.as_deref()) {
            Some(account) => self.account_id(account)?,
            None => (accounts()
                .next()
                .filter(|&first| accounts().next_back() == Some(first)))
            .ok_or_else(|| {
                let choice = self.list_accounts(record);
                format!("user {name:?} has no default account; give -A with one of: {choice}")
            })?,
        };
        let is_for = |wanted: Option<&str>| {
            let mut members = record.members_of(account);
            members.find(|id| self.associations[id].partition.as_deref() == wanted)
        };
        let association = is_for(Some(partition))
            .or_else(|| is_for(None))
            .ok_or_else(|| {
                let refusal = format!("user {name:?} is no member of {}", self.describe(account));
                match record.members_of(account).next() {
                    Some(_) => format!("{refusal} in partition {partition:?}"),
                    None => format!("{refusal}; choose one of: {}", self.list_accounts(record)),
                }
            })?;
        let qos = match qos {
            Some(name) => self.qos_id(name)?,
            None => self.default_qos(association).unwrap_or_else(|| {
                let granted = self.granted_qos(association);
                (granted.first().copied().filter(|_| granted.len() == 1)).unwrap_or(NORMAL)
            }),
        };
        Ok(JobMembership { association, qos })
    }

    /// Why a job from before the first account has no membership, if its user or its labels are the cause.
    pub fn missing_membership(&self, spec: &JobSpec, user: &User) -> Option<String> {
        let (account, qos) = (spec.labels.account.as_deref(), spec.labels.qos.as_deref());
        self.membership(user, account, qos, spec.partitions.first()?)
            .err()
    }

    /// Writes the names of a membership into a job's labels, and the user's workload key if the job has none.
    pub(crate) fn fill_labels(&self, labels: &mut Labels, user: &User, membership: JobMembership) {
        labels.account = Some(self.account_of(membership.association).1.into());
        labels.qos = Some(self.qos(membership.qos).name.clone());
        if labels.wckey.is_none() {
            labels.wckey = (self.record_of(user)).and_then(|record| record.defaults.wckey.clone());
        }
    }

    fn list_accounts(&self, record: &UserRecord) -> String {
        let mut ids = Vec::from_iter(record.memberships.iter().map(|&(account, _)| account));
        ids.dedup();
        let quoted = |&id: &AssociationId| format!("{:?}", self.account_of(id).1);
        let mut names = Vec::from_iter(ids.iter().take(MAX_LISTED_ACCOUNTS).map(quoted));
        names.extend((ids.len() > MAX_LISTED_ACCOUNTS).then(|| "...".to_owned()));
        names.join(", ")
    }
}
