//! Reading a client's frame. Other readers skip the fields that they do not know, but a job must not
//! run without an option that its user gave.

use banyan_api::message::{CallId, Error, ToAgent};
use banyan_overlay::frame::{self, Malformed};
use serde::{Deserialize, Deserializer, de};

use crate::vitals::RELEASE;

/// The cause of a refusal may quote a name that the client has chosen.
const MAX_CAUSE_CHARS: usize = 200;

/// Why a frame cannot be taken.
pub enum Unreadable {
    /// It is a call, which gets this answer.
    Call(CallId, Error),
    /// There is no call to answer.
    Frame(Malformed),
}

/// A message in which every field is known.
struct Strict(ToAgent);

impl<'de> Deserialize<'de> for Strict {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut unknown = None;
        let message = serde_ignored::deserialize(deserializer, |path| {
            unknown.get_or_insert_with(|| path.to_string().replace("?.", ""));
        })?;
        match unknown {
            Some(field) => Err(de::Error::custom(format_args!("unknown field {field}"))),
            None => Ok(Self(message)),
        }
    }
}

/// What the calls of every release have in common.
#[derive(Deserialize)]
enum AnyCall {
    Call { id: CallId },
}

pub fn decode(bytes: &[u8]) -> Result<ToAgent, Unreadable> {
    let message = frame::decode(bytes).map(|Strict(message)| message);
    message.map_err(|cause| match frame::decode(bytes) {
        Ok(AnyCall::Call { id }) => {
            let cause = cause.to_string();
            let refusal = format!(
                "the agent, of release {RELEASE}, does not understand the request ({cause:.MAX_CAUSE_CHARS$}); use the agent's release of banyan"
            );
            Unreadable::Call(id, Error::refused(refusal))
        }
        Err(_) => Unreadable::Frame(cause),
    })
}
