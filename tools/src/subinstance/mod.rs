//! Subinstances: submitting them with `batch` and `alloc`, the environment of the commands inside them,
//! and reaching them from outside.

mod batch;
mod combined_step;
mod components;
mod grow;
pub mod host_files;
mod login;
pub mod mpirun;
mod release_nodes;
pub mod script;
mod script_check;
mod slurm;
mod steps;
mod tunnel;

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use banyan_api::Client;
use banyan_protocol::subinstance::{
    ALLOC_ID, ALLOC_REQUEST, BIN_DIRECTORY, ENCLOSING_SOCKETS, FIRST_STEP, HOSTFILE, JOB_PATH,
    PARENT_SOCKET, SHARED_WITH_STEPS, VARIABLES,
};
use banyan_sched::{Environment, GroupRole, JobId, JobPath, ResourceRequest, value_of};

pub use self::batch::{alloc, batch, batch_submission, make_subinstance, prepare_alloc};
pub use self::combined_step::combine_parts;
pub use self::components::{component_variables, read_components};
pub use self::grow::{GrowArgs, grow, grow_to};
pub use self::login::load_login_environment;
pub use self::release_nodes::release_nodes;
pub use self::script_check::refuse_batch_script;
pub use self::slurm::{add_step_variables, add_submit_variables, own_job_variables};
pub use self::steps::{StepDefaults, StepJob, TAKES_NO_STEPS};
pub use self::tunnel::{ask_relay, relay, run_inside};
use crate::failure::{Failure, Outcome};
use crate::start::ParentJob;
use crate::{agent, sys};

/// The `batch` or `alloc` job whose subinstance this process runs in.
pub struct EnclosingJob {
    /// The job's id in the enclosing instance.
    pub id: JobId,
    /// The job's full id, as its user knows it.
    pub path: JobPath,
    /// The id of the outermost job around this process, in the instance that runs it. It differs from the
    /// start of `path` if a parent instance has delegated that job.
    pub outermost_id: JobId,
    /// The number of the first step of the job's attempt.
    pub first_step: u64,
    /// What the job asked for.
    pub request: ResourceRequest,
    /// The socket of an agent of the enclosing instance.
    pub parent_socket: OsString,
}

impl EnclosingJob {
    /// Reads this process's environment. Returns `None` outside a `batch` or `alloc` job.
    pub fn current() -> Option<Self> {
        Self::read(|name| std::env::var_os(name))
    }

    /// Reads the variables that [`prepare_environment`] has returned.
    pub fn from_variables(variables: &Environment) -> Option<Self> {
        Self::read(|name| Some(OsStr::from_bytes(value_of(variables, name)?).into()))
    }

    fn read(variable: impl Fn(&str) -> Option<OsString>) -> Option<Self> {
        let path = |name| variable(name)?.to_str()?.parse::<JobPath>().ok();
        let local = path(ALLOC_ID)?;
        // In a task, `JOB_PATH` goes on with the task's own job.
        let known = path(JOB_PATH).map(|own| own.truncated(local.jobs().len()));
        let first_step = variable(FIRST_STEP).and_then(|text| text.to_str()?.parse().ok());
        Some(Self {
            id: local.jobs().last()?.id,
            outermost_id: local.jobs().first()?.id,
            path: known.unwrap_or(local),
            first_step: first_step.unwrap_or(0),
            request: serde_json::from_slice(variable(ALLOC_REQUEST)?.as_bytes()).ok()?,
            parent_socket: variable(PARENT_SOCKET)?,
        })
    }

    /// Asks the enclosing instance how many nodes the job has now, in all its components. Returns `None` if
    /// that is unknown.
    pub async fn nodes_left(&self) -> Option<u32> {
        let mut client = self.parent_client();
        let job = client.job(self.id.into()).await.ok()?;
        if let Some(GroupRole::Component { count, .. }) = job.spec.group {
            let components = read_components(&mut client, self.id, count).await.ok()?;
            let running = components.iter().filter(|own| !own.info.state.has_ended());
            return Some(running.map(|own| own.info.nodes).sum());
        }
        // If the job spans instances, the enclosing instance counts only the nodes of its own part. Such a
        // job never continues after losing a node, so no count is needed.
        let span = job.spec.remote_origin.and_then(|origin| origin.span);
        span.is_none().then_some(job.info.nodes)
    }

