//! The keeper's work in users' file systems, which may hang and so runs on separate threads: writing output
//! files, checking working directories and removing temporary ones.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use banyan_keeper::io::{FileWrites, Input};
use banyan_sched::{AttemptId, Exit, LaunchId, User};
use bstr::BString;
use nix::sys::stat::stat;

use super::{Attempts, IoEvent};
use crate::credentials;
use crate::keeper::file_threads::Straggler;
use crate::keeper::process_tracker::{ChildKind, SIGKILL};
use crate::keeper::temp_dirs::{self, JobTempDir};
use crate::keeper::{output_files, procfs};

/// How long the end of an attempt waits for the removal of its directories.
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(5);

/// The handle on the thread that writes an attempt's files. Dropping it abandons the thread.
pub struct WriterThread {
    /// Whether the thread waits for the first reader of a FIFO.
    awaits_readers: Arc<AtomicBool>,
    /// Needs no bound, as the keeper sends one batch at a time.
    batches: mpsc::Sender<FileWrites>,
    thread: Straggler,
}

impl Drop for WriterThread {
    fn drop(&mut self) {
        self.thread.abandon();
    }
}

impl Attempts {
    pub fn write_files(&mut self, id: AttemptId, writes: FileWrites) {
        let writer = self.attempts.entry(id).or_default().writer.take();
        match writer.map_or_else(|| self.start_writer_thread(id, &writes.user), Ok) {
            Ok(writer) => {
                let _ = writer.batches.send(writes);
                self.attempts.entry(id).or_default().writer = Some(writer);
            }
            Err(error) => {
                let outcome = Err(format!("cannot write its files: {error}"));
                self.ready.push_back(Input::FilesWritten(id, outcome));
            }
        }
    }

    pub fn stop_awaiting_readers(&mut self, id: AttemptId) {
        if let Some(writer) = self.attempts.get(&id).and_then(|io| io.writer.as_ref()) {
            writer.awaits_readers.store(false, Ordering::Relaxed);
        }
    }

    fn start_writer_thread(&mut self, id: AttemptId, user: &User) -> io::Result<WriterThread> {
        self.threads.check_user_limit(user)?;
        let ((batches, receiver), umask) = (mpsc::channel(), self.inherited.umask.bits());
        let awaits_readers = Arc::new(AtomicBool::new(true));
        let shared = awaits_readers.clone();
        let thread = self.threads.start(user, move |thread| {
            output_files::write_batches(thread, id, umask, &shared, receiver)
        })?;
        Ok(WriterThread {
            batches,
            thread,
            awaits_readers,
        })
    }

    pub fn check_directory(&mut self, id: LaunchId, user: User, directory: BString) {
        if let Err(error) = self.start_directory_check(id, user, directory) {
            let result = Err(error.to_string());
            self.ready.push_back(Input::DirectoryChecked(id, result));
        }
    }

    fn start_directory_check(
        &mut self,
        id: LaunchId,
        user: User,
        directory: BString,
    ) -> io::Result<()> {
        let inside = Path::new(OsStr::from_bytes(&directory)).join(".");
        let key = (user.uid, directory);
        self.directory_checks
            .retain(|(_, thread)| !thread.has_ended());
        if (self.directory_checks.iter()).any(|(other, thread)| *other == key && thread.is_hung()) {
            return Err(io::Error::other("its file system hangs"));
        }
        self.threads.check_user_limit(&user)?;
        let thread = self.threads.start(&user.clone(), move |thread| {
            let result = match credentials::act_as(&user, || stat(&inside)) {
                Ok(found) => found.map(drop).map_err(|errno| errno.desc().into()),
                Err(error) => Err(format!("cannot act as {}: {error}", user.name)),
            };
            thread.report(IoEvent::NodeAllocation(Input::DirectoryChecked(id, result)));
        })?;
        // A healthy file system answers at once, so the thread counts as a straggler from the start, and any
        // delay counts toward the user's limit on stragglers.
        thread.abandon();
        self.directory_checks.push((key, thread));
        Ok(())
    }

    /// Counts a task as ended if it got SIGKILL before its `exec` call. Such a task may hang in a file system
    /// where no signal reaches it: while it enters its directory, opens its input or looks for its program.
    /// It will never run again, so it is no reason to drain the node.
    pub(super) fn give_up_unstarted(&mut self, id: AttemptId) {
        let Some(attempt) = self.attempts.get(&id) else {
            return;
        };
        let is_unstarted = |&(task, _): &_| procfs::stat(task).is_some_and(|stat| stat.awaits_exec);
        for (task, rank) in Vec::from_iter(self.tracker.tasks_of(id).filter(is_unstarted)) {
            let (guard, straggler) = self.threads.track(&attempt.confinement.user);
            straggler.abandon();
            // Keep the cgroup until the task is reaped, as a cgroup with a process in it cannot be removed.
            let kept_until_reaped = (guard, attempt.confinement.cgroup.clone());
            self.given_up.insert(task, kept_until_reaped);
            self.tracker.add_child(task, ChildKind::GivenUp);
            let ended = Input::Exited(id, rank, Exit::Signal(SIGKILL));
            self.ready.push_back(ended);
        }
    }

    /// Removes an attempt's temporary directories. Those that are not empty are left to a thread, as the job
    /// may have put any number of files in them. Returns whether [`IoEvent::DirectoriesRemoved`] follows.
    pub(super) fn remove_directories(
        &mut self,
        id: AttemptId,
        directories: Vec<JobTempDir>,
    ) -> bool {
        let directories = directories.into_iter();
        let paths = Vec::from_iter(directories.filter_map(JobTempDir::remove_if_empty));
        let (Some(attempt), false) = (self.attempts.get(&id), paths.is_empty()) else {
            return false;
        };
        let user = &attempt.confinement.user;
        let started = self.threads.start(user, move |thread| {
            paths.iter().for_each(|path| temp_dirs::remove(path));
            thread.report(IoEvent::DirectoriesRemoved(id));
        });
        match &started {
            Ok(thread) => thread.abandon(),
            Err(error) => tracing::warn!("cannot remove the directories of {id}: {error}"),
        }
        let events = self.sender.clone();
        tokio::spawn(async move {
            tokio::time::sleep(REMOVAL_TIMEOUT).await;
            let _ = events.send(IoEvent::DirectoriesRemoved(id)).await;
        });
        started.is_ok()
    }
}
