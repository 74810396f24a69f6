//! The commands as a job's script and tasks run them.

use banyan_tests::{Cluster, wait_until};

use super::{await_output, output, start};

#[test]
fn a_script_sees_the_cluster_and_starts_no_instance_by_looking() {
    let cluster = start(Cluster::plan(1));
    let script = "squeue -h -o '%i %j %t'; squeue -hs -o %i; sacct -nP -j $SLURM_JOB_ID -o jobid; sinfo -ho %N
        scontrol show hostnames; sstat -nP $SLURM_JOB_ID -o jobid; scontrol update job=$SLURM_JOB_ID comment=seen; sleep 600";
    cluster.script("job.sh", script);
    output(&cluster, "sbatch job.sh");
    await_output(&cluster, "squeue -ho %k", "seen\n");
    assert_eq!(
        cluster.read("slurm-1.out"),
        "1 job.sh R\n1.batch\n1\n1.batch\nn0\nn0\n1.batch\n"
    );
    let processes = cluster.processes();
    assert!(
        !processes
            .iter()
            .any(|(_, line)| line.contains(" --launched ")),
        "{processes:?}"
    );
}

#[test]
fn a_nested_job_is_known_by_its_slurm_job_id() {
    let cluster = start(Cluster::plan(1));
    let inner = r#"echo "${#SLURM_JOB_ID} $(squeue -hj $SLURM_JOB_ID -o '%i %t') $(squeue -hj 1 -o %j)" >>$1
        banyan jobs --json $SLURM_JOB_ID | jq -r '.[].id' >>native
        if [ -z "$SLURM_RESTART_COUNT" ]; then scontrol requeue $SLURM_JOB_ID; else scancel $SLURM_JOB_ID; fi
        sleep 600"#;
    cluster.script("inner.sh", inner);
    let outer = "banyan submit --wait ./inner.sh submitted; banyan batch --here --wait inner.sh nested; true";
    cluster.script("outer.sh", outer);
    output(&cluster, "sbatch --wait -n2 outer.sh");
    assert_eq!(cluster.read("submitted"), "19 1.0 R outer.sh\n".repeat(2));
    assert_eq!(cluster.read("nested"), "19 1.1 R outer.sh\n".repeat(2));
    assert_eq!(cluster.read("native"), "1.0\n1.0\n1.1\n1.1\n");
    let states = output(&cluster, "sacct -nP -j1 -o jobid,state");
    assert_eq!(
        states,
        "1|COMPLETED\n1.batch|COMPLETED\n1.0|CANCELLED\n1.1|CANCELLED\n"
    );
}

#[test]
fn a_job_that_polls_sees_no_error_when_the_leader_dies() {
    let mut cluster = start(Cluster::plan(3));
    let leader = cluster.leader();
    let script = "until [ -e stop ]; do
            [ $(squeue -hj $SLURM_JOB_ID -o %T) = RUNNING ] && [ $(sacct -nXj $SLURM_JOB_ID -o state) = RUNNING ] || exit 1
            echo polled
        done";
    cluster.script("job.sh", script);
    // The first job's own agent is the one that dies.
    for node in [leader, (leader + 1) % 3] {
        output(
            &cluster,
            &format!("sbatch -w n{node} -o %j.out -e %j.err job.sh"),
        );
    }
    let polls = |cluster: &Cluster, id| cluster.read(&format!("{id}.out")).lines().count();
    let await_more_polls = |cluster: &Cluster, id| {
        let before = polls(cluster, id);
        wait_until("more polls", || {
            polls(cluster, id) > before + 2 || !cluster.read(&format!("{id}.err")).is_empty()
        });
    };
    [1, 2]
        .into_iter()
        .for_each(|id| await_more_polls(&cluster, id));
    cluster.kill(leader);
    await_more_polls(&cluster, 2);
    cluster.start_agent(leader);
    await_more_polls(&cluster, 1);
    cluster.write("stop", "");
    assert_eq!(cluster.read("1.err") + &cluster.read("2.err"), "");
    cluster.run("wait 1 2").ok();
    assert_eq!(
        output(&cluster, "sacct -nDXP -o state; cat 1.err 2.err"),
        "COMPLETED\nCOMPLETED\n"
    );
}
