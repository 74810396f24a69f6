//! Applies log entries to the state. [`State::apply`] passes each command to the module for its subject.

mod accounts;
mod changes;
mod crontab;
mod drains;
mod effects;
mod housekeeping;
mod launches;
mod mailing;
mod membership;
mod reboots;
mod reservations;
mod resizing;
mod settings;
mod shares;
mod site_programs;
mod submissions;

use banyan_api::message::{CallId, Change, LogPosition, Response};
use banyan_base::{NodeId, NodeSet};
use banyan_overlay::{Generation, PeerId};
use banyan_protocol::Caller;
use banyan_raft::MemberId;
use banyan_sched::{ClusterVersion, EndCause, Event, JobFact, JobId, JobReason, NodeLoss};
use banyan_store::Update;

use crate::answers::{self, Answer};
use crate::drop_reason::DropReason;
use crate::{
    Command, Council, Entry, JobIdSet, NodeFact, NodeReason, SegmentEdit, Service, State,
    StateEffect,
};

/// How far a forced recovery skips job ids and event cursors: more than the lost entries can have used.
const RECOVERY_ID_GAP: u64 = 1_000_000_000;
/// How far a forced recovery skips log indices and the store's revisions, for the same reason.
const RECOVERY_INDEX_GAP: u64 = 1 << 40;

