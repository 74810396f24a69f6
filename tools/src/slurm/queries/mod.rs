//! The commands that list and control jobs, nodes, partitions and accounts.
//!
//! A command reads its options with [`syntax`], gets its [jobs](job) or [nodes](node) from the [`cluster`], and
//! prints them through a table of fields: `squeue` and `sinfo` with a [`format`](mod@format), `sacct` and `sstat` in
//! [`columns`].

mod accounting_fields;
mod accounts;
mod cluster;
mod columns;
mod format;
mod job;
mod job_fields;
mod job_list;
mod job_resources;
mod node;
mod node_fields;
mod preemption;
mod reservations;
mod sacct;
mod sacct_conditions;
mod sacctmgr;
mod scancel;
mod scontrol;
mod seff;
mod selection;
mod sinfo;
mod sizes;
mod sprio;
mod squeue;
mod sreport;
mod sshare;
mod sstat;
mod states;
mod step;
mod syntax;
mod target;
mod values;

pub use sacct::sacct;
pub use sacctmgr::sacctmgr;
pub use scancel::scancel;
pub use scontrol::scontrol;
pub use seff::seff;
pub use sinfo::sinfo;
pub use sprio::sprio;
pub use squeue::squeue;
pub use sreport::sreport;
pub use sshare::sshare;
pub use sstat::sstat;
