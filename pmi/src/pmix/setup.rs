//! The first message to a PMIx host, and the environment variables with which the host and the tasks start.

use std::net::SocketAddr;

use banyan_sched::Environment;
use bstr::BString;
use serde::{Deserialize, Serialize};

use crate::MpiJob;

/// The PMIx namespace of the libpmix server itself, in which the server has rank 0.
pub const SERVER_NAME: &str = "banyan-host";
/// Each release of the client library looks for the server's address in a different variable.
const URI_VARIABLES: [&str; 5] = [
    "PMIX_SERVER_URI2",
    "PMIX_SERVER_URI21",
    "PMIX_SERVER_URI3",
    "PMIX_SERVER_URI4",
    "PMIX_SERVER_URI41",
];
/// These variables say where Open MPI puts its shared-memory files. Open MPI names the files after the
/// machine, so in a common directory two agents on one machine would use the same files.
const MEMORY_VARIABLES: [&str; 4] = [
    "OMPI_MCA_btl_vader_backing_directory",
    "OMPI_MCA_btl_sm_backing_directory",
    "OMPI_MCA_osc_sm_backing_directory",
    "OMPI_MCA_osc_rdma_backing_directory",
];
/// Variables that tasks get unless the job sets them.
const DEFAULTS: [(&str, &str); 2] = [
    // MPICH 5 aborts if it is offered both PMI and PMIx, and not told which to take.
    ("MPIR_CVAR_PMI_VERSION", "1"),
    // Without this, Open MPI 4 runs each task as a job of one rank under any launcher that it does not know
    // by name.
    ("OMPI_MCA_schizo", "ompi"),
];
/// Open MPI's variable with the key that lets a job's ranks talk to each other over Omni-Path.
pub const FABRIC_KEY_VARIABLE: &str = "OMPI_MCA_orte_precondition_transports";
/// Variables for the host alone. In a task they would harm any `mpirun` that it starts.
const HOST_VARIABLES: [(&str, &str); 6] = [
    // The server must use these two modules, because the tasks' variables name them and are set before the
    // server starts.
    ("PMIX_MCA_gds", "hash"),
    ("PMIX_MCA_psec", "native"),
    // The keeper must hear of the fences of a job on one node too, to know that its ranks have met.
    ("PMIX_MCA_pmix_server_fence_localonly_opt", "0"),
    // Give the server a dummy hardware topology. It passes none on to the tasks, and detecting the real one
    // would take most of its start-up time.
    ("HWLOC_SYNTHETIC", "pu:1"),
    ("HWLOC_COMPONENTS", "synthetic,stop"),
    ("HWLOC_PLUGINS_PATH", ""),
];

/// The first message that the keeper sends to a host.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HostSetup {
    /// The attempt.
    pub job: MpiJob,
    /// This node's name.
    pub node: String,
    /// The directory for all files of the host and of MPI. The keeper makes and removes it.
    pub directory: BString,
    /// Whether the keeper started the host because of a connection, which need not have come from a task.
    pub is_on_demand: bool,
}

impl HostSetup {
    /// The variable that holds a task's own rank.
    pub const RANK_VARIABLE: &str = "PMIX_RANK";

    /// The variables to add to `environment`, so that tasks find their host at `address`. This replaces
    /// `PMIx_server_setup_fork`, which needs a running server.
    pub fn variables(&self, environment: &Environment, address: SocketAddr) -> Environment {
        let uri = format!("{SERVER_NAME}.0;tcp4://{address}");
        let fixed = [
            ("PMIX_NAMESPACE", self.job.name.as_str()),
            ("PMIX_HOSTNAME", &self.node),
            ("PMIX_GDS_MODULE", "hash"),
            ("PMIX_SECURITY_MODE", "native"),
        ];
        let fabric_key = fabric_key(self.job.family());
        // Open MPI 5.0's hierarchical collectives crash, or report success, if a rank is lost during their first call.
        let fault_tolerance = self
            .job
            .tolerates_losses
            .then_some(("OMPI_MCA_coll_han_priority", "0"));
        let defaults = (DEFAULTS.into_iter().chain(fault_tolerance))
            .chain([(FABRIC_KEY_VARIABLE, fabric_key.as_str())])
            .filter(|(name, _)| environment.iter().all(|(set, _)| set != name));
        let uris = URI_VARIABLES.map(|name| (name, uri.as_str()));
        let memory = memory_variables(&self.directory);
        let texts = fixed.into_iter().chain(defaults).chain(uris);
        texts.map(variable).chain(memory).collect()
    }

    /// The host's environment: the job's, which may say where libpmix is, plus `HOST_VARIABLES`.
    pub fn host_environment(environment: &Environment) -> Environment {
        let own = HOST_VARIABLES.map(variable);
        environment.iter().cloned().chain(own).collect()
    }
}

/// The variables that make Open MPI keep its shared-memory files in `directory`.
pub fn memory_variables(directory: &BString) -> [(BString, BString); 4] {
    MEMORY_VARIABLES.map(|name| (name.into(), directory.clone()))
}

/// A job shares its key with the jobs that it spawns.
fn fabric_key(family: &str) -> String {
    let digits = blake3::hash(family.as_bytes()).to_hex();
    format!("{}-{}", &digits[..16], &digits[16..32])
}

fn variable((name, value): (&str, &str)) -> (BString, BString) {
    (name.into(), value.into())
}
