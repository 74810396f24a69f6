//! The steps from pending to ended. A step that no longer applies does nothing, so that any
//! report may come late or twice.

use super::{Effect, JobTable};
use crate::job::{
    Attempt, Client, Directive, Event, Failure, Outcome, Phase, ShareEnd, Stamp, Trouble,
};
use crate::{AttemptId, Exit, JobId, JobKind, Layout, NodeId};

/// How often a job is started before a lost node fails it for good.
pub const MAX_ATTEMPTS: u32 = 5;
/// The longest `BANYAN_NODELIST`. Linux takes no variable of more than 128 KiB.
const MAX_NODELIST_BYTES: usize = 100 << 10;

impl JobTable {
    /// The cores that each task of a job holds.
    pub fn cores_per_task(&self, id: JobId) -> u32 {
        match self.get(id) {
            Some((_, batch)) if batch.spec.kind != JobKind::Exec => batch.spec.shape.cores_per_task,
            _ => 0,
        }
    }

    /// Begins the next attempt of a pending job. The caller has checked that the cores are free.
    pub fn start(&mut self, stamp: Stamp, id: JobId, layout: Layout, nodelist: String) {
        if nodelist.len() > MAX_NODELIST_BYTES && self.pending.contains(&id) {
            let reason =
                format!("the names of its nodes do not fold into {MAX_NODELIST_BYTES} bytes");
            return self.trouble(stamp, id, Trouble::Spawn, reason);
        }
        if self.pending.remove(&id).is_none() {
            return;
        }
        let cores = self.cores_per_task(id);
        for share in layout.shares() {
            *self.busy_cores.entry(share.node).or_default() += share.tasks * cores;
        }
        self.running.insert(id);
        self.effects.push(Effect::Directed(id));
        let Some(job) = self.job_mut(id) else { return };
        job.attempts += 1;
        job.record(
            stamp,
            Event::Start {
                nodes: layout.shares().len() as u32,
                nodelist: nodelist.clone(),
            },
        );
        job.phase = Phase::Running(Box::new(Attempt {
            id: AttemptId {
                job: id,
                number: job.attempts,
            },
            remaining: layout
                .shares()
                .map(|share| (share.node, (share.keeper, share.tasks * cores)))
                .collect(),
            layout,
            nodelist,
            began: stamp.uptime,
            directive: Directive {
                client: job.client.map(|client| client.node),
                ..Directive::default()
            },
            idle_writer: None,
            exit: None,
            trouble: None,
        }));
    }

    /// Frees a node whose tasks have ended or are lost. The attempt ends with its last node.
    pub fn end_share(&mut self, stamp: Stamp, id: AttemptId, node: NodeId, end: ShareEnd) {
        let has_files = self
            .get(id.job)
            .is_some_and(|(_, batch)| batch.spec.process.has_files());
        let Some(attempt) = self
            .attempt_mut(id.job)
            .filter(|attempt| attempt.id == id && attempt.is_news(node, &end))
        else {
            return;
        };
        // After a failure the other tasks are killed, which must not hide its status.
        if !matches!(attempt.trouble, Some((Trouble::Mpi, _))) {
            attempt.exit = Exit::worse(attempt.exit, end.exit);
        }
        let is_writer = has_files && attempt.layout.nodes().next() == Some(node);
        let files_lost = is_writer && end.stops_writing();
        let mut freed = vec![node];
        if is_writer && !files_lost {
            attempt.idle_writer = freed.pop();
        }
        if attempt
            .remaining
            .keys()
            .all(|other| *other == node || Some(*other) == attempt.idle_writer)
        {
            freed.extend(attempt.idle_writer);
        }
        let freed: Vec<_> = freed
            .iter()
            .filter_map(|node| attempt.remaining.remove_entry(node))
            .collect();
        let is_over = attempt.remaining.is_empty();
        for (node, (_, cores)) in freed {
            *self.busy_cores.entry(node).or_default() -= cores;
        }
        if files_lost {
            self.direct(id.job, |directive| directive.files_lost = true);
        }
        if let Some((trouble, reason)) = end.trouble {
            self.trouble(stamp, id.job, trouble, reason);
        }
        if is_over {
            self.conclude(stamp, id.job);
        }
    }

    /// Ends a pending job, or tells a running one's nodes to stop if the trouble calls for that.
    pub fn trouble(&mut self, stamp: Stamp, id: JobId, trouble: Trouble, reason: String) {
        let is_exec = self
            .get(id)
            .is_some_and(|(_, batch)| batch.spec.kind == JobKind::Exec);
        let was_pending = self.pending.remove(&id).is_some();
        let Some(job) = self.job_mut(id) else { return };
        let event = Event::Trouble(trouble, reason.clone());
        if was_pending {
            job.record(stamp, event);
            return self.finish(stamp, id, Outcome::new(None, Some((trouble, reason))));
        }
        let Phase::Running(attempt) = &mut job.phase else {
            return;
        };
        if attempt
            .trouble
            .as_ref()
            .is_some_and(|(known, _)| *known >= trouble)
        {
            return;
        }
        attempt.trouble = Some((trouble, reason));
        let others_run_on = trouble == Trouble::Spawn || (trouble == Trouble::NodeLost && is_exec);
        let must_stop = !others_run_on && !attempt.directive.stop;
        job.record(stamp, event);
        if must_stop {
            self.direct(id, |directive| directive.stop = true);
        }
    }

