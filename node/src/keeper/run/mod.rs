//! One attempt on this node, from its order until the log has its end.

mod ahead;
mod flow;
mod limit;
mod signals;

use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use banyan_api::stream::Sink;
use banyan_sched::units::{MAX_DURATION, format_duration};
use banyan_sched::{Directive, Exit, Failure, LaunchId, ShareEnd, Signal, Trouble, Usage};

use self::limit::TimeLimit;
use super::binding::{self, Placement};
use super::files::Files;
use super::io::{Output, SpawnError};
use super::mpi::Mpi;
use super::seats::Holding;
use super::stdin::Stdin;
use super::streams::Streams;
use super::{launch, post};
use crate::nest::Instruction;
use crate::protocol::{Authority, Held, Order, Routed, Site, ToRoot};

const SIGKILL: u8 = 9;
const SIGTERM: u8 = 15;
/// A stopped attempt gives up output that nobody has taken for this long.
const OUTPUT_PATIENCE: Duration = Duration::from_secs(30);
/// A failure is repeated this often. An end is repeated after this, and then ever more slowly, until
/// the whole attempt is over.
const FIRST_REPEAT: Duration = Duration::from_secs(1);
const SLOWEST_REPEAT: Duration = Duration::from_secs(8);

/// A clause quotes users' paths, and many go into one entry of the log.
const MAX_CLAUSE_BYTES: usize = 1024;

enum Phase {
    /// It is granted ahead, and goes back unless it has room by then.
    Waiting(Instant),
    /// It has got that room, and its stay prepares.
    Admitted,
    /// The output files are being opened.
    Opening,
    /// These tasks have not ended.
    Running(BTreeSet<u32>),
    Sweeping,
    /// No process is left, but output is.
    Flushing,
    Ended {
        report_at: Instant,
        pause: Duration,
    },
}

pub struct Run {
    order: Order,
    /// That of the order which began it. Nobody who knew less may end it.
    authority: Authority,
    site: Site,
    /// This node's place in the layout.
    position: u32,
    placement: Placement,
    /// From when the tasks start, if they are offered any.
    mpi: Option<Box<Mpi>>,
    phase: Phase,
    /// Only for one that is granted ahead.
    began: Option<ahead::Began>,
    /// A signal that stops its tasks, if that came before they were started.
    early_stop: Option<u8>,
    end: ShareEnd,
    streams: Streams,
    stdin: Stdin,
    files: Option<Files>,
    /// Why the job must be stopped, and when to tell the root again, until it is.
    failure: Option<(Failure, Instant)>,
    time_limit: TimeLimit,
    kill_at: Option<Instant>,
    give_up_tasks_at: Option<Instant>,
    /// Set once the attempt is stopping.
    give_up_output_at: Option<Instant>,
    /// Whether its epilog has yet to end.
    is_staying: bool,
    is_forgotten: bool,
}

type Outputs = VecDeque<Output>;

/// Keeps both ends, which say what failed and why.
pub fn abridge(mut clause: String) -> String {
    if clause.len() > MAX_CLAUSE_BYTES {
        let tail = clause.ceil_char_boundary(clause.len() - MAX_CLAUSE_BYTES / 2);
        clause.replace_range(
            clause.floor_char_boundary(MAX_CLAUSE_BYTES / 2)..tail,
            "...",
        );
    }
    clause
}

impl Run {
    pub fn new(
        now: Instant,
        authority: Authority,
        order: Order,
        site: Site,
        (position, placement): (u32, Placement),
        is_staying: bool,
    ) -> Self {
        Self {
            authority,
            phase: Phase::Opening,
            began: None,
            early_stop: None,
            end: ShareEnd::default(),
            streams: Streams::new(&order.spec),
            stdin: Stdin::default(),
            files: None,
            failure: None,
            // Files that never open must not hold the cores past the limit.
            time_limit: TimeLimit::new(now, None),
            kill_at: None,
            give_up_output_at: None,
            give_up_tasks_at: None,
            is_staying,
            is_forgotten: false,
            order,
            site,
            position,
            placement,
            mpi: None,
        }
    }

