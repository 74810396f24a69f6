//! The protocol between the keeper and the PMIx host. The host itself is in the crate `banyan-pmix`.

mod message;
mod setup;

pub use message::{FromHost, PIECE_BYTES, StartResult, ToHost};
pub use setup::{HostSetup, SERVER_NAME};
