//! Frames between keeper and host: a 4-byte big-endian length, then that many bytes of CBOR.
//!
//! Both ends are the same binary, so there are no versions.

use std::io::{self, Read};

use serde::Serialize;
use serde::de::DeserializeOwned;

/// The longest frame. Only the setup of a job on very many nodes comes near it.
pub const MAX_FRAME_BYTES: usize = 16 << 20;
const HEADER_BYTES: usize = 4;

/// A whole frame, with its length.
pub fn frame(message: &impl Serialize) -> Vec<u8> {
    let mut frame = vec![0; HEADER_BYTES];
    ciborium::into_writer(message, &mut frame).expect("memory takes any message");
    let length = (frame.len() - HEADER_BYTES) as u32;
    frame[..HEADER_BYTES].copy_from_slice(&length.to_be_bytes());
    frame
}

/// The message in what follows a frame's length.
pub fn decode<T: DeserializeOwned>(body: &[u8]) -> io::Result<T> {
    ciborium::from_reader(body).map_err(io::Error::other)
}

/// Waits for the next message.
pub(super) fn read<T: DeserializeOwned>(mut stream: impl Read) -> io::Result<T> {
    let mut header = [0; HEADER_BYTES];
    stream.read_exact(&mut header)?;
    let length = u32::from_be_bytes(header) as usize;
    if length > MAX_FRAME_BYTES {
        return Err(io::Error::other("a frame is too long"));
    }
    let mut body = vec![0; length];
    stream.read_exact(&mut body)?;
    decode(&body)
}
