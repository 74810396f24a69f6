//! `sacctmgr show`.

use std::collections::{BTreeMap, BTreeSet};

use banyan_sched::AssociationInfo;

use super::Entity;
use super::conditions::Conditions;
use super::keys::{INDENTED_ACCOUNT, Key, Meaning};
use super::rows::Row;
use super::words::Word;
use crate::accounts::user_of;
use crate::console;
use crate::failure::Outcome;
use crate::slurm::queries::accounts::{Accounts, TRES, with_depths};
use crate::slurm::queries::columns::Columns;
use crate::slurm::queries::syntax::Options;

/// The words that say how to list. Nothing that was deleted is kept, so `WithDeleted` adds nothing.
#[rustfmt::skip]
const SWITCHES: &[(&str, usize)] = &[
    ("OnlyDefaults", 5), ("Tree", 4), ("WithAssociations", 5), ("WithCoordinators", 5), ("WithDeleted", 5),
    ("WithRawQOSLevel", 5), ("WithSubAccounts", 5), ("WOLimits", 3), ("WOPInfo", 4), ("WOPLimits", 4),
];

/// What is to be listed, and how.
struct Listing<'a> {
    entity: Entity,
    accounts: &'a Accounts,
    conditions: Conditions,
    switches: BTreeSet<&'static str>,
}

/// Prints the entities that meet the conditions among `words`.
pub fn show(entity: Entity, words: &[Word], accounts: &Accounts, options: &Options) -> Outcome {
    let (mut formats, mut others) = (Vec::new(), Vec::new());
    let mut switches =
        BTreeSet::from_iter(options.has("associations").then_some("WithAssociations"));
    for word in words {
        match word.keyword(SWITCHES) {
            Some(switch) => _ = switches.insert(switch),
            None if Key::find(word.key, is_format).is_some() => formats.push(word.value),
            None => others.push(word),
        }
    }
    let mut conditions = Conditions::parse(entity, others, &accounts.tree)?;
    conditions.includes_subaccounts = switches.contains("WithSubAccounts");
    let listing = Listing {
        entity,
        accounts,
        conditions,
        switches,
    };
    let format = match formats.is_empty() {
        true => listing.default_format()?,
        false => formats.join(","),
    };
    let columns = Columns::parse(&format, options, |name| Vec::from_iter(listing.field(name)))?;
    listing.print(&columns)
}

fn is_format(meaning: Meaning) -> bool {
    matches!(meaning, Meaning::Format)
}

impl<'a> Listing<'a> {
    fn has(&self, switch: &str) -> bool {
        self.switches.contains(switch)
    }

    fn is_tree(&self) -> bool {
        self.has("Tree") && self.entity == Entity::Association
    }

