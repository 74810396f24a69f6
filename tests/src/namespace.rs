//! Namespaces of a test's own, so that its faults never touch the machine.

use std::io::Read;
use std::process::{Child, Command, Stdio};

/// A Linux namespace, kept alive by a process that exits when this is dropped or the test's process dies.
pub(crate) struct Namespace {
    process: Child,
    kind: &'static str,
    has_user_namespace: bool,
}

impl Namespace {
    /// Creates a namespace directly if the test has the privileges, and otherwise inside a user namespace.
    /// `kind` is the option for `unshare`, such as `--net`, and `setup` is a script to run in the namespace.
    pub(crate) fn new(kind: &'static str, setup: &str) -> Self {
        // The script prints a line when the namespace is ready, and then runs until its standard input ends.
        let script = format!("{setup} && echo && exec cat");
        let mut errors = String::new();
        for has_user_namespace in [false, true] {
            let mut process = Command::new("unshare")
                .arg(kind)
                .args(has_user_namespace.then_some("--map-root-user"))
                .args(["sh", "-c", &script])
                .env("PATH", admin_path())
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .stderr(Stdio::piped())
                .spawn()
                .expect("unshare, from util-linux, is installed");
            if process.stdout.take().unwrap().read_exact(&mut [0]).is_ok() {
                return Self {
                    process,
                    kind,
                    has_user_namespace,
                };
            }
            errors += &String::from_utf8_lossy(&process.wait_with_output().unwrap().stderr);
        }
        panic!("`unshare {kind} {setup}` needs root or user namespaces:\n{errors}");
    }

    /// The id of a process in the namespace.
    pub(crate) fn pid(&self) -> u32 {
        self.process.id()
    }

    /// A command prefix that runs a command in the namespace.
    pub(crate) fn wrapper(&self) -> Vec<String> {
        let target = format!("--target={}", self.pid());
        let mut words = vec!["nsenter", &target, self.kind];
        if self.has_user_namespace {
            words.extend(["--user", "--preserve-credentials"]);
        }
        words.into_iter().map(Into::into).collect()
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        // `wait` first closes the process's standard input, which makes it exit.
        let _ = self.process.wait();
    }
}

/// PATH with the `sbin` directories added, as an ordinary user's PATH lacks `nft`.
pub(crate) fn admin_path() -> String {
    std::env::var("PATH").unwrap_or_default() + ":/usr/sbin:/sbin"
}
