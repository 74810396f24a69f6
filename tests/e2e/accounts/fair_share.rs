//! Fair share orders the queue, and users can see why.

use banyan_tests::wait_until;

use super::{ADA, BOB, submit, with_accounts};

#[test]
fn the_account_that_has_used_less_goes_first_and_the_other_is_told_why() {
    let Some(mut cluster) = with_accounts("[sched]\nfair_share_interval = '1s'") else {
        return;
    };
    ADA.run(&cluster, "run -n 4 sleep 0.1").ok();
    wait_until("the usage to count", || {
        cluster.list("share -A physics")[0]["usage"].as_f64() > Some(0.0)
    });
    cluster.run("queue stop").ok();
    let job = |name| format!("-c 4 --nice=7 sh -c 'echo {name} >> order'");
    cluster.shell("touch order && chmod 666 order").ok();
    let earlier = submit(&cluster, ADA, &job("ada"));
    let alone = ADA.run(&cluster, "share").ok();
    assert!(
        alone.contains("nobody with waiting jobs ranks above user \"61001\""),
        "{alone}"
    );
    submit(&cluster, BOB, &job("bob"));

    cluster.restart(0);
    let reason = "account \"biology\" has waiting jobs and goes before account \"physics\", because it has \
        33.3% of the shares and 0% of the usage at that level, against 33.3% and 100%";
    let show = format!("show {earlier}");
    for (user, command) in [
        (ADA, "share"),
        (BOB, "share -u 61001"),
        (ADA, &show),
        (BOB, &show),
    ] {
        let text = user.run(&cluster, command).ok();
        assert!(text.contains(reason), "{command}: {text}");
    }
    assert!(
        cluster
            .run(&show)
            .ok()
            .contains("fair share 33333, size 0, QOS 0, partition 0, nice -7")
    );
    let shown = cluster.run(&format!("{show} --json")).json();
    assert_eq!(shown["fair_share"]["rival"]["account"], "biology");
    let factors = shown["priority_factors"].as_object().unwrap().values();
    let sum: f64 = factors.map(|points| points.as_f64().unwrap()).sum();
    assert_eq!(shown["priority"], sum as i64);
    let bob = cluster.list("share -u 61002").pop().unwrap();
    assert!(bob["level"].is_null() && bob["factor"] == 1.0, "{bob}");

    cluster.run("queue start --wait").ok();
    assert_eq!(cluster.read("order"), "bob\nada\n");
    assert!(cluster.run(&format!("{show} --json")).json()["priority_factors"].is_null());
}
