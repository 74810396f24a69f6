//! Carries the calls of a parent's users to a child, and the answers back. Nothing is kept on the way.
//!
//! The child's leader passes each call to its own agent, which treats it like the call of a local user. So
//! the throttle, the submit hook and all checks of the leader apply to it.

use std::collections::BTreeMap;

use banyan_api::message::{CallId, Error};
use banyan_base::{NodeId, cbor};
use banyan_overlay::net::{Channel, Command};
use banyan_protocol::{ChildAnswer, ChildCall, ToAgent};
use banyan_sched::LinkId;

use super::FederationManager;
use super::wire::WireMessage;
use crate::leader::context::Context;
use crate::sending::{ParentsCall, ReturnPath, local_reply};

/// Once one user's calls or answers have taken this many bytes since the last tick, further calls of that user
/// are dropped. The user's agents repeat them.
const MAX_BYTES_PER_TICK: usize = 8 << 20;

#[derive(Default)]
pub struct CallRelay {
    /// The bytes that each uid has sent to other instances since the last tick.
    sent_bytes: BTreeMap<u32, usize>,
    /// The parent's calls that the agent has yet to take.
    received: Vec<ParentsCall>,
}

impl CallRelay {
    pub fn handle_tick(&mut self) {
        self.sent_bytes.clear();
    }

    pub fn take_received(&mut self) -> Vec<ParentsCall> {
        std::mem::take(&mut self.received)
    }

    fn has_room(&self, uid: u32) -> bool {
        (self.sent_bytes.get(&uid)).is_none_or(|&bytes| bytes < MAX_BYTES_PER_TICK)
    }
}

fn failure(call: CallId, error: Error) -> ChildAnswer {
    ChildAnswer::Reply(Box::new(local_reply(call, Err(error))))
}

impl FederationManager {
    /// In the parent: forwards a call from one of this instance's agents.
    pub fn forward_call(&mut self, cx: &mut Context, mut forwarded: Box<ChildCall>) {
        let (origin, uid, call) = (forwarded.origin, forwarded.user.uid, &mut forwarded.call);
        let path = call.child.take().unwrap_or_default();
        let (name, below) = path.split_once('/').unzip();
        let (name, id) = (name.unwrap_or(&path), call.id);
        call.child = below.map(String::from);
        match cx.state.link_for_call(name, &call.request) {
            Ok(link) if self.calls.has_room(uid) => {
                self.send_for_user(cx, link, uid, &WireMessage::Call(forwarded))
            }
            Ok(_) => {}
            Err(error) => deliver_answer(cx, name, origin, failure(id, error)),
        }
    }

    /// In the child: takes a call that has come over `link`.
    pub(super) fn handle_parents_call(&mut self, cx: &mut Context, link: LinkId, call: ChildCall) {
        let ChildCall {
            origin,
            user,
            mut call,
        } = call;
        let uid = user.uid;
        let path = ReturnPath { link, origin, uid };
        match cx.state.admit_parents_call(link, &user, &mut call) {
            Ok(()) if self.calls.has_room(uid) => {
                self.calls.received.push(ParentsCall { path, user, call })
            }
            Ok(()) => {}
            Err(error) => self.answer_parent(cx, path, failure(call.id, error)),
        }
    }

    /// In the child: sends an answer on its way to the client's agent.
    pub fn answer_parent(&mut self, cx: &mut Context, path: ReturnPath, answer: ChildAnswer) {
        let message = WireMessage::CallAnswer(path.origin, answer);
        self.send_for_user(cx, path.link, path.uid, &message);
    }

    /// Calls use the bulk channel, so that they never delay the link's own messages.
    fn send_for_user(&mut self, cx: &mut Context, link: LinkId, uid: u32, message: &WireMessage) {
        if let Some(connection) = (self.sessions.get(&link)).and_then(|session| session.connection)
        {
            let frame = cbor::encode(message);
            *self.calls.sent_bytes.entry(uid).or_default() += frame.len();
            cx.push_net_command(Command::Send(connection, Channel::Bulk, frame));
        }
    }
}

/// In the parent: passes on an answer of the child `name`. The agent checks that it has called that child.
pub fn deliver_answer(cx: &mut Context, name: &str, origin: NodeId, answer: ChildAnswer) {
    if cx.state.nodes().all().contains(origin) {
        cx.send_to_agents(origin, ToAgent::ChildAnswer(name.into(), answer));
    }
}
