//! End-to-end tests of the real binary, one module for each topic.

mod council;
mod healing;
mod joining;
mod lost_nodes;
mod partitions;
mod restarts;
