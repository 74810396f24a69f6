//! One node of Banyan: the agent's [`core::Core`], the [`keeper::Keeper`], and their drivers.

pub mod access;
pub mod core;
pub mod driver;
pub mod hooks;
pub mod keeper;
pub mod nest;
pub mod protocol;
pub mod slurm;
pub mod state;
pub mod topology;
pub mod vitals;
