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
    cluster.update(&[flexible], renamed).unwrap();
    let allocation = cluster.job(flexible).allocation.as_ref().unwrap();
    assert_eq!(allocation.time_limit, Some(minutes(5)));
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
