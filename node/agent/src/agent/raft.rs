//! Runs this agent's replica of the log: applies its entries, and runs the [`Leader`] while it leads.

use std::fmt::Display;
use std::time::{Duration, Instant};

use banyan_base::cbor;
use banyan_overlay::{InstanceId, net};
use banyan_protocol::{Direct, subinstance};
use banyan_raft::Output as RaftOutput;
use banyan_state::{Entry, State};
use tracing::info;

use super::Agent;
use crate::address_book::contact_of;
use crate::io::{Now, Output};
use crate::leader::{Context, Leader};
use crate::local_replica::LocalReplica;
use crate::scheduler::Scheduler;
use crate::site_programs::OwnerView;

/// An election that is won within this time of a hand-over request is reported as a hand-over.
const HAND_OVER_WINDOW: Duration = Duration::from_secs(2);

impl Agent {
    /// Calls `act` with the leader and its context. Does nothing unless this agent leads.
    pub(super) fn with_leader(&mut self, now: Now, act: impl FnOnce(&mut Leader, &mut Context)) {
        let Some(log) = &mut self.raft else { return };
        let stamp = log.stamp(now);
        if let Some(leader) = &mut log.leader {
            let mut cx = Context {
                now: now.instant,
                stamp,
                leading_since: log.role_changed_at,
                state: &log.state,
                is_inside_job: !self.enclosing_job_env.is_empty(),
                old_agents: leader.old_agents().clone(),
                replica: &mut log.replica,
                overlay: &mut self.overlay,
                addresses: &self.addresses,
                blobs: &mut self.blobs,
                snapshot_sync: &mut log.snapshot_sync,
                outputs: &mut self.outputs,
            };
            act(leader, &mut cx);
        }
    }

    /// Offers the lead to a voter that could take it at once.
    pub(super) fn hand_over(&mut self) {
        if let Some(log) = &mut self.raft
            && log.leader.is_some()
            && let Some(transferee) = log.replica.caught_up_voter()
        {
            log.replica.transfer_leader(transferee);
        }
    }

    /// Whether a stopping agent should still wait. The next leader may need this agent's vote, so the
    /// hand-over lasts until there is a new leader.
    pub(super) fn is_handing_over(&self) -> bool {
        self.replica().is_some_and(|own| match own.leader() {
            Some(leader) => leader == own.id() && own.is_reconfiguring(),
            None => own.membership().voters.len() > 1,
        })
    }

