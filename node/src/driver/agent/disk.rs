//! Writes the log and the agent's memory, in order and off the loop.

use std::fmt::Display;
use std::time::{Duration, Instant};

use banyan_kvs::{self as kvs, LogFile, Reserve, Stored, Write};
use banyan_store::archive::Health;
use tokio::sync::mpsc;

use super::state_dir::StateDir;
use crate::core::{Input, Memory};
use crate::driver::Error;

/// The pause before a failed write is tried again.
const RETRY_INTERVAL: Duration = Duration::from_millis(250);
/// How often a write that keeps failing is logged.
const COMPLAINT_INTERVAL: Duration = Duration::from_secs(10);

/// Its queues are bounded by the core, which has one write of the log outstanding at a time.
pub struct Disk {
    jobs: mpsc::UnboundedSender<Job>,
    written: mpsc::UnboundedReceiver<Input>,
    /// The writer, until there is work for it and it moves to a thread.
    idle: Option<Writer>,
}

enum Job {
    Log(Write),
    Remember(Memory),
}

struct Writer {
    /// Closes before `state` gives up the directory's lock.
    log: LogFile,
    state: StateDir,
    jobs: mpsc::UnboundedReceiver<Job>,
    written: mpsc::UnboundedSender<Input>,
}

/// Reads the log, if there is one. A damaged log is set aside, for the council to replace.
pub fn open_log(state: &StateDir) -> Result<(LogFile, Option<Stored>), Error> {
    let path = state.log_path();
    let open = || LogFile::open(&path, state.is_durable());
    match Reserve::beside(&path).spend_all(lacks_room, open) {
        Err(error @ kvs::Error::Damaged { .. }) => {
            tracing::error!("{error}; setting it aside, and starting without it");
            LogFile::set_aside(&path)?;
            Ok(LogFile::open(&path, state.is_durable())?)
        }
        outcome => Ok(outcome?),
    }
}

fn lacks_room(error: &kvs::Error) -> bool {
    matches!(error, kvs::Error::Io { cause, .. } if kvs::is_out_of_room(cause))
}

impl Disk {
    pub fn new(state: StateDir, log: LogFile) -> Self {
        let (jobs, queue) = mpsc::unbounded_channel();
        let (answers, written) = mpsc::unbounded_channel();
        let idle = Some(Writer {
            state,
            log,
            jobs: queue,
            written: answers,
        });
        Self {
            jobs,
            written,
            idle,
        }
    }

    pub fn log(&mut self, write: Write) {
        self.submit(Job::Log(write));
    }

    pub fn remember(&mut self, memory: Memory) {
        self.submit(Job::Remember(memory));
    }

    fn submit(&mut self, job: Job) {
        let _ = self.jobs.send(job);
        if let Some(writer) = self.idle.take() {
            tokio::task::spawn_blocking(|| writer.run());
        }
    }

    /// Waits for an input. Cancelling this loses nothing.
    pub async fn next(&mut self) -> Input {
        let input = self.written.recv().await;
        input.expect("the writer runs while it can get jobs")
    }

    /// Waits until all is written and the log is closed.
    pub async fn finish(self) {
        let Self {
            jobs,
            mut written,
            idle,
        } = self;
        drop((jobs, idle));
        while written.recv().await.is_some() {}
    }
}

impl Writer {
    fn run(mut self) {
        let reserve = Reserve::beside(&self.state.log_path());
        while let Some(job) = self.jobs.blocking_recv() {
            let tell = |input| _ = self.written.send(input);
            let report = |health| tell(Input::LogHealth(health));
            match job {
                Job::Log(write) => {
                    let write = || reserve.spend(lacks_room, || self.log.write(&write));
                    tell(Input::Logged(insist(write, report)))
                }
                Job::Remember(memory) => insist(|| self.state.remember(&memory), report),
            }
        }
    }
}

/// Repeats a write until it succeeds, as it may once a full disk has room again.
fn insist<T, E: Display>(
    mut write: impl FnMut() -> Result<T, E>,
    mut report: impl FnMut(Health),
) -> T {
    let mut complained: Option<Instant> = None;
    loop {
        match write() {
            Ok(done) => {
                if complained.is_some() {
                    tracing::warn!("the disk takes writes again");
                    report(Health::Sound);
                }
                return done;
            }
            Err(error) if complained.is_none_or(|at| at.elapsed() >= COMPLAINT_INTERVAL) => {
                tracing::error!("{error}; trying again until it works");
                complained = Some(Instant::now());
                report(Health::Failing(error.to_string()));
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
    async fn a_write_of_the_log_is_answered_after_the_memory_before_it() {
        let dir = tempfile::tempdir().unwrap();
        let state = StateDir::open(dir.path(), false).unwrap();
        let (log, _) = open_log(&state).unwrap();
        let mut disk = Disk::new(state, log);
        disk.remember(Memory {
            instance: Some(InstanceId(7)),
            ..Memory::default()
        });
        disk.log(Write::set_aside());
        assert!(matches!(disk.next().await, Input::Logged(_)));
        assert!(dir.path().join("memory").exists());
    }

    #[test]
    fn a_failed_write_is_tried_again() {
        let mut outcomes = vec![Ok("written"), Err("no space left")];
        let mut reports = Vec::new();
        let outcome = insist(|| outcomes.pop().unwrap(), |health| reports.push(health));
        assert_eq!(outcome, "written");
        let failing = Health::Failing("no space left".into());
        assert_eq!(reports, [failing, Health::Sound]);
    }
}