impl State {
    /// Applies the entry at `index`, and returns its effects. Everything that the proposer assumed is checked
    /// again, as other entries may have been applied in between.
    pub fn apply(&mut self, index: u64, entry: Entry) -> Vec<StateEffect> {
        (self.index, self.stamp) = (index, entry.stamp);
        self.sample_machine();
        let moves_nodes = matches!(
            entry.command,
            Command::NodesUp(_)
                | Command::NodesDown(_)
                | Command::AutoDrain(..)
                | Command::Health(_)
                | Command::Reboots(_)
                | Command::Housekeeping
                | Command::Change {
                    change: Change::Drain { .. }
                        | Change::Undrain { .. }
                        | Change::NodeDown { .. }
                        | Change::NodeRemove { .. }
                        | Change::Reboot { .. }
                        | Change::Reservation(_),
                    ..
                }
        );
        match entry.command {
            Command::Found {
                instance,
                settings,
                founders,
            } if self.instance.is_none() => {
                (self.instance, self.settings, self.council) =
                    (Some(instance), *settings, Council::with_founders(&founders));
                self.jobs.skip_ids(self.settings.skipped_ids);
                self.jobs.follow_tiers(&self.settings.rules);
            }
            Command::Found { .. } => {}
            Command::Upgrade(version) => self.upgrade(version),
            Command::Admit(requests) => self.admit_nodes(requests),
            Command::NodesUp(nodes) => self.mark_up(nodes),
            Command::NodesDown(nodes) => {
                let boot_of = |node| Some(self.nodes.contact(node)?.boot);
                let is_same_boot = |&(node, boot): &(NodeId, u64)| boot_of(node) == Some(boot);
                let down = nodes.into_iter().filter(is_same_boot);
                let node_ids = down.map(|(node, _)| node).collect();
                self.mark_down(&node_ids, self.reason(NodeFact::NotResponding));
            }
            Command::LoseShares(shares) => {
                for (attempt, node) in shares {
                    if !self.nodes.is_up(node) {
                        self.lose_share(attempt, node, NodeLoss::StayedDown);
                    }
                }
            }
            Command::Council(change, peer) => {
                self.council.change_members(change, peer);
                self.sync_voters();
            }
            Command::BindFounder(member, peer) => {
                self.council.bind_founder(member, peer);
                self.sync_voters();
            }
            Command::AssignService {
                service,
                owner,
                pinned,
            } => self.assign_service(service, owner, pinned),
            Command::Start { epoch, placements } => {
                if self.council.is_current_epoch(Service::Sched, epoch) {
                    for placement in &placements {
                        self.begin_launch(placement);
                    }
                }
            }
            Command::Launch(steps) => steps
                .into_iter()
                .for_each(|(id, step)| self.apply_launch_step(id, step)),
            Command::AutoDrain(node, reason) => self.auto_drain(node, &reason),
            Command::Started(starts) => {
                for (attempt, ago) in starts {
                    self.jobs.confirm_start(self.stamp, attempt, ago);
                }
            }
            Command::Suspended(attempts) => {
                for (attempt, revision) in attempts {
                    self.jobs.confirm_suspension(attempt, revision);
                }
            }
            Command::Ended(ends) => ends.into_iter().for_each(|ended| self.end_shares(ended)),
            Command::Health(results) => results
                .into_iter()
                .for_each(|(node, failure)| self.apply_health_result(node, failure)),
            Command::Reboots(steps) => steps
                .into_iter()
                .for_each(|(node, step)| self.apply_reboot_step(node, step)),
            Command::ClusterEvents(events) => events.into_iter().for_each(|event| {
                self.record_event(&event.event, &event.nodes, event.cause.into())
            }),
            Command::FireCron { epoch, due } => {
                if self.council.is_current_epoch(Service::Cron, epoch) {
                    for (id, time) in due {
                        self.fire_cron_entry(id, time);
                    }
                }
            }
            Command::ProgramsEnded(report) => {
                (report.results.into_iter()).for_each(|result| self.apply_program_result(result))
            }
            Command::Housekeeping => self.run_housekeeping(),
            Command::Output {
                attempt,
                node,
                offset,
                chunks,
            } => {
                if self.jobs.attempt(attempt).is_some() {
                    let job = attempt.job;
                    let new = self.output.take_next_chunks(job, node, offset, chunks);
                    self.store_and_forward_output(job, new);
                    self.effects.push(StateEffect::OutputStored(attempt, node));
                }
            }
            Command::SkipOutput {
                attempt,
                node,
                start,
                end,
            } => {
                if self.jobs.attempt(attempt).is_some() {
                    let time = self.stamp.wall;
                    let reason = DropReason::Disk { time };
                    self.output.skip(attempt.job, node, start..end, reason);
                    self.effects.push(StateEffect::OutputStored(attempt, node));
                }
            }
            Command::DeleteOutput { jobs, edit } => self.delete_output(&jobs, edit),
            Command::Evict(evictions) => self.evict_records(evictions),
            Command::Storage(storage) => self.storage = storage,
            Command::Fail(attempt, node, failure) => {
                let reason = self.reason_at(node, failure.message.into());
                self.jobs
                    .handle_mpi_failure(self.stamp, attempt, failure.exit, reason);
            }
            Command::Attach(job, client) => self.jobs.attach_client(job, client),
            Command::Detach(job, serial) => self.jobs.detach_client(self.stamp, job, serial),
            Command::Unpin(pins) => _ = self.store.apply(Update::Close(pins)),
            Command::CancelRunning => self.cancel_running(),
            Command::AcceptChild(invitation, request) => self.accept_child(invitation, *request),
            Command::Link(id, step) => self.apply_link_step(id, step),
            Command::Delegations(steps) => steps
                .into_iter()
                .for_each(|step| self.apply_delegation_step(step)),
            Command::Change {
                id,
                since,
                user,
                privilege,
                origin,
                change,
            } => {
                let answer =
                    self.apply_change_once(id, since, Caller { user, privilege }, origin, change);
                let answer = answer.map(Response::from);
                self.effects.push(StateEffect::Answer(id, answer));
            }
        }
        if moves_nodes {
            self.replace_reserved_nodes();
        }
        self.take_effects()
    }

