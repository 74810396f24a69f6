//! `-M`, and dependencies on a child's jobs.

use banyan_tests::Cluster;

use super::instance;

fn join(parent: &Cluster, child: &Cluster, options: &str) {
    let line = format!("instance join {} --allow-root {options}", parent.invite());
    child.run(&line).ok();
}

#[test]
fn commands_reach_a_child_under_its_own_rules() {
    let config = "submit_hook = 'hook'
        [[partition]]
        name = 'own'
        nodes = 'n0'
        [[partition]]
        name = 'open'
        nodes = 'n0'";
    let east = Cluster::plan(1).cores(2).config(config).fresh().start();
    let hook = r#"#!/bin/sh
        jq 'if .update then {} else {comment: "seen"} end'"#;
    east.write("script", hook);
    east.shell("install script hook").ok();
    let [parent, low] = [instance(1, 0), instance(1, 1)];
    join(&parent, &east, "--name east --allow-calls -p open");
    join(&east, &low, "--name low --allow-calls");
    parent.run("slurm link bin").ok();

    let id = parent.submit("-M east --wait echo hello");
    assert_eq!(parent.run(&format!("logs -M east {id}")).ok(), "hello\n");
    assert_eq!(east.job(id)["comment"], "seen");
    assert_eq!(east.job(id)["partition"], "open");
    assert!(parent.list("jobs --all").is_empty());

    let script = "export SLURM_CLUSTERS=east
        sbatch -J one --wrap 'srun true && exec sleep 1000'
        SBATCH_CLUSTERS=east sbatch --parsable -H -J two --wrap true
        squeue -M banyan,east -S i -o '%i %j'
        scancel 3
        scontrol update JobId=2 JobName=first
        sacct -M east -nXP -j 2,3 -o cluster,jobname";
    assert_eq!(
        parent.shell(script).ok(),
        "Submitted batch job 2 on cluster east\n3;east\n\
         CLUSTER: banyan\nJOBID NAME\n\nCLUSTER: east\nJOBID NAME\n2 one\n3 two\n\
         east|first\neast|two\n"
    );
    east.await_job_state(3, "cancelled");

    for (line, needle) in [
        ("submit -M east -p own true", "only open"),
        ("update -M east 2 -p own", "only open"),
        (
            "slurm sbatch -M east -n 1 --wrap true : -p own",
            "only open",
        ),
        ("jobs -M east/low", "only open"),
        ("jobs -M west", "no child west"),
        ("kvs get -M east key", "in the child itself"),
        ("drain -M east n0", "in the child itself"),
        ("show -M east 2.0", "in the child itself"),
        ("slurm squeue -M west", "the clusters are banyan, east"),
        ("slurm srun -M east true", "use sbatch"),
    ] {
        let failed = parent.run(line);
        assert!(failed.stderr.contains(needle), "{line}: {}", failed.stderr);
    }
    let run = parent.run("run -M east true");
    assert!(run.stderr.contains("in the child itself"), "{}", run.stderr);
    assert_eq!(east.list("jobs --all").len(), 3);
}

#[test]
fn jobs_wait_for_the_jobs_of_a_child() {
    let [parent, east, low] = [instance(1, 2), instance(1, 2), instance(1, 1)];
    join(&parent, &east, "--name east --allow-calls");
    join(&east, &low, "--name low --allow-calls");
    let deep = parent.submit("-M east/low --hold true");
    assert_eq!(low.job(deep)["state"], "pending");

    let array = east.submit("--hold --array 0-1 sh -c 'exit $BANYAN_ARRAY_INDEX'");
    let submit = |kind: &str| parent.submit(&format!("-d {kind}:east/{array} true"));
    let [ok, not_ok, begun] = ["afterok", "afternotok", "after"].map(submit);
    let members = parent.submit(&format!("--array 0-2 -d aftercorr:east/{array} true"));
    assert_eq!(
        parent.run(&format!("slurm squeue -h -j {ok} -o %E")).ok(),
        format!("afterok:east/{array}(unfulfilled)\n")
    );
    let unknown = parent.submit("-d afterany:east/99 true");
    let reason = parent.await_job_state(unknown, "failed")["reason"].take();
    assert!(
        reason.as_str().unwrap().contains("does not know"),
        "{reason}"
    );
    let refused = parent.run("submit -d afterok:west/1 true");
    refused.fails(1, &["no child west"]);

    parent.run(&format!("release -M east {array}")).ok();
    for id in [not_ok, begun, members + 1, members + 3] {
        parent.await_job_state(id, "completed");
    }
    for id in [ok, members + 2] {
        assert_eq!(parent.await_job_state(id, "failed")["cause"], "dependency");
    }
}
