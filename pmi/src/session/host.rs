//! The session's side of the PMIx host: its requests, and the answers that come from other nodes.

use std::time::Instant;

use bytes::Bytes;

use super::calls::Caller;
use super::{FAILED, Output, PmiSession, RankState, describe_exit};
use crate::fence::{FenceError, Interface, MAX_BYTES};
use crate::helper::Answer;
use crate::peers;
use crate::pmix::{FromHost, PIECE_BYTES, Request, ToHost};

/// A node with T tasks may wait in `SPARE_REQUESTS + 2 × T` subset fences and fetches at once.
const SPARE_REQUESTS: usize = 256;
const MAX_WARNING_BYTES: usize = 1024;

#[derive(Default)]
pub(super) struct HostState {
    /// Whether a rank has connected, which shows that the host runs.
    is_running: bool,
    /// The messages that wait for that.
    held: Vec<ToHost>,
    /// Whether this node has completed any PMIx fence.
    pub has_fenced: bool,
    /// The pieces of the coming fence.
    pieces: Vec<Bytes>,
    /// The request for the current fence of the whole job.
    job_fence: Option<u64>,
}

impl PmiSession {
    /// Handles a message from the PMIx host.
    pub fn handle_pmix(&mut self, now: Instant, message: FromHost) {
        match message {
            FromHost::Connected(rank) => {
                if self.is_local(rank) {
                    self.set_state(rank, RankState::Active(Interface::Pmix));
                }
                self.host.is_running = true;
                self.outputs
                    .extend(self.host.held.drain(..).map(Output::Pmix));
            }
            FromHost::Abort {
                rank,
                code,
                message,
            } => self.abort(rank, code, &message),
            FromHost::Piece(piece) => {
                let has_room = (self.host.pieces.len() * PIECE_BYTES) < MAX_BYTES as usize;
                match has_room && piece.len() <= PIECE_BYTES {
                    true => self.host.pieces.push(piece),
                    false => self.fail_fence(FenceError::TooLarge),
                }
            }
            FromHost::Request(id, request) => self.handle_request(now, id, request),
            FromHost::Supplied(id, mut data) => {
                if data.take_if(|data| data.len() > PIECE_BYTES).is_some() {
                    let limit = PIECE_BYTES >> 10;
                    self.warn(format!(
                        "a rank has more than {limit} KiB of data, which only a fence can carry"
                    ));
                }
                self.peers.fetches.supply(id, data, &mut self.peers.out)
            }
            FromHost::Warning(mut message) => {
                message.truncate(message.floor_char_boundary(MAX_WARNING_BYTES));
                message.shrink_to_fit();
                self.warn(message)
            }
            // Not a failure: the keeper's cleanup kills the host after the last task has exited.
            FromHost::Failed(_) if self.has_ended() => {}
            FromHost::Failed(reason) => self.fail(None, reason),
        }
    }

    fn is_local(&self, rank: u32) -> bool {
        self.job()
            .tasks
            .binary_search_by_key(&rank, |task| task.rank)
            .is_ok()
    }

    fn handle_request(&mut self, now: Instant, id: u64, request: Request) {
        let (job, peers) = (&self.server.job, &mut self.peers);
        let (pieces, node_count) = (std::mem::take(&mut self.host.pieces), job.rank_map.nodes());
        let limit = SPARE_REQUESTS + 2 * job.tasks.len();
        let is_full = peers.fences.open_count() + peers.fetches.open_count() >= limit;
        match request {
            Request::Finalize(rank) => {
                if self.is_local(rank) {
                    self.set_state(rank, RankState::Finalized);
                }
                self.answer_host(id, Answer::DONE);
            }
            Request::Fence if self.host.job_fence.is_none() => {
                self.host.job_fence = Some(id);
                self.fence.enter(now, Interface::Pmix, pieces);
            }
            Request::Call(call) => self.call(Caller::Host(id), call),
            Request::Fetch { .. } if job.has_old_keepers => self.answer_host(id, Answer::NotFound),
            Request::SubsetFence { .. } if job.has_old_keepers => {
                self.warn(
                    "a fence of some ranks is not offered until all the job's nodes are upgraded"
                        .into(),
                );
                self.answer_host(id, Answer::Failed)
            }
            _ if is_full => self.fail(
                Some(FAILED),
                format!("its ranks wait in more than {limit} fences and fetches at once"),
            ),
            Request::SubsetFence { id: fence, nodes }
                if peers.fences.is_valid(fence, &nodes, node_count) =>
            {
                peers
                    .fences
                    .enter(now, id, fence, nodes, pieces, &mut peers.out)
            }
            Request::Fetch { node, rank } if node < node_count => {
                peers.fetches.fetch(now, id, node, rank, &mut peers.out)
            }
            _ => self.answer_host(id, Answer::Failed),
        }
    }

    pub(super) fn answer_host(&mut self, id: u64, answer: Answer) {
        self.outputs
            .push_back(Output::Pmix(ToHost::Answer(id, answer)));
    }

    fn tell_host(&mut self, message: ToHost) {
        match self.host.is_running {
            true => self.outputs.push_back(Output::Pmix(message)),
            false => self.host.held.push(message),
        }
    }

    pub(super) fn handle_peers_output(&mut self, output: peers::Output) {
        match output {
            peers::Output::Send(to, message) => {
                self.outputs.push_back(Output::SendToPeers(to, message))
            }
            peers::Output::CheckEnded(nodes) => self.outputs.push_back(Output::CheckEnded(nodes)),
            peers::Output::Fenced(request, result) => self.finish_fence(Some(request), result),
            peers::Output::Fetched(request, data) => {
                self.answer_host(request, data.map_or(Answer::NotFound, Answer::Done))
            }
            peers::Output::Supply(id, rank) if self.has_ended() || !self.is_local(rank) => {
                self.peers.fetches.supply(id, None, &mut self.peers.out)
            }
            peers::Output::Supply(id, rank) => self.tell_host(ToHost::Supply(id, rank)),
            peers::Output::Lost(ranks) => self.tell_host(ToHost::Lost(ranks)),
            peers::Output::NoSurvivor => {
                if let Some((rank, exit)) = self.last_loss {
                    self.fail(
                        Some(exit),
                        format!("{}, and no other rank is left", describe_exit(rank, exit)),
                    );
                }
            }
        }
    }

    pub(super) fn finish_job_fence(&mut self, result: Result<Vec<Bytes>, FenceError>) {
        let request = self.host.job_fence.take();
        self.finish_fence(request, result);
    }

    fn finish_fence(&mut self, request: Option<u64>, result: Result<Vec<Bytes>, FenceError>) {
        let answer = match result {
            Ok(chunks) => {
                self.host.has_fenced = true;
                self.outputs
                    .extend(chunks.into_iter().map(ToHost::Piece).map(Output::Pmix));
                Answer::DONE
            }
            Err(FenceError::NodeEnded(_)) if self.tolerates_losses() => Answer::Failed,
            Err(cause) => return self.fail_fence(cause),
        };
        request
            .into_iter()
            .for_each(|id| self.answer_host(id, answer.clone()));
    }

    fn fail_fence(&mut self, cause: FenceError) {
        self.fail(Some(FAILED), self.describe_fence_error(cause))
    }
}
