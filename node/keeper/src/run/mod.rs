//! One attempt on this node, from its first run request until the leader tells the keeper to forget it.

mod mpi;
mod notices;
mod prefill;
mod reader_wait;
mod signals;
mod stdio;
mod suspension;
mod time_limit;

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use banyan_api::stream::Sink;
use banyan_pmi::describe_exit;
use banyan_pmi::helper::HELPER_RANK;
use banyan_protocol::subinstance::ControlMessage;
use banyan_protocol::task_exit::TaskExit;
use banyan_protocol::{AttemptStatus, FencingToken, NodeContext, RunRequest, ToLeader};
use banyan_sched::units::{MAX_DURATION, format_duration};
use banyan_sched::{
    DesiredState, EndCause, Exit, GroupRole, JobKind, LaunchId, MpiFailure, NodeShare, Role,
    ShareEnd, Signal, Usage, worse_end,
};

use self::reader_wait::ReaderWait;
use self::time_limit::TimeLimit;
use crate::binding::{self, NodeBinding};
use crate::core_slots::{Assignment, ResourcesInUse};
use crate::io::{Output, SpawnError};
use crate::mpi::MpiBridge;
use crate::output_files::OutputFiles;
use crate::stdin::StdinReceiver;
use crate::streams::OutputStreams;
use crate::{Outputs, send_to_leader, spawn_plan};

const SIGKILL: u8 = 9;
const SIGTERM: u8 = 15;
const SIGCONT: u8 = libc::SIGCONT as u8;
/// A stopped attempt discards its remaining output once no sink has confirmed a write for this long, counted
/// at the earliest from when SIGKILL is due.
const OUTPUT_TIMEOUT: Duration = Duration::from_secs(30);
/// The interval at which a run repeats the report of its start, of an MPI failure or of a bad exit. For the
/// report of the run's end, the interval starts at this value and doubles up to [`MAX_RESEND_INTERVAL`],
/// until the run is forgotten.
const MIN_RESEND_INTERVAL: Duration = Duration::from_secs(1);
const MAX_RESEND_INTERVAL: Duration = Duration::from_secs(8);

/// The longest error message in a report. Messages quote users' paths, and one log entry carries many
/// messages.
const MAX_MESSAGE_BYTES: usize = 1024;

enum RunPhase {
    /// A prefilled run waits for capacity. The run is retracted if it is still waiting at this time.
    Waiting(Instant),
    /// A prefilled run has its capacity, and waits for its node allocation to be prepared.
    Admitted,
    /// The output files are being opened.
    OpeningFiles,
    /// The tasks of these ranks have not ended.
    Running(BTreeSet<u32>),
    /// All tasks have ended, and the driver is killing any processes that they left.
    CleaningUp,
    /// No process is left. The end is not reported yet, as output or the epilog may be outstanding.
    FlushingOutput,
    /// The end is reported to the leader, again and again until the run is forgotten.
    Ended(Resend),
}

/// When the end of a run is next reported, and the interval that follows that report.
struct Resend {
    at: Instant,
    interval: Duration,
}

impl Resend {
    fn starting(at: Instant) -> Self {
        let interval = MIN_RESEND_INTERVAL;
        Self { at, interval }
    }
}

/// This node's part of one attempt: its tasks, their input and output, and how they ended.
///
/// The keeper calls [`Self::bind`] and [`Self::begin`], or [`Self::wait_for_capacity`] for a prefilled run.
/// It calls [`Self::flush`] after any change, and drops the run once [`Self::is_done`].
pub struct Run {
    pub request: RunRequest,
    /// Fencing token of the request that started this run. A request with an older token cannot make the
    /// keeper forget it.
    token: FencingToken,
    context: NodeContext,
    /// This node's position in the layout.
    position: u32,
    binding: NodeBinding,
    /// Set when the tasks start, if they are offered a PMI interface.
    mpi: Option<Box<MpiBridge>>,
    phase: RunPhase,
    /// When the run got its resources. `None` if it is still waiting for them, or only continues an attempt.
    began_at: Option<Instant>,
    /// Set only for a prefilled run that has begun.
    prefill_start: Option<prefill::PrefillStart>,
    /// A suspending signal, such as SIGSTOP, that came before the tasks started. They get it as they start.
    pending_stop_signal: Option<u8>,
    /// Since when the run has been suspended, while it is.
    suspended_at: Option<Instant>,
    /// The report of the end, which is filled in as the run goes on.
    end: ShareEnd,
    pub streams: OutputStreams,
    pub stdin: StdinReceiver,
    notices: Option<notices::NoticeWriter>,
    /// Set if this node writes the job's output files.
    files: Option<OutputFiles>,
    /// Why the job must be stopped, and when next to tell the leader. Cleared once the job is stopped.
    failure: Option<(MpiFailure, Instant)>,
    time_limit: TimeLimit,
    reader_wait: ReaderWait,
    /// When SIGKILL is sent, which is `kill_grace` after the stop.
    kill_at: Option<Instant>,
    /// When tasks that have survived SIGKILL are counted as ended.
    give_up_tasks_at: Option<Instant>,
    /// When unwritten output is discarded. Set once the attempt is stopping.
    give_up_output_at: Option<Instant>,
    /// Whether the run has a node allocation whose epilog has yet to end.
    has_allocation: bool,
    is_out_of_memory: bool,
    is_forgotten: bool,
}