    /// Carries out the replica's outputs. Returns whether there were any, or the leadership changed.
    pub(super) fn process_raft_outputs(&mut self, now: Now) -> bool {
        let mut had_outputs = false;
        self.update_min_electable(now.instant);
        while let Some(log) = &mut self.raft
            && let Some(output) = log.replica.poll_output()
        {
            had_outputs = true;
            let (sync, blobs) = (&mut log.snapshot_sync, &mut self.blobs);
            match output {
                RaftOutput::Write(write) => self.outputs.push_back(Output::WriteLog(write)),
                RaftOutput::WantCheckpoint(request) => {
                    sync.handle_checkpoint_request(&log.replica, &log.state, blobs, request)
                }
                RaftOutput::Checkpointed(index) => {
                    sync.handle_checkpointed(&log.state, blobs, index, self.recovery.is_saving())
                }
                RaftOutput::SnapshotReceived { index, state } => match cbor::decode(&state) {
                    Ok(state) => sync.handle_snapshot_offer(index, state),
                    Err(error) => self.exit_on_unreadable_log(now.instant, &error),
                },
                RaftOutput::ReadReady(token) => {
                    self.with_leader(now, |leader, cx| leader.handle_read_index(cx, token))
                }
                RaftOutput::Send(message) => {
                    if let Some(to) = contact_of(message.to(), &log.state, &self.addresses) {
                        self.overlay
                            .send_direct(now.instant, to, Direct::Raft(message));
                    }
                }
                RaftOutput::Restore { index, state } => {
                    let replica = &mut log.replica;
                    match sync.handle_restore(replica, &mut log.state, blobs, index, &state) {
                        Ok(()) => {
                            log.scheduler.handle_restored();
                            log.catch_up_clock(now);
                        }
                        Err(error) => self.exit_on_unreadable_log(now.instant, &error),
                    }
                }
                RaftOutput::Apply { index, command } => match cbor::decode::<Entry>(&command) {
                    Ok(entry) => {
                        log.scheduler.handle_applied(&entry.command, &log.state);
                        self.site_programs
                            .handle_applied(now.instant, &entry.command);
                        let kept = self
                            .applied
                            .as_mut()
                            .map(|applied| (applied, entry.clone()));
                        let effects = log.state.apply(index, entry);
                        for work in log.state.take_blob_work() {
                            blobs.handle_work(now.instant, work);
                        }
                        if let Some((applied, entry)) = kept {
                            let (effects, state) = (effects.clone(), log.state.clone());
                            applied.push(super::AppliedEntry {
                                entry,
                                effects,
                                state,
                            });
                        }
                        log.catch_up_clock(now);
                        self.with_leader(now, |leader, cx| leader.handle_effects(cx, effects));
                    }
                    Err(error) => self.exit_on_unreadable_log(now.instant, &error),
                },
            }
            self.check_log_version(now.instant);
            self.update_min_electable(now.instant);
        }
        self.sync_instance_with_log(now);
        had_outputs | self.update_leadership(now)
    }

    /// Exits if the cluster version is newer than this agent supports. A replica that went on applying
    /// entries by older rules would diverge from the others.
    fn check_log_version(&mut self, now: Instant) {
        let version = self.state().map(State::version);
        if let Some(version) = version.filter(|&version| version > self.version) {
            self.exit_on_unreadable_log(now, &format_args!("cluster version {version}"));
        }
    }

    /// Exits, because skipping an entry would make this replica diverge from the others.
    fn exit_on_unreadable_log(&mut self, now: Instant, error: &dyn Display) {
        self.raft = None;
        let error = format!(
            "the log holds something that this release cannot read ({error}); upgrade this node"
        );
        self.exit(now, Err(error));
    }

    /// Takes the instance and generation from the log as the agent's own, once the log exists on disk.
    /// Discards the log instead if the agent already belongs to another instance or a later generation.
    fn sync_instance_with_log(&mut self, now: Now) {
        let Some(log) = &self.raft else { return };
        let (Some(instance), generation) = (log.state.instance(), log.state.generation()) else {
            return;
        };
        if self.meta.instance.is_some_and(|own| own != instance)
            || generation < self.meta.generation
        {
            self.discard_log(now.instant, "it belongs to an earlier council");
        } else if log.replica.is_durable() {
            self.set_instance(now.instant, instance, generation, None);
        }
    }

    /// Creates or drops the [`Leader`] to match the replica's role. Returns whether it did either.
    fn update_leadership(&mut self, now: Now) -> bool {
        let Some(log) = &mut self.raft else {
            return false;
        };
        let term = log.replica.is_ready_leader().then(|| log.replica.term());
        let has_changed = log.leader_term() != term;
        if has_changed {
            match term {
                Some(term) => info!("leading the council in term {term}"),
                None => info!("no longer leading the council"),
            }
            let enclosing_job = subinstance::enclosing_job(&self.enclosing_job_env);
            let requested_at = log.hand_over_requested_at;
            let is_hand_over = requested_at.is_some_and(|at| now.instant < at + HAND_OVER_WINDOW);
            log.leader = term.map(|term| {
                Leader::new(now.instant, term, is_hand_over, &log.state, enclosing_job)
            });
            log.role_changed_at = now.instant;
            log.scheduler = Scheduler::default();
            log.replica.set_irreplaceable(false);
            self.overlay.set_leader_term(now.instant, None);
        }
        let leader = log.replica.leader();
        if std::mem::replace(&mut log.last_leader_id, leader) != leader
            && let Some(contact) = log.leader_contact(&self.addresses)
        {
            self.send_join_request(now.instant, contact);
        }
        has_changed
    }

