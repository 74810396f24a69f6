//! An instance of the last release is upgraded node by node, under jobs and clients of both releases.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::Duration;

use banyan_tests::{Cluster, RunCaptured, binary, wait_until};

use crate::await_return;
use crate::client::Client;
use crate::faults::{FaultLog, Impact};
use crate::jobs::{self, AuditResult, Job, Output, TestJobSpec};
use crate::workload::Workload;

const NODES: usize = 5;
const VOTERS: [usize; 3] = [0, 1, 2];
/// The node that is upgraded last. It may vote only once the version has risen, or it would replace a voter
/// that is slow to restart.
const STRAGGLER: usize = 3;
/// The node that may not vote, and is upgraded first.
const WORKER: usize = 4;
/// The leader acts on each tick, so what it has not done in this time it has decided against.
const SEVERAL_TICKS: Duration = Duration::from_secs(4);

const READS: [&str; 11] = [
    "nodes",
    "tree",
    "services",
    "queue",
    "jobs --all",
    "show 1",
    "events",
    "cron list",
    "config show",
    "kvs status",
    "exec true",
];

struct Upgrade {
    cluster: Cluster,
    old: PathBuf,
    /// The old release's, and this one's.
    clients: [Client; 2],
    faults: FaultLog,
    workloads: Vec<Workload>,
}

impl Upgrade {
    fn begin() -> Self {
        let old = std::env::var_os("BANYAN_OLD_BIN").expect("scripts/test-upgrade sets this");
        let old = fs::canonicalize(old).expect("BANYAN_OLD_BIN names a file");
        let plan = Cluster::plan(NODES).cores(8).fanout(2);
        let mut cluster = plan.config("council_nodes = 'n[0-2]'").prepare();
        for node in 0..NODES {
            cluster.set_binary(node, &old);
            cluster.start_agent(node);
        }
        cluster.await_up(NODES);
        cluster.await_voters(&VOTERS);
        jobs::prepare(&cluster);
        Self {
            clients: [&old, binary()].map(|binary| Client::new(&cluster, binary)),
            cluster,
            old,
            faults: FaultLog::default(),
            workloads: Vec::new(),
        }
    }

    fn start_workloads(&mut self) {
        for ((name, client), seed) in ["old", "new"].into_iter().zip(&self.clients).zip(0..) {
            (self.workloads).push(Workload::start(name, client.clone(), &self.faults, seed));
        }
    }

    /// Both clients read all listings, get a job run, and change keys.
    #[track_caller]
    fn check_clients(&self) {
        for client in &self.clients {
            READS.iter().for_each(|read| drop(client.run(read).ok()));
        }
        self.workloads.iter().for_each(Workload::await_progress);
    }

    #[track_caller]
    fn upgrade_agent(&mut self, node: usize) {
        println!("upgrading the agent of n{node}");
        let (keeper, cluster) = (self.cluster.keeper_pid(node), &mut self.cluster);
        self.faults.during(Impact::Unreachable, &[node], || {
            assert!(cluster.terminate(node).success());
            cluster.set_binary(node, binary());
            cluster.start_agent(node);
            await_return(cluster, node);
        });
        self.check_clients();
        assert_eq!(
            program_of(keeper),
            Some(self.old.clone()),
            "its keeper has tasks"
        );
    }

    /// A keeper is replaced when its node is first idle.
    #[track_caller]
    fn upgrade_keeper(&mut self, node: usize, last_job: &mut Job) {
        println!("upgrading the keeper of n{node}");
        self.cluster.run(&format!("drain n{node}")).ok();
        last_job.let_end();
        assert_eq!(last_job.audit(&self.faults), AuditResult::RanOnce);
        wait_until("a new keeper", || {
            program_of(self.cluster.keeper_pid(node)).as_deref() == Some(binary())
        });
        self.cluster.run(&format!("undrain n{node}")).ok();
        self.workloads.iter().for_each(Workload::await_progress);
    }

    fn has_version_risen(&self) -> bool {
        let events = self.cluster.list("events");
        events.iter().any(|event| event["event"] == "upgrade")
    }

    fn has_log(&self, node: usize) -> bool {
        self.cluster.state_dir(node).join("log").exists()
    }

    fn upgrade_voters(&mut self) {
        // The leader goes first, so that an old one is likely to lead new voters, and later the reverse.
        let mut voters = VOTERS;
        let leader = self.cluster.leader();
        voters.sort_by_key(|&voter| voter != leader);
        for voter in voters {
            if voter == voters[2] {
                // Only a new leader could raise the version too early.
                self.cluster
                    .run(&format!("service move kvs n{leader}"))
                    .ok();
                sleep(SEVERAL_TICKS);
            }
            assert!(!self.has_version_risen(), "the voter n{voter} is still old");
            self.upgrade_agent(voter);
        }
        wait_until("the version to rise", || self.has_version_risen());
        self.check_clients();
    }

