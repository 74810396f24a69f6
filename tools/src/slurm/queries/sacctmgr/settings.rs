//! What a command or a line of a dump sets, and the edits that follow from it.

use banyan_sched::{
    AccountEdit, IfExists, PreemptionMode, QosChange, QosUpdate, ROOT_ACCOUNT, Shares, TermsUpdate,
    UsageFactor, units,
};

use super::Entity;
use super::keys::{Key, Meaning};
use super::words::{Operator, Word};
use crate::config::advice::SUSPENSION_KEEPS_MEMORY;
use crate::slurm::queries::accounts::Accounts;
use crate::slurm::queries::preemption;

/// The number that stands for `Fairshare=parent` in a dump.
pub const SHARES_OF_PARENT: u32 = i32::MAX as u32;
/// The flags of a QOS that are its exemptions from a partition's `max_nodes`, `max_time` and QOS.
pub const EXEMPTION_FLAGS: [&str; 3] = ["PartitionMaxNodes", "PartitionTimeLimit", "OverPartQOS"];
/// The flags of a QOS that say how Banyan always behaves.
const FIXED_FLAGS: [&str; 3] = ["DenyOnLimit", "NoDecay", "UsageFactorSafe"];
/// The flags of a QOS that cannot change a result here.
const IDLE_FLAGS: [&str; 2] = ["PartitionMinNodes", "PartQOS"];

/// The settings of an account, a user or a QOS. What is `None` or empty stays as it is.
#[derive(Default)]
pub struct Settings {
    /// Those of an association. The limits of a QOS are here too.
    pub terms: TermsUpdate,
    /// The account above an account.
    pub parent: Option<String>,
    /// A user's default account.
    pub default_account: Option<String>,
    /// A user's default workload key.
    pub default_wckey: Option<String>,
    /// Whether a user is an operator.
    pub is_operator: Option<bool>,
    /// Whether the usage is reset.
    pub resets_usage: bool,
    /// The changes to the list of the QOS that a QOS may preempt.
    pub preempts: Vec<QosChange>,
    description: Option<String>,
    organization: Option<String>,
    qos: QosUpdate,
    wckeys: Vec<String>,
    has_note: bool,
}

impl Settings {
    /// Whether a key is a setting of the entity. That of a cluster is one of the root account.
    pub fn takes(entity: Entity, meaning: Meaning) -> bool {
        use Meaning::*;
        match meaning {
            Limit(_) | Note | Lacking | Priority | RawUsage => true,
            DefaultQos | Qos | Shares => entity != Entity::Qos,
            GraceTime | Preempt | PreemptExemptTime | PreemptMode | QosLimit(_) | UsageFactor => {
                entity == Entity::Qos
            }
            Description | Flags => matches!(entity, Entity::Account | Entity::Qos),
            Organization | Parent => entity == Entity::Account,
            AdminLevel | DefaultAccount | DefaultWckey | Wckeys => entity == Entity::User,
            _ => false,
        }
    }

    /// Takes one word. The error names the word.
    pub fn set(&mut self, entity: Entity, word: &Word) -> Result<(), String> {
        let key = Key::find(word.key, |meaning| Self::takes(entity, meaning))
            .ok_or_else(|| format!("Unknown option: {}", word.text))?;
        (self.set_key(entity, key, word)).map_err(|cause| format!("{}: {cause}", word.text))
    }

