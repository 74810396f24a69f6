//! Batch scripts, as people write them.

use banyan_tests::{Cluster, Program, RunCaptured};

use super::{await_output, batch, ended, output, sorted};

#[test]
fn a_bare_run_has_the_size_of_the_allocation() {
    let cluster = Cluster::up(3);
    let id = batch(
        &cluster,
        "",
        "#SBATCH -N 2 --ntasks-per-node=2
banyan run sh -c 'echo $BANYAN_RANK@$BANYAN_NODE'
banyan run -n 1 sh -c 'echo of $BANYAN_SIZE in $BANYAN_JOB_PATH'
xargs echo size $BANYAN_SIZE $BANYAN_CPUS_PER_TASK <$BANYAN_HOSTFILE
exit 3",
    );
    assert_eq!(
        sorted(&ended(&cluster, id, 3)),
        "0@n0,1@n0,2@n1,3@n1,of 1 in 1.1,size 4 1 n0 n0 n1 n1"
    );
}

#[test]
fn the_script_is_stored_and_the_command_line_wins() {
    let cluster = Cluster::up(1);
    cluster.write(
        "job.sh",
        "#!/bin/sh\r\n#SBATCH -J first -t 5\r\n\r\n#BANYAN -t 7 -o out\r\necho \"$2.\"\r\n",
    );
    cluster.run("batch --hold -J second job.sh -N 'b c'").ok();
    cluster.write("job.sh", "#!/bin/sh\necho changed\n");
    cluster.shell("banyan release 1 && banyan wait 1").ok();
    assert_eq!(cluster.read("out"), "b c.\n");
    let job = cluster.job(1);
    assert_eq!(
        (&job["name"], &job["time_limit"]),
        (&"second".into(), &420.0.into())
    );
}

#[test]
fn a_directive_that_is_lacking_is_named_with_its_line() {
    let cluster = Cluster::up(1);
    let submit = |lines: &str| {
        cluster.write("job.sh", format!("#!/bin/sh\n# A job.\n{lines}\ntrue\n"));
        cluster.run("batch job.sh")
    };
    for (directive, name) in [
        ("--spread-job", "--spread-job"),
        ("-N x", "--nodes"),
        ("--mpi=pmix", "--mpi"),
        ("-J a b", "\"-J a b\""),
    ] {
        submit(&format!("#SBATCH {directive}")).fails(1, &["job.sh, line 3", name]);
    }
    assert_eq!(cluster.list("jobs --all").len(), 0);
    let warnings = submit("#SBATCH -A lab\n#SBATCH --mail-type=END --qos long\ntrue\n#SBATCH -N 9")
        .exits(0)
        .stderr;
    assert!(warnings.contains("6: ignoring a directive"), "{warnings}");
    cluster.run("batch missing.sh").fails(1, &["missing.sh"]);
}

#[test]
fn a_script_may_come_on_standard_input_or_be_wrapped() {
    let cluster = Cluster::up(1);
    cluster
        .shell(
            "printf '#!/bin/sh\\necho piped' | banyan batch && banyan batch --wrap 'echo wrapped'",
        )
        .ok();
    assert_eq!(
        [1, 2].map(|id| ended(&cluster, id, 0)),
        ["piped\n", "wrapped\n"]
    );
}

#[test]
fn a_script_queues_its_own_successor() {
    let cluster = Cluster::up(1);
    let id = batch(
        &cluster,
        "",
        r#"[ -n "$1" ] || banyan batch -d afterok:$BANYAN_JOB_ID "$0" again
echo "$1 in $BANYAN_JOB_PATH""#,
    );
    assert_eq!(ended(&cluster, id, 0), "2\n in 1\n");
    assert_eq!(ended(&cluster, 2, 0), "again in 2\n");
}

