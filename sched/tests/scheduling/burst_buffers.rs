//! Burst buffers in the job table.

use banyan_sched::*;

use crate::cluster::*;

fn site() -> Cluster {
    let (stage_in, stage_out) = Default::default();
    let rules = BurstBufferRules {
        capacity: 10,
        max_per_user: None,
        stage_in,
        stage_out,
        timeout: minutes(1),
    };
    Cluster::with_rules(
        Rules {
            burst_buffer: Some(rules),
            ..Rules::default()
        },
        &[1],
    )
}

fn needing(size: u64) -> JobSpec {
    let buffer = BurstBuffer {
        size,
        directives: String::new(),
    };
    JobSpec {
        burst_buffer: Some(buffer.into()),
        ..timed(1, 10)
    }
}

/// Grants space, and returns each buffer's job and stage.
fn stages(cluster: &mut Cluster) -> Vec<(JobId, BufferStage)> {
    let rules = cluster.rules.clone();
    cluster.change(|table, stamp, _| table.grant_buffers(stamp, &rules));
    cluster
        .table
        .buffers()
        .map(|(job, buffer)| (job, buffer.stage))
        .collect()
}

fn complete(cluster: &mut Cluster, job: JobId, stage: BufferStage, failure: Option<&str>) {
    cluster.change(|table, stamp, _| {
        table.complete_staging(stamp, job, stage, failure.map(Into::into))
    });
}

#[test]
fn a_job_takes_cores_after_its_stage_in_and_ends_after_its_stage_out() {
    let mut cluster = site();
    assert!(
        cluster
            .refusal(needing(11))
            .contains("may have from 1 to 10 MiB")
    );
    let [first, second] = [6, 6].map(|size| cluster.submit(needing(size)));
    assert_eq!(
        (stages(&mut cluster), cluster.pass()),
        (vec![(first, BufferStage::StagingIn)], vec![])
    );
    complete(&mut cluster, first, BufferStage::StagingIn, None);
    assert_eq!(cluster.pass(), [first]);
    cluster.finish(first, 0);
    assert!(cluster.is_idle() && !cluster.state(first).has_ended());
    assert_eq!(stages(&mut cluster), [(first, BufferStage::StagingOut)]);
    complete(
        &mut cluster,
        first,
        BufferStage::StagingOut,
        Some("no room"),
    );
    assert_eq!(
        (cluster.state(first), stages(&mut cluster)),
        (JobState::Failed, vec![(second, BufferStage::StagingIn)])
    );
    complete(
        &mut cluster,
        second,
        BufferStage::StagingIn,
        Some("no such file"),
    );
    assert_eq!(
        (cluster.state(second), stages(&mut cluster)),
        (JobState::Failed, vec![(second, BufferStage::StagingOut)])
    );
}

#[test]
fn the_user_who_holds_the_least_is_next() {
    let mut cluster = site();
    let flood = [4; 4].map(|size| cluster.submit(needing(size)));
    cluster.uid = 2;
    let other = cluster.submit(needing(4));
    assert_eq!(
        Vec::from_iter(stages(&mut cluster).iter().map(|entry| entry.0)),
        [flood[0], other]
    );
}

#[test]
fn a_buffer_that_has_become_too_large_does_not_hold_up_its_users_others() {
    let mut cluster = site();
    let [_, small] = [8, 2].map(|size| cluster.submit(needing(size)));
    cluster.rules.burst_buffer.as_mut().unwrap().max_per_user = Some(5);
    assert_eq!(stages(&mut cluster), [(small, BufferStage::StagingIn)]);
}
