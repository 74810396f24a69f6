//! Jobs of several programs, and what each rank is told of its own place.

use banyan_tests::{Cluster, Library, MPI_SETTINGS, RunCaptured};

#[test]
fn a_colon_separates_programs_unless_it_follows_two_dashes() {
    let cluster = Cluster::up(2);
    cluster.script("here", r#"echo $BANYAN_RANK $BANYAN_APPNUM "$@""#);
    let lines = |arguments: &str| cluster.run(&format!("run {arguments}")).sorted_lines();
    assert_eq!(
        lines(r#"here "it's" : -n 2 ./here '$x' : -- here : -n"#),
        ["0 0 it's", "1 1 $x", "2 1 $x", "3 2 : -n"]
    );
    assert_eq!(cluster.job(1)["name"], "here");
    assert_eq!(lines("-- ./here a : b"), ["0 a : b"]);
    assert_eq!(lines("./here a -- b : c"), ["0 a -- b : c"]);
    cluster
        .run("run ./here :")
        .fails(2, &["put -- before the command"]);
    cluster.run("run ./here : -n 0 ./here").fails(2, &["-n"]);
    cluster
        .run("run ./here : -c 2 ./here")
        .fails(2, &["the only option after a ':' is -n"]);
    let missing = cluster.run("run ./here : ./missing").exits(127);
    assert!(missing.stderr.contains("banyan: cannot run \"./missing\""));
    let step = "alloc -N 2 -n 4 banyan run -N 1 -n 1 ./here : -N 1 -n 2 ./here";
    assert_eq!(cluster.run(step).sorted_lines(), ["0 0", "1 1", "2 1"]);
}

#[test]
fn each_line_of_a_file_and_each_component_has_its_own_appnum() {
    let cluster = Cluster::up(2);
    for library in [Library::Mpich4, Library::OpenMpi4] {
        let program = library.build("dynamic.c");
        cluster.write("ranks", format!("\u{feff}# two\r\n0,3 '{program}' describe\r\n\r\n1-2 '{program}' \\\r\ndescribe\r\n"));
        let describe = |arguments: &str| cluster.banyan(arguments).envs(MPI_SETTINGS).run().ok();
        for command in ["run", "slurm srun"] {
            assert_eq!(
                describe(&format!("{command} --multi-prog ranks")),
                "size=4 apps=0,1,1,0 nodes=n0,n0,n1,n1\n"
            );
        }
        let parts = format!(
            "alloc -w n1 : -n 2 -w n0 banyan run '{program}' describe : '{program}' describe"
        );
        assert_eq!(describe(&parts), "size=3 apps=0,1,1 nodes=n1,n0,n0\n");
    }
}

#[test]
fn the_tasks_of_torch_share_a_port_that_no_other_job_has() {
    let cluster = Cluster::up(2);
    cluster.script(
        "show",
        "echo $RANK/$WORLD_SIZE $LOCAL_RANK/$LOCAL_WORLD_SIZE $MASTER_ADDR $MASTER_PORT; cat",
    );
    let mut first = cluster.banyan("run --mpi torch -N 2 -n 3 ./show");
    let mut first = first.stdin(std::process::Stdio::piped()).start();
    let output = first.await_stdout("/3", 3);
    let (_, port) = output.trim_end().rsplit_once(' ').unwrap();
    let other = cluster.run("run --mpi torch ./show").ok();
    let [address, other_address] = [0, 1].map(|node| cluster.address(node).ip());
    assert!(
        other.starts_with(&format!("0/1 0/1 {other_address} "))
            && !other.trim_end().ends_with(port),
        "{other}"
    );
    drop(first.take_stdin());
    let expected =
        ["0/3 0/2", "1/3 1/2", "2/3 0/1"].map(|ranks| format!("{ranks} {address} {port}"));
    assert_eq!(first.finish().sorted_lines(), expected);
}

#[test]
fn the_omni_path_key_is_one_for_all_nodes_and_new_for_each_job() {
    let cluster = Cluster::up(2);
    let show = "printenv OMPI_MCA_orte_precondition_transports";
    let keys = cluster
        .run(&format!(
            "run -N 2 sh -c '{show}; [ $BANYAN_RANK = 1 ] || banyan run {show}'"
        ))
        .sorted_lines();
    let halves = |key: &String| {
        Vec::from_iter(
            key.split('-')
                .map(|half| u64::from_str_radix(half, 16).map(|_| half.len())),
        )
    };
    assert!(
        keys.len() == 3 && keys.iter().all(|key| halves(key) == [Ok(16), Ok(16)]),
        "{keys:?}"
    );
    assert_eq!(std::collections::BTreeSet::from_iter(keys).len(), 2);
}
