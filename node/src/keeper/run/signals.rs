//! Which of an attempt's processes a signal reaches.

use std::time::{Duration, Instant};

use banyan_sched::{Exit, Role, Signal};
use libc::{SIGCHLD, SIGCONT, SIGSTOP, SIGTSTP, SIGTTIN, SIGTTOU, SIGURG, SIGWINCH};

use super::{Outputs, Phase, Run, SIGKILL};
use crate::keeper::io::Output;
use crate::nest::Instruction;

/// How long tasks get to die of SIGKILL, after which they are left behind and the node is drained.
const DEATH_TIMEOUT: Duration = Duration::from_secs(10);

impl Run {
    /// One from a user, or ahead of the time limit.
    pub(super) fn pass_on(&mut self, now: Instant, signal: Signal, out: &mut Outputs) {
        let Signal {
            number,
            spares_children,
        } = signal;
        match (self.is_nest(), spares_children) {
            (true, _) if self.position > 0 => {}
            (true, true) => self.instruct(Instruction::SignalCommand(number), out),
            (true, false) => self.instruct(Instruction::SignalJobs(number), out),
            (false, true) => out.push_back(Output::SignalTasks(self.order.attempt, number)),
            (false, false) => self.signal(now, number, out),
        }
    }

    /// For all processes. On tasks that have yet to start, it has its default action.
    pub(super) fn signal(&mut self, now: Instant, signal: u8, out: &mut Outputs) {
        match self.phase {
            Phase::Waiting(_) | Phase::Admitted | Phase::Opening => match signal.into() {
                SIGCHLD | SIGURG | SIGWINCH => {}
                SIGCONT => self.early_stop = None,
                SIGSTOP | SIGTSTP | SIGTTIN | SIGTTOU => self.early_stop = Some(signal),
                _ => (self.end.exit, self.phase) = (Some(Exit::Signal(signal)), Phase::Flushing),
            },
            Phase::Running(_) => {
                if signal == SIGKILL {
                    self.give_up_tasks_at.get_or_insert(now + DEATH_TIMEOUT);
                }
                out.push_back(Output::Signal(self.order.attempt, signal));
            }
            _ => {}
        }
    }

    pub(super) fn is_nest(&self) -> bool {
        self.order.spec.process.role == Role::Nest
    }

    pub(super) fn instruct(&self, instruction: Instruction, out: &mut Outputs) {
        if let Phase::Running(_) = self.phase {
            out.push_back(Output::Instruct(self.order.attempt, instruction));
        }
    }
}
