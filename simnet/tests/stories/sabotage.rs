//! Every check can fail. Each story passes as it is, and is caught once a mechanism is broken.

use banyan_api::message::{Change, Freshness, Query, Request};
use banyan_keeper::writer::FileSystem;
use banyan_sched::{
    AccountEdit, IfExists, JobId, JobKind, Memory, PreemptionMode, QosUpdate, UsageFactor,
};
use banyan_simnet::{
    Config, Fences, Invariant, Job, KvsOp, Program, Sabotage, Sim, SimResult, Uid, account_change,
    millis, secs,
};
use bstr::ByteSlice;

use crate::accounts::{self, MEMBER, checked, lab};
use crate::disk_images::a_minority_meets_a_recovered_copy;
use crate::site_programs::{
    a_buffer_that_is_never_staged_out, a_job_without_its_stage_in, a_mail_that_is_not_sent,
    buffers_beyond_the_capacity,
};
use crate::{deepest_branch, lose_power, preemption, workers};

/// Makes a test of each story. The file does not compile while any invariant has no story.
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
    AfterChild: a_job_that_passes_a_childs_job;
    InTime: a_job_that_outlasts_its_deadline;
    WithinLimits: a_start_past_a_limit, a_start_past_a_budget, a_submission_past_a_limit;
    TrueCharge: a_charge_for_a_late_report, a_charge_for_a_broken_link, a_ledger_with_the_wrong_factor,
        a_report_that_lacks_a_charge;
    NoCoreTwice: a_core_that_is_given_twice, memory_that_is_prefilled_twice;
    OneUser: a_stranger_on_a_users_node;
    WholeGroup: a_component_that_does_not_start;
    NotInVain: an_urgent_job_that_vanishes;
    KeptReservation: a_job_that_runs_into_a_reservation;
    WholeOutput: output_that_is_cut_within_its_quota, lost_output, lost_output_of_a_cancelled_job,
        a_repeated_notice;
    WholeWatch: a_watch_that_misses_a_change;
    WholeFence: a_wrong_value_after_a_fence;
    SpawnAwaited: a_cleanup_before_the_helper_has_exited;
    WholeBlobs: blob_storage_that_does_not_sync;
    TrueStatus: a_failure_that_counts_as_success, an_early_timeout, a_job_that_fails_within_its_grace,
        a_job_that_is_requeued_within_its_grace, a_cancel_by_a_stranger, a_timeout_within_the_budget;
    TrueRequeue: a_requeue_by_a_stranger;
    Rights: a_hold_by_a_stranger, an_edit_by_a_stranger;
    Privacy: a_command_that_a_stranger_sees;
    WithinQuota: keys_past_their_quota, output_past_its_quota;
    MailSent: a_mail_that_is_not_sent;
    Staged: a_job_without_its_stage_in, a_buffer_that_is_never_staged_out, buffers_beyond_the_capacity;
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
    pub fn boot(self, sabotage: Sabotage, mut config: Config) -> SimResult<Sim> {
        if self.is_active {
            config.sabotage = sabotage;
        }
        Sim::booted_with(config)
    }

    fn boot_small(self, sabotage: Sabotage) -> SimResult<Sim> {
        self.boot(sabotage, Config::new(4, 2))
    }

    fn apply(self, mut sim: Sim, sabotage: fn(&mut Sim)) -> Sim {
        if self.is_active {
            sabotage(&mut sim);
        }
        sim
    }
}

#[track_caller]
fn assert_caught(invariant: Invariant, story: fn(Saboteur) -> SimResult) {
    story(Saboteur { is_active: false }).unwrap();
    let violation = story(Saboteur { is_active: true }).unwrap_err();
    assert_eq!(violation.invariant, invariant, "{violation}");
}

fn lasting(seconds: u64) -> Job {
    Job::of(Program::lasting(secs(seconds), 40))
}

fn run_and_audit(mut sim: Sim, job: Job) -> SimResult {
    sim.submit(job)?;
    sim.audit()
}

