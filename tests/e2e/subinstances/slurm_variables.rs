//! The `SLURM_*` variables of scripts, and of all that runs inside and beside them.

use std::collections::{BTreeMap, BTreeSet};

use banyan_tests::{Cluster, Program, RunCaptured, Sandbox, Slurm};

use super::{await_output, batch, ended, sorted};

/// Slurm's variables for a task of some other job.
const STALE: &str = "SLURM_JOB_ID=777 SLURM_JOBID=777 SLURM_ARRAY_TASK_ID=777 SLURM_ARRAY_TASK_MAX=777 \
    SLURM_PROCID=777 SLURM_STEP_ID=777 SLURM_NTASKS=777 SLURM_CPUS_PER_TASK=777 SLURM_MEM_PER_NODE=777 \
    SLURM_RESTART_COUNT=777 SLURM_NODELIST=777 SLURMD_NODENAME=777";

/// Slurm's among the lines of `env`.
fn variables(text: &str) -> BTreeMap<&str, &str> {
    let lines = text.lines().filter(|line| line.starts_with("SLURM"));
    lines.filter_map(|line| line.split_once('=')).collect()
}

#[test]
fn the_variables_match_sbatch_and_salloc() {
    /// Slurm's own affairs, and one that its current releases have dropped.
    const LACKING: [&str; 3] = ["SLURM_CONF", "SLURM_WORKING_CLUSTER", "SLURM_NODE_ALIASES"];
    /// The current manual has these, and an older Slurm does not.
    const NEWER: [&str; 3] = [
        "SLURM_JOB_START_TIME",
        "SLURM_JOB_END_TIME",
        "SLURM_TRES_PER_TASK",
    ];
    /// Only sbatch sets these.
    const USER_VARIABLES: [&str; 3] = ["SLURM_JOB_USER", "SLURM_JOB_UID", "SLURM_JOB_GID"];
    const OWN_VALUES: [&str; 8] = [
        "SLURM_CLUSTER_NAME",
        "SLURM_SUBMIT_DIR",
        "SLURM_TASK_PID",
        "SLURM_JOB_ID",
        "SLURM_JOBID",
        USER_VARIABLES[0],
        USER_VARIABLES[1],
        USER_VARIABLES[2],
    ];
    let (slurm, cluster) = (
        Slurm::new(
            2,
            "DefMemPerCPU=100\nSchedulerParameters=batch_sched_delay=0\n",
        ),
        Cluster::up(3),
    );
    let script = "-o /dev/null --wrap 'env >part && mv part out'";
    for (theirs, ours, options, command) in [
        ("sbatch", "batch", "--mem 50 -w s1", script),
        ("sbatch", "batch", "--mem 50 -w s1,s2 -n 3 -c 1", script),
        (
            "sbatch",
            "batch",
            "--mem-per-cpu 9 -N 2 -w s1,s2 --ntasks-per-node 2 -m cyclic",
            script,
        ),
        (
            "sbatch",
            "batch",
            "--mem 50 -w s2 -n 1 --exclusive -A lab --open-mode truncate",
            script,
        ),
        ("salloc", "alloc", "--mem 50 -w s1,s2 -n 2 -c 2", "env"),
    ] {
        let line = |program| match command {
            "env" => format!("{program} -J same {options} env"),
            _ => format!(
                "{program} -J same {options} {command} >&2 && until grep -s ^SLURM out; do sleep 0.05; done && rm out"
            ),
        };
        let expected = slurm.command("sh -c").arg(line(theirs)).run().ok();
        let expected = expected
            .replace("=s1", "=n1")
            .replace("=s2", "=n2")
            .replace("=s[", "=n[");
        let found = line(&format!("banyan {ours}"))
            .replace(" s1", " n1")
            .replace("s2", "n2");
        let found = cluster.shell(&found).ok();
        let (mut expected, mut found) = (variables(&expected), variables(&found));
        expected.retain(|name, _| !LACKING.contains(name));
        found.retain(|name, _| {
            expected.contains_key(name) || !(NEWER.contains(name) || USER_VARIABLES.contains(name))
        });
        for (name, value) in expected.iter_mut().chain(&mut found) {
            if OWN_VALUES.contains(name) {
                *value = "";
            }
        }
        assert_eq!(found, expected, "{ours} {options}");
    }
}

