//! A real C program, linked with the library in `yogrt`.

use banyan_tests::{Cluster, RunCaptured};
use serde_json::json;

fn build(cluster: &Cluster) {
    let script = r#"make -s -C "$0/../yogrt" install PREFIX="$PWD/yogrt" CFLAGS='-Wall -Wextra -Werror' &&
        cc "$0/programs/remaining.c" -o remaining -Iyogrt/include -Lyogrt/lib -Wl,-rpath,"$PWD/yogrt/lib" -lyogrt"#;
    cluster
        .command("sh")
        .args(["-c", script, env!("CARGO_MANIFEST_DIR")])
        .run()
        .ok();
}

/// Each number in `text`, as minutes, rounded up.
fn minutes(text: &str) -> Vec<i64> {
    let round = |seconds: i64| {
        if seconds < 0 {
            seconds
        } else {
            (seconds + 59) / 60
        }
    };
    text.lines()
        .map(|line| round(line.parse().unwrap()))
        .collect()
}

#[test]
fn rank_0_learns_the_time_left_from_the_instance_or_else_from_the_environment() {
    let cluster = Cluster::up(2);
    build(&cluster);
    let unlimited = format!("{}\n", i32::MAX);
    assert_eq!(cluster.run("run ./remaining").ok(), unlimited);
    assert_eq!(cluster.shell("./remaining").ok(), unlimited);
    assert_eq!(
        minutes(
            &cluster
                .run("run -N2 -t 1h ./remaining")
                .sorted_lines()
                .join("\n")
        ),
        [-1, 60]
    );
    let preset = cluster.shell("YOGRT_REMAINING=600 YOGRT_FUDGE_FACTOR=120 ./remaining");
    assert_eq!(minutes(&preset.ok()), [8]);

    // In steps. The first cannot find `banyan`, and the second runs while the job gets more time.
    cluster.write(
        "script",
        "#!/bin/sh\nbanyan run -n1 env PATH=/nowhere ./remaining\nbanyan run -n1 ./remaining go\n",
    );
    cluster.run("batch -t 1h -o out script").ok();
    banyan_tests::wait_until("both steps have asked", || {
        cluster.read("out").lines().count() == 2
    });
    let id = cluster.list("jobs")[0]["id"].clone();
    cluster.run(&format!("update {id} -t 2h")).ok();
    cluster.write("go", "");
    cluster.run(&format!("wait {id}")).exits(0);
    assert_eq!(minutes(&cluster.read("out")), [60, 60, 60, 120]);

    let shown = cluster.run("run -t 1h banyan timeleft --json").json();
    let is_set = |key: &str| shown[key].as_f64() > Some(3000.0);
    assert_eq!(
        json!([is_set("time_left"), is_set("deadline"), shown["preempted"]]),
        json!([true, true, false])
    );
}
