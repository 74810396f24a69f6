//! The ids of the jobs inside a job, and the log of them that the job keeps.

use banyan_tests::{Cluster, Signal, send_signal, wait_until};
use serde_json::{Value, json};

use super::{GATE, await_no_subinstance, await_output, batch, ended, output};

/// The values of `keys` for each step that `show` lists for a job.
fn steps(cluster: &Cluster, id: u64, keys: &[&str]) -> Value {
    let job = cluster.run(&format!("show --json {id}")).json();
    let values = |step: &Value| Value::from_iter(keys.iter().map(|&key| step[key].clone()));
    job["steps"]
        .as_array()
        .unwrap()
        .iter()
        .map(values)
        .collect()
}

#[test]
fn a_step_has_its_jobs_identity_and_a_submitted_job_its_own() {
    let cluster = Cluster::up(1);
    let say =
        "sh -c 'echo $BANYAN_JOB_ID $BANYAN_JOB_NAME ${BANYAN_STEP_ID-none} $BANYAN_JOB_PATH'";
    let script = format!(
        "banyan run true; banyan run -o 'run-%j-%J-%A-%a-%x-%s' {say}
        banyan submit -W -J own -o 'submit-%j-%x' {say}"
    );
    let array = batch(&cluster, "-J sim -a 5-6 -o out-%j", &script);
    cluster.run(&format!("wait {array}")).ok();
    for (id, index) in [(2, 5), (3, 6)] {
        let file = format!("run-{id}-{id}.1-1-{index}-sim-1");
        assert_eq!(cluster.read(&file), format!("{id} sim 1 {id}.1\n"));
        assert_eq!(
            cluster.read(&format!("submit-{id}.2-own")),
            format!("{id}.2 own none {id}.2\n")
        );
        assert_eq!(cluster.read(&format!("out-{id}")), format!("{id}.2\n"));
    }
}

#[test]
fn an_id_names_the_same_job_inside_and_outside() {
    let cluster = Cluster::up(2);
    let other = cluster.submit("-H true");
    let script = format!(
        "first=$(banyan submit -H true); array=$(banyan submit -a 1-4 -d afterok:$first true)
        banyan jobs --json | jq -c '[.[0].id, .[1].array_id]'
        banyan show --json {other} | jq -c .id
        banyan submit -d afterok:{other} true; banyan show $BANYAN_JOB_ID.9
        {GATE}; banyan wait $first ${{array}}_[3-9] && banyan cancel $BANYAN_JOB_ID; sleep 600"
    );
    let id = batch(&cluster, "", &script);
    await_output(&cluster, id, "ready", 1);
    let printed = output(&cluster, id);
    assert!(printed.starts_with("[\"2.0\",\"2.1\"]\n1\n"), "{printed}");
    for message in ["1 does not run inside job 2", "there is no job 2.9"] {
        assert!(printed.contains(message), "{printed}");
    }

    let listed = cluster.run("jobs 1 2.1").ok();
    assert!(
        listed.contains("\n1 ") && listed.contains("\n2.1_[1-4] "),
        "{listed}"
    );
    assert!(listed.contains("dependency afterok:2.0"), "{listed}");
    cluster
        .run("--in 2 cancel 1")
        .fails(2, &["1 does not run inside job 2"]);
    cluster.run("cancel 2.1_[1-2]").ok();
    cluster.run("release 2.0").ok();
    cluster.write("go", "");
    cluster.await_job_state(id, "cancelled");
    assert_eq!(cluster.job(other)["state"], "pending");

    let states = cluster
        .list("jobs 2.1")
        .iter()
        .map(|job| job["state"].clone())
        .collect::<Value>();
    assert_eq!(
        states,
        json!(["cancelled", "cancelled", "completed", "completed"])
    );
    cluster.run("wait 2.0 2.1_3").ok();
    cluster
        .run("wait 2.1_1")
        .fails(143, &["job 2.1_1 was cancelled"]);
    cluster.run("cancel 2.0").ok();
}

#[test]
fn a_job_three_levels_down_reaches_every_level() {
    let cluster = Cluster::up(1);
    let other = cluster.submit("-H -J outer true");
    cluster.write(
        "inner.sh",
        "banyan submit -H -J inner true; banyan jobs --json 1 2.0 2.0.0 | jq -r '.[].name'",
    );
    let names = cluster.run("alloc banyan alloc -J middle sh inner.sh").ok();
    assert_eq!((other, &*names), (1, "2.0.0\nouter\nmiddle\ninner\n"));
}

