//! Holds clients' calls until they can be answered, and answers them.

pub mod pending;
pub mod queries;
pub mod shutdown;
pub mod wait_condition;
pub mod waiters;