    fn field(&self, name: &str) -> Option<&'static Key> {
        let key = Key::find(name, |meaning| {
            !matches!(meaning, Meaning::Format | Meaning::RawUsage)
        })?;
        let is_indented = self.is_tree() && matches!(key.meaning, Meaning::Account);
        Some(if is_indented { &INDENTED_ACCOUNT } else { key })
    }

    fn default_format(&self) -> Outcome<String> {
        const JOB_LIMITS: &str =
            "MaxJobs,MaxNodes,MaxCPUs,MaxSubmit,MaxWall,MaxCPUMins,QOS,DefaultQOS";
        let only_if = |is_wanted: bool, fields| if is_wanted { fields } else { "" };
        let has_limits = !self.has("WOLimits") && !self.has("WOPLimits");
        let coordinators = only_if(self.has("WithCoordinators"), "Coordinators");
        let has_associations = self.has("WithAssociations");
        let parts: &[&str] = match self.entity {
            Entity::Account => &[
                "Account,Description,Organization",
                only_if(
                    has_associations,
                    "Cluster,ParentName,User,Share,Priority,GrpJobs,GrpNodes,GrpCPUs,GrpMem,GrpSubmit,GrpWall,\
                     GrpCPUMins",
                ),
                only_if(has_associations, JOB_LIMITS),
                coordinators,
            ],
            Entity::Association => &[
                "Cluster,Account,User,Partition",
                only_if(
                    has_limits,
                    "Share,Priority,GrpJobs,GrpTRES,GrpSubmit,GrpWall,GrpTRESMins,MaxJobs,MaxTRES,MaxTRESPerNode,\
                     MaxSubmit,MaxWall,MaxTRESMins,QOS,DefaultQOS,GrpTRESRunMins",
                ),
            ],
            Entity::Cluster => &[
                "Cluster,ControlHost,ControlPort,RPC",
                only_if(
                    has_limits,
                    "Share,GrpJobs,GrpTRES,GrpSubmit,MaxJobs,MaxTRES,MaxSubmit,MaxWall,QOS,DefaultQOS",
                ),
            ],
            Entity::Coordinator => return Err(self.entity.refused_by("show")),
            Entity::Qos => &[
                "Name,Priority,GraceTime,Preempt,PreemptExemptTime,PreemptMode,Flags%40,UsageThres,UsageFactor",
                "GrpTRES,GrpTRESMins,GrpTRESRunMins,GrpJobs,GrpSubmit,GrpWall,MaxTRES,MaxTRESPerNode,MaxTRESMins",
                "MaxWall,MaxTRESPU,MaxJobsPU,MaxSubmitPU,MaxTRESPA,MaxTRESRunMinsPA%22,MaxTRESRunMinsPU%22",
                "MaxJobsPA,MaxSubmitPA,MinTRES",
            ],
            Entity::Tres => &["Type,Name%15,ID"],
            Entity::User => &[
                "User,DefaultAccount,AdminLevel",
                coordinators,
                only_if(has_associations, "Cluster,Account,Partition,Share,Priority"),
                only_if(has_associations, JOB_LIMITS),
            ],
            Entity::Wckey => &["WCKey,Cluster,User"],
        };
        Ok(parts.join(","))
    }

    /// The rows, each with the indentation of its account.
    fn rows(&self) -> Vec<(Row<'a>, usize)> {
        let accounts = self.accounts;
        let rows = match self.entity {
            Entity::Qos => {
                Vec::from_iter(accounts.qos.iter().map(|qos| Row::of_qos(accounts, qos)))
            }
            Entity::Tres => Vec::from(TRES.map(|(_, name, id)| Row {
                tres: Some((name, id)),
                ..Row::empty(accounts)
            })),
            _ => return self.association_rows(),
        };
        let rows = rows.into_iter().filter(|row| self.conditions.admit(row));
        rows.map(|row| (row, 0)).collect()
    }

    fn association_rows(&self) -> Vec<(Row<'a>, usize)> {
        let mut found = self.conditions.associations(self.accounts);
        if self.has("OnlyDefaults") {
            found.retain(|own| {
                (own.user.iter()).any(|(_, user)| user.account.as_ref() == Some(&own.account))
            });
        }
        let is_by_user = matches!(self.entity, Entity::User | Entity::Wckey);
        let is_summary = match self.entity {
            Entity::Account | Entity::User => !self.has("WithAssociations"),
            entity => entity == Entity::Wckey,
        };
        found.retain(|own| match (self.entity, &own.user) {
            (Entity::Cluster, _) => own.parent.is_none(),
            (Entity::Wckey, Some((_, defaults))) => defaults.wckey.is_some(),
            (_, user) => user.is_some() || !is_by_user,
        });
        let name =
            |own: &&'a AssociationInfo| user_of(own).filter(|_| is_by_user).unwrap_or(&own.account);
        if self.entity != Entity::Association {
            found.sort_by_key(name);
        }
        if is_summary {
            found.dedup_by_key(|own| name(own));
        }
        let hides_inherited = ["WithRawQOSLevel", "WOLimits", "WOPInfo", "WOPLimits"];
        let inherits = !hides_inherited.iter().any(|switch| self.has(switch));
        let rows = with_depths(found).map(|(own, depth)| {
            let mut row = Row::of_association(self.accounts, own);
            row.inherits = inherits;
            match self.entity {
                Entity::Account if is_summary => (row.association, row.user) = (None, None),
                Entity::User if is_summary => (row.association, row.account) = (None, None),
                _ => {}
            }
            (row, if self.is_tree() { depth } else { 0 })
        });
        rows.collect()
    }

    /// For each user, the accounts that the user coordinates or, if accounts are listed, the reverse.
    fn coordinators(&self) -> BTreeMap<&'a str, BTreeSet<&'a str>> {
        let mut lists = BTreeMap::<_, BTreeSet<_>>::new();
        for account in (self.accounts.tree.associations.iter()).filter(|own| own.user.is_none()) {
            for user in self
                .accounts
                .tree
                .ancestry(account)
                .flat_map(|level| &level.coordinators)
            {
                let (owner, item) = match self.entity {
                    Entity::User => (user, &account.account),
                    _ => (&account.account, user),
                };
                lists.entry(&**owner).or_default().insert(&**item);
            }
        }
        lists
    }

    fn print(&self, columns: &Columns<Key>) -> Outcome {
        let (mut text, coordinators) = (
            String::new(),
            std::cell::LazyCell::new(|| self.coordinators()),
        );
        let owner = match self.entity {
            Entity::User => Meaning::User,
            _ => Meaning::Account,
        };
        columns.push_header(&mut text)?;
        for (row, depth) in self.rows() {
            let value = |key: &Key| match (key.meaning, self.entity) {
                (Meaning::Account, _) => Some(" ".repeat(depth) + &row.value(key.meaning)?),
                (Meaning::Name, Entity::Wckey) => row.value(Meaning::Wckeys),
                (Meaning::Coordinators, _) => {
                    let list = coordinators.get(&*row.value(owner)?)?;
                    Some(Vec::from_iter(list.iter().copied()).join(","))
                }
                (meaning, _) => row.value(meaning),
            };
            columns.push_values(&mut text, |key| value(key).unwrap_or_default())?;
        }
        console::print(text)
    }
}
