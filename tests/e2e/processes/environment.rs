//! Variables, limits, and the scripts around each task.

use banyan_tests::{Cluster, Program, RunCaptured, Signal};

use super::write_script;

#[test]
fn tasks_know_their_job() {
    let cluster = Cluster::up(2);
    let task = "echo $BANYAN_JOB_NAME $BANYAN_PARTITION $BANYAN_CPUS_PER_TASK $BANYAN_NODE_INDEX/$BANYAN_NODE_COUNT $BANYAN_LOCAL_SIZE";
    let run = cluster.banyan("run -J sim -N 2 -c 2 sh -c").arg(task).run();
    assert_eq!(run.sorted_lines(), ["sim all 2 0/2 1", "sim all 2 1/2 1"]);
}

#[test]
fn export_and_propagate_narrow_what_is_inherited() {
    let cluster = Cluster::up(1);
    let run = |options: &str| {
        let task = "/bin/sh -c 'echo ${A-no} ${B-no} $BANYAN_RANK $(ulimit -n)'";
        cluster
            .shell(&format!(
                "ulimit -Sn 99; A=1 B=2 banyan run {options} {task}"
            ))
            .ok()
    };
    assert_eq!(run("--export NONE --propagate"), "no no 0 99\n");
    assert_eq!(
        run("--export A,B=x,BANYAN_RANK=7 --propagate=stack,nofile"),
        "1 x 0 99\n"
    );
    let own = cluster.shell("ulimit -n").ok();
    assert_eq!(run("--export ALL --propagate=NONE"), format!("1 2 0 {own}"));
    cluster
        .run("run --propagate=STACKS true")
        .fails(2, &["STACKS", "MEMLOCK"]);
}

#[test]
fn a_task_prolog_changes_variables_and_an_epilog_follows() {
    let cluster = Cluster::up(1);
    let prolog = "echo export A=rank $BANYAN_RANK; echo unset HOME; echo noise; echo print before";
    write_script(&cluster, "prolog", prolog);
    write_script(&cluster, "epilog", "echo after $A");
    let run = |rest: &str| cluster.run(&format!("run --task-prolog prolog {rest}"));
    assert_eq!(
        run("sh -c 'echo $A ${HOME-no}'").ok(),
        "before\nrank 0 no\n"
    );
    let failed = run("--task-epilog ./epilog sh -c 'echo task; exit 4'").exits(4);
    assert_eq!(failed.text(), "before\ntask\nafter rank 0\n");
    run("--task-epilog epilog sh -c 'kill -SEGV $$'").exits(139);
    assert_eq!(cluster.job(3)["signal"], 11);
    assert_explains(run("no-such-program"), 127, "no-such-program");
}

/// Asserts that one line from the task's node has `needle`, and that `run` then names the task if it failed.
#[track_caller]
fn assert_explains(run: banyan_tests::Finished, status: i32, needle: &str) {
    let stderr = run.exits(status).stderr;
    let (first, rest) = stderr.split_once('\n').expect("there is a line");
    assert!(
        first.starts_with("banyan: n0: ") && first.contains(needle),
        "{stderr}"
    );
    let ending = format!("n0: rank 0 exited with status {status}\n");
    assert!(
        if status == 0 {
            rest.is_empty()
        } else {
            rest.ends_with(&ending)
        },
        "{stderr}"
    );
}

#[test]
fn a_failed_prolog_fails_its_task_and_a_failed_epilog_does_not() {
    let cluster = Cluster::up(1);
    write_script(&cluster, "failing", "exit 3");
    write_script(&cluster, "hanging", "sleep 1000");
    for (option, status, needle) in [
        ("--task-prolog failing", 3, "prolog"),
        ("--task-prolog missing", 1, "No such file"),
        ("--task-epilog failing", 0, "epilog"),
        ("--task-epilog hanging", 0, "killed after 5s"),
    ] {
        let run = cluster.run(&format!("run {option} echo task"));
        assert_eq!(run.text().is_empty(), status != 0, "{option}");
        assert_explains(run, status, needle);
    }
}

#[test]
fn an_epilog_follows_a_task_that_is_signalled() {
    let cluster = Cluster::up(1);
    write_script(&cluster, "epilog", "echo after");
    let run = cluster.spawn("run --task-epilog epilog sh -c 'echo ready; exec sleep 1000'");
    run.await_stdout("ready", 1);
    run.signal(Signal::SIGTERM);
    assert_eq!(run.finish().exits(143).text(), "ready\nafter\n");
}

#[test]
fn tasks_may_lock_what_their_node_allows_unless_that_limit_is_asked_for() {
    let cluster = Cluster::up(1);
    let run = |options: &str| {
        let script = format!("ulimit -Sl 8; banyan {options} sh -c 'ulimit -Sl'");
        cluster.shell(&script).ok()
    };
    let most = cluster.shell("ulimit -Hl").ok();
    for options in ["run", "alloc banyan run"] {
        assert_eq!(run(options), most, "{options}");
    }
    for options in ["run --propagate=MEMLOCK", "run --propagate"] {
        assert_eq!(run(options), "8\n", "{options}");
    }
}

#[test]
fn the_settings_of_pmix_are_inherited_and_another_jobs_connection_is_not() {
    let cluster = Cluster::up(1);
    let run = |options: &str| {
        let variables = "PMIX_INSTALL_PREFIX=/opt PMIX_MCA_pmix_verbose=0 PMI_TIME=500 \
                         PMIX_RANK=7 PMIX_SERVER_URI41=x PMIX_NAMESPACE=x PMI_PORT=x PMI_RANK=7";
        let task = "sh -c 'env | grep ^PMI'";
        (cluster.shell(&format!("{variables} banyan {options} {task}"))).sorted_lines()
    };
    for options in ["run --mpi none", "alloc"] {
        let kept = [
            "PMIX_INSTALL_PREFIX=/opt",
            "PMIX_MCA_pmix_verbose=0",
            "PMI_TIME=500",
        ];
        assert_eq!(run(options), kept, "{options}");
    }
}

#[test]
fn no_setting_of_pmix_keeps_a_task_from_its_host() {
    let cluster = Cluster::up(1);
    let mut run = cluster.mpi(Program::OpenMpi, "run -n 2 PROGRAM");
    run.envs([("PMIX_MCA_gds", "ds21"), ("PMIX_MCA_psec", "none")]);
    assert!(run.run().ok().starts_with("size=2 "));
}

#[test]
fn a_program_that_is_not_on_the_path_is_sought_in_the_working_directory() {
    let cluster = Cluster::up(1);
    cluster.script("my-solver", "echo solved");
    cluster.script("echo", "exit 1");
    for options in ["", "--task-prolog /bin/true", "--task-epilog /bin/true"] {
        assert_eq!(
            cluster.run(&format!("run {options} my-solver")).ok(),
            "solved\n"
        );
        assert_eq!(
            cluster.run(&format!("run {options} echo path")).ok(),
            "path\n"
        );
    }
    cluster.run("exec my-solver").exits(127);
}
