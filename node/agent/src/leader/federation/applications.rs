//! Answers *applications*, the requests of other instances to become children, and times out this instance's
//! own application to a parent.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use banyan_api::federation::Secret;
use banyan_overlay::net::ConnectionId;
use banyan_sched::units::format_duration;
use banyan_state::Command;
use banyan_state::federation::{LinkCheck, LinkRequest};
use banyan_state::links::Link;

use super::connections::send;
use super::wire::WireMessage;
use crate::leader::context::{Context, InFlight};

/// How long this instance's application waits for an answer. That is longer than a parent needs to elect a
/// leader.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Applications {
    /// The unanswered applications, each with the secret of the invitation that its connection has proved.
    pub waiting: BTreeMap<ConnectionId, (Secret, LinkRequest)>,
    in_flight: InFlight,
    /// Whether an agent of the intended parent has rejected the connection key, which is derived from this
    /// instance's invitation.
    pub is_key_rejected: bool,
}

impl Applications {
    /// Proposes to accept each valid applicant. The application stays queued, and is answered by a later call
    /// of this method, once the applicant is a child.
    pub fn process_waiting(&mut self, cx: &mut Context) {
        while self.in_flight.is_idle(cx)
            && let Some((connection, (invitation, applicant))) = self.waiting.pop_first()
        {
            let state = cx.state;
            match state.check_link_request(cx.stamp, invitation, &applicant) {
                Ok(LinkCheck::Allowed) => {
                    let command = Command::AcceptChild(invitation, Box::new(applicant.clone()));
                    if self.in_flight.propose(cx, command) {
                        self.waiting.insert(connection, (invitation, applicant));
                    }
                }
                result => {
                    let response = WireMessage::ApplyResponse(result.map(drop));
                    send(cx, connection, &response);
                }
            }
        }
    }

    /// Why this instance's own application has failed, once `ANSWER_TIMEOUT` has passed after `since`.
    pub fn timeout_message(&self, now: Instant, since: Instant, link: &Link) -> Option<String> {
        let addresses = Vec::from_iter(link.addresses().iter().map(ToString::to_string)).join(", ");
        (now >= since + ANSWER_TIMEOUT).then(|| match self.is_key_rejected {
            true => format!(
                "no leader at {addresses} knows the invitation, so it is stale; ask for a new one"
            ),
            false => format!(
                "no agent has answered at {addresses} in {}",
                format_duration(ANSWER_TIMEOUT)
            ),
        })
    }
}
