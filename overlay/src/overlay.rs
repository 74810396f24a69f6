//! Links, roster, mesh, tree and beat as one state machine.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tracing::warn;

use crate::beat::Beat;
use crate::links::{self, Links};
use crate::mesh::{self, Mesh};
use crate::net::{self, Address, Command, Lane};
use crate::tree::{self, Move, Place, Tree, View};
use crate::{
    Contact, Destination, Edge, Generation, Greeting, InstanceId, Leader, Origin, PageCache,
    PeerId, Rank, RankSet, Rival, Roster, SeedAnswer, Twin, Wire,
};

/// A timer that fires this late shows that the agent itself did not run.
const PAUSE: Duration = Duration::from_millis(250);

/// What the leader gives a node that it admits.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Admission {
    /// The node's rank.
    pub rank: Rank,
    /// The tree's fanout.
    pub fanout: u32,
    /// Who admits it.
    pub leader: Leader,
    /// Its proper ancestors and some others, which it can ask before it has a roster.
    pub adopters: Vec<(Rank, Contact)>,
}

/// What the overlay tells its user. `D` is the user's message to one other agent.
#[derive(Debug)]
pub enum Event<D> {
    /// From [`Overlay::send_direct`].
    Direct(Contact, D),
    /// From [`Overlay::send`], by each of these nodes.
    Packet(RankSet, Bytes),
    /// There is a new path to the root. Whatever is unacknowledged may have been lost.
    Rerouted,
    /// The roster has changed.
    Roster,
    /// Time for periodic work.
    Beat,
    /// This agent did not run for about this long.
    Paused(Duration),
    /// The answer to [`Overlay::dial_seed`].
    Seed(usize, SeedAnswer),
    /// An agent on the other side of a recovery has just been refused.
    Rival(Box<Rival>),
    /// This live node has the same identity as this agent, and the better claim to it.
    Twin(Twin),
}

#[derive(Serialize, Deserialize)]
enum Message<D> {
    Mesh(mesh::Message),
    Tree(tree::Message),
    Direct(D),
}

impl<D: Wire> Wire for Message<D> {
    fn lane(&self) -> Lane {
        match self {
            Self::Mesh(message) => message.lane(),
            Self::Tree(message) => message.lane(),
            Self::Direct(message) => message.lane(),
        }
    }

    fn expects_answer(&self) -> bool {
        match self {
            Self::Mesh(message) => message.expects_answer(),
            Self::Tree(message) => message.expects_answer(),
            Self::Direct(message) => message.expects_answer(),
        }
    }
}

/// What an agent has once it holds a rank.
struct Seat {
    mesh: Mesh,
    tree: Tree,
}

/// One agent's part of the overlay. Until it is admitted it can only send direct messages.
pub struct Overlay<D> {
    links: Links<Message<D>>,
    seat: Option<Seat>,
    /// How many seats it has had in this boot.
    seats: u64,
    roster: Roster,
    pages: PageCache,
    beat: Beat,
    rng: fastrand::Rng,
    events: VecDeque<Event<D>>,
}

impl<D: Wire> Overlay<D> {
    /// An agent that holds no rank yet.
    pub fn new(
        now: Instant,
        peer: PeerId,
        listen: SocketAddr,
        greeting: Greeting,
        pages: PageCache,
        seed: u64,
    ) -> Self {
        Self {
            links: Links::new(now, peer, listen, greeting),
            seat: None,
            seats: 0,
            roster: Roster::default(),
            pages,
            beat: Beat::new(now),
            rng: fastrand::Rng::with_seed(seed),
            events: VecDeque::new(),
        }
    }

    /// Where others can reach this agent, as far as it knows.
    pub fn contact(&self) -> Contact {
        self.links.contact()
    }

    /// This node's rank.
    pub fn rank(&self) -> Option<Rank> {
        self.tree().map(Tree::rank)
    }

    /// This agent's copy of the roster.
    pub fn roster(&self) -> &Roster {
        &self.roster
    }

    /// The latest leader that it has heard of.
    pub fn leader(&self) -> Option<Leader> {
        self.seat.as_ref().map(|seat| seat.mesh.leader())
    }

