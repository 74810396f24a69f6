//! The messages of an agent's local socket, and a client for it. Start with [`Client`].

pub mod client;
pub mod message;
pub mod stream;
pub mod view;

pub use client::Client;
