//! Instances inside jobs: submitting them, and the commands that work from within and from without.

mod batch;
mod directives;
mod misdirected;
pub mod mpirun;
mod release;
pub mod script;
mod slurm;
mod steps;
mod tunnel;

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use banyan_api::Client;
use banyan_node::nest::{ALLOC_ID, ALLOC_SHAPE, HOSTFILE, JOB_PATH, PARENT_SOCKET, VARIABLES};
use banyan_sched::{Environment, JobId, Shape};

pub use self::batch::{AllocArgs, BatchArgs, alloc, batch};
pub use self::misdirected::refuse_batch_script;
pub use self::release::release_nodes;
pub use self::steps::take_defaults;
pub use self::tunnel::{JobPath, Tunnels, relay};
use crate::failure::{Context, Failure, Outcome};
use crate::{job, sys};

/// In a nest's directory.
const HOSTS_FILE: &str = "hosts";

/// The job whose instance this process runs in.
pub struct Allocation {
    pub id: JobId,
    pub shape: Shape,
    pub parent_socket: OsString,
}

impl Allocation {
    /// That of this process, if it is in one.
    pub fn own() -> Option<Self> {
        Self::read(|name| std::env::var_os(name))
    }

    /// The one that [`enter`] has described.
    pub fn of(variables: &Environment) -> Option<Self> {
        Self::read(|name| {
            Some(OsStr::from_bytes(&variables.iter().find(|it| it.0 == name)?.1).into())
        })
    }

    fn read(variable: impl Fn(&str) -> Option<OsString>) -> Option<Self> {
        Some(Self {
            id: JobId(variable(ALLOC_ID)?.to_str()?.parse().ok()?),
            shape: serde_json::from_slice(variable(ALLOC_SHAPE)?.as_bytes()).ok()?,
            parent_socket: variable(PARENT_SOCKET)?,
        })
    }

    /// How many nodes the job has now, if the enclosing instance says.
    pub async fn nodes_left(&self) -> Option<u32> {
        let job = job::detail(&mut self.parent(), self.id.into()).await;
        let job = job.ok()?;
        // That instance may have only a part of the job, which then loses none and goes on.
        job.spec
            .guest
            .is_none_or(|it| it.span.is_none())
            .then_some(job.info.nodes)
    }

    /// Like [`Self::own`], for `what` needs one.
    pub fn needed_by(what: &str) -> Outcome<Self> {
        Self::own().ok_or_else(|| {
            Failure::new(format!(
                "{what} works only inside `banyan batch` or `banyan alloc`"
            ))
        })
    }

    /// A client of the instance that has the job.
    pub fn parent(&self) -> Client {
        Client::new(&self.parent_socket)
    }
}

/// Writes the file of hosts into a nest's directory, and gives the variables of those inside.
pub fn enter<'a>(
    directory: &Path,
    (job, path): (JobId, &str),
    parent_socket: &OsStr,
    shape: &Shape,
    hosts: impl Iterator<Item = (&'a str, u32)>,
) -> Outcome<Environment> {
    let lines = hosts.map(|(name, tasks)| format!("{name}\n").repeat(tasks as usize));
    let file = directory.join(HOSTS_FILE);
    std::fs::write(&file, String::from_iter(lines)).cannot(format!("write {}", file.display()))?;
    let own = [
        (ALLOC_ID.into(), job.to_string().into()),
        (JOB_PATH.into(), path.into()),
        (HOSTFILE.into(), file.as_os_str().as_bytes().into()),
        (PARENT_SOCKET.into(), parent_socket.as_bytes().into()),
        (ALLOC_SHAPE.into(), serde_json::to_string(shape)?.into()),
    ];
    // As the steps of a member of an array do, the jobs inside know which member that is.
    let of_array =
        std::env::vars_os().filter(|(name, _)| name.as_bytes().starts_with(b"BANYAN_ARRAY_"));
    Ok(of_array
        .map(|(name, value)| (name.as_bytes().into(), value.as_bytes().into()))
        .chain(own)
        .collect())
}

/// Makes this process forget the allocation that it is in, as it has turned to another instance. It is
/// called before anything has made a thread.
pub fn leave() {
    mpirun::forget();
    if let Some(hosts) = std::env::var_os(HOSTFILE) {
        // That directory goes with the job, and anyone could then make it again.
        let (bin, path) = (
            Path::new(&hosts).with_file_name("bin"),
            std::env::var_os("PATH"),
        );
        let others = path
            .iter()
            .flat_map(std::env::split_paths)
            .filter(|it| *it != bin);
        std::env::join_paths(others)
            .into_iter()
            .for_each(|path| sys::set_variable("PATH", &path));
        sys::unset_variables(|name| VARIABLES.contains(&name));
    }
}
