//! How agents find, watch and reach each other. Payloads are opaque here.

pub mod frame;
pub mod framed;
mod beat;
mod identity;
mod links;
mod mesh;
mod overlay;
mod roster;
mod tree;
pub mod net;
pub mod quic;
mod rank;

pub use identity::{Contact, Generation, InstanceId, PeerId};
pub use rank::{Rank, RankSet};
pub use beat::BEAT;
pub use links::{Greeting, PROTOCOLS, SeedAnswer, Wire};
pub use mesh::Leader;
pub use overlay::{Admission, Event, Overlay};
pub use roster::{MAX_NODES, Member, PageCache, Roster};
pub use tree::{Destination, Edge, EdgeId};
