//! Reservations, as clients make and see them.

use banyan_sched::{ReservationSpec, Timestamp};
use serde::{Deserialize, Serialize};

/// A change to the reservations. Only operators may make one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ReservationChange {
    /// Makes a reservation. A start over a minute ago stands for now, unless the reservation recurs.
    Create(Box<ReservationSpec>),
    /// Replaces the reservation of this name, which keeps its nodes where it can.
    Update(Box<ReservationSpec>),
    /// Removes the reservation of this name, if no job runs in it.
    Delete(String),
}

/// One reservation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ReservationInfo {
    /// What was asked for.
    pub spec: ReservationSpec,
    /// The nodes that it has, as a hostlist.
    pub nodelist: String,
    /// The number of those nodes.
    pub nodes: u32,
    /// The cores that it has on all of them.
    pub cores: u64,
    /// The start of the span that holds now, or comes next.
    pub start: Timestamp,
    /// The end of that span, unless it has none.
    pub end: Option<Timestamp>,
    /// Whether it holds now.
    pub is_active: bool,
}