    /// Whether it has a path to the root, or is the root.
    pub fn is_attached(&self) -> bool {
        self.tree().is_some_and(Tree::is_attached)
    }

    /// Whether it is the root.
    pub fn is_root(&self) -> bool {
        self.tree().is_some_and(Tree::is_root)
    }

    /// Whether it lacks a rank, or a parent that answers.
    pub fn is_orphaned(&self) -> bool {
        self.tree().is_none_or(Tree::is_orphaned)
    }

    /// Whether the instance is stopping.
    pub fn is_halting(&self) -> bool {
        self.tree().is_some_and(Tree::is_halting)
    }

    /// The edge that it holds as a child.
    pub fn parent(&self) -> Option<Edge> {
        self.tree()?.parent()
    }

    /// Its latest change of parent, once.
    pub fn take_move(&mut self) -> Option<Move> {
        self.seat.as_mut()?.tree.take_move()
    }

    /// The fanout by which it seeks its parent.
    pub fn fanout(&self) -> Option<u32> {
        self.tree().map(Tree::fanout)
    }

    /// Changes that.
    pub fn set_fanout(&mut self, fanout: u32) {
        if let Some(seat) = &mut self.seat {
            seat.tree.set_fanout(fanout);
        }
    }

    /// The edges that it holds as a parent.
    pub fn children(&self) -> impl Iterator<Item = Edge> {
        self.tree().into_iter().flat_map(Tree::children)
    }

    /// This node and those below it.
    pub fn subtree(&self) -> Option<&RankSet> {
        self.tree().map(Tree::subtree)
    }

    /// Nodes that are up, but have failed a probe and not refuted it.
    pub fn suspects(&self) -> RankSet {
        self.seat
            .as_ref()
            .map(|seat| seat.mesh.suspects())
            .unwrap_or_default()
    }

    /// Whether `rank` is suspect and has had its time to refute it.
    pub fn is_confirmed_suspect(&self, now: Instant, rank: Rank) -> bool {
        self.seat
            .as_ref()
            .is_some_and(|seat| seat.mesh.is_confirmed(now, rank))
    }

    /// Connections, open or being made.
    pub fn connection_count(&self) -> usize {
        self.links.connection_count()
    }

    /// Whether a direct message to `peer` would leave at once, on a connection that seems sound.
    pub fn is_connected(&self, now: Instant, peer: PeerId) -> bool {
        self.links.is_connected(now, peer)
    }

    /// From now on, talks only to agents of this instance and generation, or of none. See
    /// [`Greeting::abandoned`].
    pub fn belong_to(
        &mut self,
        instance: InstanceId,
        generation: Generation,
        abandoned: Option<Generation>,
    ) {
        self.links.belong_to(instance, generation, abandoned);
    }

    /// See [`Greeting::origin`].
    pub fn origin(&self) -> Option<Origin> {
        self.links.greeting().origin
    }

    /// Changes that, for all later greetings.
    pub fn set_origin(&mut self, origin: Option<Origin>) {
        self.links.set_origin(origin);
    }

    /// Some of the agents of other generations that this one has met lately.
    pub fn rivals(&self) -> impl Iterator<Item = &Rival> {
        self.links.rivals()
    }

    /// Dials those. Each that still is a rival gives another [`Event::Rival`].
    pub fn visit_rivals(&mut self, now: Instant) {
        self.links.visit_rivals(now);
    }

    /// Takes a rank, or only the new addresses if it has that rank already.
    pub fn admit(&mut self, now: Instant, admission: Admission) {
        let Admission {
            rank,
            fanout,
            leader,
            adopters: hints,
        } = admission;
        if let Some(seat) = self.seat.as_mut().filter(|seat| seat.tree.rank() == rank) {
            seat.mesh.hear_leader(leader);
            return seat.tree.set_hints(now, hints);
        }
        self.depart(now);
        self.links.set_rank(Some(rank));
        self.seats += 1;
        let place = Place {
            rank,
            fanout: fanout.max(2),
            hints,
        };
        let tree = Tree::new(now, place, self.seats << 48, self.rng.fork());
        self.seat = Some(Seat {
            mesh: Mesh::new(rank, self.contact().boot, leader),
            tree,
        });
        self.share_slack();
    }

