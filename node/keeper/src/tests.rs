//! Tests of a single [`Keeper`] without a driver, in virtual time.

use std::sync::Arc;

use banyan_api::stream::{OutputChannel, StreamBody};
use banyan_sched::{
    DesiredState, EndCause, Exit, JobId, JobSpec, LaunchId, NodeShare, Runner, ShareEnd, Signal,
    Usage, User, WarningSignal,
};

use super::*;
use crate::core_slots::tests::machine;
use crate::io::Spawn;

const KEEPER: KeeperId = KeeperId(7);
const NODE: NodeId = NodeId(0);
const SIGKILL: u8 = 9;
const SIGUSR1: u8 = 10;
const SIGTERM: u8 = 15;
const SIGCONT: u8 = 18;
const SIGSTOP: u8 = 19;

struct Harness {
    keeper: Keeper,
    start: Instant,
    now: Instant,
    spawns: Vec<Spawn>,
    /// The signals sent, as pairs of seconds since the start and signal number.
    signals: Vec<(u64, u8)>,
    is_frozen: bool,
    reports: Vec<ToLeader>,
}

/// A request for one task with one GPU, and three seconds of grace.
fn run_request(job: u64, edit: impl FnOnce(&mut JobSpec)) -> RunRequest {
    let (job, mut spec) = (JobId(job), JobSpec::default());
    edit(&mut spec);
    let share = NodeShare {
        node: NODE,
        runner: Runner::Keeper(KEEPER),
        tasks: 1,
        gpus: 1,
    };
    RunRequest {
        has_old_keepers: false,
        attempt: AttemptId { job, number: 1 },
        origin_attempt: AttemptId { job, number: 1 },
        launch: LaunchId { job, number: 1 },
        array: None,
        user: User {
            name: "ada".into(),
            ..User::default()
        },
        spec: Arc::new(spec),
        inherited: Arc::default(),
        environment: None,
        partition: "all".into(),
        kill_grace: Duration::from_secs(3),
        layout: [share].into_iter().collect(),
        shared_gpus: Vec::new(),
        memory: Vec::new(),
        nodelist: "n0".into(),
        desired_state: DesiredState::default(),
        prefill: None,
        submitted: None,
        notices: Default::default(),
        client_address: None,
    }
}

fn request_with_warning(seconds: u64) -> RunRequest {
    let lead_time = Duration::from_secs(seconds);
    let warning = WarningSignal {
        signal: SIGUSR1,
        lead_time,
        skips_children: false,
    };
    run_request(1, |spec| spec.process.warning = Some(warning))
}

impl Harness {
    fn new() -> Self {
        Self::with_allocation(Vec::new())
    }

    fn with_allocation(allocation: banyan_sched::Environment) -> Self {
        let now = Instant::now();
        let mut harness = Self {
            keeper: Keeper::new(now, KEEPER, Containment::Affinity),
            start: now,
            now,
            spawns: Vec::new(),
            signals: Vec::new(),
            is_frozen: false,
            reports: Vec::new(),
        };
        let node_context = NodeContext {
            allocation,
            node: NODE,
            name: "n0".into(),
            socket: "/socket".into(),
            hooks: Default::default(),
            topology: machine(1, 2, 1).into(),
        };
        harness.handle(Input::AgentConnected);
        harness.handle(Input::Agent(cbor::encode(&ToKeeper::Attached(
            node_context,
        ))));
        harness
    }

    fn handle(&mut self, input: Input) {
        self.keeper.handle(self.now, input);
        self.collect();
    }

    fn collect(&mut self) {
        while let Some(output) = self.keeper.poll_output(self.now) {
            match output {
                Output::Spawn(spawn) => self.spawns.push(*spawn),
                Output::Signal(_, signal) => self
                    .signals
                    .push(((self.now - self.start).as_secs(), signal)),
                Output::Freeze(_, is_frozen) => self.is_frozen = is_frozen,
                Output::Agent(bytes) => {
                    if let Ok(FromKeeper::Send { payload, .. }) = cbor::decode(&bytes)
                        && let Ok(Routed::Root(report)) = cbor::decode(&payload)
                    {
                        self.reports.push(report);
                    }
                }
                _ => {}
            }
        }
    }

