//! Fair Tree, and the factors of a job's priority.

use proptest::prelude::*;

use super::*;
use crate::cluster::{minutes, partition, timed};

impl Cluster {
    /// Lets each user use that many CPUs for a minute, all at once.
    fn use_cpus(&mut self, uses: impl IntoIterator<Item = (u32, u32)>) {
        for (uid, cpus) in uses.into_iter().filter(|&(_, cpus)| cpus > 0) {
            self.submit_as(uid, tasks(cpus));
        }
        let started = self.pass();
        self.wait(minutes(1));
        started.into_iter().for_each(|id| self.finish(id, 0));
    }

    fn factor(&self, account: &str, uid: u32) -> f64 {
        self.association(account, Some(uid))
            .fair_share
            .factor
            .unwrap()
    }
}

#[test]
fn members_rank_by_their_accounts_first_and_ties_share_a_rank() {
    let mut cluster = Cluster::new(&[100]);
    cluster.edit(&[account("big", shares(3)), account("small", shares(1))]);
    let members = [(1, "big"), (2, "big"), (3, "big"), (4, "small")];
    cluster.edit(&members.map(|(uid, account)| member(uid, account, terms(""))));
    assert_eq!(
        members.map(|(uid, account)| cluster.factor(account, uid)),
        [1.0; 4]
    );
    cluster.use_cpus([(1, 20), (4, 10)]);
    // Root has used nothing, and is the first of the five.
    assert_eq!(
        members.map(|(uid, account)| cluster.factor(account, uid)),
        [0.4, 0.8, 0.8, 0.2]
    );
    let big = cluster.association("big", None).fair_share;
    assert_eq!(
        (big.usage, big.share_fraction, big.usage_fraction),
        (1200.0, 0.6, 2.0 / 3.0)
    );
}

#[test]
fn an_account_with_the_shares_of_its_parent_is_left_out() {
    let mut cluster = Cluster::new(&[100]);
    let transparent = TermsUpdate {
        shares: Some(Shares::Parent),
        ..TermsUpdate::default()
    };
    cluster.edit(&[
        account("label", transparent),
        member(1, "label", terms("")),
        member(2, "label", terms("")),
        member(3, "root", terms("")),
    ]);
    cluster.use_cpus([(1, 1), (2, 3), (3, 2)]);
    assert_eq!(
        [("label", 1), ("root", 3), ("label", 2)]
            .map(|(account, uid)| cluster.factor(account, uid)),
        [0.75, 0.5, 0.25]
    );
}

#[test]
fn usage_counts_running_jobs_halves_and_stays_with_the_account() {
    let mut cluster = lab(&[2], "");
    let jobs = [1, 1, 2].map(|uid| cluster.submit_as(uid, tasks(2)));
    cluster.pass();
    cluster.wait(minutes(1));
    let usage = |cluster: &Cluster| cluster.association("lab", None).fair_share.usage.round();
    assert_eq!(usage(&cluster), 120.0);
    cluster.finish(jobs[0], 0);
    for id in [jobs[2], jobs[1]] {
        assert_eq!(cluster.pass(), [id]);
        cluster.finish(id, 0);
    }
    cluster.edit(&[AccountEdit::RemoveMember(member_name(1, "lab"))]);
    cluster.wait(minutes(7 * 1440));
    assert_eq!(usage(&cluster), 60.0);
}

#[test]
fn each_factor_has_its_weight() {
    let mut partitions = vec![partition("low", "n0"), partition("top", "n0")];
    (partitions[0].priority, partitions[1].priority) = (1, 4);
    let priority = PriorityRules {
        age: Some(1000),
        max_age: Some(minutes(100)),
        fair_share: 300,
        qos: Some(50),
        partition: Some(80),
        nice: 2,
        ..PriorityRules::default()
    };
    let mut cluster = Cluster::with_rules(
        Rules {
            partitions,
            priority,
            size_priority: -40,
            ..Rules::default()
        },
        &[4],
    );
    let ranked = |name: &str, priority| {
        let update = QosUpdate {
            priority: Some(priority),
            ..QosUpdate::default()
        };
        AccountEdit::Qos(name.into(), IfExists::Change, update)
    };
    cluster.edit(&[
        member(1, "root", terms("")),
        ranked("normal", 2),
        ranked("high", 10),
    ]);
    cluster.use_cpus([(1, 1)]);
    let id = cluster.submit(JobSpec {
        nice: 3,
        ..tasks(2)
    });
    cluster.wait(minutes(30));
    let expected = PriorityFactors {
        age: 300.0,
        fair_share: 150.0,
        size: -20.0,
        qos: 10.0,
        partition: 20.0,
        nice: -6.0,
        boost: 0.0,
    };
    assert_eq!(
        cluster
            .table
            .priority_factors(id, &cluster.rules, cluster.now),
        Some(expected)
    );
    cluster.wait(minutes(1000));
    assert_eq!(cluster.priority(id), 1000 + 150 - 20 + 10 + 20 - 6);
    let (old, nodes) = (cluster.rules.clone(), cluster.nodes());
    cluster.rules.size_priority = 40;
    let admission = Admission::new(&cluster.rules, &nodes, cluster.table.accounts());
    cluster.table.apply_rules(&old, &admission);
    assert_eq!(cluster.priority(id), 1000 + 150 + 20 + 10 + 20 - 6);
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(48))]

    #[test]
    fn all_members_of_a_better_served_account_rank_lower(
        members in prop::collection::vec((0..3_usize, 1..4_u32, 0..4_u32), 1..10),
        account_shares in [1..5_u32, 1..5_u32, 1..5_u32],
    ) {
        let (mut cluster, names) = (Cluster::new(&[100]), ["a", "b", "c"]);
        cluster.edit(&[0, 1, 2].map(|index| account(names[index], shares(account_shares[index]))));
        let members = Vec::from_iter((1..).zip(members));
        for &(uid, (index, count, _)) in &members {
            cluster.edit(&[member(uid, names[index], shares(count))]);
        }
        cluster.use_cpus(members.iter().map(|&(uid, (.., cpus))| (uid, cpus)));
        let used = |account| members.iter().filter(|(_, own)| own.0 == account).map(|(_, own)| own.2).sum::<u32>();
        for (&(uid, (one, ..)), &(other_uid, (other, ..))) in members.iter().flat_map(|one| members.iter().map(move |other| (one, other))) {
            if used(one) * account_shares[other] < used(other) * account_shares[one] {
                prop_assert!(cluster.factor(names[one], uid) > cluster.factor(names[other], other_uid));
            }
        }
    }

    #[test]
    fn jobs_start_in_the_order_of_their_priorities(
        jobs in prop::collection::vec((1..3_u32, 0..3_i32, 1..3_u64, 0..40_u64), 1..12),
        max_age in prop::option::of(1..100_u64),
        age in prop::option::of(0..20_000_u32),
    ) {
        let mut cluster = lab(&[1], "");
        (cluster.rules.priority.max_age, cluster.rules.priority.age) = (max_age.map(minutes), age);
        cluster.rules.priority.fair_share = 60;
        for (uid, nice, limit, pause) in jobs {
            cluster.submit_as(uid, JobSpec { nice: 10 * nice, ..timed(1, limit) });
            cluster.wait(minutes(pause));
        }
        cluster.wait(minutes(1));
        while let Some(highest) = cluster.table.pending().map(|id| cluster.priority(id)).max() {
            let started = cluster.pass();
            prop_assert_eq!(cluster.priority(started[0]), highest);
            cluster.wait(minutes(1));
            cluster.finish(started[0], 0);
        }
    }
}
