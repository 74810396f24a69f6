//! The subcommands of `account`.

use banyan_api::Client;
use banyan_sched::{AccountEdit, IfExists, Limit};
use clap::{Args, Subcommand};

use super::editing::{self, AccountSettings, Target};
use super::tree::{Selection, Tree, user_of};
use super::{Format, apply, limits, listing, subcommand_or, warn_of_no_accounts};
use crate::cli;
use crate::failure::{Failure, Outcome};

#[derive(Args)]
#[command(
    after_help = "Try: banyan account add physics group_cpus=64; banyan account add physics -u ada,bob"
)]
pub struct AccountArgs {
    #[command(subcommand)]
    command: Option<AccountCommand>,
    #[command(flatten)]
    list: ListArgs,
}

#[derive(Subcommand)]
enum AccountCommand {
    /// List the tree of accounts, with shares, limits and their use (the default)
    #[command(alias = "ls")]
    List(ListArgs),
    /// Describe an account or one of its members, with the limits that come from above
    Show(ShowArgs),
    /// Add an account, or with -u add members to an account
    Add(AccountSettings),
    /// Change an account, or with -u some of its members
    Set(AccountSettings),
    /// Remove an empty account, or with -u some of its members
    #[command(alias = "rm")]
    Remove(Target),
    /// Set the usage of an account and all below it, or with -u of members, to 0 for budgets and fair share
    Reset(Target),
    /// Show or change a user's default account and workload key, or make the user an operator
    User(UserArgs),
    /// List the limits that an account or a member can have
    Limits(Format),
}

#[derive(Args, Default, PartialEq)]
struct ListArgs {
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    format: Format,
}

#[derive(Args)]
struct ShowArgs {
    /// The account
    account: String,
    /// This member of the account
    #[arg(short, long)]
    user: Option<String>,
    /// The membership for this partition
    #[arg(short, long, value_name = "NAME", requires = "user")]
    partition: Option<String>,
    /// Print one JSON document
    #[arg(long)]
    json: bool,
}

#[derive(Args)]
struct UserArgs {
    /// A login name or a uid [default: you]
    user: Option<String>,
    /// The account of the user's jobs that have no -A
    #[arg(long, value_name = "ACCOUNT")]
    default_account: Option<String>,
    /// The workload key of the user's jobs that have no --wckey; an empty one removes it
    #[arg(long, value_name = "KEY")]
    default_wckey: Option<String>,
    /// Whether the user is an operator; only the administrator may change that
    #[arg(long, value_name = "yes|no", value_parser = cli::parse_bool)]
    operator: Option<bool>,
    /// Print one JSON document
    #[arg(long, conflicts_with_all = ["default_account", "default_wckey", "operator"])]
    json: bool,
}

/// Runs `banyan account`.
pub async fn account(mut client: Client, args: AccountArgs) -> Outcome {
    let client = &mut client;
    match subcommand_or(args.command, AccountCommand::List, args.list)? {
        AccountCommand::List(args) => {
            listing::list(&Tree::fetch(client).await?, &args.selection, args.format)?;
            if args.format.is_table() && !client.has_accounts().await? {
                warn_of_no_accounts();
            }
            Ok(())
        }
        AccountCommand::Show(args) => show(&Tree::fetch(client).await?, args),
        AccountCommand::Add(settings) => editing::change(client, settings, IfExists::Refuse).await,
        AccountCommand::Set(settings) => {
            editing::change(client, settings, IfExists::Required).await
        }
        AccountCommand::Remove(target) => editing::remove(client, target).await,
        AccountCommand::Reset(target) => editing::reset(client, target).await,
        AccountCommand::User(args) => user(client, args).await,
        AccountCommand::Limits(format) => limits::print_names(format, Limit::is_for_association),
    }
}

fn show(tree: &Tree, args: ShowArgs) -> Outcome {
    let account = tree.require_account(&args.account)?;
    let Some(user) = &args.user else {
        return listing::show(tree, account, args.json);
    };
    let mut members = tree.require_memberships(user)?.into_iter();
    let member =
        members.find(|row| row.parent == Some(account.id) && row.partition == args.partition);
    let member = member.ok_or_else(|| {
        Failure::new(format!(
            "user {user:?} has no such membership; `banyan account -u {user}` lists those that it has"
        ))
    })?;
    listing::show(tree, member, args.json)
}

async fn user(client: &mut Client, args: UserArgs) -> Outcome {
    let tree = Tree::fetch(client).await?;
    let memberships = tree.require_memberships(&args.user.unwrap_or_else(|| tree.own_name()))?;
    if args.default_account.is_none() && args.default_wckey.is_none() && args.operator.is_none() {
        return listing::show_user(&memberships, args.json);
    }
    let name = memberships.into_iter().find_map(user_of);
    let edit = AccountEdit::User {
        name: name.unwrap_or_default().into(),
        default_account: args.default_account,
        default_wckey: args.default_wckey,
        is_operator: args.operator,
    };
    apply(client, vec![edit]).await
}
