//! Every request, made by real users who should and should not be allowed it.

use std::os::unix::process::CommandExt;

use banyan_api::Client;
use banyan_api::accounts::{AccountChange, EditPart};
use banyan_api::cron::CronChange;
use banyan_api::federation::FederationChange;
use banyan_api::message::{
    Await, Change, ErrorKind, MaintenanceKind, Query, Read, Request, ShutdownMode,
};
use banyan_api::reservation::ReservationChange;
use banyan_api::store::{Hash, Op, PinId, PinTarget, Scope, Txn, Update};
use banyan_api::usage::{Hours, UsageRequest, UsageSubject};
use banyan_sched::{
    AccountEdit, CronSchedule, IfExists, JobId, JobKind, JobSpec, JobUpdate, LinkId, QueueState,
    Role, Sharing, Submission,
};
use banyan_tests::RunCaptured;
use serde::de::DeserializeOwned;
use serde_json::json;

use super::{ADA, BOB, OPERATOR, multi_user_cluster, submit};

/// Tells this test, as it runs again under another uid, whom it stands for.
const CALLER_VARIABLE: &str = "BANYAN_TEST_WALKER";
/// The jobs that the owner has: one that has ended, and one that runs.
const ENDED: JobId = JobId(1);
const RUNNING: JobId = JobId(2);

/// Who may make a request, beside the administrator.
const ANYONE: &[&str] = &["stranger", "operator", "owner"];
const CONTROL: &[&str] = &["operator", "owner"];
const OWNER: &[&str] = &["owner"];
const OPERATORS: &[&str] = &["operator"];
const NOBODY: &[&str] = &[];

type Row = (&'static [&'static str], Request);

fn job<I: Default>(edit: impl Fn(&mut JobSpec)) -> Submission<I> {
    let mut job = Submission::default();
    (job.spec.process.command, job.spec.process.directory) = (vec!["true".into()], "/".into());
    edit(&mut job.spec);
    job
}

#[rustfmt::skip]
fn changes() -> Vec<(&'static [&'static str], Change)> {
    let (jobs, hosts) = (|| vec![RUNNING.into()], || "n1".to_owned());
    let update_jobs = |job_update| Change::Update { jobs: jobs(), update: Box::new(job_update), review: None };
    let edit_accounts = |edit, part| Change::EditAccounts(AccountChange { edits: vec![edit], part });
    let submit = |edit: fn(&mut JobSpec)| Change::Submit(Box::new(job(edit)));
    let submit_all = |edit: fn(&mut JobSpec)| Change::SubmitAll { inherited: Default::default(), jobs: vec![job(|_| {}), job(edit)] };
    let cron = |edit: fn(&mut JobSpec)| Change::Cron(CronChange::Add(CronSchedule { pattern: "@yearly".into(), zone: "UTC0".into() }, Box::new(job(edit))));
    vec![
        (ANYONE, submit(|_| {})),
        (NOBODY, submit(|spec| spec.kind = JobKind::Exec)),
        (OWNER, submit(|spec| (spec.kind, spec.process.role) = (JobKind::Exec, Role::Relay(RUNNING)))),
        (OPERATORS, submit(|spec| spec.nice = -1)),
        (OPERATORS, submit(|spec| spec.request.sharing = Sharing::Overlap)),
        (ANYONE, submit_all(|_| {})),
        (OPERATORS, submit_all(|spec| spec.nice = -1)),
        (ANYONE, cron(|_| {})),
        (OPERATORS, cron(|spec| spec.nice = -1)),
        (CONTROL, Change::Cron(CronChange::Remove(vec![1]))),
        (CONTROL, Change::Hold { jobs: jobs(), is_held: true }),
        (CONTROL, update_jobs(JobUpdate { name: Some("new".into()), ..JobUpdate::default() })),
        (OPERATORS, update_jobs(JobUpdate { nice: Some(-1), ..JobUpdate::default() })),
        (OPERATORS, update_jobs(JobUpdate { time_limit: Some(Some(std::time::Duration::from_secs(7200)).into()), ..JobUpdate::default() })),
        (CONTROL, Change::Signal { jobs: jobs(), signal: 18.into() }),
        (OPERATORS, Change::Suspend { jobs: jobs(), is_suspended: false }),
        (OPERATORS, Change::Reservation(ReservationChange::Delete("none".into()))),
        (CONTROL, Change::ReleaseNodes { job: RUNNING.into(), hosts: hosts() }),
        (OWNER, Change::RecordSteps { job: RUNNING, attempt: 1, steps: Box::default() }),
        (CONTROL, Change::Requeue { jobs: vec![ENDED.into()], is_held: false }),
        (CONTROL, Change::Cancel(vec![ENDED.into()])),
        (OPERATORS, Change::Queue { partitions: Vec::new(), state: QueueState::Started }),
        (OPERATORS, Change::Drain { hosts: hosts(), reason: None }),
        (OPERATORS, Change::NodeDown { hosts: "n9".into(), reason: None }),
        (OPERATORS, Change::Undrain { hosts: hosts() }),
        (OPERATORS, edit_accounts(AccountEdit::Qos("high".into(), IfExists::Change, Default::default()), None)),
        (OPERATORS, edit_accounts(AccountEdit::RemoveQos("high".into()), Some(EditPart { list: 1, number: 0, is_last: false }))),
        (NOBODY, edit_accounts(AccountEdit::User { name: "root".into(), default_account: None, default_wckey: None, is_operator: Some(true) }, None)),
        (NOBODY, Change::NodeRemove { hosts: hosts() }),
        (NOBODY, Change::Reboot { hosts: hosts(), max_parallel: 1 }),
        (NOBODY, Change::Configure(Box::default())),
        (NOBODY, Change::Federation(FederationChange::Leave { force: true })),
    ]
}

