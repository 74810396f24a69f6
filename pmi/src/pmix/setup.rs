//! What a host is told, and the variables with which it and its tasks start.

use std::net::SocketAddr;

use banyan_sched::Environment;
use bstr::BString;
use serde::{Deserialize, Serialize};

use crate::Job;

/// The server's own namespace, in which it has rank 0.
pub(super) const SERVER_NAME: &str = "banyan-host";
/// Each generation of clients looks for the server under its own name.
const URI_VARIABLES: [&str; 5] = [
    "PMIX_SERVER_URI2",
    "PMIX_SERVER_URI21",
    "PMIX_SERVER_URI3",
    "PMIX_SERVER_URI4",
    "PMIX_SERVER_URI41",
];
/// Open MPI names its shared memory after the host, so two agents on one host would share files.
const MEMORY_VARIABLES: [&str; 4] = [
    "OMPI_MCA_btl_vader_backing_directory",
    "OMPI_MCA_btl_sm_backing_directory",
    "OMPI_MCA_osc_sm_backing_directory",
    "OMPI_MCA_osc_rdma_backing_directory",
];
/// What tasks get unless the job says otherwise.
const DEFAULTS: [(&str, &str); 2] = [
    // MPICH 5 aborts if it is offered both PMI and PMIx, and not told which to take.
    ("MPIR_CVAR_PMI_VERSION", "1"),
    // Open MPI 4 runs as a singleton under any launcher that it does not know by name.
    ("OMPI_MCA_schizo", "ompi"),
];
/// For the host alone, as they would harm an `mpirun` that a task starts.
const HOST_VARIABLES: [(&str, &str); 5] = [
    // Tasks were told of these two before the server existed.
    ("PMIX_MCA_gds", "hash"),
    ("PMIX_MCA_psec", "native"),
    // The server shares no topology, and finding the real one is most of what its start costs.
    ("HWLOC_SYNTHETIC", "pu:1"),
    ("HWLOC_COMPONENTS", "synthetic,stop"),
    ("HWLOC_PLUGINS_PATH", ""),
];

/// The keeper's first frame.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Setup {
    /// The attempt.
    pub job: Job,
    /// This node's name.
    pub node: String,
    /// For all files of the host and of MPI. The keeper makes and removes it.
    pub directory: BString,
    /// Whether a connection made the keeper start the host, which may have been a stray one.
    pub is_on_demand: bool,
}

impl Setup {
    /// The variable that holds a task's own rank.
    pub const RANK_VARIABLE: &str = "PMIX_RANK";

    /// What to add to `environment` for tasks that are to find their host at `address`. It stands
    /// in for `PMIx_server_setup_fork`, which needs a running server.
    pub fn variables(&self, environment: &Environment, address: SocketAddr) -> Environment {
        let uri = format!("{SERVER_NAME}.0;tcp4://{address}");
        let fixed = [
            ("PMIX_NAMESPACE", self.job.name.as_str()),
            ("PMIX_HOSTNAME", &self.node),
            ("PMIX_GDS_MODULE", "hash"),
            ("PMIX_SECURITY_MODE", "native"),
        ];
        let defaults = DEFAULTS
            .into_iter()
            .filter(|(name, _)| environment.iter().all(|(set, _)| set != name));
        let uris = URI_VARIABLES.map(|name| (name, uri.as_str()));
        let memory = MEMORY_VARIABLES.map(|name| (name.into(), self.directory.clone()));
        let texts = fixed.into_iter().chain(defaults).chain(uris);
        texts.map(variable).chain(memory).collect()
    }

    /// The host's environment: the job's, which may say where libpmix is, and its own settings.
    pub fn host_environment(environment: &Environment) -> Environment {
        let own = HOST_VARIABLES.map(variable);
        environment.iter().cloned().chain(own).collect()
    }
}

fn variable((name, value): (&str, &str)) -> (BString, BString) {
    (name.into(), value.into())
}