    pub fn begin(&mut self, now: Instant, out: &mut Outputs) {
        let directive = self.order.directive.clone();
        if directive.resume_only {
            let clause = "its tasks were not found after the council's recovery";
            self.end = ShareEnd::troubled(Trouble::NodeLost, clause.into());
            self.phase = Phase::Flushing;
        } else if directive.writer != Some(self.site.node) && !self.is_stopped_by(&directive) {
            self.spawn(now, out);
        }
        self.order.directive = Directive::default();
        self.obey(now, directive, out);
    }

    pub fn launch(&self) -> LaunchId {
        self.order.launch
    }

    /// Its launch, until the stay is over.
    pub fn staying(&self) -> Option<LaunchId> {
        self.is_staying.then_some(self.launch())
    }

    /// The job's nodes, if it has shed some and this is not one of them.
    pub fn resized(&self) -> Option<&String> {
        let directive = &self.order.directive;
        let is_shed = directive.shed.contains(&self.site.node);
        directive.resized.as_ref().filter(|_| !is_shed)
    }

    pub fn has_processes(&self) -> bool {
        !matches!(self.phase, Phase::Flushing | Phase::Ended { .. })
    }

    /// Its cores and GPUs, until no process of it is left.
    pub fn holding(&self) -> Option<&Holding> {
        self.has_processes().then_some(&self.placement.holding)
    }

    pub fn handle_stay_over(&mut self, sickness: Option<String>) {
        self.is_staying = false;
        self.end.sickness = self.end.sickness.take().or(sickness);
    }

    pub fn handle_out_of_memory(&mut self) {
        let node = self.order.name_of(&self.site.name);
        let clause = match self.order.memory_on(self.site.node) {
            Some(mib) => format!(
                "it ran out of memory on {node}, where it had {mib} MiB; ask for more with --mem"
            ),
            None => format!("it ran out of memory on {node}"),
        };
        self.end.trouble = self.end.trouble.take().max(Some((Trouble::Memory, clause)));
    }

    pub fn handle_undying(&mut self) {
        let job = self.order.attempt.job;
        self.end.sickness = Some(format!("processes of job {job} do not die"));
    }

    pub fn held(&self) -> Held {
        Held {
            attempt: self.order.attempt,
            revision: self.order.directive.revision,
            is_alive: self.has_processes(),
        }
    }

    /// Whether nothing is left to hold.
    pub fn is_done(&self) -> bool {
        self.is_forgotten && !self.has_processes() && !self.is_staying
    }

    pub fn unreported_sickness(&self) -> Option<String> {
        let has_reported = matches!(self.phase, Phase::Ended { .. });
        self.end.sickness.clone().filter(|_| !has_reported)
    }

    pub fn direct(&mut self, now: Instant, directive: Directive, out: &mut Outputs) {
        let known = &self.order.directive;
        // A recovery may have lost revisions, and counts on from those that it kept.
        if (directive.resume_only, directive.revision) > (known.resume_only, known.revision) {
            self.obey(now, directive, out);
        }
    }

    fn obey(&mut self, now: Instant, directive: Directive, out: &mut Outputs) {
        let before = std::mem::replace(&mut self.order.directive, directive.clone());
        for &(_, signal) in directive
            .signals
            .iter()
            .filter(|&&(revision, _)| revision > before.revision)
        {
            self.pass_on(now, signal, out);
        }
        match directive.writer {
            None => self.streams.abandon(Sink::File),
            moved if moved != before.writer => self.handle_new_writer(out),
            Some(_) => {}
        }
        match directive.client {
            None => self.streams.abandon(Sink::Client),
            moved if moved != before.client => self.streams.resend(),
            Some(_) => {}
        }
        if self.is_stopped_by(&directive) {
            self.stop(now, out);
        }
        if self.is_nest() && self.is_let_go_by(&directive) && !self.is_let_go_by(&before) {
            self.instruct(Instruction::Quit, out);
        }
    }

    fn is_stopped_by(&self, directive: &Directive) -> bool {
        directive.stop || self.is_let_go_by(directive)
    }

    fn is_let_go_by(&self, directive: &Directive) -> bool {
        directive.is_nest_over || directive.shed.contains(&self.site.node)
    }

