//! Carries out what a run's MPI session asks of the run itself.

use std::time::Instant;

use banyan_api::stream::OutputChannel;
use banyan_pmi::helper::HELPER_RANK;
use banyan_protocol::RunRequest;
use bytes::Bytes;

use super::{Outputs, Run, RunPhase};
use crate::io::Output;
use crate::mpi::{MpiBridge, MpiEvent};
use crate::spawn_plan;

impl Run {
    pub fn with_mpi(&mut self, act: impl FnOnce(&mut MpiBridge, &RunRequest)) {
        if let Some(mpi) = &mut self.mpi {
            act(mpi, &self.request);
        }
    }

    /// The helper's output is that of the jobs which it has spawned, and counts as that of the node's first rank.
    pub fn handle_task_output(
        &mut self,
        now: Instant,
        task: u32,
        channel: OutputChannel,
        bytes: Bytes,
    ) {
        let task = match (task, &self.mpi) {
            (HELPER_RANK, Some(mpi)) => mpi.first_rank,
            (HELPER_RANK, None) => return,
            _ => task,
        };
        self.streams.handle_task_output(now, task, channel, bytes)
    }

    pub(super) fn flush_mpi(&mut self, now: Instant, out: &mut Outputs) {
        while let Some(mpi) = &mut self.mpi
            && let Some(event) = mpi.flush(now, &self.request, out)
        {
            let first_rank = mpi.first_rank;
            match event {
                MpiEvent::StartHelper => {
                    let spawn = spawn_plan::build_helper(
                        &self.request,
                        &self.context,
                        self.position,
                        &self.binding,
                    );
                    out.push_back(Output::StartHelper(spawn.into()));
                }
                MpiEvent::Warn(line) => {
                    if let RunPhase::Running(_) | RunPhase::CleaningUp = self.phase {
                        self.print_to_stderr(now, first_rank, &line);
                    }
                }
                MpiEvent::Fail(failure) => self.fail(now, failure),
            }
        }
    }
}