    /// Applies a change and caches its answer. A repeat of the call gets the cached answer.
    fn apply_change_once(
        &mut self,
        id: CallId,
        since: LogPosition,
        caller: Caller,
        origin: NodeId,
        change: Change,
    ) -> Answer {
        // Storing a chunk twice does no harm, and caching its answer would only evict other answers.
        if matches!(change, Change::Store(Update::Chunk { .. })) {
            return self.apply_change(caller, origin, change);
        } else if let Some(answer) = self.answers.check_duplicate(id, since) {
            return answer;
        }
        let with_new_mail = match &change {
            Change::Update { jobs, update, .. } if update.mail_types.is_some() => jobs.clone(),
            _ => Vec::new(),
        };
        let mut answer = self.apply_change(caller, origin, change);
        if answer.is_ok() {
            self.review_updated_mail(with_new_mail);
        }
        if self.version() >= ClusterVersion::V2 {
            answers::truncate_message(&mut answer);
        }
        self.answers.insert(self.index, id, answer.clone());
        answer
    }

    /// Forces a recovery: starts a new generation whose only voter is the agent `peer`, with the Raft member
    /// id `member`.
    pub fn recover(&mut self, tiebreak: u32, member: MemberId, peer: PeerId) {
        self.generation = Generation {
            count: self.generation.count + 1,
            tiebreak,
        };
        self.index += RECOVERY_INDEX_GAP;
        self.answers.forget_through(self.index);
        self.council.reset_to_single_voter(member, peer);
        self.sync_voters();
        self.jobs.skip_ids(RECOVERY_ID_GAP);
        self.job_events.skip_cursors(RECOVERY_ID_GAP);
        self.event_log.skip_cursors(RECOVERY_ID_GAP);
        self.record_fact("recover", &self.nodes.voters().clone(), NodeFact::Recovered);
        self.store.skip_revisions(RECOVERY_INDEX_GAP);
        self.disconnect_all();
        self.jobs.handle_log_loss(self.stamp);
        self.take_effects();
    }

    fn upgrade(&mut self, version: ClusterVersion) {
        if version > self.version() {
            self.jobs.upgrade(version);
            self.sample_machine();
            let voters = self.nodes.voters().clone();
            self.record_fact("upgrade", &voters, NodeFact::Upgraded(version));
            self.send_ancestors();
        }
    }

    /// Cancels the running jobs for a shutdown. A delegated job that has not started is recalled and stays
    /// queued. A remote job is ended without waiting for the parent, so that the parent may run it elsewhere.
    fn cancel_running(&mut self) {
        let reason = self.jobs.reason(JobFact::Shutdown);
        for id in Vec::from_iter(self.jobs.active()) {
            match self.spec_of(id) {
                Some(spec) if spec.is_local_part() => {}
                Some(spec) if spec.remote_origin.is_some() => {
                    self.jobs.abandon(self.stamp, id, JobFact::Shutdown)
                }
                _ => {
                    if !self.jobs.recall(self.stamp, id, None) {
                        self.cancel(id, reason.clone());
                    }
                }
            }
        }
    }

    fn cancel(&mut self, job: JobId, reason: JobReason) {
        self.jobs
            .end_with_cause(self.stamp, job, EndCause::Cancelled, reason);
    }

    fn delete_output(&mut self, jobs: &JobIdSet, edit: Option<Box<SegmentEdit>>) {
        jobs.iter().for_each(|job| self.output.delete(job));
        if let Some(edit) = edit {
            (self.history).delete_output(jobs, *edit, &mut self.output, &mut self.new_blobs);
        }
    }

    /// `fact` in the form in which the current cluster version stores a reason.
    fn reason(&self, fact: NodeFact) -> NodeReason {
        NodeReason::new(fact, self.version())
    }

    /// Appends an event to the event log. Does nothing if `nodes` is empty.
    fn record_event(&mut self, event: &str, nodes: &NodeSet, cause: NodeReason) {
        (self.event_log).record(self.stamp.wall, event, nodes, &cause, &self.nodes);
    }

    /// Like [`Self::record_event`], with a fact as the cause.
    fn record_fact(&mut self, event: &str, nodes: &NodeSet, fact: NodeFact) {
        self.record_event(event, nodes, self.reason(fact));
    }

    fn record_job_event(&mut self, job: JobId, event: Event) {
        self.jobs.record_event(self.stamp, job, event);
    }
}
