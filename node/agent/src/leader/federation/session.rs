//! The leader's soft state for one link. It sends the messages in the link's outbox to the other instance,
//! and proposes log entries for the messages that the other instance sends.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use banyan_api::federation::MAX_ADDRESSES;
use banyan_overlay::Generation;
use banyan_overlay::net::ConnectionId;
use banyan_sched::{ClusterVersion, LinkId};
use banyan_state::Command;
use banyan_state::federation::LinkStep;
use banyan_state::links::{Link, LinkStage, MAX_BATCH_BYTES, MessageBatch};
use banyan_store::Lookup;

use super::connections::send;
use super::wire::{SyncMessage, SyncStatus, WireMessage};
use crate::leader::context::{Context, InFlight};

/// A batch that is not acknowledged in this time is sent again on the tick.
const RESEND_AFTER: Duration = Duration::from_millis(900);
/// The encoding overhead of each message or environment in a batch.
const ENVELOPE_BYTES: usize = 8;
/// The other end's acknowledgements go into the log with its next batch, on the tick, or once there are this
/// many.
const CONFIRM_EVERY: u64 = 32;
/// A newer generation of the other instance is accepted only once the previous generation has been silent
/// this long.
const NEW_GENERATION_WAIT: Duration = Duration::from_secs(20);

pub struct PeerSession {
    id: LinkId,
    created: Instant,
    /// When the last message from the other end arrived, or this leader first knew of the link.
    pub last_heard: Instant,
    /// The connection for all messages except the sync on each tick, which goes over every connection.
    pub connection: Option<ConnectionId>,
    pub peer_status: SyncStatus,
    /// The generation of the other end, and when it last sent a sync message.
    peer_generation: Option<(Option<Generation>, Instant)>,
    sent_status: Option<SyncStatus>,
    /// The unacknowledged batch: how many messages the outbox has had, up to and including the batch's last,
    /// and when it was sent.
    sent_batch: Option<(u64, Instant)>,
    /// The latest batch received, until it is proposed.
    inbox: Option<MessageBatch>,
    new_addresses: Option<Vec<SocketAddr>>,
    has_ticked: bool,
    pub in_flight: InFlight,
}

/// Replaces loopback IPs with the IP of `origin`, the sender of the addresses. An agent that listens on every
/// address knows itself as loopback until another host has reached it.
pub fn replace_loopback(origin: SocketAddr, mut addresses: Vec<SocketAddr>) -> Vec<SocketAddr> {
    addresses.truncate(MAX_ADDRESSES);
    for address in &mut addresses {
        if address.ip().is_loopback() && !origin.ip().is_loopback() {
            address.set_ip(origin.ip());
        }
    }
    addresses
}

fn recovered_generation(cx: &Context) -> Option<Generation> {
    Some(cx.state.generation()).filter(|generation| generation.count > 0)
}

impl PeerSession {
    pub fn new(now: Instant, id: LinkId) -> Self {
        Self {
            id,
            created: now,
            last_heard: now,
            connection: None,
            peer_status: SyncStatus::default(),
            peer_generation: None,
            sent_status: None,
            sent_batch: None,
            inbox: None,
            new_addresses: None,
            has_ticked: false,
            in_flight: InFlight::default(),
        }
    }

    /// Returns whether the connection has changed. If so, the status and the batch are sent again.
    pub fn set_connection(&mut self, connection: Option<ConnectionId>) -> bool {
        let is_new = std::mem::replace(&mut self.connection, connection) != connection;
        if is_new {
            (self.sent_status, self.sent_batch) = (None, None);
        }
        is_new
    }

    /// Whether to accept a sync message, given its generation. A copy of the other instance that was
    /// recovered on a test host has the link's secret too, and could end the link if its messages were
    /// accepted.
    pub fn accept_generation(&mut self, now: Instant, sync: &SyncMessage) -> bool {
        let generation = sync.generation;
        // A new leader does not know the other end's generation yet. So until `NEW_GENERATION_WAIT` has
        // passed, it rejects a disconnect from any instance that has ever been recovered.
        let unknown = sync.status.ends_after.map(|_| (None, self.created));
        let is_doubted = self
            .peer_generation
            .or(unknown)
            .is_some_and(|(known, heard)| generation > known && now < heard + NEW_GENERATION_WAIT);
        if !is_doubted {
            self.peer_generation = Some((generation, now));
        }
        !is_doubted
    }

    pub fn handle_sync(&mut self, link: &Link, origin: SocketAddr, message: SyncMessage) {
        let (status, addresses) = (message.status, message.addresses);
        // Never lower the count of acknowledged messages, as a deposed leader may still send an older count.
        let read = status.read.min(link.outbox().queued_count());
        self.peer_status = SyncStatus {
            read: read.max(self.peer_status.read),
            ends_after: status.ends_after.or(self.peer_status.ends_after),
            ..status
        };
        if !addresses.is_empty() {
            self.new_addresses =
                Some(replace_loopback(origin, addresses)).filter(|new| *new != link.addresses());
        }
        if let Some(batch) = message.batch {
            self.sent_status.take_if(|_| batch.end() <= link.received());
            self.inbox = Some(batch);
        }
    }

