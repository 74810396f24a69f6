//! `quota`.

use banyan_api::Client;
use banyan_api::client::Error;
use banyan_api::message::{Query, Request, Response};
use banyan_api::quota::{Account, Footprint, Quotas};
use clap::Args;
use nix::unistd::{Uid, User};
use serde::Serialize;

use crate::console;
use crate::failure::Outcome;
use crate::table::{Cell, Table};

#[derive(Args)]
pub struct QuotaArgs {
    /// Print one JSON document
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Row {
    user: String,
    uid: u32,
    quota: &'static str,
    used: u64,
    limit: Option<u64>,
}

pub async fn quota(mut client: Client, QuotaArgs { json }: QuotaArgs) -> Outcome {
    let Response::Accounts(accounts) = client.call(Request::Query(Query::Accounts)).await? else {
        return Err(Error::Unexpected.into());
    };
    let rows = Vec::from_iter(accounts.iter().flat_map(rows_of));
    if json {
        return console::print_json(&rows);
    }
    let mut table = Table::with_header(["USER", "QUOTA", "USED", "LIMIT"]);
    for row in rows {
        let limit = (row.limit).map_or("unlimited".into(), |limit| limit.to_string());
        table.push([row.user, row.quota.into(), row.used.to_string(), limit].map(Cell::new));
    }
    table.print()
}

fn rows_of(&Account { uid, used, limits }: &Account) -> [Row; 4] {
    let found = User::from_uid(Uid::from_raw(uid)).ok().flatten();
    let user = found.map_or_else(|| uid.to_string(), |user| user.name);
    let row = |quota, part: fn(&Footprint) -> u64| Row {
        user: user.clone(),
        uid,
        quota,
        used: part(&used),
        limit: (limits.as_ref().map(part)).filter(|&limit| limit != Quotas::UNLIMITED),
    };
    [
        row("max_user_key_bytes", |all| all.store.key_bytes),
        row("max_user_value_bytes", |all| all.store.value_bytes),
        row("max_user_pins", |all| all.store.pins),
        row("max_user_output_bytes", |all| all.output_bytes),
    ]
}
