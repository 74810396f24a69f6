//! Every check can fail. Each story passes as it is, and is caught once a mechanism is broken.

use banyan_api::kvs::Freshness;
use banyan_api::message::{Change, Query, Request};
use banyan_sched::{JobId, JobKind, Memory};
use banyan_simnet::{
    Config, Errand, Fences, Invariant, Job, Net, Program, Sabotage, Uid, Verdict, millis, secs,
};
use bstr::ByteSlice;

use crate::copies::a_minority_meets_a_recovered_copy;
use crate::{deepest_branch, lose_power, workers};

/// Makes a test of each story. It does not compile while any invariant has none.
macro_rules! stories {
    ($($invariant:ident: $($story:ident),+;)+) => {
        const _: fn(Invariant) = |invariant| match invariant {
            $(Invariant::$invariant => {})+
        };

        $($(mod $story {
            #[test]
            fn is_caught() {
                super::assert_caught(super::Invariant::$invariant, super::$story);
            }
        })+)+
    };
}

stories! {
    TreeShape: a_node_with_too_many_children;
    OneOwner: a_second_instance;
    SameState: an_entry_that_changes_on_its_way;
    NothingLost: a_disk_that_does_not_sync, a_stale_read;
    OnlyOnce: a_broken_check_for_duplicates;
    Bracketed: a_task_without_its_prolog;
    InTurn: a_job_that_passes_its_dependency, a_held_job_that_starts;
    NoCoreTwice: a_core_that_is_given_twice, memory_that_is_granted_ahead_twice;
    WholeOutput: output_that_is_cut_within_its_quota, lost_output, lost_output_of_a_cancelled_job;
    WholeWatch: a_watch_that_misses_a_change;
    WholeFence: a_wrong_value_after_a_fence;
    WholeBlobs: a_shelf_that_does_not_sync;
    TrueStatus: a_failure_that_counts_as_success, an_early_timeout, a_job_that_fails_within_its_grace,
        a_job_that_is_requeued_within_its_grace, a_cancel_by_a_stranger;
    Rights: a_hold_by_a_stranger;
    Privacy: a_command_that_a_stranger_sees;
    WithinQuota: keys_past_their_quota, output_past_its_quota;
    Deliverable: a_frame_that_is_too_long;
    NotDisplaced: nodes_that_cannot_see_the_surviving_voters_log;
    Recovery: broken_reparenting;
}

const OWNER: Uid = 1001;
const STRANGER: Uid = 1002;

/// Breaks things in one of the two runs of a story.
#[derive(Clone, Copy)]
pub struct Saboteur {
    is_active: bool,
}

impl Saboteur {
    fn boot(self, sabotage: Sabotage, mut config: Config) -> Verdict<Net> {
        if self.is_active {
            config.sabotage = sabotage;
        }
        Net::booted_with(config)
    }

    fn boot_small(self, sabotage: Sabotage) -> Verdict<Net> {
        self.boot(sabotage, Config::new(4, 2))
    }

    fn spoil(self, mut net: Net, sabotage: fn(&mut Net)) -> Net {
        if self.is_active {
            sabotage(&mut net);
        }
        net
    }
}

#[track_caller]
fn assert_caught(invariant: Invariant, story: fn(Saboteur) -> Verdict) {
    story(Saboteur { is_active: false }).unwrap();
    let violation = story(Saboteur { is_active: true }).unwrap_err();
    assert_eq!(violation.invariant, invariant, "{violation}");
}

fn lasting(seconds: u64) -> Job {
    Job::of(Program::lasting(secs(seconds), 40))
}

fn run_and_audit(mut net: Net, job: Job) -> Verdict {
    net.submit(job)?;
    net.audit()
}

fn a_node_with_too_many_children(saboteur: Saboteur) -> Verdict {
    saboteur
        .boot(Sabotage::WideFanout, Config::new(8, 2))
        .map(drop)
}

fn a_second_instance(saboteur: Saboteur) -> Verdict {
    saboteur.boot_small(Sabotage::OwnSeed).map(drop)
}

/// Nothing waits for the instance to settle, so only the comparison along the way can see it.
fn an_entry_that_changes_on_its_way(saboteur: Saboteur) -> Verdict {
    let mut net = saboteur.boot_small(Sabotage::AlteredFrames)?;
    net.run_for(secs(2))?;
    net.begin_errand(&[net.root()], Errand::put("k", "sound"));
    net.run_for(secs(2))
}

fn a_disk_that_does_not_sync(saboteur: Saboteur) -> Verdict {
    let mut net = saboteur.spoil(Net::booted(15, 2)?, Net::sabotage_syncs);
    net.put("k", "v")?;
    lose_power(&mut net);
    net.audit()
}

