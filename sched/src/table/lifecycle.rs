//! The steps from running to ended. A step that no longer applies does nothing, so that any
//! report may come late or twice.

use super::{Effect, JobTable};
use crate::job::{
    Attempt, Client, Directive, Event, Failure, Outcome, Phase, ShareEnd, Stamp, Trouble,
};
use crate::{
    Amounts, AttemptId, Catalog, Grant, JobId, JobKind, JobState, Layout, NodeId, Report, Role,
    Signal, Tolerate, Usage, Wish,
};

/// How often a job is started before a lost node fails it for good.
pub const MAX_ATTEMPTS: u32 = 5;
/// The longest `BANYAN_NODELIST`. Linux takes no variable of more than 128 KiB.
pub(super) const MAX_NODELIST_BYTES: usize = 100 << 10;

/// When the tasks of a new attempt start.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Start {
    Now,
    /// See [`Directive::is_queued`].
    WhenThereIsRoom,
}

impl JobTable {
    /// Starts an exec that has just been submitted. It has no launch, and holds nothing.
    pub fn start_exec(&mut self, stamp: Stamp, id: JobId, layout: Layout, names: &impl Catalog) {
        if self.leave_pending(id) {
            self.activate(id, Grant::default());
            let held = vec![Amounts::default(); layout.shares().len()];
            self.start(stamp, id, layout, held, Start::Now, names);
        }
    }

    /// Begins the next attempt of an active job, which takes what is `held` for each share.
    pub(super) fn start(
        &mut self,
        stamp: Stamp,
        id: JobId,
        layout: Layout,
        held: Vec<Amounts>,
        start: Start,
        names: &impl Catalog,
    ) -> Option<()> {
        let nodelist = names.fold(layout.nodes());
        if nodelist.len() > MAX_NODELIST_BYTES {
            let reason =
                format!("the names of its nodes do not fold into {MAX_NODELIST_BYTES} bytes");
            self.deactivate(id);
            return self.refuse(stamp, id, Trouble::Spawn, reason);
        }
        (layout.nodes().zip(&held)).for_each(|(node, held)| self.loads.take(node, held));
        let writer = match self.leads(id) {
            true => layout.nodes().next(),
            false => Some(NodeId::at(0)),
        };
        let writer =
            writer.filter(|_| self.get(id).is_some_and(|it| it.1.spec.process.has_files()));
        self.begin(stamp, id, (layout, nodelist), held, writer, start)
    }

    pub(super) fn begin(
        &mut self,
        stamp: Stamp,
        id: JobId,
        (layout, nodelist): (Layout, String),
        held: Vec<Amounts>,
        writer: Option<NodeId>,
        start: Start,
    ) -> Option<()> {
        self.effects.push(Effect::Directed(id));
        let number = self
            .jobs
            .get(&id)
            .map(|job| job.attempts + job.returns + 1)?;
        if start == Start::Now {
            self.count_start(stamp, id, layout.shares().len() as u32, nodelist.clone());
        }
        if self.guest(id).is_some_and(|it| !it.needs_go) {
            self.report(id, Report::Placed(layout.placed(nodelist.clone())), None);
        }
        let awaits_close = self.guest(id).is_some_and(|it| it.span.is_some());
        let job = self.job_mut(id)?;
        job.setbacks = None;
        let remaining = layout.shares().zip(held);
        let attempt = Attempt {
            id: AttemptId { job: id, number },
            remaining: remaining
                .map(|(it, held)| (it.node, (it.keeper, held)))
                .collect(),
            nodelist,
            began: stamp.uptime,
            directive: Directive {
                time_limit: job.grant.as_ref()?.time_limit,
                client: job.client.map(|client| client.node),
                writer,
                is_queued: start == Start::WhenThereIsRoom,
                ..Directive::default()
            },
            layout,
            idle_writer: None,
            exit: None,
            usage: Usage::default(),
            trouble: None,
            awaits_close,
            is_ahead: false,
        };
        self.set_phase(id, Phase::Running(Box::new(attempt)));
        Some(())
    }

