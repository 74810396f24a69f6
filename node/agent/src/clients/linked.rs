//! Calls across a link. In the parent, the client's agent takes the child's answers. In the child, the
//! leader's agent serves the parent's calls as those of one more client, [`PARENT`].

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use banyan_api::message::{CallId, Progress, Reply, ToClient};
use banyan_base::cbor;
use banyan_protocol::{Caller, ChildAnswer, Privilege};

use super::{CallStage, ClientConnection, Clients};
use crate::io::ClientId;
use crate::sending::{Overlay, ParentsCall, ReturnPath, local_reply};

/// The client that stands for all users of the parent. No connection to the socket has this id.
pub(super) const PARENT: ClientId = ClientId(u64::MAX);
/// A call that the parent has not repeated for this long is withdrawn.
const CALL_LIFETIME: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct ParentsCalls {
    /// Where each call's answers go, and when the call last arrived.
    open: BTreeMap<CallId, (ReturnPath, Instant)>,
    answers: Vec<(ReturnPath, ChildAnswer)>,
}

impl ParentsCalls {
    pub fn report_progress(&mut self, call: CallId, progress: Vec<Progress>) {
        if let Some(&(path, _)) = self.open.get(&call) {
            self.answers
                .push((path, ChildAnswer::Pending(call, progress)));
        }
    }

    pub fn reply(&mut self, reply: Reply) {
        if let Some((path, _)) = self.open.remove(&reply.id) {
            self.answers
                .push((path, ChildAnswer::Reply(Box::new(reply))));
        }
    }
}

impl Clients {
    /// In the parent: takes an answer of the child `name`. It gets no tickets and attaches no job, because it
    /// describes another instance.
    pub fn handle_child_answer(&mut self, now: Instant, name: &str, answer: ChildAnswer) {
        let id = match &answer {
            ChildAnswer::Pending(id, _) => *id,
            ChildAnswer::Reply(reply) => reply.id,
        };
        let path = (self.calls.get(&id)).and_then(|pending| pending.call.child.as_ref());
        if path.and_then(|path| path.split('/').next()) != Some(name) {
            return;
        }
        match answer {
            ChildAnswer::Pending(_, progress) => self.handle_progress(now, id, progress),
            ChildAnswer::Reply(reply) => {
                self.throttle.free_slots(|call| call == id);
                if let Some(client) = self.remove_call(id).and_then(|pending| pending.client) {
                    self.send(client, &ToClient::Reply(*reply));
                }
            }
        }
    }

    /// In the child: takes a call that the link's terms allow, or a repeat of it.
    pub fn handle_parents_call(&mut self, now: Instant, new: ParentsCall, overlay: &mut Overlay) {
        let (ParentsCall { path, user, call }, parents_calls) = (new, &mut self.parents_calls);
        let id = call.id;
        if let Some(pending) = self.calls.get(&id) {
            if pending.client == Some(PARENT) && pending.caller.user.uid == user.uid {
                parents_calls.open.insert(id, (path, now));
                // The hook may take longer than the parent's agent waits in silence.
                if matches!(pending.stage, CallStage::Filtering { .. }) {
                    parents_calls.report_progress(id, Vec::new());
                }
            }
            return;
        }
        parents_calls.open.insert(id, (path, now));
        let privilege = Privilege::Guest;
        let connection = ClientConnection {
            caller: Caller { user, privilege },
            calls: (self.connected.remove(&PARENT).map(|old| old.calls)).unwrap_or_default(),
        };
        self.connected.insert(PARENT, connection);
        let bytes = cbor::encode(&call).len();
        match self.register_call(now, PARENT, Box::new(call), bytes) {
            // The link carries no request that the agent would answer itself.
            Ok(()) => _ = self.handle_call(now, PARENT, id, overlay),
            Err(error) => self.parents_calls.reply(local_reply(id, Err(error))),
        }
    }

    /// In the child: the answers for the leader to send to the parent.
    pub fn take_answers_for_parent(&mut self) -> Vec<(ReturnPath, ChildAnswer)> {
        std::mem::take(&mut self.parents_calls.answers)
    }

    pub(super) fn expire_parents_calls(&mut self, now: Instant, overlay: &mut Overlay) {
        let open = &mut self.parents_calls.open;
        let expired = open.extract_if(.., |_, (_, arrived)| now >= *arrived + CALL_LIFETIME);
        for id in Vec::from_iter(expired.map(|(id, _)| id)) {
            if (self.calls.get(&id)).is_some_and(|pending| pending.client == Some(PARENT)) {
                self.withdraw(id, overlay);
            }
        }
    }
}
