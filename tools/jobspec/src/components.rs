//! How the options of a heterogeneous job are divided among its components.
//!
//! Each component has its own [shape](is_shape). A few more options [carry over](CARRIED) to later components,
//! which may give other values. All other options concern the whole job, in whichever component they are given.

use crate::options::shape_options;

/// The word between two components on a command line.
pub const SEPARATOR: &str = ":";

const CARRIED: [&str; 9] = [
    "account",
    "comment",
    "distribution",
    "exclude",
    "job_name",
    "qos",
    "reservation",
    "time",
    "wckey",
];

/// Whether the option `id` describes the size or the nodes of one component, and does not carry over.
pub fn is_shape(id: &str) -> bool {
    !CARRIED.contains(&id) && shape_options().any(|option| option.id == id)
}

/// Whether each component can have its own value of the option `id`.
pub(crate) fn is_per_component(id: &str) -> bool {
    CARRIED.contains(&id) || is_shape(id)
}
