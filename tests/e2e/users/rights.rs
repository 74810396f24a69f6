//! What a user's job has, and what others see of it.

use std::os::unix::fs::MetadataExt;

use banyan_tests::{MPI_SETTINGS, Program, RunCaptured};
use serde_json::json;

use super::{ADA, BOB, OPERATOR, multi_user_cluster, submit};

#[test]
fn a_job_has_its_users_ids_and_nothing_of_the_agents() {
    let Some(cluster) = multi_user_cluster(2) else {
        return;
    };
    let script = r#"grep -E '^(Uid|Gid|Groups|CapPrm|CapEff|CapAmb):' /proc/$$/status; ls /proc/$$/fd
        cat key n1/identity /proc/$PPID/environ 2>/dev/null; kill -0 $PPID 2>/dev/null || echo apart >/dev/stdout"#;
    cluster.write("look", script);
    let seen = ADA.run(&cluster, "run -w n1 --mpi none bash look").ok();
    let (ids, none) = ("61001 61001 61001 61001", "0000000000000000");
    assert_eq!(
        Vec::from_iter(seen.split_whitespace()).join(" "),
        format!(
            "Uid: {ids} Gid: {ids} Groups: 61101 CapPrm: {none} CapEff: {none} CapAmb: {none} 0 1 2 255 apart"
        )
    );
    let terminal = ADA
        .run(&cluster, "run --pty sh -c 'stat -c %u $(tty)'")
        .ok();
    assert_eq!(terminal.trim(), "61001");
}

#[test]
fn what_a_job_names_is_opened_with_its_users_rights() {
    let Some(cluster) = multi_user_cluster(1) else {
        return;
    };
    cluster
        .shell("mkdir -m 700 vault; echo secret >precious; chmod 600 precious; ln -s precious link")
        .ok();
    cluster.shell("mkdir -m 770 team; chgrp 61101 team").ok();
    for options in [
        "-o precious",
        "-e link",
        "-o vault/new",
        "-i precious",
        "-D vault",
        "-o /proc/self/fd/2",
    ] {
        let finished = ADA.run(&cluster, &format!("run {options} cat"));
        assert!(
            finished.status != 0 && finished.stdout.is_empty(),
            "{options}"
        );
        assert!(
            finished.stderr.contains("Permission denied") || options.contains("/proc"),
            "{}",
            finished.stderr
        );
    }
    assert_eq!(cluster.read("precious"), "secret\n");
    assert!(!cluster.path("vault/new").exists());
    ADA.run(&cluster, "run -o team/out echo hi").ok();
    let file = cluster.path("team/out").metadata().unwrap();
    assert_eq!((file.uid(), file.gid(), file.len()), (ADA.uid, ADA.uid, 3));
    // The threads that took a user's rights have their own again.

    cluster.run("run -o own -D vault true").ok();
    assert_eq!(cluster.node(0)["drained"], false);
}

#[test]
fn others_learn_no_path_from_why_a_job_has_failed() {
    let Some(cluster) = multi_user_cluster(1) else {
        return;
    };
    for options in [
        "/secret/program",
        "-D /secret true",
        "-o /secret/out true",
        "-i /secret/in true",
    ] {
        let id = submit(&cluster, ADA, &format!("-J public {options}"));
        let views = [
            format!("wait {id}"),
            format!("show {id}"),
            format!("show {id} --json"),
            format!("jobs {id}"),
            format!("jobs {id} --json"),
        ];
        for (user, sees) in [(ADA, true), (BOB, false), (OPERATOR, false)] {
            let shown = views.iter().map(|view| user.run(&cluster, view));
            let shown = String::from_iter(shown.map(|shown| shown.text() + &shown.stderr));
            assert!(shown.contains("failed"), "{shown}");
            assert_eq!(shown.contains("/secret"), sees, "{shown}");
        }
    }
}

#[test]
fn others_see_a_jobs_line_and_neither_its_command_nor_its_output() {
    let Some(cluster) = multi_user_cluster(1) else {
        return;
    };
    let id = submit(
        &cluster,
        ADA,
        "--wait -J public --export ALL,WORD=secret echo secret",
    );
    ADA.run(&cluster, "cron add @yearly -J public echo secret")
        .ok();
    for user in [BOB, OPERATOR] {
        let line = &user.run(&cluster, "jobs --all --json").json()[0];
        assert_eq!(
            json!([line["name"], line["user"]]),
            json!(["public", "61001"])
        );
        for listing in [
            format!("show {id}"),
            format!("show {id} --json"),
            "cron list --json".into(),
        ] {
            let shown = user.run(&cluster, &listing).ok();
            assert!(
                shown.contains("public") && !shown.contains("secret"),
                "{shown}"
            );
        }
        user.run(&cluster, &format!("logs {id}"))
            .fails(1, &["permission denied"]);
    }
    assert_eq!(ADA.run(&cluster, &format!("logs {id}")).ok(), "secret\n");
    assert!(
        ADA.run(&cluster, &format!("show {id}"))
            .ok()
            .contains("echo secret")
    );
    BOB.run(&cluster, "exec id")
        .fails(1, &["only the administrator"]);
    BOB.run(&cluster, "drain n0")
        .fails(1, &["only an operator"]);
    assert!(
        BOB.run(&cluster, "doctor")
            .exits(0)
            .stderr
            .contains("only this node")
    );
}

