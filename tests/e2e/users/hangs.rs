//! One user's files that hang, and what that costs the others.

use std::fs::File;
use std::io::Read;

use banyan_tests::{Cluster, HungMount, TestUser, wait_for, wait_until};

use super::{ADA, BOB, submit};

/// The mount comes second, so that it is dropped first and all its waiters can die.
fn beside_a_hung_mount(cores: u32) -> Option<(Cluster, HungMount)> {
    let mount = HungMount::new()?;
    let plan = Cluster::plan(1).fresh().cores(cores);
    let plan = plan
        .config("[sched]\nkill_grace = '1s'")
        .wrapper(mount.wrapper());
    Some((plan.start_for_users()?, mount))
}

fn threads(cluster: &Cluster) -> usize {
    let keeper = cluster.keeper_pid(0);
    std::fs::read_dir(format!("/proc/{keeper}/task"))
        .unwrap()
        .count()
}

#[track_caller]
fn cancel(cluster: &Cluster, job: u64) {
    cluster.run(&format!("cancel {job}")).ok();
    wait_until("the job to end", || cluster.list("jobs").is_empty());
}

#[track_caller]
fn assert_can_write(cluster: &Cluster, user: TestUser) {
    let name = format!("out-{}", user.uid);
    user.run(cluster, &format!("run -o {name} echo hi")).ok();
    assert_eq!(cluster.read(&name), "hi\n");
    assert_eq!(cluster.node(0)["drained"], false);
}

#[test]
fn cancelled_jobs_whose_fifo_had_no_reader_leave_no_thread() {
    let cluster = Cluster::plan(1).fresh().cores(40).start();
    cluster.shell("mkfifo fifo").ok();
    let idle = threads(&cluster);
    let array = cluster.submit("--array 1-40 -o fifo true");
    wait_until("all to wait", || threads(&cluster) >= idle + 35);
    cancel(&cluster, array);
    wait_until("the threads to end", || threads(&cluster) <= idle);
}

#[test]
fn a_cancelled_job_drops_its_other_nodes_output_for_a_fifo_without_a_reader() {
    // Waiting out this grace would take longer than the test may.
    let plan = Cluster::plan(2).fresh();
    let cluster = plan.config("[sched]\nkill_grace = '10m'").start();
    cluster.shell("mkfifo fifo").ok();
    let job = cluster.submit("-N 2 -o fifo sh -c 'echo hi; touch printed; sleep 600'");
    wait_until("the second node to print", || {
        cluster.path("printed").exists()
    });
    cancel(&cluster, job);
    cluster.await_job_state(job, "cancelled");
}

#[test]
fn a_fifo_waits_for_its_reader_and_goes_at_its_pace() {
    let cluster = Cluster::plan(1).fresh().start();
    cluster.shell("mkfifo fifo").ok();
    let job = cluster.submit("-o fifo head -c 3000000 /dev/zero");
    cluster.await_job_state(job, "running");
    let mut bytes = vec![1; 3_000_000];
    let mut fifo = File::open(cluster.path("fifo")).unwrap();
    fifo.read_exact(&mut bytes).unwrap();
    assert!(!bytes.contains(&1));
    cluster.await_job_state(job, "completed");
}

#[test]
fn past_a_bound_on_hung_files_only_their_users_jobs_fail() {
    let Some((cluster, mount)) = beside_a_hung_mount(40) else {
        return;
    };
    let array = submit(&cluster, ADA, "--array 1-40 -o /mnt/open true");
    mount.await_hung(40);
    cancel(&cluster, array);
    let refused = wait_for("the bound", || {
        Some(ADA.run(&cluster, "run true")).filter(|run| run.status != 0)
    });
    assert!(refused.stderr.contains("still hang"), "{}", refused.stderr);
    assert_can_write(&cluster, BOB);
    drop(mount);
    wait_until("the files to fail", || {
        ADA.run(&cluster, "run true").status == 0
    });
    assert_can_write(&cluster, ADA);
}

#[test]
fn a_file_that_hangs_when_it_is_written_or_closed_holds_up_no_new_task() {
    let Some((cluster, mount)) = beside_a_hung_mount(3) else {
        return;
    };
    submit(&cluster, ADA, "-o /mnt/write echo hi");
    mount.await_hung(1);
    submit(
        &cluster,
        ADA,
        "-o /mnt/close sh -c 'touch began; sleep 600'",
    );
    wait_until("the task", || cluster.path("began").exists());
    assert_can_write(&cluster, BOB);
}

#[test]
fn a_task_that_hangs_before_its_program_drains_no_node() {
    let Some((cluster, mount)) = beside_a_hung_mount(1) else {
        return;
    };
    for (count, job) in (1..).zip(["-i /mnt/open cat", "/mnt/program", "-D /mnt/home true"]) {
        let job = submit(&cluster, ADA, job);
        mount.await_hung(count);
        cancel(&cluster, job);
        assert_can_write(&cluster, BOB);
    }
}
