//! One rank's end, or its nonsense, ends the ranks that would wait for it for ever.

use banyan_tests::{Cluster, Program, RunCaptured};

use super::{LIBRARIES, assert_says, count_temporary_files, expected_world_output, pmix_host_pids};

/// Runs three ranks of each library, of which the last ends as `how` says.
fn check_end(how: &str, status: i32) {
    let cluster = Cluster::up(2);
    for program in LIBRARIES {
        let mut run = cluster.mpi(program, &format!("run -N 2 -n 3 PROGRAM {how}"));
        assert_says(&run.run().exits(status).stderr, &["rank 2", "n1"]);
    }
    assert_eq!(
        (pmix_host_pids(&cluster), count_temporary_files(&cluster)),
        (vec![], 0)
    );
}

#[test]
fn an_abort_gives_the_job_its_code() {
    check_end("abort 7", 7);
}

#[test]
fn a_crashed_rank_ends_the_job() {
    check_end("crash", 128 + 9);
}

#[test]
fn a_rank_that_exits_with_0_before_finalizing_fails_the_job() {
    check_end("exit 0", 1);
}

#[test]
fn a_rank_that_exits_with_0_while_others_wait_to_begin_fails_the_job() {
    let cluster = Cluster::up(2);
    cluster.write("job.sh", "[ $BANYAN_RANK = 1 ] || exec \"$1\"");
    for program in LIBRARIES {
        // Rank 1 has a node to itself, and then shares one.
        for nodes in [2, 1] {
            let arguments = format!("run -N {nodes} -n 2 sh job.sh PROGRAM");
            let run = cluster.mpi(program, &arguments).run();
            assert_says(&run.exits(1).stderr, &["rank 1"]);
        }
    }
}

#[test]
fn an_abort_through_libpmi2_shows_its_message() {
    let cluster = Cluster::up(2);
    let run = cluster.mpi(Program::Pmi2, "run -N 2 PROGRAM abort").run();
    assert_says(&run.exits(1).stderr, &["rank 1", "out of patience"]);
}

#[test]
fn a_malformed_or_endless_line_fails_only_its_own_job() {
    let cluster = Cluster::up(2);
    let mut bystander = cluster.mpi(Program::Mpich, "run -N 2 PROGRAM gate go");
    let bystander = bystander.start();
    bystander.await_stdout("ready", 2);
    for nonsense in ["echo no such thing", "tr -c x x </dev/zero"] {
        let script = format!("[ $PMI_RANK = 0 ] || {nonsense} >&$PMI_FD; exec sleep 600");
        let run = cluster.run(&format!("run -N 2 sh -c '{script}'"));
        assert_says(&run.exits(1).stderr, &["rank 1", "PMI"]);
    }
    cluster.write("go", "");
    let output = bystander.finish().ok();
    assert_eq!(
        output.replace("ready\n", ""),
        expected_world_output(&[0, 1])
    );
}