/// Cuts the middle out of a message longer than [`MAX_MESSAGE_BYTES`]. The start and end are kept, as they
/// say what failed and why.
pub fn truncate_middle(mut message: String) -> String {
    if message.len() > MAX_MESSAGE_BYTES {
        let tail = message.ceil_char_boundary(message.len() - MAX_MESSAGE_BYTES / 2);
        let head = message.floor_char_boundary(MAX_MESSAGE_BYTES / 2);
        message.replace_range(head..tail, "...");
    }
    message
}

impl Run {
    pub fn new(
        now: Instant,
        token: FencingToken,
        request: RunRequest,
        context: NodeContext,
        has_allocation: bool,
    ) -> Self {
        Self {
            token,
            phase: RunPhase::OpeningFiles,
            began_at: None,
            prefill_start: None,
            pending_stop_signal: None,
            suspended_at: None,
            end: ShareEnd::default(),
            streams: OutputStreams::new(&request.spec),
            stdin: StdinReceiver::default(),
            notices: None,
            files: None,
            failure: None,
            // The clock runs from now, so that a run whose output files never open cannot keep its cores past
            // the time limit. The clock restarts when the tasks start.
            time_limit: TimeLimit::new(now, None),
            reader_wait: ReaderWait::None,
            kill_at: None,
            give_up_output_at: None,
            give_up_tasks_at: None,
            has_allocation,
            is_out_of_memory: false,
            is_forgotten: false,
            request,
            context,
            position: 0,
            binding: NodeBinding::default(),
            mpi: None,
        }
    }

    /// Assigns cores and GPUs to this node's `share`, which is at `position` in the layout.
    pub fn bind(&mut self, position: u32, share: NodeShare, in_use: &ResourcesInUse) {
        let topology = &self.context.topology;
        let shared_gpu = self
            .request
            .shared_gpus
            .iter()
            .find(|(_, nodes)| nodes.contains(share.node));
        self.binding = binding::bind_tasks(
            &self.request.spec,
            share,
            shared_gpu.map(|&(key, _)| key),
            topology,
            in_use,
        );
        self.position = position;
    }

    /// Starts the tasks and applies the first desired state. On the node that writes the output files, the
    /// tasks start only once the files are open.
    pub fn begin(&mut self, now: Instant, out: &mut Outputs) {
        let desired_state = self.request.desired_state.clone();
        self.began_at = Some(now).filter(|_| !desired_state.resume_only);
        if desired_state.resume_only {
            let message = "its tasks were not found after the council's recovery";
            self.end = ShareEnd::with_cause(EndCause::NodeLost, message.into());
            self.phase = RunPhase::FlushingOutput;
        } else if desired_state.writer != Some(self.context.node)
            && !self.is_stopped_by(&desired_state)
        {
            self.spawn(now, out);
        }
        self.request.desired_state = DesiredState::default();
        self.apply(now, desired_state, out);
    }

    /// The id of the run's node allocation, until that allocation has ended.
    pub fn allocation_id(&self) -> Option<LaunchId> {
        self.has_allocation.then_some(self.request.launch)
    }

    /// The job's remaining nodes, if the job has been resized and this node remains in it.
    pub fn resized_nodelist(&self) -> Option<&String> {
        let desired_state = &self.request.desired_state;
        let is_removed = desired_state.removed.contains(&self.context.node);
        desired_state.resized.as_ref().filter(|_| !is_removed)
    }

