//! Tests that run several replicas in virtual time.

mod behaviour;
mod chaos;
mod group;
mod hostile;
