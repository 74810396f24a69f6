//! What `account list`, `show` and `user` print.

use banyan_sched::{AssociationInfo, Scope};
use serde::Serialize;
use serde_json::Value;

use super::Format;
use super::limits::{self, AmountsJson, ShownLimit, UseJson};
use super::tree::{self, Selection, Tree, pending, running, user_of};
use crate::console;
use crate::failure::Outcome;
use crate::table::{Cell, Table, abbreviate};

const COLUMNS: &str = "account parent user partition shares qos default_qos coordinators description \
    organization default_account default_wckey operator running pending limits inherited_limits used balance kept";

/// An account or a member in `account --json`. Scripts rely on these keys: none may be renamed or removed.
#[derive(Serialize)]
struct AssociationJson<'a> {
    account: &'a str,
    parent: Option<&'a str>,
    user: Option<&'a str>,
    partition: Option<&'a str>,
    shares: Value,
    qos: &'a [String],
    default_qos: Option<&'a str>,
    coordinators: &'a [String],
    description: &'a str,
    organization: &'a str,
    default_account: Option<&'a str>,
    default_wckey: Option<&'a str>,
    operator: bool,
    running: u64,
    pending: u64,
    limits: AmountsJson,
    inherited_limits: AmountsJson,
    #[serde(flatten)]
    taken: UseJson,
}

/// The output of `account user --json`. Scripts rely on these keys: none may be renamed or removed.
#[derive(Serialize)]
struct UserJson<'a> {
    user: &'a str,
    accounts: Vec<&'a str>,
    default_account: Option<&'a str>,
    default_wckey: Option<&'a str>,
    operator: bool,
}

fn own_limits(row: &AssociationInfo) -> impl Iterator<Item = ShownLimit> {
    (row.limits.iter()).map(|limit| ShownLimit::new(limit, &row.load, row.user.is_some()))
}

fn json<'a>(tree: &'a Tree, row: &'a AssociationInfo) -> AssociationJson<'a> {
    let defaults = row.user.as_ref().map(|(_, defaults)| defaults);
    let inherited = (row.inherited_limits.iter())
        .map(|limit| ShownLimit::new(limit, &row.load, row.user.is_some()));
    let shown = Vec::from_iter(own_limits(row).chain(inherited));
    let (own, inherited) = shown.split_at(row.limits.iter().len());
    AssociationJson {
        account: &row.account,
        parent: tree.parent_name(row),
        user: user_of(row),
        partition: row.partition.as_deref(),
        shares: tree::shares_json(row.shares),
        qos: &row.qos,
        default_qos: row.default_qos.as_deref(),
        coordinators: &row.coordinators,
        description: &row.description,
        organization: &row.organization,
        default_account: defaults.and_then(|defaults| defaults.account.as_deref()),
        default_wckey: defaults.and_then(|defaults| defaults.wckey.as_deref()),
        operator: defaults.is_some_and(|defaults| defaults.is_operator),
        running: running(&row.load),
        pending: pending(&row.load),
        limits: limits::values(own),
        inherited_limits: limits::values(inherited),
        taken: UseJson::new(&shown),
    }
}

/// Runs `account list`.
pub fn list(tree: &Tree, selection: &Selection, format: Format) -> Outcome {
    let mut rows = tree.select(selection)?;
    if format.is_table() && !selection.shows_members() {
        rows.retain(|row| row.user.is_none());
    }
    let documents = rows.iter().map(|row| json(tree, row));
    format.print(COLUMNS, documents, || {
        table(tree, &rows, !selection.shows_members())
    })
}

