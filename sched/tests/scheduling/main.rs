//! The job table and the scheduler together, on a small cluster.

mod cluster;
mod control;
mod launches;
mod loans;
mod model;
mod placement;
mod policies;
mod room;
