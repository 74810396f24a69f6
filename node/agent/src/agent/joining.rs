//! Joining an instance: asking seeds and voters for a node id, and relaying other agents' join requests to
//! the leader.

use std::time::Instant;

use banyan_api::message::{CallId, Error, Response};
use banyan_overlay::{
    ConflictingAgent, Contact, DuplicateIdentity, Generation, InstanceId, PeerId, RecoverySource,
    SeedAnswer,
};
use banyan_protocol::{Direct, JoinRequest, JoinResponse, ToLeader};
use banyan_raft::{LogSummary, MemberId};
use tracing::{info, warn};

use super::{Agent, Lifecycle};
use crate::address_book::AddressBook;
use crate::generation_switch::Switch;
use crate::io::{NodeMeta, Now, Output};
use crate::join_retry::{JoinRetry, JoinTarget};
use crate::sending::SendRouted;

/// How many join requests this agent keeps while it has no path to the leader. Any further joiner is
/// disconnected, and must ask again.
const MAX_WAITING: usize = 4096;
/// With more connections than this, an agent closes a joiner's connection as soon as it has answered.
const CONNECTION_SOFT_LIMIT: usize = 256;

/// The replicas in the address book, then the saved voters that are not in it, leaving out the peer `own`.
fn replica_contacts(addresses: &AddressBook, meta: &NodeMeta, own: PeerId) -> Vec<Contact> {
    let heard = Vec::from_iter(addresses.entries().map(|(_, contact)| contact));
    let is_unheard = |voter: &&Contact| heard.iter().all(|contact| contact.peer != voter.peer);
    let all = heard.iter().chain(meta.council.iter().filter(is_unheard));
    all.filter(|contact| contact.peer != own).copied().collect()
}

impl Agent {
    /// The other replicas, as far as this agent knows.
    pub(super) fn known_replicas(&self) -> Vec<Contact> {
        replica_contacts(&self.addresses, &self.meta, self.own_peer())
    }

    /// Asks one seed or known replica at a time, for as long as this agent lacks a node id or a parent.
    pub(super) fn retry_join(&mut self, now: Now) {
        let (now, has_node_id) = (now.instant, self.overlay.node_id().is_some());
        if !self.overlay.is_orphaned() || self.lifecycle != Lifecycle::Running {
            return self.join_retry = None;
        }
        let new_retry = || JoinRetry::new(now, has_node_id);
        let join_retry = self.join_retry.get_or_insert_with(new_retry);
        let replicas =
            || replica_contacts(&self.addresses, &self.meta, self.overlay.contact().peer);
        match join_retry.poll_target(now, &mut self.rng, &self.seeds, replicas) {
            Some(JoinTarget::Seed(index)) => self.contact_seed(now, index),
            Some(JoinTarget::Peer(contact)) => self.send_join_request(now, contact),
            None => {}
        }
    }

    /// Sends a join request to `contact`, if this agent is trying to join.
    pub(super) fn send_join_request(&mut self, now: Instant, contact: Contact) {
        if matches!(&self.join_retry, Some(retry) if retry.has_started) {
            let join = Direct::Join(Box::new(self.join_request()));
            self.overlay.send_direct(now, contact, join);
        }
    }

    pub(super) fn contact_seed(&mut self, now: Instant, index: usize) {
        match self.seeds.get(index) {
            &(_, SeedAnswer::Peer(contact)) if self.overlay.is_connected(now, contact.peer) => {
                self.greet_seed(now, contact)
            }
            (address, _) => self.overlay.dial_seed(now, index, address.clone()),
        }
    }

    pub(super) fn handle_seed_answer(&mut self, now: Instant, index: usize, answer: SeedAnswer) {
        self.seeds.handle_answer(now, index, answer);
        match answer {
            SeedAnswer::Peer(contact) => self.greet_seed(now, contact),
            SeedAnswer::Myself if self.seeds.is_listening() => self.contact_seeds(now),
            SeedAnswer::WrongKey if self.meta.instance.is_none() => {
                if let Some(error) = self.seeds.key_error() {
                    self.exit(now, Err(error));
                } else if let Some(retry) = &mut self.join_retry {
                    retry.hurry(now);
                }
            }
            _ => {}
        }
    }

    pub(super) fn contact_seeds(&mut self, now: Instant) {
        for index in self.seeds.pick_round(&mut self.rng) {
            self.contact_seed(now, index);
        }
    }

    fn greet_seed(&mut self, now: Instant, seed: Contact) {
        self.announce_to(now, seed);
        self.send_join_request(now, seed);
    }

