//! The state of one fetch, and the choice of the agent to ask next.

use std::time::Instant;

/// The agents that a fetcher can ask for blobs.
#[derive(Clone, Debug, PartialEq)]
pub struct FetchSources<P> {
    /// This agent's parent in the tree.
    pub parent: Option<P>,
    /// The other replicas, beginning with the leader.
    pub replicas: Vec<P>,
    /// Who decides that a blob is lost.
    pub loss_decider: LossDecider,
}

/// Who decides that a blob is lost, so that its fetch can end without it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LossDecider {
    /// This node, which leads or is the only replica. A blob is lost once all other replicas say that they
    /// lack the blob.
    ThisNode,
    /// The leader, which is the first of [`FetchSources::replicas`]. A blob is lost if the leader lacks it.
    Leader,
    /// Nobody, so this node keeps asking.
    Nobody,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum FetchStage<P> {
    /// Is queued to be read from the blob store.
    ReadQueued,
    Reading,
    /// Is queued to be requested from another agent.
    RequestQueued,
    Requested(Source<P>),
}

/// An agent to ask for a blob.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Source<P> {
    /// The parent in the tree, which asks other agents if it lacks the blob.
    Parent(P),
    /// A replica, which answers only from its own cache and blob store.
    Replica(P),
}

/// One blob that is being fetched.
pub(super) struct PendingFetch<P> {
    pub stage: FetchStage<P>,
    /// When the blob was last asked for.
    pub wanted_at: Instant,
    /// The agents that sent `Fetch`. They wait until the blob arrives or is lost.
    pub waiters: Vec<P>,
    /// The agents that sent `FetchLocal`. They wait only for the read from the blob store.
    pub local_waiters: Vec<P>,
    /// Whether to ask other agents if the blob store lacks the blob.
    pub may_ask_peers: bool,
    /// Whether to put the blob into the blob store when it arrives.
    pub is_repair: bool,
    /// Whether the blob store has been read a second time, as the last step before giving up.
    pub was_reread: bool,
    /// The replicas that have been asked.
    asked_replicas: Vec<P>,
    /// The replicas that have answered that they lack the blob.
    pub not_found_on: Vec<P>,
}

pub(super) enum NextSource<P> {
    Ask(Source<P>),
    /// The blob is lost.
    GiveUp,
    /// There is nobody left to ask. The fetch is dropped, and starts afresh when the blob is next wanted.
    Wait,
}

impl<P: Copy + PartialEq> PendingFetch<P> {
    pub fn new(now: Instant, stage: FetchStage<P>) -> Self {
        Self {
            stage,
            wanted_at: now,
            waiters: Vec::new(),
            local_waiters: Vec::new(),
            may_ask_peers: false,
            is_repair: false,
            was_reread: false,
            asked_replicas: Vec::new(),
            not_found_on: Vec::new(),
        }
    }

    pub fn next_source(&mut self, sources: &FetchSources<P>) -> NextSource<P> {
        if !self.is_repair && sources.loss_decider != LossDecider::ThisNode {
            let parent = sources.parent.map(Source::Parent);
            return parent.map_or(NextSource::Wait, NextSource::Ask);
        }
        let is_unasked = |replica: &&P| !self.asked_replicas.contains(replica);
        if let Some(&replica) = sources.replicas.iter().find(is_unasked) {
            self.asked_replicas.push(replica);
            return NextSource::Ask(Source::Replica(replica));
        }
        let lacks = |replica| self.not_found_on.contains(replica);
        match sources.loss_decider {
            LossDecider::ThisNode if sources.replicas.iter().all(lacks) => NextSource::GiveUp,
            LossDecider::Leader if sources.replicas.first().is_some_and(lacks) => {
                NextSource::GiveUp
            }
            _ => NextSource::Wait,
        }
    }
}
