//! MPI support for one attempt on one node: its servers, its fences, and the rules for when a rank's exit or
//! abort ends the job.

mod calls;
mod host;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use banyan_base::cbor;
use banyan_sched::{Exit, MpiFailure, hostlist};
use bytes::Bytes;

use self::calls::{Caller, Calls};
use self::host::HostState;
use crate::fence::{self, Fence, FenceError, Interface, MAX_BYTES, Message};
use crate::helper::HELPER_RANK;
use crate::peers::Peers;
use crate::pmix::ToHost;
use crate::server::{Event, Server};
use crate::variables::FAULT_TOLERANCE_VARIABLE;
use crate::{MpiJob, PeerMessage};

/// If a rank exits with 0 without finalizing, the job is ended after this long, as the other ranks may be
/// waiting for it inside MPI.
const UNFINALIZED_TIMEOUT: Duration = Duration::from_secs(10);
/// The job's exit status if the rank at fault gives no failing status of its own.
const FAILED: Exit = Exit::Code(1);
/// The most different warnings that a session gives.
const MAX_WARNINGS: usize = 16;

/// What a [`PmiSession`] wants done.
#[derive(Debug, PartialEq)]
pub enum Output {
    /// Start the helper, as the rank [`HELPER_RANK`].
    StartHelper,
    /// Write these bytes to the `PMI_FD` of this rank.
    Pmi(u32, Bytes),
    /// Send this message to the PMIx host.
    Pmix(ToHost),
    /// Send this message to the nodes at these positions. Delivery need not be reliable.
    Send(Vec<u32>, Message),
    /// Like `Send`, for [`PmiSession::handle_peer_message`].
    SendToPeers(Vec<u32>, PeerMessage),
    /// Write this line to the job's standard error.
    Warn(String),
    /// Call [`PmiSession::handle_ended`] for each of the nodes at these positions whose tasks have ended.
    CheckEnded(Vec<u32>),
    /// End the job. A session emits this at most once.
    Fail(MpiFailure),
}

#[derive(Clone, Copy, PartialEq)]
enum RankState {
    /// The rank has initialized this interface, and has not finalized it.
    Active(Interface),
    Finalized,
}

/// Serves the MPI libraries of one attempt's tasks on one node, without I/O.
///
/// The keeper passes it the tasks' PMI bytes, the PMIx host's messages, other nodes' fence messages and the
/// tasks' exits. After each input it calls [`Self::poll_output`] until that gives `None`, and sets a timer by
/// [`Self::poll_timeout`].
pub struct PmiSession {
    server: Server,
    fence: Fence,
    peers: Peers,
    host: HostState,
    calls: Calls,
    /// The state of each local rank that has initialized and has not exited.
    rank_states: BTreeMap<u32, RankState>,
    /// How many local tasks have exited.
    exited: usize,
    /// The first local rank that exited.
    first_exit: Option<(u32, Exit)>,
    /// The first local rank that exited without having initialized.
    first_exit_without_init: Option<(u32, Exit)>,
    /// The first rank that exited with 0 without finalizing, and the time at which the job will be failed for
    /// that.
    unfinalized: Option<(u32, Instant)>,
    /// The last local rank without which the job has gone on.
    last_loss: Option<(u32, Exit)>,
    warnings: BTreeSet<String>,
    is_stopped: bool,
    outputs: VecDeque<Output>,
}

/// Says how a rank ended, for an error message: "rank 3 exited with status 1".
pub fn describe_exit(rank: u32, exit: Exit) -> String {
    format!("rank {rank} {exit}")
}

impl PmiSession {
    /// The session of the node at the job's position.
    pub fn new(job: MpiJob) -> Self {
        Self {
            fence: Fence::new(job.position, job.rank_map.nodes()),
            peers: Peers::new(job.position, job.rank_map.nodes(), job.tasks.len()),
            server: Server::new(job),
            host: HostState::default(),
            calls: Calls::default(),
            rank_states: BTreeMap::new(),
            exited: 0,
            first_exit: None,
            first_exit_without_init: None,
            unfinalized: None,
            last_loss: None,
            warnings: BTreeSet::new(),
            is_stopped: false,
            outputs: VecDeque::new(),
        }
    }

    /// Handles bytes that a rank, or the helper, wrote to its `PMI_FD`.
    pub fn handle_pmi(&mut self, now: Instant, rank: u32, bytes: &[u8]) {
        match rank {
            HELPER_RANK => self.handle_helper_bytes(bytes),
            _ => self.server.handle_bytes(rank, bytes),
        }
        self.handle_server_events(now);
    }

    /// Handles a fence message from the node at the position `from`.
    pub fn handle_message(&mut self, now: Instant, from: u32, message: Message) {
        self.fence.handle_message(now, from, message);
    }

    /// Handles any other message from the node at the position `from`.
    pub fn handle_peer_message(&mut self, now: Instant, from: u32, message: PeerMessage) {
        self.peers.handle_message(now, from, message);
    }

