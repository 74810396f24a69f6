//! An instance that root runs, and its other users.

mod cleaners;
mod floods;
mod guesses;
mod hangs;
mod quotas;
mod rights;
mod strangers;
mod table;

use banyan_tests::{Account, Cluster};

const ADA: Account = Account { uid: 61001 };
const BOB: Account = Account { uid: 61002 };
const OPERATOR: Account = Account { uid: 61003 };

fn shared(nodes: usize) -> Option<Cluster> {
    let config = format!("operators = [{}]", OPERATOR.uid);
    Cluster::plan(nodes)
        .fresh()
        .config(&config)
        .start_for_users()
}

#[track_caller]
fn submit(cluster: &Cluster, user: Account, arguments: &str) -> u64 {
    let id = user.run(cluster, &format!("submit {arguments}")).ok();
    id.trim_end().parse().unwrap()
}
