//! MPI programs, built with the system's libraries.

mod endings;
mod fences;
mod host;
mod matrix;
mod programs;
mod spawning;
mod wire_up;

use banyan_tests::{Cluster, Program};

const LIBRARIES: [Program; 2] = [Program::Mpich, Program::OpenMpi];

/// What `world.c` prints if each rank shares a node with the rank at its place in `leaders`.
fn expected_world_output(leaders: &[u32]) -> String {
    let (size, sum) = (leaders.len(), (0..leaders.len()).sum::<usize>());
    let leaders: Vec<_> = leaders.iter().map(u32::to_string).collect();
    format!("size={size} sum={sum} leaders={}\n", leaders.join(","))
}

/// The process ids of all PMIx hosts.
fn pmix_host_pids(cluster: &Cluster) -> Vec<u32> {
    let processes = cluster.processes().into_iter();
    let hosts = processes.filter(|(_, command)| command.ends_with(" pmix-host "));
    hosts.map(|(pid, _)| pid).collect()
}

/// How many entries there are where keepers and tasks put temporary files.
fn count_temporary_files(cluster: &Cluster) -> usize {
    let count = |place| cluster.path(place).read_dir().unwrap().count();
    count("shm") + count("tmp")
}

/// Asserts that one of Banyan's own lines has all `needles`. A library may say more.
#[track_caller]
fn assert_says(stderr: &str, needles: &[&str]) {
    let mut own = stderr.lines().filter(|line| line.starts_with("banyan: "));
    assert!(
        own.any(|line| needles.iter().all(|needle| line.contains(needle))),
        "no line with {needles:?} in: {stderr}"
    );
}
