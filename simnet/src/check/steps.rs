//! Checks that a job keeps the steps that were reported for it.

use banyan_api::message::{Change, Request};

use super::{Invariant, SimResult};
use crate::Sim;

impl Sim {
    /// Once all jobs have ended: each job's log is at least as far as every report that was acknowledged,
    /// with the numbers that the report reserved, and has no step that still runs.
    pub(super) fn audit_steps(&mut self) -> SimResult {
        let commands = self.commands.iter().zip(&self.shared.command_instances);
        let reports = commands.filter_map(|(command, &instance)| {
            match (&command.request, &command.outcome) {
                (Request::Change(Change::RecordSteps { job, steps, .. }), Some(Ok(_)))
                    if instance == self.current_instance() =>
                {
                    Some((*job, steps.next.max(steps.reserved)))
                }
                _ => None,
            }
        });
        for (job, next) in Vec::from_iter(reports) {
            let log = self.show(job)?.steps.unwrap_or_default();
            Invariant::NothingLost.require(log.next >= next, || {
                format!(
                    "job {job} has steps below {}, but those below {next} were acknowledged",
                    log.next
                )
            })?;
            let is_over = log.first_current == log.next
                && log.records.iter().all(|step| step.state.has_ended());
            Invariant::TrueStatus
                .require(is_over, || format!("a step outlives job {job}: {log:?}"))?;
        }
        Ok(())
    }
}
