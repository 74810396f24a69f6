//! How agents find, watch and reach each other: connections, the member list, the mesh and the tree.
//!
//! Start at [`Overlay`]. This crate does no I/O, and does not look inside the payloads that it carries.

mod identity;
mod member_list;
mod mesh;
pub mod net;
mod overlay;
mod peers;
mod tick;
mod tree;

pub use identity::{Contact, Generation, InstanceId, PeerId, RecoverySource};
pub use member_list::{ClusterMember, MAX_NODES, MemberList, PageCache};
pub use mesh::LeaderHint;
pub use overlay::{Event, NodeAdmission, Overlay};
pub use peers::{
    ConflictingAgent, DuplicateIdentity, Greeting, PROTOCOL_VERSIONS, SeedAnswer, WireMessage,
};
pub use tick::TICK;
pub use tree::{Destination, Edge, EdgeId, Reparent, ReparentReason};