    pub(super) fn count_start(
        &mut self,
        stamp: Stamp,
        id: JobId,
        nodes: u32,
        nodelist: String,
    ) -> Option<()> {
        self.count_begun(id);
        let job = self.job_mut(id)?;
        job.attempts += 1;
        job.record(stamp, Event::Start { nodes, nodelist });
        Some(())
    }

    /// For a job that is about to start or to end, and may do so for the first time.
    pub(super) fn count_begun(&mut self, id: JobId) -> Option<()> {
        let array = self.jobs.get(&id).filter(|job| !job.has_started())?.batch;
        let batch = self.batch_of(id)?;
        batch.unbegun -= 1;
        let is_last = batch.unbegun == 0;
        self.stirred.extend(
            [id].into_iter()
                .chain((is_last && array != id).then_some(array)),
        );
        Some(())
    }

    /// Frees a node whose tasks have ended or are lost. The attempt ends with its last node.
    pub fn end_share(
        &mut self,
        stamp: Stamp,
        id: AttemptId,
        node: NodeId,
        end: ShareEnd,
        names: &impl Catalog,
    ) {
        if let Some(ago) = end.started_ago {
            self.confirm_start(stamp, id, ago);
        }
        let Some(attempt) = self.attempt(id).filter(|it| it.is_news(node, &end)) else {
            return;
        };
        let is_lost = matches!(end.trouble, Some((Trouble::NodeLost, _)));
        let is_nest = self.is_nest(id.job);
        let has_command = attempt.layout.nodes().next() == Some(node) && self.leads(id.job);
        let is_survived = is_lost
            && !(is_nest && has_command)
            && self.tolerate(id.job) == Tolerate::All
            && attempt.layout.nodes().len() > attempt.directive.shed.len() + 1;
        let (was_shed, had_ended) = (attempt.has_shed(node), attempt.has_ended_on(node));
        let is_writer = attempt.directive.writer == Some(node);
        self.vacate(id.job, node, is_writer && !end.stops_writing());
        if is_writer && end.stops_writing() {
            self.replace_writer(id.job, is_survived || (is_lost && was_shed));
        }
        match end.trouble {
            Some((Trouble::Output, reason)) => self.trouble(stamp, id.job, Trouble::Output, reason),
            Some((Trouble::Returned, clause)) => _ = self.note_return(id.job, clause),
            _ if was_shed => {}
            Some((_, reason)) if is_survived => {
                self.note(stamp, id.job, Event::Survive(reason));
                if !had_ended {
                    self.shed(id.job, &[node]);
                }
            }
            Some((trouble, reason)) => self.trouble(stamp, id.job, trouble, reason),
            None => {}
        }
        if is_nest && has_command {
            self.end_nest(id.job);
        }
        let Some(attempt) = self.attempt_mut(id.job) else {
            return;
        };
        if !had_ended {
            attempt.usage.add(end.usage);
        }
        attempt.count_exit(end.exit.filter(|_| !was_shed && (has_command || !is_nest)));
        if attempt.is_spent() {
            self.announce_resize(stamp, id.job, names);
            self.conclude(stamp, id.job);
        }
    }

    pub(super) fn end_nest(&mut self, id: JobId) {
        self.direct(id, |directive| directive.is_nest_over = true);
        self.wish(id, Wish::EndNest);
    }

    /// Whether the job has an instance inside.
    pub fn is_nest(&self, id: JobId) -> bool {
        self.get(id)
            .is_some_and(|(_, of)| of.spec.process.role == Role::Nest)
    }

    fn vacate(&mut self, id: JobId, node: NodeId, keeps_writing: bool) {
        let Some(attempt) = self.attempt_mut(id) else {
            return;
        };
        if let Some((keeper, held)) = attempt.remaining.remove(&node) {
            let is_ahead = attempt.is_ahead;
            if keeps_writing {
                attempt.remaining.insert(node, (keeper, Amounts::default()));
                attempt.idle_writer = Some(node);
            }
            self.loads.free(node, &held);
            if is_ahead {
                self.free_ahead(node, &held);
            }
        }
    }

