//! An attempt's [`Wiring`] among the keepers: it knows nodes by position, and they by id.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use banyan_overlay::{Destination, RankSet, frame};
use banyan_pmi::{self as pmi, Job, Wiring, fence};
use banyan_sched::{Failure, NodeId};

use super::io::Output;
use super::run::abridge;
use super::{post, post_to};
use crate::protocol::{ForKeeper, Order, Routed, ToRoot, node_of, rank_of};

/// A failure is repeated this often, until the root has stopped the attempt.
const REPEAT_AFTER: Duration = Duration::from_secs(1);

pub struct Mpi {
    pub wiring: Wiring,
    /// Worked out when first needed, as most jobs have no fence.
    nodes: Option<(Vec<NodeId>, BTreeMap<NodeId, u32>)>,
    failure: Option<(Failure, Instant)>,
}

impl Mpi {
    pub fn new(job: Job, local_tasks: usize) -> Self {
        Self {
            wiring: Wiring::new(job, local_tasks),
            nodes: None,
            failure: None,
        }
    }

    pub fn handle_fence(&mut self, now: Instant, order: &Order, from: NodeId, it: fence::Message) {
        if let Some(&position) = self.nodes(order).1.get(&from) {
            self.wiring.handle_message(now, position, it);
        }
    }

    pub fn handle_ended(&mut self, now: Instant, order: &Order, ended: &RankSet) {
        for node in ended.iter().map(node_of) {
            if let Some(&position) = self.nodes(order).1.get(&node) {
                self.wiring.handle_ended(now, position);
            }
        }
    }

    pub fn stop(&mut self) {
        self.wiring.stop();
        self.failure = None;
    }

    pub fn resend(&mut self, now: Instant) {
        self.wiring.resend(now);
        self.failure.iter_mut().for_each(|(_, at)| *at = now);
    }

    /// Whether the node may report its end. A job that had ended could no longer fail.
    pub fn is_settled(&self) -> bool {
        self.failure.is_none() && !self.wiring.is_needed()
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        let repeat_at = self.failure.as_ref().map(|(_, at)| *at);
        self.wiring
            .poll_timeout()
            .into_iter()
            .chain(repeat_at)
            .min()
    }

    pub fn flush(&mut self, now: Instant, order: &Order, out: &mut VecDeque<Output>) {
        let attempt = order.attempt;
        let tell_root = |message| post(None, false, &Routed::Root(message));
        while let Some(output) = self.wiring.poll_output(now) {
            match output {
                pmi::Output::Pmi(rank, bytes) => out.push_back(Output::Pmi(attempt, rank, bytes)),
                pmi::Output::Pmix(message) => out.push_back(Output::Pmix(attempt, message)),
                pmi::Output::Send(positions, message) => {
                    let (to, bulk) = (self.ranks(order, positions), message.is_bulk());
                    let message =
                        Routed::Keeper(frame::encode(&ForKeeper::Fence(attempt, message)));
                    out.push_back(post_to(Destination::Ranks(to), bulk, &message));
                }
                pmi::Output::Inquire(positions) => {
                    let awaited = self.ranks(order, positions);
                    out.push_back(tell_root(ToRoot::Awaiting(attempt, awaited)));
                }
                pmi::Output::Fail(Failure { exit, clause }) => {
                    let clause = abridge(clause);
                    self.failure = Some((Failure { exit, clause }, now));
                }
            }
        }
        if let Some((failure, at)) = self.failure.as_mut().filter(|(_, at)| *at <= now) {
            *at = now + REPEAT_AFTER;
            out.push_back(tell_root(ToRoot::Failed(attempt, failure.clone())));
        }
    }

    fn nodes(&mut self, order: &Order) -> &(Vec<NodeId>, BTreeMap<NodeId, u32>) {
        let nodes = || order.layout.nodes();
        (self.nodes).get_or_insert_with(|| (nodes().collect(), nodes().zip(0..).collect()))
    }

    fn ranks(&mut self, order: &Order, positions: Vec<u32>) -> RankSet {
        let (nodes, _) = self.nodes(order);
        let rank = |position| rank_of(nodes[position as usize]);
        positions.into_iter().map(rank).collect()
    }
}
