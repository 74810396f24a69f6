//! What the comparison with Slurm 22.05 cannot cover: signals, requeues, usage, other users and long listings.

use banyan_tests::{Cluster, RunCaptured, TestUser, wait_until};

use super::{assert_error, await_output, output, start};

#[test]
fn a_signal_reaches_the_steps_the_script_or_both() {
    let cluster = start(Cluster::plan(1));
    let listen = |who| {
        format!(
            "for name in HUP USR1 USR2; do trap \"echo $name >>{who}\" $name; done; touch {who}"
        )
    };
    for who in ["step", "child"] {
        let lines = format!("{}; while :; do sleep 0.02; done 2>/dev/null", listen(who));
        cluster.script(&format!("{who}.sh"), &lines);
    }
    cluster.script(
        "job.sh",
        &format!(
            "{}; ./child.sh & srun ./step.sh & while kill -0 $!; do wait $!; done; echo over >>batch; sleep 600",
            listen("batch")
        ),
    );
    output(&cluster, "sbatch job.sh");
    wait_until("the step", || cluster.path("step").exists());
    wait_until("the child", || cluster.path("child").exists());
    await_output(&cluster, "squeue -hs -n step.sh -o %i", "1.0\n");
    for (option, expected) in [
        ("-s USR1", "USR1\n"),
        ("-b -s USR2", "USR1\nUSR2\n"),
        ("--full --signal SIGHUP", "USR1\nHUP\nUSR2\nHUP\nHUP\n"),
    ] {
        output(&cluster, &format!("scancel {option} 1"));
        await_output(&cluster, "cat step batch child", expected);
    }
    assert_error(
        &cluster,
        "scancel 1.7",
        "scancel: error: Kill job error on job id 1.7: Invalid job id",
    );
    output(&cluster, "scancel 1.0");
    await_output(
        &cluster,
        "tail -1 batch; sacct -nP -o state",
        "over\nRUNNING\nRUNNING\nCANCELLED\n",
    );
    assert_error(
        &cluster,
        "scancel -u ''",
        "scancel: error: --user has an empty value",
    );
    assert_error(
        &cluster,
        "scancel --me ,",
        "scancel: error: Invalid job id ,",
    );
    assert_eq!(super::shell(&cluster, "scancel --me ''").status, 1);
    assert_eq!(cluster.job(1)["state"], "running");
    output(&cluster, "scancel 1.batch");
    cluster.await_job_state(1, "cancelled");
    assert!(
        cluster
            .read("slurm-1.out")
            .contains("*** JOB 1 ON n0 CANCELLED AT")
    );
}

#[test]
fn a_signal_for_a_job_that_is_starting_waits_until_it_runs() {
    let cluster = Cluster::plan(1).cores(2).start_with_hooks();
    cluster.write("all.prolog", "until [ -e go ]; do sleep 0.02; done");
    let jobs = ["named", "filtered"].map(|name| cluster.submit(&format!("-J {name} sleep 600")));
    jobs.iter()
        .for_each(|&id| _ = cluster.await_job_state(id, "starting"));
    let senders =
        ["1", "-n filtered"].map(|job| cluster.spawn(&format!("slurm scancel -v -s USR1 {job}")));
    senders
        .iter()
        .for_each(|sender| _ = sender.await_stderr("Signal 10 to job"));
    cluster.write("go", "");
    for (sender, id) in senders.into_iter().zip(jobs) {
        sender.finish().ok();
        assert_eq!(cluster.await_job_state(id, "failed")["signal"], 10);
    }
}

#[test]
fn a_huge_format_is_printed_piece_by_piece() {
    let cluster = start(Cluster::plan(1));
    output(&cluster, "sbatch -H --wrap true");
    // Each line would take more than the limit of 256 MiB.
    for (command, field) in [
        ("squeue", "%65536i"),
        ("sinfo", "%65536P"),
        ("sacct -j1", "all%65536,"),
    ] {
        let line = format!(
            "ulimit -d 262144; {command} -o {} | head -c 9 | wc -c",
            field.repeat(5000)
        );
        assert_eq!(output(&cluster, &line), "9\n");
    }
    let long_times = format!("SLURM_TIME_FORMAT={} squeue -ho %V", "%255Y".repeat(99));
    assert!(
        super::shell(&cluster, &long_times)
            .stderr
            .contains("invalid SLURM_TIME_FORMAT")
    );
    assert_eq!(
        output(
            &cluster,
            "SQUEUE_FORMAT= squeue -h | wc -w; SACCT_FORMAT= sacct -nj1 | cut -c1"
        ),
        "8\n1\n"
    );
}

