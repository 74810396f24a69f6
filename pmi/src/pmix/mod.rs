//! The protocol between the keeper and the PMIx host. The host itself is in the crate `banyan-pmix`.

mod message;
mod setup;

pub use message::{FetchId, FromHost, PIECE_BYTES, Request, StartResult, ToHost};
pub use setup::{FABRIC_KEY_VARIABLE, HostSetup, SERVER_NAME, memory_variables};