fn a_node_with_too_many_children(saboteur: Saboteur) -> SimResult {
    saboteur
        .boot(Sabotage::WideFanout, Config::new(8, 2))
        .map(drop)
}

fn a_second_instance(saboteur: Saboteur) -> SimResult {
    saboteur.boot_small(Sabotage::OwnSeed).map(drop)
}

/// The story does not wait for convergence, so only the comparison of replicas during the run can catch it.
fn an_entry_that_changes_on_its_way(saboteur: Saboteur) -> SimResult {
    let mut sim = saboteur.boot_small(Sabotage::AlteredFrames)?;
    sim.run_for(secs(2))?;
    sim.begin_kvs_op(&[sim.expect_leader()], KvsOp::put("k", "sound"));
    sim.run_for(secs(2))
}

fn a_disk_that_does_not_sync(saboteur: Saboteur) -> SimResult {
    let mut sim = saboteur.apply(Sim::booted(15, 2)?, Sim::sabotage_syncs);
    sim.put("k", "v")?;
    lose_power(&mut sim);
    sim.audit()
}

fn a_stale_read(saboteur: Saboteur) -> SimResult {
    let mut sim = saboteur.boot(Sabotage::CachedReads, Config::new(15, 2))?;
    let [reader, writer, ..] = workers(&sim)[..] else {
        panic!("too few workers")
    };
    let get = KvsOp::Get("k".into(), Freshness::Latest);
    for (node, kvs_op) in [
        (reader, get.clone()),
        (writer, KvsOp::put("k", "v")),
        (reader, get),
    ] {
        let command = sim.begin_kvs_op(&[node], kvs_op);
        sim.finish(command)?;
    }
    sim.audit()
}

fn a_broken_check_for_duplicates(saboteur: Saboteur) -> SimResult {
    let mut sim = saboteur.boot(Sabotage::NewCallIds, Config::new(15, 2))?;
    // One of these agents dies after passing the submission on, and before its answer.
    let workers = workers(&sim);
    for (delay, &first) in (1..).zip(&workers[1..6]) {
        let submit = sim.begin_job(&[first, workers[0]], Job::default());
        sim.run_for(millis(delay))?;
        sim.kill_agent(first);
        sim.finish(submit)?;
        sim.start(first);
        sim.await_convergence()?;
    }
    sim.audit()
}

fn a_task_without_its_prolog(saboteur: Saboteur) -> SimResult {
    let mut config = Config::new(1, 2);
    config.hook_time = Some(millis(1));
    run_and_audit(saboteur.boot(Sabotage::NoHooks, config)?, lasting(1))
}

fn a_job_that_passes_its_dependency(saboteur: Saboteur) -> SimResult {
    let mut sim = saboteur.boot_small(Sabotage::NoDeferral)?;
    let dependency = Some(sim.submit(lasting(1))?);
    run_and_audit(
        sim,
        Job {
            dependency,
            ..lasting(1)
        },
    )
}

fn a_job_that_passes_a_childs_job(saboteur: Saboteur) -> SimResult {
    let mut sim = saboteur.boot_small(Sabotage::NoDeferral)?;
    let (parent, child) = (
        sim.current_instance(),
        sim.boot_instance(Config::new(1, 2))?,
    );
    sim.accept_child(child)?;
    let child_dependency = Some((child, sim.switch_to(child).submit(lasting(3))?));
    sim.switch_to(parent);
    run_and_audit(
        sim,
        Job {
            child_dependency,
            ..lasting(1)
        },
    )
}

fn a_held_job_that_starts(saboteur: Saboteur) -> SimResult {
    let mut sim = saboteur.boot_small(Sabotage::NoDeferral)?;
    let job = sim.submit(Job {
        is_held: true,
        ..lasting(1)
    })?;
    sim.run_for(secs(1))?;
    sim.change(Change::Hold {
        jobs: vec![job.into()],
        is_held: false,
    })?;
    sim.audit()
}

