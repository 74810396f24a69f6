//! The code that a new process runs between `clone` and `exec`.
//!
//! The child may share its memory with the keeper, and the keeper goes on running. So nothing here allocates,
//! panics or writes outside the child's own stack and cells. Nor does it call the C library, whose `errno`,
//! locks and thread id are the keeper's: even `signal` takes a lock since glibc 2.41. The only exceptions are
//! `memcpy` and similar functions that the compiler calls, which have no state. A child that fails writes the
//! reason to a pipe, and exits.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::convert::Infallible;
use std::ffi::{CStr, CString, c_char, c_int};
use std::os::fd::AsRawFd;
use std::sync::Arc;

use banyan_keeper::io::MemoryPolicy;
use nix::unistd::Pid;
use syscalls::{Errno, Sysno, syscall};

use super::program::Program;
use crate::affinity::Affinity;
use crate::credentials;

/// The descriptor at which a task finds its PMI socket.
pub const PMI_FD: i32 = 3;
/// The descriptor of the pipe on which a child reports its failure. It comes straight after [`PMI_FD`], so
/// all higher ones can be closed.
const FAILURE_FD: i32 = 4;
pub const OOM_SCORE: &CStr = c"/proc/self/oom_score_adj";
/// Runs a program whose format the kernel does not know, such as a script without `#!`.
pub const SHELL: &CStr = c"/bin/sh";
/// Room for the digits of any process id, and a NUL byte.
pub const PID_BYTES: usize = 11;
/// The size of the kernel's signal set, which has a bit for each signal.
const SIGNAL_SET_BYTES: usize = 8;
/// On x86-64 the kernel runs no handler that lacks `SA_RESTORER` and an address to return to.
const SA_RESTORER: Option<usize> = match cfg!(target_arch = "x86_64") {
    true => Some(0x0400_0000),
    false => None,
};
/// Before Linux 5.16, death by one of these signals kills every process that shares the memory. So until its
/// `exec` call, a child catches them and exits.
const CORE_DUMP_SIGNALS: [c_int; 10] = [
    libc::SIGQUIT,
    libc::SIGILL,
    libc::SIGTRAP,
    libc::SIGABRT,
    libc::SIGBUS,
    libc::SIGFPE,
    libc::SIGSEGV,
    libc::SIGXCPU,
    libc::SIGXFSZ,
    libc::SIGSYS,
];

/// The step at which a child failed.
#[derive(Clone, Copy)]
pub enum ChildStep {
    Prepare,
    JoinCgroup,
    BecomeUser,
    BindMemory,
    EnterDirectory,
    OpenStdin,
    Execute,
}

/// Everything that a child needs, prepared by the keeper so that the child need not allocate.
pub struct Child {
    pub program: Arc<Program>,
    pub keeper: Pid,
    /// Whether the keeper has a negative OOM score, which a child must not inherit.
    pub is_oom_protected: bool,
    pub changes_user: bool,
    pub affinity: Affinity,
    pub memory: MemoryPolicy,
    /// Whether the standard streams are a terminal, which becomes the session's controlling terminal.
    pub has_terminal: bool,
    pub stdin_file: Option<CString>,
    /// [`SHELL`], the program's command, and a null pointer. Only the child uses the cells.
    pub arguments: Vec<Cell<*const c_char>>,
    /// Pointers into `program`, `_task_environment` and `pid_entry`, followed by a null pointer.
    pub environment: Vec<*const c_char>,
    /// Keeps the task's own entries of `environment` alive.
    pub _task_environment: Vec<CString>,
    /// If not empty: an entry of `environment` that ends in [`PID_BYTES`] zeros, for the child's own process
    /// id. Only the child uses the cells.
    pub pid_entry: Vec<Cell<u8>>,
    pub streams: [i32; 3],
    pub pmi: Option<i32>,
    pub failure_pipe: i32,
}

impl Child {
    /// Whether sharing memory with this child is safe for the keeper. It is not in three cases:
    ///
    /// - The keeper is protected from the OOM killer. Processes that share memory share one OOM score.
    /// - The child switches to another user, who must not get access to the keeper's memory.
    /// - The child joins a cgroup. An OOM kill there would kill every process that shares its memory.
    pub fn may_share_memory(&self) -> bool {
        let confinement = self.program.confinement.as_ref();
        !self.is_oom_protected
            && !self.changes_user
            && confinement.is_none_or(|confinement| confinement.cgroup.is_none())
    }