    /// Kills what is left, unless `authority` is too old to know of this attempt.
    pub fn forget(&mut self, now: Instant, authority: Option<Authority>, out: &mut Outputs) {
        if authority.is_none_or(|authority| authority >= self.authority) {
            self.is_forgotten = true;
            (self.mpi, self.failure) = (None, None);
            self.streams.abandon_all();
            self.signal(now, SIGKILL, out);
        }
    }

    pub fn resend(&mut self, now: Instant) {
        self.streams.resend();
        self.with_mpi(|mpi, _| mpi.wiring.resend(now));
        self.failure.iter_mut().for_each(|(_, at)| *at = now);
        if let Phase::Ended { report_at, pause } = &mut self.phase {
            (*report_at, *pause) = (now, FIRST_REPEAT);
        }
    }

    pub fn handle_spawn_failed(
        &mut self,
        now: Instant,
        task: u32,
        error: &SpawnError,
        out: &mut Outputs,
    ) {
        let (exit, clause) = launch::explain(&self.order, error);
        let clause = abridge(clause);
        if self.end.trouble.is_none() {
            self.remark(now, task, &clause);
            self.end.trouble = Some((Trouble::Spawn, clause));
        }
        self.handle_exited(now, task, exit, out);
    }

    pub fn handle_exited(&mut self, now: Instant, task: u32, exit: Exit, out: &mut Outputs) {
        let Phase::Running(alive) = &mut self.phase else {
            return;
        };
        self.end.exit = Exit::worse(self.end.exit, Some(exit));
        alive.remove(&task);
        if alive.is_empty() {
            self.phase = Phase::Sweeping;
            out.push_back(Output::Sweep(self.order.attempt));
        }
        self.with_mpi(|mpi, _| mpi.wiring.handle_exited(now, task, exit));
        if self.order.spec.process.kill_on_bad_exit
            && exit != Exit::Code(0)
            && self.failure.is_none()
        {
            let ending = banyan_pmi::describe_exit(task, exit);
            let clause = format!("{ending} on {}, which ends the job", self.site.name);
            self.fail(
                now,
                Failure {
                    exit: Some(exit),
                    clause,
                },
            );
        }
    }

    fn fail(&mut self, now: Instant, Failure { exit, clause }: Failure) {
        if !self.is_stopping() && !self.is_forgotten {
            let clause = abridge(clause);
            self.failure = Some((Failure { exit, clause }, now));
        }
    }

    pub fn handle_swept(&mut self, usage: Usage) {
        if let Phase::Sweeping = self.phase {
            self.end.usage = usage;
            self.streams.finish();
            self.phase = Phase::Flushing;
        }
    }

    pub fn with_mpi(&mut self, act: impl FnOnce(&mut Mpi, &Order)) {
        if let Some(mpi) = &mut self.mpi {
            act(mpi, &self.order);
        }
    }

    pub fn handle_timeout(&mut self, now: Instant, out: &mut Outputs) {
        if matches!(self.phase, Phase::Waiting(until) if until <= now) {
            self.give_back();
        }
        self.streams.handle_timeout(now);
        self.with_mpi(|mpi, _| mpi.wiring.handle_timeout(now));
        let is_due = |at: &mut Instant| *at <= now;
        if let Some(warning) = self.time_limit.poll_warning(now, self.limit()) {
            let (number, spares_children) = (warning.signal, warning.spares_children);
            self.pass_on(
                now,
                Signal {
                    number,
                    spares_children,
                },
                out,
            );
        }
        if let Some(limit) = self.time_limit.poll_end(now, self.limit()) {
            let limit = format_duration(limit);
            self.end.trouble = Some((
                Trouble::Timeout,
                format!("it reached its time limit of {limit}"),
            ));
            self.stop(now, out);
        }
        if self.kill_at.take_if(is_due).is_some() {
            self.signal(now, SIGKILL, out);
        }
        if self.give_up_tasks_at.take_if(is_due).is_some()
            && let Phase::Running(alive) = &self.phase
        {
            for task in alive.clone() {
                self.handle_exited(now, task, Exit::Signal(SIGKILL), out);
            }
            self.handle_undying();
        }
        if self.give_up_output_at.take_if(is_due).is_some() {
            self.streams.abandon_all();
        }
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        let report_at = match self.phase {
            Phase::Waiting(until) => return Some(until),
            Phase::Ended { report_at, .. } => Some(report_at),
            _ => None,
        };
        [
            self.time_limit.poll_timeout(self.limit()),
            self.failure.as_ref().map(|(_, at)| *at),
            self.kill_at,
            self.give_up_tasks_at,
            self.give_up_output_at,
            report_at,
            self.report_start_at(),
            self.streams.poll_timeout(),
            self.mpi.as_ref().and_then(|mpi| mpi.wiring.poll_timeout()),
        ]
        .into_iter()
        .flatten()
        .min()
    }

