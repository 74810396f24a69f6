//! Arrays of nearly the largest size.

use banyan_tests::Cluster;

#[test]
fn a_range_may_have_more_members_than_fit_in_one_call() {
    let cluster = Cluster::up(1);
    cluster.submit("-a 0-70000 --begin now+1hour true");
    cluster.run("hold 1_[1-70000]").ok();
    let members = cluster.list("jobs 1_[0-70000]");
    let held = members.iter().filter(|job| job["held"] == true);
    assert_eq!((members.len(), held.count()), (70_001, 70_000));
}
