//! Jobs with refinements and start limits.

use banyan_sched::*;
use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;

use crate::cluster::*;

fn refined(mut spec: JobSpec, change: impl FnOnce(&mut Refinements)) -> JobSpec {
    change(&mut spec.request.refinements);
    spec
}

/// Gives a job `--exclusive=user`, with a uid that the table must replace.
fn for_user(spec: JobSpec) -> JobSpec {
    refined(spec, |refinements| refinements.owner = Some(0))
}

#[test]
fn a_node_without_details_gets_no_refined_job() {
    let old = Hardware {
        details: None,
        ..hardware(2)
    };
    let mut cluster = Cluster::with_hardware(Rules::default(), [old, hardware(2)]);
    assert_eq!(cluster.start(for_user(timed(1, 0))), [1]);
    assert!(
        cluster
            .refusal(for_user(timed(2, 0)))
            .contains("Banyan 0.2")
    );
}

#[test]
fn a_node_without_details_gets_no_job_that_an_older_release_would_get_wrong() {
    let changes: [fn(&mut JobSpec); 5] = [
        |spec| spec.start_limits.deadline = Some(Timestamp(0).after(minutes(5))),
        |spec| spec.process.separates_error = true,
        |spec| *spec.process.world = MpiWorld::of_programs([1, 1]),
        |spec| spec.process.is_launcher = true,
        |spec| spec.process.output = Some("out.%r".into()),
    ];
    for change in changes {
        let old = Hardware {
            details: None,
            ..hardware(2)
        };
        let mut cluster = Cluster::with_hardware(Rules::default(), [old, hardware(2)]);
        let mut spec = timed(1, 0);
        change(&mut spec);
        assert_eq!(cluster.start(spec), [1]);
    }
}

fn with_two_sockets(hardware: Hardware) -> Hardware {
    let details = NodeDetails {
        sockets: 2,
        largest_socket: hardware.cores.div_ceil(2),
        tmp: 0,
    };
    Hardware {
        details: Some(details),
        threads_per_core: 2,
        ..hardware
    }
}

fn per_socket(limit: u32, tasks: u32) -> JobSpec {
    refined(job(request(None, Some(tasks), None)), |refinements| {
        refinements.tasks_per_socket = Some(limit)
    })
}

#[test]
fn a_limit_on_each_socket_waits_for_and_holds_cores_of_enough_sockets() {
    let mut cluster = Cluster::with_hardware(Rules::default(), [with_two_sockets(hardware(8))]);
    let other = cluster.submit(job(request(None, Some(4), None)));
    let spread = cluster.submit(per_socket(1, 2));
    assert_eq!(cluster.pass(), [other]);
    cluster.finish(other, 0);
    assert_eq!(cluster.pass(), [spread]);
    let free = &cluster.nodes()[0].free;
    assert_eq!((free.cores, free.memory), (3, 6 * 1024));
    // Tasks that may all be on one socket need no more cores than usual.
    assert_eq!(cluster.start(per_socket(3, 3)), [0]);

    let mut crowded = per_socket(1, 1);
    (crowded.request.tasks, crowded.request.tasks_per_node) = (None, Some(2));
    crowded.request.refinements.overcommits = true;
    let refusal = cluster.refusal(crowded);
    assert!(
        refusal.contains("room for 2 tasks at 1 to a socket"),
        "{refusal}"
    );
}

#[test]
fn a_limit_on_each_socket_wastes_no_thread_on_a_node_that_stays_below_it() {
    let nodes = [(); 3].map(|()| with_two_sockets(hardware(1)));
    let mut cluster = Cluster::with_hardware(Rules::default(), nodes);
    let mut spec = per_socket(3, 6);
    spec.request.threads_per_core = Some(2);
    assert_eq!(cluster.start(spec), [0, 1, 2]);
}

#[test]
fn no_memory_for_each_gpu_is_refused() {
    let spec = refined(timed(1, 0), |refinements| {
        refinements.memory_per_gpu = Some(0)
    });
    assert!(Cluster::new(&[1]).refusal(spec).contains("at least 1 MiB"));
}

#[test]
fn a_list_of_node_counts_gives_the_largest_that_is_free() {
    let mut cluster = Cluster::new(&[1; 4]);
    let mut spec = refined(timed(1, 0), |refinements| {
        refinements.node_counts = vec![1, 3, 5]
    });
    spec.request.max_nodes = Some(5);
    assert_eq!(cluster.start(spec.clone()), [0, 1, 2]);
    spec.request.tasks = Some(4);
    assert!(cluster.refusal(spec).contains("ask for less"));
}

#[test]
fn a_users_node_is_kept_for_a_waiting_job_of_another_user() {
    let mut cluster = Cluster::new(&[4]);
    cluster.start(for_user(timed(1, 10)));
    cluster.uid = 2;
    let other = cluster.submit(for_user(timed(1, 10)));
    cluster.uid = 1;
    cluster.submit(for_user(timed(1, 11)));
    let short = cluster.submit(for_user(timed(1, 9)));
    assert_eq!(cluster.pass(), [short]);
    assert_eq!(cluster.forecast().starts[&other], minutes(10));
}

