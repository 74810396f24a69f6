//! `quota`: shows how much of each storage quota a user has used.

use banyan_api::Client;
use banyan_api::quota::{Quotas, StorageUsage, UserQuota};
use serde::Serialize;

use crate::cli::JsonArgs;
use crate::console;
use crate::failure::Outcome;
use crate::table::{Cell, Table};

/// One quota of one user. A `limit` of `None` means unlimited.
#[derive(Serialize)]
struct Row {
    user: String,
    uid: u32,
    quota: &'static str,
    used: u64,
    limit: Option<u64>,
}

/// Runs `banyan quota`.
pub async fn quota(mut client: Client, JsonArgs { json }: JsonArgs) -> Outcome {
    let quotas = client.quotas().await?;
    let rows = Vec::from_iter(quotas.iter().flat_map(rows_of));
    if json {
        return console::print_json(&rows);
    }
    let mut table = Table::with_header("USER QUOTA USED LIMIT");
    for row in rows {
        let limit = (row.limit).map_or("unlimited".into(), |limit| limit.to_string());
        table.push([row.user, row.quota.into(), row.used.to_string(), limit].map(Cell::new));
    }
    table.print()
}

fn rows_of(&UserQuota { uid, used, limits }: &UserQuota) -> [Row; 4] {
    let user = console::user_name(uid).unwrap_or(uid.to_string());
    let row = |quota, field: fn(&StorageUsage) -> u64| Row {
        user: user.clone(),
        uid,
        quota,
        used: field(&used),
        limit: (limits.as_ref().map(field)).filter(|&limit| limit != Quotas::UNLIMITED),
    };
    [
        row("max_user_key_bytes", |usage| usage.store.key_bytes),
        row("max_user_value_bytes", |usage| usage.store.value_bytes),
        row("max_user_pins", |usage| usage.store.pins),
        row("max_user_output_bytes", |usage| usage.output_bytes),
    ]
}
