//! The messages of an agent's local socket, and a client for it.

pub mod message;
pub mod stream;
pub mod view;
