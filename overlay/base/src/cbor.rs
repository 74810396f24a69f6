//! The encoding of everything that agents send or store: CBOR with named fields.
//!
//! A reader skips fields that it does not know, so a later release may add some.

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// The longest frame that a connection carries: 1 MiB of payload, plus 128 KiB for the messages that wrap it.
pub const MAX_FRAME_BYTES: usize = (1 << 20) + (128 << 10);

/// Bytes that are not the encoding of the expected type.
#[derive(Debug, thiserror::Error)]
pub enum Malformed {
    /// The bytes do not decode. The text is the decoder's error.
    #[error("{0}")]
    Invalid(String),
    /// One value decodes, but this many bytes are left over.
    #[error("{0} bytes follow the message")]
    Trailing(usize),
}

fn invalid(error: ciborium::de::Error<std::io::Error>) -> Malformed {
    Malformed::Invalid(match error {
        ciborium::de::Error::Semantic(_, cause) => cause,
        error => error.to_string(),
    })
}

/// Encodes `value`.
pub fn encode<T: Serialize>(value: &T) -> Bytes {
    let mut bytes = Vec::with_capacity(128);
    ciborium::into_writer(value, &mut bytes).expect("writing to memory cannot fail");
    bytes.into()
}

/// Encodes `value` as a whole frame: a 4-byte big-endian length, then that many bytes of CBOR.
pub fn encode_frame<T: Serialize>(value: &T) -> Vec<u8> {
    let body = encode(value);
    [&(body.len() as u32).to_be_bytes()[..], &body].concat()
}

/// Decodes exactly one value.
pub fn decode<T: DeserializeOwned>(mut bytes: &[u8]) -> Result<T, Malformed> {
    let value = ciborium::from_reader(&mut bytes).map_err(invalid)?;
    match bytes.len() {
        0 => Ok(value),
        extra => Err(Malformed::Trailing(extra)),
    }
}

/// How many bytes [`encode`] gives for `value`.
pub fn encoded_size(value: &impl Serialize) -> usize {
    encode(value).len()
}
