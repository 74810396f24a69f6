//! Both staging programs are one script. It runs the job's directives as commands, which no real site would do.

use banyan_sched::BurstBuffer;
use banyan_tests::{Cluster, Sandbox, wait_until};
use serde_json::json;

use super::{configure, submit};

const STAGER: &str = r#"cd "${0%/*}"
echo "$BANYAN_BB_STAGE $BANYAN_JOB_ID $BANYAN_BB_SIZE_MIB $BANYAN_BB_HAS_RUN" >>log
await() { until [ -e "$1" ]; do sleep 0.02; done; }
eval "case $BANYAN_BB_STAGE in $BANYAN_BB_DIRECTIVES esac""#;
const TABLE: &str = "[burst_buffer]\ncapacity = '10M'\nstage_in = 'stager'\nstage_out = 'stager'\n";

fn start(more_keys: &str) -> Cluster {
    let cluster = Cluster::plan(1).fresh().start();
    cluster.script("stager", STAGER);
    configure(&cluster, &format!("{TABLE}{more_keys}"));
    cluster
}

fn submit_staged(cluster: &Cluster, size: u64, directives: &str) -> u64 {
    let directives = directives.into();
    submit(cluster, "echo run $BANYAN_JOB_ID >>log", |spec| {
        spec.burst_buffer = Some(Box::new(BurstBuffer { size, directives }))
    })
}

fn await_log(cluster: &Cluster, line: &str) {
    wait_until(line, || cluster.read("log").contains(line));
}

#[test]
fn a_job_frees_its_cores_before_its_stage_out_and_ends_after_it() {
    let cluster = start("");
    let first = submit_staged(&cluster, 6, "out) await go;;");
    let second = submit_staged(&cluster, 6, "");
    cluster.submit(&format!("--dependency afterok:{first} touch dependant"));
    await_log(&cluster, "out 1");
    let mut waits = [cluster.spawn("wait 1"), cluster.spawn("wait --all")];
    cluster.run("run --exclusive true").ok();
    cluster.run("cancel 1").ok();
    cluster.run("requeue 1").fails(1, &["is being staged out"]);
    let end_time = cluster.job(first)["end_time"].as_f64().unwrap();
    cluster.run("shutdown").fails(1, &["1 running job"]);
    assert_eq!(cluster.run("timeleft 1").ok(), "0\n");
    assert!(
        cluster
            .run("queue")
            .ok()
            .contains("6 of 10 MiB in use; 0 staging in, 0 ready, 1 staging out")
    );
    assert!(
        cluster
            .run("slurm scontrol show burst")
            .ok()
            .contains("FreeSpace=4MiB")
    );
    assert!(cluster.run("jobs").ok().contains("staged out"));
    assert_eq!(cluster.job(second)["state"], "pending");
    assert!(!waits.iter_mut().any(|wait| wait.has_exited()) && !cluster.path("dependant").exists());
    cluster.write("go", "");
    for wait in waits {
        wait.finish().exits(0);
    }
    assert_eq!(
        cluster.read("log"),
        "in 1 6 0\nrun 1\nout 1 6 1\nin 2 6 0\nrun 2\nout 2 6 1\n"
    );
    assert!(cluster.path("dependant").exists());
    assert_eq!(cluster.job(first)["end_time"], end_time);
}

#[test]
fn a_program_that_fails_or_hangs_fails_its_job_and_leaks_no_space() {
    let cluster = start("timeout = '2s'");
    for (directives, words) in [
        ("in) await never;;", "has not ended in 2s"),
        (
            "in) echo no such file >&2; exit 2;;",
            "exited with status 2: no such file",
        ),
        ("out) exit 3;;", "could not be staged out"),
    ] {
        let job = cluster.await_job_state(submit_staged(&cluster, 10, directives), "failed");
        assert!(job["reason"].as_str().unwrap().contains(words), "{job}");
    }
    assert_eq!(
        cluster.read("log"),
        "in 1 10 0\nout 1 10 0\nin 2 10 0\nout 2 10 0\nin 3 10 0\nrun 3\nout 3 10 1\n"
    );
    assert_eq!(
        cluster.run("queue --json").json()["burst_buffer"]["used_mib"],
        json!(0)
    );
}

#[test]
fn a_cancel_kills_a_stage_in_and_a_restart_repeats_a_stage_out() {
    let mut cluster = start("");
    let has_stager = |cluster: &Cluster, file: &str| {
        banyan_tests::is_alive(cluster.read(file).trim().parse().unwrap())
    };
    submit_staged(
        &cluster,
        1,
        "in) echo $$ >in; echo waits >>log; await never;; out) echo $$ >out; echo lingers >>log; await go;;",
    );
    await_log(&cluster, "waits");
    cluster.run("cancel 1").ok();
    await_log(&cluster, "lingers");
    wait_until("the stage-in is gone", || !has_stager(&cluster, "in"));
    cluster.terminate(0);
    wait_until("the stage-out is gone", || !has_stager(&cluster, "out"));
    cluster.write("go", "");
    cluster.start_agent(0);
    await_log(&cluster, "in 1 1 0\nwaits\nout 1 1 0\nlingers\nout 1 1 0\n");
}

#[test]
fn the_settings_are_checked_and_read_back() {
    let sandbox = Sandbox::default();
    for (text, words) in [
        (
            TABLE.replace("stage_out", "stage_up"),
            ["line 4", "stage_up"],
        ),
        (TABLE.replace("10M", "0"), ["line 2", "capacity"]),
        (
            TABLE.replace("capacity", "max_per_user"),
            ["line 1", "needs capacity"],
        ),
    ] {
        sandbox.write("file", text);
        sandbox.run("config check file").fails(1, &words);
    }
    let cluster = start("max_per_user = '5M'");
    cluster.write("shown.toml", cluster.run("config show").ok());
    assert_eq!(cluster.run("config check shown.toml").ok(), "");
    cluster.write("more.toml", format!("mail_program = '/missing'\n{TABLE}"));
    let checked = cluster.run("config check more.toml").exits(0);
    assert!(
        checked.stderr.contains("/missing cannot be run"),
        "{}",
        checked.stderr
    );
    assert_eq!(
        checked.text(),
        "burst_buffer.max_per_user: \"5M\" -> unset\nmail_program: unset -> \"/missing\"\n"
    );
}
