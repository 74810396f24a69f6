//! The job table and the scheduler together, on a small cluster.

mod account_edits;
mod accounts;
mod attempts;
mod cluster;
mod control;
mod delegation;
mod invariants;
mod launches;
mod model;
mod placement;
mod policies;
mod quota;
mod reasons;
mod refinements;
mod replay;
