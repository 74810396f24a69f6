//! All that the keeper does in users' file systems, where it may hang.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::mpsc;
use std::time::Duration;

use banyan_sched::{AttemptId, Exit, LaunchId, User};
use bstr::BString;
use nix::sys::stat::stat;

use super::{Attempts, Report};
use crate::driver::credentials;
use crate::driver::keeper::directory::{self, Directory};
use crate::driver::keeper::file_threads::Straggler;
use crate::driver::keeper::lineage::SIGKILL;
use crate::driver::keeper::{files, procfs};
use crate::keeper::io::{FileWrites, Input};

/// How long the end of an attempt waits for the removal of its directories.
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(5);

/// The thread that writes an attempt's files. Dropping this lets it go.
pub struct Writing {
    /// The keeper sends one batch at a time.
    batches: mpsc::Sender<FileWrites>,
    thread: Straggler,
}

impl Drop for Writing {
    fn drop(&mut self) {
        self.thread.let_go();
    }
}

impl Attempts {
    pub fn write_files(&mut self, id: AttemptId, writes: FileWrites) {
        let writing = self.attempts.entry(id).or_default().writing.take();
        match writing.map_or_else(|| self.start_writing(id, &writes.user), Ok) {
            Ok(writing) => {
                let _ = writing.batches.send(writes);
                self.attempts.entry(id).or_default().writing = Some(writing);
            }
            Err(error) => {
                let outcome = Err(format!("cannot write its files: {error}"));
                self.ready.push_back(Input::FilesWritten(id, outcome));
            }
        }
    }

    fn start_writing(&mut self, id: AttemptId, user: &User) -> io::Result<Writing> {
        self.threads.admit(user)?;
        let ((batches, receiver), umask) = (mpsc::channel(), self.inheritance.umask.bits());
        let thread = (self.threads).start(user, move |thread| {
            files::write(thread, id, umask, receiver)
        })?;
        Ok(Writing { batches, thread })
    }

    pub fn check_directory(&mut self, id: LaunchId, user: User, directory: BString) {
        if let Err(error) = self.start_check(id, user, directory) {
            let result = Err(error.to_string());
            self.ready.push_back(Input::DirectoryChecked(id, result));
        }
    }

    fn start_check(&mut self, id: LaunchId, user: User, directory: BString) -> io::Result<()> {
        let inside = Path::new(OsStr::from_bytes(&directory)).join(".");
        let entry = (user.uid, directory);
        self.checks.retain(|(_, thread)| !thread.has_ended());
        if (self.checks.iter()).any(|(other, thread)| *other == entry && thread.is_hung()) {
            return Err(io::Error::other("its file system hangs"));
        }
        self.threads.admit(&user)?;
        let thread = self.threads.start(&user.clone(), move |thread| {
            let result = match credentials::act_as(&user, || stat(&inside)) {
                Ok(found) => found.map(drop).map_err(|errno| errno.desc().into()),
                Err(error) => Err(format!("cannot act as {}: {error}", user.name)),
            };
            thread.report(Report::Stay(Input::DirectoryChecked(id, result)));
        })?;
        // A sound file system answers at once.
        thread.let_go();
        self.checks.push((entry, thread));
        Ok(())
    }

    /// Counts the tasks that have got SIGKILL before their exec as ended. One may hang in its
    /// directory, its input file or the search for its program, where no signal reaches it. But it
    /// never runs again, and so is no reason to drain the node.
    pub(super) fn give_up_unstarted(&mut self, id: AttemptId) {
        let Some(attempt) = self.attempts.get(&id) else {
            return;
        };
        let is_unstarted = |&task: &_| procfs::stat(task).is_some_and(|stat| stat.awaits_exec);
        for task in Vec::from_iter(self.lineage.tasks_of(id).filter(is_unstarted)) {
            let (life, straggler) = self.threads.count(&attempt.confinement.user);
            straggler.let_go();
            // Its cgroup cannot be removed before it has died.
            let remains = (life, attempt.confinement.cgroup.clone());
            self.given_up.insert(task, remains);
            let ended = |rank| Input::Exited(id, rank, Exit::Signal(SIGKILL));
            self.ready.extend(self.lineage.give_up(task).map(ended));
        }
    }

    /// Says whether [`Report::Removed`] follows. The job may have put any number of files in them.
    pub(super) fn remove_directories(&mut self, id: AttemptId, all: Vec<Directory>) -> bool {
        let paths = Vec::from_iter(all.into_iter().filter_map(Directory::remove_if_empty));
        let (Some(attempt), false) = (self.attempts.get(&id), paths.is_empty()) else {
            return false;
        };
        let started = (self.threads).start(&attempt.confinement.user, move |thread| {
            paths.iter().for_each(|path| directory::remove(path));
            thread.report(Report::Removed(id));
        });
        match &started {
            Ok(thread) => thread.let_go(),
            Err(error) => tracing::warn!("cannot remove the directories of {id}: {error}"),
        }
        let reports = self.sender.clone();
        tokio::spawn(async move {
            tokio::time::sleep(REMOVAL_TIMEOUT).await;
            reports.send(Report::Removed(id)).await.ok()
        });
        started.is_ok()
    }
}
