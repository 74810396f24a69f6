//! `sacctmgr load`. A dump adds to what there is, and changes only the settings that it names. With `clean` it
//! replaces everything, but whatever stays keeps its usage and its jobs.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;

use banyan_sched::{
    AccountEdit, AssociationInfo, DEFAULT_QOS, IfExists, Limit, Limits, MAX_ASSOCIATIONS,
    MAX_PARTITIONS, Measure, MemberName, QosChange, QosUpdate, ROOT_ACCOUNT, Rules, Scope,
    TermsUpdate, count,
};

use super::dump_lines::{self, Line};
use super::keys::{Key, Meaning};
use super::plan::member_name;
use super::settings::Settings;
use super::{Entity, Plan, Word, delete};
use crate::failure::{Context, Failure, Outcome};
use crate::slurm::queries::accounts::Accounts;
use crate::slurm::queries::syntax::{complain, keyword, report_error};

/// The size of the largest dump.
const MAX_BYTES: u64 = 64 << 20;
/// The most lines that say something. Each account may have a line `Parent` too.
const MAX_LINES: usize = 3 * MAX_ASSOCIATIONS;
/// The most bad lines that are reported, and the most bad keys of one line.
const MAX_REPORTED_FAULTS: usize = 50;

const NO_DECAY: &str = "GrpTRESMins and GrpWall are budgets that never decay here, though by default they do in \
    Slurm; renew one with `modify ... set RawUsage=0`";

/// A member's user, account and partition.
type MemberKey = (String, String, Option<String>);

/// The edits of the lines so far.
struct Loader<'a> {
    accounts: &'a Accounts,
    is_clean: bool,
    cleans_qos: bool,
    /// With `clean`: the members that there are.
    old_members: BTreeMap<MemberKey, &'a AssociationInfo>,
    /// The account of the last line `Parent`.
    parent: Option<String>,
    has_cluster: bool,
    /// See [`Plan::admin_level_line`].
    admin_level_line: Option<usize>,
    /// Each edit with the number of its line.
    edits: Vec<(usize, AccountEdit)>,
    /// The edits of whom each QOS preempts. They may name the QOS of later lines.
    preempt_edits: Vec<(usize, AccountEdit)>,
    notices: BTreeSet<&'static str>,
    qos: BTreeSet<String>,
    /// Each QOS that an association has, with the first line that names it.
    used_qos: BTreeMap<String, usize>,
    /// Each partition that a new member is for, with the first line that names it.
    used_partitions: BTreeMap<String, usize>,
    account_names: BTreeSet<String>,
    members: BTreeSet<MemberKey>,
    /// What the lines of each user say about all of the user's accounts, and the first line that does.
    users: BTreeMap<String, (usize, Settings)>,
    /// The line of each `(account, user)`.
    coordinators: BTreeMap<(String, String), usize>,
}

/// Plans to load the dump that `words` name.
pub fn load(words: &[Word], accounts: &Accounts, rules: &Rules) -> Outcome<Plan> {
    let (mut path, mut cleaned) = (None, None);
    for word in words {
        match keyword(
            word.key,
            &[("", 0), ("File", 1), ("Cluster", 3), ("Clean", 3)],
        ) {
            Some("") if word.keyword(&[("Clean", 3)]).is_some() => cleaned = Some(Vec::new()),
            Some("Clean") => cleaned = Some(word.items().collect()),
            Some("Cluster") => {}
            Some(_) if path.is_none() => path = Some(word.value),
            _ => return Err(complain(&format!(" Unknown option: {}", word.text))),
        }
    }
    let entities = cleaned.iter().flatten().map(|word| Entity::parse(word));
    let cleans_qos = entities
        .collect::<Outcome<Vec<_>>>()?
        .contains(&Entity::Qos);
    let path = path.ok_or_else(|| complain(" No filename given, specify one with file=''"))?;
    let mut loader = Loader::new(accounts, cleaned.is_some(), cleans_qos);
    let mut faults = loader.read(&read_text(path)?);
    faults.splice(..0, loader.unknown_partitions(rules));
    for (number, fault) in faults.iter().take(MAX_REPORTED_FAULTS) {
        report_error(&format!("line {number}: {fault}"));
    }
    if !faults.is_empty() {
        let lines = count(faults.len() as u64, "bad line");
        return Err(Failure::new(format!(
            "{path} has {lines}; nothing was changed"
        )));
    } else if !loader.has_cluster && (loader.is_clean || loader.edits.is_empty()) {
        return Err(Failure::new(format!(
            "{path} has no line Cluster; nothing was changed"
        )));
    }
    Ok(loader.into_plan())
}