fn a_core_that_is_given_twice(saboteur: Saboteur) -> SimResult {
    let mut job = Job {
        array_size: Some(8),
        ..lasting(1)
    };
    job.request.memory = Memory::PerNode(1);
    run_and_audit(saboteur.boot(Sabotage::ExtraCores, Config::new(1, 2))?, job)
}

fn a_job_that_outlasts_its_deadline(saboteur: Saboteur) -> SimResult {
    let sim = saboteur.boot(Sabotage::NoDeadline, Config::new(1, 2))?;
    let deadline = Some(sim.now() + secs(3));
    run_and_audit(
        sim,
        Job {
            deadline,
            ..lasting(5)
        },
    )
}

fn a_repeated_notice(saboteur: Saboteur) -> SimResult {
    let job = Job {
        time_limit: Some(secs(1)),
        has_output_file: true,
        ..lasting(5)
    };
    let mut sim = Sim::booted(2, 2)?;
    // The start of an agent counts as the end of a fault, which would excuse one notice from each node.
    sim.run_for(secs(11))?;
    let info = sim.run(job.across(2))?;
    let path = format!("/{}-{}", info.name, info.id);
    let contents = sim.files().contents(&path).to_vec();
    let mut lines = contents.lines_with_terminator();
    let notice = lines
        .find(|line| line.starts_with(b"banyan:"))
        .expect("a timeout has a notice");
    if saboteur.is_active {
        let file = sim.files_mut().open(path.as_str().into()).unwrap();
        sim.files_mut().append(&file, notice).unwrap();
    }
    sim.audit()
}

fn a_stranger_on_a_users_node(saboteur: Saboteur) -> SimResult {
    let mut sim = saboteur.boot(Sabotage::NoRefinements, Config::new(1, 2))?;
    let mut job = lasting(5);
    job.request.refinements.owner = Some(0);
    for user in [OWNER, STRANGER] {
        sim.as_user(user, |sim| sim.submit(job.clone()))?;
    }
    sim.audit()
}

fn a_component_that_does_not_start(saboteur: Saboteur) -> SimResult {
    let job = Job {
        is_batch: true,
        components: 1,
        ..lasting(1)
    };
    run_and_audit(
        saboteur.boot(
            Sabotage::NoComponents,
            preemption::config(2, PreemptionMode::Off),
        )?,
        job,
    )
}

fn an_urgent_job_that_vanishes(saboteur: Saboteur) -> SimResult {
    let mut sim = saboteur.boot(
        Sabotage::TrustedUsers,
        preemption::config(1, PreemptionMode::Requeue),
    )?;
    sim.submit(preemption::stubborn(1))?;
    sim.run_for(secs(1))?;
    let urgent = sim.as_user(OWNER, |sim| sim.submit(preemption::urgent(1)))?;
    sim.run_for(secs(1))?;
    let cancel = Request::Change(Change::Cancel(vec![urgent.into()]));
    sim.as_user(STRANGER, |sim| sim.begin(&[0], cancel));
    sim.audit()
}

fn a_job_that_runs_into_a_reservation(saboteur: Saboteur) -> SimResult {
    let mut sim = saboteur.boot(
        Sabotage::LateReservations,
        preemption::config(1, PreemptionMode::Off),
    )?;
    preemption::reserve(&mut sim, 1, secs(2)..secs(4))?;
    let job = Job {
        time_limit: Some(secs(10)),
        ..lasting(5)
    };
    run_and_audit(sim, job)
}

fn memory_that_is_prefilled_twice(saboteur: Saboteur) -> SimResult {
    let mut job = Job {
        array_size: Some(100),
        ..Job::of(Program::lasting(millis(10), 0))
    };
    job.request.memory = Memory::PerNode(2000);
    run_and_audit(
        saboteur.boot(Sabotage::ExtraMemory, Config::new(1, 2))?,
        job,
    )
}