    /// Gives up its rank and its roster, and tells its parent and children.
    pub fn depart(&mut self, now: Instant) {
        self.flush(now);
        if let Some(seat) = &mut self.seat {
            seat.tree.depart();
        }
        self.drain_tree(now);
        self.seat = None;
        self.links.set_rank(None);
        self.roster = Roster::default();
    }

    /// Becomes the root for a term, or with `None` stops being it.
    pub fn lead(&mut self, now: Instant, term: Option<u64>) {
        let contact = self.contact();
        let Some(Seat { mesh, tree }) = &mut self.seat else {
            return;
        };
        tree.stop_leading();
        if let Some(term) = term {
            let leader = Leader {
                term,
                rank: tree.rank(),
                contact,
            };
            mesh.lead(leader);
            mesh.restart_clocks(now);
            tree.lead(leader);
        }
    }

    /// On the root: sends a newer roster down the tree.
    pub fn publish(&mut self, roster: &Roster) {
        if roster.version() > self.roster.version() {
            self.roster = roster.clone();
            self.handle_roster();
        }
    }

    /// On the root: tells every node that the instance is stopping.
    pub fn halt(&mut self) {
        if let Some(seat) = &mut self.seat {
            seat.tree.halt();
        }
    }

    /// Sends a payload through the tree, which may lose or repeat it. Equal short payloads for
    /// the root may arrive as one.
    pub fn send(&mut self, to: Destination, payload: Bytes, bulk: bool) {
        if let Some(seat) = &mut self.seat {
            seat.tree.send_packet(to, payload, bulk);
        }
    }

    /// Sends a message straight to another agent.
    pub fn send_direct(&mut self, now: Instant, to: Contact, message: D) {
        self.links.send(now, to, &Message::Direct(message));
    }

    /// Finds out who listens at `address`. Answered by one [`Event::Seed`] with this `index`.
    pub fn dial_seed(&mut self, now: Instant, index: usize, address: Address) {
        self.links.dial_seed(now, index, address);
    }

    /// Closes the connections to `peer`, unless the tree uses them.
    pub fn hang_up(&mut self, peer: PeerId) {
        if !self
            .children()
            .chain(self.parent())
            .any(|edge| edge.contact.peer == peer)
        {
            self.links.hang_up(peer);
        }
    }

    /// Takes what the network reports.
    pub fn handle_net(&mut self, now: Instant, event: net::Event) {
        let (contact, mut events) = (self.contact(), Vec::new());
        self.links
            .handle_event(now, event, &self.roster, &mut events);
        self.share_slack();
        events
            .into_iter()
            .for_each(|event| self.handle_link(now, event));
        // An agent that listens on every address learns its own from the first remote peer.
        if self.contact() != contact {
            match self.tree().and_then(Tree::term) {
                Some(term) => self.lead(now, Some(term)),
                None => self
                    .events
                    .extend(self.is_attached().then_some(Event::Rerouted)),
            }
        }
    }

    /// Does what is due.
    pub fn handle_timeout(&mut self, now: Instant) {
        if let Some(late) = now
            .checked_duration_since(self.poll_timeout())
            .filter(|&late| late >= PAUSE)
        {
            warn!("this agent did not run for {late:.1?}; its node is short of CPU or was paused");
            self.events.push_back(Event::Paused(late));
            if let Some(seat) = &mut self.seat {
                seat.mesh.handle_pause(now);
                seat.tree.handle_pause(now);
            }
        }
        if let Some(count) = self.beat.fire(now) {
            self.events.push_back(Event::Beat);
            let mut events = Vec::new();
            self.links.handle_beat(now, &mut events);
            self.share_slack();
            events
                .into_iter()
                .for_each(|event| self.handle_link(now, event));
            if let Some(Seat { mesh, tree }) = &mut self.seat {
                mesh.handle_beat(now, count, &self.roster);
                tree.handle_beat(
                    now,
                    &View {
                        roster: &self.roster,
                        mesh,
                        beat: &self.beat,
                    },
                );
            }
        }
        if let Some(seat) = &mut self.seat {
            seat.mesh.handle_timeout(now, &self.roster);
            seat.tree.handle_timeout(now);
        }
    }

