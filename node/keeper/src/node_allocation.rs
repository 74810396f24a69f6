//! What one launch has on this node: its prolog, the check of its working directory, its resize hooks and
//! its epilog.

use std::time::{Duration, Instant};

use banyan_protocol::hooks::HookKind;
use banyan_protocol::{FencingToken, NodeContext, PrepareRequest, PrepareStatus, ToLeader};
use banyan_sched::units::format_duration;
use banyan_sched::{AttemptId, LaunchFault, LaunchId, User};
use bstr::BString;

use crate::io::{Hook, Output};
use crate::run::truncate_middle;
use crate::{Outputs, send_to_leader, spawn_plan, variables};

/// How long the check of the job's working directory may take before it counts as failed.
const DIRECTORY_TIMEOUT: Duration = Duration::from_secs(30);
/// A killed hook gets at least this long to die. After that, the keeper stops waiting for it.
const UNKILLABLE_TIMEOUT: Duration = Duration::from_secs(5);
/// How often a prepared allocation repeats its status, in case the leader no longer knows of the allocation.
const RESEND_INTERVAL: Duration = Duration::from_secs(8);

/// What a node allocation reports to its run. `Ready` and `Failed` occur only for prefilled attempts.
pub enum AllocationEvent {
    Ready,
    Failed,
    /// The epilog has ended. The string is a reason to drain the node, if there is one.
    Ended(Option<String>),
}

enum AllocationPhase {
    /// Waiting for the job's earlier allocation on this node to end. That allocation's epilog must precede
    /// this one's prolog.
    Queued,
    Prolog,
    /// The working directory is being checked, until this deadline.
    CheckingDirectory(Instant),
    /// Ready for tasks, or failed with this fault. The status is next reported at the given time.
    Prepared(Option<LaunchFault>, Instant),
    /// A run request has given this allocation its tasks.
    Running,
    /// The epilog starts once no other hook is running or due.
    AwaitingEpilog,
    Epilog,
    Ended,
}

/// The hook that is running. An allocation runs one at a time.
struct RunningHook {
    kind: HookKind,
    deadline: Instant,
    is_killed: bool,
}

/// One launch on this node, from its prolog to the end of its epilog. A spare never gets an attempt.
pub struct NodeAllocation {
    request: PrepareRequest,
    /// Fencing token of the request that created this allocation. A request with an older token cannot end
    /// it.
    token: FencingToken,
    context: NodeContext,
    /// The attempt whose tasks run in this allocation, once there is one. For a prefilled attempt the field
    /// is set from the start, and the result of the prolog and the directory check then goes to
    /// [`Self::take_readiness`] and not to the leader.
    pub attempt: Option<AttemptId>,
    phase: AllocationPhase,
    running_hook: Option<RunningHook>,
    /// The job's nodes after its latest resize, which the resize hook is given.
    nodelist: Option<String>,
    should_run_resize: bool,
    /// Set when the leader has asked whether the allocation is prepared.
    pub should_send_status: bool,
    /// Whether to skip the directory check, as the same user and directory have just passed it.
    pub is_directory_checked: bool,
    /// Why the node must be drained: the first failure of one of this allocation's hooks.
    pub drain_reason: Option<String>,
}

impl NodeAllocation {
    pub fn new(token: FencingToken, request: PrepareRequest, context: NodeContext) -> Self {
        Self {
            request,
            token,
            context,
            attempt: None,
            phase: AllocationPhase::Queued,
            running_hook: None,
            nodelist: None,
            should_run_resize: false,
            should_send_status: false,
            is_directory_checked: false,
            drain_reason: None,
        }
    }

    /// The user and the working directory that the directory check tests.
    pub fn user_and_directory(&self) -> (User, BString) {
        (self.request.user.clone(), self.request.directory.clone())
    }

