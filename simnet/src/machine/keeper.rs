//! The simulated driver of a machine's [`Keeper`]. It runs the keeper's tasks, hooks and file writes, and
//! reports them to the checker.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use banyan_keeper::Keeper;
use banyan_keeper::io::{FileWrites, Input, Output, Spawn};
use banyan_keeper::writer::Writer;
use banyan_protocol::hooks::HookKind;
use banyan_protocol::subinstance::{ControlMessage, PRIMARY_ID};
use banyan_sched::{AttemptId, JobId, KeeperId, LaunchId, Memory, value_of};
use bstr::ByteSlice;

use super::agent::AgentWork;
use super::files::SharedFiles;
use super::hooks::RunningHooks;
use super::limits::{self, QueuedBytes};
use super::process::Process;
use super::tasks::{AttemptTasks, JobOrigin, SIGCONT, SIGSTOP, TaskProgress};
use super::{Event, KeeperConnectionId, MIB_PER_CORE, Machine, NodeFault, ProcessKind, Shared};
use crate::check::{Fault, StartedTasks};
use crate::event_queue::{EventQueue, micros, millis};
use crate::job::{
    CORES_VARIABLE, JOBS_PER_SHARED_CORE, PROGRAM_VARIABLE, SHARED_PARTITION, TAG_VARIABLE,
};
use crate::trace::Destination;
use crate::{Invariant, Node, Program, SimResult};

const SIGTERM: u8 = 15;

const MAX_INPUTS_PER_TURN: usize = 64;
const TURN_COST: Duration = micros(20);
/// How long after its keeper has gone an agent starts another one.
const RESTART_INTERVAL: Duration = millis(500);

/// An item in a keeper's inbox.
pub(crate) enum KeeperWork {
    Connected(KeeperConnectionId),
    Input(Input),
}

/// A running keeper and the state of its driver.
pub(crate) struct KeeperProcess {
    node: Node,
    pub id: KeeperId,
    keeper: Keeper,
    /// The size of the agent's frames that wait in this keeper's inbox.
    pub queued_bytes: QueuedBytes,
    hooks: RunningHooks,
    pub process: Process<KeeperWork>,
    /// The agent connection that the keeper was last told of. The machine may already have a newer one.
    agent_connection: Option<KeeperConnectionId>,
    pub attempts: BTreeMap<AttemptId, AttemptTasks>,
    /// The cores of the tasks that the keeper has given up on.
    unkillable_cores: f64,
    writers: BTreeMap<AttemptId, Writer<SharedFiles>>,
}

impl Machine {
    /// Connects the agent to the keeper, and first starts a keeper if none is running.
    pub(super) fn connect_keeper(&mut self, shared: &mut Shared) {
        let (Some(agent), None) = (&mut self.agent, self.keeper_connection) else {
            return;
        };
        let now = self.clock.read(shared.now()).instant;
        let keeper = self.keeper.get_or_insert_with(|| {
            let id = KeeperId(self.rng.u64(..));
            Box::new(KeeperProcess {
                node: self.node,
                id,
                queued_bytes: QueuedBytes::default(),
                keeper: Keeper::new(now, id, Default::default()),
                hooks: RunningHooks::default(),
                process: Process::new(self.node, ProcessKind::Keeper, self.load, self.rng.fork()),
                agent_connection: None,
                attempts: BTreeMap::new(),
                unkillable_cores: 0.0,
                writers: BTreeMap::new(),
            })
        });
        let id = KeeperConnectionId(self.rng.u64(..));
        self.keeper_connection = Some(id);
        let events = &mut shared.events;
        keeper.process.push(events, KeeperWork::Connected(id));
        agent.process.push(events, AgentWork::KeeperConnected(id));
    }

