//! Ranks find each other, and know who shares their node.

use banyan_tests::{Cluster, Program, RunCaptured};

use super::{LIBRARIES, count_temporary_files, expected_world_output};

/// Options, and the lowest rank on the node of each rank.
const LAYOUTS: [(&str, &[u32]); 6] = [
    ("-N 4 -n 8", &[0, 0, 2, 2, 4, 4, 6, 6]),
    ("-N 2 -n 4 -m cyclic", &[0, 1, 0, 1]),
    ("-N 3 -n 4", &[0, 0, 2, 3]),
    ("-N 3 -n 5 -m cyclic", &[0, 1, 2, 0, 1]),
    ("-N 1 -n 2", &[0, 0]),
    ("-m arbitrary -w n3,n1,n1,n3,n0", &[0, 1, 1, 0, 4]),
];

fn check_layouts(program: Program) {
    let cluster = Cluster::up(4);
    for (options, leaders) in LAYOUTS {
        let mut run = cluster.mpi(program, &format!("run {options} PROGRAM"));
        let run = run.run().exits(0);
        assert_eq!(run.text(), expected_world_output(leaders), "{options}");
        assert_eq!(run.stderr, "", "{options}");
    }
    assert_eq!(count_temporary_files(&cluster), 0);
}

#[test]
fn mpich_sees_each_layout() {
    check_layouts(Program::Mpich);
}

#[test]
fn open_mpi_sees_each_layout() {
    check_layouts(Program::OpenMpi);
}

#[test]
fn both_libraries_see_planes() {
    let cluster = Cluster::plan(2).cores(3).start();
    for program in LIBRARIES {
        let mut run = cluster.mpi(program, "run -N 2 -n 6 -m plane=2 PROGRAM");
        assert_eq!(
            run.run().ok(),
            expected_world_output(&[0, 0, 2, 2, 0, 2]),
            "{program:?}"
        );
    }
}

#[test]
fn libpmi2_has_its_ring_node_attributes_and_fences_in_each_layout() {
    let cluster = Cluster::up(4);
    for (options, leaders) in LAYOUTS {
        let size = leaders.len();
        let line = |(rank, leader)| {
            let (left, right) = ((rank + size - 1) % size, (rank + 1) % size);
            format!("{rank}/{size} ring={left},{right} leader={leader} fences=3")
        };
        let mut run = cluster.mpi(Program::Pmi2, &format!("run {options} PROGRAM"));
        let expected: Vec<_> = leaders.iter().enumerate().map(line).collect();
        assert_eq!(run.run().sorted_lines(), expected, "{options}");
    }
}

#[test]
fn a_program_may_be_behind_a_script_and_python() {
    let cluster = Cluster::up(2);
    let python = "import subprocess, sys; sys.exit(subprocess.call(sys.argv[1], close_fds=False))";
    cluster.write("job.sh", format!("python3 -c '{python}' \"$1\""));
    for program in LIBRARIES {
        let mut run = cluster.mpi(program, "run -N 2 -n 3 sh job.sh PROGRAM");
        assert_eq!(
            run.run().ok(),
            expected_world_output(&[0, 0, 2]),
            "{program:?}"
        );
    }
}

/// MPICH cannot under any launcher, as it shuts its `PMI_FD` down.
#[test]
fn a_script_may_run_two_programs_of_open_mpi_in_turn() {
    let cluster = Cluster::up(2);
    let mut run = cluster.mpi(
        Program::OpenMpi,
        "run -N 2 -n 3 sh -c '\"$0\" && \"$0\"' PROGRAM",
    );
    assert_eq!(run.run().ok(), expected_world_output(&[0, 0, 2]).repeat(2));
}

#[test]
fn a_task_may_use_its_own_launcher() {
    let cluster = Cluster::up(1);
    for (program, launcher) in LIBRARIES
        .into_iter()
        .zip(["mpiexec.hydra", "mpirun.openmpi"])
    {
        let mut run = cluster.mpi(program, &format!("run {launcher} -n 3 PROGRAM"));
        let run = run.run().exits(0);
        assert_eq!(run.text(), expected_world_output(&[0, 0, 0]), "{launcher}");
        assert_eq!(run.stderr, "", "{launcher}");
    }
}

#[test]
fn two_jobs_on_the_same_nodes_do_not_mix() {
    let cluster = Cluster::plan(2).cores(4).start();
    for program in LIBRARIES {
        let start = |options| {
            let arguments = format!("run -N 2 {options} PROGRAM gate go-{program:?}");
            cluster.mpi(program, &arguments).start()
        };
        let (first, second) = (start("-n 3"), start("-n 4 -m cyclic"));
        first.await_stdout("ready", 3);
        second.await_stdout("ready", 4);
        cluster.write(&format!("go-{program:?}"), "");
        let report = |output: String| output.replace("ready\n", "");
        assert_eq!(
            report(first.finish().ok()),
            expected_world_output(&[0, 0, 2])
        );
        assert_eq!(
            report(second.finish().ok()),
            expected_world_output(&[0, 1, 0, 1])
        );
    }
}

#[test]
fn each_mode_offers_only_its_own_variables() {
    let cluster = Cluster::up(1);
    let offers = |mode| {
        let variables = cluster.run(&format!("run --mpi {mode} env")).ok();
        ["PMI_", "PMIX_"].map(|prefix| variables.lines().any(|line| line.starts_with(prefix)))
    };
    assert_eq!(offers("auto"), [true, true]);
    assert_eq!(offers("pmi"), [true, false]);
    assert_eq!(offers("pmix"), [false, true]);
    assert_eq!(offers("none"), [false, false]);
}

#[test]
fn with_mpi_none_each_task_is_a_job_of_its_own() {
    let cluster = Cluster::up(2);
    let mut run = cluster.mpi(Program::Mpich, "run -N 2 --mpi none PROGRAM");
    assert_eq!(run.run().ok(), expected_world_output(&[0]).repeat(2));
}

/// The node of each rank by a `PMI_process_mapping`, whose blocks repeat until all ranks are dealt.
fn parse_process_mapping(mapping: &str, size: usize) -> Vec<usize> {
    let blocks = mapping.strip_prefix("(vector,(");
    let blocks = blocks
        .and_then(|rest| rest.strip_suffix("))"))
        .expect(mapping);
    let round = blocks.split("),(").flat_map(|block| {
        let numbers: Vec<usize> = block
            .split(',')
            .map(|number| number.parse().unwrap())
            .collect();
        let [first, nodes, tasks] = numbers[..].try_into().expect(mapping);
        (first..first + nodes).flat_map(move |node| std::iter::repeat_n(node, tasks))
    });
    round.cycle().take(size).collect()
}

#[test]
fn a_cyclic_job_of_128_tasks_a_node_gets_a_whole_map() {
    let cluster = Cluster::plan(2).cores(128).start();
    let mut run = cluster.mpi(Program::Fence, "run -N 2 -n 256 -m cyclic PROGRAM map");
    let lines = run.run().sorted_lines();
    assert_eq!(lines.len(), 256);
    for line in lines {
        let (_, mapping) = line.split_once(' ').unwrap();
        assert!(mapping.len() < 1024, "{mapping}");
        assert_eq!(
            parse_process_mapping(mapping, 256),
            [0, 1].repeat(128),
            "{mapping}"
        );
    }
}