#[test]
fn steps_outlive_their_job() {
    let cluster = Cluster::up(2);
    let script = "banyan run -N 2 sh -c 'i=0; while [ $i -lt 20000 ]; do i=$((i+1)); done'
        banyan run -N 1 -n 1 -w n1 sh -c 'exit 3'; banyan submit -H sleep 600";
    let id = batch(&cluster, "-N 2", script);
    ended(&cluster, id, 0);
    await_no_subinstance(&cluster);
    assert_eq!(
        steps(&cluster, id, &["id", "state", "exit_code", "nodelist"]),
        json!([
            ["1.0", "completed", 0, ["n0", "n1"]],
            ["1.1", "failed", 3, ["n1"]],
            ["1.2", "cancelled", null, []]
        ])
    );
    let first = cluster.run("show --json 1.0").json();
    assert!(
        first["cpu_time"].as_f64() > Some(0.0) && first["peak_memory"].as_u64() > Some(0),
        "{first}"
    );
    assert!(
        first["start_time"].as_f64() < first["end_time"].as_f64(),
        "{first}"
    );
    assert_eq!(
        cluster.run("show --json 1.1").json()["command"],
        json!(["sh", "-c", "exit 3"])
    );
    assert!(cluster.run("show 1").ok().contains("sh -c 'exit 3'"));
}

#[test]
fn many_steps_leave_their_totals_and_their_failures() {
    let cluster = Cluster::up(1);
    let script = "banyan submit -a 1-400 sh -c '[ $BANYAN_ARRAY_INDEX != 390 ]'; banyan wait --all";
    let id = batch(&cluster, "-n 2", script);
    ended(&cluster, id, 1);
    let totals = &cluster.run("show --json 1").json()["step_totals"];
    assert_eq!([&totals["ended"], &totals["failed"]], [400, 1]);
    let kept = steps(&cluster, id, &["array_index", "state"]);
    let kept = kept.as_array().unwrap();
    assert!(
        kept.len() < 150 && kept.contains(&json!([390, "failed"])),
        "{kept:?}"
    );
    cluster.run("show 1.0_389").fails(1, &["kept no record"]);
}

#[test]
fn numbering_goes_on_after_a_lost_node() {
    let mut cluster = Cluster::up(5);
    let script = "banyan run -N 1 -n 1 printenv BANYAN_STEP_ID
        [ $BANYAN_ATTEMPT = 1 ] && exec banyan run sleep 600; banyan wait $BANYAN_JOB_ID.0";
    let id = batch(&cluster, "-x n[0-2]", script);
    wait_until("both steps", || {
        steps(&cluster, id, &["state"]) == json!([["completed"], ["running"]])
    });
    let node = cluster.job(id)["nodelist"][0].as_str().unwrap()[1..]
        .parse()
        .unwrap();
    cluster.kill_with_keeper(node);
    let printed = ended(&cluster, id, 0);
    assert!(
        printed.starts_with("0\n") && printed.ends_with("\n2\n"),
        "{printed}"
    );
    assert_eq!(
        steps(&cluster, id, &["id", "state"]),
        json!([
            ["1.0", "completed"],
            ["1.1", "cancelled"],
            ["1.2", "completed"]
        ])
    );
    await_no_subinstance(&cluster);
}

#[test]
fn a_lost_node_leaves_no_unreported_number_to_be_used_again() {
    let mut cluster = Cluster::up(5);
    // The long commands use up the recorder's burst of reports.
    let script = "long=$(printf %0250d 0)
        [ $BANYAN_ATTEMPT = 1 ] || exec banyan run printenv BANYAN_STEP_ID
        for _ in $(seq 60); do banyan run -J $long true $long; done; echo ready; sleep 600";
    let id = batch(&cluster, "-x n[0-2]", script);
    await_output(&cluster, id, "ready", 1);
    let node = &cluster.job(id)["nodelist"][0];
    cluster.kill_with_keeper(node.as_str().unwrap()[1..].parse().unwrap());
    let printed = ended(&cluster, id, 0);
    let number: u64 = printed.lines().last().unwrap().parse().unwrap();
    assert!(number >= 60, "{printed}");
}

