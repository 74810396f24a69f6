//! Jobs whose nodes fail.

use banyan_sched::*;
use proptest::collection::vec;
use proptest::prelude::*;

use crate::cluster::*;
use crate::model::{nodes, requests};

#[test]
fn a_job_that_waits_for_a_drained_node_delays_no_other() {
    let mut cluster = Cluster::new(&[1, 1]);
    cluster.drained.push(1);
    let (wide, narrow) = (cluster.submit(timed(2, 0)), cluster.submit(timed(1, 0)));
    assert_eq!(cluster.pass(), [narrow]);
    cluster.end(narrow, 0, exited(0));
    cluster.drained.clear();
    assert_eq!(cluster.pass(), [wide]);
}

#[test]
fn a_lost_node_stops_the_rest_and_requeues_a_bounded_number_of_times() {
    let mut cluster = Cluster::new(&[1, 1]);
    let job = cluster.submit(timed(2, 0));
    for _ in 0..MAX_ATTEMPTS {
        assert_eq!(cluster.pass(), [job]);
        cluster.end(job, 0, lost());
        assert!(cluster.job(job).attempt().unwrap().desired_state.stop);
        assert_eq!(cluster.nodes()[1].free.cores, 0);
        cluster.end(job, 1, exited(0));
    }
    assert!(matches!(
        cluster.job(job).phase,
        Phase::Ended(Outcome {
            cause: Some(FailureCause::NodeLost),
            ..
        })
    ));
}

#[test]
fn the_writer_of_the_files_stays_until_the_last_node_ends_and_can_be_lost_meanwhile() {
    for writer_is_lost in [false, true] {
        let mut cluster = Cluster::new(&[1, 1]);
        let process = Process {
            output: Some("out".into()),
            ..Process::default()
        };
        let kind = JobKind::Background { requeue: false };
        let job = cluster.submit(JobSpec {
            request: request(Some(2), None, None),
            process,
            kind,
            ..JobSpec::default()
        });
        cluster.pass();
        cluster.end(job, 0, exited(0));
        assert_eq!(cluster.nodes()[0].free.cores, 1);
        if writer_is_lost {
            cluster.end(job, 0, lost());
        }
        assert_eq!(
            cluster
                .job(job)
                .attempt()
                .unwrap()
                .desired_state
                .writer
                .is_none(),
            writer_is_lost
        );
        cluster.end(job, 1, exited(0));
        assert_eq!(
            cluster.job(job).state(),
            if writer_is_lost {
                JobState::Failed
            } else {
                JobState::Completed
            }
        );
        assert_eq!(cluster.nodes()[0].free.cores, 1);
    }
}

proptest! {
    #[test]
    fn whichever_nodes_fail_a_job_starts_at_full_size_or_waits_and_nothing_leaks(
        request in requests(),
        nodes in nodes(1..8),
        spares in 0..3_u32,
        victims in vec(any::<prop::sample::Index>(), 0..4),
    ) {
        let mut cluster = Cluster::with_hardware(Rules::default(), nodes);
        let resilience = Resilience { spare: Spare::Count(spares), ..Resilience::default() };
        let spec = JobSpec { resilience, ..job(request.clone()) };
        let Ok(job) = cluster.try_submit(Submission { spec, ..Submission::default() }) else {
            return Ok(());
        };
        let placement = cluster.plan().remove(0);
        cluster.prepare(&placement);
        let (id, mut failed) = (cluster.launch(job).id, Vec::new());
        for victim in victims {
            failed.push(*victim.get(&Vec::from_iter(cluster.launch(job).candidates.keys().copied())));
            cluster.change(|table, stamp, catalog| table.drop_faulty_nodes(stamp, id, &failed, &LaunchFault::Silent, catalog));
            match plan_replacements(&cluster.table, cluster.stamp(), job, &cluster.rules, &mut cluster.nodes()) {
                ReplacementPlan::Add(added) => cluster.change(|table, stamp, catalog| table.add_candidates(stamp, id, &added, catalog)),
                ReplacementPlan::ReturnToQueue | ReplacementPlan::Fail(_) => {
                    cluster.change(|table, stamp, _| table.put_back_in_queue(stamp, id));
                    break;
                }
            }
        }
        if let Some(launch) = cluster.job(job).launch() {
            let layout = distribute_tasks(&request, launch, &cluster.rules, &cluster.profiles, |_| true).unwrap();
            prop_assert_eq!(Some(layout.shares().map(|share| share.tasks).sum()), request.tasks);
            prop_assert!(request.nodes.is_none_or(|nodes| nodes as usize == layout.nodes().len()));
            prop_assert!(layout.nodes().all(|node| !failed.contains(&node)));
            cluster.change(|table, stamp, catalog| table.complete_launch(stamp, &Rules::default(), id, layout, catalog));
            cluster.finish(job, 0);
            prop_assert_eq!(cluster.job(job).state(), JobState::Completed);
        }
        for (id, node) in Vec::from_iter(cluster.table.epilog_allocations().map(|entry| (entry.0, entry.1))) {
            cluster.table.free_epilog_allocation(id, node);
        }
        prop_assert!(cluster.is_idle());
    }
}
