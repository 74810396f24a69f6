//! The command lines of workflow tools that the tests cannot install, read as those tools read them.

use std::collections::BTreeMap;

use banyan_tests::Cluster;

use super::{assert_error, await_output, output, start};

const OPEN_ONDEMAND_FIELDS: &str = "Account JobID BatchHost MinCpus NumCPUs MinTmpDisk NumNodes EndTime Dependency \
    Feature ArrayJobID GroupName GroupID OverSubscribe Sockets JobArrayID Cores Name Threads Comment ArrayTaskID \
    TimeLimit TimeLeft MinMemory TimeUsed ReqNodes NodeList Command Contiguous QOS Partition PriorityLong Reason \
    StartTime StateCompact State UserName UserID Reservation SubmitTime WCKey Licenses ExcNodes CoreSpec Nice \
    SchedNodes SCT WorkDir tres-alloc tres-per-node";

#[test]
fn nextflow_submits_polls_and_kills() {
    let cluster = start(Cluster::plan(1));
    let script = "#!/bin/bash\n#SBATCH -J nf-align\n#SBATCH -o .command.log\n#SBATCH --no-requeue\n\
        #SBATCH --signal B:USR2@30\n#SBATCH -c 2\n#SBATCH -t 01:00:00\n#SBATCH --mem 64M\nsleep 600\n";
    cluster.write(".command.run", script);
    let submitted = output(&cluster, "sbatch .command.run; sbatch <.command.run");
    assert_eq!(submitted, "Submitted batch job 1\nSubmitted batch job 2\n");
    let poll = r#"squeue --noheader -o '%i %t' -t all -p all -u "$(id -un)""#;
    await_output(&cluster, poll, "2 PD\n1 R\n");
    assert_eq!(
        output(
            &cluster,
            "squeue --noheader -o '%i %t' -t all --only-job-state"
        ),
        "2 PD\n1 R\n"
    );
    assert_eq!(output(&cluster, "scancel 1 2"), "");
    await_output(&cluster, poll, "1 CA\n2 CA\n");
}

#[test]
fn open_ondemand_reads_jobs_partitions_and_nodes() {
    let cluster = start(
        Cluster::plan(2).config("[[node]]\nnames = \"n1\"\ngpus = \"a100:2\"\nfeatures = [\"ib\"]"),
    );
    let submit = "printf '#!/bin/sh\\nsleep 600\\n' | sbatch -J 'sys/dash board' -A lab --gres gpu:1 --mem 2048M -t 60 --export NONE --parsable -M banyan";
    assert_eq!(output(&cluster, submit), "1;banyan\n");
    await_output(&cluster, "squeue -ho %t", "R\n");

    let names = Vec::from_iter(OPEN_ONDEMAND_FIELDS.split(' '));
    let format = String::from_iter(names.iter().map(|name| format!("{name}:\x1f,")));
    let squeue = format!("squeue --all --states=all --noconvert -O '{format}' -M banyan -j");
    let listing = output(&cluster, &format!("{squeue} 1"));
    let [cluster_line, header, row] = Vec::from_iter(listing.lines())[..] else {
        panic!("{listing}");
    };
    assert_eq!(
        (cluster_line, header.matches('\x1f').count()),
        ("CLUSTER: banyan", names.len())
    );
    let job = BTreeMap::from_iter(names.iter().copied().zip(row.split('\x1f')));
    for (name, value) in [
        ("Account", "lab"),
        ("Name", "sys/dash board"),
        ("BatchHost", "n1"),
        ("MinMemory", "2048M"),
        ("TimeLimit", "1:00:00"),
        ("ArrayTaskID", "N/A"),
        ("StateCompact", "R"),
        ("WorkDir", cluster.directory().to_str().unwrap()),
        ("tres-alloc", "cpu=1,mem=2048M,node=1,billing=1,gres/gpu=1"),
        ("tres-per-node", "gres/gpu:1"),
    ] {
        assert_eq!(job[name], value, "{name}");
    }
    assert_error(
        &cluster,
        &format!("{squeue} 9"),
        "slurm_load_jobs error: Invalid job id specified",
    );

    let sacct = "sacct -P --delimiter '\x1f' -n --units G --allocations --state RUNNING -j 1 \
        -o User,Group,JobId,JobName,Elapsed,ReqMem,AllocCPUS,ReqCPUS,Timelimit,State,TotalCPU,MaxRSS,Partition,Submit,Start,End,ReqTRES";
    let record = output(&cluster, sacct);
    let record = Vec::from_iter(record.trim_end().split('\x1f'));
    assert_eq!(record[5..10], ["2G", "1", "1", "01:00:00", "RUNNING"]);
    assert_eq!(
        record[15..],
        ["Unknown", "billing=1,cpu=1,gres/gpu=1,mem=2G,node=1"]
    );

    let partition = output(&cluster, "scontrol show part -o -M banyan");
    let is_pair = |word: &str| {
        word.split_once('=')
            .is_some_and(|(key, value)| !key.is_empty() && !value.is_empty())
    };
    assert!(
        partition.contains(" TRES=cpu=4,") && partition.split_whitespace().all(is_pair),
        "{partition}"
    );
    assert_eq!(output(&cluster, "sinfo '-aho %F/%C'"), " 1/1/0/2/1/3/0/4\n");
    let nodes = output(
        &cluster,
        "sinfo -ahNO nodehost:100,gres:512,gresused:512,statelong | xargs",
    );
    assert_eq!(
        nodes,
        "n0 (null) (null) idle n1 gpu:a100:2 gpu:a100:1 mixed\n"
    );
    assert_eq!(
        output(&cluster, "sinfo -ho '%c %n %f' -S n"),
        "2 n0 (null)\n2 n1 ib\n"
    );

    let held = "sbatch --parsable --begin now+1hour --wrap true; scontrol hold 2; squeue -hj2 -o%r; scontrol release 2; squeue -hj2 -o%r";
    assert_eq!(output(&cluster, held), "2\nJobHeldUser\nBeginTime\n");
}

