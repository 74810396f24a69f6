//! Runs the production agent and keeper in virtual time.
//!
//! Only the network, disks, clocks, tasks and clients are models. A run depends on nothing but its random
//! seed, so any failure can be replayed. Start with [`Sim`].
//!
//! ```
//! use banyan_simnet::Sim;
//!
//! let mut sim = Sim::booted(15, 2)?;
//! sim.put("greeting", "hello")?;
//! sim.crash(sim.expect_leader());
//! sim.audit()?;
//! # Ok::<(), banyan_simnet::Violation>(())
//! ```

mod accounts;
mod check;
mod client;
mod event_queue;
mod job;
mod machine;
mod network;
mod program;
mod sabotage;
pub mod scenario;
mod seed_runner;
mod sim;
mod trace;
mod user;

pub use accounts::{LimitOwner, account_change};
pub use check::{Invariant, SimResult, Violation};
pub use client::{Command, CommandFailure, CommandId, KvsOp, KvsResults, random_bytes};
pub use event_queue::{Node, Time, millis, node_name, secs};
pub use job::{Job, SHARED_PARTITION, URGENT_PARTITION};
pub use machine::site_programs::{MAIL_PROGRAM, STAGE_IN_PROGRAM, STAGE_OUT_PROGRAM};
pub use machine::{DiskMode, MachineConfig, NodeFault, SharedFiles, true_wall_time};
pub use network::{NetworkConditions, Traffic};
pub use program::{Fences, Program};
pub use sabotage::Sabotage;
pub use seed_runner::run_seeds;
pub use sim::{Config, DiskImage, InstanceIndex, Sim};
pub use user::{ADMINISTRATOR, Uid, private_text};