#[test]
fn a_requeued_job_has_a_record_for_each_attempt_and_its_script_until_it_ends() {
    let cluster = start(Cluster::plan(1));
    let script = "#!/bin/sh\nsrun true\n[ -n \"$SLURM_RESTART_COUNT\" ] || sleep 600\n";
    cluster.write("job.sh", script);
    output(&cluster, "sbatch job.sh");
    await_output(&cluster, "sacct -nPj1.0 -o state", "COMPLETED\n");
    output(&cluster, "scontrol requeuehold 1");
    await_output(
        &cluster,
        "squeue -hO state:.8,reason:.12,restartcnt:.2",
        " PENDING JobHeldUser 1\n",
    );
    assert_eq!(
        output(
            &cluster,
            "scontrol write batch_script 1 -; banyan show --script 1"
        ),
        script.repeat(2)
    );
    assert!(output(&cluster, "sacct -Bj1").ends_with(&format!("--\n{script}\n")));
    output(&cluster, "scontrol release 1 && banyan wait 1");
    let latest = "1|COMPLETED\n1.batch|COMPLETED\n1.1|COMPLETED\n";
    assert_eq!(output(&cluster, "sacct -nP -o jobid,state"), latest);
    let earlier = "1|REQUEUED\n1.batch|CANCELLED\n1.0|COMPLETED\n";
    assert_eq!(
        output(&cluster, "sacct -DnP -o jobid,state"),
        format!("{earlier}{latest}")
    );
    // After five minutes only `sacct` knows the job.
    assert_eq!(output(&cluster, "squeue -hj1 -t all -o %t"), "CD\n");
    let later = "DONT_FAKE_MONOTONIC=1 faketime -f +6m";
    assert_error(
        &cluster,
        &format!("{later} squeue -j1"),
        "slurm_load_jobs error: Invalid job id",
    );
    assert_eq!(
        output(&cluster, &format!("{later} sacct -nPj1 -o jobid,state")),
        latest
    );
    cluster
        .run("show --script 1")
        .fails(1, &["job 1 has ended"]);
    assert_error(
        &cluster,
        "scontrol requeue 1",
        "Job has already finished for job 1",
    );
}

#[test]
fn sstat_and_seff_give_what_a_step_has_used() {
    let cluster = start(Cluster::plan(1));
    let program = "import os, time\nblock = b'x' * (60 << 20)\nwhile time.process_time() < 1.1: pass\n\
        open('ready', 'w')\nwhile not os.path.exists('go'): time.sleep(0.02)";
    cluster.write("use.py", program);
    output(
        &cluster,
        "sbatch --mem 200 --wrap 'srun /usr/bin/python3 use.py'",
    );
    wait_until("the step", || cluster.path("ready").exists());
    let is_measured = |line: String| match Vec::from_iter(line.trim_end().split(['|', 'K']))[..] {
        ["1.0", "00:00:01", kibibytes, ""] => {
            (60 << 10..120 << 10).contains(&kibibytes.parse::<u32>().unwrap())
        }
        _ => false,
    };
    let fields = "-nP --noconvert -o jobid,avecpu,maxrss";
    wait_until("sstat", || {
        is_measured(cluster.shell(&format!("sstat {fields} 1")).text())
    });
    output(&cluster, "touch go; banyan wait 1");
    assert!(is_measured(output(
        &cluster,
        &format!("sacct {fields} -j 1.0")
    )));
    let report = output(&cluster, "seff 1");
    for part in [
        "State: COMPLETED (exit code 0)\nCores: 1\nCPU Utilized: 00:00:0",
        "% of 200.00 MB (200.00 MB/node)\n",
    ] {
        assert!(report.contains(part), "{report}");
    }
    assert_eq!(cluster.shell("seff 9").exits(2).stderr, "Job not found.\n");
}

#[test]
fn partitions_are_made_and_changed_and_what_banyan_lacks_is_refused_by_name() {
    let cluster = start(Cluster::plan(2));
    let commands = "create PartitionName=new Nodes=n1 MaxTime=5\\nupdate part=new default=yes state=drain\\nupdate node=n1 weight=7\\n";
    output(&cluster, &format!("printf '{commands}' | scontrol"));
    assert_eq!(
        output(&cluster, "sinfo -ho '%P %a %l %N %w'"),
        "all up infinite n[0-1] 1+\nnew* drain 5:00 n1 7\n"
    );
    assert_eq!(
        output(&cluster, "scontrol delete partition=new; sinfo -ho %P"),
        "all*\n"
    );
    output(&cluster, "sbatch -N2 --wrap 'sleep 600'");
    await_output(&cluster, "squeue -ho %N", "n[0-1]\n");
    assert!(output(&cluster, "scontrol -d show job 1").contains("\n     Nodes=n[0-1] CPUs=1 Mem="));
    output(&cluster, "scontrol update job=1 numnodes=1");
    await_output(&cluster, "squeue -ho '%N %C'", "n0 1\n");
    for (line, message) in [
        (
            "scontrol update part=all maxtime=5 defaulttime=6",
            "scontrol: error: the default time or size",
        ),
        ("squeue --json", "squeue: error: --json is not supported"),
        (
            "sacct --env-vars",
            "sacct: error: --env-vars is not supported",
        ),
        ("sinfo -M other", "sinfo: error: No cluster 'other'"),
        ("scontrol top 1", "scontrol: error: top is not supported"),
        (
            "scontrol update job=1 Reboot=1",
            "Update of this parameter is not supported: Reboot=1",
        ),
    ] {
        assert_error(&cluster, line, message);
    }
}

