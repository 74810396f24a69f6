//! Admits the agents that ask to join, in batches, and answers each with its node id or a refusal.

use std::collections::BTreeMap;

use banyan_base::NodeId;
use banyan_overlay::{Contact, LeaderHint, MAX_NODES, NodeAdmission, PeerId};
use banyan_protocol::{JoinRequest, JoinResponse, NameChallenge, ToAgent};
use banyan_sched::hostlist;
use banyan_state::{Command, JoinCheck};

use super::presence::Presence;
use crate::leader::context::{Context, InFlight};

const MAX_BATCH: usize = 2048;

#[derive(Default)]
pub struct Admissions {
    /// The unanswered requests, each with the node that relayed it.
    waiting: BTreeMap<PeerId, (JoinRequest, NodeId)>,
    in_flight: InFlight,
}

impl Admissions {
    pub fn handle_join_request(&mut self, via: NodeId, request: JoinRequest) {
        let Contact { peer, boot, .. } = request.contact;
        let is_outdated =
            matches!(self.waiting.get(&peer), Some((known, _)) if known.contact.boot > boot);
        if self.waiting.len() < MAX_NODES as usize && !is_outdated {
            self.waiting.insert(peer, (request, via));
        }
    }

    /// Admits the leader's own agent, which has no tree to ask through until it has a node id.
    pub fn admit_self(&mut self, cx: &mut Context, own: JoinRequest) -> Option<JoinResponse> {
        if !self.in_flight.is_idle(cx) {
            return None;
        }
        match cx.state.nodes().check_join(&own) {
            JoinCheck::AlreadyMember(node) => {
                let leader = LeaderHint {
                    term: cx.replica.term(),
                    node,
                    contact: own.contact,
                };
                welcome(cx, node, leader)
            }
            JoinCheck::NameInUse(node) => Some(refuse_name_in_use(cx, node)),
            JoinCheck::Refused(error) => Some(JoinResponse::Refused(error)),
            JoinCheck::Allowed => {
                self.in_flight.propose(cx, admit_command(vec![own]));
                None
            }
        }
    }

    /// Answers the requests that need no new entry, and proposes the admission of the others.
    pub fn process_requests(&mut self, cx: &mut Context, presence: &mut Presence) {
        let Some(leader) = cx.overlay.leader().filter(|_| self.in_flight.is_idle(cx)) else {
            return;
        };
        let mut batch = Vec::new();
        self.waiting.retain(|_, (request, via)| {
            let response = match cx.state.nodes().check_join(request) {
                JoinCheck::Allowed => match duplicated_node(cx, request) {
                    Some(node)
                        if !(request.has_replica && cx.state.nodes().voters().contains(node)) =>
                    {
                        Some(refuse_copied_directory(cx, node))
                    }
                    // A voter's directory may have moved to another host, where the council may need it.
                    // The joiner asks again, and is admitted once the old host is down and has no jobs.
                    Some(node) if is_up_or_has_jobs(cx, node) => None,
                    _ => {
                        batch.push(request.clone());
                        return true;
                    }
                },
                JoinCheck::AlreadyMember(node) => {
                    presence.handle_admitted(node, request.contact);
                    welcome(cx, node, leader)
                }
                JoinCheck::Refused(error) => Some(JoinResponse::Refused(error)),
                // If the name's owner answers the challenge, the joiner is refused. Otherwise the joiner asks
                // again, and gets the name once the owner is marked down. A challenge is a message that asks
                // the owner for a sign of life.
                JoinCheck::NameInUse(node) => {
                    if let Some(owner) = cx.state.nodes().contact(node) {
                        let challenge = NameChallenge {
                            owner: owner.peer,
                            contender: request.contact,
                            via: *via,
                        };
                        cx.send_to_agents(node, ToAgent::Challenge(challenge));
                    }
                    None
                }
            };
            if let Some(response) = response {
                let message = ToAgent::JoinResponse(request.contact, Box::new(response));
                cx.send_to_agents(*via, message);
            }
            false
        });
        if !batch.is_empty() {
            // Nodes with neighbouring names, which tend to share a switch, get neighbouring node ids.
            batch.sort_by(|a, b| hostlist::natural_order(&a.name, &b.name));
            batch.truncate(MAX_BATCH);
            // Two agents that want one name at one address would replace each other for ever, so only one of
            // the requests stays in `waiting`.
            let losers = batch.windows(2).filter(|pair| {
                pair[0].name == pair[1].name && pair[0].contact.address == pair[1].contact.address
            });
            losers.for_each(|pair| _ = self.waiting.remove(&pair[0].contact.peer));
            self.in_flight.propose(cx, admit_command(batch));
        }
    }
}

