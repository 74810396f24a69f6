//! Each MPI library on hosts with their own names and networks, under `run` and under its own `mpirun`. The ignored
//! tests need the libraries that `scripts/test-long mpi` installs.

use banyan_tests::{Library, MpiHosts, RunCaptured, wait_until};

use super::expected_world_output;

const PROGRAMS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/programs");
const GPUS: &str = "[[node]]\nnames = 'n[0-2]'\ngpus = 2\n";

/// Three hosts and one library.
struct Trial {
    site: MpiHosts,
    library: Library,
    /// Sets `WORLD` and `DYNAMIC` to the paths of those programs.
    variables: String,
}

impl Trial {
    fn new(library: Library) -> Self {
        let [world, dynamic] = ["world.c", "dynamic.c"].map(|source| library.build(source));
        Self {
            site: MpiHosts::start(3, GPUS),
            library,
            variables: format!("export WORLD='{world}' DYNAMIC='{dynamic}'"),
        }
    }

    #[track_caller]
    fn output(&self, lines: &str) -> String {
        self.site
            .shell(self.library, &format!("{}; {lines}", self.variables))
            .run()
            .ok()
    }

    /// Runs `lines` as the command of an allocation.
    #[track_caller]
    fn output_in(&self, options: &str, lines: &str) -> String {
        self.site
            .hosts
            .sandbox
            .script("job", &format!("set -e; {lines}"));
        self.output(&format!("banyan alloc {options} ./job"))
    }

