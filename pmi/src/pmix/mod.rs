//! The PMIx host.

mod message;

pub use message::{FromHost, PIECE_BYTES, ToHost};