fn lost_output(saboteur: Saboteur) -> SimResult {
    run_and_audit(saboteur.boot_small(Sabotage::LostOutput)?, lasting(1))
}

fn lost_output_of_a_cancelled_job(saboteur: Saboteur) -> SimResult {
    let mut sim = saboteur.boot_small(Sabotage::LostOutput)?;
    let job = sim.submit(lasting(100))?;
    sim.run_for(secs(1))?;
    sim.change(Change::Cancel(vec![job.into()]))?;
    sim.audit()
}

fn a_watch_that_misses_a_change(saboteur: Saboteur) -> SimResult {
    let mut sim = saboteur.boot_small(Sabotage::LostWatchEvents)?;
    sim.put("k", "v")?;
    sim.audit()
}

fn a_wrong_value_after_a_fence(saboteur: Saboteur) -> SimResult {
    let program = Program::fencing(Fences {
        count: 1,
        keys: 1,
        value_bytes: 8,
        ..Fences::default()
    });
    run_and_audit(
        saboteur.boot_small(Sabotage::AlteredFenceValues)?,
        Job::of(program).across(2),
    )
}

fn a_cleanup_before_the_helper_has_exited(saboteur: Saboteur) -> SimResult {
    let program = Program::fencing(Fences {
        count: 1,
        keys: 1,
        value_bytes: 8,
        spawns: true,
        ..Fences::default()
    });
    run_and_audit(
        saboteur.boot_small(Sabotage::AbandonedSpawns)?,
        Job::of(program).across(2),
    )
}

fn blob_storage_that_does_not_sync(saboteur: Saboteur) -> SimResult {
    let mut sim = saboteur.apply(Sim::booted(15, 2)?, Sim::sabotage_blob_syncs);
    // Without keys there is no index, whose loss would stop the council at once.
    sim.submit(Job::of(Program::lasting(millis(100), 10)))?;
    sim.audit()?;
    lose_power(&mut sim);
    sim.audit()
}

fn a_failure_that_counts_as_success(saboteur: Saboteur) -> SimResult {
    let job = Job::of(Program {
        status: 3,
        ..Program::default()
    });
    run_and_audit(saboteur.boot_small(Sabotage::LostStatus)?, job)
}

fn an_early_timeout(saboteur: Saboteur) -> SimResult {
    let job = Job {
        time_limit: Some(secs(4)),
        ..lasting(100)
    };
    run_and_audit(saboteur.boot_small(Sabotage::HalfTimeLimit)?, job)
}

/// Cuts a node off for less than the grace. The node has lost a keeper earlier, and another node loses one
/// meanwhile, but the checker must accept neither as a reason to lose the job.
fn cut_off_for_less_than_the_grace(saboteur: Saboteur, requeue: bool) -> SimResult {
    let mut sim = saboteur.boot(Sabotage::ShortGrace, Config::new(6, 2))?;
    let [node, other, ..] = workers(&sim)[..] else {
        panic!("too few workers")
    };
    sim.kill_keeper(node);
    sim.run_for(secs(15))?;
    let kind = JobKind::Background { requeue };
    sim.submit(Job {
        kind,
        ..lasting(20).on(&[node])
    })?;
    sim.run_for(secs(2))?;
    sim.partition(&[node]);
    sim.kill_keeper(other);
    sim.run_for(secs(15))?;
    sim.heal();
    sim.audit()
}

fn a_job_that_fails_within_its_grace(saboteur: Saboteur) -> SimResult {
    cut_off_for_less_than_the_grace(saboteur, false)
}

fn a_job_that_is_requeued_within_its_grace(saboteur: Saboteur) -> SimResult {
    cut_off_for_less_than_the_grace(saboteur, true)
}

