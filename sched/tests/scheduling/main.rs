//! The job table and the scheduler together, on a small cluster.

mod account_edits;
mod accounts;
mod arrangements;
mod attempts;
mod burst_buffers;
mod cluster;
mod control;
mod delegation;
mod groups;
mod invariants;
mod launches;
mod model;
mod placement;
mod policies;
mod preemption;
mod quota;
mod reasons;
mod refinements;
mod replay;
mod reservations;
mod sharing;
