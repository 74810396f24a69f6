//! Models the PMIx host of one attempt, for a program [with groups](Fences::has_groups), and checks every answer. When
//! it is told of a lost rank it finalizes at once, as a fault-tolerant program may.

use std::collections::VecDeque;

use banyan_pmi::MpiJob;
use banyan_pmi::helper::Answer;
use banyan_pmi::pmix::{FromHost, PIECE_BYTES, Request, ToHost};
use banyan_sched::AttemptId;
use bytes::Bytes;

use crate::program::Fences;

/// A request, with this node's data for it and the answer that it must get.
struct Step {
    request: Request,
    data: Bytes,
    expected: Vec<u8>,
}

pub(super) struct PmixHost {
    attempt: AttemptId,
    steps: VecDeque<Step>,
    /// The id of the first of `steps`.
    id: u64,
    received: Vec<u8>,
    unsent: Vec<FromHost>,
}

/// What `node` brings to the exchange `id`.
fn data_of(attempt: AttemptId, id: u64, node: u32, length: usize) -> Vec<u8> {
    let unit = format!("{}.{}.{id}.{node}/", attempt.job, attempt.number);
    unit.bytes().cycle().take(length).collect()
}

impl PmixHost {
    pub fn new(attempt: AttemptId, job: &MpiJob, fences: Fences) -> Self {
        let (all, length) = (
            0..job.rank_map.nodes(),
            fences.keys as usize * fences.value_bytes,
        );
        let fence = |id, nodes: &[u32], request| Step {
            request,
            data: data_of(attempt, id, job.position, length).into(),
            expected: nodes
                .iter()
                .flat_map(|&node| data_of(attempt, id, node, length))
                .collect(),
        };
        let whole_job = |id| fence(id, &Vec::from_iter(all.clone()), Request::Fence);
        let plain = |request, expected| Step {
            request,
            data: Bytes::new(),
            expected,
        };
        let mut steps = VecDeque::from([whole_job(0)]);
        for id in 1..=u64::from(fences.count) {
            // Each fence leaves out another third of the nodes, so the fences overlap and their gatherers differ.
            let nodes = Vec::from_iter(
                all.clone()
                    .filter(|&node| !(u64::from(node) + id).is_multiple_of(3)),
            );
            if nodes.contains(&job.position) {
                steps.push_back(fence(
                    id,
                    &nodes.clone(),
                    Request::SubsetFence { id, nodes },
                ));
            }
        }
        let node = (job.position + 1) % all.end;
        let rank = job.rank_map.ranks_of(node)[0];
        steps.push_back(plain(
            Request::Fetch { node, rank },
            data_of(attempt, u64::MAX, rank, 100),
        ));
        steps.push_back(whole_job(u64::MAX));
        steps.extend(
            job.tasks
                .iter()
                .map(|task| plain(Request::Finalize(task.rank), Vec::new())),
        );
        let unsent = job
            .tasks
            .iter()
            .map(|task| FromHost::Connected(task.rank))
            .collect();
        let mut host = Self {
            attempt,
            steps,
            id: 0,
            received: Vec::new(),
            unsent,
        };
        host.send_request();
        host
    }

    pub fn is_finished(&self) -> bool {
        self.steps.is_empty()
    }

    pub fn has_messages(&self) -> bool {
        !self.unsent.is_empty()
    }

    pub fn take_messages(&mut self) -> impl Iterator<Item = FromHost> {
        self.unsent.drain(..)
    }

    fn send_request(&mut self) {
        if let Some(Step { request, data, .. }) = self.steps.front() {
            let pieces = data
                .chunks(PIECE_BYTES)
                .map(|piece| FromHost::Piece(data.slice_ref(piece)));
            self.unsent
                .extend(pieces.chain([FromHost::Request(self.id, request.clone())]));
        }
    }

    /// Fails if an answer has other data than the nodes have brought.
    pub fn handle(&mut self, message: ToHost) -> Result<(), String> {
        match message {
            ToHost::Piece(piece) => self.received.extend(piece),
            ToHost::Supply(id, rank) => self.unsent.push(FromHost::Supplied(
                id,
                Some(data_of(self.attempt, u64::MAX, rank, 100).into()),
            )),
            ToHost::Answer(id, answer) => {
                let mut received = std::mem::take(&mut self.received);
                // After any other answer the ranks wait until the job is ended, or they are told of a loss.
                if let Answer::Done(bytes) = answer
                    && let Some(step) = self.steps.pop_front_if(|_| id == self.id)
                {
                    received.extend(bytes);
                    if received != step.expected {
                        return Err(format!(
                            "{} got the wrong data for {:?}",
                            self.attempt, step.request
                        ));
                    }
                    self.id += 1;
                    self.send_request();
                }
            }
            ToHost::Lost(_) => {
                self.steps
                    .retain(|step| matches!(step.request, Request::Finalize(_)));
                self.id += 1;
                self.send_request();
            }
        }
        Ok(())
    }
}