    /// Sets up the process and executes the program. Call it only in a new process with all signals blocked.
    pub fn run(&self) -> ! {
        let confinement = self.program.confinement.as_ref();
        if let Some(cgroup) = confinement.and_then(|confinement| confinement.cgroup.as_ref())
            && let Err(errno) = write(cgroup.procs_file().as_raw_fd(), b"0")
        {
            fail(self.failure_pipe, ChildStep::JoinCgroup, errno);
        }
        if let Err(errno) = self.arrange_descriptors() {
            fail(self.failure_pipe, ChildStep::Prepare, errno);
        }
        if self.is_oom_protected {
            let _ = open(OOM_SCORE, libc::O_WRONLY | libc::O_CLOEXEC).map(|file| write(file, b"0"));
        }
        // This must precede PR_SET_PDEATHSIG, as a change of ids clears that setting.
        if let Some(confinement) = confinement.filter(|_| self.changes_user)
            && let Err(errno) = credentials::become_user(&confinement.user)
        {
            fail(FAILURE_FD, ChildStep::BecomeUser, errno);
        }
        let Err((step, errno)) = self.become_task();
        fail(FAILURE_FD, step, errno)
    }

    fn become_task(&self) -> Result<Infallible, (ChildStep, Errno)> {
        let failed_at = |step| move |errno| (step, errno);
        self.reset_process_state()
            .map_err(failed_at(ChildStep::Prepare))?;
        self.bind_memory()
            .map_err(failed_at(ChildStep::BindMemory))?;
        // SAFETY: the call reads a live string.
        unsafe { syscall!(Sysno::chdir, self.program.directory.as_ptr()) }
            .map_err(failed_at(ChildStep::EnterDirectory))?;
        self.open_stdin().map_err(failed_at(ChildStep::OpenStdin))?;
        // The limits come last, as a low one could keep the input file from being opened.
        for &(resource, soft, hard) in &self.program.limits {
            // SAFETY: the call reads two numbers, and gets a null pointer for the old limits.
            unsafe { syscall!(Sysno::prlimit64, 0, resource, [soft, hard].as_ptr(), 0) }
                .map_err(failed_at(ChildStep::Prepare))?;
        }
        self.write_pid().map_err(failed_at(ChildStep::Prepare))?;
        Err((ChildStep::Execute, self.search_and_execute()))
    }

    fn write_pid(&self) -> Result<(), Errno> {
        if let Some(value) = self.pid_entry.last_chunk::<PID_BYTES>() {
            // SAFETY: the call takes no pointer.
            let mut rest = unsafe { syscall!(Sysno::getpid) }?;
            let length = rest.checked_ilog10().unwrap_or(0) as usize + 1;
            for digit in value.iter().take(length).rev() {
                digit.set(b'0' + (rest % 10) as u8);
                rest /= 10;
            }
        }
        Ok(())
    }

    fn arrange_descriptors(&self) -> Result<(), Errno> {
        // SAFETY: these calls take no pointer, and the table of descriptors is this process's own. No `dup3`
        // overwrites the source of a later one: the targets are 0 to 4, and the sources are higher, because
        // Rust keeps 0 to 2 open and tokio has 3 and 4. The one exception is a helper such as the PMIx host,
        // whose standard error may be the keeper's and is then left in place.
        unsafe {
            for (target, source) in (0..).zip(self.streams).filter(|(to, from)| to != from) {
                syscall!(Sysno::dup3, source, target, 0)?;
            }
            match self.pmi {
                Some(socket) => _ = syscall!(Sysno::dup3, socket, PMI_FD, 0)?,
                None => _ = syscall!(Sysno::close, PMI_FD),
            }
            syscall!(Sysno::dup3, self.failure_pipe, FAILURE_FD, libc::O_CLOEXEC)?;
            // A child that hangs must not hold other tasks' pipes open. On kernels that lack this call, those
            // descriptors close at `exec`.
            let _ = syscall!(Sysno::close_range, FAILURE_FD + 1, u32::MAX, 0);
        }
        Ok(())
    }

    fn bind_memory(&self) -> Result<(), Errno> {
        let MemoryPolicy {
            nodes,
            is_preference,
        } = self.memory;
        let mode = match (nodes, is_preference) {
            (0, _) => return Ok(()),
            (_, true) => libc::MPOL_PREFERRED,
            (_, false) => libc::MPOL_BIND,
        };
        // SAFETY: the kernel reads one bit less than it is told, which is all of `nodes`.
        match unsafe { syscall!(Sysno::set_mempolicy, mode, &raw const nodes, u64::BITS + 1) } {
            // A kernel without NUMA lacks the call, and a container may forbid it. Such machines have all
            // their memory in NUMA node 0, as a rule.
            Err(Errno::ENOSYS | Errno::EPERM) if nodes == 1 => Ok(()),
            result => result.map(drop),
        }
    }

    fn open_stdin(&self) -> Result<(), Errno> {
        // SAFETY: these calls take no pointer.
        unsafe {
            if self.has_terminal {
                syscall!(Sysno::ioctl, 0, libc::TIOCSCTTY, 0)?;
            }
            if let Some(path) = &self.stdin_file {
                let file = open(path, libc::O_RDONLY | libc::O_NOCTTY | libc::O_CLOEXEC)?;
                syscall!(Sysno::dup3, file, 0, 0)?;
            }
        }
        Ok(())
    }