fn read_text(path: &str) -> Outcome<String> {
    let mut bytes = Vec::new();
    let read = |file: std::fs::File| file.take(MAX_BYTES + 1).read_to_end(&mut bytes);
    if (std::fs::File::open(path).and_then(read)).cannot(format!("read {path}"))? as u64 > MAX_BYTES
    {
        return Err(Failure::new(format!(
            "{path} is larger than {} MiB",
            MAX_BYTES >> 20
        )));
    }
    String::from_utf8(bytes).map_err(|error| {
        let valid = &error.as_bytes()[..error.utf8_error().valid_up_to()];
        let number = valid.split(|&byte| byte == b'\n').count();
        Failure::new(format!(
            "line {number}: the text is not UTF-8; convert {path} with iconv"
        ))
    })
}

fn member_key(name: MemberName) -> MemberKey {
    (name.user, name.account, name.partition)
}

/// The changes that remove all of these limits.
fn removals(limits: &Limits) -> Vec<(Limit, Option<u64>)> {
    limits.iter().map(|(limit, _)| (limit, None)).collect()
}

impl<'a> Loader<'a> {
    fn new(accounts: &'a Accounts, is_clean: bool, cleans_qos: bool) -> Self {
        let members =
            (accounts.tree.associations.iter()).filter(|own| is_clean && own.user.is_some());
        Self {
            accounts,
            is_clean,
            cleans_qos,
            old_members: members
                .map(|member| (member_key(member_name(member)), member))
                .collect(),
            parent: None,
            has_cluster: false,
            admin_level_line: None,
            edits: Vec::new(),
            preempt_edits: Vec::new(),
            notices: BTreeSet::new(),
            qos: BTreeSet::new(),
            used_qos: BTreeMap::new(),
            used_partitions: BTreeMap::new(),
            account_names: BTreeSet::new(),
            members: BTreeSet::new(),
            users: BTreeMap::new(),
            coordinators: BTreeMap::new(),
        }
    }

    /// Reads all lines, and returns the number and the fault of each bad one.
    fn read(&mut self, text: &str) -> Vec<(usize, String)> {
        let mut faults = Vec::new();
        for (index, (number, line)) in dump_lines::parse(text).enumerate() {
            if index == MAX_LINES || self.coordinators.len() > MAX_ASSOCIATIONS {
                faults.push((number, "the dump has more than an instance can hold".into()));
                break;
            }
            let result = line.and_then(|line| self.add_line(number, &line));
            faults.extend(result.err().map(|fault| (number, fault)));
        }
        // Made up here, such a QOS would lack the limits that it has in Slurm.
        let is_missing = |name: &str| {
            let stays = !self.cleans_qos || name == DEFAULT_QOS;
            !(self.qos.contains(name) || (stays && self.accounts.find_qos(name).is_some()))
        };
        let missing = Vec::from_iter(self.used_qos.iter().filter(|(name, _)| is_missing(name)));
        if let Some(&number) = missing.iter().map(|&(_, number)| number).min() {
            let names = Vec::from_iter(missing.iter().map(|(name, _)| name.as_str())).join(",");
            let fault = format!(
                "the dump uses QOS that it does not define; give it a line `QOS - NAME` for each, or first run \
                 `sacctmgr add qos {names}` and set their limits"
            );
            faults.insert(0, (number, fault));
        }
        faults
    }

    /// One fault that names all partitions that the instance lacks, at the first line that has one.
    fn unknown_partitions(&self, rules: &Rules) -> Option<(usize, String)> {
        let unknown = (self.used_partitions.iter())
            .filter(|(name, _)| rules.require_partition(name).is_err());
        let number = unknown.clone().map(|(_, &number)| number).min()?;
        let names = unknown
            .take(MAX_PARTITIONS)
            .map(|(name, _)| format!("{name:?}"));
        let names = Vec::from_iter(names).join(", ");
        Some((
            number,
            format!("there is no partition {names}; configure the partitions first"),
        ))
    }

    fn add_line(&mut self, number: usize, line: &Line) -> Result<(), String> {
        let mut words = line.words.iter().map(|text| Word::parse(text));
        let name = words.next().filter(|word| word.key.is_empty());
        let name = name
            .ok_or("the name is missing, or no colon follows it")?
            .value;
        // As in Slurm, a blank value sets nothing. A user without a default account has `(null)`.
        let words = Vec::from_iter(words.filter(|word| !["", "(null)"].contains(&word.value)));
        let lower_name = name.to_ascii_lowercase();
        match line.title {
            "QOS" => self.add_qos(number, lower_name, &words),
            "Cluster" if std::mem::replace(&mut self.has_cluster, true) => {
                Err("a dump is of one cluster, and this is the second".into())
            }
            "Cluster" => self.add_account(number, ROOT_ACCOUNT.into(), Entity::Cluster, &words),
            "Account" => self.add_account(number, lower_name, Entity::Account, &words),
            "User" => self.add_member(number, &self.accounts.tree.stored_name(name), &words),
            _ => {
                let stays = !self.is_clean || lower_name == ROOT_ACCOUNT;
                let is_known = self.account_names.contains(&lower_name)
                    || (stays && self.accounts.tree.account(name).is_some());
                self.parent = Some(lower_name);
                match words.first() {
                    Some(word) => Err(format!("{}: a line Parent has only a name", word.text)),
                    None if is_known => Ok(()),
                    None => Err(format!("no earlier line has added the account {name:?}")),
                }
            }
        }
    }

