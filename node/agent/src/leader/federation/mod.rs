//! The leader's side of federation: it keeps the links to the parent and the children connected, exchanges
//! their messages, and delegates jobs.

mod applications;
mod calls;
mod connections;
mod delegator;
mod liveness;
mod relay;
mod resource_updates;
mod session;
mod wire;

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use banyan_api::message::{Error, Progress, Response};
use banyan_base::{NodeSet, cbor};
use banyan_overlay::net::{CloseCause, ConnectionId, Event};
use banyan_protocol::SchedScope;
use banyan_sched::{JobId, LinkId};
use banyan_state::federation::{LinkStep, Liveness, PeerViews};
use banyan_state::links::{Link, LinkStage};
use tracing::{info, warn};

use self::applications::Applications;
use self::calls::CallRelay;
use self::connections::{PeerConnections, Purpose, send};
use self::delegator::Delegator;
use self::resource_updates::ResourceReporter;
use self::session::{PeerSession, replace_loopback};
use self::wire::{KeyPurpose, SyncStatus, WireMessage};
use crate::leader::context::Context;
use crate::sending::Answer;

/// After this long without a message, the other end's voters are dialled on each tick.
const REDIAL_AFTER: Duration = Duration::from_millis(1500);
/// After disconnecting a link, an instance dials for this long to tell the other end. Then it only answers.
const DISCONNECT_NOTICE_TIMEOUT: Duration = Duration::from_secs(60);
/// A parent's reason for refusing an application is cut to this length. No reason that this release gives is
/// so long.
const MAX_REFUSAL_BYTES: usize = 512;

#[derive(Default)]
pub struct FederationManager {
    connections: PeerConnections,
    sessions: BTreeMap<LinkId, PeerSession>,
    /// The links that have been dialled since the last tick, each with whether the connection was for an
    /// application to the parent.
    dialled: BTreeSet<(LinkId, bool)>,
    peer_views: PeerViews,
    applications: Applications,
    resource_reporter: ResourceReporter,
    delegator: Delegator,
    pub calls: CallRelay,
    /// The job that this instance runs in.
    enclosing_job: Option<JobId>,
    is_dirty: bool,
}

impl FederationManager {
    pub fn new(term: u64, enclosing_job: Option<JobId>) -> Self {
        Self {
            connections: PeerConnections::new(term),
            enclosing_job,
            is_dirty: true,
            ..Self::default()
        }
    }

    pub fn peer_views(&self) -> &PeerViews {
        &self.peer_views
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        let reporter = self.resource_reporter.poll_timeout();
        let deadlines = [reporter, self.delegator.poll_timeout()];
        deadlines.into_iter().flatten().min()
    }

    /// Called when the replicated state, or the set of nodes that take jobs, has changed.
    pub fn mark_dirty(&mut self) {
        self.is_dirty = true;
        self.resource_reporter.mark_dirty();
        self.delegator.mark_dirty();
    }

    /// Does not count a pause of this agent as silence of the other instances, unless they were silent
    /// before.
    pub fn handle_pause(&mut self, now: Instant) {
        for (&id, session) in &mut self.sessions {
            if !is_silent(&self.peer_views, id) {
                session.last_heard = now;
            }
        }
    }

    pub fn handle_net(&mut self, cx: &mut Context, event: Event) {
        self.is_dirty = true;
        match event {
            Event::LinkConnected(id, address, key) => {
                match self.connections.handle_connected(cx, id, address, key) {
                    Some(Purpose::Link(link)) => self.choose_connection(link),
                    Some(Purpose::Application(link)) => self.send_application(cx, link),
                    Some(Purpose::Invitation(_)) | None => {}
                }
            }
            Event::Frame(connection, bytes) => match cbor::decode(&bytes) {
                Ok(message) => self.handle_message(cx, connection, message),
                Err(error) => warn!("ignoring a malformed message from another instance: {error}"),
            },
            Event::Closed(connection, cause) => match self.connections.handle_closed(connection) {
                Some(Purpose::Link(id)) => self.choose_connection(id),
                Some(Purpose::Application(_)) => {
                    self.applications.is_key_rejected |= cause == CloseCause::WrongKey
                }
                Some(Purpose::Invitation(_)) | None => {}
            },
            Event::Connected { .. } => {}
        }
    }