    /// Kills the keeper and its tasks.
    pub fn kill_keeper(&mut self, shared: &mut Shared) {
        let Some(keeper) = self.keeper.take() else {
            return;
        };
        shared.record_fault(self.node, Fault::KeeperFrozen, false);
        // Even an idle keeper's death is a fault, because run requests name the keeper's id, and every
        // attempt that names the dead keeper is lost.
        shared.record_fault(self.node, Fault::KeeperGone, true);
        shared.checker.hooks.forget_node(self.node);
        for &id in keeper.attempts.keys() {
            shared.checker.accounting.runs.set_busy(self.node, id, 0);
        }
        if let (Some(agent), Some(_)) = (&mut self.agent, self.keeper_connection.take()) {
            let (now, events) = (shared.now(), &mut shared.events);
            agent.send(events, banyan_agent::Input::KeeperGone);
            events.schedule_machine(now + RESTART_INTERVAL, self.node, Event::ConnectKeeper);
        }
    }

    pub(super) fn run_keeper(&mut self, shared: &mut Shared) {
        let time = shared.now();
        let now = self.clock.read(time).instant;
        let Some(driver) = self.keeper.as_deref_mut() else {
            return;
        };
        if !driver.process.begin_turn(time) {
            return;
        }
        driver.handle_inputs(shared, now);
        while let Some(mut output) = driver.keeper.poll_output(now) {
            shared.config.sabotage.apply_to_keeper_output(&mut output);
            match output {
                Output::Agent(frame) => {
                    let trace = &mut shared.trace;
                    trace.record(time, self.node, Destination::Agent, &frame);
                    shared.record_result(limits::check_keeper_frame(self.node, &frame));
                    if let (Some(agent), Some(connection)) =
                        (&mut self.agent, self.keeper_connection)
                        && driver.agent_connection == Some(connection)
                        && agent.queued_bytes.try_enqueue(&frame)
                    {
                        agent.send(&mut shared.events, banyan_agent::Input::Keeper(frame));
                    }
                }
                Output::Spawn(spawn) => {
                    let mut tasks = spawn_tasks(shared, self.node, &spawn, &mut self.rng);
                    tasks.is_unkillable = self.node_fault == Some(NodeFault::UnkillableTasks);
                    if tasks.is_unkillable {
                        shared.checker.expect_drain(time, self.node, true);
                        (shared.checker.accounting.runs).abandon(self.node, spawn.attempt);
                    }
                    if shared.config.checks_accounting {
                        let runs = &mut shared.checker.accounting.runs;
                        let result = runs.spawn(time, self.node, spawn.attempt, tasks.busy_cores());
                        shared.record_result(result);
                    }
                    driver.attempts.insert(spawn.attempt, tasks);
                    shared.record_result(driver.check_memory(shared.config.cores));
                }
                Output::Exit => return self.kill_keeper(shared),
                output => driver.apply_output(shared, output, self.node_fault),
            }
        }
        shared.record_result(
            driver
                .check_cores(shared.config.cores)
                .and_then(|()| driver.check_owners()),
        );
        let timeout = driver.keeper.poll_timeout();
        let timeout = timeout.map(|deadline| self.clock.fire_time(deadline));
        let attempts = driver.attempts.values();
        let steps = attempts.filter_map(|tasks| tasks.next_step(time));
        let deadline = steps.chain(timeout).chain(driver.hooks.next_end()).min();
        let done = driver.process.finish_time(time, TURN_COST);
        driver.process.end_turn(&mut shared.events, done, deadline);
    }
}