#[test]
fn a_script_knows_its_job() {
    let cluster = Cluster::plan(1)
        .config("[licenses]\nfft = 3\n[[node]]\nnames = 'n0'\ngpus = 3\ncores = 6")
        .start();
    let id = batch(
        &cluster,
        "-t 5 -D tmp -o ../banyan-%j.out --export=NONE --exclusive --gpus-per-task 2 -c 2 -L fft:2",
        "[ $SLURM_TASK_PID = $$ ] || echo another process
echo $SLURM_JOB_ID $SLURM_JOBID $((SLURM_JOB_END_TIME - SLURM_JOB_START_TIME)) $SLURM_SUBMIT_DIR
echo $SLURM_JOB_GPUS $SLURM_GPUS_ON_NODE $SLURM_TRES_PER_TASK $SLURM_JOB_LICENSES $SLURM_EXPORT_ENV
[ $SLURM_CPUS_ON_NODE = $SLURM_JOB_CPUS_PER_NODE ] || echo other CPUs",
    );
    let directory = cluster.directory().display();
    assert_eq!(
        ended(&cluster, id, 0),
        format!("{id} {id} 300 {directory}\n0,1,2 3 cpu=2,gres/gpu=2 fft:2 NONE\n")
    );
}

#[test]
fn a_step_is_told_what_its_own_tasks_have() {
    let cluster = Cluster::up(1);
    let step = "alloc -n 1 -c 2 banyan run -c 1 printenv SLURM_CPUS_PER_TASK SLURM_TRES_PER_TASK";
    assert_eq!(cluster.run(step).ok(), "1\ncpu=1\n");
}

#[test]
fn a_long_command_and_environment_change_none() {
    let cluster = Cluster::up(1);
    let long = "x".repeat(30_000);
    let script = format!(
        ": {long}; echo $SLURM_JOB_CPUS_PER_NODE $SLURM_ARRAY_TASK_MAX $SLURM_CPUS_PER_TASK"
    );
    let mut batch = cluster.banyan("batch -W -o out -a 5 -c 1 --exclusive --wrap");
    batch.arg(script).env("LONG", long).run().ok();
    assert_eq!(cluster.read("out"), "2 5 1\n");
}

#[test]
fn each_member_of_an_array_has_its_own_work_and_id() {
    let cluster = Cluster::up(2);
    let id = batch(
        &cluster,
        "",
        "#SBATCH --array=3-7:4
mkdir scratch-$SLURM_JOB_ID || exit
echo $SLURM_ARRAY_JOB_ID $SLURM_ARRAY_TASK_COUNT $SLURM_ARRAY_TASK_MIN-$SLURM_ARRAY_TASK_MAX:$SLURM_ARRAY_TASK_STEP
banyan run printenv SLURM_ARRAY_TASK_ID",
    );
    ended(&cluster, id, 0);
    for index in [3, 7] {
        let output = cluster.read(&format!("banyan-{id}_{index}.out"));
        assert_eq!(output, format!("{id} 2 3-7:4\n{index}\n"));
    }
}

#[test]
fn no_job_has_the_variables_of_its_submitter() {
    let cluster = Cluster::up(1);
    cluster.script("report", "env >\"$1.part\" && mv \"$1.part\" \"$1\"");
    let commands = [
        "run",
        "run --export SLURM_JOB_ID,SLURM_CONF,PATH",
        "exec",
        "submit",
        "cron add '@every 1s'",
        "batch",
        "alloc",
        "alloc banyan run",
        "start banyan run",
    ];
    for (number, command) in commands.iter().enumerate() {
        let line = format!("{STALE} SLURM_CONF=mine banyan {command} ./report env-{number}");
        cluster.shell(&line).ok();
        let file = format!("env-{number}");
        banyan_tests::wait_until(command, || cluster.path(&file).exists());
        let text = cluster.read(&file);
        let found = variables(&text);
        assert_eq!(found["SLURM_CONF"], "mine", "{command}");
        let stale = Vec::from_iter(
            found
                .iter()
                .filter(|(name, value)| **value == "777" && **name != "SLURM_TASK_PID"),
        );
        assert!(stale.is_empty(), "{command}: {stale:?}");
        assert_eq!(found.len() == 1, number < 5, "{command}: {found:?}");
    }
}