    fn handle_message(&mut self, cx: &mut Context, connection: ConnectionId, message: WireMessage) {
        let Some(peer) = self.connections.mark_heard(cx.now, connection) else {
            return;
        };
        let origin = peer.address;
        let id = match (peer.purpose, &message) {
            (Purpose::Link(id), _) => id,
            (Purpose::Application(id), WireMessage::ApplyResponse(_)) => id,
            (Purpose::Invitation(secret), WireMessage::Apply(applicant)) => {
                let mut applicant = applicant.clone();
                applicant.addresses = replace_loopback(origin, applicant.addresses);
                let waiting = &mut self.applications.waiting;
                waiting.insert(connection, (secret, applicant));
                return;
            }
            _ => return,
        };
        let link = cx.state.federation().links().get(&id);
        let Some((link, session)) = link.zip(self.sessions.get_mut(&id)) else {
            return;
        };
        if let WireMessage::Sync(sync) = &message
            && !session.accept_generation(cx.now, sync)
        {
            self.connections.close(cx, connection);
            return self.choose_connection(id);
        }
        let view = self.peer_views.entry(id).or_default();
        session.last_heard = cx.now;
        if std::mem::take(&mut view.liveness) != Liveness::Alive {
            info!("{} answers again", describe_peer(link));
            self.delegator.mark_dirty();
            self.resource_reporter.mark_dirty();
        }
        match (message, &link.stage()) {
            (WireMessage::ApplyResponse(response), LinkStage::Requesting(_)) => {
                let response = response.map_err(|mut refusal| {
                    refusal.truncate(refusal.floor_char_boundary(MAX_REFUSAL_BYTES));
                    format!("the parent refuses: {refusal}")
                });
                session.propose(cx, LinkStep::Response(response));
            }
            // Only a parent that has accepted the application knows the link's secret, so its sync message
            // counts as an acceptance.
            (WireMessage::Sync(sync), LinkStage::Requesting(_)) => {
                session.propose(cx, LinkStep::Response(Ok(())));
                session.handle_sync(link, origin, *sync);
            }
            (WireMessage::Sync(sync), _) => session.handle_sync(link, origin, *sync),
            (WireMessage::ResourceUpdate(update), _) if !link.is_parent() => {
                resource_updates::apply_update(view, update);
                self.mark_dirty();
            }
            (WireMessage::Relay(delegation, offset, packet), _) => match link.is_parent() {
                true => self.handle_from_parent(cx, id, delegation, offset, packet),
                false => self.handle_from_child(cx, id, delegation, offset, packet),
            },
            (WireMessage::Call(call), _) if link.is_parent() => {
                self.handle_parents_call(cx, id, *call)
            }
            (WireMessage::CallAnswer(origin, answer), _) if !link.is_parent() && link.is_live() => {
                calls::deliver_answer(cx, link.name(), origin, answer)
            }
            _ => {}
        }
    }

    /// Makes the link's session use its newest connection.
    fn choose_connection(&mut self, id: LinkId) {
        let purpose = Purpose::Link(id);
        let newest = self.connections.with_purpose(purpose).next();
        if let Some(session) = self.sessions.get_mut(&id)
            && session.set_connection(newest)
        {
            self.resource_reporter.handle_new_connection();
        }
    }

    fn send_application(&self, cx: &mut Context, id: LinkId) {
        let purpose = Purpose::Application(id);
        if let Some(link) = cx.state.federation().links().get(&id)
            && matches!(*link.stage(), LinkStage::Requesting(_))
            && let Some(connection) = self.connections.with_purpose(purpose).next()
        {
            let request = cx.state.link_request(link, self.enclosing_job);
            send(cx, connection, &WireMessage::Apply(request));
        }
    }