    /// Whether the run has processes, or may yet start some.
    pub fn has_processes(&self) -> bool {
        !matches!(self.phase, RunPhase::FlushingOutput | RunPhase::Ended(_))
    }

    /// The run's cores and GPUs, which it keeps until no process is left.
    pub fn assignment(&self) -> Option<&Assignment> {
        self.has_processes().then_some(&self.binding.assignment)
    }

    pub fn handle_allocation_ended(&mut self, drain_reason: Option<String>) {
        self.has_allocation = false;
        self.end.drain_reason = self.end.drain_reason.take().or(drain_reason);
    }

    pub fn handle_out_of_memory(&mut self) {
        let node = self.request.origin_node_name(&self.context.name);
        let message = match self.request.memory_on(self.context.node) {
            Some(mib) => format!(
                "it ran out of memory on {node}, where it had {mib} MiB; ask for more with --mem"
            ),
            None => format!("it ran out of memory on {node}"),
        };
        // The driver reports the kill once for each task.
        if !std::mem::replace(&mut self.is_out_of_memory, true) {
            self.announce_out_of_memory(&message);
        }
        self.record_end_cause(EndCause::Memory, message);
    }

    /// Of several causes, the one that [`EndCause`] ranks highest is reported.
    fn record_end_cause(&mut self, cause: EndCause, message: String) {
        let earlier = self.end.end_cause.take();
        self.end.end_cause = Some(worse_end(earlier, (cause, message.into())));
    }

    pub fn handle_unkillable(&mut self) {
        let job = self.request.attempt.job;
        self.end.drain_reason = Some(format!("processes of job {job} do not die"));
    }

    pub fn inventory_entry(&self) -> AttemptStatus {
        AttemptStatus {
            attempt: self.request.attempt,
            revision: self.request.desired_state.revision,
            is_alive: self.has_processes(),
        }
    }

    /// Whether the keeper can drop this run.
    pub fn is_done(&self) -> bool {
        self.is_forgotten && !self.has_processes() && !self.has_allocation
    }

    /// The reason to drain the node, unless a report of the end has carried it.
    pub fn unreported_drain_reason(&self) -> Option<String> {
        let has_reported = matches!(self.phase, RunPhase::Ended(_));
        self.end.drain_reason.clone().filter(|_| !has_reported)
    }

    pub fn apply_if_newer(&mut self, now: Instant, desired_state: DesiredState, out: &mut Outputs) {
        let current = &self.request.desired_state;
        // A forced recovery may lose revisions, and numbering then continues from the last revision that
        // survived. So a state with `resume_only`, which a recovery sets, is newer than any state without it.
        if (desired_state.resume_only, desired_state.revision)
            > (current.resume_only, current.revision)
        {
            self.apply(now, desired_state, out);
        }
    }

    fn apply(&mut self, now: Instant, desired_state: DesiredState, out: &mut Outputs) {
        let before = std::mem::replace(&mut self.request.desired_state, desired_state.clone());
        for &(revision, signal) in &desired_state.signals {
            if revision > before.revision {
                self.forward_signal(now, signal, out);
            }
        }
        match desired_state.writer {
            None => self.streams.abandon(Sink::File),
            writer if writer != before.writer => self.handle_new_writer(out),
            Some(_) => {}
        }
        match desired_state.client {
            None => self.streams.abandon(Sink::Client),
            client if client != before.client => self.streams.resend(),
            Some(_) => {}
        }
        // On a node that is itself removed, the tasks are about to be stopped.
        if !self.is_stopped_by(&desired_state) {
            for &node in desired_state.removed.difference(&before.removed) {
                self.with_mpi(|mpi, request| {
                    mpi.with_position(request, node, |session, node| {
                        session.handle_removed(now, node)
                    })
                });
            }
        }
        self.follow_suspension(now, out);
        self.announce_preemption();
        if let Some((cause, reason)) = self.request.notices.stop.take_if(|_| desired_state.stop) {
            self.announce_stop(cause, &reason, out);
        }
        if self.is_stopped_by(&desired_state) {
            self.stop(now, out);
        }
        if desired_state.stop && self.files.is_some() {
            out.push_back(Output::StopAwaitingReaders(self.request.attempt));
        }
        if self.is_subinstance()
            && self.is_node_freed_by(&desired_state)
            && !self.is_node_freed_by(&before)
        {
            self.instruct_subinstance(ControlMessage::Quit, out);
        }
    }