    fn check_run(&self) {
        assert_eq!(
            self.output(r#"banyan run -N 3 -n 5 "$WORLD""#),
            expected_world_output(&[0, 0, 2, 2, 4])
        );
        assert_eq!(
            self.output(r#"banyan run -N 2 -n 1 "$DYNAMIC" describe : -n 3 "$DYNAMIC" describe"#),
            "size=4 apps=0,1,1,1 nodes=n0,n0,n1,n1\n"
        );
    }

    /// Another job has the first GPU of `n0`, so the ranks of the two nodes must see different ones.
    fn check_mpirun(&self) {
        let other = self.output("banyan submit -w n0 -G 1 sleep 600");
        wait_until("the other job", || {
            self.output("banyan jobs").contains("running")
        });
        let output = self.output_in(
            "-w n0,n1 --ntasks-per-node 1 --gpus-per-node 1",
            r#"$MPIRUN "$WORLD"
            OWN=yes $MPIRUN sh -c 'echo $(hostname) $BANYAN_NODE $CUDA_VISIBLE_DEVICES $BANYAN_STEP_ID $OWN' | sort
            : >log
            $MPIRUN sh -c 'trap "echo signalled; exit 0" USR1; echo ready; while :; do sleep 0.1; done' >log 2>/dev/null &
            until [ "$(grep -c ready log)" = 2 ]; do sleep 0.05; done
            banyan signal USR1 $BANYAN_JOB_ID
            wait $!
            grep -c signalled log
            banyan jobs --all --json | jq -c '[.[] | [.nodes, .peak_memory > 0]] | unique'"#,
        );
        let ranks = "n0.example.org n0 1 1 yes\nn1.example.org n1 0 1 yes";
        assert_eq!(
            output,
            format!("{}{ranks}\n2\n[[2,true]]\n", expected_world_output(&[0, 1]))
        );
        self.output(&format!(
            "banyan cancel {0}; banyan wait {0} || true",
            other.trim()
        ));
        assert_eq!(
            self.output_in("-N 2 -n 4", r#"$MPIRUN "$WORLD""#),
            expected_world_output(&[0, 0, 2, 2])
        );
    }

    fn check_spawn_and_connect(&self) {
        assert_eq!(
            self.output_in("-N 3 -n 6", r#"banyan run -N 2 -n 2 "$DYNAMIC" spawn 1 3"#),
            "size=6 apps=0,0,0,1,1,1 nodes=n0,n1,n0,n1,n2,n2\n"
        );
        // The server is a step of another job, and so in another instance.
        let server = r#"banyan alloc -w n0,n1 -n 2 banyan run "$DYNAMIC" serve 'a_name'"#;
        let client = r#"banyan run -w n2 -n 2 "$DYNAMIC" connect a_name"#;
        assert_eq!(
            self.output(&format!("{server} & {client}; wait $!; banyan kvs ls")),
            "size=4 apps=0,0,0,0 nodes=n0,n1,n2,n2\n"
        );
    }

    fn check_sessions(&self) {
        assert_eq!(
            self.output(r#"banyan run -N 3 -n 6 "$DYNAMIC" session"#),
            "size=3 apps=0,0,0 nodes=n0,n1,n2\n"
        );
        assert_eq!(
            self.output(r#"banyan run -w n1 -n 2 "$DYNAMIC" session"#),
            "size=1 apps=0 nodes=n1\n"
        );
    }

    fn check_fetches(&self) {
        let without_exchange = "OMPI_MCA_pmix_base_async_modex=1 OMPI_MCA_pmix_base_collect_data=0";
        let output = self.output(&format!(
            r#"{without_exchange} banyan run -N 3 -n 6 "$WORLD""#
        ));
        assert_eq!(output, expected_world_output(&[0, 0, 2, 2, 4, 4]));
    }

    /// The pool takes its size from `MPI_UNIVERSE_SIZE`.
    fn check_pool(&self) {
        assert_eq!(
            self.output_in(
                "-N 2 -n 4",
                &format!("banyan run -n 1 python '{PROGRAMS}/pool.py'")
            ),
            "285 3\n"
        );
    }
}

#[test]
fn mpich_4() {
    let trial = Trial::new(Library::Mpich4);
    trial.check_run();
    trial.check_mpirun();
}

#[test]
fn open_mpi_4() {
    let trial = Trial::new(Library::OpenMpi4);
    trial.check_run();
    trial.check_mpirun();
    trial.check_spawn_and_connect();
    trial.check_fetches();
}

#[test]
#[ignore = "needs the library from PyPI"]
fn mpich_5() {
    let trial = Trial::new(Library::Mpich5);
    trial.check_run();
    trial.check_mpirun();
    trial.check_spawn_and_connect();
    trial.check_sessions();
    trial.check_pool();
}

#[test]
#[ignore = "needs the library from PyPI"]
fn open_mpi_5() {
    let trial = Trial::new(Library::OpenMpi5);
    trial.check_run();
    trial.check_mpirun();
    trial.check_spawn_and_connect();
    trial.check_sessions();
    trial.check_fetches();
    trial.check_pool();
}

#[test]
#[ignore = "needs the library from PyPI"]
fn intel_mpi() {
    let trial = Trial::new(Library::IntelMpi);
    trial.check_run();
    trial.check_mpirun();
    trial.check_spawn_and_connect();
    trial.check_sessions();
}

#[test]
#[ignore = "needs the library from PyPI"]
fn the_fault_tolerant_example_outlives_a_rank_and_then_its_first_node() {
    let (site, library) = (MpiHosts::start(4, ""), Library::OpenMpi5);
    let program = library.build("../../examples/fault-tolerance/survive.c");
    let line = format!(
        "OMPI_MCA_mpi_ft_enable=1 banyan run --tolerate all -w 'n[1-3]' -n 6 '{program}' 60"
    );
    let run = site.shell(library, &line).start();
    let processes = run.await_stdout("is process", 6);
    let last = processes
        .lines()
        .find_map(|line| line.strip_prefix("rank 5 is process "));
    site.hosts
        .sandbox
        .shell(&format!("kill -KILL {}", last.unwrap()))
        .ok();
    run.await_stderr("banyan: n3: rank 5 was killed by signal 9");
    site.lose(1);
    let run = run.finish().exits(0);
    assert!(
        run.text().ends_with("total 29970000, with 3 ranks left\n"),
        "{}{}",
        run.text(),
        run.stderr
    );
}

#[test]
fn mpirun_does_without_a_lost_node() {
    let site = MpiHosts::start(3, "");
    site.hosts.sandbox.script(
        "job",
        r#"echo ready
        while grep -q n1 "$BANYAN_HOSTFILE"; do sleep 0.05; done
        mpirun.mpich printenv BANYAN_NODE | sort
        mpirun.openmpi --hostfile "$BANYAN_HOSTFILE" printenv BANYAN_NODE | sort
        mpirun.openmpi true 2>&1 | grep -c 'mpirun wants n1, which the job does not have now'"#,
    );
    let alloc = site
        .shell(Library::OpenMpi4, "banyan alloc -N 3 --tolerate all ./job")
        .start();
    alloc.await_stdout("ready", 1);
    site.lose(1);
    assert_eq!(alloc.finish().ok(), "ready\nn0\nn2\nn0\nn2\n1\n");
}

#[test]
#[ignore = "needs Debian's LAMMPS"]
fn lammps_gives_its_serial_result() {
    let site = MpiHosts::start(3, "");
    let energy = |launcher: &str, processors: &str| {
        let line = format!("{launcher} lmp -log none -in '{PROGRAMS}/melt.lammps'");
        let output = site.shell(Library::OpenMpi4, &line).run().ok();
        assert!(
            output.contains(&format!("on {processors} procs")),
            "{output}"
        );
        let last = output
            .lines()
            .find_map(|line| line.strip_prefix("final energy "));
        last.unwrap().parse::<f64>().unwrap()
    };
    let serial = energy("banyan run -n 1", "1");
    for launcher in [
        "banyan run -N 3 -n 6",
        "banyan alloc -N 3 -n 6 mpirun.openmpi",
    ] {
        let parallel = energy(launcher, "6");
        assert!(
            serial < -1.0 && (parallel - serial).abs() < 1e-8,
            "{parallel} against {serial}"
        );
    }
}

#[test]
#[ignore = "needs Debian's PyTorch"]
fn two_jobs_of_torch_distributed_on_the_same_nodes_need_no_glue() {
    let site = MpiHosts::start(2, "");
    let run = format!("banyan run --mpi torch -N 2 /usr/bin/python3 '{PROGRAMS}/all_reduce.py'");
    let output = site
        .hosts
        .shell("n0", &format!("{run} & {run}; wait $!"))
        .run()
        .sorted_lines();
    assert_eq!(
        output,
        [
            "rank 0 of 2: 3",
            "rank 0 of 2: 3",
            "rank 1 of 2: 3",
            "rank 1 of 2: 3"
        ]
    );
}

#[test]
#[ignore = "long"]
fn open_mpi_4_ends_after_many_ranks_that_exit_at_once() {
    let site = MpiHosts::start(3, "");
    site.hosts.sandbox.script(
        "job",
        "for run in $(seq 12); do mpirun.openmpi --oversubscribe -n 48 echo; done | wc -l",
    );
    let output = site
        .shell(Library::OpenMpi4, "banyan alloc -N 3 ./job")
        .run();
    assert_eq!(output.ok(), format!("{}\n", 12 * 48));
}
