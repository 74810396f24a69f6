//! A command with its environment, directory and limits, converted to the form that system calls take.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::io;
use std::sync::Arc;

use banyan_keeper::io::{Hook, Spawn};
use banyan_sched::{Environment, Rlimit, User};
use bstr::BString;
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::stat::Mode;

use super::cgroups::Cgroup;
use super::process_tracker::MIN_RLIMIT_TAG;
use super::task_wrapper;
use crate::process::InheritedSettings;

/// The search path if there is no `PATH`, as in the C library.
const DEFAULT_PATH: &[u8] = b"/bin:/usr/bin";

/// The user and the cgroup under which an attempt's processes run.
#[derive(Clone, Default)]
pub struct Confinement {
    pub user: User,
    pub cgroup: Option<Arc<Cgroup>>,
}

/// What to execute, and with which settings. All tasks of an attempt share one.
pub struct Program {
    pub command: Vec<CString>,
    pub directory: CString,
    /// Whether a program that is not on the `PATH` is also sought in `directory`.
    pub searches_directory: bool,
    pub environment: Vec<CString>,
    pub umask: Mode,
    /// Whether the program starts with all signals blocked. A subinstance does: the keeper sends it control
    /// messages as signals, and one that came before the subinstance had set up its handling would kill it.
    pub blocks_signals: bool,
    /// Soft and hard limits.
    pub limits: Vec<(Resource, u64, u64)>,
    /// `None` for a hook, which runs as the keeper's user.
    pub confinement: Option<Confinement>,
}

impl Program {
    /// The program of an attempt's tasks. It carries `rlimit_tag` as its limit on file locks, unless the job
    /// has a real limit of that kind.
    pub fn new(spawn: &Spawn, settings: InheritedSettings, rlimit_tag: u64) -> io::Result<Self> {
        let command = task_wrapper::command_line(spawn);
        if command.is_empty() {
            return Err(io::Error::other("the command is empty"));
        }
        let (soft, hard) = settings.open_files;
        let mut limits = vec![(Resource::RLIMIT_NOFILE, soft, hard)];
        limits.extend(spawn.limits.iter().filter_map(within_hard_limit));
        let is_real_lock_limit = |limit: &Rlimit| {
            limit.resource == "LOCKS" && limit.soft.is_some_and(|soft| soft < MIN_RLIMIT_TAG)
        };
        if !spawn.limits.iter().any(is_real_lock_limit) {
            let (resource, soft) = ("LOCKS".into(), Some(rlimit_tag));
            limits.extend(within_hard_limit(&Rlimit { resource, soft }));
        }
        Ok(Self {
            directory: to_c_string(&spawn.directory)?,
            searches_directory: spawn.searches_directory,
            blocks_signals: spawn.role == banyan_sched::Role::Subinstance,
            umask: spawn.umask.map_or(settings.umask, Mode::from_bits_truncate),
            limits,
            ..Self::helper(&command, &spawn.environment)?
        })
    }

    /// A helper process of the keeper, such as the PMIx host. The job's resource limits do not apply to it.
    pub fn helper(command: &[impl AsRef<[u8]>], environment: &Environment) -> io::Result<Self> {
        let command = command.iter().map(|word| to_c_string(word.as_ref()));
        Ok(Self {
            command: command.collect::<io::Result<_>>()?,
            directory: c"/".into(),
            searches_directory: false,
            environment: environment_entries(environment)?,
            umask: Mode::S_IRWXG | Mode::S_IRWXO,
            blocks_signals: false,
            limits: Vec::new(),
            confinement: None,
        })
    }

    /// The directories in which the command is looked up. An empty one is the working directory. This does not
    /// allocate, so a new child may call it.
    pub fn search_path(&self) -> impl Iterator<Item = &[u8]> {
        let mut entries = self.environment.iter();
        let path = entries.find_map(|entry| entry.as_bytes().strip_prefix(b"PATH="));
        let directories = path.unwrap_or(DEFAULT_PATH).split(|&byte| byte == b':');
        directories.chain(self.searches_directory.then_some(&[][..]))
    }

    pub fn confined(self, confinement: &Confinement) -> Self {
        Self {
            confinement: Some(confinement.clone()),
            ..self
        }
    }

    /// A hook's program. It gets the umask and the limit on open files that the agent was started with.
    pub fn hook(hook: &Hook, settings: InheritedSettings) -> io::Result<Self> {
        let (soft, hard) = settings.open_files;
        Ok(Self {
            umask: settings.umask,
            limits: vec![(Resource::RLIMIT_NOFILE, soft, hard)],
            ..Self::helper(&[&hook.program], &hook.environment)?
        })
    }
}

pub fn to_c_string(bytes: &[u8]) -> io::Result<CString> {
    CString::new(bytes)
        .map_err(|_| io::Error::other("an argument, path or variable holds a NUL byte"))
}

pub fn environment_entries(environment: &[(BString, BString)]) -> io::Result<Vec<CString>> {
    // Remove duplicate names. The later value must win, but `getenv` would find the earlier one.
    let unique = BTreeMap::from_iter(environment.iter().map(|(name, value)| (name, value)));
    unique
        .into_iter()
        .map(|(name, value)| to_c_string(&[name, &b"="[..], value].concat()))
        .collect()
}

/// The resource with its soft and hard limits, where the soft limit is capped at the keeper's hard limit.
/// `None` for a resource that this release does not know.
fn within_hard_limit(rlimit: &Rlimit) -> Option<(Resource, u64, u64)> {
    let resource = match rlimit.resource.as_str() {
        "AS" => Resource::RLIMIT_AS,
        "CORE" => Resource::RLIMIT_CORE,
        "CPU" => Resource::RLIMIT_CPU,
        "DATA" => Resource::RLIMIT_DATA,
        "FSIZE" => Resource::RLIMIT_FSIZE,
        "LOCKS" => Resource::RLIMIT_LOCKS,
        "MEMLOCK" => Resource::RLIMIT_MEMLOCK,
        "MSGQUEUE" => Resource::RLIMIT_MSGQUEUE,
        "NICE" => Resource::RLIMIT_NICE,
        "NOFILE" => Resource::RLIMIT_NOFILE,
        "NPROC" => Resource::RLIMIT_NPROC,
        "RSS" => Resource::RLIMIT_RSS,
        "RTPRIO" => Resource::RLIMIT_RTPRIO,
        "RTTIME" => Resource::RLIMIT_RTTIME,
        "SIGPENDING" => Resource::RLIMIT_SIGPENDING,
        "STACK" => Resource::RLIMIT_STACK,
        _ => return None,
    };
    let (_, hard) = getrlimit(resource).ok()?;
    let soft = rlimit.soft.map_or(hard, |soft| soft.min(hard));
    Some((resource, soft, hard))
}
