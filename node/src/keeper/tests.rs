//! A [`Keeper`] alone, in virtual time.

use std::sync::Arc;

use banyan_sched::{
    Directive, Exit, JobId, JobSpec, LaunchId, Share, ShareEnd, Trouble, Usage, User, Warning,
};

use super::io::Spawn;
use super::seats::tests::machine;
use super::*;

const KEEPER: KeeperId = KeeperId(7);
const NODE: NodeId = NodeId(0);
const SIGKILL: u8 = 9;
const SIGUSR1: u8 = 10;
const SIGTERM: u8 = 15;

struct Bench {
    keeper: Keeper,
    start: Instant,
    now: Instant,
    spawns: Vec<Spawn>,
    /// Each with its second.
    signals: Vec<(u64, u8)>,
    reports: Vec<ToRoot>,
}

/// One task with one GPU, and three seconds of grace.
fn order(job: u64, edit: impl FnOnce(&mut JobSpec)) -> Order {
    let (job, mut spec) = (JobId(job), JobSpec::default());
    edit(&mut spec);
    let share = Share {
        node: NODE,
        keeper: KEEPER,
        tasks: 1,
        gpus: 1,
    };
    Order {
        attempt: AttemptId { job, number: 1 },
        known_as: AttemptId { job, number: 1 },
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
        memory: Vec::new(),
        nodelist: "n0".into(),
        directive: Directive::default(),
        ahead: None,
        submitted: None,
    }
}

fn warned(seconds: u64) -> Order {
    let ahead = Duration::from_secs(seconds);
    let warning = Warning {
        signal: SIGUSR1,
        ahead,
        spares_children: false,
    };
    order(1, |spec| spec.process.warning = Some(warning))
}

impl Bench {
    fn new() -> Self {
        let now = Instant::now();
        let mut bench = Self {
            keeper: Keeper::new(now, KEEPER, Containment::Affinity),
            start: now,
            now,
            spawns: Vec::new(),
            signals: Vec::new(),
            reports: Vec::new(),
        };
        let site = Site {
            allocation: Vec::new(),
            node: NODE,
            name: "n0".into(),
            socket: "/socket".into(),
            hooks: Default::default(),
            topology: machine(1, 2, 1).into(),
        };
        bench.handle(Input::AgentConnected);
        bench.handle(Input::Agent(frame::encode(&ToKeeper::Attached(site))));
        bench
    }

    fn handle(&mut self, input: Input) {
        self.keeper.handle(self.now, input);
        self.collect();
    }

    fn collect(&mut self) {
        while let Some(output) = self.keeper.poll_output(self.now) {
            match output {
                Output::Spawn(spawn) => self.spawns.push(*spawn),
                Output::Signal(_, it) => self.signals.push(((self.now - self.start).as_secs(), it)),
                Output::Agent(bytes) => {
                    if let Ok(FromKeeper::Send { payload, .. }) = frame::decode(&bytes)
                        && let Ok(Routed::Root(report)) = frame::decode(&payload)
                    {
                        self.reports.push(report);
                    }
                }
                _ => {}
            }
        }
    }

    /// Sends the next revision of `order`, with this limit.
    fn direct(&mut self, order: &mut Order, seconds: Option<u64>) {
        order.directive.revision += 1;
        order.directive.time_limit = seconds.map(Duration::from_secs);
        let message = frame::encode(&ForKeeper::Run(Authority::default(), order.clone().into()));
        self.handle(Input::Agent(frame::encode(&ToKeeper::Deliver(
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

    fn finish(&mut self, order: &Order, exit: Exit, usage: Usage) {
        self.handle(Input::Exited(order.attempt, 0, exit));
        self.handle(Input::Swept(order.attempt, usage));
    }

    fn end(&self) -> Option<&ShareEnd> {
        self.reports.iter().find_map(|report| match report {
            ToRoot::Ended(_, end) => Some(end),
            _ => None,
        })
    }
}

#[test]
fn the_limit_brings_a_warning_and_then_sigterm_and_after_the_grace_sigkill() {
    let (mut bench, mut order) = (Bench::new(), warned(20));
    bench.direct(&mut order, Some(100));
    bench.run_until(104);
    assert_eq!(
        bench.signals,
        [(80, SIGUSR1), (100, SIGTERM), (103, SIGKILL)]
    );
    let usage = Usage {
        cpu_us: 5,
        peak_kib: 6,
    };
    bench.finish(&order, Exit::Signal(SIGKILL), usage);
    let end = bench.end().unwrap();
    assert!(matches!(end.trouble, Some((Trouble::Timeout, _))));
    assert_eq!(end.usage, usage);
}

#[test]
fn a_changed_limit_still_counts_from_the_start() {
    for (limit, signals) in [
        (
            Some(200),
            &[(180, SIGUSR1), (200, SIGTERM), (203, SIGKILL)][..],
        ),
        (Some(60), &[(50, SIGUSR1), (60, SIGTERM), (63, SIGKILL)]),
        (Some(10), &[(50, SIGUSR1), (50, SIGTERM), (53, SIGKILL)]),
        (None, &[]),
    ] {
        let (mut bench, mut order) = (Bench::new(), warned(20));
        bench.direct(&mut order, Some(100));
        bench.run_until(50);
        bench.direct(&mut order, limit);
        bench.run_until(1000);
        assert_eq!(bench.signals, signals, "{limit:?}");
    }
}

#[test]
fn a_warning_comes_once_and_not_in_the_first_second() {
    let (mut bench, mut order) = (Bench::new(), warned(60));
    bench.direct(&mut order, Some(30));
    bench.run_until(10);
    bench.direct(&mut order, Some(500));
    bench.run_until(500);
    assert_eq!(bench.signals, [(1, SIGUSR1), (500, SIGTERM)]);
}

#[test]
fn a_core_and_a_gpu_are_free_again_only_when_no_process_is_left() {
    let mut bench = Bench::new();
    let [mut first, mut second, mut third] = [1, 2, 3].map(|job| order(job, |_| {}));
    bench.direct(&mut first, None);
    bench.handle(Input::Exited(first.attempt, 0, Exit::Code(0)));
    bench.direct(&mut second, None);
    bench.handle(Input::Swept(first.attempt, Usage::default()));
    bench.direct(&mut third, None);
    let given = bench.spawns.iter().map(|spawn| {
        let task = &spawn.tasks[0];
        let gpus = task
            .environment
            .iter()
            .find(|it| it.0 == "CUDA_VISIBLE_DEVICES");
        format!("{:?} {}", task.cpus, gpus.unwrap().1)
    });
    assert_eq!(Vec::from_iter(given), ["[0] 0", "[1] 1", "[0] 0"]);
}

#[test]
fn a_bad_exit_is_repeated_until_the_root_stops_the_job() {
    let mut order = order(1, |spec| spec.process.kill_on_bad_exit = true);
    let mut bench = Bench::new();
    bench.direct(&mut order, None);
    bench.finish(&order, Exit::Code(3), Usage::default());
    bench.run_until(2);
    let failures = bench
        .reports
        .iter()
        .filter(|it| matches!(it, ToRoot::Failed(..)));
    assert_eq!((failures.count(), bench.end()), (3, None));
    order.directive.stop = true;
    bench.direct(&mut order, None);
    assert_eq!(bench.end().unwrap().exit, Some(Exit::Code(3)));
}