/// The owner of a name has answered a challenge and so is alive. Refuses the agent that wanted the name.
pub fn refuse_contender(cx: &mut Context, challenge: NameChallenge, owner: NodeId) {
    if cx.state.nodes().node_of_peer(challenge.owner) == Some(owner) {
        let response = Box::new(refuse_name_in_use(cx, owner));
        let message = ToAgent::JoinResponse(challenge.contender, response);
        cx.send_to_agents(challenge.via, message);
    }
}

/// Clears `has_replica`, which is only for the leader and is not stored in the log.
fn admit_command(mut join_requests: Vec<JoinRequest>) -> Command {
    for request in &mut join_requests {
        request.has_replica = false;
    }
    Command::Admit(join_requests)
}

/// The node with the joiner's peer id, if both its name and its address differ from the joiner's. The
/// joiner's state directory is then a copy of that node's.
fn duplicated_node(cx: &Context, request: &JoinRequest) -> Option<NodeId> {
    let node = cx.state.nodes().node_of_peer(request.contact.peer)?;
    let (member, _) = cx.state.nodes().get(node)?;
    (member.name != request.name && member.contact.address != request.contact.address)
        .then_some(node)
}

fn is_up_or_has_jobs(cx: &Context, node: NodeId) -> bool {
    cx.state.nodes().is_up(node) || !cx.state.shares_on(&node.into()).is_empty()
}

fn refuse_copied_directory(cx: &Context, original: NodeId) -> JoinResponse {
    let name = cx.state.nodes().name(original);
    JoinResponse::Refused(format!(
        "the state directory is a copy of that of {name}, which has another name and address; empty it, and this node joins as itself"
    ))
}

fn refuse_name_in_use(cx: &Context, owner: NodeId) -> JoinResponse {
    let name = cx.state.nodes().name(owner);
    let contact = cx.state.nodes().contact(owner);
    let address = contact.map_or(String::new(), |contact| contact.address.to_string());
    JoinResponse::Refused(format!(
        "the name {name} is in use by a live agent at {address}; stop that one, or choose another --name"
    ))
}

fn welcome(cx: &Context, node: NodeId, leader: LeaderHint) -> Option<JoinResponse> {
    let (node_table, fanout) = (cx.state.nodes(), cx.state.settings().fanout);
    let contact = |node| node_table.contact(node);
    // Two more possible parents with lower ids, in case the ideal ancestors are gone.
    let others = [node.0 / 2, node.0.saturating_sub(1)].map(NodeId);
    let parent_hints = node
        .ancestors(fanout)
        .chain(others.into_iter().filter(|&other| other != node))
        .chain([leader.node])
        .filter_map(|hint| Some((hint, contact(hint)?)))
        .collect();
    Some(JoinResponse::Welcome {
        instance: cx.state.instance()?,
        generation: cx.state.generation(),
        origin: cx.overlay.recovery_source(),
        admission: NodeAdmission {
            node,
            fanout,
            leader,
            parent_hints,
        },
        member_list_version: node_table.member_list().version(),
        council: node_table.voters().iter().filter_map(contact).collect(),
    })
}
