//! The audit at the end of a run. It reads everything back through clients, and compares it with what the
//! checker has recorded.

use std::time::Duration;

use banyan_api::message::{Await, Request, Response};
use banyan_api::view::JobInfo;
use banyan_sched::JobId;

use super::jobs::is_secondary;
use super::{Invariant, SimResult};
use crate::client::unpack;
use crate::program::ReceivedOutput;
use crate::{Node, Sim, Time, millis, secs};
use std::collections::BTreeSet;

/// Long enough for several grace periods of lost nodes, and for the jobs that are queued behind them.
const JOBS_DEADLINE: Duration = secs(600);
const POLL_INTERVAL: Duration = millis(500);

impl Sim {
    /// Runs the final checks on the current instance. Call it once faults have stopped.
    ///
    /// It waits until the instance has converged and all jobs and commands have ended. It then reads back
    /// every job, output, value and drain, and checks every voter's blobs.
    pub fn audit(&mut self) -> SimResult {
        self.await_convergence()?;
        self.repair_blobs()?;
        let deadline = self.now() + JOBS_DEADLINE;
        while let Some(unfinished) = self.find_unfinished_work()? {
            Invariant::Recovery.require(self.now() < deadline, || unfinished)?;
            self.run_for(POLL_INTERVAL)?;
        }
        let mut listing = self.jobs(true)?;
        let secondaries = BTreeSet::from_iter(
            listing
                .extract_if(.., |info| is_secondary(info))
                .map(|info| info.id),
        );
        listing.retain(|info| self.shared.checker.jobs.was_submitted_here(&info.name));
        self.shared.checker.jobs.check_listing(&listing)?;
        let mut changes = self.job_events(0)?;
        changes.retain(|change| self.shared.checker.jobs.was_submitted_here(&change.name));
        changes.retain(|change| !secondaries.contains(&change.id));
        let submissions = &self.shared.checker.jobs;
        submissions.check_job_events(&listing, &changes)?;
        for info in &listing {
            self.audit_output(info)?;
        }
        self.audit_output_quota(&listing)?;
        self.audit_steps()?;
        self.audit_site_programs(&listing)?;
        self.audit_ledgers()?;
        self.audit_usage()?;
        self.check_store_quotas()?;
        self.audit_kvs_history()?;
        self.await_convergence()?;
        self.audit_blobs()
    }

    /// Describes one job, command, epilog or allocation that has not yet finished, if there is any.
    fn find_unfinished_work(&mut self) -> SimResult<Option<String>> {
        if let Some(info) = self.jobs(false)?.first() {
            let (id, state, reason) = (info.id, info.state, &info.reason);
            return Ok(Some(format!("job {id} stays {state:?}: {reason:?}")));
        }
        let commands = self.commands.iter().enumerate();
        let mut commands = commands
            .filter(|&(id, _)| self.shared.command_instances[id] == self.current_instance());
        if let Some((id, command)) = commands.find(|(_, command)| command.outcome.is_none()) {
            let request = format!("{:?}", command.request);
            return Ok(Some(format!("command {id} never ends: {request:.300}")));
        }
        let pending_epilog = |node| Some((node, self.shared.checker.hooks.awaiting_epilog(node)?));
        if let Some((node, launch)) = self.running_nodes().find_map(pending_epilog) {
            return Ok(Some(format!("n{node} never runs the epilog of {launch}")));
        }
        let mut nodes = self.nodes()?.into_iter();
        if let Some(busy) =
            nodes.find(|node| node.free_cores < node.cores && !node.name.contains('/'))
        {
            return Ok(Some(format!("cores of {} are never freed", busy.name)));
        }
        let unfreed = |node: Node| Some((node, self.machines[node].unfinished_attempt()?));
        let unfinished = self.running_nodes().find_map(unfreed);
        Ok(unfinished.map(|(node, attempt)| format!("n{node} never frees {attempt}")))
    }

    fn audit_output(&mut self, info: &JobInfo) -> SimResult {
        let submissions = &self.shared.checker.jobs;
        let bytes = match submissions.submission_of(info) {
            // The job's only output is the keeper's message that the program could not be started.
            Some(job) if job.program.is_missing => return Ok(()),
            Some(job) if job.has_output_file => {
                let path = format!("/{}-{}", info.name, info.id);
                self.files().contents(&path).to_vec()
            }
            Some(job) if !job.has_client() && job.program.lines > 0 => {
                let (bytes, dropped) = self.logs_and_dropped_bytes(info.id)?;
                if dropped > 0 {
                    let id = info.id;
                    let is_explained = self.explains_dropped_output(info, dropped)?;
                    return Invariant::WholeOutput.require(is_explained, || {
                        format!("{dropped} bytes of the output of job {id} are cut for no reason")
                    });
                }
                bytes
            }
            _ => return Ok(()),
        };
        let mut output = ReceivedOutput::default();
        output
            .add_lines(info.id, &bytes)
            .map_err(|why| Invariant::WholeOutput.violation(why))?;
        let (checker, faults) = (&self.shared.checker, &self.shared.timeline.faults);
        let submitted = info
            .name
            .parse()
            .map_or(Time::ZERO, |tag| checker.jobs.submitted_at(tag));
        let had_faults = faults.any_node_had_fault(&(submitted..self.now()), |_| true);
        checker.tasks.check_notices(info.id, &output, had_faults)?;
        checker.tasks.check_output(info, &output)
    }

    /// Reads a job's stored output.
    pub fn logs(&mut self, job: JobId) -> SimResult<Vec<u8>> {
        self.logs_and_dropped_bytes(job).map(|(bytes, _)| bytes)
    }

    /// Reads a job's stored output, and the number of bytes that the instance reports as dropped or deleted.
    fn logs_and_dropped_bytes(&mut self, job: JobId) -> SimResult<(Vec<u8>, u64)> {
        let (mut bytes, mut dropped, mut from) = (Vec::new(), 0, 0);
        loop {
            let (job, follow) = (job.into(), false);
            let request = Request::Await(Await::Logs { job, from, follow });
            let page = unpack!(self.call(request)?, Logs);
            for chunk in &page.chunks {
                bytes.extend_from_slice(&chunk.bytes);
            }
            dropped += page.cause.map_or(0, |_| page.dropped);
            if !page.more {
                return Ok((bytes, dropped));
            }
            from = page.next;
        }
    }
}
