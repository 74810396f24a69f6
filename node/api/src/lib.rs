//! The messages of an agent's local socket, and a client for it. Start with [`Client`],
//! or for the key-value store with [`kvs::Kvs`].

pub mod accounts;
#[cfg(feature = "client")]
pub mod client;
pub mod cron;
pub mod delta;
pub mod federation;
pub mod hook_review;
#[cfg(feature = "client")]
pub mod kvs;
pub mod message;
pub mod operations;
pub mod quota;
pub mod report;
pub mod reservation;
pub mod settings;
pub mod stream;
pub mod ticket;
pub mod usage;
pub mod view;

pub use banyan_store as store;
#[cfg(feature = "client")]
pub use client::Client;
