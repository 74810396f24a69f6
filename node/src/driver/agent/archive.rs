//! Runs the archive on a thread of its own, so that neither the loop nor the log waits for blobs.

use banyan_kvs::BlobFiles;
use banyan_store::archive::{Archive, Report, Task};
use tokio::sync::mpsc;

use crate::core::Input;

/// Its queues are bounded by the core, which takes no entries while checkpoints are far behind.
pub struct Archivist {
    tasks: mpsc::UnboundedSender<Task>,
    reports: mpsc::UnboundedReceiver<Report>,
    /// The worker, until there is a task and it moves to a thread.
    idle: Option<Worker>,
}

struct Worker {
    /// Closes before `reports` does.
    shelf: BlobFiles,
    tasks: mpsc::UnboundedReceiver<Task>,
    reports: mpsc::UnboundedSender<Report>,
}

impl Archivist {
    pub fn new(shelf: BlobFiles) -> Self {
        let (tasks, queue) = mpsc::unbounded_channel();
        let (answers, reports) = mpsc::unbounded_channel();
        let idle = Some(Worker {
            shelf,
            tasks: queue,
            reports: answers,
        });
        Self {
            tasks,
            reports,
            idle,
        }
    }

    pub fn submit(&mut self, task: Task) {
        let _ = self.tasks.send(task);
        if let Some(worker) = self.idle.take() {
            tokio::task::spawn_blocking(|| worker.run());
        }
    }

    /// Waits for an input. Cancelling this loses nothing.
    pub async fn next(&mut self) -> Input {
        let report = self.reports.recv().await;
        Input::Archived(report.expect("the worker runs while it can get tasks"))
    }

    /// Waits until the files are closed. Blobs that are not in them come back from the log.
    pub async fn finish(self) {
        let Self {
            tasks,
            mut reports,
            idle,
        } = self;
        drop((tasks, idle));
        while reports.recv().await.is_some() {}
    }
}

impl Worker {
    fn run(mut self) {
        let mut archive = Archive::default();
        while let Some(task) = self.tasks.blocking_recv() {
            for report in archive.perform(&mut self.shelf, task) {
                let _ = self.reports.send(report);
            }
        }
    }
}