/// Creates an attempt's tasks from the `SIM_*` variables of its environment, and tells the checker.
fn spawn_tasks(
    shared: &mut Shared,
    node: Node,
    spawn: &Spawn,
    rng: &mut fastrand::Rng,
) -> AttemptTasks {
    let variable = |name: &str| value_of(&spawn.environment, name);
    let number = |name| variable(name).and_then(|value| value.to_str().ok()?.parse::<usize>().ok());
    let program = variable(PROGRAM_VARIABLE).and_then(|text| Program::from_variable(text));
    let (Some(program), Some(tag), Some(cores)) =
        (program, number(TAG_VARIABLE), number(CORES_VARIABLE))
    else {
        panic!("{} lacks the environment that was submitted", spawn.attempt);
    };
    // A secondary of a group runs until it is told to quit, and has no status or output of its own.
    let is_secondary = variable(PRIMARY_ID).is_some();
    let program = if is_secondary {
        Program::lasting(Duration::from_secs(86_400), 0)
    } else {
        program
    };
    let ranks: Vec<_> = spawn.tasks.iter().map(|task| task.rank).collect();
    tracing::debug!("starting ranks {ranks:?} of {}", spawn.attempt);
    // An exec holds no core, and has no hooks.
    if shared.config.hook_time.is_some() && cores > 0 {
        shared.record_result(shared.checker.hooks.check_start(node, spawn.attempt.job));
    }
    let known = |name| number(name).expect("a task knows its job");
    let attempt = AttemptId {
        job: JobId(known("BANYAN_JOB_ID") as u64),
        number: known("BANYAN_ATTEMPT") as u32,
    };
    let cores_per_task = if program.is_missing { 0 } else { cores as u32 };
    let instance = shared.command_instances[tag];
    let busy_cores = u64::from(cores_per_task) * ranks.len() as u64;
    let submitted = shared.checker_of(instance).jobs.submission(tag);
    let memory = match submitted.map(|job| job.request.memory) {
        Some(Memory::PerNode(memory)) if busy_cores > 0 => memory,
        Some(Memory::PerCpu(memory)) => memory * busy_cores,
        _ => MIB_PER_CORE * busy_cores,
    };
    let is_for_user = submitted.is_some_and(|job| job.request.refinements.owner.is_some());
    let is_shared = submitted.is_some_and(|job| job.partition == Some(SHARED_PARTITION));
    let origin = JobOrigin {
        jobs_per_core: if is_shared { JOBS_PER_SHARED_CORE } else { 1 },
        instance,
        owner: is_for_user.then_some(spawn.user.uid),
        memory,
        attempt,
        cores_per_task,
    };
    if !program.is_missing && !is_secondary {
        let started = StartedTasks {
            time: shared.now(),
            node,
            attempt,
            tag,
            array_index: number("BANYAN_ARRAY_INDEX"),
            ranks: &ranks,
            node_count: spawn.pmi_job.rank_map.nodes(),
        };
        let result = shared.checker_of(instance).tasks.start(&started);
        shared.record_result(result);
    }
    AttemptTasks::new(shared.now(), spawn, origin, program, rng)
}

impl KeeperProcess {
    pub fn send(&mut self, events: &mut EventQueue, input: Input) {
        self.process.push(events, KeeperWork::Input(input));
    }

    /// Fails if tasks compute on more cores than the machine has.
    fn check_cores(&self, capacity: u32) -> SimResult {
        let used = self
            .attempts
            .values()
            .map(AttemptTasks::used_cores)
            .sum::<f64>()
            + self.unkillable_cores;
        Invariant::NoCoreTwice.require(used <= f64::from(capacity), || {
            format!("n{} runs tasks for {used} of {capacity} cores", self.node)
        })
    }

    /// Fails if the running tasks have together asked for more memory than the machine has.
    fn check_memory(&self, cores: u32) -> SimResult {
        let attempts = self.attempts.values();
        let live = attempts.filter(|tasks| tasks.running().next().is_some());
        let used = live.map(|tasks| tasks.origin.memory).sum::<u64>();
        let capacity = MIB_PER_CORE * u64::from(cores);
        Invariant::NoCoreTwice.require(used <= capacity, || {
            format!("n{} runs tasks for {used} of {capacity} MiB", self.node)
        })
    }

