//! What MPI libraries ask of a launcher.

mod job;
pub mod pmix;

pub use job::Job;
