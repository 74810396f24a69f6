//! Connects an attempt's [`PmiSession`] to the other keepers. The session names nodes by their position in
//! the job, and keepers name them by node id.

use std::collections::BTreeMap;
use std::time::Instant;

use banyan_base::{NodeId, NodeSet};
use banyan_pmi::{self as pmi, MpiJob, PmiSession};
use banyan_protocol::{RoutedToKeeper, RunRequest, ToLeader};
use banyan_sched::MpiFailure;

use crate::io::Output;
use crate::{Outputs, send_to_keepers, send_to_leader};

/// The outputs of a session that its run must carry out.
pub enum MpiEvent {
    StartHelper,
    Warn(String),
    Fail(MpiFailure),
}

pub struct MpiBridge {
    pub session: PmiSession,
    /// The node's lowest rank, whose output also carries warnings and the output of spawned jobs.
    pub first_rank: u32,
    /// The node id at each position, and the reverse. Built on first use, as most jobs have no fence.
    nodes: Option<(Vec<NodeId>, BTreeMap<NodeId, u32>)>,
}

impl MpiBridge {
    pub fn new(job: MpiJob) -> Self {
        Self {
            first_rank: job.tasks.first().map_or(0, |task| task.rank),
            session: PmiSession::new(job),
            nodes: None,
        }
    }

    /// Calls `act` with the node's position, if the node is one of the attempt's.
    pub fn with_position(
        &mut self,
        request: &RunRequest,
        node: NodeId,
        act: impl FnOnce(&mut PmiSession, u32),
    ) {
        if let Some(&position) = self.nodes(request).1.get(&node) {
            act(&mut self.session, position);
        }
    }

    /// Moves the session's outputs to `out`, up to the first one that is for the run itself, and returns that.
    pub fn flush(
        &mut self,
        now: Instant,
        request: &RunRequest,
        out: &mut Outputs,
    ) -> Option<MpiEvent> {
        let attempt = request.attempt;
        loop {
            out.push_back(match self.session.poll_output(now)? {
                pmi::Output::Pmi(rank, bytes) => Output::Pmi(attempt, rank, bytes),
                pmi::Output::Pmix(message) => Output::Pmix(attempt, message),
                pmi::Output::Send(positions, message) => {
                    let (to, bulk) = (self.nodes_at(request, positions), message.is_bulk());
                    send_to_keepers(to, bulk, &RoutedToKeeper::Fence(attempt, message))
                }
                pmi::Output::SendToPeers(positions, message) => {
                    let (to, bulk) = (self.nodes_at(request, positions), message.is_bulk());
                    send_to_keepers(to, bulk, &RoutedToKeeper::Peer(attempt, message))
                }
                pmi::Output::CheckEnded(positions) => send_to_leader(ToLeader::FenceStalled(
                    attempt,
                    self.nodes_at(request, positions),
                )),
                pmi::Output::StartHelper => return Some(MpiEvent::StartHelper),
                pmi::Output::Warn(line) => return Some(MpiEvent::Warn(line)),
                pmi::Output::Fail(failure) => return Some(MpiEvent::Fail(failure)),
            });
        }
    }

    fn nodes(&mut self, request: &RunRequest) -> &(Vec<NodeId>, BTreeMap<NodeId, u32>) {
        let nodes = || request.layout.nodes();
        self.nodes
            .get_or_insert_with(|| (nodes().collect(), nodes().zip(0..).collect()))
    }

    fn nodes_at(&mut self, request: &RunRequest, positions: Vec<u32>) -> NodeSet {
        let (nodes, _) = self.nodes(request);
        let node_at = |position| nodes[position as usize];
        positions.into_iter().map(node_at).collect()
    }
}
