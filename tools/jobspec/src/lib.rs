//! The options of a job, and jobs as JSON, for every program that submits or shows jobs.
//!
//! Options come from the command line, environment variables, a script's `#SBATCH` lines, a line of JSON or
//! the submit hook. Each source becomes a [`Layer`]. The layers are merged, parsed as one command line, and
//! turned into a [`banyan_sched::Submission`]. To add an option, start in `options/table`.
//!
//! This crate prints nothing and talks to no agent. It reads the process's environment and the files that
//! options name.

pub mod batch;
pub mod burst_buffer;
mod command_line;
pub mod components;
pub mod directives;
mod frontend;
pub mod gres;
pub mod hook;
pub mod hosts;
pub mod json;
mod layers;
pub mod lines;
pub mod options;
mod process;
mod submit;
#[cfg(test)]
mod tests;
pub mod time_spec;
pub mod values;

pub use command_line::{CommandLine, Resolved};
pub use frontend::{Error, Frontend};
pub use layers::{Layer, OptionParser};
pub use process::inherit;
pub use process::inheritance::read_inherited;
pub use submit::{FORWARDS_X11, JobOptions, RunArgs, SingleJobArgs, SubmitArgs, SubmitMode};
