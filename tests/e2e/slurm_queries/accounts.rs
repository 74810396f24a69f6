//! What `sacctmgr` and the other commands do with accounts, where Slurm does otherwise or cannot be compared.

use banyan_tests::{Cluster, Finished, TestUser};

use super::{assert_error, await_output, output, shell, start};

/// A dump in the form of Slurm 25.11, with each key that Banyan keeps.
const DUMP: &str = r#"QOS - 'normal':Description='the usual'
QOS - 'high':Description='urgent: ask first':Flags='OverPartQOS,PartitionMaxNodes,PartitionTimeLimit':GrpJobs=1:GrpSubmitJobs=2:GrpTRES=cpu=3,gres/gpu=4:GrpTRESMins=billing=5:GrpTRESRunMins=node=6:GrpWall=7:MaxJobsPA=8:MaxJobsPU=9:MaxSubmitJobsPA=10:MaxSubmitJobsPU=11:MaxTRESMinsPerJob=cpu=12:MaxTRESPerAccount=mem=13G:MaxTRESPerJob=node=14:MaxTRESPerNode=gres/gpu=15:MaxTRESPerUser=cpu=16:MaxTRESRunMinsPerAccount=cpu=17:MaxTRESRunMinsPerUser=mem=18M:MaxWallDurationPerJob=19:MinTRESPerJob=cpu=2:Priority=20:UsageFactor=2.500000
Cluster - 'tux':Fairshare=1:MaxJobs=100:QOS='normal'
Parent - 'root'
User - 'root':DefaultAccount='root':AdminLevel='Administrator':Fairshare=1
Account - 'lab':Description="Ada's lab \#2":Organization='Physik: Köln':DefaultQOS='high':Fairshare=7:GrpTRESMins=cpu=1,mem=1536G:GrpTRESRunMins=cpu=2:GrpTRES=gres/gpu=3:GrpJobs=4:GrpSubmitJobs=5:GrpWall=6:MaxTRESMinsPerJob=cpu=7:MaxTRESRunMins=cpu=8:MaxTRESPerJob=cpu=9:MaxTRESPerNode=mem=10G:MaxJobs=11:MaxSubmitJobs=12:MaxWallDurationPerJob=13:QOS='+high'
Parent - 'lab'
User - 'ada':DefaultAccount='sub':DefaultWCKey='key':AdminLevel='Operator':Coordinator='sub':WCKeys='key':Fairshare=2147483647:QOS='-normal'
Account - 'sub':Description='sub':Organization='lab':Fairshare=1:QOS='high'
Parent - 'sub'
User - 'ada':Partition='all':DefaultAccount='sub':DefaultWCKey='key':AdminLevel='Operator':Coordinator='sub':WCKeys='key':Fairshare=0
"#;

fn dump(cluster: &Cluster) -> String {
    output(cluster, "sacctmgr dump tux file=out.cfg && cat out.cfg")
}

/// Runs a script that loads [`DUMP`] once, and so is told once about its budgets.
#[track_caller]
fn load(cluster: &Cluster, script: &str) {
    let stderr = shell(cluster, script).exits(0).stderr;
    assert!(
        stderr.contains("never decay") && stderr.lines().count() == 1,
        "{stderr}"
    );
}