    /// Only the leader talks to other instances. Any other agent closes the connection.
    pub(super) fn handle_federation_event(&mut self, now: Now, event: net::Event) {
        if self.update_federation_term() {
            self.with_leader(now, |leader, cx| leader.handle_federation_event(cx, event));
        } else {
            let close = net::Command::Close(event.connection());
            self.outputs.push_back(Output::Net(close));
        }
    }

    /// Drops the connections to other instances that are left from an earlier term. Returns whether this
    /// agent leads.
    fn update_federation_term(&mut self) -> bool {
        let term = self.raft.as_ref().and_then(LocalReplica::leader_term);
        if std::mem::replace(&mut self.federation_term, term).is_some_and(|last| Some(last) != term)
        {
            self.outputs.push_back(Output::Net(net::Command::DropLinks));
        }
        term.is_some()
    }

    /// Lets the leader and the scheduler act on what has changed.
    pub(super) fn run_leader_and_scheduler(&mut self, now: Now) {
        if self.update_federation_term() {
            self.bootstrap_leader(now);
            self.with_leader(now, Leader::advance);
        }
        self.schedule(now);
        self.run_site_programs(now);
        self.with_leader(now, Leader::delegate);
    }

    /// Founds the instance if there is none, and then admits the leader's own agent if it has no node id.
    fn bootstrap_leader(&mut self, now: Now) {
        if self.state().is_some_and(|state| state.instance().is_none()) {
            let (id, settings) = (InstanceId(self.rng.u64(..)), self.initial_settings.clone());
            self.with_leader(now, |leader, cx| leader.found(cx, id, settings));
        } else if self.overlay.node_id().is_none() {
            let (request, mut response) = (self.join_request(), None);
            self.with_leader(now, |leader, cx| response = leader.admit_self(cx, request));
            if let Some(response) = response {
                self.handle_join_response(now.instant, self.overlay.contact().boot, response);
            }
        }
    }

    fn schedule(&mut self, now: Now) {
        let (Some(log), Some(node)) = (&mut self.raft, self.overlay.node_id()) else {
            return;
        };
        if let Some(leader) = &log.leader {
            log.scheduler.set_scope(leader.scope());
        }
        let stamp = log.stamp(now);
        if let Some(start) = log.scheduler.plan(now.instant, stamp, &log.state, node) {
            self.send_direct_to_leader(now, start);
        }
    }

    fn run_site_programs(&mut self, now: Now) {
        let view = self.raft.as_ref().zip(self.overlay.node_id());
        let view = view.map(|(log, node)| OwnerView {
            state: &log.state,
            node,
            uptime: log.stamp(now).uptime,
        });
        if let Some(report) =
            self.site_programs
                .advance(now.instant, view, &mut self.rng, &mut self.outputs)
        {
            self.send_direct_to_leader(now, Direct::ProgramsEnded(report));
        }
    }

    pub(super) fn fire_cron(&mut self, now: Now) {
        if let (Some(log), Some(node)) = (&mut self.raft, self.overlay.node_id())
            && let Some(fire) = log.cron.due(now.wall, &log.state, node)
        {
            self.send_direct_to_leader(now, fire);
        }
    }

    /// Sends a message from this replica to the leader, which may be this agent itself. The message is
    /// dropped if there is no replica here, or no known leader.
    pub(super) fn send_direct_to_leader(&mut self, now: Now, message: Direct) {
        let Some(log) = &self.raft else { return };
        if log.leader.is_some() {
            self.handle_direct(now, self.overlay.contact(), message);
        } else if let Some(leader) = log.leader_contact(&self.addresses) {
            self.overlay.send_direct(now.instant, leader, message);
        }
    }
}
