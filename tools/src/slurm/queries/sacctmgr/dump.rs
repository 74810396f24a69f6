//! `sacctmgr dump`.

use std::collections::BTreeMap;

use banyan_sched::{AssociationInfo, Limits, QosInfo, Shares};

use super::Word;
use super::dump_lines::quoted;
use super::keys::{Key, Meaning};
use super::limits::is_exact;
use super::rows::Row;
use super::settings::SHARES_OF_PARENT;
use crate::accounts::user_of;
use crate::console;
use crate::failure::{Context, Outcome};
use crate::slurm::queries::accounts::Accounts;
use crate::slurm::queries::syntax::{complain, keyword};

/// The keys of an association's limits, in Slurm's order.
const ASSOCIATION_LIMITS: &str = "GrpTRESMins GrpTRESRunMins GrpTRES GrpJobs GrpSubmitJobs GrpWall MaxTRESMinsPerJob \
    MaxTRESRunMins MaxTRESPerJob MaxTRESPerNode MaxJobs MaxSubmitJobs MaxWallDurationPerJob";
/// The keys of a QOS's limits, in Slurm's order.
const QOS_LIMITS: &str = "GrpJobs GrpSubmitJobs GrpTRES GrpTRESMins GrpTRESRunMins GrpWall MaxJobsPA MaxJobsPU \
    MaxSubmitJobsPA MaxSubmitJobsPU MaxTRESMinsPerJob MaxTRESPerAccount MaxTRESPerJob MaxTRESPerNode MaxTRESPerUser \
    MaxTRESRunMinsPerAccount MaxTRESRunMinsPerUser MaxWallDurationPerJob MinTRESPerJob";

