//! Jobs with very long commands and environments, and very large arrays.

use banyan_tests::Cluster;

/// Seven words of 100 KB, as Linux takes none of more than 128 KiB.
const WORDS: &str = r#"w=$(head -c 100000 /dev/zero | tr '\0' w); set -- $w $w $w $w $w $w $w"#;

#[test]
fn a_long_command_reaches_its_tasks_whole_and_is_shown_until_they_end() {
    let cluster = Cluster::up(4);
    let script = format!(
        r#"{WORDS}; banyan submit --hold -N 4 sh -c 'echo $# $(echo "$@" | wc -c)' sh "$@""#
    );
    let id = cluster.shell(&script).ok().trim().to_owned();
    let shown = || cluster.run(&format!("show {id}")).ok().len();
    assert!(shown() > 700_000);
    cluster.run(&format!("release {id}")).ok();
    cluster.run(&format!("wait {id}")).ok();
    assert_eq!(
        cluster.run(&format!("logs {id}")).ok(),
        "7 700007\n".repeat(4)
    );
    assert!((1000..5000).contains(&shown()));
}

#[test]
fn every_member_of_an_array_has_its_large_environment() {
    let cluster = Cluster::up(5);
    let check = r#"test ${#A} = 100000 -a "$A" = "$G""#;
    let submit = format!(
        "{WORDS}; A=$w B=$w C=$w D=$w E=$w F=$w G=$w banyan submit --wait -a 1-100 sh -c '{check}'"
    );
    cluster.shell(&submit).ok();
}

#[test]
#[ignore = "long"]
fn a_range_may_have_more_members_than_fit_in_one_call() {
    let cluster = Cluster::up(1);
    cluster.submit("-a 0-70000 --begin now+1hour true");
    cluster.run("hold 1_[1-70000]").ok();
    let members = cluster.list("jobs 1_[0-70000]");
    let held = members.iter().filter(|job| job["held"] == true);
    assert_eq!((members.len(), held.count()), (70_001, 70_000));
}
