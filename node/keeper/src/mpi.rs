//! Connects an attempt's [`PmiSession`] to the other keepers. The session names nodes by their position in
//! the job, and keepers name them by node id.

use std::collections::BTreeMap;
use std::time::Instant;

use banyan_base::{NodeId, NodeSet};
use banyan_pmi::{self as pmi, MpiJob, PmiSession, fence};
use banyan_protocol::{RoutedToKeeper, RunRequest, ToLeader};
use banyan_sched::MpiFailure;

use crate::io::Output;
use crate::{Outputs, send_to_keepers, send_to_leader};

pub struct MpiBridge {
    pub session: PmiSession,
    /// The node id at each position, and the reverse. Built on first use, as most jobs have no fence.
    nodes: Option<(Vec<NodeId>, BTreeMap<NodeId, u32>)>,
}

impl MpiBridge {
    pub fn new(job: MpiJob, local_tasks: usize) -> Self {
        Self {
            session: PmiSession::new(job, local_tasks),
            nodes: None,
        }
    }

    pub fn handle_fence(
        &mut self,
        now: Instant,
        request: &RunRequest,
        from: NodeId,
        message: fence::Message,
    ) {
        if let Some(&position) = self.nodes(request).1.get(&from) {
            self.session.handle_message(now, position, message);
        }
    }

    pub fn handle_ended(&mut self, now: Instant, request: &RunRequest, ended: &NodeSet) {
        for node in ended.iter() {
            if let Some(&position) = self.nodes(request).1.get(&node) {
                self.session.handle_ended(now, position);
            }
        }
    }

    /// Moves the session's outputs to `out`. Returns a failure if a rank has just caused one that must end
    /// the job.
    pub fn flush(
        &mut self,
        now: Instant,
        request: &RunRequest,
        out: &mut Outputs,
    ) -> Option<MpiFailure> {
        let (attempt, mut failure) = (request.attempt, None);
        while let Some(output) = self.session.poll_output(now) {
            match output {
                pmi::Output::Pmi(rank, bytes) => out.push_back(Output::Pmi(attempt, rank, bytes)),
                pmi::Output::Pmix(message) => out.push_back(Output::Pmix(attempt, message)),
                pmi::Output::Send(positions, message) => {
                    let (to, bulk) = (self.nodes_at(request, positions), message.is_bulk());
                    let message = RoutedToKeeper::Fence(attempt, message);
                    out.push_back(send_to_keepers(to, bulk, &message));
                }
                pmi::Output::CheckEnded(positions) => {
                    let awaited = self.nodes_at(request, positions);
                    out.push_back(send_to_leader(ToLeader::FenceStalled(attempt, awaited)));
                }
                pmi::Output::Fail(new_failure) => failure = Some(new_failure),
            }
        }
        failure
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