/// A stranger makes a request about a held job, which its owner then releases.
fn request_as_stranger(saboteur: Saboteur, request: fn(JobId) -> Request) -> SimResult {
    let mut sim = saboteur.boot_small(Sabotage::TrustedUsers)?;
    let job = sim.as_user(OWNER, |sim| {
        sim.submit(Job {
            is_held: true,
            ..lasting(1)
        })
    })?;
    let strangers_command = sim.as_user(STRANGER, |sim| sim.begin(&[0], request(job)));
    _ = sim.outcome(strangers_command)?;
    let release = Change::Hold {
        jobs: vec![job.into()],
        is_held: false,
    };
    sim.as_user(OWNER, |sim| sim.begin(&[0], Request::Change(release)));
    sim.audit()
}

fn a_cancel_by_a_stranger(saboteur: Saboteur) -> SimResult {
    request_as_stranger(saboteur, |job| {
        Request::Change(Change::Cancel(vec![job.into()]))
    })
}

fn a_requeue_by_a_stranger(saboteur: Saboteur) -> SimResult {
    let mut sim = saboteur.boot_small(Sabotage::TrustedUsers)?;
    let jobs = vec![sim.as_user(OWNER, |sim| sim.submit(lasting(5)))?.into()];
    sim.run_for(secs(1))?;
    let requeue = Request::Change(Change::Requeue {
        jobs,
        is_held: false,
    });
    sim.as_user(STRANGER, |sim| sim.begin(&[0], requeue));
    sim.audit()
}

fn a_hold_by_a_stranger(saboteur: Saboteur) -> SimResult {
    request_as_stranger(saboteur, |job| {
        Request::Change(Change::Hold {
            jobs: vec![job.into()],
            is_held: true,
        })
    })
}

fn a_command_that_a_stranger_sees(saboteur: Saboteur) -> SimResult {
    request_as_stranger(saboteur, |job| Request::Query(Query::Job(job.into())))
}

fn a_frame_that_is_too_long(saboteur: Saboteur) -> SimResult {
    run_and_audit(
        saboteur.boot_small(Sabotage::PaddedFrames)?,
        lasting(1).across(4),
    )
}

fn nodes_that_cannot_see_the_surviving_voters_log(saboteur: Saboteur) -> SimResult {
    a_minority_meets_a_recovered_copy(saboteur.apply(Sim::booted(15, 2)?, |sim| {
        sim.sabotage_network(|frame| frame.contains_str("testimony"))
    }))
}

fn broken_reparenting(saboteur: Saboteur) -> SimResult {
    let mut sim = saboteur.apply(Sim::booted(15, 2)?, |sim| {
        // The name of the tree's message, as a key in CBOR.
        sim.sabotage_network(|frame| {
            frame.contains_str("\x64Tree") && frame.contains_str("\x63Ask")
        })
    });
    sim.crash(deepest_branch(&sim)[1]);
    sim.audit()
}

fn with_quotas(saboteur: Saboteur, sabotage: Sabotage, output_bytes: u64) -> SimResult<Sim> {
    let mut config = Config::new(3, 2);
    config.settings.quotas.key_bytes = Some(200);
    config.settings.quotas.output_bytes = Some(output_bytes);
    saboteur.boot(sabotage, config)
}

fn keys_past_their_quota(saboteur: Saboteur) -> SimResult {
    let mut sim = with_quotas(saboteur, Sabotage::NoQuotas, 0)?;
    for key in ["a", "b"] {
        let put = sim.as_user(OWNER, |sim| sim.begin_kvs_op(&[0], KvsOp::put(key, "v")));
        sim.outcome(put).map(drop)?;
    }
    sim.audit()
}

fn output_past_its_quota(saboteur: Saboteur) -> SimResult {
    let mut sim = with_quotas(saboteur, Sabotage::NoQuotas, 1000)?;
    sim.as_user(OWNER, |sim| sim.submit(lasting(1)))?;
    sim.audit()
}

fn output_that_is_cut_within_its_quota(saboteur: Saboteur) -> SimResult {
    let mut sim = with_quotas(saboteur, Sabotage::ZeroOutputQuota, 100_000)?;
    sim.as_user(OWNER, |sim| sim.submit(lasting(1)))?;
    sim.audit()
}