    fn parent(&self) -> Result<String, String> {
        (self.parent.clone()).ok_or_else(|| "a line Parent must come before this one".into())
    }

    /// Reads the settings of a line. With `clean`, they first undo those that the association `old` has.
    fn settings(
        &mut self,
        number: usize,
        entity: Entity,
        words: &[Word],
        old: Option<&AssociationInfo>,
    ) -> Result<Settings, String> {
        let mut settings = Settings::default();
        if let Some(old) = old.filter(|_| self.is_clean) {
            settings.terms = TermsUpdate {
                shares: Some(Default::default()),
                limits: removals(&old.limits),
                qos: vec![QosChange::Inherit],
                default_qos: Some(String::new()),
            };
        }
        let faults = words
            .iter()
            .filter_map(|word| settings.set(entity, word).err());
        let faults = Vec::from_iter(faults.take(MAX_REPORTED_FAULTS));
        if !faults.is_empty() {
            return Err(faults.join("; "));
        } else if settings.resets_usage {
            return Err("a dump cannot set RawUsage".into());
        }
        let names = settings
            .terms
            .qos
            .iter()
            .chain(&settings.preempts)
            .filter_map(|change| match change {
                QosChange::Grant(name) | QosChange::Revoke(name) => Some(name),
                QosChange::Inherit | QosChange::Clear => None,
            });
        for name in names
            .chain(&settings.terms.default_qos)
            .filter(|name| !name.is_empty())
        {
            self.used_qos
                .entry(name.to_ascii_lowercase())
                .or_insert(number);
        }
        let is_budget = |change: &(Limit, Option<u64>)| {
            matches!(change, (Limit(Scope::Group, Measure::Time(_)), Some(_)))
        };
        self.notices.extend(
            settings
                .terms
                .limits
                .iter()
                .any(is_budget)
                .then_some(NO_DECAY),
        );
        self.notices.extend(settings.notices());
        Ok(settings)
    }

    fn add_qos(&mut self, number: usize, name: String, words: &[Word]) -> Result<(), String> {
        self.qos.insert(name.clone());
        if let Some(old) = self.accounts.find_qos(&name).filter(|_| self.cleans_qos) {
            let reset = QosUpdate {
                description: Some(name.clone()),
                priority: Some(0),
                usage_factor: Some(Default::default()),
                exempts_time: Some(false),
                exempts_nodes: Some(false),
                exempts_partition_qos: Some(false),
                limits: removals(&old.limits),
                preempts: vec![QosChange::Clear],
                preempt_mode: Some(None),
                preempt_grace: Some(None),
                preempt_exempt_time: Some(None),
            };
            self.edits.push((
                number,
                AccountEdit::Qos(name.clone(), IfExists::Change, reset),
            ));
        }
        let mut settings = self.settings(number, Entity::Qos, words, None)?;
        if !settings.preempts.is_empty() {
            let preempts = settings.preempts.clone();
            let update = QosUpdate {
                preempts,
                ..QosUpdate::default()
            };
            self.preempt_edits.push((
                number,
                AccountEdit::Qos(name.clone(), IfExists::Change, update),
            ));
            // The old lists shrink first, so that they form no cycle with the new ones.
            settings
                .preempts
                .retain(|change| *change == QosChange::Clear);
        }
        self.edits.push((
            number,
            settings.qos_edit(&name, IfExists::Change, self.accounts),
        ));
        Ok(())
    }

    fn add_account(
        &mut self,
        number: usize,
        name: String,
        entity: Entity,
        words: &[Word],
    ) -> Result<(), String> {
        let is_first = self.account_names.insert(name.clone());
        let old = self.accounts.tree.account(&name).filter(|_| is_first);
        let mut settings = self.settings(number, entity, words, old)?;
        if name != ROOT_ACCOUNT && settings.parent.is_none() {
            settings.parent = Some(self.parent()?);
        }
        self.edits.push((
            number,
            settings.account_edit(&name, IfExists::Change, self.accounts),
        ));
        Ok(())
    }

