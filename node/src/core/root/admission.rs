//! Giving ranks to the agents that ask, in batches.

use std::collections::BTreeMap;

use banyan_overlay::{Admission, Contact, Leader, MAX_NODES, PeerId, Rank};
use banyan_sched::hostlist;

use super::{Context, Gate};
use crate::core::post::Post;
use crate::protocol::{Applicant, Challenge, ToAgent, Verdict};
use crate::state::{Admissible, Command};

const MAX_BATCH: usize = 2048;

#[derive(Default)]
pub struct Admissions {
    /// With the node that each asked.
    waiting: BTreeMap<PeerId, (Applicant, Rank)>,
    gate: Gate,
}

impl Admissions {
    pub fn handle_applicant(&mut self, via: Rank, applicant: Applicant) {
        let is_outdated = self
            .waiting
            .get(&applicant.contact.peer)
            .is_some_and(|(known, _)| known.contact.boot > applicant.contact.boot);
        if self.waiting.len() < MAX_NODES as usize && !is_outdated {
            self.waiting
                .insert(applicant.contact.peer, (applicant, via));
        }
    }

    /// The leader has no tree to ask through before it has a rank.
    pub fn admit_self(&mut self, cx: &mut Context, own: Applicant) -> Option<Verdict> {
        if !self.gate.is_open(cx) {
            return None;
        }
        match cx.state.nodes.admissible(&own) {
            Admissible::Already(rank) => welcome(
                cx,
                rank,
                Leader {
                    term: cx.replica.term(),
                    rank,
                    contact: own.contact,
                },
            ),
            Admissible::NameInUse(rank) => Some(name_in_use(cx, rank)),
            Admissible::No(error) => Some(Verdict::Refused(error)),
            Admissible::Yes => {
                self.gate.propose(cx, admit(vec![own]));
                None
            }
        }
    }

    /// Answers those that it can, and gives the ones that it has welcomed.
    pub fn settle(&mut self, cx: &mut Context) -> Vec<(Rank, Contact)> {
        let (mut welcomed, mut batch) = (Vec::new(), Vec::new());
        let Some(leader) = cx.overlay.leader().filter(|_| self.gate.is_open(cx)) else {
            return welcomed;
        };
        self.waiting.retain(|_, (applicant, via)| {
            let verdict = match cx.state.nodes.admissible(applicant) {
                Admissible::Yes => match impersonated_by(cx, applicant) {
                    Some(rank)
                        if !(applicant.holds_log && cx.state.nodes.voters().contains(rank)) =>
                    {
                        Some(copied_from(cx, rank))
                    }
                    // A voter's directory may have gone to another host, and the council may need it
                    // there. It asks again, and is let in once its old host has nothing to lose.
                    Some(rank) if is_at_work(cx, rank) => None,
                    _ => {
                        batch.push(applicant.clone());
                        return true;
                    }
                },
                Admissible::Already(rank) => {
                    welcomed.push((rank, applicant.contact));
                    welcome(cx, rank, leader)
                }
                Admissible::No(error) => Some(Verdict::Refused(error)),
                // The applicant asks again, and gets the name once its holder is down.
                Admissible::NameInUse(rank) => {
                    if let Some((holder, _)) = cx.state.nodes.get(rank) {
                        let challenge = Challenge {
                            holder: holder.contact.peer,
                            rival: applicant.contact,
                            via: *via,
                        };
                        cx.overlay.tell_agents(rank, ToAgent::Challenge(challenge));
                    }
                    None
                }
            };
            if let Some(verdict) = verdict {
                cx.overlay
                    .tell_agents(*via, ToAgent::Verdict(applicant.contact, Box::new(verdict)));
            }
            false
        });
        if !batch.is_empty() {
            // Nodes with neighbouring names, which tend to share a switch, get neighbouring ranks.
            batch.sort_by(|a, b| hostlist::natural_order(&a.name, &b.name));
            batch.truncate(MAX_BATCH);
            // Two that want one name at one address would take it from each other for ever.
            let losers = batch.windows(2).filter(|pair| {
                pair[0].name == pair[1].name && pair[0].contact.address == pair[1].contact.address
            });
            losers.for_each(|pair| _ = self.waiting.remove(&pair[0].contact.peer));
            self.gate.propose(cx, admit(batch));
        }
        welcomed
    }
}

/// The holder of a name has answered a challenge.
pub fn refuse_rival(cx: &mut Context, challenge: Challenge, holder: Rank) {
    if cx.state.nodes.of_peer(challenge.holder) == Some(holder) {
        let verdict = Box::new(name_in_use(cx, holder));
        cx.overlay
            .tell_agents(challenge.via, ToAgent::Verdict(challenge.rival, verdict));
    }
}

fn admit(mut applicants: Vec<Applicant>) -> Command {
    for applicant in &mut applicants {
        applicant.holds_log = false;
    }
    Command::Admit(applicants)
}

/// The node whose identity the applicant has, if it has neither that node's name nor its address.
fn impersonated_by(cx: &Context, applicant: &Applicant) -> Option<Rank> {
    let rank = cx.state.nodes.of_peer(applicant.contact.peer)?;
    let (member, _) = cx.state.nodes.get(rank)?;
    (member.name != applicant.name && member.contact.address != applicant.contact.address)
        .then_some(rank)
}

fn is_at_work(cx: &Context, rank: Rank) -> bool {
    cx.state.nodes.up().contains(rank) || !cx.state.shares_on(&rank.into()).is_empty()
}

fn copied_from(cx: &Context, original: Rank) -> Verdict {
    let name = cx.state.nodes.name(original);
    Verdict::Refused(format!(
        "the state directory is a copy of that of {name}, which has another name and address; empty it, and this node joins as itself"
    ))
}

fn name_in_use(cx: &Context, holder: Rank) -> Verdict {
    let name = cx.state.nodes.name(holder);
    let address = cx
        .state
        .nodes
        .get(holder)
        .map(|(member, _)| member.contact.address.to_string())
        .unwrap_or_default();
    Verdict::Refused(format!(
        "the name {name} is in use by a live agent at {address}; stop that one, or choose another --name"
    ))
}

fn welcome(cx: &Context, rank: Rank, leader: Leader) -> Option<Verdict> {
    let (nodes, fanout) = (&cx.state.nodes, cx.state.settings.fanout);
    let contact = |rank: Rank| Some((rank, nodes.get(rank)?.0.contact));
    // An uncle and a near rank, in case the proper ancestors are gone.
    let others = [rank.0 / 2, rank.0.saturating_sub(1)]
        .map(Rank)
        .into_iter()
        .filter(|&other| other != rank);
    let adopters = rank
        .ancestors(fanout)
        .chain(others)
        .chain([leader.rank])
        .filter_map(contact)
        .collect();
    Some(Verdict::Welcome {
        instance: cx.state.instance?,
        generation: cx.state.generation,
        origin: cx.overlay.origin(),
        admission: Admission {
            rank,
            fanout,
            leader,
            adopters,
        },
        roster: nodes.roster().version(),
        council: nodes
            .voters()
            .iter()
            .filter_map(contact)
            .map(|(_, contact)| contact)
            .collect(),
    })
}
