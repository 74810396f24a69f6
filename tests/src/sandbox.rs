//! A scratch directory and the processes started in it, which are all cleaned up together.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use crate::{Finished, RunCaptured, Running, binary};

/// Every process of a sandbox inherits this variable, whose value is the sandbox's directory.
const SANDBOX_VARIABLE: &str = "BANYAN_TEST_SANDBOX";
/// How many of a log's last lines a failed test prints.
const LOG_LINES: usize = 60;

/// Waits for the end of its standard input, which comes however the test ends. It then kills the sandbox's
/// processes and removes its directory.
const CLEANUP_SCRIPT: &str = r#"
read -r _
while pids=$(grep -lszxF "$1=$2" /proc/[0-9]*/environ | cut -d/ -f3); [ -n "$pids" ]; do
    kill -KILL $pids 2>/dev/null
done
rm -rf "$2"
"#;

/// A place to run commands, cut off from any real instance on the machine.
pub struct Sandbox {
    directory: PathBuf,
    pub(crate) sockets: OsString,
    cleanup_process: Child,
}

impl Default for Sandbox {
    fn default() -> Self {
        let binary = binary();
        // Not under TMPDIR, which can be too long for a socket's path.
        let directory = tempfile::Builder::new()
            .prefix("banyan-test-")
            .tempdir_in("/tmp")
            .unwrap()
            .keep();
        let mut cleanup = Command::new("sh");
        cleanup
            .args(["-c", CLEANUP_SCRIPT, "janitor", SANDBOX_VARIABLE])
            .arg(&directory)
            .process_group(0);
        let cleanup_process = cleanup
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .spawn()
            .unwrap();
        fs::create_dir(directory.join("bin")).unwrap();
        fs::create_dir(directory.join("tmp")).unwrap();
        fs::create_dir(directory.join("shm")).unwrap();
        std::os::unix::fs::symlink(binary, directory.join("bin/banyan")).unwrap();
        Self {
            sockets: directory.join("nobody.sock").into(),
            directory,
            cleanup_process,
        }
    }
}

impl Sandbox {
    /// The working directory of all commands.
    pub fn directory(&self) -> &Path {
        &self.directory
    }

    /// The path of `name` in the sandbox's directory.
    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.join(name)
    }

    /// The `BANYAN_SOCKET` of all commands.
    pub fn sockets(&self) -> &OsStr {
        &self.sockets
    }

    /// Writes a file in the sandbox's directory.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).unwrap();
    }

    /// Writes an executable `sh` script with these lines in the sandbox's directory.
    pub fn script(&self, name: &str, lines: &str) {
        // A child process makes the executable. If this process wrote it, a concurrent fork could inherit the
        // open descriptor, and a file that is open for writing cannot be run.
        self.write("script", format!("#!/bin/sh\n{lines}\n"));
        self.shell(&format!("install -m 755 script {name}")).ok();
    }

    /// The text of a file in the sandbox's directory, or an empty string if the file does not exist yet.
    pub fn read(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.path(name)).unwrap_or_default()).into_owned()
    }

    /// A command that runs `program` in the sandbox, with no input. It has `banyan` on its PATH, `tmp` as its
    /// TMPDIR, and `shm` in place of `/dev/shm` for the keepers that it starts.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut path = self.path("bin").into_os_string();
        path.extend([":".into(), std::env::var_os("PATH").unwrap_or_default()]);
        let mut command = Command::new(program);
        command
            .current_dir(&self.directory)
            .stdin(Stdio::null())
            .env(SANDBOX_VARIABLE, &self.directory);
        command
            .env("PATH", path)
            .env("TMPDIR", self.path("tmp"))
            .env("BANYAN_SHM_DIR", self.path("shm"))
            .env("BANYAN_SOCKET", &self.sockets)
            .env_remove("NO_COLOR");
        // The tests may themselves run in a job.
        command
            .env_remove("BANYAN_JOB_ID")
            .env_remove("SLURM_JOB_ID");
        command
    }

    /// `banyan` with `arguments`, which are split as a shell would, but not expanded.
    #[track_caller]
    pub fn banyan(&self, arguments: &str) -> Command {
        let mut command = self.command(binary());
        command.args(shlex::split(arguments).expect("the quotes are balanced"));
        command
    }

    /// Runs [`Self::banyan`] to its end.
    #[track_caller]
    pub fn run(&self, arguments: &str) -> Finished {
        self.banyan(arguments).run()
    }

    /// Starts [`Self::banyan`].
    #[track_caller]
    pub fn spawn(&self, arguments: &str) -> Running {
        self.banyan(arguments).start()
    }

    /// Runs a script with `sh` to its end.
    #[track_caller]
    pub fn shell(&self, script: &str) -> Finished {
        self.command("sh").args(["-c", script]).run()
    }

    /// The id and command line of each live process that was started here, however indirectly.
    pub fn processes(&self) -> Vec<(u32, String)> {
        let sandbox_variable = format!("{SANDBOX_VARIABLE}={}", self.directory.display());
        let describe = |entry: fs::DirEntry| {
            let pid = entry.file_name().to_str()?.parse().ok()?;
            let environment = fs::read(entry.path().join("environ")).ok()?;
            environment
                .split(|&byte| byte == 0)
                .find(|&variable| variable == sandbox_variable.as_bytes())?;
            let command = fs::read(entry.path().join("cmdline")).ok()?;
            Some((pid, String::from_utf8_lossy(&command).replace('\0', " ")))
        };
        fs::read_dir("/proc")
            .unwrap()
            .filter_map(|entry| describe(entry.ok()?))
            .collect()
    }

    fn print_logs(directory: &Path) {
        let mut paths: Vec<_> = fs::read_dir(directory)
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| entry.path())
            .collect();
        paths.sort();
        for path in paths {
            if path.is_dir() && !path.is_symlink() {
                Self::print_logs(&path);
            } else if path.extension().is_some_and(|extension| extension == "log")
                && let Ok(log @ [_, ..]) = fs::read(&path).as_deref()
            {
                let log = String::from_utf8_lossy(log);
                let lines: Vec<_> = log.lines().collect();
                eprintln!(
                    "==> {}\n{}",
                    path.display(),
                    lines[lines.len().saturating_sub(LOG_LINES)..].join("\n")
                );
            }
        }
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        if std::thread::panicking() {
            Self::print_logs(&self.directory);
        }
        // `wait` first closes the script's standard input, which starts the cleanup.
        let _ = self.cleanup_process.wait();
    }
}
