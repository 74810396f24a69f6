//! The protocol between the keeper and the MPI helper: a process that runs as the job's user, and makes the calls
//! to the instance that ranks need in order to reach other jobs.
//!
//! The keeper starts the helper at the first [`Call`], like one more task. They exchange CBOR frames on the helper's
//! `PMI_FD`: [`ToHelper`] one way, and a call's id with its [`Answer`] the other way. The helper says on its standard
//! error why it refuses a call.

use std::time::Duration;

use banyan_sched::Environment;
use bstr::BString;
use bytes::Bytes;
use serde::{Deserialize, Serialize};

/// The hidden subcommand that runs the helper. Its argument is the job's [family](crate::MpiJob::family).
pub const HELPER_COMMAND: &str = "mpi-helper";
/// The rank by which the keeper and its driver know the helper. No job has so many ranks.
pub const HELPER_RANK: u32 = u32::MAX - 1;
/// The longest frame of a call or an answer.
pub const MAX_CALL_BYTES: usize = 4 << 20;

/// A message from the keeper to the helper.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToHelper {
    /// A [`Call`] as CBOR, with the id for its answer.
    Call(u64, Bytes),
    /// The node's tasks have ended. The helper waits for the jobs that it has spawned, removes its names, and exits.
    Finish,
}

/// What a rank asks of the instance.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Call {
    /// Lets the jobs of this user look the name up.
    Publish {
        /// The name.
        name: BString,
        /// What a lookup gives.
        value: Bytes,
        /// Whether the first lookup removes the name.
        is_read_once: bool,
    },
    /// Answered with the value of the name, for which the helper waits this long.
    Lookup(BString, Duration),
    /// Removes a name that this job has published.
    Unpublish(BString),
    /// Starts a job, and is answered with its MPI name once it runs.
    Spawn {
        /// The job's programs, in the order of their ranks.
        programs: Vec<SpawnedProgram>,
        /// The PMI keys and values to leave for the job.
        values: Environment,
    },
}

/// One program of a [`Call::Spawn`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SpawnedProgram {
    /// The program and its arguments.
    pub command: Vec<BString>,
    /// How many ranks run it.
    pub tasks: u32,
    /// The working directory, if it is not the parent's.
    pub directory: Option<BString>,
    /// The nodes that the ranks may run on, separated by commas.
    pub hosts: Option<BString>,
    /// Variables beside the parent's.
    pub variables: Environment,
}

/// The result of a [`Call`], or of a [request](crate::pmix::Request) of the PMIx host.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Answer {
    /// It has succeeded, with these bytes as its result if it has one.
    Done(Bytes),
    /// There is no such name or data.
    NotFound,
    /// It has failed, and the user has been told why.
    Failed,
}

impl Answer {
    /// Success without a result.
    pub const DONE: Self = Self::Done(Bytes::new());
}
