//! Starts the processes of tasks, hooks and helpers.
//!
//! The keeper clones a [`Child`] and goes on at once. Every step that can hang on a file system happens in
//! the child, where it stalls nothing else and where signals reach it. If `Child::may_share_memory` allows
//! it, the child shares the keeper's memory until its `exec` call, because copying the memory costs more than
//! running a short task.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::{CString, OsStr, c_int, c_void};
use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::ptr;
use std::rc::Rc;
use std::sync::Arc;

use banyan_keeper::io::{SpawnError, StdinSource, Task};
use banyan_protocol::slurm::TASK_PID;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::signal::{SigSet, SigmaskHow};
use nix::unistd::{Pid, getpid};

use super::child::{Child, ChildStep, OOM_SCORE, PID_BYTES, SHELL};
use super::program::{Program, environment_entries, to_c_string};
use crate::affinity::Affinity;
use crate::credentials;

/// The size of a child's stack. At its fullest, the stack holds one path and the kernel's signal frame.
const STACK_BYTES: usize = 64 << 10;
/// Written to `clear_refs`, this lowers a process's peak memory to what it has now.
const RESET_PEAK_RSS: &[u8] = b"5";

/// A child's stack. `u128` has the alignment that a stack needs.
type Stack = Vec<u128>;

/// Starts processes, and learns which of them failed before their `exec` call.
pub struct Spawner {
    dev_null: File,
    is_oom_protected: bool,
    clear_refs: Option<File>,
    /// The data and stack of each child that shares the keeper's memory. They are freed only when the child
    /// has been reaped.
    shared_with_children: BTreeMap<Pid, ManuallyDrop<(Rc<Child>, Stack)>>,
    /// The pipe on which all children report failures.
    failure_pipe: (PipeReader, PipeWriter),
    /// The failures read from the pipe, until their children are reaped.
    failed: BTreeMap<Pid, SpawnError>,
}

