//! A harness for tests and benchmarks of the real `banyan` binary.
//!
//! ```no_run
//! use banyan_tests::Cluster;
//!
//! let mut cluster = Cluster::plan(4).cores(1).start();
//! cluster.kill(3);
//! cluster.await_node_state(3, "down");
//! assert_eq!(cluster.run("run -N 3 echo hi").ok(), "hi\nhi\nhi\n");
//! ```
//!
//! Every method panics on failure, every wait ends at [`PATIENCE`], and a failed test prints its
//! agents' logs. No process outlives its [`Sandbox`], even if the test's own process is killed.

mod binary;
mod cluster;
mod counters;
mod family;
mod hooks;
mod hosts;
mod hung_mount;
mod measuring;
mod namespace;
mod network;
mod ports;
mod process;
mod programs;
mod sandbox;
mod slurm;
mod small_disk;
mod survey;
mod terminal;
mod users;
mod wait;

pub use binary::binary;
pub use cluster::{Cluster, Plan};
pub use counters::Counters;
pub use hosts::Hosts;
pub use hung_mount::HungMount;
pub use measuring::{cpu_time, peak_bytes, print_header, print_row, proc_number, wakeups};
pub use network::Network;
pub use nix::sys::signal::Signal;
pub use ports::free_address;
pub use process::{Finished, Launch, Running, is_alive, send_signal};
pub use programs::{MPI_SETTINGS, Program};
pub use sandbox::Sandbox;
pub use slurm::Slurm;
pub use small_disk::SmallDisk;
pub use survey::number;
pub use terminal::Terminal;
pub use users::Account;
pub use wait::{PATIENCE, wait_for, wait_until};
