//! The driver of a machine's [`Keeper`].

use std::collections::BTreeMap;
use std::time::Duration;

use banyan_node::core;
use banyan_node::hooks::HookKind;
use banyan_node::keeper::Keeper;
use banyan_node::keeper::io::{FileWrites, Input, Output, Spawn};
use banyan_node::keeper::writer::Writer;
use banyan_sched::{AttemptId, JobId, KeeperId, LaunchId, Memory};
use bstr::ByteSlice;

use super::files::SharedFiles;
use super::hooks::Scripts;
use super::limits::{self, Unread};
use super::process::Process;
use super::tasks::{Owner, Progress, Tasks};
use super::{Ailment, Event, Link, MIB_PER_CORE, Machine, Role, Shared, agent};
use crate::agenda::{self, micros, millis};
use crate::check::{Fault, Launch};
use crate::job::{CORES_VARIABLE, PROGRAM_VARIABLE, TAG_VARIABLE};
use crate::trace::Receiver;
use crate::{Invariant, Node, Program, Verdict};

const BATCH: usize = 64;
const TURN_COST: Duration = micros(20);
/// How long an agent waits before it starts another keeper.
const RESTART_INTERVAL: Duration = millis(500);

pub(crate) enum Work {
    Connected(Link),
    Input(Input),
}

pub(crate) struct KeeperProcess {
    node: Node,
    pub id: KeeperId,
    keeper: Keeper,
    /// The agent's frames that wait for it.
    pub unread: Unread,
    scripts: Scripts,
    pub process: Process<Work>,
    /// The connection that the keeper believes it has.
    link: Option<Link>,
    pub attempts: BTreeMap<AttemptId, Tasks>,
    writers: BTreeMap<AttemptId, Writer<SharedFiles>>,
}

impl Machine {
    /// The agent reaches the keeper, which it starts if there is none.
    pub(super) fn connect_keeper(&mut self, shared: &mut Shared) {
        let (Some(agent), None) = (&mut self.agent, self.link) else {
            return;
        };
        let now = self.clock.read(shared.agenda.now()).instant;
        let keeper = self.keeper.get_or_insert_with(|| {
            let id = KeeperId(self.rng.u64(..));
            Box::new(KeeperProcess {
                node: self.node,
                id,
                unread: Unread::default(),
                keeper: Keeper::new(now, id, Default::default()),
                scripts: Scripts::default(),
                process: Process::new(self.node, Role::Keeper, self.load, self.rng.fork()),
                link: None,
                attempts: BTreeMap::new(),
                writers: BTreeMap::new(),
            })
        });
        let link = Link(self.rng.u64(..));
        self.link = Some(link);
        keeper
            .process
            .push(&mut shared.agenda, Work::Connected(link));
        agent
            .process
            .push(&mut shared.agenda, agent::Work::KeeperConnected(link));
    }

    /// Ends the keeper and its tasks.
    pub fn kill_keeper(&mut self, shared: &mut Shared) {
        let Some(keeper) = self.keeper.take() else {
            return;
        };
        // Even one that holds nothing takes with it the attempts that name it.
        (shared.timeline.faults).begin(shared.agenda.now(), self.node, Fault::KeeperGone);
        shared.ledger.stays.lose(self.node);
        for tasks in keeper.attempts.values() {
            shared.cores.free(
                self.node,
                tasks.running().count() as u32 * tasks.owner.cores,
            );
        }
        if let (Some(agent), Some(_)) = (&mut self.agent, self.link.take()) {
            agent.process.push(
                &mut shared.agenda,
                agent::Work::Input(core::Input::KeeperGone),
            );
            let event = agenda::Event::Machine(self.node, Event::ConnectKeeper);
            shared
                .agenda
                .plan(shared.agenda.now() + RESTART_INTERVAL, event);
        }
    }

