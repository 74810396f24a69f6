//! Fences of some of the job's nodes. Each is a [`Fence`] of its own that is used once, and in which a node's position
//! is its index among those nodes.
//!
//! A node has no state for a fence before it enters or after it leaves, so a late message leaves nothing behind. The
//! gatherer therefore drops the offers that come before it has entered, and asks for them again when it does.

use std::collections::BTreeMap;
use std::time::Instant;

use bytes::Bytes;

use super::{Body, Output, Outputs, send};
use crate::fence::{self, Fence, FenceError, Interface, MAX_BYTES};

pub struct SubsetFences {
    position: u32,
    open: BTreeMap<u64, OpenFence>,
    /// The sum of [`Fence::bytes`].
    bytes: u64,
}

struct OpenFence {
    request: u64,
    nodes: Vec<u32>,
    fence: Fence,
}

impl OpenFence {
    fn index_of(&self, node: u32) -> Option<u32> {
        self.nodes
            .binary_search(&node)
            .ok()
            .map(|index| index as u32)
    }
}

impl SubsetFences {
    pub(super) fn new(position: u32) -> Self {
        Self {
            position,
            open: BTreeMap::new(),
            bytes: 0,
        }
    }

    pub fn open_count(&self) -> usize {
        self.open.len()
    }

    /// Whether this node may enter the fence `id` of `nodes`, in a job of `node_count` nodes.
    pub fn is_valid(&self, id: u64, nodes: &[u32], node_count: u32) -> bool {
        nodes.is_sorted_by(|lower, higher| lower < higher)
            && nodes.last() < Some(&node_count)
            && nodes.contains(&self.position)
            && !self.open.contains_key(&id)
    }

    /// Enters a fence that [is valid](Self::is_valid). [`Output::Fenced`] will name `request`.
    pub fn enter(
        &mut self,
        now: Instant,
        request: u64,
        id: u64,
        nodes: Vec<u32>,
        pieces: Vec<Bytes>,
        out: &mut Outputs,
    ) {
        let index = nodes.partition_point(|&node| node < self.position);
        let fence = Fence::new(index as u32, nodes.len() as u32);
        self.open.insert(
            id,
            OpenFence {
                request,
                nodes,
                fence,
            },
        );
        self.update(now, id, out, |open| {
            open.fence.enter(now, Interface::Pmix, pieces)
        });
        self.update(now, id, out, |open| open.fence.request_offers());
    }

    pub(super) fn handle_message(
        &mut self,
        now: Instant,
        from: u32,
        id: u64,
        message: fence::Message,
        out: &mut Outputs,
    ) {
        match self.open.get(&id).and_then(|open| open.index_of(from)) {
            Some(index) => self.update(now, id, out, |open| {
                open.fence.handle_message(now, index, message)
            }),
            None => {
                if let Some(answer) = message.late_answer() {
                    send([from], Body::Fence(id, answer), out);
                }
            }
        }
    }

    pub(super) fn handle_ended(&mut self, now: Instant, node: u32, out: &mut Outputs) {
        for id in Vec::from_iter(self.open.keys().copied()) {
            self.update(now, id, out, |open| {
                if let Some(index) = open.index_of(node) {
                    open.fence.handle_ended(now, index);
                }
            });
        }
    }

    pub(super) fn is_broadcasting(&self) -> bool {
        self.open.values().any(|open| open.fence.is_broadcasting())
    }

    pub(super) fn resend(&mut self, now: Instant) {
        self.open
            .values_mut()
            .for_each(|open| open.fence.resend(now));
    }

    pub(super) fn handle_timeout(&mut self, now: Instant, out: &mut Outputs) {
        for id in Vec::from_iter(self.open.keys().copied()) {
            self.update(now, id, out, |open| open.fence.handle_timeout(now));
        }
    }

    pub(super) fn poll_timeout(&self) -> Option<Instant> {
        self.open
            .values()
            .filter_map(|open| open.fence.poll_timeout())
            .min()
    }

    /// Applies `act` to an open fence, passes on the fence's outputs, and drops the fence if it is over.
    fn update(
        &mut self,
        now: Instant,
        id: u64,
        out: &mut Outputs,
        act: impl FnOnce(&mut OpenFence),
    ) {
        let Some(mut open) = self.open.remove(&id) else {
            return;
        };
        self.bytes -= open.fence.bytes();
        act(&mut open);
        if self.bytes + open.fence.bytes() > MAX_BYTES {
            return out.push_back(Output::Fenced(open.request, Err(FenceError::TooLarge)));
        }
        let OpenFence {
            request,
            nodes,
            fence,
        } = &mut open;
        let positions =
            |indices: Vec<u32>| Vec::from_iter(indices.iter().map(|&index| nodes[index as usize]));
        while let Some(output) = fence.poll_output(now) {
            match output {
                fence::Output::Send(to, message) => {
                    send(positions(to), Body::Fence(id, message), out)
                }
                fence::Output::CheckEnded(silent) => {
                    out.push_back(Output::CheckEnded(positions(silent)))
                }
                fence::Output::Done(_, chunks) => {
                    out.push_back(Output::Fenced(*request, Ok(chunks)))
                }
                fence::Output::Failed(cause) => {
                    let cause = match cause {
                        FenceError::NodeEnded(index) => {
                            FenceError::NodeEnded(nodes[index as usize])
                        }
                        other => other,
                    };
                    return out.push_back(Output::Fenced(*request, Err(cause)));
                }
            }
        }
        if fence.is_open() || fence.is_broadcasting() {
            self.bytes += fence.bytes();
            self.open.insert(id, open);
        }
    }
}
