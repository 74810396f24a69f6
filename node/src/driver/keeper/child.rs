//! What a new process does until it runs its program.
//!
//! It may share the keeper's memory, where the keeper goes on running. So nothing here allocates,
//! panics or writes outside its own stack. Nor does it call the C library, whose `errno`, locks and
//! thread id are the keeper's: even `signal` takes a lock since glibc 2.41. Only the compiler's
//! `memcpy` and its kin remain, which have no state. A child that fails says why on a pipe, and exits.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::convert::Infallible;
use std::ffi::{CStr, CString, c_char, c_int};
use std::os::fd::AsRawFd;
use std::sync::Arc;

use nix::unistd::Pid;
use syscalls::{Errno, Sysno, syscall};

use super::program::Program;
use crate::driver::affinity::Affinity;
use crate::driver::credentials;

/// Where a task has its PMI socket.
pub const PMI_FD: i32 = 3;
/// Where a child keeps the pipe for its failure: right after that.
const FAILURE_FD: i32 = 4;
pub const OOM_SCORE: &CStr = c"/proc/self/oom_score_adj";
/// It runs a program that the kernel does not know.
pub const SHELL: &CStr = c"/bin/sh";
/// The size of the kernel's signal set, which has a bit for each signal.
const SIGNAL_SET_BYTES: usize = 8;
/// On x86-64 the kernel runs no handler that lacks `SA_RESTORER` and an address to return to.
const SA_RESTORER: Option<usize> = match cfg!(target_arch = "x86_64") {
    true => Some(0x0400_0000),
    false => None,
};
/// Before Linux 5.16, death by one of these kills all that share the memory.
const DUMPING_SIGNALS: [c_int; 10] = [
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

/// How far a child got.
#[derive(Clone, Copy)]
pub enum Step {
    Prepare,
    JoinCgroup,
    BecomeUser,
    EnterDirectory,
    OpenInput,
    Execute,
}

/// All that a child needs.
pub struct Child {
    pub program: Arc<Program>,
    pub keeper: Pid,
    /// Whether the kernel spares the keeper when memory runs out, which a child must not inherit.
    pub is_spared: bool,
    pub changes_user: bool,
    pub affinity: Affinity,
    /// Whether its streams are a terminal, which is to control its session.
    pub has_terminal: bool,
    pub input_file: Option<CString>,
    /// [`SHELL`], the program's command, and a null pointer. Only the child uses the cells.
    pub arguments: Vec<Cell<*const c_char>>,
    /// Into `program` and `_own_entries`, and then a null pointer.
    pub environment: Vec<*const c_char>,
    pub _own_entries: Vec<CString>,
    pub streams: [i32; 3],
    pub pmi: Option<i32>,
    pub failure_pipe: i32,
}

impl Child {
    /// Whether it can do the keeper no harm through shared memory. The kernel kills a cgroup that runs
    /// out of memory with all that share it, and gives these one score. Another user must not have it.
    pub fn may_share_memory(&self) -> bool {
        let confinement = self.program.confinement.as_ref();
        !self.is_spared && !self.changes_user && confinement.is_none_or(|it| it.cgroup.is_none())
    }

    /// Only for a new process with all signals blocked.
    pub fn run(&self) -> ! {
        let confinement = self.program.confinement.as_ref();
        if let Some(cgroup) = confinement.and_then(|it| it.cgroup.as_ref())
            && let Err(errno) = write(cgroup.entrance().as_raw_fd(), b"0")
        {
            fail(self.failure_pipe, Step::JoinCgroup, errno);
        }
        if let Err(errno) = self.arrange_descriptors() {
            fail(self.failure_pipe, Step::Prepare, errno);
        }
        if self.is_spared {
            let _ = open(OOM_SCORE, libc::O_WRONLY | libc::O_CLOEXEC).map(|it| write(it, b"0"));
        }
        // Before the parent's death is asked for, which a change of ids forgets.
        if let Some(confinement) = confinement.filter(|_| self.changes_user)
            && let Err(errno) = credentials::assume(&confinement.user)
        {
            fail(FAILURE_FD, Step::BecomeUser, errno);
        }
        let Err((step, errno)) = self.become_task();
        fail(FAILURE_FD, step, errno)
    }

    fn become_task(&self) -> Result<Infallible, (Step, Errno)> {
        let at = |step| move |errno| (step, errno);
        self.leave_keeper_behind().map_err(at(Step::Prepare))?;
        // SAFETY: the call reads a live string.
        unsafe { syscall!(Sysno::chdir, self.program.directory.as_ptr()) }
            .map_err(at(Step::EnterDirectory))?;
        self.open_input().map_err(at(Step::OpenInput))?;
        // These come last, as a low one could keep the input from being opened.
        for &(resource, soft, hard) in &self.program.limits {
            // SAFETY: the call reads two numbers, and is given no place for the old ones.
            unsafe { syscall!(Sysno::prlimit64, 0, resource, [soft, hard].as_ptr(), 0) }
                .map_err(at(Step::Prepare))?;
        }
        Err((Step::Execute, self.search()))
    }

    fn arrange_descriptors(&self) -> Result<(), Errno> {
        // SAFETY: these calls take no pointer, and the table of descriptors is this process's own.
        // The sources are above all targets, because Rust keeps the standard streams open and the
        // runtime has the next two descriptors. Only a helper's standard error is its own source.
        unsafe {
            for (target, source) in (0..).zip(self.streams).filter(|(to, from)| to != from) {
                syscall!(Sysno::dup3, source, target, 0)?;
            }
            match self.pmi {
                Some(socket) => _ = syscall!(Sysno::dup3, socket, PMI_FD, 0)?,
                None => _ = syscall!(Sysno::close, PMI_FD),
            }
            syscall!(Sysno::dup3, self.failure_pipe, FAILURE_FD, libc::O_CLOEXEC)?;
            // A child that hangs must not hold other tasks' pipes open. On kernels that lack this
            // call, they close at the exec.
            let _ = syscall!(Sysno::close_range, FAILURE_FD + 1, u32::MAX, 0);
        }
        Ok(())
    }

    fn open_input(&self) -> Result<(), Errno> {
        // SAFETY: these calls take no pointer.
        unsafe {
            if self.has_terminal {
                syscall!(Sysno::ioctl, 0, libc::TIOCSCTTY, 0)?;
            }
            if let Some(path) = &self.input_file {
                let file = open(path, libc::O_RDONLY | libc::O_NOCTTY | libc::O_CLOEXEC)?;
                syscall!(Sysno::dup3, file, 0, 0)?;
            }
        }
        Ok(())
    }

    fn leave_keeper_behind(&self) -> Result<(), Errno> {
        let zeroes = [0u64; 4];
        let zeroes = zeroes.as_ptr();
        let handler = exit_as_if_killed as *const () as usize;
        // The kernel's `sigaction`: handler, flags, return address and mask. The handler never returns.
        let action = SA_RESTORER.map_or([handler, 0, 0, 0], |flag| [handler, flag, handler, 0]);
        let action = action.as_ptr();
        self.affinity.adopt();
        // SAFETY: zeroes are both an empty signal set and the kernel's `sigaction` for SIG_DFL, which
        // is no larger. Neither is `action` too short for one.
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
            for signal in DUMPING_SIGNALS {
                syscall!(Sysno::rt_sigaction, signal, action, 0, SIGNAL_SET_BYTES)?;
            }
            if !self.program.blocks_signals {
                let how = libc::SIG_SETMASK;
                syscall!(Sysno::rt_sigprocmask, how, zeroes, 0, SIGNAL_SET_BYTES)?;
            }
        }
        Ok(())
    }

    /// Like `execvp`, which would take PATH from the keeper's variables.
    fn search(&self) -> Errno {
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
        for directory in self.program.search_path().split(|&byte| byte == b':') {
            let slash = (!directory.is_empty()).then_some(&b'/');
            let mut bytes = (directory.iter().chain(slash)).chain(name.as_bytes_with_nul());
            (path.iter_mut().zip(&mut bytes)).for_each(|(place, &byte)| *place = byte);
            if bytes.next().is_some() {
                continue;
            }
            match self.execute(path.as_ptr().cast()) {
                Errno::EACCES => outcome = Errno::EACCES,
                Errno::ENOENT | Errno::ENOTDIR => {}
                // From a network file system that is away.
                Errno::ESTALE | Errno::ENODEV | Errno::ETIMEDOUT => {}
                other => return other,
            }
        }
        outcome
    }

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
    unsafe { syscall!(Sysno::openat, libc::AT_FDCWD, path.as_ptr(), flags, 0) }.map(|it| it as i32)
}

fn write(file: i32, bytes: &[u8]) -> Result<usize, Errno> {
    // SAFETY: the pointer and length are those of `bytes`.
    unsafe { syscall!(Sysno::write, file, bytes.as_ptr(), bytes.len()) }
}

/// The exec removes this handler.
extern "C" fn exit_as_if_killed(signal: c_int) {
    exit(128 + signal)
}

fn fail(pipe: i32, step: Step, errno: Errno) -> ! {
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
