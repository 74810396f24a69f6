//! Ways to break an instance from outside, so that the production code needs no switch for them.

use banyan_agent::{Output, Setup};
use banyan_api::message::{Change, Reply, Request, Response, ToClient};
use banyan_api::reservation::ReservationChange;
use banyan_api::usage::UsageTable;
use banyan_base::cbor::MAX_FRAME_BYTES;
use banyan_keeper::io;
use banyan_overlay::net::{Address, Channel, Command};
use banyan_pmi::helper::HELPER_RANK;
use banyan_sched::{AccountEdit, Deferral, Exit, Submission, TimeLimit};
use bstr::ByteSlice;

use crate::{ADMINISTRATOR, Uid, secs};

/// A deliberate bug in the simulated drivers or clients, which shows that an invariant can fail. Set it in
/// [`Config::sabotage`](crate::Config::sabotage).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sabotage {
    /// Nothing is broken.
    None,
    /// Agents are given eight times the fanout.
    WideFanout,
    /// Each agent is given only itself as a seed.
    OwnSeed,
    /// Agents are not told about the hooks.
    NoHooks,
    /// Agents are told that they have twice their real cores.
    ExtraCores,
    /// Agents are told that they have twice their real memory.
    ExtraMemory,
    /// Agents are given a `node_grace` of one second.
    ShortGrace,
    /// Agents are not told about the quotas.
    NoQuotas,
    /// Agents are given a quota of zero for users' stored output.
    ZeroOutputQuota,
    /// Agents treat every client as the administrator.
    TrustedUsers,
    /// In frames between agents, the text `sound` is replaced by `wrong`.
    AlteredFrames,
    /// Bulk frames between agents are padded beyond the size limit.
    PaddedFrames,
    /// Submissions lose their dependency and their hold.
    NoDeferral,
    /// Submissions lose their refinements.
    NoRefinements,
    /// Submissions lose their components.
    NoComponents,
    /// Submissions lose their deadline.
    NoDeadline,
    /// Submissions get half their time limit.
    HalfTimeLimit,
    /// New reservations begin an hour late.
    LateReservations,
    /// Edits of accounts lose their limits.
    NoLimits,
    /// Edits of accounts get half their limits.
    HalfLimits,
    /// Edits of QOS lose their usage factors.
    NoUsageFactors,
    /// Keepers' reports lose the time for which a job has held the node.
    UnmeasuredRuns,
    /// Children's reports lose the time for which a job has held their nodes.
    UnmeasuredDelegations,
    /// A client that repeats a call gives it a new id.
    NewCallIds,
    /// A client that wants the latest value reads its agent's cache instead.
    CachedReads,
    /// A watch loses the first event of each reply.
    LostWatchEvents,
    /// The pages of a report of usage lose their rows.
    LostUsageRows,
    /// The site's program of this path is reported to succeed, and is not run.
    SkippedProgram(&'static str),
    /// Agents are told that the burst buffer has twice its real capacity.
    ExtraBufferSpace,
    /// Keepers receive none of their tasks' output.
    LostOutput,
    /// Keepers are told that every task exited with 0.
    LostStatus,
    /// After a fence, tasks read values that differ from those that the ranks put.
    AlteredFenceValues,
    /// A keeper cleans up after the tasks as soon as it has told their MPI helper to finish.
    AbandonedSpawns,
}

impl Sabotage {
    pub(crate) fn apply_to_setup(self, setup: &mut Setup) {
        match self {
            Self::WideFanout => setup.settings.fanout *= 8,
            Self::OwnSeed => setup.seeds = vec![Address::Socket(setup.listen)],
            Self::NoHooks => setup.hooks = Default::default(),
            Self::ExtraCores => setup.hardware.cores *= 2,
            Self::ExtraMemory => setup.hardware.memory *= 2,
            Self::ExtraBufferSpace => {
                (setup.settings.rules.burst_buffer.iter_mut()).for_each(|rules| rules.capacity *= 2)
            }
            Self::NoQuotas => setup.settings.quotas = Default::default(),
            Self::ZeroOutputQuota => setup.settings.quotas.output_bytes = Some(0),
            Self::ShortGrace => setup.settings.node_grace = secs(1),
            _ => {}
        }
    }