    /// Sends the next revision of `run_request`, with a time limit of `seconds`.
    fn send_revision(&mut self, run_request: &mut RunRequest, seconds: Option<u64>) {
        run_request.desired_state.revision += 1;
        run_request.desired_state.time_limit = seconds.map(Duration::from_secs);
        let message = cbor::encode(&RoutedToKeeper::Run(
            FencingToken::default(),
            run_request.clone().into(),
        ));
        self.handle(Input::Agent(cbor::encode(&ToKeeper::Deliver(
            NODE, message,
        ))));
    }

    fn run_until(&mut self, second: u64) {
        let end = self.start + Duration::from_secs(second);
        while let Some(at) = self.keeper.poll_timeout().filter(|&at| at <= end) {
            self.now = self.now.max(at);
            self.keeper.handle_timeout(self.now);
            self.collect();
        }
        self.now = end;
    }

    fn finish(&mut self, run_request: &RunRequest, exit: Exit, usage: Usage) {
        self.handle(Input::Exited(run_request.attempt, 0, exit));
        self.handle(Input::CleanedUp(run_request.attempt, usage));
    }

    fn reported_end(&self) -> Option<&ShareEnd> {
        self.reports.iter().find_map(|report| match report {
            ToLeader::Ended(_, end) => Some(end),
            _ => None,
        })
    }
}

#[test]
fn the_limit_brings_a_warning_and_then_sigterm_and_after_the_grace_sigkill() {
    let (mut harness, mut run_request) = (Harness::new(), request_with_warning(20));
    harness.send_revision(&mut run_request, Some(100));
    harness.run_until(104);
    assert_eq!(
        harness.signals,
        [
            (80, SIGUSR1),
            (100, SIGCONT),
            (100, SIGTERM),
            (103, SIGKILL)
        ]
    );
    let usage = Usage {
        cpu_us: 5,
        peak_kib: 6,
    };
    harness.finish(&run_request, Exit::Signal(SIGKILL), usage);
    // No leader confirms the line that says why the job was stopped, so the keeper gives that up.
    harness.run_until(133);
    let end = harness.reported_end().unwrap();
    assert!(matches!(end.end_cause, Some((EndCause::Timeout, _))));
    assert_eq!(end.usage, usage);
}

/// A request whose tasks wait for this node to open their output file.
fn request_with_file() -> RunRequest {
    let mut request = run_request(1, |spec| spec.process.output = Some("out".into()));
    request.desired_state.writer = Some(NODE);
    request
}

#[test]
fn a_file_that_fails_after_the_time_limit_does_not_hide_the_timeout() {
    let (mut harness, mut request) = (Harness::new(), request_with_file());
    harness.send_revision(&mut request, Some(100));
    harness.handle(Input::FilesWritten(request.attempt, Ok(Default::default())));
    harness.run_until(101);
    harness.handle(Input::FilesWritten(request.attempt, Err("full".into())));
    harness.finish(&request, Exit::Signal(SIGTERM), Usage::default());
    let end = harness.reported_end().unwrap();
    assert!(matches!(end.end_cause, Some((EndCause::Timeout, _))));
}

/// The tasks end after 10 s, and the write of their last line does not return.
fn end_with_unwritten_output(limit: Option<u64>) -> (Harness, RunRequest) {
    let (mut harness, mut request) = (Harness::new(), request_with_file());
    harness.send_revision(&mut request, limit);
    harness.handle(Input::FilesWritten(request.attempt, Ok(Default::default())));
    harness.run_until(10);
    let (channel, line) = (OutputChannel::Stdout, "last\n".into());
    harness.handle(Input::TaskOutput(request.attempt, 0, channel, line));
    harness.finish(&request, Exit::Code(0), Usage::default());
    (harness, request)
}

#[test]
fn a_slow_reader_holds_the_node_only_until_the_time_limit() {
    let (mut harness, _) = end_with_unwritten_output(Some(100));
    harness.run_until(132);
    assert_eq!(harness.reported_end(), None);
    harness.run_until(133);
    let end = harness.reported_end().unwrap();
    let reason =
        "it reached its time limit of 1m40s, with its tasks ended and their output still unread";
    assert_eq!(
        end.end_cause,
        Some((EndCause::Timeout, reason.to_owned().into()))
    );
    assert_eq!(end.held_for, Some(Duration::from_secs(133)));
}