#[rustfmt::skip]
fn updates() -> Vec<(&'static [&'static str], Update)> {
    let pin = PinId(7);
    vec![
        (ANYONE, Update::Commit(Txn { conditions: Vec::new(), ops: vec![Op::Put("key".into(), "value".into())] })),
        (ANYONE, Update::RemoveBatch("other".into())),
        (ANYONE, Update::Open(pin, PinTarget::Upload)),
        (ANYONE, Update::Chunk { upload: pin, position: 0, bytes: "bytes".into() }),
        (ANYONE, Update::Close(vec![pin])),
        (NOBODY, Update::Open(pin, PinTarget::Draft)),
        (NOBODY, Update::Stage { draft: pin, ops: Vec::new() }),
        (NOBODY, Update::CommitDraft(pin)),
    ]
}

#[rustfmt::skip]
fn waits() -> Vec<(&'static [&'static str], Await)> {
    vec![
        (ANYONE, Await::Nodes { count: 1 }),
        (ANYONE, Await::Idle { hosts: "n9".into() }),
        (ANYONE, Await::Jobs { named: vec![ENDED.into()], any: false }),
        (ANYONE, Await::Empty { partitions: vec!["other".into()] }),
        (ANYONE, Await::Changes { after: None }),
        (ANYONE, Await::Events { scope: Scope::Prefix(String::new()), after: 0 }),
        (ANYONE, Await::EventLog { after: 0, follow: false }),
        (ANYONE, Await::Rebooted { hosts: "n0".into() }),
        (ANYONE, Await::Link(LinkId(9))),
        (OWNER, Await::Attach { job: ENDED, serial: 0 }),
        (OWNER, Await::Observe(ENDED.into())),
        (OWNER, Await::Logs { job: ENDED.into(), from: 0, follow: false }),
        (OWNER, Await::DeleteOutput { jobs: vec![ENDED.into()], uid: None }),
        (ANYONE, Await::DeleteOutput { jobs: Vec::new(), uid: None }),
        (NOBODY, Await::DeleteOutput { jobs: Vec::new(), uid: Some(0) }),
        (OPERATORS, Await::DiagnoseAll),
        (NOBODY, Await::Maintenance(MaintenanceKind::Collect)),
        (NOBODY, Await::MoveService { service: "sched".into(), node: "n1".into() }),
        (NOBODY, Await::Shutdown(ShutdownMode::Cancel)),
    ]
}