    fn is_stopped_by(&self, desired_state: &DesiredState) -> bool {
        desired_state.stop || self.is_node_freed_by(desired_state)
    }

    /// Whether the job no longer needs this node, although the job may run on elsewhere.
    fn is_node_freed_by(&self, desired_state: &DesiredState) -> bool {
        desired_state.is_subinstance_over || desired_state.removed.contains(&self.context.node)
    }

    /// Kills any remaining processes and discards their output, unless the given token is older than the
    /// run's own. If `token` is `None`, no token is compared.
    pub fn forget(&mut self, now: Instant, token: Option<FencingToken>, out: &mut Outputs) {
        if token.is_none_or(|token| token >= self.token) {
            self.is_forgotten = true;
            (self.mpi, self.failure) = (None, None);
            self.streams.abandon_all();
            self.signal(now, SIGKILL, out);
        }
    }

    /// Makes the next flush resend everything that is unconfirmed, for example because a new agent has
    /// attached.
    pub fn resend(&mut self, now: Instant) {
        self.streams.resend();
        self.with_mpi(|mpi, _| mpi.session.resend(now));
        self.failure.iter_mut().for_each(|(_, at)| *at = now);
        if let RunPhase::Ended(resend) = &mut self.phase {
            *resend = Resend::starting(now);
        }
    }

    pub fn handle_spawn_failed(
        &mut self,
        now: Instant,
        task: u32,
        error: &SpawnError,
        out: &mut Outputs,
    ) {
        let (exit, message) = spawn_plan::explain_error(&self.request, error);
        if task == HELPER_RANK {
            let message = format!("no MPI helper starts: {error:?}");
            self.fail(
                now,
                MpiFailure {
                    exit: None,
                    message,
                },
            );
            return self.handle_exited(now, task, exit, out);
        }
        let message = truncate_middle(message);
        if self.end.end_cause.is_none() {
            self.print_to_stderr(now, task, &message);
            self.end.end_cause = Some((EndCause::Spawn, message.into()));
        }
        self.handle_exited(now, task, exit, out);
    }

    pub fn handle_exited(&mut self, now: Instant, task: u32, exit: Exit, out: &mut Outputs) {
        let RunPhase::Running(alive) = &mut self.phase else {
            return;
        };
        alive.remove(&task);
        let mut counted = exit;
        if let Some(MpiBridge { session, .. }) = self.mpi.as_deref_mut() {
            match task {
                HELPER_RANK => session.handle_helper_exited(exit),
                _ => counted = session.handle_exited(now, task, exit),
            }
            alive.extend(session.has_helper().then_some(HELPER_RANK));
        }
        if alive.is_empty() {
            self.phase = RunPhase::CleaningUp;
            out.push_back(Output::Cleanup(self.request.attempt));
        }
        if task == HELPER_RANK {
            return;
        }
        if TaskExit::is_wanted(&self.request.spec.process, exit) {
            let (node, rank) = (self.request.origin_node_name(&self.context.name), task);
            self.streams.report_exit(&TaskExit { node, rank, exit });
        }
        if Exit::is_worse(Some(counted), self.end.exit) {
            self.end.failed_task = self.describe_failed_task(task, counted);
        }
        self.end.exit = Exit::worse(self.end.exit, Some(counted));
        if self.request.spec.process.kill_on_bad_exit
            && exit != Exit::Code(0)
            && self.failure.is_none()
        {
            let message = format!("{}, which ends the job", describe_exit(task, exit));
            let exit = Some(exit);
            self.fail(now, MpiFailure { exit, message });
        }
    }

    /// The job's reason if this is its worst exit. `None` if the exit needs no explanation: the job has no
    /// ranks, or Banyan itself has stopped the task.
    fn describe_failed_task(&self, task: u32, exit: Exit) -> Option<String> {
        let (spec, node) = (&self.request.spec, &self.context.name);
        match (spec.process.role, exit) {
            _ if self.is_stopping() || spec.kind == JobKind::Exec => None,
            (_, Exit::Code(0)) | (Role::Subinstance, Exit::Code(_)) => None,
            (Role::Subinstance, _) => Some(format!("{node}: its command {exit}")),
            _ => Some(format!("{node}: {}", describe_exit(task, exit))),
        }
    }