    /// Sends a sync message on each of the link's connections, as the other end may be using any of them.
    pub fn handle_tick(
        &mut self,
        cx: &mut Context,
        connections: impl Iterator<Item = ConnectionId>,
        status: SyncStatus,
    ) {
        self.sent_batch
            .take_if(|(_, at)| cx.now >= *at + RESEND_AFTER);
        self.has_ticked = true;
        let message = WireMessage::Sync(Box::new(SyncMessage {
            status,
            generation: recovered_generation(cx),
            addresses: cx.state.voter_addresses(),
            batch: None,
        }));
        connections.for_each(|connection| send(cx, connection, &message));
    }

    /// Whether the other end has acknowledged every message in the outbox.
    pub fn is_fully_acked(&self, link: &Link) -> bool {
        self.acked_count(link) == link.outbox().queued_count()
    }

    /// How many messages the other end has acknowledged. The count is clamped, because a link that has ended
    /// at both ends has a new outbox, which counts from 0 again.
    fn acked_count(&self, link: &Link) -> u64 {
        let read = self.peer_status.read;
        read.clamp(link.outbox().acked(), link.outbox().queued_count())
    }

    pub fn propose(&mut self, cx: &mut Context, step: LinkStep) {
        self.in_flight.propose(cx, Command::Link(self.id, step));
    }

    pub fn flush(&mut self, cx: &mut Context, link: &Link, status: SyncStatus) {
        if self.in_flight.is_idle(cx) {
            self.propose_received(cx, link);
        }
        let Some(connection) = self.connection else {
            return;
        };
        let read = self.acked_count(link);
        self.sent_batch.take_if(|(end, _)| *end <= read);
        let batch = match self.sent_batch {
            Some(_) => None,
            None => next_batch(cx, link, read),
        };
        if batch.is_some() || self.sent_status != Some(status) {
            self.sent_status = Some(status);
            if let Some(batch) = &batch {
                self.sent_batch = Some((batch.end(), cx.now));
            }
            let message = SyncMessage {
                status,
                generation: recovered_generation(cx),
                addresses: Vec::new(),
                batch,
            };
            send(cx, connection, &WireMessage::Sync(Box::new(message)));
        }
    }

    /// Proposes what the other end has sent. If the log refuses it, the other end sends it again.
    fn propose_received(&mut self, cx: &mut Context, link: &Link) {
        // This comes first, so that calls work by the time that the child's `instance join` returns.
        if self.peer_status.allows_calls
            && !link.allows_calls()
            && link.is_live()
            && !link.is_parent()
            && cx.state.version() >= ClusterVersion::V2
        {
            return self.propose(cx, LinkStep::AllowCalls);
        }
        let is_next = |batch: &MessageBatch| (batch.first..batch.end()).contains(&link.received());
        let batch = self.inbox.take().filter(is_next);
        let unconfirmed = self.acked_count(link) - link.outbox().acked();
        let is_due = std::mem::take(&mut self.has_ticked)
            || link.outbox().is_full()
            || unconfirmed >= CONFIRM_EVERY;
        if batch.is_some() || (unconfirmed > 0 && is_due) {
            let step = LinkStep::Receive(self.peer_status.read, batch.unwrap_or_default());
            self.propose(cx, step);
        } else if let Some(addresses) = self.new_addresses.take() {
            self.propose(cx, LinkStep::Moved(addresses));
        } else if let Some(count) = self.peer_status.ends_after
            && link.received() >= count
            && !matches!(*link.stage(), LinkStage::Disconnected { is_mutual, .. } if is_mutual)
        {
            self.propose(cx, LinkStep::Disconnect(true));
        }
    }
}

/// Packs the outbox's messages from number `first` on, with their environments, up to the size limit. A
/// message whose environment is lost or too large is sent without it, and the receiver refuses the job.
fn next_batch(cx: &mut Context, link: &Link, first: u64) -> Option<MessageBatch> {
    let mut batch = MessageBatch {
        first,
        ..MessageBatch::default()
    };
    let (mut room, mut packed) = (MAX_BATCH_BYTES + ENVELOPE_BYTES, Vec::new());
    for (message, environment) in link.outbox().after(first) {
        let Some(left) = room.checked_sub(message.len() + ENVELOPE_BYTES) else {
            break;
        };
        room = left;
        let needed = environment.filter(|hash| !packed.contains(hash));
        match needed.map(|hash| cx.blob(hash)) {
            Some(Lookup::Ready(bytes)) if bytes.len() + ENVELOPE_BYTES <= room => {
                room -= bytes.len() + ENVELOPE_BYTES;
                packed.extend(needed);
                batch.environments.push(bytes);
            }
            Some(Lookup::Ready(_)) if !batch.messages.is_empty() => break,
            Some(Lookup::Pending) => break,
            Some(Lookup::Ready(_) | Lookup::Lost(_)) | None => {}
        }
        batch.messages.push(message.clone());
    }
    (!batch.messages.is_empty()).then_some(batch)
}