#[test]
fn a_listing_of_many_large_jobs_spans_pages_and_the_history() {
    let cluster = start(Cluster::plan(1));
    let job = |number| {
        let (name, comment) = (format!("job\x1b{number}"), format!("{number:01000}"));
        serde_json::json!({"command": ["true"], "name": name, "comment": comment, "hold": true})
            .to_string()
            + "\n"
    };
    cluster.write("jobs", String::from_iter((1..=1500).map(job)));
    cluster.run("submit --from jobs").ok();
    let expected = String::from_iter(
        (1..=1500).map(|number| format!("{number}|job\\u{{1b}}{number}|{number:01000}\n")),
    );
    assert!(output(&cluster, "squeue -ho '%i|%j|%k'") == expected);
    assert!(output(&cluster, "scancel --me; sacct -nP -o jobid,jobname,comment") == expected);
    assert_eq!(
        output(&cluster, "squeue -h; sacct -nPj1,1500 -o state"),
        "CANCELLED\nCANCELLED\n"
    );
}

#[test]
fn another_user_sees_no_paths_and_cancels_nothing() {
    let Some(cluster) = Cluster::plan(1).fresh().start_for_users() else {
        return;
    };
    let (ada, bob) = (TestUser { uid: 61001 }, TestUser { uid: 61002 });
    let run = |user: TestUser, line: &str| {
        user.command(&cluster, "sh")
            .args(["-c", &format!("banyan slurm {line} 2>&1")])
            .run()
    };
    cluster.write("secret.sh", "#!/bin/sh\nsrun echo secret\nsleep 600\n");
    run(ada, "sbatch -J job -o secret.out secret.sh").ok();
    run(bob, "sbatch -H --wrap true").ok();
    wait_until("the step", || {
        run(ada, "sacct -nPj1.0 -o state").text() == "COMPLETED\n"
    });
    for line in [
        "squeue -o %all",
        "scontrol -d show job 1",
        "sacct -aP -o all",
        "scontrol write batch_script 1 -",
        "sacct -B -j 1",
    ] {
        assert!(run(ada, line).ok().contains("secret"), "{line}");
        assert!(!run(bob, line).text().contains("secret"), "{line}");
    }
    assert!(cluster.run("show --script 1").ok().contains("secret"));
    assert_eq!(run(bob, "sacct -nX -o jobid").ok(), "");
    // A job of the same name does not keep a user from changing their own.
    run(ada, "sbatch -H -J wrap --wrap true").ok();
    run(bob, "scontrol update job=2 starttime=now+1hour").ok();
    run(bob, "scontrol release jobname=wrap").exits(1);
    assert_eq!(
        run(bob, "squeue -hj 2,3 -S i -o %r").ok(),
        "BeginTime\nJobHeldUser\n"
    );
    run(ada, "scancel 3").ok();
    assert!(
        run(bob, "scancel 1 2")
            .exits(1)
            .text()
            .contains("job id 1: Access/permission denied")
    );
    assert_eq!(run(bob, "scancel -p all").ok(), "");
    assert_eq!(
        run(bob, "squeue -j 1,2 -t all -ho '%i %t'").ok(),
        "2 CA\n1 R\n"
    );
}

#[test]
fn a_limit_a_deadline_and_a_lost_node_have_their_own_states() {
    let cluster = start(Cluster::plan(1));
    output(
        &cluster,
        "sbatch -t 0:01 --wrap 'sleep 600'; sbatch -H -t 0:01 --deadline now+8 --wrap true",
    );
    let states = "squeue -h -t all -Si -o '%T %r'";
    await_output(&cluster, states, "TIMEOUT TimeLimit\nDEADLINE DeadLine\n");
    output(&cluster, "sbatch --no-requeue --wrap 'sleep 600'");
    await_output(&cluster, "squeue -ho %t", "R\n");
    output(
        &cluster,
        "scontrol update node=n0 state=down reason=test; sbatch -w n0 --wrap true",
    );
    await_output(
        &cluster,
        &format!("{states} -j3,4"),
        "NODE_FAIL NodeDown\nPENDING ReqNodeNotAvail\n",
    );
}

#[test]
fn a_job_that_outlives_its_time_limit_is_completing() {
    let cluster = start(Cluster::plan(1).config("[sched]\nkill_grace = '10m'"));
    output(
        &cluster,
        "sbatch --wrap 'trap \"\" TERM; touch ready; sleep 600'",
    );
    wait_until("the trap", || cluster.path("ready").exists());
    output(&cluster, "banyan update 1 -t 1s");
    await_output(&cluster, "squeue -ho %T", "COMPLETING\n");
    output(&cluster, "banyan signal KILL 1");
}

#[test]
fn a_job_whose_file_cannot_be_opened_has_no_exit_code_of_success() {
    let cluster = start(Cluster::plan(1));
    output(&cluster, "sbatch -o missing/out --wrap true");
    await_output(&cluster, "sacct -nXP -o state,exitcode", "FAILED|0:53\n");
}
