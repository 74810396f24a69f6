//! What every other crate shares: node ids, and the encoding of messages.

pub mod cbor;
mod node;

pub use node::{NodeId, NodeSet};