/// A member submits two jobs of 2 s with a time limit of 3 s, to an account with this limit.
fn two_jobs_under(saboteur: Saboteur, limit: &str, value: u64) -> SimResult {
    let mut sim = saboteur.boot(Sabotage::NoLimits, checked(1))?;
    sim.edit_accounts(lab(&[(limit, value)]))?;
    let job = Job {
        time_limit: Some(secs(3)),
        ..lasting(2)
    };
    for _ in 0..2 {
        let submission = sim.as_user(MEMBER, |sim| sim.begin_job(&[0], job.clone()));
        _ = sim.outcome(submission)?;
    }
    sim.audit()
}

fn a_start_past_a_limit(saboteur: Saboteur) -> SimResult {
    two_jobs_under(saboteur, "group_cpus", 1)
}

/// The second job fits only once the first has left most of its time unused.
fn a_start_past_a_budget(saboteur: Saboteur) -> SimResult {
    let mut sim = saboteur.boot(Sabotage::NoLimits, checked(1))?;
    sim.edit_accounts(lab(&[("group_cpu_minutes", 15)]))?;
    let pair = Job {
        time_limit: Some(secs(10)),
        array_size: Some(2),
        ..lasting(2)
    };
    sim.as_user(MEMBER, |sim| sim.submit(pair))?;
    sim.audit()
}

fn a_submission_past_a_limit(saboteur: Saboteur) -> SimResult {
    two_jobs_under(saboteur, "user_submitted", 1)
}

fn a_timeout_within_the_budget(saboteur: Saboteur) -> SimResult {
    let mut sim = saboteur.boot(Sabotage::HalfLimits, checked(1))?;
    sim.edit_accounts(lab(&[("group_cpu_minutes", 8)]))?;
    accounts::start(&mut sim, lasting(20), 1)?;
    sim.audit()
}

fn a_charge_for_a_late_report(saboteur: Saboteur) -> SimResult {
    let mut sim = saboteur.boot(Sabotage::UnmeasuredRuns, checked(4))?;
    let node = workers(&sim)[0];
    accounts::start(&mut sim, lasting(2).on(&[node]), 1)?;
    sim.run_for(secs(1))?;
    sim.partition(&[node]);
    sim.run_for(secs(5))?;
    sim.heal();
    sim.audit()
}

fn a_charge_for_a_broken_link(saboteur: Saboteur) -> SimResult {
    let mut child = checked(1);
    if saboteur.is_active {
        child.sabotage = Sabotage::UnmeasuredDelegations;
    }
    let (mut sim, child) = accounts::with_child(checked(1), child)?;
    accounts::end_while_the_link_is_down(&mut sim, child)?;
    sim.audit()
}

fn a_report_that_lacks_a_charge(saboteur: Saboteur) -> SimResult {
    let mut sim = saboteur.boot(Sabotage::LostUsageRows, checked(1))?;
    accounts::start(&mut sim, lasting(1), 1)?;
    sim.audit()
}

fn a_ledger_with_the_wrong_factor(saboteur: Saboteur) -> SimResult {
    let mut sim = saboteur.boot(Sabotage::NoUsageFactors, checked(1))?;
    let half = QosUpdate {
        usage_factor: Some(UsageFactor { thousandths: 500 }),
        ..QosUpdate::default()
    };
    sim.edit_accounts(lab(&[]))?;
    sim.edit_accounts(vec![AccountEdit::Qos(
        "normal".into(),
        IfExists::Required,
        half,
    )])?;
    accounts::start(&mut sim, lasting(1), 1)?;
    sim.audit()
}

fn an_edit_by_a_stranger(saboteur: Saboteur) -> SimResult {
    let mut sim = saboteur.boot(Sabotage::TrustedUsers, checked(1))?;
    let request = Request::Change(account_change(lab(&[])));
    let command = sim.as_user(STRANGER, |sim| sim.begin(&[0], request));
    sim.outcome(command).map(drop)
}