    pub(super) fn run_keeper(&mut self, shared: &mut Shared) {
        let time = shared.agenda.now();
        let now = self.clock.read(time).instant;
        let Some(driver) = self.keeper.as_deref_mut() else {
            return;
        };
        if !driver.process.begin_turn(time) {
            return;
        }
        driver.feed(shared, now);
        while let Some(mut output) = driver.keeper.poll_output(now) {
            shared.config.sabotage.spoil_keeper_output(&mut output);
            match output {
                Output::Agent(frame) => {
                    shared
                        .trace
                        .record(time, self.node, Receiver::Agent, &frame);
                    shared.judge(limits::check_keeper_frame(self.node, &frame));
                    if let Some(agent) = self
                        .agent
                        .as_mut()
                        .filter(|_| self.link.is_some() && self.link == driver.link)
                        && agent.unread.admit(&frame)
                    {
                        agent.process.push(
                            &mut shared.agenda,
                            agent::Work::Input(core::Input::Keeper(frame)),
                        );
                    }
                }
                Output::Spawn(spawn) => {
                    let mut tasks = spawn_tasks(shared, self.node, &spawn, &mut self.rng);
                    tasks.is_immortal = self.ailment == Some(Ailment::Unkillable);
                    if tasks.is_immortal {
                        shared.ledger.expect_drain(time, self.node, true);
                    }
                    driver.attempts.insert(spawn.attempt, tasks);
                    shared.judge(driver.check_memory(shared.config.cores));
                }
                Output::Exit => return self.kill_keeper(shared),
                output => driver.obey(shared, output, self.ailment),
            }
        }
        let timeout = driver
            .keeper
            .poll_timeout()
            .map(|deadline| self.clock.fires(deadline));
        let steps = driver
            .attempts
            .values()
            .filter_map(|tasks| tasks.next_step(time));
        let (deadline, busy_until) = (
            steps.chain(timeout).chain(driver.scripts.next_end()).min(),
            driver.process.after(time, TURN_COST),
        );
        driver
            .process
            .end_turn(&mut shared.agenda, busy_until, deadline);
    }
}

fn spawn_tasks(shared: &mut Shared, node: Node, spawn: &Spawn, rng: &mut fastrand::Rng) -> Tasks {
    let variable = |name: &str| {
        spawn
            .environment
            .iter()
            .rfind(|(key, _)| key == name)
            .map(|(_, value)| value)
    };
    let number = |name| variable(name).and_then(|value| value.to_str().ok()?.parse::<usize>().ok());
    let program = variable(PROGRAM_VARIABLE).and_then(|text| Program::from_variable(text));
    let (Some(program), Some(tag), Some(cores)) =
        (program, number(TAG_VARIABLE), number(CORES_VARIABLE))
    else {
        panic!("{} lacks the environment that was submitted", spawn.attempt);
    };
    let ranks: Vec<_> = spawn.tasks.iter().map(|task| task.rank).collect();
    tracing::debug!("starting ranks {ranks:?} of {}", spawn.attempt);
    // An exec holds no core, and has no hooks.
    if shared.config.hook_time.is_some() && cores > 0 {
        shared.judge(shared.ledger.stays.check_start(node, spawn.attempt.job));
    }
    let known = |name| number(name).expect("a task knows its job");
    let attempt = AttemptId {
        job: JobId(known("BANYAN_JOB_ID") as u64),
        number: known("BANYAN_ATTEMPT") as u32,
    };
    let cores = if program.is_missing { 0 } else { cores as u32 };
    let (home, busy) = (shared.homes[tag], u64::from(cores) * ranks.len() as u64);
    let submitted = shared.ledger_of(home).jobs.submission(tag);
    let memory = match submitted.map(|job| job.shape.memory) {
        Some(Memory::PerNode(memory)) if busy > 0 => memory,
        Some(Memory::PerCpu(memory)) => memory * busy,
        _ => MIB_PER_CORE * busy,
    };
    let owner = Owner {
        home,
        memory,
        attempt,
        cores,
    };
    if !program.is_missing {
        let member = number("BANYAN_ARRAY_INDEX");
        let launch = Launch {
            time: shared.agenda.now(),
            node,
            attempt,
            tag,
            member,
            ranks: &ranks,
            nodes: spawn.job.map.nodes(),
        };
        let verdict = shared.ledger_of(owner.home).tasks.start(&launch);
        let taken = shared
            .cores
            .take(node, cores * ranks.len() as u32, shared.config.cores);
        shared.judge(verdict.and(taken));
    }
    let (now, size) = (shared.agenda.now(), spawn.job.map.size());
    Tasks::new(now, (spawn.attempt, owner), program, &ranks, size, rng)
}

impl KeeperProcess {
    fn check_memory(&self, cores: u32) -> Verdict {
        let live = (self.attempts.values()).filter(|tasks| tasks.running().next().is_some());
        let (used, all) = (
            live.map(|tasks| tasks.owner.memory).sum::<u64>(),
            MIB_PER_CORE * u64::from(cores),
        );
        Invariant::NoCoreTwice.require(used <= all, || {
            format!("n{} runs tasks for {used} of {all} MiB", self.node)
        })
    }

