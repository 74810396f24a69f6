//! The keeper.

pub mod io;