    fn set_key(&mut self, entity: Entity, key: &Key, word: &Word) -> Result<(), String> {
        let (value, text) = (word.value, || Some(word.value.to_owned()));
        let is_any = |words: &[&str]| words.iter().any(|word| word.eq_ignore_ascii_case(value));
        let lacks = || Err(format!("{} is not supported by Banyan", key.name()));
        match key.meaning {
            Meaning::Qos => self.terms.qos.extend(qos_changes(word)),
            Meaning::Preempt => self.preempts.extend(qos_changes(word)),
            Meaning::Flags if entity == Entity::Qos => self.set_flags(word)?,
            Meaning::Wckeys => self.wckeys.extend(word.items().map(String::from)),
            Meaning::Lacking if is_unset(value) || has_no_effect(key, value) => {}
            Meaning::Lacking => return lacks(),
            _ if word.operator != Operator::Set => {
                return Err("only QOS, Preempt and Flags can be changed with += and -=".into());
            }
            Meaning::Limit(form) | Meaning::QosLimit(form) => {
                self.terms.limits.extend(form.parse(value)?)
            }
            Meaning::AdminLevel => {
                let level = [
                    ("None", 1),
                    ("Operator", 1),
                    ("Administrator", 1),
                    ("SuperUser", 1),
                ];
                let level = crate::slurm::queries::syntax::keyword(value, &level);
                self.is_operator =
                    Some(level.ok_or("choose None, Operator or Administrator")? != "None");
            }
            Meaning::DefaultAccount => self.default_account = text(),
            Meaning::DefaultQos if value == "-1" => self.terms.default_qos = Some(String::new()),
            Meaning::DefaultQos => self.terms.default_qos = text(),
            Meaning::DefaultWckey => self.default_wckey = text(),
            Meaning::Description => self.description = text(),
            Meaning::Note => self.has_note |= !value.is_empty(),
            Meaning::Organization => self.organization = text(),
            Meaning::Parent => self.parent = text(),
            Meaning::GraceTime if is_unset(value) => self.qos.preempt_grace = Some(None),
            Meaning::GraceTime => {
                let grace = units::parse_duration(value).map_err(|error| error.to_string())?;
                self.qos.preempt_grace = Some(Some(grace).filter(|grace| !grace.is_zero()));
            }
            Meaning::PreemptExemptTime if is_unset(value) => {
                self.qos.preempt_exempt_time = Some(None)
            }
            Meaning::PreemptExemptTime => {
                let time = units::parse_time_limit(value).map_err(|error| error.to_string())?;
                self.qos.preempt_exempt_time = Some(Some(time.unwrap_or_default()));
            }
            Meaning::PreemptMode => self.qos.preempt_mode = Some(preemption::parse_mode(value)?),
            Meaning::Priority if entity == Entity::Qos => {
                self.qos.priority = Some(number(value, 0)?)
            }
            Meaning::Priority if is_any(&["0", "-1"]) => {}
            Meaning::Priority => return Err("only a QOS can have a priority in Banyan".into()),
            Meaning::RawUsage if value == "0" => self.resets_usage = true,
            Meaning::RawUsage => return Err("Raw usage can only be set to 0 (zero)".into()),
            Meaning::Shares if is_any(&["parent"]) => self.terms.shares = Some(Shares::Parent),
            Meaning::Shares => {
                self.terms.shares = Some(match number(value, 1)? {
                    SHARES_OF_PARENT => Shares::Parent,
                    shares => Shares::Own(shares),
                });
            }
            Meaning::UsageFactor => self.qos.usage_factor = Some(usage_factor(value)?),
            Meaning::Flags if is_any(&["", "None", "NoUsersAreCoords"]) => {}
            _ => return lacks(),
        }
        Ok(())
    }

    fn set_flags(&mut self, word: &Word) -> Result<(), String> {
        let qos = &mut self.qos;
        let mut exemptions = [
            &mut qos.exempts_nodes,
            &mut qos.exempts_time,
            &mut qos.exempts_partition_qos,
        ];
        if word.operator == Operator::Set {
            exemptions
                .iter_mut()
                .for_each(|exemption| **exemption = Some(false));
        }
        let is_added = word.operator != Operator::Remove;
        for flag in word.items().filter(|&flag| flag != "-1") {
            let position =
                |flags: &[&str]| flags.iter().position(|own| own.eq_ignore_ascii_case(flag));
            match (position(&EXEMPTION_FLAGS), position(&FIXED_FLAGS)) {
                (Some(index), _) => *exemptions[index] = Some(is_added),
                (_, Some(_)) if is_added => {}
                (_, Some(_)) => {
                    return Err(format!("Banyan always behaves as with the flag {flag}"));
                }
                _ if position(&IDLE_FLAGS).is_some() || !is_added => {}
                _ => return Err(format!("the flag {flag} is not supported by Banyan")),
            }
        }
        Ok(())
    }