    fn feed(&mut self, shared: &mut Shared, now: std::time::Instant) {
        let count = self.process.inbox.len().min(BATCH);
        for work in self.process.inbox.drain(..count) {
            let input = match work {
                Work::Connected(link) => {
                    self.link = Some(link);
                    Input::AgentConnected
                }
                Work::Input(input) => input,
            };
            if let Input::Agent(frame) = &input {
                self.unread.read(frame);
            }
            self.keeper.handle(now, input);
        }
        let mut progress = Progress::default();
        for tasks in self.attempts.values_mut() {
            tasks.advance(shared.agenda.now(), &mut progress);
        }
        for (owner, task, exit, bytes) in progress.ended {
            shared.cores.free(self.node, owner.cores);
            let time = shared.agenda.now();
            shared
                .ledger_of(owner.home)
                .tasks
                .end(time, task, exit, bytes);
        }
        for input in self.scripts.take_ended(shared.agenda.now()) {
            if let Input::HookEnded(id, kind, result) = &input {
                (shared.ledger.stays).end(self.node, *id, *kind, result.is_ok());
            }
            self.keeper.handle(now, input);
        }
        shared
            .config
            .sabotage
            .spoil_task_inputs(&mut progress.inputs);
        for input in progress.inputs {
            self.keeper.handle(now, input);
        }
        if self
            .keeper
            .poll_timeout()
            .is_some_and(|deadline| deadline <= now)
        {
            self.keeper.handle_timeout(now);
        }
    }

    fn obey(&mut self, shared: &mut Shared, output: Output, ailment: Option<Ailment>) {
        let mut with =
            |id, act: &mut dyn FnMut(&mut Tasks)| self.attempts.get_mut(&id).map_or((), act);
        match output {
            Output::RunHook(id, hook) => self.run_hook(shared, id, hook.kind, ailment),
            Output::KillHook(id) => self.scripts.kill(shared.agenda.now(), id),
            Output::CheckDirectory(id, ..) => {
                let result = match ailment {
                    Some(Ailment::Stuck) => return,
                    Some(Ailment::Unmounted) => Err("No such file or directory".into()),
                    _ => Ok(()),
                };
                let input = Input::DirectoryChecked(id, result);
                self.process.inbox.push_back(Work::Input(input));
            }
            Output::Instruct(id, _) => panic!("{id} is no nest"),
            Output::Signal(id, signal) | Output::SignalTasks(id, signal) => {
                with(id, &mut |tasks| tasks.signal(signal))
            }
            Output::Sweep(id) => with(id, &mut Tasks::sweep),
            Output::PauseReading(id) => with(id, &mut |tasks| tasks.is_paused = true),
            Output::ResumeReading(id) => with(id, &mut |tasks| tasks.is_paused = false),
            Output::CloseInput(id) => with(id, &mut Tasks::close_input),
            Output::WriteInput(id, bytes) => with(id, &mut |tasks| {
                shared.judge(
                    tasks
                        .write_input(&bytes)
                        .map_err(|why| Invariant::WholeOutput.broken(why)),
                );
            }),
            Output::WriteFiles(id, writes) => self.write_files(shared, id, writes),
            Output::Release(id) => {
                self.writers.remove(&id);
                let running = self
                    .attempts
                    .remove(&id)
                    .filter(|tasks| !tasks.is_immortal)
                    .and_then(|tasks| tasks.running().next());
                assert!(
                    running.is_none(),
                    "the keeper let go of {running:?}, which still runs"
                );
            }
            Output::Pmi(id, rank, bytes) => with(id, &mut |tasks| {
                let verdict = tasks.write_pmi(rank, &bytes);
                shared.judge(verdict.map_err(|why| Invariant::WholeFence.broken(why)));
            }),
            Output::Resize(..) => unreachable!("no task has a terminal"),
            Output::Pmix(..) => unreachable!("no task uses PMIx"),
            Output::Agent(_) | Output::Spawn(_) | Output::Exit => {
                unreachable!("the machine obeys these")
            }
        }
    }

    fn run_hook(
        &mut self,
        shared: &mut Shared,
        id: LaunchId,
        kind: HookKind,
        ailment: Option<Ailment>,
    ) {
        let now = shared.agenda.now();
        let verdict = shared.ledger.stays.begin(self.node, id, kind);
        shared.judge(verdict);
        let is_sick = [
            Ailment::Failing(kind),
            Ailment::Hanging(kind),
            Ailment::Stuck,
        ];
        if ailment.is_some_and(|it| is_sick.contains(&it)) {
            shared.ledger.expect_drain(now, self.node, true);
        }
        let end = now + shared.config.hook_time.unwrap_or_default();
        self.scripts.start(id, kind, end, ailment);
    }

    fn write_files(&mut self, shared: &mut Shared, id: AttemptId, writes: FileWrites) {
        let writer = self.writers.entry(id).or_default();
        let input = Input::FilesWritten(id, writer.write(&mut shared.files, &writes));
        self.process.inbox.push_back(Work::Input(input));
    }
}