#[test]
fn a_login_shell_has_an_exported_function() {
    let cluster = Cluster::up(1);
    // Debian's /etc/profile sets PATH anew.
    cluster.write(
        ".profile",
        format!("PATH={}:$PATH", cluster.path("bin").display()),
    );
    cluster.write(
        "job.sh",
        "#!/bin/bash -l\nshopt -q login_shell && module load fft\nbanyan run printenv LOADED\n",
    );
    let script = "module() { export LOADED=$2; }; export -f module; banyan batch job.sh";
    cluster
        .command("bash")
        .env("HOME", cluster.directory())
        .args(["-c", script])
        .run()
        .ok();
    assert_eq!(ended(&cluster, 1, 0), "fft\n");
}

#[test]
fn each_member_of_an_array_has_an_instance_and_a_file() {
    let cluster = Cluster::up(2);
    let id = batch(
        &cluster,
        "",
        "#SBATCH --array=3,5,8\nbanyan run sh -c 'echo $BANYAN_ARRAY_INDEX'",
    );
    ended(&cluster, id, 0);
    let outputs = [3, 5, 8].map(|index| cluster.read(&format!("banyan-{id}_{index}.out")));
    assert_eq!(outputs, ["3\n", "5\n", "8\n"]);
}

/// The script and its two tasks say when they get SIGUSR1, and the tasks end then.
const TRAPS: &str = r#"trap 'echo script' USR1
banyan run -n 2 sh -c 'trap "echo task; exit 0" USR1; echo ready; while :; do sleep 0.02; done' 2>/dev/null &
until wait; do :; done"#;

#[test]
fn a_signal_reaches_the_tasks_or_the_script_and_never_an_agent() {
    let cluster = Cluster::up(2);
    let id = batch(&cluster, "-N 2", TRAPS);
    await_output(&cluster, id, "ready", 2);
    cluster.run(&format!("signal --batch USR1 {id}")).ok();
    await_output(&cluster, id, "script", 1);
    assert!(!output(&cluster, id).contains("task"));
    cluster.run(&format!("signal USR1 {id}")).ok();
    assert_eq!(
        sorted(&ended(&cluster, id, 0)),
        "ready,ready,script,task,task"
    );
}

#[test]
fn a_job_is_warned_in_time_for_a_checkpoint() {
    let cluster = Cluster::up(2);
    let tasks = batch(&cluster, "-N 2 -t 65s --signal USR1@60", TRAPS);
    let script = batch(
        &cluster,
        "-t 65s",
        "#SBATCH --signal=B:USR1@60\ntrap 'banyan run echo saved; exit 0' USR1\nsleep 600 & wait",
    );
    assert_eq!(sorted(&ended(&cluster, tasks, 0)), "ready,ready,task,task");
    assert_eq!(ended(&cluster, script, 0), "saved\n");
}

