//! Which nodes a job gets, and which jobs are refused.

use banyan_sched::*;

use crate::cluster::*;

#[test]
fn tasks_are_packed_unless_the_nodes_are_given() {
    let cases: [(ResourceRequest, &[(u32, u32)]); 12] = [
        (
            ResourceRequest {
                tasks_per_node: Some(4),
                ..request(Some(3), None, None)
            },
            &[(0, 4), (1, 4), (3, 4)],
        ),
        (
            ResourceRequest {
                tasks_per_node: Some(2),
                ..request(None, Some(5), None)
            },
            &[(0, 2), (1, 2), (2, 1)],
        ),
        (
            ResourceRequest {
                max_nodes: Some(9),
                ..request(Some(2), None, None)
            },
            &[(0, 1), (1, 1), (2, 1), (3, 1)],
        ),
        (
            ResourceRequest {
                excluded: Some("n[0,2,7]".into()),
                ..request(Some(2), None, None)
            },
            &[(1, 1), (3, 1)],
        ),
        (
            ResourceRequest {
                host_tasks: vec![1, 3],
                ..request(None, Some(4), Some("n3,n0"))
            },
            &[(3, 1), (0, 3)],
        ),
        (request(None, Some(5), None), &[(0, 4), (1, 1)]),
        (request(Some(3), None, None), &[(0, 1), (1, 1), (2, 1)]),
        (request(Some(2), Some(5), None), &[(0, 3), (1, 2)]),
        (request(Some(2), Some(12), None), &[(0, 4), (3, 8)]),
        (request(None, None, Some("n[3,1]")), &[(1, 1), (3, 1)]),
        (request(Some(2), None, Some("n2")), &[(0, 1), (2, 1)]),
        (request(Some(1), None, Some("n[2-3]")), &[(2, 1)]),
    ];
    for (request, expected) in cases {
        let mut cluster = Cluster::new(&[4, 4, 1, 8]);
        let id = cluster.submit(job(request.clone()));
        cluster.pass();
        assert_eq!(cluster.layout(id), expected, "{request:?}");
    }
}

#[test]
fn a_job_that_can_never_fit_is_refused_with_the_numbers() {
    let cases = [
        (
            ResourceRequest {
                memory: Memory::PerNode(5000),
                ..ResourceRequest::default()
            },
            "5000 MiB of memory on one node, but the largest of the instance has 4096 MiB",
        ),
        (
            ResourceRequest {
                memory: Memory::PerNode(3000),
                ..request(Some(2), None, None)
            },
            "2 nodes with 1 core and 3000 MiB of memory, but the instance has 1",
        ),
        (
            ResourceRequest {
                gpus: gpus(1, Per::Node),
                ..ResourceRequest::default()
            },
            "1 GPU on one node, but the largest of the instance has 0",
        ),
        (
            ResourceRequest {
                constraint: Some("fast".into()),
                ..ResourceRequest::default()
            },
            "1 node with the features \"fast\", but the instance has 0",
        ),
        (
            ResourceRequest {
                threads_per_core: Some(2),
                ..ResourceRequest::default()
            },
            "cores of 2 threads on one node, but the largest of the instance has 1",
        ),
        (
            ResourceRequest {
                excluded: Some("n0".into()),
                ..request(Some(3), None, None)
            },
            "3 nodes, but the rest of the instance has 2",
        ),
        (
            ResourceRequest {
                licenses: vec![gres("matlab", 1)],
                ..ResourceRequest::default()
            },
            "no licence \"matlab\"",
        ),
        (
            request(Some(4), None, None),
            "needs 4 nodes, but the instance has 3",
        ),
        (
            request(Some(3), None, None),
            "needs 3 nodes with 1 core, but the instance has 2",
        ),
        (
            request(None, Some(7), None),
            "needs 7 cores for 7 tasks, but the instance has room for 6",
        ),
        (
            request(Some(1), Some(5), None),
            "for 5 tasks on 1 node, but the instance has room for 4",
        ),
        (
            request(None, None, Some("n2")),
            "needs 1 core on n2, but that node has 0",
        ),
        (request(None, None, Some("n9")), "no node \"n9\""),
        (
            ResourceRequest {
                cpus_per_task: 5,
                ..ResourceRequest::default()
            },
            "5 cores on one node, but the largest of the instance has 4",
        ),
    ];
    for (request, expected) in cases {
        let message = Cluster::new(&[2, 4, 0]).refusal(job(request));
        assert!(message.contains(expected), "{message}");
    }
}

