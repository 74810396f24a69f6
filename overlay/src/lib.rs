//! How agents find, watch and reach each other. Payloads are opaque here.

mod beat;
pub mod frame;
pub mod framed;
mod identity;
mod links;
mod mesh;
pub mod net;
mod overlay;
pub mod quic;
mod rank;
mod roster;
mod tree;

pub use beat::BEAT;
pub use identity::{Contact, Generation, InstanceId, Origin, PeerId};
pub use links::{Greeting, PROTOCOLS, Rival, SeedAnswer, Twin, Wire};
pub use mesh::Leader;
pub use overlay::{Admission, Event, Overlay};
pub use rank::{Rank, RankSet};
pub use roster::{MAX_NODES, Member, PageCache, Roster};
pub use tree::{Destination, Edge, EdgeId, Motive, Move};