    /// Asks the leader to stop the whole job, unless it is stopping already.
    fn fail(&mut self, now: Instant, MpiFailure { exit, message }: MpiFailure) {
        if !self.is_stopping() && !self.is_forgotten {
            let message = truncate_middle(message);
            self.failure = Some((MpiFailure { exit, message }, now));
        }
    }

    /// Answers the leader's request for the usage so far.
    pub fn measure(&self, out: &mut Outputs) {
        let attempt = self.request.attempt;
        out.push_back(match self.phase {
            RunPhase::Running(_) | RunPhase::CleaningUp => Output::Measure(attempt),
            _ => send_to_leader(ToLeader::Measured(attempt, self.end.usage)),
        });
    }

    pub fn handle_cleaned_up(&mut self, now: Instant, usage: Usage) {
        if let RunPhase::CleaningUp = self.phase {
            self.end.usage = usage;
            self.streams.finish(now);
            self.phase = RunPhase::FlushingOutput;
        }
    }

    pub fn handle_timeout(&mut self, now: Instant, out: &mut Outputs) {
        if matches!(self.phase, RunPhase::Waiting(until) if until <= now) {
            self.retract();
        }
        self.streams.handle_timeout(now);
        self.with_mpi(|mpi, _| mpi.session.handle_timeout(now));
        let is_due = |at: &mut Instant| *at <= now;
        self.time_limit.handle_timeout(now);
        if let Some(warning) = self.time_limit.poll_warning(now, self.active_time_limit()) {
            let signal = Signal {
                skips_children: warning.skips_children,
                ..warning.signal.into()
            };
            self.forward_signal(now, signal, out);
        }
        if let Some(limit) = self.time_limit.poll_end(now, self.active_time_limit()) {
            let mut message = format!("it reached its time limit of {}", format_duration(limit));
            if self.reader_wait == ReaderWait::Slow {
                message += ", with its tasks ended and their output still unread";
            }
            self.announce_stop(EndCause::Timeout, &message, out);
            self.record_end_cause(EndCause::Timeout, message);
            self.stop(now, out);
        }
        if self.kill_at.take_if(is_due).is_some() {
            self.signal(now, SIGKILL, out);
        }
        if self.give_up_tasks_at.take_if(is_due).is_some()
            && matches!(self.phase, RunPhase::Running(_))
        {
            // The MPI helper joins the set at the first exit.
            while let RunPhase::Running(alive) = &self.phase
                && let Some(&task) = alive.first()
            {
                self.handle_exited(now, task, Exit::Signal(SIGKILL), out);
            }
            self.handle_unkillable();
        }
        if self.give_up_output_at.take_if(is_due).is_some() {
            self.streams.abandon_all();
        }
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        let report_at = match self.phase {
            RunPhase::Waiting(until) => return Some(until),
            RunPhase::Ended(Resend { at, .. }) => Some(at),
            _ => None,
        };
        [
            self.time_limit.poll_timeout(self.active_time_limit()),
            self.failure.as_ref().map(|(_, at)| *at),
            self.reader_wait.poll_timeout(),
            self.kill_at,
            self.give_up_tasks_at,
            self.give_up_output_at,
            report_at,
            self.report_start_at(),
            self.streams.poll_timeout(),
            self.mpi.as_ref().and_then(|mpi| mpi.session.poll_timeout()),
        ]
        .into_iter()
        .flatten()
        .min()
    }

    /// Sends all reports and output that are ready. When a prefilled run is about to report a normal end,
    /// this calls `defer_end`, which may delay the report by returning true.
    pub fn flush(
        &mut self,
        now: Instant,
        has_agent: bool,
        out: &mut Outputs,
        defer_end: impl FnOnce() -> bool,
    ) {
        let attempt = self.request.attempt;
        self.flush_mpi(now, out);
        if let Some((failure, at)) = self.failure.as_mut().filter(|(_, at)| *at <= now) {
            *at = now + MIN_RESEND_INTERVAL;
            out.push_back(send_to_leader(ToLeader::Failed(attempt, failure.clone())));
        }
        self.flush_streams(now, out);
        self.measure_held_time(now, has_agent);
        // A failure must reach the leader before the end, as a job that has ended can no longer fail.
        if matches!(self.phase, RunPhase::FlushingOutput)
            && self.streams.is_written()
            && !self.awaits_clock()
            && !self.is_forgotten
            && !self.has_allocation
            && self.failure.is_none()
            && self.mpi.as_ref().is_none_or(|mpi| !mpi.session.is_needed())
            && !(self.request.prefill.is_some() && self.end.end_cause.is_none() && defer_end())
        {
            self.phase = RunPhase::Ended(Resend::starting(now));
        }
        self.report_start(now, out);
        self.end.started_ago = self.started_ago(now);
        if let RunPhase::Ended(resend) = &mut self.phase
            && resend.at <= now
        {
            resend.at = now + resend.interval;
            resend.interval = (resend.interval * 2).min(MAX_RESEND_INTERVAL);
            out.push_back(send_to_leader(ToLeader::Ended(attempt, self.end.clone())));
        }
    }

