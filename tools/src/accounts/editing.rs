//! `account add`, `set`, `remove` and `reset`.

use std::str::FromStr;

use banyan_api::Client;
use banyan_jobspec::gres::split_list;
use banyan_sched::{
    AccountEdit, IfExists, MAX_ASSOCIATIONS, MemberName, QosChange, ROOT_ACCOUNT, Shares,
    TermsUpdate, UsageOwner,
};
use clap::Args;
use nix::unistd::User;

use super::limits::{self, LimitChange};
use super::names::parse_uid;
use super::tree::Tree;
use super::{apply, warn_of_no_accounts};
use crate::console;
use crate::failure::{Failure, Outcome};
use crate::table::abbreviate;

/// Of the users that one command adds, only this many are looked up, as each may ask a directory service.
const MAX_LOOKUPS: usize = 100;

/// One or more names, which are separated by commas on the command line.
#[derive(Clone)]
pub struct Names(pub Vec<String>);

impl FromStr for Names {
    type Err = &'static str;

    fn from_str(list: &str) -> Result<Self, Self::Err> {
        let names = Vec::from_iter(split_list(list).map(str::to_owned));
        match names.is_empty() {
            true => Err("the list has no name"),
            false => Ok(Self(names)),
        }
    }
}

/// The names from all repetitions of an option.
fn each_name(lists: &[Names]) -> impl Iterator<Item = String> + Clone {
    lists.iter().flat_map(|names| names.0.iter().cloned())
}

/// Replaces each user in the lists by the name that the tree has, or is to have. Returns the tree, which
/// is fetched only if there is a user.
async fn use_stored_names(
    client: &mut Client,
    lists: &mut [&mut Vec<Names>],
) -> Outcome<Option<Tree>> {
    if lists.iter().all(|lists| lists.is_empty()) {
        return Ok(None);
    }
    let tree = Tree::fetch(client).await?;
    for names in lists.iter_mut().flat_map(|lists| lists.iter_mut()) {
        for name in &mut names.0 {
            *name = tree.stored_name(name);
        }
    }
    Ok(Some(tree))
}

#[derive(Args)]
pub struct Target {
    /// The account, or several separated by commas
    #[arg(value_name = "ACCOUNT")]
    accounts: Names,
    /// These members of the account, by login name or uid, and not the account itself
    #[arg(short, long, value_name = "USER,...")]
    user: Vec<Names>,
    /// Their memberships for only these partitions
    #[arg(short, long, value_name = "NAME,...", requires = "user")]
    partition: Vec<Names>,
}

#[derive(Args)]
pub struct AccountSettings {
    #[command(flatten)]
    target: Target,
    /// Limits such as group_cpus=64 or job_wall=2h; the value `none` removes one. See `banyan account limits`
    #[arg(value_name = "LIMIT=VALUE", value_parser = limits::parse)]
    limits: Vec<LimitChange>,
    /// The account above; `set` moves the account there [default for a new account: root]
    #[arg(long, value_name = "ACCOUNT", conflicts_with = "user")]
    under: Option<String>,
    /// The weight in fair share among the siblings, or `parent` [default for a new one: 1]
    #[arg(long, value_name = "COUNT", value_parser = parse_shares)]
    shares: Option<Shares>,
    /// Allow exactly these QOS; `inherit` allows those of the account above, as at first
    #[arg(long, value_name = "QOS,...")]
    qos: Option<Names>,
    /// Allow these QOS too
    #[arg(long, value_name = "QOS,...")]
    grant_qos: Vec<Names>,
    /// No longer allow these QOS
    #[arg(long, value_name = "QOS,...")]
    revoke_qos: Vec<Names>,
    /// The QOS of jobs that have no -q; an empty name removes it
    #[arg(long, value_name = "QOS")]
    default_qos: Option<String>,
    /// Let these users manage the account's members, and the accounts below it
    #[arg(
        long,
        value_name = "USER,...",
        conflicts_with = "user",
        alias = "coordinator"
    )]
    add_coordinator: Vec<Names>,
    /// Take that right from these users
    #[arg(long, value_name = "USER,...", conflicts_with = "user")]
    remove_coordinator: Vec<Names>,
    /// Free text
    #[arg(long, value_name = "TEXT", conflicts_with = "user")]
    description: Option<String>,
    /// The organization that the account belongs to
    #[arg(long, value_name = "TEXT", conflicts_with = "user")]
    organization: Option<String>,
}

fn parse_shares(text: &str) -> Result<Shares, String> {
    match text.parse() {
        Ok(count) => Ok(Shares::Own(count)),
        Err(_) if text.eq_ignore_ascii_case("parent") => Ok(Shares::Parent),
        Err(_) => Err(format!(
            "shares are a number up to {}, or `parent`",
            u32::MAX
        )),
    }
}

impl Target {
    /// If so, an edit that succeeds proves that the instance has accounts, both before and after it.
    fn has_members_below_root(&self) -> bool {
        let is_root = |name: &String| name.eq_ignore_ascii_case(ROOT_ACCOUNT);
        !self.user.is_empty() && !self.accounts.0.iter().all(is_root)
    }

    /// One edit for each member that the options name, or without `-u` for each account.
    fn edits(
        &self,
        for_account: impl Fn(String) -> AccountEdit,
        for_member: impl Fn(MemberName) -> AccountEdit,
    ) -> Outcome<Vec<AccountEdit>> {
        let accounts = &self.accounts.0;
        if self.user.is_empty() {
            return Ok(accounts.iter().cloned().map(for_account).collect());
        }
        let mut partitions = Vec::from_iter(each_name(&self.partition).map(Some));
        partitions.resize(partitions.len().max(1), None);
        let users = Vec::from_iter(each_name(&self.user));
        if (accounts.len() * users.len()).saturating_mul(partitions.len()) > MAX_ASSOCIATIONS {
            let message = format!("that names more than {MAX_ASSOCIATIONS} members");
            return Err(Failure::usage(message));
        }
        let mut edits = Vec::new();
        for account in accounts {
            for user in &users {
                edits.extend(partitions.iter().map(|partition| {
                    for_member(MemberName {
                        user: user.clone(),
                        account: account.clone(),
                        partition: partition.clone(),
                    })
                }));
            }
        }
        Ok(edits)
    }
}

