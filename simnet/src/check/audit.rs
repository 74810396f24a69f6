//! The end of a run: asking the instance for all that it was given, as a user would.

use std::time::Duration;

use banyan_api::message::{Await, Request, Response};
use banyan_api::view::JobInfo;
use banyan_sched::JobId;

use super::{Invariant, Verdict};
use crate::program::Transcript;
use crate::{Net, millis, secs};

/// Long enough for several graces of a lost node, and a queue behind them.
const JOBS_DEADLINE: Duration = secs(600);
const POLL_INTERVAL: Duration = millis(500);

impl Net {
    /// To be called when faults have stopped. Waits until the instance has settled and all jobs
    /// and commands have ended, then reads back every job, output, value and drain, and
    /// looks at every voter's blobs.
    pub fn audit(&mut self) -> Verdict {
        self.settle()?;
        self.repair_blobs()?;
        let deadline = self.now() + JOBS_DEADLINE;
        while let Some(unfinished) = self.unfinished()? {
            Invariant::Recovery.require(self.now() < deadline, || unfinished)?;
            self.run_for(POLL_INTERVAL)?;
        }
        let mut listing = self.jobs(true)?;
        listing.retain(|info| self.shared.ledger.jobs.is_own(&info.name));
        self.shared.ledger.jobs.check_listing(&listing)?;
        let mut changes = self.changes(0)?;
        changes.retain(|change| self.shared.ledger.jobs.is_own(&change.name));
        self.shared.ledger.jobs.check_changes(&listing, &changes)?;
        listing
            .iter()
            .try_for_each(|info| self.audit_output(info))?;
        self.audit_output_quota(&listing)?;
        self.check_store_quotas()?;
        self.audit_history()?;
        self.settle()?;
        self.audit_blobs()
    }

    fn unfinished(&mut self) -> Verdict<Option<String>> {
        if let Some(info) = self.jobs(false)?.first() {
            return Ok(Some(format!(
                "job {} stays {:?}: {:?}",
                info.id, info.state, info.reason
            )));
        }
        let commands = self.commands.iter().enumerate();
        let mut commands = commands.filter(|&(id, _)| self.shared.homes[id] == self.site());
        if let Some((id, command)) = commands.find(|(_, command)| command.outcome.is_none()) {
            return Ok(Some(format!(
                "command {id} never ends: {:.300}",
                format!("{:?}", command.request)
            )));
        }
        let owing = |node| Some((node, self.shared.ledger.stays.unfinished(node)?));
        if let Some((node, launch)) = self.running().find_map(owing) {
            return Ok(Some(format!("n{node} never runs the epilog of {launch}")));
        }
        let mut nodes = self.nodes()?.into_iter();
        if let Some(busy) =
            nodes.find(|node| node.free_cores < node.cores && !node.name.contains('/'))
        {
            return Ok(Some(format!("cores of {} are never freed", busy.name)));
        }
        let held = self
            .running()
            .find_map(|node| Some((node, self.machines[node].held_attempt()?)));
        Ok(held.map(|(node, attempt)| format!("n{node} never lets go of {attempt}")))
    }

    fn audit_output(&mut self, info: &JobInfo) -> Verdict {
        let jobs = &self.shared.ledger.jobs;
        let bytes = match jobs.submission_of(info) {
            // The keeper explains in the job's output why it could not start.
            Some(job) if job.program.is_missing => return Ok(()),
            Some(job) if job.to_file => self
                .shared
                .files
                .contents(&format!("/{}-{}", info.name, info.id))
                .to_vec(),
            Some(job) if !job.has_client() && job.program.lines > 0 => {
                let (bytes, cut) = self.logs_and_cut(info.id)?;
                if cut > 0 {
                    return Invariant::WholeOutput.require(self.explains_cut(info, cut)?, || {
                        format!(
                            "{cut} bytes of the output of job {} are cut for no reason",
                            info.id
                        )
                    });
                }
                bytes
            }
            _ => return Ok(()),
        };
        let mut transcript = Transcript::default();
        transcript
            .add_lines(info.id, &bytes)
            .map_err(|why| Invariant::WholeOutput.broken(why))?;
        self.shared.ledger.tasks.check_output(info, &transcript)
    }

    /// A job's stored output.
    pub fn logs(&mut self, job: JobId) -> Verdict<Vec<u8>> {
        self.logs_and_cut(job).map(|(bytes, _)| bytes)
    }

    /// With how many more bytes it says were cut or deleted.
    fn logs_and_cut(&mut self, job: JobId) -> Verdict<(Vec<u8>, u64)> {
        let (mut bytes, mut cut, mut from) = (Vec::new(), 0, 0);
        loop {
            let response = self.call(Request::Await(Await::Logs {
                job: job.into(),
                from,
                follow: false,
            }))?;
            let Response::Logs(page) = response else {
                panic!("{response:?} is no page of logs")
            };
            page.chunks
                .iter()
                .for_each(|chunk| bytes.extend_from_slice(&chunk.bytes));
            cut += page.cause.map_or(0, |_| page.dropped);
            if !page.more {
                return Ok((bytes, cut));
            }
            from = page.next;
        }
    }
}