    fn add_member(&mut self, number: usize, user: &str, words: &[Word]) -> Result<(), String> {
        let mut name = MemberName {
            user: user.into(),
            account: self.parent()?,
            partition: None,
        };
        let mut others = Vec::new();
        for word in words {
            let key = Key::find(word.key, |meaning| {
                matches!(meaning, Meaning::Coordinators | Meaning::Partition)
            });
            match key.map(|key| key.meaning) {
                Some(Meaning::Partition) => name.partition = Some(word.value.into()),
                Some(_) => {
                    for account in word.items().map(str::to_ascii_lowercase) {
                        self.coordinators
                            .entry((account, user.into()))
                            .or_insert(number);
                    }
                }
                None => others.push(*word),
            }
        }
        if let Some(partition) = &name.partition
            && !(self.accounts.tree.memberships(user))
                .any(|old| old.account == name.account && old.partition == name.partition)
        {
            self.used_partitions
                .entry(partition.clone())
                .or_insert(number);
        }
        let key = member_key(name.clone());
        let old = self
            .old_members
            .get(&key)
            .copied()
            .filter(|_| !self.members.contains(&key));
        self.members.insert(key);
        let settings = self.settings(number, Entity::User, &others, old)?;
        if let Some(AccountEdit::User {
            is_operator: Some(_),
            ..
        }) = settings.user_edit(user, self.accounts)
        {
            self.admin_level_line.get_or_insert(number);
        }
        let (line, of_user) = self
            .users
            .entry(user.into())
            .or_insert((number, Settings::default()));
        if settings.default_account.is_some() && settings.default_account != of_user.default_account
        {
            (*line, of_user.default_account) = (number, settings.default_account);
        }
        of_user.default_wckey = settings.default_wckey.or(of_user.default_wckey.take());
        of_user.is_operator = settings.is_operator.or(of_user.is_operator);
        self.edits.push((
            number,
            AccountEdit::Member(name, IfExists::Change, settings.terms),
        ));
        Ok(())
    }

    /// The edits of QOS come first. A user's defaults and coordinated accounts may name accounts of later lines,
    /// and so come last.
    fn into_plan(mut self) -> Plan {
        self.edits.append(&mut self.preempt_edits);
        self.edits
            .sort_by_key(|(_, edit)| !matches!(edit, AccountEdit::Qos(..)));
        for (name, (number, settings)) in &mut self.users {
            if self.is_clean && self.accounts.tree.memberships(name).next().is_some() {
                settings.default_wckey.get_or_insert_default();
                settings.is_operator.get_or_insert(false);
            }
            self.edits.extend(
                settings
                    .user_edit(name, self.accounts)
                    .map(|edit| (*number, edit)),
            );
        }
        for ((account, user), &number) in &self.coordinators {
            let edit = AccountEdit::Coordinator {
                account: account.clone(),
                user: user.clone(),
                is_coordinator: true,
            };
            self.edits.push((number, edit));
        }
        let mut plan = Plan::default();
        (plan.lines, plan.edits) = std::mem::take(&mut self.edits).into_iter().unzip();
        let accounts = self
            .account_names
            .iter()
            .filter(|&name| name != ROOT_ACCOUNT)
            .count();
        let counts = [
            count(accounts as u64, "account"),
            count(self.users.len() as u64, "user"),
            count(self.members.len() as u64, "user association"),
            format!("{} QOS", self.qos.len()),
        ];
        plan.describe("Adding or updating", counts);
        if self.is_clean {
            self.remove_others(&mut plan);
        }
        (plan.notices, plan.admin_level_line) = (self.notices, self.admin_level_line);
        plan
    }

    /// Removes what the dump lacks, except for what always exists.
    fn remove_others(&self, plan: &mut Plan) {
        let is_gone = |account: &str, user: &str| {
            !self
                .coordinators
                .contains_key(&(account.into(), user.into()))
        };
        delete::remove_coordinators(self.accounts, is_gone, plan);
        let is_gone = |own: &&AssociationInfo| match member_key(member_name(own)) {
            _ if own.user.is_none() => !self.account_names.contains(&own.account),
            (user, account, None) if user == "root" && account == ROOT_ACCOUNT => false,
            key => !self.members.contains(&key),
        };
        delete::remove_associations(
            self.accounts
                .tree
                .associations
                .iter()
                .filter(is_gone)
                .collect(),
            plan,
        );
        let names = self.accounts.qos.iter().map(|qos| qos.name.as_str());
        let is_gone =
            |&name: &&str| self.cleans_qos && name != DEFAULT_QOS && !self.qos.contains(name);
        delete::remove_qos(names.filter(is_gone).collect(), plan);
    }
}