fn a_stale_read(saboteur: Saboteur) -> Verdict {
    let mut net = saboteur.boot(Sabotage::CachedReads, Config::new(15, 2))?;
    let [reader, writer, ..] = workers(&net)[..] else {
        panic!("too few workers")
    };
    let get = Errand::Get("k".into(), Freshness::Latest);
    for (node, errand) in [
        (reader, get.clone()),
        (writer, Errand::put("k", "v")),
        (reader, get),
    ] {
        let command = net.begin_errand(&[node], errand);
        net.finish(command)?;
    }
    net.audit()
}

fn a_broken_check_for_duplicates(saboteur: Saboteur) -> Verdict {
    let mut net = saboteur.boot(Sabotage::NewCallIds, Config::new(15, 2))?;
    // One of these agents dies after passing the submission on, and before its answer.
    let workers = workers(&net);
    for (delay, &first) in (1..).zip(&workers[1..6]) {
        let submit = net.begin_job(&[first, workers[0]], Job::default());
        net.run_for(millis(delay))?;
        net.kill_agent(first);
        net.finish(submit)?;
        net.start(first);
        net.settle()?;
    }
    net.audit()
}

fn a_task_without_its_prolog(saboteur: Saboteur) -> Verdict {
    let mut config = Config::new(1, 2);
    config.hook_time = Some(millis(1));
    run_and_audit(saboteur.boot(Sabotage::NoHooks, config)?, lasting(1))
}

fn a_job_that_passes_its_dependency(saboteur: Saboteur) -> Verdict {
    let mut net = saboteur.boot_small(Sabotage::NoDeferral)?;
    let after = Some(net.submit(lasting(1))?);
    run_and_audit(
        net,
        Job {
            after,
            ..lasting(1)
        },
    )
}

fn a_held_job_that_starts(saboteur: Saboteur) -> Verdict {
    let mut net = saboteur.boot_small(Sabotage::NoDeferral)?;
    let job = net.submit(Job {
        is_held: true,
        ..lasting(1)
    })?;
    net.run_for(secs(1))?;
    net.change(Change::Hold {
        jobs: vec![job.into()],
        is_held: false,
    })?;
    net.audit()
}

fn a_core_that_is_given_twice(saboteur: Saboteur) -> Verdict {
    let mut job = Job {
        array: Some(8),
        ..lasting(1)
    };
    job.shape.memory = Memory::PerNode(1);
    run_and_audit(saboteur.boot(Sabotage::ExtraCores, Config::new(1, 2))?, job)
}

fn memory_that_is_granted_ahead_twice(saboteur: Saboteur) -> Verdict {
    let mut job = Job {
        array: Some(100),
        ..Job::of(Program::lasting(millis(10), 0))
    };
    job.shape.memory = Memory::PerNode(2000);
    run_and_audit(
        saboteur.boot(Sabotage::ExtraMemory, Config::new(1, 2))?,
        job,
    )
}

fn lost_output(saboteur: Saboteur) -> Verdict {
    run_and_audit(saboteur.boot_small(Sabotage::LostOutput)?, lasting(1))
}

fn lost_output_of_a_cancelled_job(saboteur: Saboteur) -> Verdict {
    let mut net = saboteur.boot_small(Sabotage::LostOutput)?;
    let job = net.submit(lasting(100))?;
    net.run_for(secs(1))?;
    net.change(Change::Cancel(vec![job.into()]))?;
    net.audit()
}

fn a_watch_that_misses_a_change(saboteur: Saboteur) -> Verdict {
    let mut net = saboteur.boot_small(Sabotage::LostEvents)?;
    net.put("k", "v")?;
    net.audit()
}

fn a_wrong_value_after_a_fence(saboteur: Saboteur) -> Verdict {
    let program = Program::fencing(Fences {
        count: 1,
        keys: 1,
        value_bytes: 8,
    });
    run_and_audit(
        saboteur.boot_small(Sabotage::AlteredValues)?,
        Job::of(program).across(2),
    )
}

fn a_shelf_that_does_not_sync(saboteur: Saboteur) -> Verdict {
    let mut net = saboteur.spoil(Net::booted(15, 2)?, Net::sabotage_blob_syncs);
    // Without keys there is no index, whose loss would stop the council at once.
    net.submit(Job::of(Program::lasting(millis(100), 10)))?;
    net.audit()?;
    lose_power(&mut net);
    net.audit()
}

fn a_failure_that_counts_as_success(saboteur: Saboteur) -> Verdict {
    let job = Job::of(Program {
        status: 3,
        ..Program::default()
    });
    run_and_audit(saboteur.boot_small(Sabotage::LostStatus)?, job)
}

fn an_early_timeout(saboteur: Saboteur) -> Verdict {
    let job = Job {
        time_limit: Some(secs(4)),
        ..lasting(100)
    };
    run_and_audit(saboteur.boot_small(Sabotage::HalfLimit)?, job)
}

