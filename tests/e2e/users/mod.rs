//! An instance that root runs, and its other users.

mod floods;
mod hangs;
mod hash_guessing;
mod permission_table;
mod pmix_port;
mod quotas;
mod rights;
mod systemd_cleanup;

use banyan_tests::{Cluster, TestUser};

const ADA: TestUser = TestUser { uid: 61001 };
const BOB: TestUser = TestUser { uid: 61002 };
const OPERATOR: TestUser = TestUser { uid: 61003 };

fn multi_user_cluster(nodes: usize) -> Option<Cluster> {
    let config = format!("operators = [{}]", OPERATOR.uid);
    Cluster::plan(nodes)
        .fresh()
        .config(&config)
        .start_for_users()
}

#[track_caller]
fn submit(cluster: &Cluster, user: TestUser, arguments: &str) -> u64 {
    let id = user.run(cluster, &format!("submit {arguments}")).ok();
    id.trim_end().parse().unwrap()
}