#[test]
fn a_slow_reader_is_charged_but_a_short_wait_or_a_missing_agent_is_not() {
    for (limit, has_agent, written_at, charged) in [
        (None, true, 1000, 1000),
        (Some(20), true, 39, 10),
        (Some(20), false, 1000, 10),
    ] {
        let (mut harness, request) = end_with_unwritten_output(limit);
        if !has_agent {
            harness.handle(Input::AgentGone);
        }
        harness.run_until(written_at);
        harness.handle(Input::AgentConnected);
        harness.handle(Input::FilesWritten(request.attempt, Ok(Default::default())));
        let end = harness.reported_end().unwrap();
        assert_eq!(end.end_cause, None);
        assert_eq!(end.held_for, Some(Duration::from_secs(charged)));
    }
}

#[test]
fn a_signal_for_only_the_tasks_ends_a_job_that_has_not_started_them() {
    let (mut harness, mut request) = (Harness::new(), request_with_file());
    harness.send_revision(&mut request, None);
    let signal = Signal {
        skips_children: true,
        ..SIGTERM.into()
    };
    request.desired_state.signals.push((2, signal));
    harness.send_revision(&mut request, None);
    let end = harness.reported_end().unwrap();
    assert_eq!(end.exit, Some(Exit::Signal(SIGTERM)));
    assert!(harness.spawns.is_empty());
}

#[test]
fn a_job_that_is_stopping_at_its_time_limit_is_suspended_too() {
    let (mut harness, mut request) = (Harness::new(), run_request(1, |_| ()));
    harness.send_revision(&mut request, Some(100));
    harness.run_until(101);
    request.desired_state.is_suspended = true;
    harness.send_revision(&mut request, Some(100));
    harness.run_until(103);
    assert_eq!(
        harness.signals[2..],
        [(101, SIGSTOP), (103, libc::SIGKILL as u8)]
    );
}

#[test]
fn a_keeper_that_stands_still_stops_its_clocks_only_inside_a_job() {
    let inside = vec![("BANYAN_ALLOC_ID".into(), "7".into())];
    for (allocation, stopped_at) in [(inside, 599), (Vec::new(), 530)] {
        let mut harness = Harness::with_allocation(allocation);
        harness.send_revision(&mut run_request(1, |_| ()), Some(100));
        harness.run_until(30);
        harness.now += Duration::from_secs(500);
        harness.run_until(stopped_at);
        assert_eq!(
            harness.signals,
            [(stopped_at, SIGCONT), (stopped_at, SIGTERM)]
        );
    }
}

#[test]
fn a_suspended_job_ignores_sigcont_and_its_clock_stands_still() {
    let (mut harness, mut request) = (Harness::new(), request_with_warning(20));
    harness.send_revision(&mut request, Some(100));
    harness.run_until(30);
    request.desired_state.is_suspended = true;
    harness.send_revision(&mut request, Some(100));
    request.desired_state.signals.push((3, SIGCONT.into()));
    harness.send_revision(&mut request, Some(100));
    harness.run_until(530);
    assert!(harness.is_frozen);
    request.desired_state.is_suspended = false;
    harness.send_revision(&mut request, Some(100));
    assert!(!harness.is_frozen);
    harness.run_until(600);
    let expected = [
        (30, SIGSTOP),
        (530, SIGCONT),
        (580, SIGUSR1),
        (600, SIGCONT),
        (600, SIGTERM),
    ];
    assert_eq!(harness.signals, expected);
}

#[test]
fn a_suspended_job_that_is_cancelled_is_thawed_so_that_it_can_end() {
    let (mut harness, mut request) = (Harness::new(), run_request(1, |_| {}));
    request.desired_state.is_suspended = true;
    harness.send_revision(&mut request, None);
    assert!(harness.is_frozen);
    request.desired_state.stop = true;
    harness.send_revision(&mut request, None);
    assert!(!harness.is_frozen);
    assert_eq!(harness.signals.last(), Some(&(0, SIGTERM)));
}