fn rule(names: &str) -> NodeRule {
    NodeRule {
        names: hosts(names),
        ..NodeRule::default()
    }
}

fn cluster_with_node_rules(nodes: Vec<NodeRule>, cores: &[u32]) -> Cluster {
    Cluster::with_rules(
        Rules {
            nodes,
            ..Rules::default()
        },
        cores,
    )
}

#[test]
fn rules_override_the_hardware_but_not_declared_cores() {
    let rules = Rules {
        reserved_memory: 100,
        nodes: vec![NodeRule {
            cores: Some(8),
            memory: Some(900),
            gres: vec![gres(GPU, 0)],
            ..rule("n[0-1]")
        }],
        ..Rules::default()
    };
    let found = Hardware {
        gpus: 2,
        ..hardware(2)
    };
    let declared = Hardware {
        is_declared: true,
        ..found.clone()
    };
    let cluster = Cluster::with_hardware(rules, [found.clone(), declared, found]);
    let capacities = cluster
        .nodes()
        .into_iter()
        .map(|node| (node.free.cores, node.free.memory, node.free.gpus));
    assert!(capacities.eq([(8, 800, 0), (2, 800, 0), (2, 1948, 2)]));
}

#[test]
fn memory_follows_the_cores_unless_it_is_asked_for() {
    let mut cluster = Cluster::new(&[4]);
    cluster.start(job(ResourceRequest::default()));
    cluster.start(job(ResourceRequest {
        memory: Memory::PerNode(2049),
        ..ResourceRequest::default()
    }));
    assert_eq!(cluster.nodes()[0].free.memory, 1023);
    let (plain, modest) = (
        job(ResourceRequest::default()),
        job(ResourceRequest {
            memory: Memory::PerCpu(500),
            ..request(None, Some(2), None)
        }),
    );
    cluster.submit(plain);
    assert_eq!(cluster.pass(), []);
    cluster.start(JobSpec { nice: -1, ..modest });
}

#[test]
fn threads_count_as_cpus_only_when_asked() {
    let mut cluster = Cluster::with_hardware(
        Rules::default(),
        [Hardware {
            threads_per_core: 2,
            ..hardware(4)
        }],
    );
    assert!(
        cluster
            .refusal(job(request(None, Some(5), None)))
            .contains("room for 4")
    );
    cluster.start(job(ResourceRequest {
        threads_per_core: Some(2),
        ..request(None, Some(5), None)
    }));
    assert_eq!(cluster.nodes()[0].free.cores, 1);
}

#[test]
fn gpus_are_counted_for_the_job_the_node_or_the_task() {
    let cases: [(_, &[_]); 5] = [
        (
            ResourceRequest {
                gpus: gpus(5, Per::Job),
                ..ResourceRequest::default()
            },
            &[(1, 1, 2), (2, 1, 3)],
        ),
        (
            ResourceRequest {
                gpus: gpus(3, Per::Job),
                ..request(None, Some(1), None)
            },
            &[(2, 1, 3)],
        ),
        (
            ResourceRequest {
                gpus: gpus(2, Per::Node),
                ..request(Some(2), Some(3), None)
            },
            &[(1, 2, 2), (2, 1, 2)],
        ),
        (
            ResourceRequest {
                gpus: gpus(2, Per::Task),
                ..request(None, Some(3), None)
            },
            &[(1, 1, 2), (2, 2, 4)],
        ),
        (
            ResourceRequest {
                sharing: Sharing::Exclusive,
                ..request(None, None, Some("n2"))
            },
            &[(2, 1, 4)],
        ),
    ];
    for (request, expected) in cases {
        let mut cluster = Cluster::with_hardware(
            Rules::default(),
            [0, 2, 4].map(|gpus| Hardware {
                gpus,
                ..hardware(4)
            }),
        );
        let id = cluster.submit(job(request));
        cluster.pass();
        assert_eq!(
            Vec::from_iter(cluster.shares(id).iter().map(|share| (
                share.node.0,
                share.tasks,
                share.gpus
            ))),
            expected
        );
    }
}

#[test]
fn an_exclusive_job_has_whole_nodes_and_an_overlapping_one_waits_for_none() {
    let mut cluster = Cluster::new(&[2, 2]);
    let sharing = |sharing| {
        job(ResourceRequest {
            sharing,
            ..ResourceRequest::default()
        })
    };
    assert_eq!(cluster.start(sharing(Sharing::Shared)), [0]);
    assert_eq!(cluster.start(sharing(Sharing::Exclusive)), [1]);
    assert_eq!(cluster.start(sharing(Sharing::Shared)), [0]);
    cluster.submit(sharing(Sharing::Shared));
    assert_eq!(cluster.pass(), []);
    assert_eq!(cluster.start(sharing(Sharing::Overlap)), [0]);
}