    /// When to call [`Self::handle_timeout`].
    pub fn poll_timeout(&self) -> Instant {
        let deadlines = self
            .seat
            .iter()
            .flat_map(|seat| [seat.mesh.poll_timeout(), seat.tree.poll_timeout()]);
        deadlines.flatten().fold(self.beat.next(), Instant::min)
    }

    /// The next event for the user.
    pub fn poll_event(&mut self, now: Instant) -> Option<Event<D>> {
        if self.events.is_empty() {
            self.seat.as_mut()?.tree.settle();
            self.drain_tree(now);
        }
        self.events.pop_front()
    }

    /// Sends all that has gathered. Call it when the events are handled, for the largest batches.
    pub fn flush(&mut self, now: Instant) {
        let Some(seat) = &mut self.seat else { return };
        seat.tree.flush(
            now,
            &View {
                roster: &self.roster,
                mesh: &seat.mesh,
                beat: &self.beat,
            },
        );
        self.drain_tree(now);
        while let Some((to, message)) = self
            .seat
            .as_mut()
            .and_then(|seat| seat.mesh.poll_message(&self.roster))
        {
            self.links.send(now, to, &Message::Mesh(message));
        }
    }

    /// The next thing for the network to do.
    pub fn poll_command(&mut self) -> Option<Command> {
        self.links.poll_command()
    }

    fn tree(&self) -> Option<&Tree> {
        self.seat.as_ref().map(|seat| &seat.tree)
    }

    fn share_slack(&mut self) {
        if let Some(Seat { mesh, tree }) = &mut self.seat {
            mesh.set_slack(self.links.slack());
            tree.set_slack(self.links.slack());
        }
    }

    fn handle_link(&mut self, now: Instant, event: links::Event<Message<D>>) {
        match (event, &mut self.seat) {
            (links::Event::Message(from, Message::Direct(message)), _) => {
                self.events.push_back(Event::Direct(from, message))
            }
            (links::Event::Seed(index, answer), _) => {
                self.events.push_back(Event::Seed(index, answer))
            }
            (links::Event::Rival(rival), _) => self.events.push_back(Event::Rival(rival)),
            (links::Event::Twin(twin), _) => self.events.push_back(Event::Twin(twin)),
            (links::Event::Message(from, Message::Mesh(message)), Some(Seat { mesh, tree })) => {
                let leader = mesh.leader();
                mesh.handle_message(now, from, message, &self.roster);
                if mesh.leader() != leader {
                    tree.hurry(now);
                }
            }
            (links::Event::Message(from, Message::Tree(message)), Some(Seat { mesh, tree })) => {
                tree.handle_message(
                    now,
                    from,
                    message,
                    &View {
                        roster: &self.roster,
                        mesh,
                        beat: &self.beat,
                    },
                );
                self.drain_tree(now);
            }
            (links::Event::Disturbed(peer), Some(seat)) => seat.tree.handle_disturbance(peer),
            (_, None) => {}
        }
    }

    fn handle_roster(&mut self) {
        self.events.push_back(Event::Roster);
        if let Some(seat) = &mut self.seat {
            seat.mesh.handle_roster(&self.roster);
        }
    }

    fn drain_tree(&mut self, now: Instant) {
        while let Some(Seat { mesh, tree }) = &mut self.seat
            && let Some(output) = tree.poll_output()
        {
            match output {
                tree::Output::Send(to, message) => {
                    self.links.send(now, to, &Message::Tree(message))
                }
                tree::Output::Deliver { from, payload } => {
                    self.events.push_back(Event::Packet(from, payload))
                }
                tree::Output::Rerouted => self.events.push_back(Event::Rerouted),
                tree::Output::Silent(rank) => mesh.probe(now, rank, &self.roster),
                tree::Output::Phase(phase) => self.beat.align(now, phase),
                tree::Output::Leader(leader) if leader.term > mesh.leader().term => {
                    mesh.hear_leader(leader);
                    tree.hurry(now);
                }
                tree::Output::Leader(_) => {}
                tree::Output::Roster(delta) => {
                    self.roster.apply(delta, &self.pages);
                    self.handle_roster();
                }
            }
        }
    }
}