    /// Handles the exit of a local task. Returns the exit that counts for the job's status, which is 0 if the job
    /// goes on without the rank.
    pub fn handle_exited(&mut self, now: Instant, rank: u32, exit: Exit) -> Exit {
        self.exited += 1;
        if self.has_ended() {
            self.finish_helper();
        }
        let state = self.rank_states.remove(&rank);
        if state == Some(RankState::Active(Interface::Pmix))
            && exit != Exit::Code(0)
            && self.tolerates_losses()
        {
            let warning = format!("{}; the other ranks are told", describe_exit(rank, exit));
            self.outputs.push_back(Output::Warn(warning));
            self.last_loss = Some((rank, exit));
            self.peers.losses.announce(now, rank, &mut self.peers.out);
            return Exit::Code(0);
        }
        self.first_exit.get_or_insert((rank, exit));
        match state {
            None if self.job().family() != self.job().name && exit == Exit::Code(0) => {
                let exited = describe_exit(rank, exit);
                self.fail(
                    Some(FAILED),
                    format!("{exited} without MPI_Init, for which its parent waits"),
                )
            }
            None => _ = self.first_exit_without_init.get_or_insert((rank, exit)),
            Some(RankState::Finalized) => {}
            Some(RankState::Active(_)) if exit == Exit::Code(0) => {
                self.unfinalized
                    .get_or_insert((rank, now + UNFINALIZED_TIMEOUT));
            }
            Some(RankState::Active(_)) => {
                let message = format!("{} before MPI_Finalize", describe_exit(rank, exit));
                self.fail(Some(exit), message)
            }
        }
        exit
    }

    /// Handles the news that the job goes on without the node at `position`, which was lost or released.
    pub fn handle_removed(&mut self, now: Instant, position: u32) {
        let is_using_mpi = self
            .rank_states
            .values()
            .any(|state| matches!(state, RankState::Active(_)));
        if self.tolerates_losses() {
            let ranks = self.job().rank_map.ranks_of(position);
            self.peers.losses.learn(ranks, &mut self.peers.out);
        } else if is_using_mpi && self.job().position == u32::from(position == 0) {
            self.warn(format!(
                "the ranks on {} are gone, and the others may wait for them; telling them is offered only for Open MPI 5, under --tolerate all with {FAULT_TOLERANCE_VARIABLE}=1",
                self.node_name(position)
            ));
        }
        self.peers.handle_ended(now, position);
    }

    /// Handles an answer to [`Output::CheckEnded`]: the tasks of the node at `position` have ended.
    pub fn handle_ended(&mut self, now: Instant, position: u32) {
        self.fence.handle_ended(now, position);
        self.peers.handle_ended(now, position);
    }

    /// Notes that the job is being ended anyway. Ranks are still served, but no failure is reported any more.
    pub fn stop(&mut self) {
        self.is_stopped = true;
    }

    /// Repeats the unanswered messages to other nodes, because they may have been lost.
    pub fn resend(&mut self, now: Instant) {
        self.fence.resend(now);
        self.peers.resend(now);
    }

    /// Whether other nodes still need a message from this one, even if its own tasks have ended.
    pub fn is_needed(&self) -> bool {
        (self.fence.is_broadcasting() || self.peers.is_needed()) && !self.is_stopped
    }

    /// Repeats the fence messages that are due, and fails the job if a rank has exited without finalizing
    /// and the others have not ended in time.
    pub fn handle_timeout(&mut self, now: Instant) {
        self.fence.handle_timeout(now);
        self.peers.handle_timeout(now);
        if let Some((rank, _)) = self.unfinalized.take_if(|(_, at)| *at <= now) {
            let exited = describe_exit(rank, Exit::Code(0));
            self.fail(Some(FAILED), format!("{exited} without MPI_Finalize"));
        }
    }

    /// When to call [`Self::handle_timeout`].
    pub fn poll_timeout(&self) -> Option<Instant> {
        let fail_at = self.unfinalized.map(|(_, at)| at);
        let deadlines = [
            self.fence.poll_timeout(),
            self.peers.poll_timeout(),
            fail_at,
        ];
        deadlines.into_iter().flatten().min()
    }

    /// The next thing for the keeper to do.
    pub fn poll_output(&mut self, now: Instant) -> Option<Output> {
        while self.outputs.is_empty()
            && let Some(output) = self.fence.poll_output(now)
        {
            self.handle_fence_output(now, output);
        }
        while let Some(output) = self.peers.out.pop_front() {
            self.handle_peers_output(output);
        }
        if self.outputs.is_empty() {
            self.check_early_exits();
        }
        let reply = self.server.poll_output();
        (reply.map(|(rank, bytes)| Output::Pmi(rank, bytes))).or_else(|| self.outputs.pop_front())
    }

    fn job(&self) -> &MpiJob {
        &self.server.job
    }

    /// Whether all local tasks have exited.
    fn has_ended(&self) -> bool {
        self.exited == self.job().tasks.len()
    }