#[test]
fn a_job_that_unsets_its_id_passes_on_no_other_variable() {
    let cluster = Cluster::up(1);
    let line = "banyan slurm srun sh -c 'echo ${SLURM_ARRAY_TASK_ID-none}'";
    let stale = "SLURM_JOB_NODELIST=n7 SLURM_ARRAY_TASK_ID=7";
    assert_eq!(cluster.shell(&format!("{stale} {line}")).ok(), "none\n");
}

#[test]
fn a_successor_has_none_of_the_job_that_queued_it() {
    let cluster = Cluster::up(1);
    cluster.script(
        "next",
        "echo $SLURM_JOB_ID $SLURM_JOB_NAME ${SLURM_ARRAY_TASK_ID-no} ${SLURM_CPUS_PER_TASK-no}",
    );
    let id = batch(
        &cluster,
        "-a 4 -c 2",
        "SBATCH_JOB_NAME=second banyan batch -o out next >id",
    );
    ended(&cluster, id, 0);
    let next = cluster.read("id").trim_end().parse().unwrap();
    ended(&cluster, next, 0);
    assert_eq!(cluster.read("out"), format!("{next} second no no\n"));
}

#[test]
fn a_step_has_its_jobs_id_and_its_own_ranks() {
    let cluster = Cluster::up(3);
    cluster.script(
        "step",
        "set -f; echo $SLURM_JOB_ID.$SLURM_STEP_ID $SLURM_PROCID/$SLURM_NTASKS $SLURM_LOCALID \
         $SLURMD_NODENAME $SLURM_NODEID $SLURM_STEP_NODELIST $SLURM_JOB_NODELIST
[ $SLURM_TASK_PID = $$ ]",
    );
    cluster.run("run true").ok();
    let id = batch(
        &cluster,
        "-w n[1-2] -n 4",
        "banyan run ./step; banyan run -n 1 -w n2 ./step",
    );
    let expected = [
        "2.0 0/4 0 n1 0 n[1-2] n[1-2]",
        "2.0 1/4 1 n1 0 n[1-2] n[1-2]",
        "2.0 2/4 0 n2 1 n[1-2] n[1-2]",
        "2.0 3/4 1 n2 1 n[1-2] n[1-2]",
        "2.1 0/1 0 n2 0 n2 n[1-2]",
    ];
    assert_eq!(sorted(&ended(&cluster, id, 0)), expected.join(","));
    for step in ["slurm srun", "alloc banyan run"] {
        let found = cluster.run(&format!("{step} printenv SLURM_LAUNCH_NODE_IPADDR"));
        assert_eq!(found.ok(), format!("{}\n", cluster.address(0).ip()));
    }
}

/// Records an id once for each task, in the arithmetic of the shell.
const RECORD_ID: &str = "echo $((SLURM_JOB_ID + 0)) $SLURM_JOBID >>ids";

fn count_ids(text: &str) -> usize {
    let id = |line: &str| {
        let (id, old_spelling) = line.split_once(' ').unwrap_or((line, ""));
        assert_eq!(id, old_spelling, "{text}");
        id.to_owned()
    };
    BTreeSet::from_iter(text.lines().map(id)).len()
}

#[test]
fn no_two_jobs_at_any_depth_have_the_same_id() {
    let cluster = Cluster::up(2);
    cluster.script("note", RECORD_ID);
    let id = batch(
        &cluster,
        "-a 1-2 -N 2",
        "./note
banyan submit -W -N 2 ./note
banyan submit -W -a 1-2 ./note
banyan batch --here -W note
banyan alloc sh -c './note; banyan run ./note; banyan submit -W ./note'
banyan start banyan batch -W note",
    );
    ended(&cluster, id, 0);
    let ids = cluster.read("ids");
    assert_eq!((ids.lines().count(), count_ids(&ids)), (20, 16), "{ids}");
}

