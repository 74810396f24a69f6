//! Stops a suspended attempt's processes and its clocks, and lets them run again.

use std::time::Instant;

use super::{Outputs, Run, RunPhase, SIGCONT};
use crate::io::Output;

const SIGSTOP: u8 = libc::SIGSTOP as u8;

impl Run {
    /// Suspends or resumes the run, as its desired state says. A run that is told to stop is resumed, so that its
    /// tasks can end. One that is stopping at its time limit is suspended, because another job gets its cores.
    pub(super) fn follow_suspension(&mut self, now: Instant, out: &mut Outputs) {
        let desired_state = &self.request.desired_state;
        self.binding.assignment.is_suspended = desired_state.is_suspended;
        let is_wanted = desired_state.is_suspended && !self.is_stopped_by(desired_state);
        match self.suspended_at {
            None if is_wanted => {
                self.suspended_at = Some(now);
                self.signal(now, SIGSTOP, out);
                self.update_freeze(out);
            }
            Some(since) if !is_wanted => {
                self.suspended_at = None;
                self.time_limit.postpone(now - since);
                self.began_at = self.began_at.map(|began_at| began_at + (now - since));
                self.update_freeze(out);
                self.signal(now, SIGCONT, out);
            }
            None | Some(_) => {}
        }
    }

    /// SIGSTOP alone would let the user continue the tasks, on cores that another job now has.
    pub(super) fn update_freeze(&self, out: &mut Outputs) {
        if let RunPhase::Running(_) = self.phase {
            let is_frozen = self.suspended_at.is_some();
            out.push_back(Output::Freeze(self.request.attempt, is_frozen));
        }
    }
}
