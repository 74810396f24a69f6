//! Ways to break an instance from outside, so that the production code needs no switch for them.

use banyan_api::message::{FromAgent, Reply, Response};
use banyan_node::core::{Output, Setup};
use banyan_node::keeper::io;
use banyan_overlay::frame::MAX_FRAME_BYTES;
use banyan_overlay::net::{Address, Command, Lane};
use banyan_sched::{Deferral, Exit, Submission, TimeLimit};
use bstr::ByteSlice;

use crate::{ADMINISTRATOR, Uid, secs};

/// What the drivers or the clients do wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sabotage {
    /// Nothing.
    None,
    /// Agents are given eight times the fanout.
    WideFanout,
    /// Each agent is given only itself as a seed.
    OwnSeed,
    /// Agents are not told of the hooks.
    NoHooks,
    /// Agents are told of twice the cores.
    ExtraCores,
    /// Agents are told of twice the memory.
    ExtraMemory,
    /// Agents are given a grace of a second.
    ShortGrace,
    /// Agents are not told of the quotas.
    NoQuotas,
    /// Agents are given no room for users' output.
    ZeroOutputQuota,
    /// Agents take every client for the administrator.
    TrustedUsers,
    /// Between agents, the text `sound` becomes `wrong`.
    AlteredFrames,
    /// Bulk frames between agents are padded past their limit.
    PaddedFrames,
    /// Submissions lose their dependency and their hold.
    NoDeferral,
    /// Submissions get half their time limit.
    HalfLimit,
    /// A client that repeats a call gives it a new id.
    NewCallIds,
    /// A client that wants the latest value takes what its agent has cached.
    CachedReads,
    /// A watch loses the first change of each answer.
    LostEvents,
    /// Keepers read nothing of their tasks' output.
    LostOutput,
    /// Keepers hear that every task has succeeded.
    LostStatus,
    /// Tasks are given other values than those of the fence.
    AlteredValues,
}

impl Sabotage {
    pub(crate) fn spoil_setup(self, setup: &mut Setup) {
        match self {
            Self::WideFanout => setup.settings.fanout *= 8,
            Self::OwnSeed => setup.seeds = vec![Address::Socket(setup.listen)],
            Self::NoHooks => setup.hooks = Default::default(),
            Self::ExtraCores => setup.hardware.cores *= 2,
            Self::ExtraMemory => setup.hardware.memory *= 2,
            Self::NoQuotas => setup.settings.quotas = Default::default(),
            Self::ZeroOutputQuota => setup.settings.quotas.output_bytes = Some(0),
            Self::ShortGrace => setup.settings.node_grace = secs(1),
            _ => {}
        }
    }

    pub(crate) fn spoil_user(self, user: Uid) -> Uid {
        if self == Self::TrustedUsers {
            ADMINISTRATOR
        } else {
            user
        }
    }

    pub(crate) fn spoil_output(self, output: &mut Output) {
        match (self, output) {
            (Self::AlteredFrames, Output::Net(Command::Send(_, _, frame))) => {
                *frame = frame.replace("sound", "wrong").into();
            }
            (Self::PaddedFrames, Output::Net(Command::Send(_, Lane::Bulk, frame))) => {
                *frame = [&frame[..], &vec![0; MAX_FRAME_BYTES]].concat().into();
            }
            _ => {}
        }
    }

    pub(crate) fn spoil_submission(self, submission: &mut Submission) {
        match (self, &mut submission.spec.time_limit) {
            (Self::NoDeferral, _) => submission.deferral = Deferral::default(),
            (Self::HalfLimit, TimeLimit::Of(limit)) => *limit /= 2,
            _ => {}
        }
    }

    pub(crate) fn spoil_answer(self, message: &mut FromAgent) {
        if self == Self::LostEvents
            && let FromAgent::Reply(Reply { result, .. }) = message
            && let Ok(Response::Events(page)) = result
            && !page.events.is_empty()
        {
            page.events.remove(0);
        }
    }

    pub(crate) fn spoil_task_inputs(self, inputs: &mut Vec<io::Input>) {
        match self {
            Self::LostOutput => inputs.retain(|input| !matches!(input, io::Input::Read(..))),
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

    pub(crate) fn spoil_keeper_output(self, output: &mut io::Output) {
        if let (Self::AlteredValues, io::Output::Pmi(_, _, reply)) = (self, output) {
            *reply = reply.replace("value=", "value=x").into();
        }
    }
}