    /// The council loses a voter, and the only node that may replace it runs the old release.
    fn check_that_only_a_new_agent_gets_the_log(&mut self) {
        self.cluster
            .write("banyan.toml", "fanout = 2\ncouncil_nodes = 'n[0-3]'");
        self.cluster.run("config apply banyan.toml").ok();
        for service in ["kvs", "sched", "cron"] {
            let moved = self
                .cluster
                .run(&format!("service move {service} n{STRAGGLER}"));
            moved.fails(1, &["older release"]);
        }
        let leader = self.cluster.leader();
        let voter = VOTERS.into_iter().find(|&voter| voter != leader).unwrap();
        // On a busy machine it is away for longer than the grace of a job that has just begun.
        self.cluster.run(&format!("drain n{voter}")).ok();
        self.workloads.iter().for_each(Workload::await_progress);
        self.faults
            .clone()
            .during(Impact::Unreachable, &[voter, STRAGGLER], || {
                assert!(self.cluster.terminate(voter).success());
                self.cluster.await_node_state(voter, "down");
                sleep(SEVERAL_TICKS);
                assert!(!self.has_log(STRAGGLER) && !self.cluster.voters().contains(&STRAGGLER));
                self.check_that_an_old_agent_refuses(voter);

                assert!(self.cluster.terminate(STRAGGLER).success());
                self.cluster.set_binary(STRAGGLER, binary());
                self.cluster.start_agent(STRAGGLER);
                wait_until("the upgraded node to get the log", || {
                    self.has_log(STRAGGLER)
                });
                self.cluster.start_agent(voter);
                await_return(&self.cluster, voter);
                await_return(&self.cluster, STRAGGLER);
            });
        self.cluster.run(&format!("undrain n{voter}")).ok();
        self.check_clients();
    }

    /// The state directory of this upgraded voter, whose agent is stopped.
    fn check_that_an_old_agent_refuses(&mut self, voter: usize) {
        let before = digests(&self.cluster.state_dir(voter));
        assert!(before.keys().any(|file| file.ends_with("log")));
        self.cluster.set_binary(voter, &self.old);
        self.cluster.agent_command(voter).run().fails(1, &["newer"]);
        self.cluster.set_binary(voter, binary());
        assert_eq!(digests(&self.cluster.state_dir(voter)), before);
    }
}

fn program_of(pid: u32) -> Option<PathBuf> {
    fs::read_link(format!("/proc/{pid}/exe")).ok()
}

/// Of each regular file in and below the directory, but for the log of the keeper, which still runs.
fn digests(directory: &Path) -> BTreeMap<PathBuf, blake3::Hash> {
    let mut files = BTreeMap::new();
    for path in fs::read_dir(directory)
        .unwrap()
        .map(|entry| entry.unwrap().path())
    {
        if path.is_dir() {
            files.extend(digests(&path));
        } else if path.is_file() && !path.ends_with("keeper.log") {
            files.insert(path.clone(), blake3::hash(&fs::read(path).unwrap()));
        }
    }
    files
}

#[test]
#[ignore = "long"]
fn the_last_release_is_upgraded_node_by_node_under_jobs() {
    let mut upgrade = Upgrade::begin();
    let old_client = upgrade.clients[0].clone();
    let job_spec = |name: &str, nodes: usize, output, options: &str| TestJobSpec {
        name: name.into(),
        nodes: nodes as u32,
        lines: 3,
        status: 7,
        output,
        options: options.into(),
        ..TestJobSpec::default()
    };
    let run = |test_job_spec| {
        let job = TestJobSpec {
            lingers: true,
            ..test_job_spec
        }
        .submit(&old_client);
        job.await_start();
        job
    };
    let mut wide = [Output::Stored, Output::File, Output::Live]
        .map(|output| run(job_spec(&format!("{output:?}"), NODES, output, "")));
    let pinned = |node| {
        run(job_spec(
            &format!("on-n{node}"),
            1,
            Output::Stored,
            &format!("-w n{node}"),
        ))
    };
    let mut pinned = Vec::from_iter((0..NODES).map(pinned));
    let mut queued = [
        job_spec("held", 2, Output::Stored, "--hold"),
        job_spec(
            "dependent",
            NODES,
            Output::File,
            &format!("-d afterany:{}", pinned[4].id()),
        ),
        job_spec("exclusive", 1, Output::Stored, "--hold --exclusive"),
    ]
    .map(|test_job_spec| test_job_spec.submit(&old_client));
    // In a script of that release, a bare number is a job inside the script's own instance.
    let script = "#!/bin/sh\n#SBATCH -N 2 -H -o script.out
        banyan submit -H true; banyan cancel 1; banyan run -N 2 echo step";
    upgrade.cluster.write("script.sh", script);
    let script = old_client.run("batch script.sh").ok();
    old_client.run("cron add @yearly -J entry true").ok();
    upgrade.start_workloads();
    upgrade.check_clients();

    upgrade.upgrade_agent(WORKER);
    upgrade.upgrade_voters();
    upgrade.check_that_only_a_new_agent_gets_the_log();

    assert!(!queued.iter().any(Job::has_started));
    for job in &mut wide {
        job.let_end();
        assert_eq!(job.audit(&upgrade.faults), AuditResult::RanOnce);
    }
    for (node, job) in pinned.iter_mut().enumerate() {
        upgrade.upgrade_keeper(node, job);
    }

    let Upgrade {
        cluster,
        faults,
        workloads,
        ..
    } = upgrade;
    for workload in workloads {
        assert!(!workload.stop().audit().contains_key(&AuditResult::Lost));
    }
    cluster
        .run(&format!(
            "release {} {} {script}",
            queued[0].id(),
            queued[2].id()
        ))
        .ok();
    for job in &mut queued {
        assert_eq!(job.audit(&faults), AuditResult::RanOnce);
    }
    wide.iter_mut()
        .chain(&mut pinned)
        .for_each(Job::audit_again);
    cluster.run(&format!("wait {script}")).ok();
    assert_eq!(cluster.read("script.out"), "1\nstep\nstep\n");
    assert_eq!(cluster.list("cron list")[0]["name"], "entry");
    cluster.run("kvs check").ok();
}