#[test]
fn brackets_keep_a_job_to_nodes_of_one_feature() {
    let feature = |names, name: &str| NodeRule {
        features: vec![name.into()],
        ..rule(names)
    };
    for (constraint, expected) in [("a|b", [0, 1]), ("[a|b]", [1, 3]), ("!b", [0, 2])] {
        let mut cluster =
            cluster_with_node_rules(vec![feature("n0", "a"), feature("n[1,3]", "b")], &[1; 4]);
        let constraint = Some(constraint.into());
        assert_eq!(
            cluster.start(job(ResourceRequest {
                constraint,
                ..request(Some(2), None, None)
            })),
            expected
        );
    }
}

#[test]
fn weight_comes_before_the_selection() {
    let cases = [
        (NodeSelection::FirstFit, [1, 1, 1, 1]),
        (NodeSelection::BestFit, [2, 2, 3, 3]),
        (NodeSelection::LeastLoaded, [1, 2, 3, 1]),
    ];
    for (selection, expected) in cases {
        let nodes = vec![NodeRule {
            weight: Some(5),
            ..rule("n0")
        }];
        let mut cluster = Cluster::with_rules(
            Rules {
                selection,
                nodes,
                ..Rules::default()
            },
            &[1, 4, 2, 3],
        );
        assert_eq!(
            [(); 4].map(|()| cluster.start(job(ResourceRequest::default()))[0]),
            expected
        );
    }
}

#[test]
fn a_job_goes_under_the_tightest_switch_that_fits_it_or_else_under_few() {
    let cases: [(u32, &[u32]); 3] = [(2, &[2, 5]), (3, &[1, 3, 4]), (5, &[1, 2, 3, 4, 5])];
    for (width, expected) in cases {
        let switches = ["n0", "n[1,3-4]", "n[2,5]"].map(|list| Switch {
            name: list.into(),
            nodes: hosts(list),
            parent: None,
        });
        let mut cluster = Cluster::with_rules(
            Rules {
                switches: switches.into(),
                ..Rules::default()
            },
            &[1; 6],
        );
        assert_eq!(cluster.start(timed(width, 0)), expected);
    }
}

#[test]
fn a_job_keeps_the_partitions_that_could_run_it_and_takes_the_limit_of_the_one_that_does() {
    let debug = Partition {
        default_time: Some(minutes(30)),
        max_time: Some(minutes(60)),
        max_nodes: Some(1),
        ..partition("debug", "n[0-1]")
    };
    let wide = Partition {
        default_nodes: Some(2),
        ..partition("wide", "n[2-5]")
    };
    let mut cluster = Cluster::with_rules(
        Rules {
            partitions: vec![debug, wide],
            ..Rules::default()
        },
        &[1; 6],
    );
    let within = |names: &str, spec| JobSpec {
        partitions: names.split(',').map(Into::into).collect(),
        ..spec
    };
    let wide_for_debug = JobSpec {
        time_limit: TimeLimit::Default,
        ..timed(2, 0)
    };
    for (spec, expected) in [
        (
            timed(1, 61),
            "asks for 1h1m, but partition \"debug\" allows 1h",
        ),
        (timed(1, 0), "asks for unlimited time"),
        (
            wide_for_debug,
            "2 nodes, but partition \"debug\" allows a job 1",
        ),
        (
            job(request(None, None, Some("n2"))),
            "that node is not in partition \"debug\"",
        ),
        (
            within("wid", timed(1, 1)),
            r#"no partition "wid"; choose one of: "debug", "wide""#,
        ),
    ] {
        let message = cluster.refusal(spec);
        assert!(message.contains(expected), "{message}");
    }
    assert_eq!(cluster.start(within("debug,wide", timed(1, 61))), [2]);
    assert_eq!(
        cluster.start(within("wide", job(ResourceRequest::default()))),
        [3, 4]
    );
    let either =
        [(); 3].map(|()| cluster.submit(within("wide,debug", job(request(Some(1), None, None)))));
    assert_eq!(cluster.pass(), either);
    let limits = either.map(|id| cluster.job(id).attempt().unwrap().desired_state.time_limit);
    assert_eq!(limits, [Some(minutes(30)), Some(minutes(30)), None]);
}