#[test]
fn a_changed_limit_still_counts_from_the_start() {
    for (limit, signals) in [
        (
            Some(200),
            &[
                (180, SIGUSR1),
                (200, SIGCONT),
                (200, SIGTERM),
                (203, SIGKILL),
            ][..],
        ),
        (
            Some(60),
            &[(50, SIGUSR1), (60, SIGCONT), (60, SIGTERM), (63, SIGKILL)],
        ),
        (
            Some(10),
            &[(50, SIGUSR1), (50, SIGCONT), (50, SIGTERM), (53, SIGKILL)],
        ),
        (None, &[]),
    ] {
        let (mut harness, mut run_request) = (Harness::new(), request_with_warning(20));
        harness.send_revision(&mut run_request, Some(100));
        harness.run_until(50);
        harness.send_revision(&mut run_request, limit);
        harness.run_until(1000);
        assert_eq!(harness.signals, signals, "{limit:?}");
    }
}

#[test]
fn a_warning_comes_once_and_not_in_the_first_second() {
    let (mut harness, mut run_request) = (Harness::new(), request_with_warning(60));
    harness.send_revision(&mut run_request, Some(30));
    harness.run_until(10);
    harness.send_revision(&mut run_request, Some(500));
    harness.run_until(500);
    assert_eq!(
        harness.signals,
        [(1, SIGUSR1), (500, SIGCONT), (500, SIGTERM)]
    );
}

#[test]
fn a_core_and_a_gpu_are_free_again_only_when_no_process_is_left() {
    let mut harness = Harness::new();
    let [mut first, mut second, mut third] = [1, 2, 3].map(|job| run_request(job, |_| {}));
    harness.send_revision(&mut first, None);
    harness.handle(Input::Exited(first.attempt, 0, Exit::Code(0)));
    harness.send_revision(&mut second, None);
    harness.handle(Input::CleanedUp(first.attempt, Usage::default()));
    harness.send_revision(&mut third, None);
    let given = harness.spawns.iter().map(|spawn| {
        let task = &spawn.tasks[0];
        let gpus = task
            .environment
            .iter()
            .find(|variable| variable.0 == "CUDA_VISIBLE_DEVICES");
        format!("{:?} {}", task.cpus, gpus.unwrap().1)
    });
    assert_eq!(Vec::from_iter(given), ["[0] 0", "[1] 1", "[0] 0"]);
}

#[test]
fn a_bad_exit_is_repeated_until_the_leader_stops_the_job() {
    let mut request = run_request(1, |spec| spec.process.kill_on_bad_exit = true);
    let mut harness = Harness::new();
    harness.send_revision(&mut request, None);
    harness.finish(&request, Exit::Code(3), Usage::default());
    harness.run_until(2);
    let failures = harness
        .reports
        .iter()
        .filter(|report| matches!(report, ToLeader::Failed(..)));
    assert_eq!((failures.count(), harness.reported_end()), (3, None));
    request.desired_state.stop = true;
    harness.send_revision(&mut request, None);
    assert_eq!(harness.reported_end().unwrap().exit, Some(Exit::Code(3)));
}

/// A successor undoes its predecessor's unfinished write only in the files that it has open.
#[test]
fn a_writer_on_any_node_opens_the_files_of_all_nodes() {
    let mut request = run_request(1, |spec| spec.process.output = Some("/out.%N".into()));
    let share = request.layout.share(0).unwrap();
    let nodes = [0, 1, 2].map(NodeId);
    request.layout = nodes
        .map(|node| NodeShare { node, ..share })
        .into_iter()
        .collect();
    request.nodelist = "n[0-2]".into();
    for writer in nodes {
        let (_, batch) = output_files::OutputFiles::open(&request, Default::default(), writer);
        let paths = Vec::from_iter(batch.writes.iter().map(|(path, _)| path));
        assert_eq!(paths, ["/out.n0", "/out.n1", "/out.n2"], "{writer}");
    }
}

#[test]
fn a_lack_of_memory_is_written_to_the_output_once() {
    let (mut harness, mut request) = (Harness::new(), run_request(1, |_| {}));
    harness.send_revision(&mut request, None);
    (0..2).for_each(|_| harness.handle(Input::OutOfMemory(request.attempt)));
    let lines = harness.reports.iter().flat_map(|report| match report {
        ToLeader::Stream(StreamMessage {
            body: StreamBody::Output(_, segment),
            ..
        }) => &segment.chunks[..],
        _ => &[],
    });
    assert_eq!(
        Vec::from_iter(lines.map(|chunk| chunk.bytes.clone())),
        ["banyan: job 1 was killed: it ran out of memory on n0\n"]
    );
}