#[test]
fn each_user_has_keys_of_their_own() {
    let Some(cluster) = multi_user_cluster(2) else {
        return;
    };
    cluster.run("kvs put name root").ok();
    ADA.run(&cluster, "kvs put name ada").ok();
    cluster.write("large", "x".repeat(600_000));
    ADA.run(&cluster, "kvs put large --file large").ok();
    BOB.run(&cluster, "kvs get name").exits(3);
    BOB.run(&cluster, "kvs get user/61001/name").exits(3);
    assert_eq!(BOB.run(&cluster, "kvs ls").ok(), "");
    BOB.run(&cluster, "kvs put name bob").ok();
    BOB.run(&cluster, "kvs rm -r n").ok();
    assert_eq!(ADA.run(&cluster, "kvs ls").ok(), "large\nname\n");
    assert_eq!(ADA.run(&cluster, "kvs get --cached name").ok(), "ada");
    assert_eq!(ADA.run(&cluster, "kvs get large").ok().len(), 600_000);
    assert_eq!(
        cluster.run("kvs ls").ok(),
        "name\nuser/61001/large\nuser/61001/name\n"
    );
}

#[test]
fn a_users_batch_job_and_mpi_programs_run_as_that_user() {
    let Some(cluster) = multi_user_cluster(2) else {
        return;
    };
    for (program, name) in [(Program::Mpich, "mpich"), (Program::OpenMpi, "openmpi")] {
        cluster
            .command("cp")
            .args([program.path(), name])
            .run()
            .ok();
        let mut run = ADA.command(&cluster, "banyan");
        run.args(["run", "-N2", &format!("./{name}")])
            .envs(MPI_SETTINGS);
        assert_eq!(run.run().ok(), "size=2 sum=1 leaders=0,1\n");
    }
    cluster.script(
        "job.sh",
        "banyan run id -u; until [ -e go ]; do sleep 0.02; done",
    );
    let id = ADA.run(&cluster, "batch -N2 job.sh").ok();
    let id: u64 = id.trim_end().parse().unwrap();
    let output = format!("banyan-{id}.out");
    banyan_tests::wait_until("the step", || cluster.read(&output) == "61001\n61001\n");
    assert_eq!(
        ADA.run(&cluster, &format!("--in {id} run -n 1 id -u")).ok(),
        "61001\n"
    );
    BOB.run(&cluster, &format!("--in {id} nodes"))
        .fails(1, &["permission denied"]);
    cluster.write("go", "");
    BOB.run(&cluster, &format!("wait {id}")).ok();
}

#[test]
fn only_an_operator_lifts_an_operators_hold() {
    let Some(cluster) = multi_user_cluster(1) else {
        return;
    };
    let id = submit(&cluster, ADA, "--hold --begin now+1hour true");
    let [hold, release] = ["hold", "release"].map(|verb| format!("{verb} {id}"));
    OPERATOR.run(&cluster, &hold).ok();
    assert!(ADA.run(&cluster, "jobs").ok().contains("by an operator"));
    // Holding it again does not make the hold the owner's.
    ADA.run(&cluster, &hold).ok();
    let denied = ADA.run(&cluster, &release);
    assert!(denied.status == 1 && denied.stderr.contains("an operator has held"));
    OPERATOR.run(&cluster, &release).ok();
    ADA.run(&cluster, &hold).ok();
    ADA.run(&cluster, &release).ok();
    assert_eq!(cluster.list("jobs")[0]["held"], false);
}

#[test]
fn logs_shows_the_administrator_no_file_that_the_jobs_owner_does_not_own() {
    let Some(cluster) = multi_user_cluster(1) else {
        return;
    };
    cluster
        .shell("mkdir -m 777 open; echo secret >precious; chmod 600 precious")
        .ok();
    let id = submit(&cluster, ADA, "--wait -o open/out echo hello");
    assert_eq!(cluster.run(&format!("logs {id}")).ok(), "hello\n");
    cluster.shell("ln -sf ../precious open/out").ok();
    let finished = cluster.run(&format!("logs {id}"));
    assert_eq!(finished.text(), "");
    finished.fails(1, &["no regular file of the job's owner"]);
}