    /// Sets the child's affinity, session, umask and signal handling, and makes it die with the keeper.
    fn reset_process_state(&self) -> Result<(), Errno> {
        let zeroes = [0u64; 4];
        let zeroes = zeroes.as_ptr();
        let handler = exit_as_if_killed as *const () as usize;
        // The kernel's `sigaction`: handler, flags, return address and mask. The handler never returns.
        let action = SA_RESTORER.map_or([handler, 0, 0, 0], |flag| [handler, flag, handler, 0]);
        let action = action.as_ptr();
        self.affinity.apply();
        // SAFETY: `zeroes` is both an empty signal set and the kernel's `sigaction` for SIG_DFL. Both
        // `zeroes` and `action` are at least as long as that struct.
        unsafe {
            syscall!(Sysno::setsid)?;
            syscall!(Sysno::prctl, libc::PR_SET_PDEATHSIG, libc::SIGKILL)?;
            if syscall!(Sysno::getppid)? != self.keeper.as_raw() as usize {
                return Err(Errno::ESRCH);
            }
            syscall!(Sysno::umask, self.program.umask.bits())?;
            for signal in 1..=8 * SIGNAL_SET_BYTES {
                let _ = syscall!(Sysno::rt_sigaction, signal, zeroes, 0, SIGNAL_SET_BYTES);
            }
            for signal in CORE_DUMP_SIGNALS {
                syscall!(Sysno::rt_sigaction, signal, action, 0, SIGNAL_SET_BYTES)?;
            }
            if !self.program.blocks_signals {
                let how = libc::SIG_SETMASK;
                syscall!(Sysno::rt_sigprocmask, how, zeroes, 0, SIGNAL_SET_BYTES)?;
            }
        }
        Ok(())
    }

    /// Searches and executes like `execvp`, which cannot be used, as it would search the keeper's PATH.
    fn search_and_execute(&self) -> Errno {
        let Some(name) = self.program.command.first() else {
            return Errno::ENOENT;
        };
        if name.is_empty() || name.as_bytes().contains(&b'/') {
            return self.execute(name.as_ptr());
        }
        if name.count_bytes() > libc::NAME_MAX as usize {
            return Errno::ENAMETOOLONG;
        }
        let (mut outcome, mut path) = (Errno::ENOENT, [0; libc::PATH_MAX as usize]);
        for directory in self.program.search_path() {
            let slash = (!directory.is_empty()).then_some(&b'/');
            let mut bytes = (directory.iter().chain(slash)).chain(name.as_bytes_with_nul());
            (path.iter_mut().zip(&mut bytes)).for_each(|(slot, &byte)| *slot = byte);
            if bytes.next().is_some() {
                continue;
            }
            match self.execute(path.as_ptr().cast()) {
                Errno::EACCES => outcome = Errno::EACCES,
                Errno::ENOENT | Errno::ENOTDIR => {}
                // These errors come from a network file system that is unreachable.
                Errno::ESTALE | Errno::ENODEV | Errno::ETIMEDOUT => {}
                other => return other,
            }
        }
        outcome
    }

    /// Executes the file, through [`SHELL`] if the kernel does not know its format. Returns only on failure.
    fn execute(&self, path: *const c_char) -> Errno {
        let execve = |path, arguments: *const Cell<_>| {
            // SAFETY: both arrays end with a null pointer, and point to live strings.
            unsafe { syscall!(Sysno::execve, path, arguments, self.environment.as_ptr()) }.err()
        };
        let [shell, first, ..] = &self.arguments[..] else {
            return Errno::ENOENT;
        };
        let mut failure = execve(path, self.arguments.as_ptr().wrapping_add(1));
        if failure == Some(Errno::ENOEXEC) {
            let name = first.replace(path);
            failure = execve(shell.get(), self.arguments.as_ptr());
            first.set(name);
        }
        failure.unwrap_or(Errno::ENOEXEC)
    }
}

fn open(path: &CStr, flags: c_int) -> Result<i32, Errno> {
    // SAFETY: the call reads a live string.
    unsafe { syscall!(Sysno::openat, libc::AT_FDCWD, path.as_ptr(), flags, 0) }.map(|fd| fd as i32)
}

fn write(file: i32, bytes: &[u8]) -> Result<usize, Errno> {
    // SAFETY: the pointer and length are those of `bytes`.
    unsafe { syscall!(Sysno::write, file, bytes.as_ptr(), bytes.len()) }
}

/// The handler for [`CORE_DUMP_SIGNALS`], until `exec` resets it.
extern "C" fn exit_as_if_killed(signal: c_int) {
    exit(128 + signal)
}

fn fail(pipe: i32, step: ChildStep, errno: Errno) -> ! {
    // SAFETY: the call takes no pointer.
    let pid = unsafe { syscall!(Sysno::getpid) }.unwrap_or_default();
    let record = [pid as i32, step as i32, errno.into_raw()].map(i32::to_ne_bytes);
    let _ = write(pipe, record.as_flattened());
    exit(127)
}

fn exit(status: c_int) -> ! {
    loop {
        // SAFETY: the call takes no pointer, and ends only this process, which has no other thread.
        let _ = unsafe { syscall!(Sysno::exit_group, status) };
    }
}
