//! What a parent believes of its children.

use banyan_sched::*;

use crate::cluster::{Cluster, exited, job, shape};

const EAST: LinkId = LinkId(1);
const WEST: LinkId = LinkId(2);

/// A job that is lent to `link`, and its loan.
fn lend(cluster: &mut Cluster, link: LinkId) -> (JobId, LoanId) {
    let id = cluster.submit(job(shape(Some(1), None, None)));
    let part = Part {
        link,
        prefix: format!("c{}/", link.0),
        weight: 1,
        places: Vec::new(),
        is_ready: false,
    };
    let plan = LoanPlan {
        jobs: id.0..id.0 + 1,
        amendment: cluster.job(id).amendment,
        partition: 0,
        parts: vec![PartPlan {
            part,
            shape: None,
            census: None,
        }],
        placed: None,
    };
    let rules = cluster.rules.clone();
    cluster.change(|table, stamp, _| table.step_loans(stamp, &rules, LoanStep::Lend(plan)));
    (id, cluster.job(id).loan().unwrap())
}

/// About far more members than any loan has.
fn report(cluster: &mut Cluster, from: LinkId, loan: LoanId, word: Report) {
    cluster.change(|table, stamp, _| {
        table.read_report(stamp, from, &About::all(loan, u32::MAX, word))
    });
}

fn placed(nodelist: &str, tasks: &[u32]) -> Report {
    Report::Placed(Placed {
        nodelist: nodelist.into(),
        tasks: tasks.into(),
    })
}

#[test]
fn a_child_has_a_say_only_in_its_own_jobs() {
    let mut cluster = Cluster::new(&[4]);
    let (east, east_loan) = lend(&mut cluster, EAST);
    let (west, west_loan) = lend(&mut cluster, WEST);
    let own = cluster.submit(job(shape(Some(1), None, None)));
    cluster.pass();
    report(&mut cluster, WEST, west_loan, placed("n0", &[1]));
    for loan in [west_loan, LoanId(0), LoanId(3), east_loan] {
        report(&mut cluster, EAST, loan, placed("n0", &[1]));
        report(&mut cluster, EAST, loan, Report::Ended(exited(0)));
    }
    assert_eq!(
        [east, west, own].map(|id| cluster.job(id).state()),
        [JobState::Completed, JobState::Running, JobState::Running]
    );
}

#[test]
fn a_child_cannot_claim_the_nodes_of_others() {
    let mut cluster = Cluster::new(&[4]);
    let (id, loan) = lend(&mut cluster, EAST);
    report(&mut cluster, EAST, loan, placed("n0,c2/n0", &[1, 1]));
    assert_eq!(
        cluster.job(id).attempt().unwrap().nodelist,
        "c1/n0,c1/c2/n0"
    );
    assert!(cluster.is_idle());
}

#[test]
fn a_malformed_placement_fails_only_its_job() {
    let mut cluster = Cluster::new(&[4]);
    for word in [
        placed("n[0-999999999999]", &[1]),
        placed("n0", &[0]),
        placed("n0", &[1, 1]),
        placed("", &[]),
        placed("n\x1b", &[1]),
    ] {
        let (id, loan) = lend(&mut cluster, EAST);
        report(&mut cluster, EAST, loan, word.clone());
        assert_eq!(cluster.job(id).state(), JobState::Failed, "{word:?}");
    }
}
