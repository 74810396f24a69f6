//! The conditions with which a command chooses associations or QOS.

use std::collections::BTreeSet;
use std::mem::discriminant;

use banyan_sched::{AssociationInfo, QosInfo};

use super::Entity;
use super::keys::{Key, Meaning};
use super::rows::Row;
use super::words::{Operator, Word};
use crate::accounts::{Tree, user_of};
use crate::failure::Outcome;
use crate::slurm::queries::accounts::Accounts;
use crate::slurm::queries::syntax::{complain, keyword};

/// Conditions, all of which must hold.
pub struct Conditions {
    entity: Entity,
    /// For each key, the values of which a row must have one. An empty value matches only what is not set, so
    /// an unset variable in a script selects no account and no user.
    wanted: Vec<(Meaning, BTreeSet<String>)>,
    /// Whether a condition on the account also holds for everything below that account.
    pub includes_subaccounts: bool,
}

impl Conditions {
    /// Reads conditions on `entity`. A word without a key is a name.
    pub fn parse<'a>(
        entity: Entity,
        words: impl IntoIterator<Item = &'a Word<'a>>,
        tree: &Tree,
    ) -> Outcome<Self> {
        let mut conditions = Self {
            entity,
            wanted: Vec::new(),
            includes_subaccounts: false,
        };
        for word in words
            .into_iter()
            .filter(|word| word.section() != Some("where"))
        {
            let key = Key::find(word.key, |meaning| is_condition(entity, meaning));
            let meaning = match key.filter(|_| word.operator == Operator::Set) {
                Some(key) => key.meaning,
                None if word.key.is_empty() => Meaning::Name,
                None => return Err(complain(&format!(" Unknown condition: {}", word.text))),
            };
            conditions.add(meaning, word, tree);
        }
        Ok(conditions)
    }

    fn add(&mut self, meaning: Meaning, word: &Word, tree: &Tree) {
        let meaning = match (meaning, self.entity) {
            // Every name stands for this cluster.
            (Meaning::Cluster, _) | (Meaning::Name, Entity::Cluster) => return,
            (Meaning::Name, Entity::Account) => Meaning::Account,
            (Meaning::Name, Entity::Association) => Meaning::Id,
            (Meaning::Name, Entity::User | Entity::Coordinator) => Meaning::User,
            (Meaning::Name, Entity::Wckey) => Meaning::Wckeys,
            (Meaning::Qos, Entity::Qos) => Meaning::Name,
            (meaning, _) => meaning,
        };
        let values = word
            .items()
            .chain(word.items().next().is_none().then_some(""));
        let values = values.map(|value| match meaning {
            Meaning::User => tree.stored_name(value),
            _ => comparable(meaning, value),
        });
        let is_same = |other: Meaning| discriminant(&other) == discriminant(&meaning);
        match self.wanted.iter_mut().find(|(other, _)| is_same(*other)) {
            Some((_, earlier)) => earlier.extend(values),
            None => self.wanted.push((meaning, values.collect())),
        }
    }

    /// Whether there is no condition, other than on the cluster.
    pub fn is_empty(&self) -> bool {
        self.wanted.is_empty()
    }

    /// The values that the key with this meaning was given.
    pub fn values(&self, meaning: Meaning) -> Option<&BTreeSet<String>> {
        let mut wanted = self.wanted.iter();
        Some(
            &wanted
                .find(|(other, _)| discriminant(other) == discriminant(&meaning))?
                .1,
        )
    }

    /// Whether a row meets all conditions.
    pub fn admit(&self, row: &Row) -> bool {
        self.wanted.iter().all(|&(meaning, ref wanted)| {
            let is_wanted = |value: &str| wanted.contains(&comparable(meaning, value));
            match (meaning, row.association) {
                (Meaning::Qos, Some(own)) => own.qos.iter().any(|name| is_wanted(name)),
                (Meaning::Account, Some(own)) if self.includes_subaccounts => {
                    (row.accounts.tree.ancestry(own)).any(|level| is_wanted(&level.account))
                }
                _ => is_wanted(&row.value(meaning).unwrap_or_default()),
            }
        })
    }

    /// The associations that meet all conditions, in the order of the tree.
    pub fn associations<'a>(&self, accounts: &'a Accounts) -> Vec<&'a AssociationInfo> {
        let is_admitted = |association: &&AssociationInfo| {
            self.admit(&Row::of_association(accounts, association))
        };
        accounts
            .tree
            .associations
            .iter()
            .filter(is_admitted)
            .collect()
    }

    /// Those of the [associations](Self::associations) that are members.
    pub fn members<'a>(&self, accounts: &'a Accounts) -> Vec<&'a AssociationInfo> {
        let mut members = self.associations(accounts);
        members.retain(|association| user_of(association).is_some());
        members
    }

    /// Those of the [associations](Self::associations) that are accounts.
    pub fn accounts<'a>(&self, accounts: &'a Accounts) -> Vec<&'a AssociationInfo> {
        let mut found = self.associations(accounts);
        found.retain(|association| user_of(association).is_none());
        found
    }

    /// The QOS that meet all conditions.
    pub fn qos<'a>(&self, accounts: &'a Accounts) -> Vec<&'a QosInfo> {
        let is_admitted = |qos: &&QosInfo| self.admit(&Row::of_qos(accounts, qos));
        accounts.qos.iter().filter(is_admitted).collect()
    }
}

fn is_condition(entity: Entity, meaning: Meaning) -> bool {
    use Meaning::*;
    match (entity, meaning) {
        (_, Cluster | Name) => true,
        (Entity::Qos, _) => matches!(meaning, Description | Id | Qos),
        (Entity::Coordinator, _) => matches!(meaning, Account | User),
        (Entity::Tres, _) => matches!(meaning, Id | Type),
        (Entity::Wckey, _) => matches!(meaning, User | Wckeys),
        (Entity::Cluster, _) => false,
        (Entity::Account, Description | Organization) => true,
        (Entity::User, AdminLevel | DefaultAccount | DefaultWckey) => true,
        _ => matches!(
            meaning,
            Account | DefaultQos | Id | Parent | Partition | Qos | User
        ),
    }
}

/// A value in the form in which it is compared. Only the names of users and partitions keep their case.
fn comparable(meaning: Meaning, value: &str) -> String {
    match meaning {
        Meaning::User | Meaning::Partition => value.into(),
        Meaning::AdminLevel => {
            let levels = [("none", 1), ("operator", 1), ("administrator", 1)];
            keyword(value, &levels).unwrap_or(value).into()
        }
        _ => value.to_lowercase(),
    }
}