#[test]
fn instances_inside_jobs_of_slurm_give_ids_of_their_own() {
    let sandbox = Sandbox::default();
    sandbox.script("note", RECORD_ID);
    let work = "./note; banyan batch -W note; banyan run sh -c \"./note; printenv BANYAN_ENCLOSING_JOB_ID\"";
    for id in [1, 2] {
        let line = format!("SLURM_JOB_ID={id} SLURM_JOBID={id} banyan start sh -c '{work}'");
        assert_eq!(sandbox.shell(&line).ok(), format!("1\n{id}\n"));
    }
    assert_eq!(count_ids(&sandbox.read("ids")), 6);
}

#[test]
fn a_requeued_job_keeps_its_id_and_counts_its_restarts() {
    let mut cluster = Cluster::plan(5)
        .cores(1)
        .config("node_grace = '1s'")
        .start();
    let id = batch(
        &cluster,
        "-x n[0-2]",
        "echo $SLURM_JOB_ID ${SLURM_RESTART_COUNT-none} $SLURM_JOB_NODELIST
[ $BANYAN_ATTEMPT = 2 ] || sleep 600",
    );
    await_output(&cluster, id, "n3", 1);
    cluster.kill_with_keeper(3);
    assert_eq!(
        ended(&cluster, id, 0),
        "1 none n3\nbanyan: job 1 starts again: node n3 was lost\n1 1 n4\n"
    );
}

/// Both libraries turn to Slurm when they see these variables, each in its own way.
#[test]
fn mpi_programs_run_in_every_way_inside_a_job() {
    let cluster = Cluster::up(2);
    for (program, mpirun) in [
        (Program::Mpich, "mpiexec.hydra"),
        (Program::OpenMpi, "mpirun.openmpi"),
    ] {
        cluster.script(
            "ways",
            &format!(
                r#"set -e; "$1"
banyan run -n 2 -N 2 "$1"
banyan run -n 1 --mpi none "$1"
banyan run -n 1 {mpirun} -n 3 "$1"
banyan submit -W -n 2 -o inner "$1" >/dev/null; cat inner"#
            ),
        );
        // From a task, whose own variables for MPI must not reach the job.
        let mut alloc = cluster.mpi(program, "run --overlap banyan alloc -N 2 ./ways PROGRAM");
        let output = alloc.run().ok();
        let sizes = output.lines().filter_map(|line| line.split(' ').next());
        assert_eq!(
            Vec::from_iter(sizes),
            ["size=1", "size=2", "size=1", "size=3", "size=2"],
            "{program:?}"
        );
    }
}

#[test]
fn a_rank_of_open_mpi_has_its_nodes_variables_and_its_scripts_changes() {
    let cluster = Cluster::up(2);
    let script = "export SLURM_ARRAY_TASK_ID=1003
        export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
        mpirun.openmpi sh -c 'echo $SLURM_NODEID $SLURM_CPUS_ON_NODE $SLURM_ARRAY_TASK_ID' | sort";
    let id = batch(&cluster, "-N 2", script);
    let output = ended(&cluster, id, 0);
    assert_eq!(output, "0 1 1003\n1 1 1003\n");
}

#[test]
fn a_delegated_job_has_its_origins_variables_and_the_names_that_its_steps_use() {
    let [parent, east, west] = [0, 2, 2].map(|cores| Cluster::plan(1).cores(cores).fresh().start());
    parent.accept_child("east", &east);
    parent.accept_child("west", &west);
    parent.script(
        "show",
        "echo $SLURM_JOB_ID $SLURM_ARRAY_TASK_COUNT \"$SLURM_JOB_NODELIST\"
banyan run -w \"$SLURM_JOB_NODELIST\" printenv SLURMD_NODENAME | sort",
    );
    parent.run("batch -W -a 1-2 -c 2 -o out-%a show").ok();
    assert_eq!(
        [parent.read("out-1"), parent.read("out-2")],
        ["2 2 n0\nn0\n", "3 2 n0\nn0\n"]
    );
    assert_eq!(
        parent.run("alloc -N 2 ./show").ok(),
        "4 east-n0,west-n0\neast-n0\nwest-n0\n"
    );
}