/// The node has lost a keeper before, and another node loses one meanwhile. Neither is an excuse.
fn cut_off_for_less_than_the_grace(saboteur: Saboteur, requeue: bool) -> Verdict {
    let mut net = saboteur.boot(Sabotage::ShortGrace, Config::new(6, 2))?;
    let [node, other, ..] = workers(&net)[..] else {
        panic!("too few workers")
    };
    net.kill_keeper(node);
    net.run_for(secs(15))?;
    let kind = JobKind::Background { requeue };
    net.submit(Job {
        kind,
        ..lasting(20).on(&[node])
    })?;
    net.run_for(secs(2))?;
    net.partition(&[node]);
    net.kill_keeper(other);
    net.run_for(secs(15))?;
    net.heal();
    net.audit()
}

fn a_job_that_fails_within_its_grace(saboteur: Saboteur) -> Verdict {
    cut_off_for_less_than_the_grace(saboteur, false)
}

fn a_job_that_is_requeued_within_its_grace(saboteur: Saboteur) -> Verdict {
    cut_off_for_less_than_the_grace(saboteur, true)
}

/// A stranger makes a request about a held job, which its owner then releases.
fn meddle(saboteur: Saboteur, request: fn(JobId) -> Request) -> Verdict {
    let mut net = saboteur.boot_small(Sabotage::TrustedUsers)?;
    let job = net.as_user(OWNER, |net| {
        net.submit(Job {
            is_held: true,
            ..lasting(1)
        })
    })?;
    let meddling = net.as_user(STRANGER, |net| net.begin(&[0], request(job)));
    _ = net.outcome(meddling)?;
    let release = Change::Hold {
        jobs: vec![job.into()],
        is_held: false,
    };
    net.as_user(OWNER, |net| net.begin(&[0], Request::Change(release)));
    net.audit()
}

fn a_cancel_by_a_stranger(saboteur: Saboteur) -> Verdict {
    meddle(saboteur, |job| {
        Request::Change(Change::Cancel(vec![job.into()]))
    })
}

fn a_hold_by_a_stranger(saboteur: Saboteur) -> Verdict {
    meddle(saboteur, |job| {
        Request::Change(Change::Hold {
            jobs: vec![job.into()],
            is_held: true,
        })
    })
}

fn a_command_that_a_stranger_sees(saboteur: Saboteur) -> Verdict {
    meddle(saboteur, |job| Request::Query(Query::Job(job.into())))
}

fn a_frame_that_is_too_long(saboteur: Saboteur) -> Verdict {
    run_and_audit(
        saboteur.boot_small(Sabotage::PaddedFrames)?,
        lasting(1).across(4),
    )
}

fn nodes_that_cannot_see_the_surviving_voters_log(saboteur: Saboteur) -> Verdict {
    a_minority_meets_a_recovered_copy(saboteur.spoil(Net::booted(15, 2)?, |net| {
        net.sabotage_network(|frame| frame.contains_str("testimony"))
    }))
}

fn broken_reparenting(saboteur: Saboteur) -> Verdict {
    let mut net = saboteur.spoil(Net::booted(15, 2)?, |net| {
        // The name of the tree's message, as a key in CBOR.
        net.sabotage_network(|frame| {
            frame.contains_str("\x64Tree") && frame.contains_str("\x63Ask")
        })
    });
    net.crash(deepest_branch(&net)[1]);
    net.audit()
}

fn with_quotas(saboteur: Saboteur, sabotage: Sabotage, output_bytes: u64) -> Verdict<Net> {
    let mut config = Config::new(3, 2);
    config.settings.quotas.key_bytes = Some(200);
    config.settings.quotas.output_bytes = Some(output_bytes);
    saboteur.boot(sabotage, config)
}

fn keys_past_their_quota(saboteur: Saboteur) -> Verdict {
    let mut net = with_quotas(saboteur, Sabotage::NoQuotas, 0)?;
    for key in ["a", "b"] {
        let put = net.as_user(OWNER, |net| net.begin_errand(&[0], Errand::put(key, "v")));
        net.outcome(put).map(drop)?;
    }
    net.audit()
}

fn output_past_its_quota(saboteur: Saboteur) -> Verdict {
    let mut net = with_quotas(saboteur, Sabotage::NoQuotas, 1000)?;
    net.as_user(OWNER, |net| net.submit(lasting(1)))?;
    net.audit()
}

fn output_that_is_cut_within_its_quota(saboteur: Saboteur) -> Verdict {
    let mut net = with_quotas(saboteur, Sabotage::ZeroOutputQuota, 100_000)?;
    net.as_user(OWNER, |net| net.submit(lasting(1)))?;
    net.audit()
}