#[test]
fn a_dump_is_loaded_as_a_whole_or_not_at_all() {
    let cluster = start(Cluster::plan(1));
    let empty = dump(&cluster);
    // The notice about budgets would come before the error.
    let without_budgets = DUMP
        .replace("GrpTRESMins", "MaxTRESMins")
        .replace("GrpWall", "MaxWall");
    for (line, message) in [
        (
            "Uses - 'bob'",
            "line 12: a line must begin with QOS, Cluster,",
        ),
        (
            "User - 'bob':MaxJobs=many",
            "line 12: MaxJobs=many: \"many\" is not a whole number",
        ),
        (
            "User - 'bob':GrpTRES=gres/gpu:a100=1:MaxJobs=1",
            "line 12: GrpTRES=gres/gpu:a100=1: Banyan cannot limit",
        ),
        (
            "QOS - 'low':LimitFactor='2':UsageThreshold=5",
            "line 12: LimitFactor='2': LimitFactor is not supported by Banyan; UsageThreshold=5",
        ),
        (
            "Account - 'x':Description='open",
            "line 12: the quote ' is not closed",
        ),
        (
            "Parent - 'none'",
            "line 12: no earlier line has added the account \"none\"",
        ),
        (
            "User - 'bob':QOS='a,b'",
            "line 12: the dump uses QOS that it does not define",
        ),
        (
            "User - 'bob':Partition='none'\nUser - 'bob':Partition='gone'",
            "line 12: there is no partition \"gone\", \"none\";",
        ),
        (
            "User - 'bob':DefaultAccount='lab'",
            "line 12: user \"bob\" is no member of account \"lab\"",
        ),
    ] {
        cluster.write("bad.cfg", format!("{without_budgets}{line}\n"));
        assert_error(
            &cluster,
            "sacctmgr -i load bad.cfg",
            &format!("sacctmgr: error: {message}"),
        );
    }
    assert_error(
        &cluster,
        "sacctmgr -i load /dev/zero",
        "sacctmgr: error: /dev/zero is larger than 64 MiB",
    );
    assert_error(
        &cluster,
        "sacctmgr -i load /dev/null clean",
        "sacctmgr: error: /dev/null has no line Cluster",
    );
    assert_eq!(dump(&cluster), empty);

    let edited = DUMP
        .replace("Parent", "\n  # A comment\nPARENT")
        .replace("Fairshare", "fairShare")
        .replace("1536G", "1.50T");
    cluster.write(
        "windows.cfg",
        format!("\u{feff}{}", edited.replace('\n', "\r\n")),
    );
    cluster.write("tux.cfg", DUMP);
    for file in ["windows.cfg", "file=tux.cfg"] {
        load(&cluster, &format!("sacctmgr -i load {file}"));
        assert_eq!(dump(&cluster), DUMP);
    }

    load(
        &cluster,
        "printf '%s\\n' 'add qos low' 'add account x parent=sub' 'add user ada,bob account=x' \
         'add coordinator account=lab names=bob' 'modify account sub set parent=root MaxJobs=1 Fairshare=3' \
         'modify qos normal set MaxWall=5' | sacctmgr -i; sacctmgr -i load tux.cfg",
    );
    assert!(dump(&cluster).contains("User - 'bob'"));
    load(&cluster, "sacctmgr -i load tux.cfg clean=account,qos,user");
    assert_eq!(dump(&cluster), DUMP);

    // The way to bring QOS along from a release whose dump lacks them.
    let guide = include_str!("../../../docs/from-slurm.md");
    let recipe = guide
        .split("```")
        .find(|block| block.contains("awk"))
        .unwrap();
    output(
        &cluster,
        &format!(
            "grep -v ^QOS tux.cfg >site.cfg; {}",
            recipe.trim_start_matches("sh")
        ),
    );
    let listing = output(&cluster, "sacctmgr -P show qos");
    load(
        &cluster,
        "sacctmgr -i delete account lab; sacctmgr -i delete qos high; sacctmgr -i load site.cfg",
    );
    assert_eq!(output(&cluster, "sacctmgr -P show qos"), listing);
    assert_eq!(dump(&cluster), DUMP);

    cluster.write(
        "notes.cfg",
        "Parent - lab\nUser - cy:Comment='on leave':MaxJobsAccrue=-1:\n",
    );
    let loaded = shell(&cluster, "sacctmgr -iQ load notes.cfg").exits(0);
    assert_eq!(
        loaded.stderr,
        "sacctmgr: Comment and Classification are not stored\n"
    );
    cluster.run("account set lab job_wall=90s").ok();
    let warning = shell(&cluster, "sacctmgr dump tux file=out.cfg")
        .exits(0)
        .stderr;
    assert!(
        warning.contains("seconds in the limit job_wall of account \"lab\"")
            && warning.lines().count() == 1,
        "{warning}"
    );
}