/// A dump that is being written.
struct Dump<'a> {
    accounts: &'a Accounts,
    text: String,
    /// For each user, the accounts that the user coordinates directly.
    coordinated: BTreeMap<&'a str, Vec<&'a str>>,
    association_limits: Vec<(&'static str, Meaning)>,
    qos_limits: Vec<(&'static str, Meaning)>,
    /// What Slurm's keys cannot express, and what the dump has instead.
    omissions: Vec<String>,
}

/// Writes all accounts, users and QOS to a file. The dump has the name of the cluster that `words` give, so
/// that a Slurm of that name can load it.
pub fn dump(words: &[Word], accounts: &Accounts) -> Outcome {
    let (mut cluster, mut path) = (None, None);
    for word in words {
        match keyword(word.key, &[("", 0), ("Cluster", 1), ("File", 1)]) {
            Some("File") => path = Some(word.value.to_owned()),
            Some(_) if cluster.is_none() => cluster = Some(word.value),
            _ => return Err(complain(&format!(" Unknown option: {}", word.text))),
        }
    }
    let cluster = cluster.ok_or_else(|| complain(" We need a cluster to dump."))?;
    let mut dump = Dump::new(accounts);
    dump.push_all(cluster);
    let default = format!("./{cluster}.cfg");
    if path.is_none() {
        console::print(format!(
            " No filename given, using {}.\n",
            console::escape(&default)
        ))?;
    }
    for omission in &dump.omissions {
        console::warn(&format!("Slurm's syntax cannot express {omission}"));
    }
    let path = path.unwrap_or(default);
    std::fs::write(&path, dump.text).cannot(format!("write {path}"))
}

impl<'a> Dump<'a> {
    fn new(accounts: &'a Accounts) -> Self {
        let keys = |names: &'static str| {
            let with_meaning = |name| Some((name, Key::find(name, |_| true)?.meaning));
            Vec::from_iter(names.split(' ').filter_map(with_meaning))
        };
        let (mut coordinated, mut omissions) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
        for AssociationInfo {
            account,
            coordinators,
            ..
        } in &accounts.tree.associations
        {
            for user in coordinators {
                coordinated.entry(&**user).or_default().push(&**account);
                if accounts.tree.memberships(user).next().is_none() {
                    omissions.push(format!(
                        "that {user:?} coordinates {account:?} without being in any account, so the dump lacks it"
                    ));
                }
            }
        }
        coordinated
            .values_mut()
            .for_each(|names| names.sort_unstable());
        Self {
            accounts,
            text: String::new(),
            coordinated,
            association_limits: keys(ASSOCIATION_LIMITS),
            qos_limits: keys(QOS_LIMITS),
            omissions,
        }
    }

    fn push_all(&mut self, cluster: &str) {
        let accounts = self.accounts;
        accounts.qos.iter().for_each(|qos| self.push_qos(qos));
        if let Some(root) = accounts.tree.associations.first() {
            self.text += &format!("Cluster - {}", quoted(cluster));
            self.push_terms(root);
        }
        for parent in &accounts.tree.associations {
            let mut children = accounts.tree.children(parent.id).peekable();
            if children.peek().is_some() {
                self.text += &format!("Parent - {}\n", quoted(&parent.account));
                children.for_each(|child| self.push_association(child));
            }
        }
    }

    fn push_qos(&mut self, qos: &QosInfo) {
        let row = Row::of_qos(self.accounts, qos);
        self.text += &format!("QOS - {}", quoted(&qos.name));
        self.push_text("Description", row.value(Meaning::Description));
        self.push_text("Flags", row.value(Meaning::Flags));
        self.push_limits(&qos.limits, true, &format!("QOS {:?}", qos.name));
        if let Some(grace) = qos.preemption.grace {
            self.text += &format!(":GraceTime={}", grace.as_secs());
        }
        self.push_text("Preempt", row.value(Meaning::Preempt));
        self.push_text("PreemptExemptTime", row.value(Meaning::PreemptExemptTime));
        self.push_text(
            "PreemptMode",
            qos.preemption.mode.and(row.value(Meaning::PreemptMode)),
        );
        if qos.priority != 0 {
            self.text += &format!(":Priority={}", qos.priority);
        }
        if qos.usage_factor != Default::default() {
            self.text += &format!(
                ":UsageFactor={}",
                row.value(Meaning::UsageFactor).unwrap_or_default()
            );
        }
        self.text.push('\n');
    }

    fn push_association(&mut self, own: &AssociationInfo) {
        let row = Row::of_association(self.accounts, own);
        if let Some(user) = user_of(own) {
            self.text += &format!("User - {}", quoted(user));
            self.push_text("Partition", own.partition.clone());
            self.push_text("DefaultAccount", row.value(Meaning::DefaultAccount));
            self.push_text("DefaultWCKey", row.value(Meaning::DefaultWckey));
            self.push_text(
                "AdminLevel",
                row.value(Meaning::AdminLevel)
                    .filter(|level| level != "None"),
            );
            // A user may have thousands of memberships and coordinate as many accounts, so only a short list
            // is repeated on each line as Slurm does.
            let is_repeated = self
                .coordinated
                .get(user)
                .is_some_and(|names| names.len() <= 16);
            let names = match is_repeated {
                true => self.coordinated.get(user).cloned(),
                false => self.coordinated.remove(user),
            };
            self.push_text("Coordinator", names.map(|names| names.join(",")));
            self.push_text("WCKeys", row.value(Meaning::Wckeys));
        } else {
            self.text += &format!("Account - {}", quoted(&own.account));
            self.push_text("Description", row.value(Meaning::Description));
            self.push_text("Organization", row.value(Meaning::Organization));
        }
        self.push_terms(own);
    }

    /// Ends the line with what accounts and members both have.
    fn push_terms(&mut self, own: &AssociationInfo) {
        let mut row = Row::of_association(self.accounts, own);
        row.inherits = false;
        self.push_text("DefaultQOS", row.value(Meaning::DefaultQos));
        let shares = match own.shares {
            Shares::Own(count) => count,
            Shares::Parent => SHARES_OF_PARENT,
        };
        self.text += &format!(":Fairshare={shares}");
        let user = user_of(own).map(|user| format!("user {user:?} in "));
        self.push_limits(
            &own.limits,
            false,
            &format!("{}account {:?}", user.unwrap_or_default(), own.account),
        );
        self.push_text("QOS", row.value(Meaning::Qos));
        self.text.push('\n');
    }

    fn push_text(&mut self, key: &str, value: Option<String>) {
        if let Some(value) = value.filter(|value| !value.is_empty()) {
            self.text += &format!(":{key}={}", quoted(&value));
        }
    }

    fn push_limits(&mut self, limits: &Limits, is_of_qos: bool, owner: &str) {
        let mut left = limits.clone();
        let keys = if is_of_qos {
            &self.qos_limits
        } else {
            &self.association_limits
        };
        for &(name, meaning) in keys.iter().filter(|_| limits.iter().len() > 0) {
            if let Meaning::Limit(form) | Meaning::QosLimit(form) = meaning
                && let value = form.format_for_dump(|limit| limits.get(limit))
                && !value.is_empty()
            {
                self.text += &format!(":{name}={value}");
                form.limits()
                    .into_iter()
                    .for_each(|(limit, _)| left.set(limit, None));
            }
        }
        for (limit, value) in limits.iter() {
            if left.get(limit).is_some() {
                (self.omissions).push(format!(
                    "the limit {limit} of {owner}, so the dump lacks it"
                ));
            } else if !is_exact(limit, value) {
                (self.omissions).push(format!("the seconds in the limit {limit} of {owner}, so the dump rounds it up to whole minutes"));
            }
        }
    }
}
