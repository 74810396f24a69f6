//! Jobs that get more nodes while they run.

use banyan_tests::{Cluster, wait_until};

use super::{GATE, await_no_subinstance, await_output, batch, ended, sorted};

#[test]
fn a_job_grows_when_nodes_are_free_and_gives_them_back() {
    let cluster = Cluster::plan(3).cores(1).start();
    let other = cluster.submit("-w n2 sleep 600");
    cluster.await_job_state(other, "running");
    let script = "set -e
        banyan grow --wait 2
        echo hosts $(cat $BANYAN_HOSTFILE)
        srun -N 3 sh -c 'echo $BANYAN_NODE:$BANYAN_JOB_ID:$SLURM_JOB_ID:$BANYAN_JOB_PATH'
        banyan run -w n2 -N 1 --overlap banyan run -N 1 -w n1 printenv BANYAN_JOB_PATH
        banyan node release n1
        echo left $(banyan run printenv BANYAN_NODE | sort) $(cat $BANYAN_HOSTFILE)
        banyan grow --wait 1
        echo again $(banyan run printenv BANYAN_NODE | sort)";
    let id = batch(&cluster, "-w n0", script);
    await_output(&cluster, id, "3\n", 1);
    assert_eq!(cluster.job(3)["state"], "pending");
    cluster.run(&format!("cancel {other}")).ok();
    assert_eq!(
        sorted(&ended(&cluster, id, 0)),
        "2.2,3,4,again n0 n1 n2,hosts n0 n1 n2,left n0 n2 n0 n2,n0:2:2:2.0,n1:2:2:2.0,n2:2:2:2.0"
    );
    for extension in [3, 4] {
        cluster.await_job_state(extension, "completed");
    }
    await_no_subinstance(&cluster);
}

#[test]
fn growth_past_a_limit_is_refused_and_a_job_outlives_its_extension() {
    let config = "[[partition]]\nname = 'small'\nmax_nodes = 2";
    let cluster = Cluster::plan(3).cores(1).config(config).start();
    let id = batch(
        &cluster,
        "-w n0",
        &format!("{GATE}\nbanyan run -N 1 -w n0 echo alive"),
    );
    let plain = cluster.submit("-H true");
    await_output(&cluster, id, "ready", 1);
    cluster
        .run("grow 1 2")
        .fails(1, &["job 1 cannot grow to 3 nodes"]);
    cluster
        .run(&format!("grow {plain} 1"))
        .fails(1, &["`batch` or `alloc`"]);
    cluster.run("grow 1").fails(2, &["give an ID"]);
    let refused = cluster.run("slurm scontrol update JobId=1 NumNodes=2 Partition=all");
    assert!(refused.exits(1).stderr.contains("no longer pending"));
    assert_eq!(cluster.list("jobs --all").len(), 2);

    // The second call finds that the job has asked for enough.
    for _ in 0..2 {
        cluster.run("slurm scontrol update JobId=1 NumNodes=2").ok();
    }
    assert_eq!(cluster.list("jobs --all").len(), 3);
    cluster
        .run("grow 1 1")
        .fails(1, &["cannot grow to 3 nodes"]);
    wait_until("the new node", || cluster.list("--in 1 nodes").len() == 2);
    let refused = cluster.run("slurm scontrol update JobId=1 NumNodes=1");
    assert!(refused.exits(1).stderr.contains("cancel an extension"));
    cluster.run("cancel 3").ok();
    cluster.await_job_state(3, "cancelled");
    assert_eq!(cluster.run("grow --wait 1 1").ok(), "4\n");
    assert_eq!(
        cluster.run("run --jobid 1 -N 2 printenv SLURM_JOB_ID").ok(),
        "1\n1\n"
    );
    cluster.write("go", "");
    assert_eq!(ended(&cluster, id, 0), "ready\nalive\n");
}

#[test]
fn lost_nodes_are_replaced() {
    let mut cluster = Cluster::plan(4)
        .cores(1)
        .config("node_grace = 1\ncouncil = 1")
        .start();
    let [spare, lost] = match cluster.nodes_except(&[0, cluster.leader()])[..] {
        [.., spare, lost] => [spare, lost],
        _ => unreachable!(),
    };
    cluster
        .run("batch --replace-nodes --wrap true")
        .fails(1, &["--tolerate all"]);
    let unused = cluster.nodes_except(&[0, spare, lost])[0];
    let id = batch(
        &cluster,
        &format!("-w n0,n{lost} -x n{unused} -k --replace-nodes"),
        GATE,
    );
    await_output(&cluster, id, "ready", 1);
    let await_step_on = |cluster: &Cluster, node: usize| {
        wait_until("the replacement", || {
            let step = cluster.run(&format!(
                "run --jobid {id} -I=2 -w n0,n{node} -N 2 printenv BANYAN_NODE"
            ));
            step.status == 0 && sorted(&step.text()) == format!("n0,n{node}")
        })
    };
    cluster.kill_with_keeper(lost);
    await_step_on(&cluster, spare);
    // The replacement is replaced too, by a node whose name the subinstance knows.
    cluster.start_agent(lost);
    cluster.kill_with_keeper(spare);
    await_step_on(&cluster, lost);
    cluster.write("go", "");
    ended(&cluster, id, 0);
    assert_eq!(cluster.job(id)["attempt"], 1);
}