    /// Fails if a job with `--exclusive=user` runs beside any job that is not of the same kind and user.
    fn check_owners(&self) -> SimResult {
        // An exec holds no core, and may run anywhere. A suspended job does not run.
        let jobs = self
            .attempts
            .values()
            .filter(|tasks| tasks.used_cores() > 0.0);
        let owners = BTreeSet::from_iter(jobs.map(|tasks| tasks.origin.owner));
        Invariant::OneUser.require(owners.len() <= 1, || {
            format!("n{} runs jobs of the owners {owners:?}", self.node)
        })
    }

    fn handle_inputs(&mut self, shared: &mut Shared, now: std::time::Instant) {
        let count = self.process.inbox.len().min(MAX_INPUTS_PER_TURN);
        for work in self.process.inbox.drain(..count) {
            let input = match work {
                KeeperWork::Connected(id) => {
                    self.agent_connection = Some(id);
                    Input::AgentConnected
                }
                KeeperWork::Input(input) => input,
            };
            if let Input::Agent(frame) = &input {
                self.queued_bytes.dequeue(frame);
            }
            self.keeper.handle(now, input);
        }
        let (time, mut progress) = (shared.now(), TaskProgress::default());
        let runs = &mut shared.checker.accounting.runs;
        for (&id, tasks) in &mut self.attempts {
            tasks.advance(time, &mut progress);
            if shared.config.checks_accounting {
                runs.set_busy(self.node, id, tasks.busy_cores());
            }
        }
        for input in &progress.inputs {
            if let Input::CleanedUp(id, _) = input {
                runs.clean_up(time, self.node, *id);
            }
        }
        for (origin, task, exit, bytes) in progress.ended {
            let checker = shared.checker_of(origin.instance);
            checker.tasks.end(time, task, exit, bytes);
        }
        for input in self.hooks.take_ended(time) {
            if let Input::HookEnded(id, kind, result) = &input {
                let hooks = &mut shared.checker.hooks;
                hooks.end(self.node, *id, *kind, result.is_ok());
                if *kind == HookKind::Epilog {
                    (shared.checker.accounting.runs).end_epilog(time, self.node, id.job);
                }
            }
            self.keeper.handle(now, input);
        }
        let sabotage = shared.config.sabotage;
        sabotage.apply_to_task_inputs(&mut progress.inputs);
        for input in progress.inputs {
            self.keeper.handle(now, input);
        }
        let deadline = self.keeper.poll_timeout();
        if deadline.is_some_and(|deadline| deadline <= now) {
            self.keeper.handle_timeout(now);
        }
    }

