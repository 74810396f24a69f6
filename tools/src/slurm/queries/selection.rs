//! The options with which `squeue`, `scancel` and `sacct` choose jobs.

use std::collections::BTreeSet;

use banyan_api::message::JobFilter;
use banyan_jobspec::hosts;
use banyan_sched::hostlist;
use nix::unistd::{User, geteuid, gethostname};

use super::job::Job;
use super::syntax::Options;
use crate::failure::Outcome;

/// The options of a [`Selection`] that take lists.
const OPTIONS: [&str; 9] = [
    "user",
    "name",
    "partition",
    "account",
    "qos",
    "wckey",
    "licenses",
    "reservation",
    "nodelist",
];

/// Conditions on a job. An empty list allows all jobs.
pub struct Selection {
    /// Names or uids.
    pub users: Vec<String>,
    /// The names of the jobs.
    pub names: Vec<String>,
    /// The nodes, of which a job must have one.
    pub nodes: BTreeSet<String>,
    excluded_uid: Option<u32>,
    partitions: Vec<String>,
    accounts: Vec<String>,
    qos: Vec<String>,
    wckeys: Vec<String>,
    licenses: Vec<String>,
    reservations: Vec<String>,
}

impl Selection {
    /// Whether any option of a selection was given.
    pub fn is_given(options: &Options) -> bool {
        options.has("me") || options.last_of(&OPTIONS).is_some()
    }

    /// An option that takes a list, and was given an empty one.
    pub fn empty_option(options: &Options) -> Option<&'static str> {
        let is_empty = |name: &&str| options.has(name) && options.list(name).is_empty();
        OPTIONS.into_iter().find(is_empty)
    }

    /// Reads those of its options that the command has.
    pub fn new(options: &Options) -> Outcome<Self> {
        let list = |name| Vec::from_iter(options.list(name).into_iter().map(str::to_owned));
        let (uid, mut names) = (geteuid().as_raw(), list("name"));
        // A name may have a comma itself.
        names.extend(options.value("name").map(str::to_owned));
        let nodes = options.parsed("nodelist", |text| {
            hostlist::expand(&hosts::nodelist(text)?).map_err(|error| error.to_string())
        })?;
        let localize = |name: String| match gethostname() {
            Ok(host) if name == "localhost" => host.to_string_lossy().split('.').take(1).collect(),
            _ => name,
        };
        Ok(Self {
            users: match options.last_of(&["user", "me"]) {
                Some(("me", _)) => vec![uid.to_string()],
                _ => list("user"),
            },
            names,
            nodes: nodes.into_iter().flatten().map(localize).collect(),
            excluded_uid: options.has("notme").then_some(uid),
            partitions: list("partition"),
            accounts: list("account"),
            qos: list("qos"),
            wckeys: list("wckey"),
            licenses: list("licenses"),
            reservations: list("reservation"),
        })
    }

    /// The users that this host does not know.
    pub fn unknown_users(&self) -> impl Iterator<Item = &String> {
        let is_known = |user: &str| {
            user.parse::<u32>().is_ok() || matches!(User::from_name(user), Ok(Some(_)))
        };
        self.users.iter().filter(move |user| !is_known(user))
    }

    /// Adds the conditions that the instance can test to `filter`, so that it sends fewer jobs.
    pub fn narrowing(&self, filter: JobFilter) -> JobFilter {
        JobFilter {
            users: self.users.clone(),
            names: self.names.clone(),
            partitions: self.partitions.clone(),
            ..filter
        }
    }

    /// Whether `job` meets all conditions.
    pub fn includes(&self, job: &Job) -> bool {
        fn any(wanted: &[String], matches: impl Fn(&str) -> bool) -> bool {
            wanted.is_empty() || wanted.iter().any(|text| matches(text))
        }
        let label = |wanted, label: &Option<String>| {
            any(wanted, |text| {
                label
                    .as_ref()
                    .is_some_and(|label| label.eq_ignore_ascii_case(text))
            })
        };
        let (info, uid) = (&job.info, job.extras.uid);
        let has_node = || {
            let nodes = hostlist::expand(&info.nodelist).unwrap_or_default();
            nodes.iter().any(|node| self.nodes.contains(node))
        };
        any(&self.reservations, |name| {
            info.reservation.as_deref() == Some(name)
        }) && self.excluded_uid != Some(uid)
            && any(&self.users, |user| {
                user == info.user || user.parse() == Ok(uid)
            })
            && any(&self.names, |name| name == info.name)
            && any(&self.partitions, |name| {
                info.partition.split(',').any(|own| own == name)
            })
            && label(&self.accounts, &info.labels.account)
            && label(&self.qos, &info.labels.qos)
            && label(&self.wckeys, &info.labels.wckey)
            && any(&self.licenses, |name| {
                job.extras
                    .request
                    .licenses
                    .iter()
                    .any(|own| own.name == name)
            })
            && (self.nodes.is_empty() || has_node())
    }
}
