//! Chooses the jobs of a report, for `usage` and `sreport`.

use std::collections::BTreeMap;

use banyan_api::Client;
use banyan_api::client::Error;
use banyan_api::usage::{Grouping, Hours, UsageKey, UsageReport, UsageTotals, reported_label};
use banyan_sched::{AssociationInfo, ROOT_ACCOUNT, Timestamp};
use clap::Args;
use nix::unistd::{Uid, User};

use crate::failure::{Failure, Outcome};

/// Groups of jobs with their totals.
pub type Groups = BTreeMap<UsageKey, UsageTotals>;

/// What a [`Filter`] has found in a period.
pub struct Selection {
    /// The usage of the chosen jobs.
    pub groups: Groups,
    /// Empty unless accounts matter to the report.
    pub tree: AccountTree,
    /// The hours in which some usage is lost.
    pub lost: Option<Hours>,
    /// The filter's accounts, users, QOS and partitions that no job of the period has.
    pub unused: Filter,
}

#[derive(Args, Clone, Default)]
pub struct Filter {
    /// Only the jobs of these users, by name or uid
    #[arg(short, long = "user", value_name = "USER,...", value_delimiter = ',')]
    pub users: Vec<String>,
    /// Only the jobs of these accounts, and of those below them
    #[arg(short = 'A', long = "account", value_name = "NAME,...")]
    #[arg(value_delimiter = ',')]
    pub accounts: Vec<String>,
    /// Only jobs with these qualities of service
    #[arg(short, long, value_name = "NAME,...", value_delimiter = ',')]
    pub qos: Vec<String>,
    /// Only jobs with these workload keys
    #[arg(long = "wckey", value_name = "KEY,...", value_delimiter = ',')]
    pub wckeys: Vec<String>,
    /// Only jobs of these partitions
    #[arg(short, long = "partition", value_name = "NAME,...")]
    #[arg(value_delimiter = ',')]
    pub partitions: Vec<String>,
}

impl Filter {
    /// The usage of the chosen jobs in `period`.
    pub async fn usage(
        &self,
        client: &mut Client,
        period: Hours,
        grouping: Grouping,
    ) -> Result<Selection, Error> {
        let needed = Grouping {
            user: grouping.user || !self.users.is_empty(),
            account: grouping.account || !self.accounts.is_empty(),
            qos: grouping.qos || !self.qos.is_empty(),
            wckey: grouping.wckey || !self.wckeys.is_empty(),
            partition: grouping.partition || !self.partitions.is_empty(),
            size: grouping.size,
        };
        let tree = match needed.account {
            true => AccountTree::new(&client.associations().await?),
            false => AccountTree::default(),
        };
        let (mut groups, mut unused) = (Groups::new(), self.clone());
        let UsageReport { usage, lost } = client.job_usage(period, needed).await?;
        for (key, totals) in usage {
            (unused.users).retain(|user| !is_user(user, &key));
            (unused.accounts).retain(|account| !is_same_name(account, &key.account));
            (unused.qos).retain(|qos| !is_same_name(qos, &key.qos));
            (unused.partitions).retain(|partition| *partition != key.partition);
            if self.includes(&key, &tree) {
                *groups.entry(key.grouped(grouping)).or_default() += totals;
            }
        }
        Ok(Selection {
            groups,
            tree,
            lost,
            unused,
        })
    }

    /// Fails unless each account, user, QOS and partition of the filter exists now.
    pub async fn require_existence(&self, client: &mut Client) -> Outcome {
        let associations = match self.accounts.is_empty() && self.users.is_empty() {
            true => Vec::new(),
            false => client.associations().await?,
        };
        require_all("account", &self.accounts, |name| {
            let accounts = associations.iter().map(|item| item.account.as_str());
            (accounts.chain([ROOT_ACCOUNT])).any(|account| account.eq_ignore_ascii_case(name))
        })?;
        require_all("user", &self.users, |name| {
            let mut members = associations.iter().flat_map(|item| &item.user);
            members.any(|(member, _)| member == name) || is_local_user(name)
        })?;
        if !self.qos.is_empty() {
            let all = client.qos().await?;
            require_all("QOS", &self.qos, |name| {
                all.iter().any(|qos| qos.name.eq_ignore_ascii_case(name))
            })?;
        }
        if !self.partitions.is_empty() {
            let all = client.queue().await?.partitions;
            require_all("partition", &self.partitions, |name| {
                all.iter().any(|partition| partition.name == name)
            })?;
        }
        Ok(())
    }