#[test]
fn a_job_that_is_pending_at_its_latest_start_ends() {
    let mut cluster = Cluster::new(&[1]);
    let mut spec = timed(1, 10);
    spec.start_limits.deadline = Some(Timestamp(0).after(minutes(30)));
    let [running, late] = [(); 2].map(|()| cluster.submit(spec.clone()));
    spec.start_limits.min_time = Some(minutes(4));
    let flexible = cluster.submit(spec);
    assert_eq!(cluster.pass(), [running]);
    assert_eq!(
        cluster.table.next_due_time(),
        Some(Timestamp(0).after(minutes(20)))
    );
    cluster.now = minutes(25);
    cluster.change(|table, stamp, _| table.end_overdue_jobs(stamp));
    let states = [running, late, flexible].map(|id| cluster.job(id).state());
    assert_eq!(
        states,
        [JobState::Running, JobState::Timeout, JobState::Pending]
    );
    cluster.finish(running, 0);
    assert_eq!(cluster.pass(), [flexible]);
    let renamed = JobUpdate {
        name: Some("other".into()),
        ..JobUpdate::default()
    };
    let limited = |limit| JobUpdate {
        time_limit: Some(TimeLimit::Of(minutes(limit))),
        ..JobUpdate::default()
    };
    cluster.now = minutes(26);
    for (update, expected) in [(renamed, 5), (limited(3), 3), (limited(8), 5)] {
        cluster.update(&[flexible], update).unwrap();
        let allocation = cluster.job(flexible).allocation.as_ref().unwrap();
        assert_eq!(allocation.time_limit, Some(minutes(expected)));
    }
    cluster.finish(flexible, 0);
    assert_eq!(cluster.table.next_due_time(), None);
}

fn refined_jobs() -> impl Strategy<Value = JobSpec> {
    let rare = || option::weighted(0.2, 1..4_u32);
    let counts = [rare(), rare(), rare(), rare(), rare(), rare(), rare()];
    let flags = (
        option::weighted(0.2, any::<bool>()),
        0..8,
        any::<bool>(),
        0..4_u64,
    );
    (crate::model::requests(), counts, flags).prop_map(|(mut request, counts, flags)| {
        let [
            cpus,
            per_gpu,
            memory,
            per_core,
            per_socket,
            tasks_per_gpu,
            job_gpus,
        ] = counts;
        let (packs_tasks, overcommit, is_for_user, limit) = flags;
        if let Some(count) = job_gpus {
            request.gpus = gpus(count, Per::Job);
            request.tasks = tasks_per_gpu.map(|each| each * count).or(request.tasks);
        }
        *request.refinements = Refinements {
            min_cpus: cpus,
            cpus_per_gpu: per_gpu,
            memory_per_gpu: memory.map(|gib| 1024 * u64::from(gib)),
            tasks_per_core: per_core,
            tasks_per_socket: per_socket,
            tasks_per_gpu: tasks_per_gpu.filter(|_| request.gpus.is_some()),
            overcommits: overcommit == 0,
            owner: is_for_user.then_some(0),
            packs_tasks,
            ..Refinements::default()
        };
        JobSpec {
            request,
            ..timed(1, limit)
        }
    })
}

proptest! {
    /// `Cluster::pass` also checks that the table accepts every placement, and that a launch keeps it.
    #[test]
    fn admitted_jobs_run_and_users_stay_apart(
        nodes in crate::model::nodes(1..4),
        jobs in vec((refined_jobs(), 1..3_u32), 1..12),
        policy in prop::sample::select(vec![Policy::Easy, Policy::Conservative]),
    ) {
        let nodes = nodes.into_iter().map(with_two_sockets);
        let mut cluster = Cluster::with_hardware(Rules { policy, ..Rules::default() }, nodes);
        let (mut owners, mut running) = (std::collections::BTreeMap::new(), Vec::new());
        for (spec, uid) in jobs {
            cluster.uid = uid;
            let owner = spec.request.refinements.owner.map(|_| uid);
            let submitted = cluster.try_submit(Submission { spec, ..Submission::default() });
            owners.extend(submitted.map(|id| (id, owner)));
            running.extend(cluster.pass());
        }
        while let Some(&first) = running.first() {
            let on_nodes = |&id: &JobId| cluster.shares(id).into_iter().map(move |share| (share, id));
            let shares = Vec::from_iter(running.iter().flat_map(on_nodes));
            for (share, id) in &shares {
                let request = &cluster.table.get(*id).unwrap().1.spec.request;
                let each = request.refinements.tasks_per_gpu;
                prop_assert!(share.tasks > 0 && each.is_none_or(|each| share.tasks <= each * share.gpus));
                let mut neighbours = shares.iter().filter(|(other, _)| other.node == share.node);
                prop_assert!(neighbours.all(|(_, other)| owners[other] == owners[id]));
            }
            cluster.finish(first, 0);
            running.remove(0);
            running.extend(cluster.pass());
        }
        prop_assert!(cluster.table.pending().len() == 0 && cluster.is_idle());
    }
}
