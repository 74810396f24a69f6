//! Strict decoding of clients' frames. Other decoders skip unknown fields, but this one refuses them, so that
//! a job never runs without an option that its user gave.

use banyan_api::message::{CallId, Error, FromClient};
use banyan_base::cbor::{self, Malformed};
use banyan_protocol::health::RELEASE;
use serde::{Deserialize, Deserializer, de};

/// The most characters of the decoder's error that a refusal includes. The error may quote a name that the
/// client has chosen.
const MAX_CAUSE_CHARS: usize = 200;

/// Why a frame was rejected.
pub enum DecodeError {
    /// The frame is a call, which is to be answered with this error.
    Call(CallId, Error),
    /// Not even a call id could be read, so there is nothing to answer.
    Frame(Malformed),
}

/// A message that fails to decode if it has an unknown field.
struct StrictMessage(FromClient);

impl<'de> Deserialize<'de> for StrictMessage {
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

pub fn decode(bytes: &[u8]) -> Result<FromClient, DecodeError> {
    let message = cbor::decode(bytes).map(|StrictMessage(message)| message);
    message.map_err(|cause| match cbor::decode(bytes) {
        Ok(AnyCall::Call { id }) => {
            let cause = cause.to_string();
            let refusal = format!(
                "the agent, of release {RELEASE}, does not understand the request ({cause:.MAX_CAUSE_CHARS$}); use the agent's release of banyan"
            );
            DecodeError::Call(id, Error::refused(refusal))
        }
        Err(_) => DecodeError::Frame(cause),
    })
}
