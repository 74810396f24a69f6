//! Writes the log and the agent's [`NodeMeta`] to disk, in order, on a thread of their own.

use std::fmt::Display;
use std::time::{Duration, Instant};

use banyan_agent::{Input, NodeMeta};
use banyan_disk::{DiskReserve, LogFile};
use banyan_raft::{StoredLog, Write};
use banyan_store::blob_store::StorageHealth;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender};

use super::state_dir::StateDir;
use super::worker::Worker;
use crate::Error;

/// The pause before a failed write is tried again.
const RETRY_INTERVAL: Duration = Duration::from_millis(250);
/// How often a write that keeps failing is logged.
const ERROR_LOG_INTERVAL: Duration = Duration::from_secs(10);

pub enum DiskTask {
    WriteLog(Write),
    SaveMeta(NodeMeta),
}

struct DiskThread {
    /// Declared first, so that the log is closed before `state_dir` unlocks the directory.
    log: LogFile,
    state_dir: StateDir,
}

/// Reads the log, if there is one. A damaged log is moved aside, and the agent starts without it, to get a
/// new copy from the council.
pub fn open_log(state: &StateDir) -> Result<(LogFile, Option<StoredLog>), Error> {
    let path = state.log_path();
    let open = || LogFile::open(&path, state.durable);
    match DiskReserve::beside(&path).spend_all(is_disk_full, open) {
        Err(error @ banyan_disk::Error::Damaged { .. }) => {
            tracing::error!("{error}; setting it aside, and starting without it");
            LogFile::set_aside(&path)?;
            Ok(LogFile::open(&path, state.durable)?)
        }
        outcome => Ok(outcome?),
    }
}

fn is_disk_full(error: &banyan_disk::Error) -> bool {
    matches!(error, banyan_disk::Error::Io { cause, .. } if banyan_disk::is_out_of_space(cause))
}

/// The worker that owns the log and the state directory. The agent has only one log write outstanding at a
/// time, which bounds the queue.
pub fn worker(state_dir: StateDir, log: LogFile) -> Worker<DiskTask> {
    let thread = DiskThread { log, state_dir };
    Worker::new(|tasks, results| thread.run(tasks, results))
}

impl DiskThread {
    fn run(mut self, tasks: &mut UnboundedReceiver<DiskTask>, results: &UnboundedSender<Input>) {
        let reserve = DiskReserve::beside(&self.state_dir.log_path());
        while let Some(task) = tasks.blocking_recv() {
            let tell = |input| _ = results.send(input);
            let report = |health| tell(Input::LogHealth(health));
            match task {
                DiskTask::WriteLog(write) => {
                    let write = || reserve.spend(is_disk_full, || self.log.write(&write));
                    tell(Input::LogWritten(retry_forever(write, report)))
                }
                DiskTask::SaveMeta(meta) => {
                    retry_forever(|| self.state_dir.save_meta(&meta), report)
                }
            }
        }
    }
}

/// Repeats a write until it succeeds, as it may once a full disk has room again. `report` is called when the
/// write fails, and again when it succeeds at last.
fn retry_forever<T, E: Display>(
    mut write: impl FnMut() -> Result<T, E>,
    mut report: impl FnMut(StorageHealth),
) -> T {
    let mut last_logged: Option<Instant> = None;
    loop {
        match write() {
            Ok(done) => {
                if last_logged.is_some() {
                    tracing::warn!("the disk takes writes again");
                    report(StorageHealth::Healthy);
                }
                return done;
            }
            Err(error) if last_logged.is_none_or(|at| at.elapsed() >= ERROR_LOG_INTERVAL) => {
                tracing::error!("{error}; trying again until it works");
                last_logged = Some(Instant::now());
                report(StorageHealth::Failing(error.to_string()));
            }
            Err(_) => {}
        }
        std::thread::sleep(RETRY_INTERVAL);
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use banyan_overlay::InstanceId;

    use super::*;

    #[test]
    fn a_damaged_log_is_set_aside() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("log"), [7; 5000]).unwrap();
        let (_, stored) = open_log(&StateDir::open(dir.path(), false).unwrap()).unwrap();
        assert!(stored.is_none());
        assert_eq!(fs::read(dir.path().join("log.old")).unwrap(), [7; 5000]);
    }

    #[tokio::test]
    async fn a_write_of_the_log_is_answered_after_the_metadata_before_it() {
        let dir = tempfile::tempdir().unwrap();
        let state = StateDir::open(dir.path(), false).unwrap();
        let (log, _) = open_log(&state).unwrap();
        let mut disk = worker(state, log);
        disk.submit(DiskTask::SaveMeta(NodeMeta {
            instance: Some(InstanceId(7)),
            ..NodeMeta::default()
        }));
        disk.submit(DiskTask::WriteLog(Write::set_aside()));
        assert!(matches!(disk.next().await, Input::LogWritten(_)));
        assert!(dir.path().join("memory").exists());
    }

    #[test]
    fn a_failed_write_is_tried_again() {
        let mut outcomes = vec![Ok("written"), Err("no space left")];
        let mut reports = Vec::new();
        let outcome = retry_forever(|| outcomes.pop().unwrap(), |health| reports.push(health));
        assert_eq!(outcome, "written");
        let failing = StorageHealth::Failing("no space left".into());
        assert_eq!(reports, [failing, StorageHealth::Healthy]);
    }
}