    /// What was given and is not stored, though nothing is enforced less strictly than Slurm does by default,
    /// and what may not have the expected effect.
    pub fn notices(&self) -> impl Iterator<Item = &'static str> + use<> {
        let has_other_wckey =
            (self.wckeys.iter()).any(|key| Some(key) != self.default_wckey.as_ref());
        let notices = [
            (
                self.qos.preempt_mode == Some(Some(PreemptionMode::Suspend)),
                SUSPENSION_KEEPS_MEMORY,
            ),
            (self.has_note, "Comment and Classification are not stored"),
            (
                has_other_wckey,
                "WCKeys is not stored: a job may have any workload key",
            ),
        ];
        (notices.into_iter()).filter_map(|(applies, notice)| applies.then_some(notice))
    }

    /// Whether a text of an account is set.
    pub fn has_account_texts(&self) -> bool {
        self.description.is_some() || self.organization.is_some()
    }

    /// The edit of an account. As in Slurm, a new account's description is its name by default, and its
    /// organization is its parent, unless that is the root account.
    pub fn account_edit(
        &self,
        name: &str,
        if_exists: IfExists,
        accounts: &Accounts,
    ) -> AccountEdit {
        let default = |text: &str| {
            accounts
                .tree
                .account(name)
                .is_none()
                .then(|| text.to_lowercase())
        };
        let parent =
            (self.parent.as_deref()).filter(|parent| !parent.eq_ignore_ascii_case(ROOT_ACCOUNT));
        AccountEdit::Account {
            name: name.into(),
            if_exists,
            parent: self.parent.clone(),
            description: self.description.clone().or(default(name)),
            organization: (self.organization.clone()).or(default(parent.unwrap_or(name))),
            terms: self.terms.clone(),
        }
    }

    /// The edit of a QOS. A new one's description is its name by default.
    pub fn qos_edit(&self, name: &str, if_exists: IfExists, accounts: &Accounts) -> AccountEdit {
        let default = accounts
            .find_qos(name)
            .is_none()
            .then(|| name.to_lowercase());
        let update = QosUpdate {
            description: self.description.clone().or(default),
            limits: self.terms.limits.clone(),
            preempts: self.preempts.clone(),
            ..self.qos.clone()
        };
        AccountEdit::Qos(name.into(), if_exists, update)
    }

    /// The edit of what holds for a user in all accounts, if any of that is set.
    pub fn user_edit(&self, name: &str, accounts: &Accounts) -> Option<AccountEdit> {
        let old = (accounts.tree.memberships(name).next()).and_then(|member| member.user.as_ref());
        let was_operator = old.is_some_and(|(_, defaults)| defaults.is_operator);
        let is_set = self.default_account.is_some()
            || self.default_wckey.is_some()
            || self.is_operator.is_some();
        is_set.then(|| AccountEdit::User {
            name: name.into(),
            default_account: self.default_account.clone(),
            default_wckey: self.default_wckey.clone(),
            // Only the administrator may send this, but an operator may repeat a level. Root needs none.
            is_operator: self
                .is_operator
                .filter(|&new| new != was_operator && !(new && name == "root")),
        })
    }
}

/// With `=`, an item's own sign makes it an addition or a removal, and an empty list means the parent's, or none.
fn qos_changes(word: &Word) -> Vec<QosChange> {
    let mut changes = Vec::new();
    if word.operator == Operator::Set {
        if word.items().all(|item| item == "-1") {
            return vec![QosChange::Inherit];
        } else if word.items().any(|item| !item.starts_with(['+', '-'])) {
            changes.push(QosChange::Clear);
        }
    }
    changes.extend(word.items().map(|item| {
        let name = item.trim_start_matches(['+', '-']).to_owned();
        match word.operator == Operator::Remove || item.starts_with('-') {
            true => QosChange::Revoke(name),
            false => QosChange::Grant(name),
        }
    }));
    changes
}

/// A dump may have one of Slurm's two largest numbers for something that is not set.
fn is_unset(value: &str) -> bool {
    ["", "-1"].contains(&value)
        || value
            .parse()
            .is_ok_and(|number: f64| number >= f64::from(u32::MAX - 1))
}

/// Whether a value of a key that Banyan lacks does nothing in Slurm either.
fn has_no_effect(key: &Key, value: &str) -> bool {
    match key.name() {
        "MinPrioThreshold" | "UsageThreshold" => value.parse() == Ok(0.0),
        "LimitFactor" => value.parse() == Ok(1.0),
        _ => false,
    }
}

/// A number, for which `-1` means `default`.
fn number(text: &str, default: u32) -> Result<u32, String> {
    match text {
        "-1" => Ok(default),
        _ => (text.parse())
            .map_err(|_| format!("{text:?} is not a whole number, or -1 for the default")),
    }
}

fn usage_factor(text: &str) -> Result<UsageFactor, String> {
    match text.parse::<f64>().map(|factor| factor * 1000.0) {
        Ok(-1000.0) => Ok(UsageFactor::default()),
        Ok(thousandths @ (0.0 | 0.5..)) => Ok(UsageFactor {
            thousandths: thousandths.round() as u32,
        }),
        _ => Err("a usage factor is 0, or at least 0.001".into()),
    }
}