    /// Whether the library is told of a lost rank. Before the ranks have met in `MPI_Init`, no library can go on.
    fn tolerates_losses(&self) -> bool {
        let job = self.job();
        job.tolerates_losses && !job.has_old_keepers && self.host.has_fenced && !self.is_stopped
    }

    fn warn(&mut self, message: String) {
        if self.warnings.len() < MAX_WARNINGS && self.warnings.insert(message.clone()) {
            self.outputs.push_back(Output::Warn(message));
        }
    }

    fn node_name(&self, position: u32) -> String {
        let names = hostlist::expand(&self.job().nodelist).unwrap_or_default();
        names
            .into_iter()
            .nth(position as usize)
            .unwrap_or("a node".into())
    }

    fn set_state(&mut self, rank: u32, state: RankState) {
        self.rank_states.insert(rank, state);
    }

    fn handle_server_events(&mut self, now: Instant) {
        // A call that is refused at once lets its rank go on, which may cause more events.
        while let Some((rank, event)) = self.server.poll_event() {
            match event {
                Event::Call(call) => self.call(Caller::Rank(rank), cbor::encode(&call)),
                Event::NotOffered(what) => self.warn(format!("{what} is not offered")),
                Event::Initialized => self.set_state(rank, RankState::Active(Interface::Pmi)),
                Event::Finalized => self.set_state(rank, RankState::Finalized),
                Event::Aborted { code, message } => self.abort(rank, code, &message.to_string()),
                Event::ProtocolError(reason) => {
                    self.fail(Some(FAILED), format!("rank {rank} {reason}"))
                }
            }
        }
        if let Some(pieces) = self.server.poll_fence() {
            self.fence.enter(now, Interface::Pmi, pieces);
        }
    }

    fn handle_fence_output(&mut self, now: Instant, output: fence::Output) {
        match output {
            fence::Output::Send(to, message) => self.outputs.push_back(Output::Send(to, message)),
            fence::Output::CheckEnded(nodes) => self.outputs.push_back(Output::CheckEnded(nodes)),
            fence::Output::Done(Interface::Pmi, chunks) => {
                self.server.handle_fenced(chunks);
                self.handle_server_events(now);
            }
            fence::Output::Done(Interface::Pmix, chunks) => self.finish_job_fence(Ok(chunks)),
            fence::Output::Failed(cause) => self.finish_job_fence(Err(cause)),
        }
    }

    fn describe_fence_error(&self, cause: FenceError) -> String {
        let name = |node| self.node_name(node);
        match cause {
            FenceError::NodeEnded(node) => format!(
                "the ranks on {} have exited while others wait for them in a fence",
                name(node)
            ),
            FenceError::MixedInterfaces(node) => format!(
                "the ranks on {} use another MPI library than the others",
                name(node)
            ),
            FenceError::TooLarge => format!("a fence has more than {} GiB", MAX_BYTES >> 30),
        }
    }

    /// Fails the job if a local rank has exited while other ranks wait for it.
    ///
    /// A PMIx host reports a fence only once all local ranks are in it, so the session cannot see that only
    /// some of them wait. But every `MPI_Init` has a fence. So a rank that uses PMIx must be waiting for any
    /// rank that exited without initializing.
    fn check_early_exits(&mut self) {
        // After a loss, the host ends the fences of the whole job with an error.
        if self.first_exit.is_none() || self.is_stopped || self.peers.losses.first().is_some() {
            return;
        }
        let waiting = self.server.waiting_count();
        let is_stuck = waiting > 0 && waiting + self.exited >= self.job().tasks.len();
        let is_pmix = |rank_state: &RankState| *rank_state == RankState::Active(Interface::Pmix);
        let awaited_exit = match self.fence.is_open() || self.server.is_fencing() || is_stuck {
            true => self.first_exit,
            false if self.rank_states.values().any(is_pmix) => self.first_exit_without_init,
            false => None,
        };
        if let Some((rank, exit)) = awaited_exit {
            let ending = describe_exit(rank, exit);
            let message = format!("{ending} while others wait for it in a fence");
            let exit = if exit.status() == 0 { FAILED } else { exit };
            self.fail(Some(exit), message);
        }
    }

    fn abort(&mut self, rank: u32, code: i32, message: &str) {
        let mut description = format!("rank {rank} called MPI_Abort with code {code}");
        if !message.trim().is_empty() {
            description += &format!(" ({})", message.trim());
        }
        if let Some(lost) = self.peers.losses.first() {
            description += &format!(", after rank {lost} was lost");
        }
        // An exit status has eight bits, and a code such as 256 must not turn into success.
        let exit = match code as u8 {
            0 if code != 0 => FAILED,
            status => Exit::Code(status),
        };
        self.fail(Some(exit), description);
    }

    fn fail(&mut self, exit: Option<Exit>, message: String) {
        if !std::mem::replace(&mut self.is_stopped, true) {
            self.outputs
                .push_back(Output::Fail(MpiFailure { exit, message }));
        }
    }
}