#[test]
fn a_batch_script_is_refused_as_a_command() {
    let cluster = Cluster::up(1);
    cluster.script("bin/sweep", "# A sweep.\n#SBATCH --array=1-9\ntrue");
    cluster.shell("mkdir other").ok();
    cluster.script("other/step", "# A step.\n#SBATCH -N 2\ntrue");
    cluster.write(
        "saved.sh",
        "\u{feff}#!/bin/sh\r\n\r\n#SBATCH -N 2\r\ntrue\r\n",
    );
    for command in [
        "submit sweep",
        "submit -D bin ./sweep",
        "submit saved.sh",
        "submit --export PATH=other step",
        "cron add @daily bin/sweep",
    ] {
        cluster
            .run(command)
            .fails(2, &["#SBATCH in line 3", "banyan batch"]);
    }
    cluster.write("jobs", r#"{"command": ["sweep"]}"#);
    let refusal = cluster.run("submit --from jobs").exits(1).stderr;
    assert!(refusal.contains("banyan batch"), "{refusal}");
    let lines = r#"{"command": ["step"]}
        {"command": ["step"], "env": {"PATH": "other"}}"#;
    cluster.write("jobs", lines);
    let tested = cluster.run("submit --test-only --from jobs").exits(1);
    let refusal = r#"line 2: "step" is a batch script"#;
    assert!(tested.stderr.contains(refusal), "{}", tested.stderr);
    assert_eq!(cluster.list("jobs --all").len(), 0);

    cluster.script("writer", "cat <<END\n#SBATCH -N 9\nEND");
    cluster.run("submit --wait ./writer").ok();
}

fn check_mpirun(program: Program, mpirun: &str) {
    let cluster = Cluster::up(3);
    cluster.write(
        "job.sh",
        format!("#!/bin/sh -e\n{mpirun} printenv BANYAN_NODE\n{mpirun} \"$1\""),
    );
    cluster
        .mpi(program, "batch -N 2 --ntasks-per-node 2 job.sh PROGRAM")
        .run()
        .ok();
    let mut alloc = cluster.mpi(
        program,
        "alloc -N 2 --ntasks-per-node 2 sh -e job.sh PROGRAM",
    );
    let batch_output = ended(&cluster, 1, 0);
    for output in [batch_output, alloc.run().ok()] {
        assert!(
            sorted(&output).starts_with("n0,n0,n1,n1,size=4 sum=6 "),
            "{output}"
        );
    }
}

#[test]
fn the_mpirun_of_mpich_spans_the_allocation() {
    check_mpirun(Program::Mpich, "mpirun.mpich");
}

#[test]
fn the_mpirun_of_open_mpi_spans_the_allocation() {
    check_mpirun(Program::OpenMpi, "mpirun.openmpi --mca rtc ^hwloc");
}

#[test]
fn open_mpi_has_a_session_directory_for_each_node_of_a_host() {
    let cluster = Cluster::up(2);
    let mpirun = "mpirun.openmpi --mca rtc ^hwloc printenv OMPI_MCA_orte_top_session_dir";
    let command = format!("alloc -N 2 --ntasks-per-node 1 {mpirun}");
    let output = cluster.mpi(Program::OpenMpi, &command).run().ok();
    let directories = Vec::from_iter(output.lines());
    assert_eq!(directories.len(), 2, "{output}");
    assert_ne!(directories[0], directories[1]);
}

#[test]
fn open_mpi_starts_as_many_ranks_as_under_slurm() {
    let cluster = Cluster::up(2);
    let ranks = |options: &str| {
        let command =
            format!("alloc {options} mpirun.openmpi --mca rtc ^hwloc printenv BANYAN_NODE");
        sorted(&cluster.mpi(Program::OpenMpi, &command).run().ok())
    };
    assert_eq!(ranks("-N 2"), "n0,n1");
    assert_eq!(ranks("-N 2 -n 3"), "n0,n0,n1");
    assert_eq!(ranks("-N 2 --ntasks-per-node 1 -c 2"), "n0,n1");
    assert_eq!(ranks("-N 2 -n 2 --exclusive"), "n0,n1");
    assert_eq!(ranks("-N 2 --exclusive"), "n0,n0,n1,n1");
    assert_eq!(ranks("-N 2 --exclusive -c 2"), "n0,n1");
    assert_eq!(ranks("-w n0 --mincpus 2"), "n0,n0");
}

#[test]
fn a_script_gets_the_login_environment_in_place_of_its_submitters() {
    let cluster = Cluster::up(1);
    let account = cluster.shell("getent passwd $(id -u) | cut -d: -f1,6").ok();
    let (user, home) = account.trim_end().split_once(':').unwrap();
    cluster.write(
        "job.sh",
        "#!/bin/sh\necho $USER:$HOME:$KEPT\nbanyan run printenv KEPT || true\n",
    );
    for (options, expected) in [
        ("--export=NONE", format!("{user}:{home}:\n")),
        ("--export=KEPT,HOME=/given", format!("{user}:/given:1\n1\n")),
        ("--export=NIL", "::\n".into()),
        ("--get-user-env=L", format!("{user}:/own:1\n1\n")),
        ("", ":/own:1\n1\n".into()),
    ] {
        let mut batch =
            cluster.banyan(&format!("batch -W -o out.%r -e /dev/null {options} job.sh"));
        batch
            .env("KEPT", "1")
            .env("HOME", "/own")
            .env_remove("USER");
        batch.run().ok();
        assert_eq!(cluster.read("out.0"), expected, "{options}");
    }
}
