//! Which rank runs on which node.

use banyan_tests::{Cluster, RunCaptured};

const PLACE: &str = "sh -c 'echo $BANYAN_RANK$BANYAN_NODE'";

#[test]
fn a_plane_is_distributed_to_each_node_in_turn() {
    let cluster = Cluster::plan(2).cores(3).start();
    let run = cluster.run(&format!(
        "run -w n[0-1] -n 6 -m plane=2 -o out%t.%N {PLACE}"
    ));
    assert_eq!(run.ok(), "");
    for (rank, node) in [0, 0, 1, 1, 0, 1].into_iter().enumerate() {
        assert_eq!(
            cluster.read(&format!("out{rank}.n{node}")),
            format!("{rank}n{node}\n")
        );
    }
}

#[test]
fn a_file_names_the_node_of_each_rank() {
    let cluster = Cluster::up(3);
    cluster.write("hosts", "\u{feff}n2\r\n\r\nn0*2 # a pair\r\nn2,n1\r\n");
    let expected = ["0n2", "1n0", "2n0", "3n2", "4n1"];
    let run = cluster.run(&format!("run -m arbitrary -w ./hosts {PLACE}"));
    assert_eq!(run.sorted_lines(), expected);
    let mut run = cluster.banyan(&format!("run -m arbitrary -n 2 {PLACE}"));
    assert_eq!(
        run.env("SLURM_HOSTFILE", "hosts").run().sorted_lines(),
        expected[..2]
    );
}

#[test]
fn a_list_that_does_not_fit_the_job_is_refused() {
    let sandbox = banyan_tests::Sandbox::default();
    sandbox.write("hosts", "n0\nn1*x\n");
    for (options, needle) in [
        ("-w ./hosts", "line 2"),
        ("-w ./missing", "No such file"),
        ("-m arbitrary", "BANYAN_HOSTFILE"),
        ("-m arbitrary -w n0*2 -n 3", "the list has 2"),
        ("-m arbitrary -w n0*2 -N 2", "-N disagrees"),
    ] {
        sandbox
            .run(&format!("run {options} true"))
            .fails(2, &[needle]);
    }
}
