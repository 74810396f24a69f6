//! The PMIx host: when it runs, what it refuses, and how it ends.

use std::process::Command;

use banyan_tests::{Cluster, Program, RunCaptured, Signal, send_signal, wait_until};

use super::{assert_says, count_temporary_files, expected_world_output, pmix_host_pids};
use crate::GATED;

/// Makes the job's libpmix, which is the first on its path, unusable.
fn without_libpmix(cluster: &Cluster, mut command: Command) -> Command {
    cluster.write("libpmix.so.2", "");
    command.env("LD_LIBRARY_PATH", cluster.directory());
    command
}

#[test]
fn only_mpi_pmix_starts_a_host_that_no_task_asks_for() {
    let cluster = Cluster::up(2);
    for (mode, count) in [("auto", 0), ("pmix", 2)] {
        let run = cluster.spawn(&format!("run -N 2 --mpi {mode} {GATED}"));
        run.await_stdout("ready", 2);
        assert_eq!(pmix_host_pids(&cluster).len(), count, "{mode}");
        run.signal(Signal::SIGTERM);
        run.finish().exits(128 + 15);
        assert_eq!(
            (pmix_host_pids(&cluster), count_temporary_files(&cluster)),
            (vec![], 0),
            "{mode}"
        );
    }
}

#[test]
fn fences_carry_data_and_what_is_not_offered_is_refused() {
    let cluster = Cluster::up(2);
    let mut run = cluster.mpi(Program::Pmix, "run -N 2 -n 4 --mpi pmix PROGRAM");
    let line = "fetch=done missing=refused near=done far=done group=done grow=refused fences=3\n";
    let run = run.run().exits(0);
    assert_eq!(run.text(), line.repeat(4));
    assert_says(&run.stderr, &["banyan: n0: ", "is not offered"]);
}

#[cfg(feature = "hwloc")]
#[test]
fn each_rank_learns_its_place_on_its_node() {
    let sandbox = banyan_tests::Sandbox::default();
    let machine = "pack:2 [numa(memory=1073741824)] core:2 pu:1(indexes=9000,9001,9002,9003)";
    sandbox
        .shell(&format!("lstopo-no-graphics -i '{machine}' node.xml"))
        .ok();
    let run = format!(
        "banyan run -n 4 --mpi pmix --cpu-bind cores '{}' place",
        Program::Pmix.path()
    );
    let places = sandbox
        .run(&format!("start --topology node.xml -- {run}"))
        .sorted_lines();
    assert_eq!(places.len(), 4);
    for (rank, place) in places.iter().enumerate() {
        let (package, core) = (format!("SK{}", rank / 2), format!("CR900{rank}"));
        assert!(
            place.starts_with(&format!("{rank} {} ", rank % 2)),
            "{places:?}"
        );
        assert!(
            place.contains(&package) && place.contains(&core),
            "{places:?}"
        );
    }
}

#[test]
fn without_libpmix_only_jobs_that_need_it_fail() {
    let cluster = Cluster::up(2);
    let run = |program, arguments| without_libpmix(&cluster, cluster.mpi(program, arguments)).run();
    assert_eq!(
        run(Program::Mpich, "run -N 2 PROGRAM").ok(),
        expected_world_output(&[0, 1])
    );

    let eager = run(Program::Fence, "run -N 2 --mpi pmix touch started");
    assert_says(&eager.exits(125).stderr, &["install libpmix"]);
    assert!(!cluster.path("started").exists());

    // The task finds the real library, and the host loads the same one.
    let lazy = run(Program::OpenMpi, "run -N 2 env -u LD_LIBRARY_PATH PROGRAM");
    assert_eq!(lazy.ok(), expected_world_output(&[0, 1]));
}

#[test]
fn a_stray_connection_fails_no_job() {
    let cluster = Cluster::up(1);
    let knock = "exec 9<>/dev/tcp/127.0.0.1/${PMIX_SERVER_URI4##*:}; printf %5000s hello >&9";
    let run = cluster.banyan(&format!("run bash -c '{knock}; cat <&9; echo closed'"));
    assert_eq!(without_libpmix(&cluster, run).run().ok(), "closed\n");
}

#[test]
fn a_signal_ends_a_job_whose_host_never_starts() {
    let cluster = Cluster::up(1);
    // Loading this waits for a writer.
    cluster.shell("mkfifo libpmix.so.2").ok();
    let mut run = cluster.banyan("run --mpi pmix sleep 600");
    let run = run.env("LD_LIBRARY_PATH", cluster.directory()).start();
    wait_until("the host", || pmix_host_pids(&cluster).len() == 1);
    run.signal(Signal::SIGTERM);
    run.finish().exits(128 + 15);
    assert!(pmix_host_pids(&cluster).is_empty());
}

#[test]
fn signals_for_the_job_spare_its_host() {
    let cluster = Cluster::up(2);
    let script = "trap 'echo caught' USR1; echo ready; until [ -e go ]; do sleep 0.02; done";
    cluster.write("job.sh", format!("{script}; exec \"$1\""));
    let mut run = cluster.mpi(Program::OpenMpi, "run -N 2 --mpi pmix sh job.sh PROGRAM");
    let run = run.start();
    run.await_stdout("ready", 2);
    run.signal(Signal::SIGUSR1);
    run.await_stdout("caught", 2);
    cluster.write("go", "");
    assert!(run.finish().ok().ends_with(&expected_world_output(&[0, 1])));
}

#[test]
fn the_death_of_a_host_fails_its_job() {
    let cluster = Cluster::up(1);
    let run = cluster.spawn(&format!("run --mpi pmix {GATED}"));
    run.await_stdout("ready", 1);
    send_signal(pmix_host_pids(&cluster)[0], Signal::SIGKILL);
    assert_says(&run.finish().exits(125).stderr, &["PMIx host", "n0"]);
}

#[test]
fn a_new_keeper_clears_away_the_files_of_a_killed_one() {
    let mut cluster = Cluster::up(1);
    let run = cluster.spawn(&format!("run --mpi pmix {GATED}"));
    run.await_stdout("ready", 1);
    assert_eq!(count_temporary_files(&cluster), 1);
    cluster.crash(&[0]);
    cluster.start_agent(0);
    wait_until("the host and its files to go", || {
        pmix_host_pids(&cluster).is_empty() && count_temporary_files(&cluster) == 0
    });
}

#[test]
fn a_jobs_directory_is_removed_at_any_depth_and_nothing_behind_its_links() {
    // In memory, as a disk would be slow with this many directories. `TempDir` cannot remove them.
    let memory = tempfile::tempdir_in("/dev/shm").unwrap().keep();
    let place = format!("BANYAN_SHM_DIR={}", memory.display());
    let cluster = Cluster::plan(1).fresh().wrapper([place]).start();
    cluster.shell("mkdir kept; echo whole >kept/file").ok();
    let script = "import os
kept = os.path.abspath('kept')
os.chdir(os.environ['OMPI_MCA_btl_sm_backing_directory'])
for level in range(60000):
    if level < 3:
        os.symlink(kept, 'link')
    os.mkdir('d')
    os.chdir('d')";
    cluster.banyan("run python3 -c").arg(script).run().ok();
    wait_until("the directory to go", || {
        std::fs::remove_dir(&memory).is_ok()
    });
    assert_eq!(cluster.read("kept/file"), "whole\n");
    assert_eq!(cluster.job(1)["attempt"], 1);
}