    /// Sends all that is ready, but for an end that `is_withheld`.
    pub fn flush(&mut self, now: Instant, out: &mut Outputs, is_withheld: impl FnOnce() -> bool) {
        let attempt = self.order.attempt;
        if let Some(failure) = (self.mpi.as_mut()).and_then(|mpi| mpi.flush(now, &self.order, out))
        {
            self.fail(now, failure);
        }
        if let Some((failure, at)) = self.failure.as_mut().filter(|(_, at)| *at <= now) {
            *at = now + FIRST_REPEAT;
            let report = ToRoot::Failed(attempt, failure.clone());
            out.push_back(post(None, false, &Routed::Root(report)));
        }
        self.flush_streams(now, out);
        if matches!(self.phase, Phase::Flushing)
            && self.streams.is_written()
            && !self.is_forgotten
            && !self.is_staying
            // A job that had ended could no longer fail.
            && self.failure.is_none()
            && self.mpi.as_ref().is_none_or(|mpi| !mpi.wiring.is_needed())
&& !(self.order.ahead.is_some() && self.end.trouble.is_none() && is_withheld())
        {
            self.phase = Phase::Ended {
                report_at: now,
                pause: FIRST_REPEAT,
            };
        }
        self.report_start(now, out);
        self.end.started_ago = self.started_ago(now);
        if let Phase::Ended { report_at, pause } = &mut self.phase
            && *report_at <= now
        {
            (*report_at, *pause) = (now + *pause, (*pause * 2).min(SLOWEST_REPEAT));
            out.push_back(post(
                None,
                false,
                &Routed::Root(ToRoot::Ended(attempt, self.end.clone())),
            ));
        }
    }

    fn spawn(&mut self, now: Instant, out: &mut Outputs) {
        self.order.restore_command();
        let spawn = launch::spawn(&self.order, &self.site, self.position, &self.placement);
        self.time_limit = TimeLimit::new(now, self.order.spec.process.warning);
        for task in &spawn.tasks {
            if let Some(complaint) = self.placement.complaint.take() {
                self.remark(now, task.rank, &complaint);
            }
            if self.order.spec.process.shows_binding {
                self.remark(now, task.rank, &binding::describe(task.rank, &task.cpus));
            }
        }
        self.phase = Phase::Running(spawn.tasks.iter().map(|task| task.rank).collect());
        self.mpi = (spawn.mpi != banyan_sched::Mpi::None)
            .then(|| Box::new(Mpi::new(spawn.job.clone(), spawn.tasks.len())));
        out.push_back(Output::Spawn(Box::new(spawn)));
        if let Some(signal) = self.early_stop.take() {
            self.signal(now, signal, out);
        }
    }

    /// The time limit, while it has tasks to end.
    fn limit(&self) -> Option<Duration> {
        let has_tasks = matches!(self.phase, Phase::Opening | Phase::Running(_));
        self.order.directive.time_limit.filter(|_| has_tasks)
    }

    fn is_stopping(&self) -> bool {
        self.give_up_output_at.is_some()
    }

    fn stop(&mut self, now: Instant, out: &mut Outputs) {
        if self.is_stopping() {
            return;
        }
        let kill_at = now + self.order.kill_grace.min(MAX_DURATION);
        (self.give_up_output_at, self.failure) = (Some(kill_at + OUTPUT_PATIENCE), None);
        self.with_mpi(|mpi, _| mpi.wiring.stop());
        if let Phase::Waiting(_) | Phase::Admitted | Phase::Opening = self.phase {
            self.phase = Phase::Flushing;
        }
        match self.is_nest() {
            true => self.instruct(Instruction::Stop, out),
            false => self.signal(now, SIGTERM, out),
        }
        self.kill_at = Some(kill_at);
    }
}