    /// The user pays for a slow reader, but not for a wait for this node's agent or for a leader to store the
    /// output.
    fn measure_held_time(&mut self, now: Instant, has_agent: bool) {
        let is_over = !self.has_processes() && !self.has_allocation;
        if is_over && (self.end.held_for.is_none() || self.reader_wait == ReaderWait::Slow) {
            self.end.held_for = self
                .began_at
                .map(|began_at| self.suspended_at.unwrap_or(now) - began_at);
        }
        let is_waiting = is_over && has_agent && self.streams.awaits_reader();
        self.reader_wait.update(now, is_waiting);
    }

    fn spawn(&mut self, now: Instant, out: &mut Outputs) {
        self.request.restore_command();
        let spawn = spawn_plan::build(&self.request, &self.context, self.position, &self.binding);
        self.time_limit = TimeLimit::new(
            self.suspended_at.unwrap_or(now),
            self.request.spec.process.warning,
        );
        if !self.context.allocation.is_empty() {
            self.time_limit.watch_for_pauses(now);
        }
        self.open_notices(&spawn);
        for (local_rank, task) in spawn.tasks.iter().enumerate() {
            let mut lines = std::mem::take(&mut self.binding.warnings);
            lines.extend(
                self.binding
                    .describe(&self.request.spec, task.rank, local_rank),
            );
            for line in lines {
                self.print_to_stderr(now, task.rank, &line);
            }
        }
        self.phase = RunPhase::Running(spawn.tasks.iter().map(|task| task.rank).collect());
        self.mpi = (spawn.mpi != banyan_sched::Mpi::None)
            .then(|| Box::new(MpiBridge::new(spawn.pmi_job.clone())));
        out.push_back(Output::Spawn(Box::new(spawn)));
        if let Some(signal) = self.pending_stop_signal.take() {
            self.signal(now, signal, out);
        }
        if self.suspended_at.is_some() {
            self.update_freeze(out);
        }
    }

    /// The time limit, while there are tasks or a slow reader for it to end.
    fn active_time_limit(&self) -> Option<Duration> {
        let has_tasks = matches!(self.phase, RunPhase::OpeningFiles | RunPhase::Running(_));
        let has_slow_reader = self.reader_wait == ReaderWait::Slow && !self.is_stopping();
        (self.request.desired_state.time_limit)
            .filter(|_| (has_tasks || has_slow_reader) && self.suspended_at.is_none())
    }

    fn is_stopping(&self) -> bool {
        self.give_up_output_at.is_some()
    }

    /// Asks the tasks to end, and schedules SIGKILL for `kill_grace` later.
    fn stop(&mut self, now: Instant, out: &mut Outputs) {
        if self.is_stopping() {
            return;
        }
        let kill_at = now + self.request.kill_grace.min(MAX_DURATION);
        (self.give_up_output_at, self.failure) = (Some(kill_at + OUTPUT_TIMEOUT), None);
        self.with_mpi(|mpi, _| mpi.session.stop());
        if let RunPhase::Waiting(_) | RunPhase::Admitted | RunPhase::OpeningFiles = self.phase {
            self.phase = RunPhase::FlushingOutput;
        }
        // A suspended task could not act on SIGTERM.
        self.signal(now, SIGCONT, out);
        match self.is_subinstance() {
            // The subinstance runs on without an extension, so nothing would end the tasks on its nodes.
            true if matches!(self.request.spec.group, Some(GroupRole::Extension(_))) => {
                self.instruct_subinstance(ControlMessage::Quit, out)
            }
            true => self.instruct_subinstance(ControlMessage::Stop, out),
            false => self.signal(now, SIGTERM, out),
        }
        self.kill_at = Some(kill_at);
    }
}
