//! Frames between keeper and host: a 4-byte big-endian length, then that many bytes of CBOR.
//!
//! [`cbor::encode_frame`] makes them. Both ends are the same binary, so there are no versions.

use std::io::{self, Read};

use banyan_base::cbor;
use banyan_pmi::helper::MAX_CALL_BYTES;
use banyan_pmi::pmix::PIECE_BYTES;
use serde::de::DeserializeOwned;

/// The longest frame that the keeper takes from a host.
pub const MAX_FRAME_BYTES: usize = MAX_CALL_BYTES + PIECE_BYTES;
const HEADER_BYTES: usize = 4;

/// Waits for the next message.
pub(crate) fn read<T: DeserializeOwned>(mut stream: impl Read) -> io::Result<T> {
    let mut header = [0; HEADER_BYTES];
    stream.read_exact(&mut header)?;
    let length = u32::from_be_bytes(header) as usize;
    let mut body = vec![0; length];
    stream.read_exact(&mut body)?;
    cbor::decode(&body).map_err(io::Error::other)
}