    fn apply_output(&mut self, shared: &mut Shared, output: Output, fault: Option<NodeFault>) {
        let now = shared.now();
        let mut with_tasks =
            |id, act: &mut dyn FnMut(&mut AttemptTasks)| self.attempts.get_mut(&id).map_or((), act);
        match output {
            Output::RunHook(id, hook) => self.run_hook(shared, id, hook.kind, fault),
            Output::KillHook(id) => self.hooks.kill(shared.now(), id),
            Output::CheckDirectory(id, ..) => {
                let result = match fault {
                    Some(NodeFault::HungFileSystem) => return,
                    Some(NodeFault::MissingDirectories) => Err("No such file or directory".into()),
                    _ => Ok(()),
                };
                let input = Input::DirectoryChecked(id, result);
                self.process.inbox.push_back(KeeperWork::Input(input));
            }
            Output::InstructSubinstance(id, message) => {
                let signal = match message {
                    ControlMessage::SignalJobs(signal)
                    | ControlMessage::SignalCommand(signal)
                    | ControlMessage::SignalCommandTree(signal) => signal,
                    ControlMessage::Stop | ControlMessage::Quit => SIGTERM,
                };
                with_tasks(id, &mut |tasks| tasks.signal(now, signal))
            }
            Output::Signal(id, signal)
            | Output::SignalTasks(id, signal)
            | Output::SignalRanks(id, signal) => {
                if matches!(signal, SIGSTOP | SIGCONT) {
                    (shared.checker.accounting.runs).set_stopped(
                        now,
                        self.node,
                        id,
                        signal == SIGSTOP,
                    );
                }
                with_tasks(id, &mut |tasks| tasks.signal(now, signal))
            }
            // Simulated machines have no cgroups.
            Output::Freeze(..) => {}
            Output::Cleanup(id) => {
                shared.checker.accounting.runs.end_tasks(now, self.node, id);
                with_tasks(id, &mut |tasks| shared.record_result(tasks.clean_up()))
            }
            Output::Measure(id) => {
                let input = Input::Measured(id, Default::default());
                self.process.inbox.push_back(KeeperWork::Input(input));
            }
            Output::ReadClock(id) => {
                let input = Input::LocalTime(id, "2027-01-01T00:00:00".into());
                self.process.inbox.push_back(KeeperWork::Input(input));
            }
            Output::PauseReading(id) => with_tasks(id, &mut |tasks| tasks.is_paused = true),
            Output::ResumeReading(id) => with_tasks(id, &mut |tasks| tasks.is_paused = false),
            Output::CloseStdin(id) => with_tasks(id, &mut |tasks| tasks.input_has_ended = true),
            Output::WriteStdin(id, bytes) => with_tasks(id, &mut |tasks| {
                shared.record_result(tasks.write_input(&bytes));
            }),
            Output::WriteFiles(id, writes) => self.write_files(shared, id, writes),
            // No simulated file is a FIFO.
            Output::StopAwaitingReaders(_) => {}
            Output::FreeAttempt(id) => {
                self.writers.remove(&id);
                let freed = self.attempts.remove(&id);
                self.unkillable_cores += freed.as_ref().map_or(0.0, AttemptTasks::used_cores);
                let killable = freed.filter(|tasks| !tasks.is_unkillable);
                if let Some(task) = killable.and_then(|tasks| tasks.running().next()) {
                    panic!("the keeper has freed {task:?}, which still runs");
                }
            }
            Output::Pmi(id, rank, bytes) => with_tasks(id, &mut |tasks| {
                let result = tasks.write_pmi(now, rank, &bytes);
                shared.record_result(result.map_err(|why| Invariant::WholeFence.violation(why)));
            }),
            Output::ResizeTerminal(..) => unreachable!("no task has a terminal"),
            Output::Pmix(id, message) => with_tasks(id, &mut |tasks| {
                let result = tasks.write_pmix(message.clone());
                shared.record_result(result.map_err(|why| Invariant::WholeFence.violation(why)));
            }),
            Output::StartHelper(spawn) => {
                with_tasks(spawn.attempt, &mut AttemptTasks::start_helper)
            }
            Output::Agent(_) | Output::Spawn(_) | Output::Exit => {
                unreachable!("`run_keeper` carries these out")
            }
        }
    }

    fn run_hook(
        &mut self,
        shared: &mut Shared,
        id: LaunchId,
        kind: HookKind,
        fault: Option<NodeFault>,
    ) {
        let now = shared.now();
        let result = shared.checker.hooks.begin(self.node, id, kind);
        shared.record_result(result);
        let draining_faults = [
            NodeFault::FailingHook(kind),
            NodeFault::HangingHook(kind),
            NodeFault::HungFileSystem,
        ];
        if fault.is_some_and(|fault| draining_faults.contains(&fault)) {
            shared.checker.expect_drain(now, self.node, true);
        }
        let end = now + shared.config.hook_time.unwrap_or_default();
        self.hooks.start(id, kind, end, fault);
    }

    fn write_files(&mut self, shared: &mut Shared, id: AttemptId, writes: FileWrites) {
        if shared.config.checks_accounting {
            let now = shared.now();
            shared.checker.accounting.runs.begin(now, self.node, id);
        }
        let writer = self.writers.entry(id).or_default();
        let input = Input::FilesWritten(id, writer.write(&mut shared.files, &writes));
        self.process.inbox.push_back(KeeperWork::Input(input));
    }
}