    /// Tells `asker` whether an instance exists, and where its replicas are. If this agent is a replica, it
    /// lists itself last.
    pub(super) fn send_referral(&mut self, now: Instant, asker: Contact) {
        let own = self.replica().map(|own| (own.id(), self.overlay.contact()));
        // A founder's member id means nothing until there is an instance.
        let founded_replica = self.replica().filter(|_| self.meta.instance.is_some());
        let referral = Direct::Referral {
            founded: self.meta.instance.is_some() || self.seeds.instance_exists(),
            council: self.addresses.entries().chain(own).collect(),
            log_summary: founded_replica.map(|replica| Box::new(replica.log_summary())),
            voters: self.meta.council.clone(),
        };
        self.overlay.send_direct(now, asker, referral);
    }

    pub(super) fn handle_referral(
        &mut self,
        now: Instant,
        from: PeerId,
        founded: bool,
        council: Vec<(MemberId, Contact)>,
        log_summary: Option<&LogSummary>,
    ) {
        if let Some(&(member, _)) = council.last().filter(|(_, contact)| contact.peer == from) {
            self.handle_log_summary(now, member, log_summary);
        }
        if let Some(summary) = log_summary {
            self.generation_switch
                .handle_log_summary(self.meta.generation, summary);
        }
        if founded {
            self.seeds.set_instance_exists();
        }
        // The referral shows that the sender has this agent's join request, so asking others would only add
        // handshakes. That does not hold if this agent has a replica, which also gets referrals in answer to
        // its announcements.
        if let Some(join_retry) = &mut self.join_retry
            && self.raft.is_none()
            && !self.seeds.may_be_founder()
        {
            join_retry.postpone(now);
        }
        let me = self.own_peer();
        let others = council.into_iter().filter(|(_, other)| other.peer != me);
        for (member, contact) in others {
            if self.addresses.merge_entry(now, member, contact) && self.raft.is_some() {
                self.announce_to(now, contact);
                self.campaign_if_first_founder();
            }
        }
    }

    pub(super) fn handle_join_request(&mut self, now: Now, from: Contact, request: JoinRequest) {
        if (request.contact.peer, request.contact.boot) != (from.peer, from.boot) {
            return;
        }
        self.send_referral(now.instant, from);
        if self.overlay.is_attached() {
            self.overlay
                .send_to_leader(ToLeader::Join(Box::new(request)));
        } else if self.joins_to_relay.len() < MAX_WAITING {
            self.joins_to_relay.insert(from.peer, request);
        } else {
            self.overlay.disconnect(from.peer);
        }
    }

    pub(super) fn relay_join_requests(&mut self) {
        for request in std::mem::take(&mut self.joins_to_relay).into_values() {
            self.overlay
                .send_to_leader(ToLeader::Join(Box::new(request)));
        }
    }

    pub(super) fn relay_join_response(
        &mut self,
        now: Instant,
        joiner: Contact,
        response: Box<JoinResponse>,
    ) {
        let message = Direct::JoinResponse(joiner.boot, response);
        self.overlay.send_direct(now, joiner, message);
        let is_replica = self.addresses.member_of(joiner.peer).is_some();
        if self.overlay.connection_count() > CONNECTION_SOFT_LIMIT && !is_replica {
            self.overlay.disconnect(joiner.peer);
        }
    }

    pub(super) fn handle_join_response(&mut self, now: Instant, boot: u64, response: JoinResponse) {
        if boot != self.overlay.contact().boot || !self.overlay.is_orphaned() {
            return;
        }
        match response {
            JoinResponse::Refused(error) => self.exit(now, Err(error)),
            JoinResponse::Welcome {
                instance,
                generation,
                origin,
                admission,
                member_list_version,
                council,
            } => {
                let own = self.meta.instance.map(|own| (own, self.meta.generation));
                if own.is_some_and(|own| own != (instance, generation)) {
                    return;
                }
                self.set_instance(now, instance, generation, None);
                if origin.is_some() && origin != self.meta.recovery_source {
                    self.set_recovery_source(origin);
                    self.save_meta();
                }
                self.generation_switch.handle_leader_answer();
                if self.overlay.node_id() != Some(admission.node) {
                    info!("joined instance {instance} as {}", admission.node);
                    self.join_retry = None;
                    (self.admitted_version, self.saved_version) = (member_list_version, 0);
                }
                self.overlay.admit(now, admission);
                self.save_voters(council);
            }
        }
    }

