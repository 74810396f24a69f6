//! Preemption by tier and by QOS, in each mode.

use banyan_tests::{Cluster, wait_until};

use super::{UNTIL_GO, await_pid, await_reason, await_stopped, output, start};

/// Notes its attempts and its signals in `log`, and ends only once `leave` exists.
const VICTIM: &str = "trap 'echo TERM >>log' TERM; trap 'echo USR1 >>log' USR1
    echo $$ >pid; echo start $BANYAN_JOB_ID >>log
    until [ -e leave ]; do sleep 0.02; done 2>/dev/null; rm leave";

/// How the urgent job gets its right to preempt.
#[derive(Clone, Copy)]
enum Right {
    Tier,
    Qos,
}

/// A cluster whose only core a victim holds, and the option that makes a job urgent.
fn with_victim(right: Right, mode: &str, grace: &str) -> (Cluster, &'static str) {
    let (cluster, urgent) = match right {
        Right::Tier => {
            let low = format!("{{ name = 'low', preempt = '{mode}', preempt_grace = '{grace}' }}");
            (
                start(&format!(
                    "sched.kill_grace = '200ms'\npartition = [{low}, {{ name = 'high', tier = 1 }}]"
                )),
                "-p high",
            )
        }
        Right::Qos => {
            let cluster = start("sched.kill_grace = '200ms'");
            let script = format!(
                "banyan account add lab && banyan account add lab -u $(id -u) &&
                banyan qos set normal --preempt-mode {mode} --preempt-grace {grace} &&
                banyan qos add high --preempt normal && banyan account set root --grant-qos high"
            );
            cluster.shell(&script).ok();
            (cluster, "-q high")
        }
    };
    cluster.script("victim.sh", VICTIM);
    assert_eq!(cluster.submit("--mem 100 -o out ./victim.sh"), 1);
    await_log(&cluster, "start 1\n");
    (cluster, urgent)
}

#[track_caller]
fn await_log(cluster: &Cluster, expected: &str) {
    wait_until(expected, || cluster.read("log") == expected);
}

#[test]
fn a_victim_is_warned_and_knows_its_deadline_while_the_urgent_job_waits() {
    for (right, mode, signal) in [
        (Right::Tier, "checkpoint", "USR1"),
        (Right::Qos, "requeue", "TERM"),
    ] {
        let (cluster, urgent) = with_victim(right, mode, "10m");
        let urgent = cluster.submit(&format!("{urgent} {UNTIL_GO}"));
        await_log(&cluster, &format!("start 1\n{signal}\n"));
        let preemption = &cluster.job(1)["preemption"];
        let grace = preemption["deadline"].as_f64().unwrap() - preemption["time"].as_f64().unwrap();
        assert_eq!((&preemption["by"], grace.round()), (&urgent.into(), 600.0));
        let left: u64 = output(&cluster, "banyan timeleft 1").parse().unwrap();
        assert!((400..=600).contains(&left), "{left}");
        assert!(
            cluster
                .run("show 1")
                .ok()
                .contains("by job 2; it is stopped at")
        );
        wait_until("the notice", || {
            cluster
                .read("out")
                .contains("is preempted by job 2, and will be stopped in")
        });
        await_reason(&cluster, urgent, "waiting for job 1 to make room");
        assert_eq!(
            output(&cluster, "squeue -hj2 -o '%T %r'"),
            "PENDING Resources"
        );
        let times = "SLURM_TIME_FORMAT=%s squeue -hj1 -O EndTime:-,PreemptTime:";
        assert_eq!(output(&cluster, &format!("echo $(($({times})))")), "600");

        cluster.write("leave", "");
        cluster.await_job_state(urgent, "running");
        assert_eq!(cluster.job(1)["state"], "pending");
        cluster.write("go", "");
        await_log(&cluster, &format!("start 1\n{signal}\nstart 1\n"));
        assert_eq!(
            output(&cluster, "sacct -nPXD -j1 -o jobid,state"),
            "1|PREEMPTED\n1|RUNNING"
        );
    }
}

#[test]
fn a_victim_that_outstays_its_grace_is_killed_and_ends_as_preempted() {
    for right in [Right::Tier, Right::Qos] {
        let (cluster, urgent) = with_victim(right, "cancel", "300ms");
        cluster.run(&format!("run {urgent} true")).ok();
        cluster
            .run("wait 1")
            .fails(137, &["job 1 was preempted by job 2"]);
        assert!(
            cluster
                .read("out")
                .contains("is being stopped: preempted by job 2")
        );
        assert_eq!(cluster.list("jobs -t preempted")[0]["id"], 1);
        assert_eq!(
            output(&cluster, "squeue -ht pr -o %i%t; sacct -nPX -j1 -o state"),
            "1PR\nPREEMPTED"
        );
    }
}

#[test]
fn preemptions_use_up_no_attempts() {
    let (cluster, urgent) = with_victim(Right::Tier, "requeue", "0");
    for starts in 2..=7 {
        cluster.run(&format!("run {urgent} true")).ok();
        wait_until("the victim to start again", || {
            cluster.read("log").matches("start 1").count() == starts
        });
    }
    cluster.write("leave", "");
    cluster.run("wait 1").ok();
}