    fn replace_writer(&mut self, id: JobId, is_handed_on: bool) {
        let next = self.attempt_mut(id).and_then(|attempt| {
            attempt.idle_writer = None;
            let mut nodes = attempt.remaining.keys().copied();
            nodes.find(|&node| !attempt.has_shed(node))
        });
        self.direct(id, |it| it.writer = next.filter(|_| is_handed_on));
    }

    /// Ends a job that has not started, or tells a running one's nodes to stop if the trouble calls for that.
    pub fn trouble(&mut self, stamp: Stamp, id: JobId, trouble: Trouble, reason: String) {
        let is_exec = self
            .get(id)
            .is_some_and(|(_, batch)| batch.spec.kind == JobKind::Exec);
        if self.recall(stamp, id, Some((trouble, reason.clone()))) {
            return;
        } else if self.call_off(id) || self.leave_pending(id) {
            self.refuse(stamp, id, trouble, reason);
            return;
        }
        let Some(job) = self.job_mut(id) else { return };
        let event = Event::Trouble(trouble, reason.clone());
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
        attempt.trouble = Some((trouble, reason.clone()));
        let summary = attempt.awaits_close.then(|| attempt.summary());
        let others_run_on = trouble == Trouble::Spawn || (trouble == Trouble::NodeLost && is_exec);
        let must_stop = !others_run_on && !attempt.directive.stop;
        job.record(stamp, event);
        if must_stop {
            self.direct(id, |directive| directive.stop = true);
            self.wish(id, Wish::Stop(trouble, reason));
            summary
                .into_iter()
                .for_each(|it| self.report(id, Report::Troubled(it), None));
        }
    }

    /// Stops an attempt for the sake of one rank, unless something else is stopping it.
    pub fn fail(&mut self, stamp: Stamp, id: AttemptId, failure: Failure) {
        let is_nest = self.is_nest(id.job);
        if let Some(attempt) = (self.attempt_mut(id.job)).filter(|it| it.id == id && it.may_fail())
        {
            attempt.exit = failure.exit;
            // A nest's only fence comes before its command, so another attempt repeats nothing.
            let is_short = is_nest && !attempt.directive.shed.is_empty();
            let trouble = if is_short {
                Trouble::NodeLost
            } else {
                Trouble::Mpi
            };
            self.trouble(stamp, id.job, trouble, failure.clause);
        }
    }

    /// Signals a running job.
    pub fn signal(&mut self, stamp: Stamp, id: JobId, signal: Signal) {
        self.note(stamp, id, Event::Signal(signal.number));
        self.direct(id, |directive| directive.add_signal(signal));
        self.wish(id, Wish::Signal(signal));
    }

    /// Records an event of a job that is starting or running.
    pub fn note(&mut self, stamp: Stamp, id: JobId, event: Event) {
        if self.active.contains(&id) {
            self.pass_on(id, &event);
            self.job_mut(id)
                .into_iter()
                .for_each(|job| job.record(stamp, event.clone()));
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
            self.drop_client(id);
            self.trouble(stamp, id, Trouble::Cancelled, "its client went away".into());
        }
    }

    pub(super) fn drop_client(&mut self, id: JobId) {
        self.direct(id, |directive| directive.client = None);
        self.wish(id, Wish::Detach);
    }

