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
//! Every method panics on failure, every wait ends at [`WAIT_TIMEOUT`], and a failed test prints its
//! agents' logs. No process outlives its [`Sandbox`], even if the test's own process is killed.

mod binary;
mod cluster;
mod counters;
mod federation;
mod hooks;
mod hosts;
mod hung_mount;
mod inspect;
mod measuring;
mod mpi_hosts;
mod namespace;
mod network;
mod ports;
mod process;
mod programs;
mod sandbox;
mod slurm;
mod slurm_accounting;
mod small_disk;
mod terminal;
mod users;
mod wait;

pub use binary::binary;
pub use cluster::{Cluster, ClusterPlan};
pub use counters::CounterTasks;
pub use hosts::Hosts;
pub use hung_mount::HungMount;
pub use inspect::node_number;
pub use measuring::{cpu_time, peak_bytes, print_header, print_row, proc_number, wakeups};
pub use mpi_hosts::{Library, MpiHosts};
pub use network::Network;
pub use nix::sys::signal::Signal;
pub use ports::free_address;
pub use process::{Finished, RunCaptured, Running, is_alive, send_signal};
pub use programs::{MPI_SETTINGS, Program};
pub use sandbox::Sandbox;
pub use slurm::Slurm;
pub use small_disk::SmallDisk;
pub use terminal::Terminal;
pub use users::TestUser;
pub use wait::{WAIT_TIMEOUT, wait_for, wait_until};