impl Spawner {
    pub fn new() -> io::Result<Self> {
        let failure_pipe = io::pipe()?;
        fcntl(&failure_pipe.0, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        let score = std::fs::read(OsStr::from_bytes(OOM_SCORE.to_bytes()));
        Ok(Self {
            dev_null: File::options().read(true).write(true).open("/dev/null")?,
            is_oom_protected: score.is_ok_and(|score| score.starts_with(b"-")),
            clear_refs: (File::options().write(true).open("/proc/self/clear_refs")).ok(),
            shared_with_children: BTreeMap::new(),
            failure_pipe,
            failed: BTreeMap::new(),
        })
    }

    /// Starts a task, or a helper or hook if `task` is `None`. A stream that is not given is `/dev/null`.
    /// The process dies with the calling thread.
    pub fn start(
        &mut self,
        program: &Arc<Program>,
        task: Option<&Task>,
        streams: [Option<BorrowedFd>; 3],
        pmi: Option<BorrowedFd>,
    ) -> io::Result<Pid> {
        let task_variables = task.map_or(&[][..], |task| &task.environment);
        let mut task_entries = environment_entries(task_variables)?;
        let is_for_pid =
            |entry: &mut CString| entry.as_bytes().strip_suffix(b"=") == Some(TASK_PID.as_bytes());
        let pid_entry = Vec::from_iter(task_entries.extract_if(.., is_for_pid).flat_map(|entry| {
            entry
                .into_bytes()
                .into_iter()
                .chain([0; PID_BYTES])
                .map(Cell::new)
        }));
        let shared = program.environment.iter().filter(|entry| {
            let rest = |name: &[u8]| entry.as_bytes().strip_prefix(name);
            !task_variables
                .iter()
                .any(|(name, _)| rest(name).is_some_and(|rest| rest.starts_with(b"=")))
        });
        let environment = shared.chain(&task_entries).map(|entry| entry.as_ptr());
        let environment =
            environment.chain((!pid_entry.is_empty()).then_some(pid_entry.as_ptr().cast()));
        let words = program.command.iter().map(|word| word.as_ptr());
        let arguments = [SHELL.as_ptr()].into_iter().chain(words);
        let source = task.map(|task| &task.stdin);
        self.clone_child(Rc::new(Child {
            affinity: Affinity::of(task.map_or(&[], |task| &task.cpus)),
            memory: task.map(|task| task.memory).unwrap_or_default(),
            has_terminal: matches!(source, Some(StdinSource::Terminal(_))),
            stdin_file: match source {
                Some(StdinSource::File(path)) => Some(to_c_string(path)?),
                _ => None,
            },
            program: program.clone(),
            keeper: getpid(),
            is_oom_protected: self.is_oom_protected,
            changes_user: (program.confinement.as_ref())
                .is_some_and(|confinement| credentials::is_other_user(&confinement.user)),
            arguments: arguments.chain([ptr::null()]).map(Cell::new).collect(),
            environment: environment.chain([ptr::null()]).collect(),
            _task_environment: task_entries,
            pid_entry,
            streams: streams.map(|stream| stream.unwrap_or(self.dev_null.as_fd()).as_raw_fd()),
            pmi: pmi.map(|socket| socket.as_raw_fd()),
            failure_pipe: self.failure_pipe.1.as_raw_fd(),
        }))
    }

    fn clone_child(&mut self, child: Rc<Child>) -> io::Result<Pid> {
        extern "C" fn enter(child: *mut c_void) -> c_int {
            // SAFETY: the pointer is the one that is passed below.
            unsafe { &*child.cast::<Child>() }.run()
        }
        let mut stack = Stack::with_capacity(STACK_BYTES / size_of::<u128>());
        let top = stack.spare_capacity_mut().as_mut_ptr_range().end;
        // At `exec`, the kernel charges a child with the peak RSS of its old address space, which may be the
        // keeper's. So reset the keeper's peak, or it would be reported as the task's.
        let shares_memory = child.may_share_memory()
            && (self.clear_refs.as_ref())
                .is_some_and(|mut file| file.write(RESET_PEAK_RSS).is_ok());
        let flags = libc::SIGCHLD | if shares_memory { libc::CLONE_VM } else { 0 };
        // Block signals, so that none reaches the child before it has reset the keeper's handlers.
        let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
        // SAFETY: the child keeps to the rules at the top of `child.rs`, and never returns. Either it has its
        // own copy of `child` and `stack`, or they stay untouched in `shared_with_children` for as long as it
        // lives.
        let cloned = Errno::result(unsafe {
            libc::clone(enter, top.cast(), flags, Rc::as_ptr(&child) as *mut c_void)
        });
        let cloned = cloned.map(Pid::from_raw);
        if let (Ok(pid), true) = (cloned, shares_memory) {
            self.shared_with_children
                .insert(pid, ManuallyDrop::new((child, stack)));
        }
        mask.thread_set_mask()?;
        Ok(cloned?)
    }

    /// Called for every reaped child. If the child failed before its `exec` call, this returns the reason.
    pub fn handle_reaped(&mut self, child: Pid) -> Option<SpawnError> {
        if let Some(shared) = self.shared_with_children.remove(&child) {
            drop(ManuallyDrop::into_inner(shared));
        }
        let (mut reader, mut record) = (&self.failure_pipe.0, [[0; 4]; 3]);
        // Writes this small are atomic, so the pipe holds whole records.
        while reader.read_exact(record.as_flattened_mut()).is_ok() {
            let [pid, step, errno] = record.map(i32::from_ne_bytes);
            let cause = Errno::from_raw(errno).desc();
            let error = if step == ChildStep::EnterDirectory as i32 {
                SpawnError::Directory(cause.into())
            } else if step == ChildStep::JoinCgroup as i32 {
                SpawnError::Other(format!("it cannot join its cgroup: {cause}"))
            } else if step == ChildStep::BecomeUser as i32 {
                SpawnError::Other(format!("it cannot be given its user's ids: {cause}"))
            } else if step == ChildStep::BindMemory as i32 {
                SpawnError::Other(format!(
                    "it cannot use the NUMA nodes of --mem-bind: {cause}"
                ))
            } else if step == ChildStep::OpenStdin as i32 {
                SpawnError::Stdin(cause.into())
            } else if step == ChildStep::Execute as i32 && errno == libc::ENOENT {
                SpawnError::NotFound
            } else {
                SpawnError::Other(cause.into())
            };
            self.failed.insert(Pid::from_raw(pid), error);
        }
        self.failed.remove(&child)
    }
}