    /// Once a prefilled attempt's allocation is prepared, returns `Ready` or `Failed` for the attempt's run.
    /// Later calls return `None`.
    pub fn take_readiness(&mut self) -> Option<(AttemptId, AllocationEvent)> {
        let attempt = self.attempt?;
        let event = match self.phase {
            AllocationPhase::Prepared(None, _) => AllocationEvent::Ready,
            AllocationPhase::Prepared(Some(_), _) => AllocationEvent::Failed,
            _ => return None,
        };
        self.phase = AllocationPhase::Running;
        Some((attempt, event))
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.phase, AllocationPhase::Ended)
    }

    /// Starts the prolog, if it has not started. The job must have no earlier allocation left on this node.
    pub fn begin(&mut self, now: Instant, out: &mut Outputs) {
        if let AllocationPhase::Queued = self.phase {
            self.phase = AllocationPhase::Prolog;
            self.run_hook(now, HookKind::Prolog, out);
        }
    }

    pub fn attach_attempt(&mut self, attempt: AttemptId) {
        self.attempt = Some(attempt);
        if let AllocationPhase::Prepared(..) = self.phase {
            self.phase = AllocationPhase::Running;
        }
    }

    pub fn resize(&mut self, nodelist: Option<&String>) {
        if nodelist.is_some() && self.nodelist.as_ref() != nodelist {
            (self.nodelist, self.should_run_resize) = (nodelist.cloned(), true);
        }
    }

    /// Begins the teardown, unless the allocation has an attempt or was created under a newer token.
    pub fn dismiss(&mut self, now: Instant, token: FencingToken, out: &mut Outputs) {
        if self.attempt.is_none() && token >= self.token {
            self.begin_teardown(now, out);
        }
    }

    /// Moves on to the epilog. A running prolog is killed, which does not count as a fault of the node.
    pub fn begin_teardown(&mut self, now: Instant, out: &mut Outputs) {
        match self.phase {
            AllocationPhase::Queued => self.phase = AllocationPhase::Ended,
            AllocationPhase::AwaitingEpilog | AllocationPhase::Epilog | AllocationPhase::Ended => {}
            AllocationPhase::Prolog => {
                self.kill_hook(now, out);
                self.phase = AllocationPhase::AwaitingEpilog;
            }
            _ => self.phase = AllocationPhase::AwaitingEpilog,
        }
    }

    pub fn handle_hook_ended(
        &mut self,
        now: Instant,
        kind: HookKind,
        result: Result<(), String>,
        out: &mut Outputs,
    ) {
        if let Some(running_hook) = self.running_hook.take_if(|hook| hook.kind == kind) {
            if let (Err(failure), false) = (result, running_hook.is_killed) {
                self.record_hook_failure(kind, &failure);
            }
            self.advance_after_hook(now, kind, out);
        }
    }

    pub fn handle_directory_checked(&mut self, now: Instant, result: Result<(), String>) {
        if let AllocationPhase::CheckingDirectory(_) = self.phase {
            let fault = result.err().map(|cause| {
                let message = spawn_plan::cannot_enter_message(&self.request.directory, &cause);
                LaunchFault::Directory(truncate_middle(message))
            });
            self.phase = AllocationPhase::Prepared(fault, now);
        }
    }

    pub fn handle_timeout(&mut self, now: Instant, out: &mut Outputs) {
        if matches!(self.phase, AllocationPhase::CheckingDirectory(deadline) if deadline <= now) {
            let limit = format_duration(DIRECTORY_TIMEOUT);
            let cause = format!("its file system is silent for {limit}");
            self.handle_directory_checked(now, Err(cause));
        }
        if let Some(hook) = &self.running_hook
            && hook.deadline <= now
        {
            let kind = hook.kind;
            if hook.is_killed {
                self.record_hook_failure(kind, "does not die");
                self.handle_hook_ended(now, kind, Ok(()), out);
            } else {
                let limit = format_duration(self.context.hooks.timeout);
                self.record_hook_failure(kind, &format!("did not end within {limit}"));
                self.kill_hook(now, out);
            }
        }
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        match self.phase {
            AllocationPhase::CheckingDirectory(at) | AllocationPhase::Prepared(_, at) => Some(at),
            _ => self.running_hook.as_ref().map(|hook| hook.deadline),
        }
    }

    /// Reports the allocation's `PrepareStatus` to the leader if a report is due, or else starts any hook
    /// that is due.
    pub fn flush(&mut self, now: Instant, out: &mut Outputs) {
        let is_asked = std::mem::take(&mut self.should_send_status);
        let status = match &mut self.phase {
            AllocationPhase::Queued
            | AllocationPhase::Prolog
            | AllocationPhase::CheckingDirectory(_)
                if is_asked =>
            {
                PrepareStatus::Preparing
            }
            AllocationPhase::Prepared(fault, report_at) if is_asked || *report_at <= now => {
                *report_at = now + RESEND_INTERVAL;
                fault
                    .clone()
                    .map_or(PrepareStatus::Ready, PrepareStatus::Failed)
            }
            _ => return self.run_due_hooks(now, out),
        };
        let report = ToLeader::PrepareStatus(self.id(), status);
        out.push_back(send_to_leader(report));
    }

    fn run_due_hooks(&mut self, now: Instant, out: &mut Outputs) {
        while self.running_hook.is_none() {
            match self.phase {
                AllocationPhase::Running | AllocationPhase::AwaitingEpilog
                    if std::mem::take(&mut self.should_run_resize) =>
                {
                    self.run_hook(now, HookKind::Resize, out)
                }
                AllocationPhase::AwaitingEpilog => {
                    self.phase = AllocationPhase::Epilog;
                    self.run_hook(now, HookKind::Epilog, out);
                }
                _ => return,
            }
        }
    }

    pub fn id(&self) -> LaunchId {
        self.request.launch
    }

    fn run_hook(&mut self, now: Instant, kind: HookKind, out: &mut Outputs) {
        let Some(program) = self.context.hooks.program(kind).cloned() else {
            return self.advance_after_hook(now, kind, out);
        };
        let nodelist = self.nodelist.as_ref().filter(|_| kind == HookKind::Resize);
        let hook = Hook {
            kind,
            program,
            environment: variables::for_hook(&self.request, &self.context, nodelist),
        };
        out.push_back(Output::RunHook(self.id(), hook));
        self.running_hook = Some(RunningHook {
            kind,
            deadline: now + self.context.hooks.timeout,
            is_killed: false,
        });
    }

    /// Moves to the next phase after a hook has ended, or when the node has no such hook.
    fn advance_after_hook(&mut self, now: Instant, kind: HookKind, out: &mut Outputs) {
        match (&self.phase, kind, self.drain_reason.clone()) {
            (AllocationPhase::Prolog, _, Some(failure)) => {
                self.phase = AllocationPhase::Prepared(Some(LaunchFault::Prolog(failure)), now)
            }
            (AllocationPhase::Prolog, _, None) if self.is_directory_checked => {
                self.phase = AllocationPhase::Prepared(None, now)
            }
            (AllocationPhase::Prolog, _, None) => {
                self.phase = AllocationPhase::CheckingDirectory(now + DIRECTORY_TIMEOUT);
                let (user, directory) = self.user_and_directory();
                out.push_back(Output::CheckDirectory(self.id(), user, directory));
            }
            (_, HookKind::Epilog, _) => self.phase = AllocationPhase::Ended,
            _ => {}
        }
    }

    fn kill_hook(&mut self, now: Instant, out: &mut Outputs) {
        if let Some(hook) = self.running_hook.as_mut().filter(|hook| !hook.is_killed) {
            hook.is_killed = true;
            hook.deadline = hook.deadline.max(now + UNKILLABLE_TIMEOUT);
            out.push_back(Output::KillHook(self.request.launch));
        }
    }

    /// Logs the failure, and keeps the first one as the reason to drain the node.
    fn record_hook_failure(&mut self, kind: HookKind, failure: &str) {
        let job = self.request.listed_job;
        let message = format!("the {} of job {job} {failure}", kind.name());
        tracing::warn!("{}", message.escape_debug());
        self.drain_reason.get_or_insert(message);
    }
}