    pub fn handle_tick(&mut self, cx: &mut Context) {
        self.mark_dirty();
        self.resource_reporter.handle_tick();
        self.calls.handle_tick();
        self.dialled.clear();
        for purpose in self.connections.close_idle(cx) {
            if let Purpose::Link(id) = purpose {
                self.choose_connection(id);
            }
        }
        let links = cx.state.federation().links();
        self.sessions.retain(|id, _| links.contains_key(id));
        self.peer_views
            .retain(|id, _| links.get(id).is_some_and(|link| !link.is_disconnected()));
        for (&id, link) in links {
            let status = self.sync_status(cx, link);
            self.send_application(cx, id);
            let Some(session) = self.sessions.get_mut(&id) else {
                continue;
            };
            let silence = cx.now - session.last_heard;
            let step = match *link.stage() {
                LinkStage::Requesting(_) => self
                    .applications
                    .timeout_message(cx.now, session.last_heard, link)
                    .map(|message| LinkStep::Response(Err(message))),
                LinkStage::Disconnected {
                    is_mutual: true, ..
                } => continue,
                _ => {
                    let step = liveness::timeout_step(cx, id, link, silence);
                    let connections = self.connections.with_purpose(Purpose::Link(id));
                    session.handle_tick(cx, connections, status);
                    step
                }
            };
            if let Some(step) = step.filter(|_| session.in_flight.is_idle(cx)) {
                session.propose(cx, step);
            }
            let view = self.peer_views.entry(id).or_default();
            let liveness = liveness::liveness_after(silence);
            if std::mem::replace(&mut view.liveness, liveness) == Liveness::Alive
                && liveness != Liveness::Alive
                && link.is_live()
            {
                warn!("{} does not answer", describe_peer(link));
            }
        }
    }

    pub fn advance(&mut self, cx: &mut Context, usable: &NodeSet, accepts_jobs: bool) {
        let federation = cx.state.federation();
        let parent = federation.parent().filter(|(_, link)| link.is_live());
        let parent =
            parent.and_then(|(id, link)| Some((link, self.sessions.get(&id)?.connection?)));
        self.resource_reporter.send_changed_pages(
            cx,
            parent,
            usable,
            accepts_jobs,
            &self.peer_views,
        );
        if !std::mem::take(&mut self.is_dirty) {
            return;
        }
        self.connections.update_accepted_keys(cx);
        self.applications.process_waiting(cx);
        for (&id, link) in federation.links() {
            let status = self.sync_status(cx, link);
            let new_session = || PeerSession::new(cx.now, id);
            let session = self.sessions.entry(id).or_insert_with(new_session);
            if !matches!(*link.stage(), LinkStage::Requesting(_)) {
                session.flush(cx, link, status);
            }
            let is_done = *link.stage() == LinkStage::Leaving
                && !link.is_parent()
                && cx.state.delegations_to(id).next().is_none();
            if is_done && session.in_flight.is_idle(cx) {
                session.propose(cx, LinkStep::Disconnect(false));
            }
            self.dial(cx, id, link);
        }
    }

    /// Must be called after the scheduler has run, so that jobs go to this instance's own nodes first.
    pub fn delegate(&mut self, cx: &mut Context, scope: &SchedScope, is_stopping: bool) {
        self.delegator
            .propose_delegations(cx, scope, is_stopping, &self.peer_views);
    }

