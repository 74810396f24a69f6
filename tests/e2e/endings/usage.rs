//! The CPU time and memory of a job, while it runs and afterwards.

use banyan_tests::{Cluster, wait_for};

use super::batch;

/// Holds 40 MiB, uses 0.2 s of CPU time, and waits for the file `go`.
const WORK: &str = "import os, time
kept = b'x' * (40 << 20)
while time.process_time() < 0.2: pass
while not os.path.exists('go'): time.sleep(0.05)";

#[test]
fn usage_is_the_sum_over_a_nodes_tasks_and_steps_and_is_shown_live() {
    let cluster = Cluster::plan(1).cores(6).start();
    cluster.write("work.py", WORK);
    let plain = cluster.submit("-n 3 python3 work.py");
    let with_step = batch(&cluster, "-n 3", "banyan run python3 work.py");
    let has_total = |job: &serde_json::Value| {
        job["cpu_time"].as_f64() >= Some(0.5) && job["peak_memory"].as_u64() >= Some(120 << 20)
    };
    for id in [
        plain.to_string(),
        with_step.to_string(),
        format!("{with_step}.0"),
    ] {
        let job = wait_for("the usage so far", || {
            let show = cluster.run(&format!("show --json {id}"));
            (show.status == 0).then(|| show.json()).filter(has_total)
        });
        assert_eq!(job["state"], "running");
    }
    cluster.write("go", "");
    for id in [plain, with_step] {
        let job = cluster.await_job_state(id, "completed");
        assert!(has_total(&job), "{job}");
    }
    assert!(cluster.job(plain)["peak_memory"].as_u64() < Some(180 << 20));
}
