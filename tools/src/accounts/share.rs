//! `share`: where accounts and members stand in fair share.

use banyan_api::Client;
use banyan_sched::{AssociationInfo, ShareTree};
use clap::Args;
use serde::Serialize;
use serde_json::Value;

use super::Format;
use super::explanation::{ShareExplanation, percent, significant};
use super::tree::{self, Selection, Tree, pending, user_of};
use crate::console;
use crate::failure::Outcome;
use crate::table::{Cell, Table};

const COLUMNS: &str = "account parent user partition shares share_fraction usage usage_fraction level factor pending fair_share.reason";

#[derive(Args)]
pub struct ShareArgs {
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    format: Format,
}

/// A row of `share --json`. Scripts rely on these keys: none may be renamed or removed.
#[derive(Serialize)]
struct ShareJson<'a> {
    account: &'a str,
    parent: Option<&'a str>,
    user: Option<&'a str>,
    partition: Option<&'a str>,
    shares: Value,
    share_fraction: f64,
    usage: f64,
    usage_fraction: f64,
    level: Option<f64>,
    factor: Option<f64>,
    pending: u64,
    fair_share: Option<ShareExplanation>,
}

/// Runs `banyan share`.
pub async fn share(mut client: Client, ShareArgs { selection, format }: ShareArgs) -> Outcome {
    let tree = Tree::fetch(&mut client).await?;
    let mut rows = tree.select(&selection)?;
    let has_accounts = client.has_accounts().await?;
    if !has_accounts {
        console::warn("there is no account yet, so fair share does not order the queue");
    }
    // Without `-u`, the table explains the caller's own standing.
    let explained = match &selection.user {
        Some(_) => Vec::from_iter(rows.iter().copied().filter(|row| row.user.is_some())),
        None if format.is_table() && !selection.shows_members() && has_accounts => {
            tree.memberships(&tree.own_name()).collect()
        }
        None => Vec::new(),
    };
    if format.is_table() && !selection.shows_members() {
        rows.retain(|row| row.user.is_none() || explained.iter().any(|own| own.id == row.id));
    }
    let explain = |member: &AssociationInfo| {
        tree.deciding_level(member.id)
            .as_ref()
            .map(ShareExplanation::new)
    };
    let documents = rows.iter().map(|row| {
        let is_explained = selection.user.is_some() && row.user.is_some();
        json(&tree, row, is_explained.then(|| explain(row)).flatten())
    });
    format.print(COLUMNS, documents, || table(&tree, &rows))?;
    if !format.is_table() || explained.is_empty() {
        return Ok(());
    }
    let explanations = (explained.iter()).filter_map(|member| explain(member));
    let lines = explanations.map(|explanation| console::escape(&explanation.to_string()) + "\n");
    let mut lines = Vec::from_iter(lines);
    lines.dedup();
    console::print(format!("\n{}", lines.concat()))
}

fn json<'a>(
    tree: &'a Tree,
    row: &'a AssociationInfo,
    explanation: Option<ShareExplanation>,
) -> ShareJson<'a> {
    let standing = row.fair_share;
    ShareJson {
        account: &row.account,
        parent: tree.parent_name(row),
        user: user_of(row),
        partition: row.partition.as_deref(),
        shares: tree::shares_json(row.shares),
        share_fraction: standing.share_fraction,
        usage: standing.usage,
        usage_fraction: standing.usage_fraction,
        level: standing.level.filter(|level| level.is_finite()),
        factor: standing.factor,
        pending: pending(&row.load),
        fair_share: explanation,
    }
}

fn table(tree: &Tree, rows: &[&AssociationInfo]) -> Table {
    let mut table = Table::with_header(
        "ACCOUNT USER PARTITION SHARES OF_SHARES USAGE OF_USAGE LEVEL FACTOR PENDING",
    );
    for row in rows {
        let standing = row.fair_share;
        let if_ranked = |fraction| Cell::or_dash(standing.level.map(|_| percent(fraction)));
        table.push(tree.name_cells(row).into_iter().chain([
            if_ranked(standing.share_fraction),
            Cell::new(significant(standing.usage / 60.0)),
            if_ranked(standing.usage_fraction),
            Cell::or_dash(standing.level.map(significant)),
            Cell::or_dash(standing.factor.map(|factor| format!("{factor:.4}"))),
            Cell::new(pending(&row.load)),
        ]));
    }
    table
}