    fn dial(&mut self, cx: &mut Context, id: LinkId, link: &Link) {
        let silence = cx.now - self.sessions[&id].last_heard;
        let (purpose, key_purpose, secret) = match *link.stage() {
            LinkStage::Requesting(secret) => {
                (Purpose::Application(id), KeyPurpose::Applying, secret)
            }
            LinkStage::Disconnected { is_mutual, .. }
                if is_mutual || silence >= DISCONNECT_NOTICE_TIMEOUT =>
            {
                return;
            }
            _ if link.is_parent() => (Purpose::Link(id), KeyPurpose::ToParent, link.secret()),
            _ => (Purpose::Link(id), KeyPurpose::ToChild, link.secret()),
        };
        let is_connected =
            silence < REDIAL_AFTER && self.connections.with_purpose(purpose).next().is_some();
        let is_applying = purpose != Purpose::Link(id);
        if !is_connected && self.dialled.insert((id, is_applying)) {
            let key = key_purpose.key(secret);
            self.connections.dial(cx, purpose, key, link.addresses());
        }
    }

    fn sync_status(&self, cx: &Context, link: &Link) -> SyncStatus {
        let stalled = self.stalled_depth(cx).filter(|_| !link.is_parent());
        SyncStatus {
            read: link.received(),
            ends_after: link.is_disconnected().then(|| link.outbox().queued_count()),
            stalled: stalled.map(|depth| depth.saturating_add(1)),
            allows_calls: link.is_parent() && link.allows_calls(),
        }
    }

    /// The stored output of remote jobs travels toward their origin through outboxes. Returns the level of
    /// the nearest outbox that is full, if any. 1 is this instance's outbox to its parent, and 2 is the
    /// parent's outbox to the grandparent. Output is stalled for the jobs whose origin is at least that far
    /// up.
    fn stalled_depth(&self, cx: &Context) -> Option<usize> {
        let (id, link) = cx.state.federation().parent()?;
        let inherited = self
            .sessions
            .get(&id)
            .and_then(|session| session.peer_status.stalled);
        link.outbox().is_full().then_some(1).or(inherited)
    }

    /// Whether the job's output must stay on its nodes for now, as an outbox toward its origin is full.
    pub fn is_output_stalled(&self, cx: &Context, job: JobId) -> bool {
        let remote_origin = cx.state.jobs().remote_origin(job);
        let depth = remote_origin.map(|origin| origin.prefix.matches('/').count());
        matches!((depth, self.stalled_depth(cx)), (Some(depth), Some(stalled)) if depth >= stalled)
    }

    /// The answer to [`Await::Link`](banyan_api::message::Await::Link). It is `None` until the other
    /// instance knows that the link has begun or ended, or is out of reach.
    pub fn wait_result(&self, cx: &Context, id: LinkId) -> Option<Answer> {
        let Some(link) = cx.state.federation().links().get(&id) else {
            return Some(Ok(Response::Done));
        };
        let session = self.sessions.get(&id)?;
        let is_known = match &link.stage() {
            LinkStage::Disconnected {
                refusal: Some(refusal),
                ..
            } => return Some(Err(Error::refused(refusal))),
            LinkStage::Requesting(_) | LinkStage::Leaving => return None,
            LinkStage::Joined => session.is_fully_acked(link) && link.received() > 0,
            LinkStage::Disconnected { is_mutual, .. } => *is_mutual,
        };
        (is_known || liveness::liveness_after(cx.now - session.last_heard) != Liveness::Alive)
            .then_some(Ok(Response::Done))
    }

    /// The notices for a waiting client, about the silent children that have some of its jobs.
    pub fn notices(&self, cx: &Context, is_awaited: impl Fn(JobId) -> bool) -> Vec<Progress> {
        let awaited = cx.state.federation().children().filter(|&(id, _)| {
            is_silent(&self.peer_views, id) && cx.state.jobs_on_link(id).any(&is_awaited)
        });
        let notice = |(_, link): (_, &Link)| {
            format!(
                "contact with instance {} is lost; its jobs are given up unless it returns",
                link.name()
            )
        };
        awaited.map(notice).map(Progress::Notice).collect()
    }
}

fn is_silent(views: &PeerViews, id: LinkId) -> bool {
    matches!(views.get(&id), Some(view) if view.liveness != Liveness::Alive)
}

fn describe_peer(link: &Link) -> String {
    match link.is_parent() {
        true => "the parent instance".into(),
        false => format!("the child instance {}", link.name()),
    }
}
