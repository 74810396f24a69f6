//! Running commands, watching their output, and checking how they end.

use std::io::Read;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, ChildStdin, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

use crate::wait::poll;

/// Sends a signal to a process that the test started, directly or through Banyan.
#[track_caller]
pub fn send_signal(pid: u32, signal: Signal) {
    kill(Pid::from_raw(pid as i32), signal).expect("the process exists");
}

/// Whether a process exists and has not ended. A zombie has no `exe` link, and so counts as ended.
pub fn is_alive(pid: u32) -> bool {
    std::fs::read_link(format!("/proc/{pid}/exe")).is_ok()
}

/// Runs a [`Command`] with its output captured.
pub trait RunCaptured {
    /// Starts the command, and does not wait for it.
    fn start(&mut self) -> Running;

    /// Runs the command to its end.
    #[track_caller]
    fn run(&mut self) -> Finished {
        self.start().finish()
    }
}

impl RunCaptured for Command {
    #[track_caller]
    fn start(&mut self) -> Running {
        let mut child = self
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .expect("the command starts");
        Running {
            description: format!(
                "{:?} {:?}",
                self.get_program(),
                self.get_args().collect::<Vec<_>>()
            ),
            stdout: Capture::new(child.stdout.take().expect("it is piped")),
            stderr: Capture::new(child.stderr.take().expect("it is piped")),
            child,
        }
    }
}

/// Reads a stream on a thread of its own, and keeps all that it has read.
pub(crate) struct Capture {
    bytes: Arc<Mutex<Vec<u8>>>,
    reader: JoinHandle<()>,
}

impl Capture {
    pub(crate) fn new(mut source: impl Read + Send + 'static) -> Self {
        let bytes = Arc::<Mutex<Vec<u8>>>::default();
        let sink = bytes.clone();
        let reader = thread::spawn(move || {
            let mut buffer = vec![0; 64 << 10];
            // A closed terminal can fail one read while its last bytes are still on their way.
            while let Ok(count @ 1..) =
                (source.read(&mut buffer)).or_else(|_| source.read(&mut buffer))
            {
                sink.lock().unwrap().extend_from_slice(&buffer[..count]);
            }
        });
        Self { bytes, reader }
    }

    pub(crate) fn text(&self) -> String {
        String::from_utf8_lossy(&self.bytes.lock().unwrap()).into_owned()
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.reader.is_finished()
    }

    /// Waits until `needle` has appeared `count` times. Returns false if the stream or the wait ends first.
    pub(crate) fn await_text(&self, needle: &str, count: usize) -> bool {
        let verdict = poll(|| {
            let has_ended = self.has_ended();
            let is_there = self.text().matches(needle).count() >= count;
            (is_there || has_ended).then_some(is_there)
        });
        verdict == Some(true)
    }
}

/// A command that has been started.
pub struct Running {
    description: String,
    child: Child,
    stdout: Capture,
    stderr: Capture,
}

impl Running {
    /// Its process id.
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Its standard input, if the command asked for a pipe.
    pub fn take_stdin(&mut self) -> ChildStdin {
        self.child.stdin.take().expect("standard input is piped")
    }

    /// Sends it a signal.
    pub fn signal(&self, signal: Signal) {
        send_signal(self.pid(), signal);
    }

    /// Whether it has exited.
    pub fn has_exited(&mut self) -> bool {
        self.child.try_wait().expect("it is a child").is_some()
    }

    /// Its standard output so far.
    pub fn stdout(&self) -> String {
        self.stdout.text()
    }

    /// Its standard error so far.
    pub fn stderr(&self) -> String {
        self.stderr.text()
    }

    /// Waits until `needle` has appeared `count` times on standard output, and returns the output so far.
    #[track_caller]
    pub fn await_stdout(&self, needle: &str, count: usize) -> String {
        assert!(
            self.stdout.await_text(needle, count),
            "no {count} of {needle:?} from {}",
            self.describe()
        );
        self.stdout()
    }

    /// Waits until `needle` has appeared on standard error, and returns the error output so far.
    #[track_caller]
    pub fn await_stderr(&self, needle: &str) -> String {
        assert!(
            self.stderr.await_text(needle, 1),
            "no {needle:?} from {}",
            self.describe()
        );
        self.stderr()
    }

    /// Waits until the command has exited and both its output streams have ended.
    #[track_caller]
    pub fn finish(mut self) -> Finished {
        let status = poll(|| {
            let status = self.child.try_wait().expect("it is a child");
            status.filter(|_| self.stdout.has_ended() && self.stderr.has_ended())
        });
        let Some(status) = status else {
            panic!("no end of {}", self.describe())
        };
        let stdout = std::mem::take(&mut *self.stdout.bytes.lock().unwrap());
        Finished {
            status: status
                .code()
                .or(status.signal().map(|signal| -signal))
                .expect("it has ended"),
            stdout,
            stderr: self.stderr.text(),
            description: self.description,
        }
    }

    fn describe(&self) -> String {
        format!(
            "{}\nstdout: {:.4000}\nstderr: {:.4000}",
            self.description,
            self.stdout(),
            self.stderr()
        )
    }
}

/// A command that has ended.
pub struct Finished {
    description: String,
    /// Its exit status, or minus the signal that ended it.
    pub status: i32,
    /// All its standard output.
    pub stdout: Vec<u8>,
    /// All its standard error.
    pub stderr: String,
}

impl Finished {
    /// Its standard output as text.
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.stdout).into_owned()
    }

    /// Asserts the exit status.
    #[track_caller]
    pub fn exits(self, status: i32) -> Self {
        let (command, stderr) = (&self.description, &self.stderr);
        assert_eq!(
            self.status,
            status,
            "status of {command}\nstdout: {:.4000}\nstderr: {stderr:.4000}",
            self.text()
        );
        self
    }

    /// Asserts success, and gives standard output.
    #[track_caller]
    pub fn ok(self) -> String {
        self.exits(0).text()
    }

    /// Asserts success, and gives the lines of standard output in sorted order.
    #[track_caller]
    pub fn sorted_lines(self) -> Vec<String> {
        let mut lines: Vec<_> = self.ok().lines().map(str::to_owned).collect();
        lines.sort();
        lines
    }

    /// Asserts success, and gives the one JSON document on standard output.
    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.ok()).expect("the output is one JSON document")
    }

    /// Asserts the exit status, and that standard error is one `banyan: ` line that contains all `needles`.
    #[track_caller]
    pub fn fails(self, status: i32, needles: &[&str]) {
        let Self {
            description,
            stderr,
            ..
        } = self.exits(status);
        let is_one_message = stderr.starts_with("banyan: ") && stderr.lines().count() == 1;
        let has_all_needles = needles.iter().all(|needle| stderr.contains(needle));
        assert!(
            is_one_message && has_all_needles,
            "expected one line with {needles:?} from {description}, got: {stderr}"
        );
    }
}
