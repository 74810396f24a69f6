//! The Merkle index: an ordered tree of blobs whose shape depends only on which keys it has, and not on the
//! order in which they were added.
//!
//! A node is one byte with its height, 0 for a leaf, and then its entries in the order of their keys. An
//! entry is a key and a payload, each preceded by its length in two bytes. Numbers are big-endian.
//!
//! | in | payload |
//! | --- | --- |
//! | an inner node | the hash of the child that begins with the key |
//! | a leaf | byte 0, and the bytes of an inline value |
//! | a leaf | byte 1 for one chunk or 2 for a list of them, the value's size in eight bytes, and the hash |
//!
//! A key begins a new node at height h if the first eight bytes of its hash have more than 5h + 4 leading
//! zero bits, or if the node before it has 128 entries. So a node has about 32 entries, whatever the keys
//! are. The root is the node of the lowest level that has only one node.

mod builder;
mod node;
mod search;
#[cfg(test)]
mod tests;

pub(crate) use builder::IndexBuilder;
pub(crate) use node::IndexNode;
pub use search::{Listing, find, list};
