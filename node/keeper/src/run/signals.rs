//! Decides which of an attempt's processes a signal reaches, and what the signal does to tasks that have not
//! started.

use std::time::{Duration, Instant};

use banyan_protocol::subinstance::ControlMessage;
use banyan_sched::{Exit, Role, Signal};
use libc::{SIGCHLD, SIGCONT, SIGSTOP, SIGTSTP, SIGTTIN, SIGTTOU, SIGURG, SIGWINCH};

use super::{Outputs, Run, RunPhase, SIGKILL};
use crate::io::Output;

/// How long tasks get to die of SIGKILL, after which the keeper stops waiting for them and the node is
/// drained.
const UNKILLABLE_TIMEOUT: Duration = Duration::from_secs(10);

impl Run {
    /// Delivers a signal from a user, or the warning before the time limit. A subinstance gets the signal as
    /// a control message, and only on the job's first node.
    pub(super) fn forward_signal(&mut self, now: Instant, signal: Signal, out: &mut Outputs) {
        let number = signal.number;
        match (self.is_subinstance(), signal.skips_children) {
            _ if self.suspended_at.is_some() && i32::from(number) == SIGCONT => {}
            (true, _) if self.position > 0 => {}
            (_, true) if !matches!(self.phase, RunPhase::Running(_)) => {
                self.signal(now, number, out)
            }
            (true, true) if signal.is_full => {
                self.instruct_subinstance(ControlMessage::SignalCommandTree(number), out)
            }
            (true, true) => self.instruct_subinstance(ControlMessage::SignalCommand(number), out),
            (true, false) => self.instruct_subinstance(ControlMessage::SignalJobs(number), out),
            (false, _) if self.is_for_ranks_only(number) => {
                out.push_back(Output::SignalRanks(self.request.attempt, number))
            }
            (false, true) => out.push_back(Output::SignalTasks(self.request.attempt, number)),
            (false, false) => self.signal(now, number, out),
        }
    }

    /// The daemons of an `mpirun` would die of most signals, or pass them on a second time.
    fn is_for_ranks_only(&self, signal: u8) -> bool {
        self.request.spec.process.is_launcher
            && matches!(self.phase, RunPhase::Running(_))
            && !matches!(signal.into(), libc::SIGKILL | SIGSTOP | SIGCONT)
    }

    /// Signals all the attempt's processes. Before the tasks start, this imitates the signal's default
    /// action: SIGTERM, for example, ends the run.
    pub(super) fn signal(&mut self, now: Instant, signal: u8, out: &mut Outputs) {
        if let RunPhase::Waiting(_) | RunPhase::Admitted | RunPhase::OpeningFiles = self.phase {
            match signal.into() {
                SIGCHLD | SIGURG | SIGWINCH => {}
                SIGCONT => self.pending_stop_signal = None,
                SIGSTOP | SIGTSTP | SIGTTIN | SIGTTOU => self.pending_stop_signal = Some(signal),
                _ => {
                    self.end.exit = Some(Exit::Signal(signal));
                    self.phase = RunPhase::FlushingOutput;
                }
            }
        } else if let RunPhase::Running(_) = self.phase {
            if signal == SIGKILL {
                self.give_up_tasks_at
                    .get_or_insert(now + UNKILLABLE_TIMEOUT);
                self.with_mpi(|mpi, _| mpi.session.stop());
            }
            out.push_back(Output::Signal(self.request.attempt, signal));
        }
    }

    pub(super) fn is_subinstance(&self) -> bool {
        self.request.spec.process.role == Role::Subinstance
    }

    pub(super) fn instruct_subinstance(&self, message: ControlMessage, out: &mut Outputs) {
        if let RunPhase::Running(_) = self.phase {
            out.push_back(Output::InstructSubinstance(self.request.attempt, message));
        }
    }
}
