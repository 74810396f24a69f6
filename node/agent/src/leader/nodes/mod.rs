//! Which nodes belong to the instance, and whether they are up and healthy.

pub mod admission;
pub mod diagnostics;
pub mod event_recorder;
pub mod health;
pub mod presence;
