//! Reads facts about processes from `/proc`. Any process may vanish at any moment.

use std::collections::BTreeSet;
use std::fs;
use std::sync::LazyLock;

use bstr::ByteSlice;
use nix::unistd::{Pid, SysconfVar, getpid, gettid, sysconf};

/// `PF_FORKNOEXEC`, among the flags of a process.
const FORKED_WITHOUT_EXEC: u32 = 0x40;
const MAX_TREE_PROCESSES: usize = 8192;

/// Part of `/proc/PID/stat`.
#[derive(Debug, PartialEq)]
pub struct Stat {
    pub parent: Pid,
    pub session: Pid,
    /// When the process started, in clock ticks since boot.
    pub started: u64,
    /// Whether the process has not called `exec` since its fork.
    pub awaits_exec: bool,
}

pub fn stat(process: Pid) -> Option<Stat> {
    parse_stat(&fs::read(format!("/proc/{process}/stat")).ok()?)
}

/// The fields of `/proc/PID/stat` after the command's name, which is in parentheses and may hold anything.
fn stat_fields(text: &[u8]) -> Option<Vec<&str>> {
    let (_, after_name) = text.rsplit_once_str(")")?;
    Some(after_name.to_str().ok()?.split_ascii_whitespace().collect())
}

fn parse_stat(text: &[u8]) -> Option<Stat> {
    let fields = stat_fields(text)?;
    Some(Stat {
        parent: pid(fields.get(1)?)?,
        session: pid(fields.get(3)?)?,
        started: fields.get(19)?.parse().ok()?,
        awaits_exec: fields.get(6)?.parse::<u32>().ok()? & FORKED_WITHOUT_EXEC != 0,
    })
}

/// The user and system time of a process, and of the children that it has waited for.
pub fn cpu_us(process: Pid) -> Option<u64> {
    let text = fs::read(format!("/proc/{process}/stat")).ok()?;
    let fields = stat_fields(&text)?;
    let times = fields
        .get(11..15)?
        .iter()
        .map(|ticks| ticks.parse::<u64>().ok());
    Some(times.sum::<Option<u64>>()? * 1_000_000 / system_value(SysconfVar::CLK_TCK)?)
}

/// The memory of a process that is in RAM.
pub struct ResidentMemory {
    pub private_kib: u64,
    /// The pages of files and of shared memory.
    pub shared_kib: u64,
}

pub fn resident_memory(process: Pid) -> Option<ResidentMemory> {
    let text = fs::read_to_string(format!("/proc/{process}/statm")).ok()?;
    let page_kib = system_value(SysconfVar::PAGE_SIZE)? >> 10;
    let mut sizes = text
        .split(' ')
        .skip(1)
        .map(|pages| pages.parse::<u64>().ok());
    let (resident, shared) = (sizes.next()??, sizes.next()??);
    Some(ResidentMemory {
        private_kib: resident.saturating_sub(shared) * page_kib,
        shared_kib: shared * page_kib,
    })
}

fn system_value(name: SysconfVar) -> Option<u64> {
    sysconf(name).ok()??.try_into().ok()
}

/// These processes and their descendants, each parent before its children. The list is cut at
/// [`MAX_TREE_PROCESSES`], as a job may fork faster than the list grows.
pub fn trees(processes: Vec<Pid>) -> Vec<Pid> {
    pruned_trees(processes, |_| true)
}

/// This process's descendants, without those that run the same program as this process, and theirs.
pub fn descendants_of_other_programs() -> Vec<Pid> {
    let program = |process: Pid| {
        let path = fs::read_link(format!("/proc/{process}/exe")).ok()?;
        // After an upgrade, the old file and the new one count as the same program.
        let path = path.as_os_str().as_encoded_bytes();
        Some(path.strip_suffix(b" (deleted)").unwrap_or(path).to_vec())
    };
    let own = program(getpid());
    pruned_trees(vec![getpid()], |&process| program(process) != own).split_off(1)
}

fn pruned_trees(mut processes: Vec<Pid>, is_kept: impl Fn(&Pid) -> bool) -> Vec<Pid> {
    for index in 0..MAX_TREE_PROCESSES {
        let Some(&parent) = processes.get(index) else {
            break;
        };
        processes.extend(children(parent).into_iter().filter(&is_kept));
    }
    processes.truncate(MAX_TREE_PROCESSES);
    processes
}

/// A variable of the environment with which the process was started.
pub fn variable(process: Pid, name: &str) -> Option<String> {
    let environment = fs::read(format!("/proc/{process}/environ")).ok()?;
    let mut entries = environment.split_str("\0");
    let value =
        entries.find_map(|entry| entry.strip_prefix(name.as_bytes())?.strip_prefix(b"="))?;
    String::from_utf8(value.to_vec()).ok()
}

/// The process's path in the hierarchy of cgroup v2.
pub fn cgroup(process: Pid) -> Option<String> {
    line_after_label(process, "cgroup", "0::")
}

/// The process's soft limit on file locks, unless that is unlimited.
pub fn lock_limit(process: Pid) -> Option<u64> {
    let limits = line_after_label(process, "limits", "Max file locks")?;
    limits.split_whitespace().next()?.parse().ok()
}

fn line_after_label(process: Pid, file: &str, label: &str) -> Option<String> {
    let text = fs::read_to_string(format!("/proc/{process}/{file}")).ok()?;
    text.lines()
        .find_map(|line| line.strip_prefix(label))
        .map(str::to_owned)
}

/// Every process of the machine.
pub fn all_pids() -> impl Iterator<Item = Pid> {
    pids_in("/proc".into())
}

pub fn children(parent: Pid) -> Vec<Pid> {
    children_of_threads(parent, pids_in(format!("/proc/{parent}/task")))
}

/// The children that this thread has started, and the orphans, which the kernel gives to the main thread.
pub fn own_children() -> Vec<Pid> {
    children_of_threads(getpid(), BTreeSet::from([getpid(), gettid()]))
}

fn children_of_threads(parent: Pid, threads: impl IntoIterator<Item = Pid>) -> Vec<Pid> {
    /// Whether the kernel has `children` files. They are optional, but the usual distributions enable them.
    static LISTED: LazyLock<bool> = LazyLock::new(|| {
        fs::exists(format!("/proc/self/task/{}/children", getpid())).unwrap_or(false)
    });
    if !*LISTED {
        return all_pids()
            .filter(|&pid| stat(pid).is_some_and(|stat| stat.parent == parent))
            .collect();
    }
    let mut children = Vec::new();
    for thread in threads {
        let list = fs::read_to_string(format!("/proc/{parent}/task/{thread}/children"));
        children.extend(list.unwrap_or_default().split(' ').filter_map(pid));
    }
    children
}

fn pids_in(directory: String) -> impl Iterator<Item = Pid> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter_map(|entry| pid(entry.file_name().to_str()?))
}

fn pid(text: &str) -> Option<Pid> {
    text.parse().ok().map(Pid::from_raw)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_name_cannot_pose_as_fields() {
        let line = b"9 (a\xff) S 1 1 1) S 7 9 8 0 -1 4194304 90 0 0 0 0 0 0 0 20 0 1 0 1234 5 6\n";
        let expected = Stat {
            parent: Pid::from_raw(7),
            session: Pid::from_raw(8),
            started: 1234,
            awaits_exec: false,
        };
        assert_eq!(parse_stat(line), Some(expected));
        assert_eq!(parse_stat(&line[..40]), None);
    }
}