    pub(crate) fn apply_to_user(self, user: Uid) -> Uid {
        match self {
            Self::TrustedUsers => ADMINISTRATOR,
            _ => user,
        }
    }

    pub(crate) fn apply_to_agent_output(self, output: &mut Output) {
        match (self, output) {
            (Self::AlteredFrames, Output::Net(Command::Send(_, _, frame))) => {
                *frame = frame.replace("sound", "wrong").into();
            }
            (Self::UnmeasuredDelegations, Output::Net(Command::Send(id, _, frame)))
                if id.is_link() =>
            {
                *frame = frame.replace("held_ms", "unknown").into();
            }
            (Self::PaddedFrames, Output::Net(Command::Send(_, Channel::Bulk, frame))) => {
                *frame = [&frame[..], &vec![0; MAX_FRAME_BYTES]].concat().into();
            }
            _ => {}
        }
    }

    pub(crate) fn apply_to_submission(self, submission: &mut Submission) {
        match (self, &mut submission.spec.time_limit) {
            (Self::NoDeferral, _) => submission.deferral = Deferral::default(),
            (Self::NoRefinements, _) => submission.spec.request.refinements = Default::default(),
            (Self::NoComponents, _) => submission.components.clear(),
            (Self::NoDeadline, _) => submission.spec.start_limits = Default::default(),
            (Self::HalfTimeLimit, TimeLimit::Of(limit)) => *limit /= 2,
            _ => {}
        }
    }

    pub(crate) fn apply_to_request(self, request: &mut Request) {
        if let (
            Self::LateReservations,
            Request::Change(Change::Reservation(ReservationChange::Create(spec))),
        ) = (self, request)
        {
            spec.times.start = spec.times.start.after(secs(3600));
        }
    }

    pub(crate) fn apply_to_edits(self, edits: &mut [AccountEdit]) {
        for edit in edits {
            let limits = match edit {
                AccountEdit::Account { terms, .. } | AccountEdit::Member(_, _, terms) => {
                    &mut terms.limits
                }
                AccountEdit::Qos(_, _, update) => {
                    update
                        .usage_factor
                        .take_if(|_| self == Self::NoUsageFactors);
                    &mut update.limits
                }
                _ => continue,
            };
            match self {
                Self::NoLimits => limits.clear(),
                Self::HalfLimits => limits
                    .iter_mut()
                    .flat_map(|(_, value)| value)
                    .for_each(|value| *value /= 2),
                _ => {}
            }
        }
    }

    pub(crate) fn apply_to_reply(self, message: &mut ToClient) {
        let ToClient::Reply(Reply { result, .. }) = message else {
            return;
        };
        match (self, result) {
            (Self::LostWatchEvents, Ok(Response::Events(page))) if !page.events.is_empty() => {
                page.events.remove(0);
            }
            (Self::LostUsageRows, Ok(Response::Usage(page))) => {
                page.table = UsageTable::default().encode()
            }
            _ => {}
        }
    }

    pub(crate) fn apply_to_task_inputs(self, inputs: &mut Vec<io::Input>) {
        match self {
            Self::LostOutput => inputs.retain(|input| !matches!(input, io::Input::TaskOutput(..))),
            Self::LostStatus => {
                for input in inputs {
                    if let io::Input::Exited(_, _, exit) = input {
                        *exit = Exit::Code(0);
                    }
                }
            }
            _ => {}
        }
    }

    pub(crate) fn apply_to_keeper_output(self, output: &mut io::Output) {
        match (self, output) {
            (Self::AlteredFenceValues, io::Output::Pmi(_, _, reply)) => {
                *reply = reply.replace("value=", "value=x").into();
            }
            (Self::AbandonedSpawns, output) => {
                if let io::Output::Pmi(attempt, HELPER_RANK, frame) = output
                    && frame.contains_str("Finish")
                {
                    *output = io::Output::Cleanup(*attempt);
                }
            }
            (Self::UnmeasuredRuns, io::Output::Agent(frame)) => {
                *frame = frame.replace("held_for", "not_read").into();
            }
            _ => {}
        }
    }
}