    /// Binds this agent to one instance and generation, and saves both on disk. `abandoned` is the generation
    /// that an administrator has given up in favour of this one, if any.
    pub(super) fn set_instance(
        &mut self,
        now: Instant,
        instance: InstanceId,
        generation: Generation,
        abandoned: Option<Generation>,
    ) {
        if (self.meta.instance, self.meta.generation) == (Some(instance), generation) {
            return;
        }
        let is_foreign = self.raft.as_ref().is_some_and(|log| {
            log.state.generation() != generation
                || log.state.instance().is_some_and(|own| own != instance)
        });
        if is_foreign {
            self.discard_log(now, "the council has been recovered without it");
        }
        self.seeds.set_instance_exists();
        self.overlay.leave(now);
        self.overlay.set_instance(instance, generation, abandoned);
        self.generation_switch = Default::default();
        (self.meta.instance, self.meta.generation) = (Some(instance), generation);
        self.save_meta();
    }

    pub(super) fn save_meta(&mut self) {
        self.outputs.push_back(Output::SaveMeta(self.meta.clone()));
    }

    /// Records the replica from which this agent's generation was recovered. The caller must call
    /// [`Self::save_meta`].
    pub(super) fn set_recovery_source(&mut self, source: Option<RecoverySource>) {
        self.meta.recovery_source = source;
        self.overlay.set_recovery_source(source);
    }

    /// Another running agent has this agent's identity, so this agent exits. The exception is an agent with a
    /// parent or a child in the tree, because others have then accepted it as the node.
    pub(super) fn handle_duplicate_identity(
        &mut self,
        now: Instant,
        DuplicateIdentity { name, address }: &DuplicateIdentity,
    ) {
        if self.overlay.parent().is_none() && self.overlay.children().next().is_none() {
            let error = format!(
                "the state directory is a copy of that of {}, which is running at {address}; empty it, and this node joins as itself",
                name.escape_debug()
            );
            self.exit(now, Err(error));
        }
    }

    /// Joins again if the member list gives this agent's node id to another peer.
    pub(super) fn handle_member_list(&mut self, now: Instant) {
        let member_list = self.overlay.member_list();
        if let Some(node) = self.overlay.node_id()
            && member_list.version() >= self.admitted_version
            && let Some(listed) = member_list.get(node)
            && listed.contact.peer != self.own_peer()
        {
            self.rejoin(now);
        }
    }

    pub(super) fn rejoin(&mut self, now: Instant) {
        warn!("this node was removed or replaced while it was away; joining again");
        self.overlay.leave(now);
        self.join_retry = None;
    }

    /// Saves the voters' addresses, so that after a restart this agent finds them even if no seed knows them.
    pub(super) fn save_listed_voters(&mut self) {
        let member_list = self.overlay.member_list();
        if self.saved_version != member_list.version() {
            self.saved_version = member_list.version();
            let voters = member_list.iter().filter(|(_, member)| member.voter);
            self.save_voters(voters.map(|(_, member)| member.contact).collect());
        }
    }

    fn save_voters(&mut self, council: Vec<Contact>) {
        if !council.is_empty() && council != self.meta.council {
            self.meta.council = council;
            self.save_meta();
        }
    }

    pub(super) fn handle_generation_conflict(&mut self, now: Instant, agent: &ConflictingAgent) {
        let replica = self.raft.as_ref().map(|log| &log.replica);
        let is_attached = self.overlay.is_attached();
        if let Some(switch) =
            self.generation_switch
                .handle_conflict(agent, &self.meta, replica, is_attached)
        {
            self.join_new_generation(now, switch);
        }
    }

    /// While this agent can reach a newer generation but not its own leader, it sends join requests to the
    /// replicas that it knows. Their answers show whether its own council is alive.
    pub(super) fn tick_generation_switch(&mut self, now: Instant) {
        self.generation_switch
            .handle_tick(now, &mut self.overlay, self.raft.is_some());
        if self.generation_switch.has_new_generation() && !self.overlay.is_attached() {
            for voter in self.known_replicas() {
                let join = Direct::Join(Box::new(self.join_request()));
                self.overlay.send_direct(now, voter, join);
            }
        }
    }

    /// Joins the newer generation at once, for `banyan recover --abandon`. The decision spreads to other
    /// agents through the greetings of those that have switched.
    pub(super) fn handle_abandon(&mut self, now: Instant, call: CallId) {
        let Some(switch) = self.generation_switch.decide(Some(self.meta.generation)) else {
            let error = Error::refused(format!(
                "{} has met no council that was recovered from its own; run this on a node of the side to give up, as `banyan doctor` says",
                self.name
            ));
            return self.clients.answer(call, Err(error));
        };
        warn!("giving this council up, as the administrator has asked");
        self.join_new_generation(now, switch);
        self.clients.answer(call, Ok(Response::Done));
    }

    fn join_new_generation(&mut self, now: Instant, switch: Switch) {
        if let Some(instance) = self.meta.instance {
            self.discard_log(now, "the council has been recovered without it");
            self.set_recovery_source(switch.source);
            self.set_instance(now, instance, switch.generation, switch.abandoned);
        }
    }
}