    /// After the loss of the log's end: what may start only once must not start any more.
    pub fn distrust(&mut self, stamp: Stamp) {
        for id in self.active.clone() {
            self.return_to_queue(id);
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
            batch.spec.kind == JobKind::Background { requeue: true }
                && batch.spec.resilience.tolerate != Tolerate::None
                && job.attempts < MAX_ATTEMPTS
        })
    }

    pub(super) fn attempt_mut(&mut self, id: JobId) -> Option<&mut Attempt> {
        if let Phase::Running(attempt) = &mut self.job_mut(id)?.phase {
            Some(attempt)
        } else {
            None
        }
    }

    pub(super) fn direct(&mut self, id: JobId, change: impl FnOnce(&mut Directive)) {
        if let Some(attempt) = self.attempt_mut(id) {
            attempt.directive.revision += 1;
            change(&mut attempt.directive);
            self.effects.push(Effect::Directed(id));
        }
    }

    /// Ends an attempt that has no tasks left, unless it awaits the parent's word.
    pub(super) fn conclude(&mut self, stamp: Stamp, id: JobId) {
        self.count_loss_in_queue(id);
        let Some(attempt) = self.jobs.get(&id).and_then(|job| job.attempt()) else {
            return;
        };
        let (may_requeue, awaits_close) = (self.may_requeue(id), attempt.awaits_close);
        if self.guest(id).is_some() {
            self.report(id, Report::Ended(attempt.summary()), Some(attempt.usage));
        }
        if awaits_close {
            return;
        }
        if self.loan_of(id).is_some_and(|loan| loan.has_span) {
            self.wish(id, Wish::Close);
        }
        self.deactivate(id);
        let Some(job) = self.job_mut(id) else { return };
        let Phase::Running(attempt) = std::mem::replace(&mut job.phase, Phase::Pending) else {
            return;
        };
        let Attempt {
            id: attempt,
            layout,
            exit,
            usage,
            trouble,
            is_ahead,
            directive,
            ..
        } = *attempt;
        if is_ahead && matches!(trouble, Some((Trouble::Returned, _))) {
            job.returns += 1;
            if !directive.is_queued {
                self.undo_start(id);
            }
            self.enter_pending(id);
        } else if may_requeue && matches!(trouble, Some((Trouble::NodeLost, _))) {
            job.record(stamp, Event::Requeue);
            self.enter_pending(id);
        } else {
            self.count_begun(id);
            let usage = Some(usage);
            self.finish(
                stamp,
                id,
                Outcome {
                    usage,
                    ..Outcome::new(exit, trouble)
                },
            );
        }
        self.effects.push(Effect::Over(attempt, layout));
    }

    /// Ends a job that is neither pending nor active any more, and has no attempt.
    pub(super) fn refuse(
        &mut self,
        stamp: Stamp,
        id: JobId,
        trouble: Trouble,
        reason: String,
    ) -> Option<()> {
        let report = match trouble {
            Trouble::Returned => Report::Returned(None),
            _ => Report::Ended(ShareEnd::troubled(trouble, reason.clone())),
        };
        self.report(
            id,
            report,
            (trouble != Trouble::Returned).then(Usage::default),
        );
        self.count_begun(id);
        self.job_mut(id)?
            .record(stamp, Event::Trouble(trouble, reason.clone()));
        self.finish(stamp, id, Outcome::new(None, Some((trouble, reason))))
    }

    fn finish(&mut self, stamp: Stamp, id: JobId, outcome: Outcome) -> Option<()> {
        let has_failed = outcome.state != JobState::Completed;
        let job = self.job_mut(id)?;
        job.record(stamp, Event::End);
        job.events.shrink_to_fit();
        (job.client, job.setbacks) = (None, None);
        let array = job.batch;
        self.set_phase(id, Phase::Ended(outcome));
        self.unindex_name(id);
        self.load(id, |loads, _, of| loads.user(of).jobs -= 1);
        self.effects.push(Effect::Ended(id));
        self.ended.push_back((id, stamp.uptime));
        self.count_ended(id);
        let batch = self.batch_of(id)?;
        (batch.unended, batch.failed) = (batch.unended - 1, batch.failed + u32::from(has_failed));
        let is_last = batch.unended == 0;
        let is_news = is_last || (has_failed && batch.failed == 1);
        if is_last {
            let (uid, environment, charge) = (batch.user.uid, batch.environment, batch.charge);
            self.charges.end_submission(uid, environment, charge);
        }
        if let Some(loan) = self
            .guest(id)
            .filter(|_| is_last)
            .map(|it| (it.link, it.loan))
        {
            self.guests.remove(&loan);
        }
        self.stirred.extend(
            [id].into_iter()
                .chain((is_news && array != id).then_some(array)),
        );
        Some(())
    }
}