    fn includes(&self, key: &UsageKey, tree: &AccountTree) -> bool {
        let allows = |list: &[String], is_match: &dyn Fn(&str) -> bool| {
            list.is_empty() || list.iter().any(|item| is_match(item))
        };
        allows(&self.users, &|user| is_user(user, key))
            && allows(&self.qos, &|qos| is_same_name(qos, &key.qos))
            && allows(&self.wckeys, &|wckey| reported_label(wckey) == key.wckey)
            && allows(&self.partitions, &|partition| partition == key.partition)
            && !self.path_to(&key.account, tree).is_empty()
    }

    /// The accounts from the highest chosen one down to `account`. Empty if the filter excludes `account`.
    pub fn path_to<'a>(&self, account: &'a str, tree: &'a AccountTree) -> Vec<&'a str> {
        let path = tree.path_to(account).into_iter();
        Vec::from_iter(path.skip_while(|name| !self.accounts.is_empty() && !self.names(name)))
    }

    /// Whether the filter has this very account.
    pub fn names(&self, account: &str) -> bool {
        (self.accounts.iter()).any(|given| is_same_name(given, account))
    }
}

fn require_all(noun: &str, names: &[String], exists: impl Fn(&str) -> bool) -> Outcome {
    match names.iter().find(|name| !exists(name)) {
        Some(name) => Err(Failure::new(format!(
            "there is no {noun} {name:?}, and no job in this period had one of that name"
        ))),
        None => Ok(()),
    }
}

/// Whether this machine's user database has the name or the uid.
fn is_local_user(given: &str) -> bool {
    let user = match given.parse() {
        Ok(uid) => User::from_uid(Uid::from_raw(uid)),
        Err(_) => User::from_name(given),
    };
    matches!(user, Ok(Some(_)))
}

fn is_user(given: &str, key: &UsageKey) -> bool {
    given == key.user || given.parse() == Ok(key.uid)
}

fn is_same_name(given: &str, reported: &str) -> bool {
    reported_label(given).eq_ignore_ascii_case(reported)
}

/// The accounts as they are now.
#[derive(Default)]
pub struct AccountTree {
    /// The account above each one but the root.
    parents: BTreeMap<String, String>,
}

impl AccountTree {
    fn new(associations: &[AssociationInfo]) -> Self {
        let accounts = associations.iter().filter(|item| item.user.is_none());
        let names = BTreeMap::from_iter(accounts.clone().map(|item| (item.id, &item.account)));
        let with_parent = |item: &AssociationInfo| {
            let parent = *names.get(&item.parent?)?;
            Some((item.account.clone(), parent.clone()))
        };
        let parents = accounts.filter_map(with_parent).collect();
        Self { parents }
    }

    /// Whether there is no account but the root.
    pub fn is_empty(&self) -> bool {
        self.parents.is_empty()
    }

    /// The account above `account`, if there are accounts. One that the tree lacks is directly below the root.
    pub fn parent_of(&self, account: &str) -> Option<&str> {
        let has_parent = account != ROOT_ACCOUNT && !self.is_empty();
        has_parent.then(|| {
            self.parents
                .get(account)
                .map_or(ROOT_ACCOUNT, String::as_str)
        })
    }

    /// The accounts from the root down to `account`. One that the tree lacks is directly below the root.
    fn path_to<'a>(&'a self, account: &'a str) -> Vec<&'a str> {
        let parent_of = |&name: &&str| {
            (name != ROOT_ACCOUNT)
                .then(|| self.parents.get(name).map_or(ROOT_ACCOUNT, String::as_str))
        };
        // The tree is read in pages, and could get a cycle if accounts move meanwhile.
        let upward = std::iter::successors(Some(account), parent_of).take(self.parents.len() + 2);
        let mut path = Vec::from_iter(upward);
        path.reverse();
        path
    }
}

/// The microseconds from the start of an hour in the user's zone to `time`. In some zones, hours begin at other
/// times than in UTC.
pub fn past_local_hour(time: Timestamp) -> i64 {
    jiff::Timestamp::from_microsecond(time.0).map_or(0, |instant| {
        let local = instant.to_zoned_datetime(jiff::tz::TimeZone::system());
        let seconds = i64::from(local.minute()) * 60 + i64::from(local.second());
        seconds * 1_000_000 + time.0.rem_euclid(1_000_000)
    })
}