#[test]
fn a_slow_start_of_the_instance_does_not_end_the_script() {
    let cluster = Cluster::up(2);
    let script =
        format!("echo $PPID >first; {GATE}; until banyan run echo ran; do echo again; done");
    let id = batch(&cluster, "-N 2", &script);
    await_output(&cluster, id, "ready", 1);
    let first: u32 = cluster.read("first").trim().parse().unwrap();
    let mut processes = cluster.processes().into_iter();
    let second = processes.find(|(pid, line)| line.contains(" nest ") && *pid != first);
    let second = second.unwrap().0;
    send_signal(second, Signal::SIGSTOP);
    cluster.write("go", "");
    await_output(&cluster, id, "no step can start yet", 1);
    send_signal(second, Signal::SIGCONT);
    assert_eq!(ended(&cluster, id, 0).matches("ran\n").count(), 2);
}

#[test]
fn the_instance_starts_when_it_is_first_used() {
    let cluster = Cluster::up(3);
    let count = |needle: &str| {
        cluster
            .processes()
            .iter()
            .filter(|(_, line)| line.contains(needle))
            .count()
    };
    let script = format!(
        "banyan timeleft; banyan show $BANYAN_JOB_ID >/dev/null; {GATE}
        for _ in 1 2 3; do banyan run -N 3 echo ran & done; wait"
    );
    let id = batch(&cluster, "-N 3", &script);
    await_output(&cluster, id, "ready", 1);
    assert_eq!((count(" nest "), count(" --launched ")), (3, 0));
    cluster.write("go", "");
    assert_eq!(ended(&cluster, id, 0).matches("ran\n").count(), 9);
}

#[test]
fn a_delegated_job_and_its_steps_have_their_origins_ids() {
    let [parent, child] = [0, 2].map(|cores| Cluster::plan(1).cores(cores).fresh().start());
    parent.accept_child("east", &child);
    let bystander = child.submit("-H true");
    let script = "step=$(banyan submit true); banyan wait $step && echo $step
        banyan cancel $BANYAN_JOB_ID; sleep 600";
    let id = batch(&parent, "", script);
    assert_eq!(id, bystander);
    assert!(ended(&parent, id, 143).starts_with("1.0\n"));
    let second_bystander = child.submit("-H true");
    parent.submit("-H true");
    assert_eq!(
        batch(&parent, "", "scancel $SLURM_JOB_ID; sleep 600"),
        second_bystander
    );
    ended(&parent, second_bystander, 143);
    for job in [bystander, second_bystander] {
        assert_eq!(child.job(job)["state"], "pending");
    }
    assert_eq!(
        steps(&parent, id, &["id", "state"]),
        json!([["1.0", "completed"]])
    );
}

#[test]
fn the_ids_that_sacct_adds_name_their_job() {
    let cluster = Cluster::up(1);
    let (plain, script) = (cluster.submit("-H true"), batch(&cluster, "-H", ""));
    let names = cluster.list(&format!("jobs {plain}.0 {script}.batch"));
    assert_eq!([&names[0]["id"], &names[1]["id"]], [plain, script]);
}

#[test]
fn the_steps_of_a_cancelled_job_are_cancelled_and_earlier_failures_stay() {
    let cluster = Cluster::up(1);
    let id = batch(
        &cluster,
        "",
        "banyan run false; banyan run sh -c 'echo ready; exec sleep 600'",
    );
    await_output(&cluster, id, "ready", 1);
    cluster.run(&format!("cancel {id}")).ok();
    ended(&cluster, id, 143);
    assert_eq!(
        steps(&cluster, id, &["state"]),
        json!([["failed"], ["cancelled"]])
    );
}

#[test]
fn a_login_shell_that_replaces_the_path_still_finds_the_jobs_commands() {
    let cluster = Cluster::up(1);
    cluster.write(
        "job.sh",
        "#!/bin/bash -l\nshopt -q login_shell && srun sh -c \"echo \\$SLURM_PROCID ${BASH_ENV-none} $READ\"\n",
    );
    cluster.write("modules", "READ=$READ,modules; PATH=/usr/bin:/bin");
    cluster.write(".profile", "READ=never");
    // The profiles of Lmod and Environment Modules set BASH_ENV.
    for (profile, expected) in [
        ("PATH=/usr/bin:/bin", "0 none profile"),
        ("export BASH_ENV=./modules", "0 ./modules profile,modules"),
    ] {
        cluster.write(".bash_profile", format!("READ=${{READ}}profile; {profile}"));
        cluster
            .shell("env -u BASH_ENV HOME=$PWD banyan batch -W -o out -e err job.sh")
            .ok();
        assert_eq!(cluster.read("out").lines().last(), Some(expected));
    }
}
