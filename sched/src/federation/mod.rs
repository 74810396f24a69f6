//! The records and the messages of jobs that run in other instances.
//!
//! A **delegation** is a range of consecutive jobs of one submission, which a parent sends to a child.
//! Messages identify these members by their offsets in the range. The child queues them as **remote jobs**,
//! and only the child's scheduler gives them nodes. A job that fits in no single child is delegated in
//! **parts**: one to each child that the job uses, and one to the parent's own nodes if the job needs those
//! too.

pub(crate) mod delegations;
pub(crate) mod messages;
pub(crate) mod probes;