    /// Stops an attempt for the sake of one rank, unless something else is stopping it.
    pub fn fail(&mut self, stamp: Stamp, id: AttemptId, failure: Failure) {
        if let Some(attempt) = (self.attempt_mut(id.job)).filter(|it| it.id == id && it.may_fail())
        {
            attempt.exit = failure.exit;
            self.trouble(stamp, id.job, Trouble::Mpi, failure.clause);
        }
    }

    /// Signals a running job.
    pub fn signal(&mut self, stamp: Stamp, id: JobId, signal: u8) {
        self.note(stamp, id, Event::Signal(signal));
        self.direct(id, |directive| directive.add_signal(signal));
    }

    /// Records an event of a running job.
    pub fn note(&mut self, stamp: Stamp, id: JobId, event: Event) {
        if let Some(job) = self.job_mut(id).filter(|job| job.attempt().is_some()) {
            job.record(stamp, event);
        }
    }

    /// Sends a foreground job's output to a client that has moved.
    pub fn attach(&mut self, id: JobId, client: Client) {
        if let Some(known) = self
            .job_mut(id)
            .and_then(|job| job.client.as_mut())
            .filter(|known| known.serial <= client.serial)
        {
            *known = client;
            self.direct(id, |directive| directive.client = Some(client.node));
        }
    }

    /// Cancels a foreground job whose client has gone, unless it has come back under a later serial.
    pub fn detach(&mut self, stamp: Stamp, id: JobId, serial: u32) {
        if self
            .job_mut(id)
            .and_then(|job| job.client.take_if(|client| client.serial <= serial))
            .is_some()
        {
            self.direct(id, |directive| directive.client = None);
            self.trouble(stamp, id, Trouble::Cancelled, "its client went away".into());
        }
    }

    /// After the loss of the log's end: what may start only once must not start any more.
    pub fn distrust(&mut self, stamp: Stamp) {
        for id in self.running.clone() {
            self.direct(id, |directive| directive.resume_only = true);
        }
        for id in self
            .pending
            .clone()
            .into_iter()
            .filter(|&id| !self.may_requeue(id))
            .collect::<Vec<_>>()
        {
            self.trouble(
                stamp,
                id,
                Trouble::NodeLost,
                "the council was lost, and it may have started already".into(),
            );
        }
    }

    /// Whether the job gets another attempt if it loses a node now.
    pub fn may_requeue(&self, id: JobId) -> bool {
        self.get(id).is_some_and(|(job, batch)| {
            batch.spec.kind == JobKind::Background { requeue: true } && job.attempts < MAX_ATTEMPTS
        })
    }

    fn attempt_mut(&mut self, id: JobId) -> Option<&mut Attempt> {
        if let Phase::Running(attempt) = &mut self.job_mut(id)?.phase {
            Some(attempt)
        } else {
            None
        }
    }

    fn direct(&mut self, id: JobId, change: impl FnOnce(&mut Directive)) {
        if let Some(attempt) = self.attempt_mut(id) {
            attempt.directive.revision += 1;
            change(&mut attempt.directive);
            self.effects.push(Effect::Directed(id));
        }
    }

    fn conclude(&mut self, stamp: Stamp, id: JobId) {
        let may_requeue = self.may_requeue(id);
        self.running.remove(&id);
        let Some(job) = self.job_mut(id) else { return };
        let Phase::Running(attempt) = std::mem::replace(&mut job.phase, Phase::Pending) else {
            return;
        };
        let Attempt {
            id: attempt,
            layout,
            exit,
            trouble,
            ..
        } = *attempt;
        if may_requeue && matches!(trouble, Some((Trouble::NodeLost, _))) {
            job.record(stamp, Event::Requeue);
            self.pending.insert(id);
        } else {
            self.finish(stamp, id, Outcome::new(exit, trouble));
        }
        self.effects.push(Effect::Over(attempt, layout));
    }

    fn finish(&mut self, stamp: Stamp, id: JobId, outcome: Outcome) {
        let Some(job) = self.job_mut(id) else { return };
        job.record(stamp, Event::End);
        job.events.shrink_to_fit();
        (job.phase, job.client) = (Phase::Ended(outcome), None);
        let batch = job.batch;
        self.retire(id, batch);
    }
}