#[test]
fn a_login_name_and_its_uid_are_one_user_also_inside_a_job() {
    let cluster = start(Cluster::plan(1));
    let uid = output(&cluster, "id -u daemon");
    let script = r#"set -e
        banyan account add a,b,c 2>/dev/null
        banyan account add a -u UID,$(id -u)
        banyan account set a -u UID user_jobs=3
        banyan account set a --add-coordinator UID
        sacctmgr -iQ add user UID,daemon account=b
        sacctmgr -iQ modify user UID where account=b set MaxJobs=4
        printf 'Parent - c\nUser - UID:MaxJobs=5:Coordinator=b\n' >c.cfg
        sacctmgr -iQ load c.cfg
        sacctmgr -nP show user UID withassoc format=user,account,maxjobs,coord
        banyan account remove c -u UID
        sshare -nPU -u UID -o account,user"#;
    assert_eq!(
        output(&cluster, &script.replace("UID", uid.trim())),
        "daemon|a|3|a,b\ndaemon|b|4|a,b\ndaemon|c|5|a,b\na|daemon\nb|daemon\n"
    );
    let listings = "banyan account --csv | cut -d, -f1-4; banyan qos --csv | cut -d, -f1; banyan share --csv | cut -d, -f1-4";
    cluster.run("qos add high").ok();
    let inside = shell(&cluster, &format!("salloc -Q -A a sh -c '{listings}'")).ok();
    assert_eq!(inside, output(&cluster, listings));

    output(&cluster, "banyan account add b -u $(id -u) --grant-qos high
         sbatch -QH -A a --wrap true; sbatch -QH -A b --wrap true; sbatch -QH -A b -q high --wrap true");
    for (filter, left) in [("-q high", "a normal\nb normal\n"), ("-A A", "b normal\n")] {
        let script = format!("banyan cancel {filter}; squeue -ht PD -S i -o '%a %q'");
        assert_eq!(output(&cluster, &script), left);
    }
}

#[test]
fn ten_thousand_users_in_a_thousand_accounts_load_at_once() {
    let cluster = start(Cluster::plan(1));
    let mut text = "Cluster - 'tux'\n".to_owned();
    for account in 0..1000 {
        text += &format!(
            "Parent - 'root'\nAccount - 'a{account}':GrpTRES=cpu=64\nParent - 'a{account}'\n"
        );
        for user in 0..10 {
            text += &format!(
                "User - 'u{account}-{user}':DefaultAccount='a{account}':Fairshare=1:MaxJobs=5\n"
            );
        }
    }
    cluster.write("tux.cfg", text);
    let count = "sacctmgr -iQ load tux.cfg && sacctmgr -nP show assoc format=maxjobs,grptres | sort | uniq -c | xargs";
    assert_eq!(
        output(&cluster, &format!("export LC_ALL=C; {count}")),
        "10000 5| 2 | 1000 |cpu=64\n"
    );
}

#[test]
fn nothing_is_dropped_silently_and_a_command_is_atomic() {
    let cluster = start(Cluster::plan(1));
    let enforced = "scontrol show config AccountingStorageEnforce | grep =";
    assert_eq!(
        output(
            &cluster,
            &format!("sacctmgr -iQ add cluster linux; {enforced}")
        ),
        "AccountingStorageEnforce = none\n"
    );
    output(
        &cluster,
        "sacctmgr -i add account lab cluster=linux; sacctmgr -i add qos x Flags=DenyOnLimit,NoDecay",
    );
    assert!(output(&cluster, enforced).contains("= associations,limits,qos,safe"));
    let before = dump(&cluster);
    for (words, message) in [
        (
            "-i modify account lab set GrpJobs=1 MaxJobsAccrue=2",
            "MaxJobsAccrue=2: MaxJobsAccrue is not supported",
        ),
        (
            "-i modify account lab set GrpTRES=cpu=1,license/a=2",
            "GrpTRES=cpu=1,license/a=2: Banyan cannot limit \"license/a\"",
        ),
        (
            "-i modify account lab set Priority=5",
            "Priority=5: only a QOS can have a priority",
        ),
        (
            "-i modify account lab set GrpJobs+=1",
            "GrpJobs+=1: only QOS, Preempt and Flags can be changed with +=",
        ),
        (
            "-i modify qos x set Flags+=NoReserve",
            "Flags+=NoReserve: the flag NoReserve is not supported",
        ),
        (
            "-i modify qos x set Flags-=DenyOnLimit",
            "Flags-=DenyOnLimit: Banyan always behaves as with",
        ),
        (
            "-i modify qos x set PreemptMode=gang",
            "PreemptMode=gang: Banyan has neither gang scheduling",
        ),
        (
            "-i add user ada account=lab,none",
            "there is no account \"none\"",
        ),
        (
            "-i delete cluster banyan",
            "delete cluster is not supported",
        ),
        (
            "-ir add account other",
            "Can't run this command in readonly mode",
        ),
        (
            "add account other </dev/null",
            "there was no answer, so nothing was changed",
        ),
    ] {
        assert_error(
            &cluster,
            &format!("sacctmgr {words}"),
            &format!("sacctmgr: error: {message}"),
        );
    }
    // An unset variable selects nothing.
    assert_eq!(
        shell(&cluster, "sacctmgr -i delete account name=")
            .exits(1)
            .text(),
        " Nothing deleted\n"
    );
    assert_eq!(dump(&cluster), before);
}

#[test]
fn a_job_has_its_account_priority_and_usage_in_every_command() {
    let cluster = start(Cluster::plan(1).cores(1).config(
        "[sched]\nage_priority = 0\nfair_share_priority = 10000\nfair_share_interval = \"1s\"",
    ));
    output(
        &cluster,
        "sacctmgr -i add qos high priority=300; sacctmgr -i add account lab,other qos+=high
         sacctmgr -i add user $(id -un) account=lab,other DefaultAccount=lab
         sbatch -Q --wrap 'exec sleep 600'",
    );
    await_output(&cluster, "squeue -ho '%a %q %t'", "lab normal R\n");
    let used = "sshare -nPU -A lab -o RawUsage | grep -cv '^0$'";
    await_output(&cluster, used, "1\n");
    output(
        &cluster,
        "sbatch -Q -A lab --nice=20 -o out --wrap 'echo $SLURM_JOB_ACCOUNT $SLURM_JOB_QOS'
         sbatch -QH --wrap true; sbatch -Q --nice=90000 --wrap true; sbatch -Q --nice=80000 --wrap true
         scontrol update JobId=2 Account=other QOS=high",
    );
    let factors = output(&cluster, "sprio -hj2 -o '%Y %A %F %Q %N %o %n %f %q'");
    assert_eq!(
        factors,
        "10280 0 10000 300 20 other high 1.0000000 1.0000000\n"
    );
    assert_eq!(output(&cluster, "sprio -ho %i | xargs"), "2 4 5\n");
    assert_eq!(
        output(&cluster, "squeue -ht PD -o %i:%Q | xargs"),
        "2:10280 5:1 4:1 3:0\n"
    );
    assert!(output(&cluster, "scontrol show job 2").contains("Priority=10280 "));
    output(&cluster, "scancel 3 4 5 1");
    await_output(&cluster, "squeue -h; cat out", "other high\n");
    output(&cluster, "sacctmgr -i modify account lab set RawUsage=0");
    await_output(&cluster, used, "0\n");
}

#[test]
fn users_and_coordinators_change_only_what_is_theirs() {
    let Some(cluster) = Cluster::plan(1).fresh().start_for_users() else {
        return;
    };
    for words in [
        "add account lab,other",
        "add user 5001 account=lab,other",
        "add coordinator account=lab name=5001",
    ] {
        cluster.run(&format!("slurm sacctmgr -i {words}")).ok();
    }
    let (user, stranger) = (TestUser { uid: 5001 }, TestUser { uid: 5002 });
    let assert_refused = |finished: Finished, phrase| {
        let stderr = finished.exits(1).stderr;
        assert!(stderr.contains(phrase), "{stderr}");
    };
    let manage = |words| user.run(&cluster, &format!("slurm sacctmgr -i {words}"));
    manage("modify user 5001 set DefaultAccount=other").ok();
    manage("add user 5003 DefaultAccount=lab MaxJobs=1").ok();
    for words in [
        "add user 5003 account=other",
        "modify user 5001 set AdminLevel=Operator",
        "delete account lab",
    ] {
        assert_refused(manage(words), "error: Access/permission denied");
    }
    cluster.run("account user 5001 --operator yes").ok();
    cluster.write(
        "levels.cfg",
        "Parent - lab\nUser - 5003:AdminLevel=Operator\n",
    );
    assert_refused(
        manage("load levels.cfg"),
        "line 2 is the first that changes an AdminLevel",
    );
    let own = user.run(&cluster, "slurm sshare -nPU -o account,user").ok();
    assert_eq!(own, "lab|5001\nother|5001\n");
    let refused = stranger.run(&cluster, "slurm sbatch --wrap true");
    assert_refused(
        refused,
        "failed: Invalid account or account/partition combination specified",
    );

    cluster
        .run("slurm scontrol update PartitionName=all AllowGroups=5102")
        .ok();
    assert_eq!(cluster.run("slurm sinfo -ho %g").ok(), "5102\n");
    let refused = user.run(&cluster, "slurm sbatch --wrap true");
    assert_refused(
        refused,
        "failed: User's group not permitted to use this partition",
    );
}
