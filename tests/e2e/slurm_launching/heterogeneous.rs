//! Jobs of several components, and steps across them.

use banyan_tests::{Cluster, Program, RunCaptured, wait_until};

use super::Site;

#[test]
fn a_script_runs_in_the_first_component_and_its_steps_in_any() {
    let site = Site::start(Cluster::plan(3).cores(4));
    site.write(
        "job",
        r#"#!/bin/sh -e
#SBATCH -J both -w n1 -n 2 -o out
#SBATCH hetjob
#SBATCH -N 2 -n 3 -c 2 --comment second
where() { echo $(srun "$@" printenv SLURMD_NODENAME | sort); }
echo $SLURM_HET_SIZE $SLURM_JOB_ID_HET_GROUP_1 "$SLURM_JOB_NODELIST_HET_GROUP_1" $SLURM_NTASKS_HET_GROUP_0
where
where --het-group=1
where --het-group=0-1
banyan run --het-group 1 -n 1 printenv SLURM_JOB_ID
srun --het-group=1 printenv SLURM_JOB_NODELIST | uniq
say='echo $SLURM_PROCID/$SLURM_NTASKS $SLURMD_NODENAME "$0" $SLURM_CPUS_PER_TASK $A'
srun -n 1 -c 2 sh -c "$say" "it's" : -n 2 -c 1 --export=ALL,A=1 sh -c "$say" b | sort
srun --het-group=2 true || srun true : -n 9 true || srun true : -l true || echo refused
"#,
    );
    let submitted = site.sh("sbatch -W job");
    let output = site.read("out");
    assert_eq!(submitted.status, 0, "{}{output}", submitted.stderr);
    let (errors, lines): (Vec<_>, Vec<_>) =
        output.lines().partition(|line| line.starts_with("srun: "));
    assert_eq!(
        lines,
        [
            "2 2 n[0,2] 2",
            "n1 n1",
            "n0 n0 n2",
            "n0 n0 n1 n1 n2",
            "1",
            "n[0,2]",
            "0/3 n1 it's 2",
            "1/3 n0 b 1 1",
            "2/3 n2 b 1 1",
            "refused"
        ]
    );
    for cause in ["no component 2", "too few CPUs", "differs from the first"] {
        assert!(errors.iter().any(|line| line.contains(cause)), "{output}");
    }
    let second = site.await_job_state(2, "completed");
    assert_eq!([&second["name"], &second["comment"]], ["both", "second"]);
    assert!(site.job(1)["comment"].is_null());
}

#[test]
fn components_are_separated_by_colons_and_end_together() {
    let site = Site::start(Cluster::plan(2).cores(2));
    let nodes = "-w n1 : -n 2 sh -c 'srun --het-group=1 printenv SLURMD_NODENAME; exit 3'";
    for command in ["salloc", "banyan alloc"] {
        assert_eq!(
            site.sh(&format!("{command} {nodes}")).exits(3).text(),
            "n0\nn0\n"
        );
    }
    site.await_job_state(4, "failed");
    let labelled = site.sh("srun -l -w n1 -n 1 : -n 2 printenv SLURMD_NODENAME");
    assert_eq!(labelled.sorted_lines(), ["0: n1", "1: n0", "2: n0"]);

    assert_eq!(
        site.sh("banyan batch -n 1 : -n 2 --wrap 'sleep 600'").ok(),
        "7\n"
    );
    site.await_job_state(8, "running");
    assert_eq!(
        site.sh("srun --jobid 7 --het-group 1 echo a").ok(),
        "a\na\n"
    );
    site.run("cancel 8").ok();
    site.await_job_state(7, "cancelled");
    site.await_job_state(8, "cancelled");
    site.run("batch -a 1-2 : --wrap true")
        .fails(1, &["cannot be an array"]);
}

#[test]
fn the_parts_of_a_step_form_one_mpi_world() {
    let cluster = Cluster::plan(3).cores(2).start();
    for program in [Program::Mpich, Program::OpenMpi] {
        let mut run = cluster.mpi(program, "slurm srun -w n2 -c 2 PROGRAM : -N 2 -n 4 PROGRAM");
        assert_eq!(
            run.run().ok(),
            "size=5 sum=10 leaders=0,1,1,3,3\n",
            "{program:?}"
        );
    }
}

#[test]
fn a_cancel_of_one_component_gives_the_tasks_of_all_their_grace() {
    let site = Site::start(Cluster::plan(2).cores(1));
    let task = "trap 'sleep 1.5; touch saved$SLURM_PROCID; exit' TERM; touch up$SLURM_PROCID; sleep 600 & wait";
    site.write("task", task);
    site.sh("sbatch -N 1 --wrap 'srun --het-group=0-1 sh task' : -N 1")
        .ok();
    wait_until("both tasks", || {
        site.path("up0").exists() && site.path("up1").exists()
    });
    site.run("cancel 2").ok();
    site.run("wait 1");
    assert!(site.path("saved0").exists() && site.path("saved1").exists());
}

#[test]
fn a_job_says_what_stops_its_components_together_and_has_one_script() {
    let site = Site::start(Cluster::plan(3).cores(2).fresh());
    let await_reason = |reason| wait_until(reason, || site.run("show 2").ok().contains(reason));
    site.sh("banyan account add lab && banyan account add lab -u $(id -u)")
        .ok();
    site.run("account set lab group_cpus=4").ok();
    site.run("submit -A lab -w n0 sleep 600").ok();
    site.run("drain n[1-2]").ok();
    site.sh("sbatch -A lab -N 1 -n 2 --wrap true : -N 1 -n 2")
        .ok();
    await_reason("group_cpus=4");
    site.run("cancel 1").ok();
    await_reason("nodes that are down or drained");
    site.run("undrain n1").ok();
    site.run("wait 2 3").ok();
    assert_eq!(
        site.sh("sacct -nP -j 2 -o jobid").ok(),
        "2+0\n2+0.batch\n2+1\n"
    );
}
