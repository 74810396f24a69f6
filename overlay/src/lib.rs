//! How agents find, watch and reach each other. Payloads are opaque here.

pub mod frame;
mod identity;
pub mod net;
mod rank;

pub use identity::{Contact, Generation, InstanceId, PeerId};
pub use rank::{Rank, RankSet};
