//! The sharing levels of partitions, and shards of GPUs.

use banyan_sched::*;

use crate::cluster::*;

fn with_level(sharing: SharingLevel) -> Cluster {
    let mut rules = Rules::default();
    rules.partitions[0].sharing = sharing;
    Cluster::with_rules(rules, &[2])
}

fn tasks(count: u32, oversubscribes: bool) -> JobSpec {
    let mut spec = job(request(None, Some(count), None));
    spec.request.refinements.oversubscribes = oversubscribes;
    spec
}

#[test]
fn the_level_decides_how_many_jobs_a_node_takes() {
    for (level, oversubscribes, expected) in [
        (SharingLevel::Exclusive, true, 1),
        (SharingLevel::Nodes, true, 2),
        (SharingLevel::OnRequest(3), false, 2),
        (SharingLevel::OnRequest(3), true, 6),
        (SharingLevel::Always(4), false, 8),
    ] {
        let mut cluster = with_level(level);
        (0..10).for_each(|_| _ = cluster.submit(tasks(1, oversubscribes)));
        assert_eq!(cluster.pass().len(), expected, "{level:?}");
    }
}

#[test]
fn a_job_shares_only_with_others_and_only_if_it_offers_to() {
    let mut cluster = with_level(SharingLevel::OnRequest(3));
    assert!(cluster.refusal(tasks(3, true)).contains("ask for less"));
    let [sharing, own] = [true, false].map(|offers| cluster.submit(tasks(1, offers)));
    assert_eq!(cluster.pass(), [sharing]);
    cluster.finish(sharing, 0);
    cluster.submit(tasks(1, true));
    assert_eq!(cluster.pass(), [own]);
}

#[test]
fn shards_are_on_one_gpu_which_no_job_then_gets_whole() {
    let node = Hardware {
        gpus: 2,
        gres: vec![gres(SHARD, 8)],
        ..hardware(16)
    };
    let mut cluster = Cluster::with_hardware(Rules::default(), [node]);
    let shards = |count| {
        let mut spec = timed(1, 10);
        (spec.request.gres, spec.request.refinements.shares_gpu) = (vec![gres(SHARD, count)], true);
        spec
    };
    let whole = JobSpec {
        request: ResourceRequest {
            gpus: gpus(1, Per::Node),
            ..ResourceRequest::default()
        },
        ..timed(1, 10)
    };
    assert!(cluster.refusal(shards(5)).contains("5 shards of one GPU"));
    let [first, second, third] = [3, 3, 2].map(|count| cluster.submit(shards(count)));
    assert_eq!(
        cluster.pass(),
        [first, second],
        "the two shards that are left are on different GPUs"
    );
    cluster.finish(second, 0);
    let whole = cluster.submit(whole);
    assert_eq!(cluster.pass(), [third]);
    cluster.finish(first, 0);
    assert_eq!(cluster.pass(), [whole]);
    assert_eq!(cluster.job(third).records[0].gpus, 1);
}