/// With `names_members`, each account's row names some of its members.
fn table(tree: &Tree, rows: &[&AssociationInfo], names_members: bool) -> Table {
    let mut table =
        Table::with_header("ACCOUNT USER PARTITION SHARES QOS RUNNING PENDING MEMBERS LIMITS");
    for row in rows {
        let members = names_members.then(|| {
            let mut names = Vec::from_iter(tree.children(row.id).filter_map(user_of));
            names.dedup();
            abbreviate(&names)
        });
        table.push(tree.name_cells(row).into_iter().chain([
            Cell::or_dash(abbreviate(&row.qos)),
            Cell::new(running(&row.load)),
            Cell::new(pending(&row.load)),
            Cell::or_dash(members.flatten()),
            limits::summary(own_limits(row)),
        ]));
    }
    table
}

/// Prints a row for each field that is not empty.
fn print_fields(fields: &[(&str, &str)]) -> Outcome {
    let mut table = Table::default();
    for (title, text) in fields.iter().filter(|(_, text)| !text.is_empty()) {
        table.push([title, text].map(Cell::new));
    }
    table.print()
}

/// Runs `account show`.
pub fn show(tree: &Tree, row: &AssociationInfo, as_json: bool) -> Outcome {
    let document = json(tree, row);
    if as_json {
        return console::print_json(&document);
    }
    print_fields(&[
        ("Account", &row.account),
        ("Parent", document.parent.unwrap_or_default()),
        ("User", document.user.unwrap_or_default()),
        ("Partition", document.partition.unwrap_or_default()),
        ("Description", &row.description),
        ("Organization", &row.organization),
        ("Coordinators", &row.coordinators.join(",")),
        ("Shares", &tree::shares_text(row.shares)),
        ("QOS", &row.qos.join(",")),
        ("Default QOS", document.default_qos.unwrap_or_default()),
        ("Running", &document.running.to_string()),
        ("Pending", &document.pending.to_string()),
    ])?;
    let binding = binding_limits(tree, row);
    if !binding.is_empty() {
        let mut table = Table::with_header("LIMIT VALUE USED BALANCE KEPT OWNER");
        for (shown, owner) in binding {
            let owner = Cell::new(tree::describe(owner));
            table.push(shown.cells().into_iter().chain([owner]));
        }
        console::print(format!("\n{}", table.without_empty_columns().text()))?;
    }
    let children = Vec::from_iter(tree.children(row.id));
    if !children.is_empty() {
        let table = table(tree, &children, true).without_empty_columns();
        console::print(format!("\n{}", table.text()))?;
    }
    Ok(())
}

/// The limits of the tree that bind an association's jobs, each with the association that sets it.
fn binding_limits<'a>(
    tree: &'a Tree,
    row: &'a AssociationInfo,
) -> Vec<(ShownLimit, &'a AssociationInfo)> {
    let (mut binding, mut seen) = (Vec::new(), Vec::new());
    for owner in tree.ancestry(row) {
        for (limit, value) in owner.limits.iter() {
            let counted = match limit.0 {
                Scope::Group => owner,
                _ if seen.contains(&limit) => continue,
                _ => row,
            };
            seen.push(limit);
            let shown = ShownLimit::new((limit, value), &counted.load, counted.user.is_some());
            binding.push((shown, owner));
        }
    }
    binding
}

/// Runs `account user` without a change. `memberships` are all those of one user.
pub fn show_user(memberships: &[&AssociationInfo], as_json: bool) -> Outcome {
    let Some((name, defaults)) = memberships.iter().find_map(|row| row.user.as_ref()) else {
        return Ok(());
    };
    let mut accounts = Vec::from_iter(memberships.iter().map(|row| row.account.as_str()));
    accounts.dedup();
    let document = UserJson {
        user: name,
        accounts,
        default_account: defaults.account.as_deref(),
        default_wckey: defaults.wckey.as_deref(),
        operator: defaults.is_operator,
    };
    if as_json {
        return console::print_json(&document);
    }
    print_fields(&[
        ("User", name),
        ("Accounts", &document.accounts.join(",")),
        (
            "Default account",
            document.default_account.unwrap_or_default(),
        ),
        ("Default wckey", document.default_wckey.unwrap_or_default()),
        ("Operator", if document.operator { "yes" } else { "" }),
    ])
}
