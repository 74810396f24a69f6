//! Gives each attempt a cgroup, if the keeper has been delegated a subtree of cgroup v2.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::time::Duration;

use banyan_keeper::io::CgroupLimits;
use banyan_sched::KeeperId;
use nix::unistd::getpid;

use super::{procfs, temp_dirs};

/// The variable that names a delegated cgroup with no processes in it.
const CGROUP_VARIABLE: &str = "BANYAN_CGROUP";
const MOUNT: &str = "/sys/fs/cgroup";
/// How many times the removal of a dead keeper's cgroup is tried. It fails until the cgroup is empty.
const REMOVAL_TRIES: usize = 100;
const REMOVAL_PAUSE: Duration = Duration::from_millis(50);

/// The parent of all attempts' cgroups.
#[derive(Clone)]
pub struct Cgroups(PathBuf);

/// One attempt's cgroup. It is removed when this is dropped.
pub struct Cgroup {
    path: PathBuf,
    procs_file: File,
}

impl Cgroups {
    /// Takes the cgroup that [`CGROUP_VARIABLE`] names, or else the keeper's own cgroup if the keeper is the
    /// only process in it.
    pub fn acquire() -> Option<Self> {
        let named = std::env::var_os(CGROUP_VARIABLE).map(PathBuf::from);
        let path = named.clone().or_else(sole_cgroup)?;
        let prepare = || {
            if named.is_none() {
                // A cgroup that enables controllers for its children may have no processes of its own, so
                // the keeper moves into a child.
                fs::create_dir_all(path.join("keeper"))?;
                write_setting(&path, "keeper/cgroup.procs", 0)?;
            }
            write_setting(&path, "cgroup.subtree_control", "+cpuset +memory")
        };
        let complain = |error: &io::Error| {
            tracing::warn!("jobs get no cgroups, as cpuset and memory are not delegated: {error}");
        };
        prepare().inspect_err(complain).ok().map(|()| Self(path))
    }

    /// Creates an attempt's cgroup. Its name includes the attempt's tracking id (see `process_tracker`).
    pub fn create(&self, tracking_id: &str, limits: &CgroupLimits) -> io::Result<Cgroup> {
        let path = self.0.join(format!("{}{tracking_id}", temp_dirs::PREFIX));
        fs::create_dir(&path).map_err(with_path(&path))?;
        let procs_file = open(&path, "cgroup.procs")?;
        let cgroup = Cgroup { path, procs_file };
        write_setting(&cgroup.path, "memory.oom.group", 1)?;
        if let Some(mib) = limits.memory_mib {
            write_setting(&cgroup.path, "memory.max", mib.saturating_mul(1 << 20))?;
            // The file is missing where there is no swap to account for.
            let _ = write_setting(&cgroup.path, "memory.swap.max", 0);
        }
        let cpus = Vec::from_iter(limits.cpus.iter().map(u32::to_string)).join(",");
        write_setting(&cgroup.path, "cpuset.cpus", cpus)?;
        Ok(cgroup)
    }

    /// Kills the processes in a dead keeper's cgroups, and removes the cgroups. This blocks.
    pub fn remove_all_of(&self, dead: KeeperId) {
        for path in temp_dirs::left_by(dead, &self.0) {
            let _ = write_setting(&path, "cgroup.kill", 1);
            let tries = (0..REMOVAL_TRIES).take_while(|_| fs::remove_dir(&path).is_err());
            tries.for_each(|_| std::thread::sleep(REMOVAL_PAUSE));
        }
    }
}

impl Cgroup {
    /// The open `cgroup.procs`. A process joins the cgroup by writing `0` to it.
    pub fn procs_file(&self) -> BorrowedFd<'_> {
        self.procs_file.as_fd()
    }

    /// Kills all processes at once, so that none escapes by forking. Before Linux 5.14 this does nothing.
    pub fn kill(&self) {
        let _ = write_setting(&self.path, "cgroup.kill", 1);
    }

    /// Keeps all processes from running, or lets them run again. Frozen processes still die of SIGKILL.
    pub fn freeze(&self, is_frozen: bool) {
        if let Err(error) = write_setting(&self.path, "cgroup.freeze", u8::from(is_frozen)) {
            tracing::warn!("cannot freeze or thaw a job: {error}");
        }
    }

    /// The most memory that the processes have had together. Before Linux 5.19 this is not known.
    pub fn peak_kib(&self) -> Option<u64> {
        let bytes = fs::read_to_string(self.path.join("memory.peak")).ok()?;
        Some(bytes.trim().parse::<u64>().ok()? >> 10)
    }

    /// The CPU time of all processes, including those that have ended.
    pub fn cpu_us(&self) -> Option<u64> {
        let stat = fs::read_to_string(self.path.join("cpu.stat")).ok()?;
        let mut lines = stat.lines();
        lines.find_map(|line| line.strip_prefix("usage_usec ")?.parse().ok())
    }

    pub fn has_run_out_of_memory(&self) -> bool {
        let events = fs::read_to_string(self.path.join("memory.events")).unwrap_or_default();
        let mut lines = events.lines();
        lines.any(|line| line.starts_with("oom_kill ") && line != "oom_kill 0")
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        if let Err(error) = fs::remove_dir(&self.path) {
            tracing::warn!("cannot remove {}: {error}", self.path.display());
        }
    }
}

/// The keeper's own cgroup, if the keeper is the only process in it.
fn sole_cgroup() -> Option<PathBuf> {
    let path = PathBuf::from(format!("{MOUNT}{}", procfs::cgroup(getpid())?));
    let members = fs::read_to_string(path.join("cgroup.procs")).ok()?;
    (members.trim() == getpid().to_string()).then_some(path)
}

fn open(cgroup: &Path, name: &str) -> io::Result<File> {
    let path = cgroup.join(name);
    let opened = File::options().write(true).open(&path);
    opened.map_err(with_path(&path))
}

fn write_setting(cgroup: &Path, name: &str, value: impl ToString) -> io::Result<()> {
    let written = io::Write::write_all(&mut open(cgroup, name)?, value.to_string().as_bytes());
    written.map_err(with_path(&cgroup.join(name)))
}

fn with_path(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::other(format!("{}: {error}", path.display()))
}