    /// Like [`Self::current`], but outside a `batch` or `alloc` job it fails, saying that `what` works only
    /// inside one.
    pub fn required_by(what: &str) -> Outcome<Self> {
        Self::current().ok_or_else(|| {
            Failure::new(format!(
                "{what} works only inside `banyan batch` or `banyan alloc`"
            ))
        })
    }

    /// A client of the enclosing instance.
    pub fn parent_client(&self) -> Client {
        Client::new(&self.parent_socket)
    }
}

/// Writes the host files into a subinstance's `directory`, and returns the variables for the processes inside
/// the subinstance.
pub fn prepare_environment(
    directory: &Path,
    parent: &ParentJob,
    request: &ResourceRequest,
    first_step: u64,
    nodes: &host_files::FirstNodes,
) -> Outcome<Environment> {
    host_files::create(directory, request, nodes)?;
    let file = directory.join(host_files::HOSTS_FILE);
    let id = match parent.enclosing_sockets {
        Some(_) => parent.enclosing.join(parent.job.into()).to_string(),
        None => parent.job.0.to_string(),
    };
    let allocation_variables = [
        (ALLOC_ID.into(), id.into()),
        (JOB_PATH.into(), parent.path.to_string().into()),
        // Some systems export this variable, and the submitter's value names another host.
        ("HOSTNAME".into(), agent::host_name()?.into()),
        (FIRST_STEP.into(), first_step.to_string().into()),
        (HOSTFILE.into(), file.as_os_str().as_bytes().into()),
        (PARENT_SOCKET.into(), parent.socket.as_bytes().into()),
        (ALLOC_REQUEST.into(), serde_json::to_string(request)?.into()),
    ];
    let sockets = (parent.enclosing_sockets.iter())
        .map(|list| (ENCLOSING_SOCKETS.into(), list.as_bytes().into()));
    // Inner jobs keep the enclosing job's array variables, as the steps of an array job do in Slurm.
    let is_kept = |name: &OsStr| {
        name.as_bytes().starts_with(b"BANYAN_ARRAY_")
            || SHARED_WITH_STEPS.iter().any(|shared| name == *shared)
    };
    Ok(std::env::vars_os()
        .filter(|(name, _)| is_kept(name))
        .map(|(name, value)| (name.as_bytes().into(), value.as_bytes().into()))
        .chain(allocation_variables)
        .chain(sockets)
        .collect())
}

/// Whether `socket` leads to the subinstance that this process runs in. The user may have pointed
/// `BANYAN_SOCKET` elsewhere.
pub fn owns_socket(socket: &OsStr) -> bool {
    let hosts = std::env::var_os(HOSTFILE).unwrap_or_default();
    (Path::new(&hosts).parent()).is_some_and(|directory| Path::new(socket).starts_with(directory))
}

/// Removes the enclosing job's variables from this process's environment, because the process addresses or
/// starts another instance. Call it only before any thread has been started.
pub fn clear_environment() {
    mpirun::unset_variables();
    if let Some(hosts) = std::env::var_os(HOSTFILE) {
        // Take the subinstance's `bin` directory out of PATH. The directory is deleted when the job ends, and
        // any user could then recreate it.
        let bin = Path::new(&hosts).with_file_name(BIN_DIRECTORY);
        let path = std::env::var_os("PATH");
        let directories = path.iter().flat_map(std::env::split_paths);
        match std::env::join_paths(directories.filter(|other| *other != bin)) {
            Ok(path) if !path.is_empty() => sys::set_variable("PATH", &path),
            // An empty PATH would search the working directory, and nothing else.
            _ => sys::unset_variables(|name| name == "PATH"),
        }
    }
    sys::unset_variables(|name| VARIABLES.contains(&name));
}