#[test]
fn open_ondemand_lists_accounts_and_coldfront_manages_them() {
    let cluster = start(Cluster::plan(1));
    let manage = |words: &str| super::shell(&cluster, &format!("sacctmgr -Q -i {words}"));
    for words in [
        "add qos high",
        "create account name=lab cluster=banyan Fairshare=100 QOS+=high",
        "create account name=course cluster=banyan",
        "create user name=ada cluster=banyan account=lab Fairshare=parent",
        "create user name=ada cluster=banyan account=course partition=all",
    ] {
        assert_eq!(manage(words).ok(), "", "{words}");
    }
    let accounts =
        "sacctmgr -nP show users withassoc format=account,cluster,partition,qos where user=ada";
    assert_eq!(
        output(&cluster, accounts),
        "course|banyan|all|normal\nlab|banyan||high,normal\n"
    );
    let accounts =
        "sacctmgr -nP show users withassoc format=account,qos where user=ada cluster=banyan";
    assert_eq!(
        output(&cluster, accounts),
        "course|normal\nlab|high,normal\n"
    );

    let again = manage("create user name=ada cluster=banyan account=lab").exits(1);
    assert_eq!(again.text(), " Nothing new added.\n");
    let default = "sacctmgr show user User=ada Cluster=banyan Format=DefaultAccount -Pn";
    assert_eq!(output(&cluster, default), "lab\n");
    manage("modify user User=ada where Cluster=banyan set DefaultAccount=course").ok();
    assert_eq!(output(&cluster, default), "course\n");
    manage("modify user where name=ada cluster=banyan account=lab set QOS-=high").ok();
    manage("modify account lab where Cluster=banyan set GrpSubmitJobs=0").ok();
    let check = "sacctmgr list associations User=ada Cluster=banyan Account=lab Format=Cluster,Account,User,QOS -P";
    assert_eq!(
        output(&cluster, check),
        "Cluster|Account|User|QOS\nbanyan|lab|ada|normal\n"
    );
    manage("delete user where name=ada cluster=banyan account=lab").ok();
    manage("delete account where name=lab cluster=banyan").ok();
    let again = manage("delete account where name=lab cluster=banyan").exits(1);
    assert_eq!(again.text(), " Nothing deleted\n");
}

#[test]
fn snakemake_finds_the_state_of_each_member_and_psij_a_reason_that_it_knows() {
    let cluster = start(Cluster::plan(1));
    output(
        &cluster,
        "sbatch -J run -a 1-2 --wrap 'exit $((SLURM_ARRAY_TASK_ID - 1))'; sbatch -J run -d afterok:1 --wrap true",
    );
    let sacct = "sacct -X --parsable2 --clusters all --noheader --format=JobIdRaw,State --starttime now-1hour --endtime now --name run";
    await_output(&cluster, sacct, "1_1|COMPLETED\n1_2|FAILED\n4|CANCELLED\n");
    assert_eq!(output(&cluster, "sacct -XPn -j1 -o JobIdRaw"), "2\n3\n");
    let rows = output(
        &cluster,
        "squeue -O JobArrayID,StateCompact,Reason -t all --me | xargs",
    );
    assert_eq!(
        rows,
        "JOBID ST REASON 4 CA DependencyNeverSatis 1_1 CD None 1_2 F NonZeroExitCode\n"
    );
    // AiiDA asks for every field that is listed.
    let all = output(
        &cluster,
        "sacct --parsable --jobs=1_2 --format=$(sacct --helpformat | xargs | tr ' ' ,)",
    );
    let counts = Vec::from_iter(all.lines().map(|line| line.matches('|').count()));
    assert!(counts[0] > 100 && counts == [counts[0]; 3], "{all}");
}

#[test]
fn batchspawner_can_tell_an_outage_from_a_jobs_end() {
    let cluster = banyan_tests::Sandbox::default();
    let stderr = cluster
        .run("slurm squeue -h -j 1 -o '%T %B'")
        .exits(1)
        .stderr;
    assert!(
        stderr.starts_with("slurm_load_jobs error: Unable to contact slurm controller"),
        "{stderr}"
    );
}

#[test]
fn the_first_command_of_a_new_instance_may_be_squeue() {
    let listing = banyan_tests::Sandbox::default()
        .run("start -N 3 --slurm sh -c 'squeue -o %i; sinfo -ho %D'");
    assert_eq!(listing.ok(), "JOBID\n3\n");
}