impl AccountSettings {
    fn terms(&self) -> TermsUpdate {
        let mut qos = match self.qos.as_ref().map(|names| &names.0[..]) {
            None => Vec::new(),
            Some([word]) if word == "inherit" => vec![QosChange::Inherit],
            Some(names) => {
                let grants = names.iter().cloned().map(QosChange::Grant);
                [QosChange::Clear].into_iter().chain(grants).collect()
            }
        };
        qos.extend(each_name(&self.grant_qos).map(QosChange::Grant));
        qos.extend(each_name(&self.revoke_qos).map(QosChange::Revoke));
        TermsUpdate {
            shares: self.shares,
            limits: self.limits.clone(),
            qos,
            default_qos: self.default_qos.clone(),
        }
    }

    fn coordinator_edits(&self) -> Vec<AccountEdit> {
        let removed = each_name(&self.remove_coordinator).map(|user| (user, false));
        let changes = removed.chain(each_name(&self.add_coordinator).map(|user| (user, true)));
        let edits = self.target.accounts.0.iter().flat_map(|account| {
            (changes.clone()).map(|(user, is_coordinator)| AccountEdit::Coordinator {
                account: account.clone(),
                user,
                is_coordinator,
            })
        });
        edits.collect()
    }
}

/// Runs `account add` or `account set`.
pub async fn change(
    client: &mut Client,
    mut settings: AccountSettings,
    if_exists: IfExists,
) -> Outcome {
    let users = &mut [
        &mut settings.target.user,
        &mut settings.add_coordinator,
        &mut settings.remove_coordinator,
    ];
    let tree = use_stored_names(client, users).await?;
    let (terms, is_new) = (settings.terms(), if_exists == IfExists::Refuse);
    let coordinator_edits = settings.coordinator_edits();
    let texts = [
        &settings.under,
        &settings.description,
        &settings.organization,
    ];
    if !is_new
        && terms == TermsUpdate::default()
        && texts.iter().all(|text| text.is_none())
        && coordinator_edits.is_empty()
    {
        return Err(Failure::usage("say what to change; see --help"));
    }
    if let Some(tree) = tree.filter(|_| is_new && !settings.target.user.is_empty())
        && let Some(name) =
            (settings.target.accounts.0.iter()).find(|name| tree.account(name).is_none())
    {
        return Err(Failure::new(format!(
            "there is no account {name:?}; add it first, without -u, and then its members"
        )));
    }
    let for_account = |name| AccountEdit::Account {
        name,
        if_exists,
        parent: settings.under.clone(),
        description: settings.description.clone(),
        organization: settings.organization.clone(),
        terms: terms.clone(),
    };
    let for_member = |name| AccountEdit::Member(name, if_exists, terms.clone());
    let mut edits = settings.target.edits(for_account, for_member)?;
    edits.extend(coordinator_edits);
    let had_accounts = settings.target.has_members_below_root() || client.has_accounts().await?;
    apply(client, edits).await?;
    let new_members = each_name(&settings.target.user).filter(|_| is_new);
    warn_of_unknown_users(new_members.chain(each_name(&settings.add_coordinator)));
    if !had_accounts && is_new {
        announce_first_account(client, &settings.target.accounts.0[0]).await?;
    } else if !had_accounts && terms != TermsUpdate::default() {
        warn_of_no_accounts();
    }
    Ok(())
}

/// A misspelt name is accepted, because a user may be known only on other nodes, or not yet.
fn warn_of_unknown_users(names: impl Iterator<Item = String>) {
    let is_unknown =
        |name: &String| parse_uid(name).is_none() && matches!(User::from_name(name), Ok(None));
    let unknown = Vec::from_iter(names.take(MAX_LOOKUPS).filter(is_unknown));
    if let Some(names) = abbreviate(&unknown) {
        console::warn(&format!("done, but this node knows no user named {names}"));
    }
}

async fn announce_first_account(client: &mut Client, account: &str) -> Outcome {
    let mut message =
        "from now on every job needs an account, so users who are no member of one are refused"
            .to_owned();
    let tree = Tree::fetch(client).await?;
    let own_name = tree.own_name();
    if tree.memberships(&own_name).next().is_none() {
        message += &format!("; add yourself with `banyan account add {account} -u {own_name}`");
    }
    console::warn(&message);
    Ok(())
}

/// Runs `account remove`.
pub async fn remove(client: &mut Client, mut target: Target) -> Outcome {
    use_stored_names(client, &mut [&mut target.user]).await?;
    let edits = target.edits(AccountEdit::RemoveAccount, AccountEdit::RemoveMember)?;
    apply(client, edits).await?;
    if !target.has_members_below_root() && !client.has_accounts().await? {
        console::warn("no account is left, so anyone may submit jobs, and no QOS or limit holds");
    }
    Ok(())
}

/// Runs `account reset`.
pub async fn reset(client: &mut Client, mut target: Target) -> Outcome {
    use_stored_names(client, &mut [&mut target.user]).await?;
    let edits = target.edits(
        |name| AccountEdit::ResetUsage(UsageOwner::Account(name)),
        |name| AccountEdit::ResetUsage(UsageOwner::Member(name)),
    )?;
    apply(client, edits).await
}