#[rustfmt::skip]
fn table() -> Vec<Row> {
    let queries = [
        Query::Position, Query::Nodes { from: 0 }, Query::Tree { from: 0 }, Query::Services, Query::Federation, Query::Settings, Query::Queue,
        Query::Jobs { filter: Box::default(), from: 0 }, Query::Job(RUNNING.into()), Query::Allocation { job: RUNNING, node: "n0".into() },
        Query::Crontab { from: 0 }, Query::Trial(Box::new(job(|_| {}))), Query::Get("key".into()), Query::Version(None), Query::Quotas,
        Query::Reports { filter: Box::default(), parts: Default::default(), from: 0 }, Query::Associations { from: 0 }, Query::Qos { from: 0 }, Query::Reservations { from: 0 },
        Query::Usage { request: UsageRequest { period: Hours::ALL, subject: UsageSubject::Machine }, from: Default::default() },
    ];
    let root = Hash::of(b"nothing");
    let reads = [Read::Cached("key".into()), Read::List { root, revision: 0, prefix: String::new(), after: String::new() }, Read::Traffic];
    let mut rows = vec![(ANYONE, Request::Ping("n1".into())), (ANYONE, Request::Diagnose), (NOBODY, Request::Read(Read::Blob(root))), (NOBODY, Request::Recover { force: true }), (NOBODY, Request::Abandon)];
    rows.extend(changes().into_iter().map(|(who, change)| (who, Request::Change(change))));
    rows.extend(updates().into_iter().map(|(who, update)| (who, Request::Change(Change::Store(update)))));
    rows.extend(waits().into_iter().map(|(who, wait)| (who, Request::Await(wait))));
    rows.extend(queries.map(|query| (ANYONE, Request::Query(query))));
    rows.push((OWNER, Request::Query(Query::Script(RUNNING.into()))));
    rows.extend(reads.map(|read| (ANYONE, Request::Read(read))));
    rows
}

/// Serde names all of an enum's variants when it meets another.
fn variants<T: DeserializeOwned>() -> Vec<String> {
    let complaint = serde_json::from_value::<T>(json!("?"))
        .err()
        .unwrap()
        .to_string();
    complaint
        .split('`')
        .skip(3)
        .step_by(2)
        .map(str::to_owned)
        .collect()
}

#[test]
fn the_table_has_every_request() {
    // As `Change(Store(Commit...`, in the names that are sent.
    let outline = |(_, request)| {
        json!(request)
            .to_string()
            .replace("\":", "(")
            .replace(['{', '"'], "")
    };
    let rows = Vec::from_iter(table().into_iter().map(outline));
    for (around, names) in [
        ("", variants::<Request>()),
        ("Change(", variants::<Change>()),
        ("Change(Store(", variants::<Update>()),
        ("Change(Cron(", variants::<CronChange>()),
        ("Query(", variants::<Query>()),
        ("Await(", variants::<Await>()),
        ("Read(", variants::<Read>()),
    ] {
        assert!(!names.is_empty());
        for name in names {
            let has_name = |row: &String| {
                row.strip_prefix(&format!("{around}{name}"))
                    .is_some_and(|rest| !rest.starts_with(char::is_alphabetic))
            };
            assert!(rows.iter().any(has_name), "{around}{name}");
        }
    }
}

#[tokio::main(flavor = "current_thread")]
async fn try_all_requests(caller: &str) {
    let mut client = Client::from_env();
    for (allowed, request) in table() {
        let outcome = client.call(request.clone()).await;
        let kind = outcome
            .as_ref()
            .err()
            .map(|error| error.kind().expect("the instance answers"));
        assert_eq!(
            kind == Some(ErrorKind::Denied),
            !allowed.contains(&caller),
            "{request:?}: {outcome:?}"
        );
    }
}

#[test]
fn each_request_is_denied_to_exactly_those_who_may_not_make_it() {
    if let Ok(caller) = std::env::var(CALLER_VARIABLE) {
        return try_all_requests(&caller);
    }
    let Some(cluster) = multi_user_cluster(2) else {
        return;
    };
    submit(&cluster, ADA, "--wait true");
    cluster.await_job_state(submit(&cluster, ADA, "-w n0 -t 1h sleep 1000"), "running");
    ADA.run(&cluster, "cron add @yearly true").ok();
    for (caller, user) in [("stranger", BOB), ("owner", ADA), ("operator", OPERATOR)] {
        // This path needs no right to enter the checkout.
        let mut again = cluster.command("/proc/self/exe");
        again.args(["--exact", std::thread::current().name().unwrap()]);
        let report = again
            .env(CALLER_VARIABLE, caller)
            .uid(user.uid)
            .gid(user.uid)
            .run()
            .ok();
        assert!(report.contains("1 passed"), "{report}");
        let job = cluster.job(RUNNING.0);
        let (name, limit) = (job["name"] == "new", job["time_limit"] == 7200.0);
        assert_eq!(
            (name, limit),
            (caller != "stranger", caller == "operator"),
            "{job}"
        );
    }
    BOB.run(&cluster, "cancel 2")
        .fails(1, &["job 2 is another user's"]);
    OPERATOR.run(&cluster, "cancel 2").ok();
    cluster.await_job_state(RUNNING.0, "cancelled");
}