#[test]
fn a_victim_is_suspended_only_where_its_memory_leaves_room() {
    for right in [Right::Tier, Right::Qos] {
        let (cluster, urgent) = with_victim(right, "suspend", "0");
        let pid = await_pid(&cluster, "pid");
        let too_large = cluster.submit(&format!("{urgent} --mem 950 true"));
        // This gives the scheduler a second in which it could preempt.
        cluster.run("run --immediate=1 true").exits(1);
        assert_eq!(
            [1, too_large].map(|id| cluster.job(id)["state"].clone()),
            ["running", "pending"]
        );
        cluster.run(&format!("cancel {too_large}")).ok();

        let urgent = cluster.submit(&format!("{urgent} --mem 900 {UNTIL_GO}"));
        cluster.await_job_state(urgent, "running");
        await_stopped(pid, true);
        assert_eq!(cluster.job(1)["state"], "suspended");
        cluster.run("resume 1").fails(1, &["more urgent job"]);
        cluster.write("go", "");
        await_stopped(pid, false);
        cluster.write("leave", "");
        cluster.run("wait 1").ok();
        assert_eq!(cluster.read("log"), "start 1\n");
    }
}

#[test]
fn the_terms_are_listed_dumped_and_checked() {
    let cluster = start("");
    let script = "sacctmgr -iQ add qos z PreemptMode=cancel GraceTime=90 PreemptExemptTime=5 &&
        sacctmgr -iQ add qos a && sacctmgr -iQ modify qos a set Preempt+=z &&
        sacctmgr -iQ modify qos normal set Preempt=a";
    cluster.shell(script).ok();
    let listing =
        "sacctmgr -nP show qos format=name,preempt,preemptmode,gracetime,preemptexempttime | sort";
    let terms = "a|z|cluster|00:00:00|\nnormal|a|cluster|00:00:00|\nz||cancel|00:01:30|00:05:00";
    assert_eq!(output(&cluster, listing), terms);
    cluster
        .run("qos set z --preempt normal")
        .fails(1, &["cycle: z preempts normal preempts a preempts z"]);
    cluster
        .run("qos set z --preempt none,b")
        .fails(1, &["no QOS"]);
    cluster
        .run("qos set z --preempt-mode gang")
        .fails(2, &["is not off, cancel"]);
    cluster
        .run("qos set z --preempt-grace 2d")
        .fails(1, &["at most a day"]);
    assert!(
        cluster
            .run("qos")
            .ok()
            .contains("cancel, grace 1m30s, exempt 5m")
    );
    // The dump names a QOS before its line, and the present lists would form a cycle with it.
    let script = "sacctmgr dump c file=dump && sacctmgr -iQ delete qos a &&
        banyan qos set z --preempt normal --preempt-mode none --preempt-exempt none &&
        banyan qos set normal --preempt-mode suspend 2>warning && sacctmgr -iQ load dump clean=qos";
    cluster.shell(script).ok();
    assert_eq!(output(&cluster, listing), terms);
    assert!(cluster.read("warning").contains("keeps its memory"));

    let script = "scontrol update partition=all PriorityTier=3 PreemptMode=suspend GraceTime=7 OverSubscribe=FORCE:2
        sinfo -ho '%p %M %h'; banyan config show >shown.toml";
    assert_eq!(output(&cluster, script), "3 SUSPEND FORCE:2");
    let partition = &cluster.run("queue --json").json()["partitions"][0];
    assert_eq!(
        (&partition["sharing"], &partition["preempt_grace"]),
        (&"always:2".into(), &7.0.into())
    );
    let warnings = cluster.run("config check shown.toml").exits(0).stderr;
    for needle in [
        "no partition of a higher tier",
        "keeps its memory",
        "has the instance's settings",
    ] {
        assert!(warnings.contains(needle), "{warnings}");
    }
    cluster.write("tree.toml", "switch = [{ name = 'top', switches = 's[0-1]' }, { name = 's0', nodes = 'n0' }, { name = 's1', nodes = 'n1' }]");
    cluster.run("config apply tree.toml").ok();
    assert_eq!(
        output(&cluster, "scontrol show topology n1"),
        "SwitchName=top Level=1 LinkSpeed=1 Nodes=n[0-1] Switches=s[0-1]\nSwitchName=s1 Level=0 LinkSpeed=1 Nodes=n1"
    );
}

#[test]
fn a_victim_in_the_foreground_is_warned_on_its_standard_error() {
    let low = "{ name = 'low', preempt = 'cancel', preempt_grace = '10m' }";
    let cluster = start(&format!(
        "partition = [{low}, {{ name = 'high', tier = 1 }}]"
    ));
    cluster.script("victim.sh", VICTIM);
    let victim = cluster.spawn("run ./victim.sh");
    await_log(&cluster, "start 1\n");
    cluster.submit("-p high true");
    await_log(&cluster, "start 1\nTERM\n");
    cluster.write("leave", "");
    assert_eq!(
        victim.finish().exits(143).stderr,
        "banyan: job 1 is preempted by job 2, and will be stopped in 10m\nbanyan: job 1 was preempted by job 2\n"
    );
}
