//! Several replicas in virtual time, and the file against the log in memory.

mod behaviour;
mod chaos;
mod file;
mod group;
mod hostile;
