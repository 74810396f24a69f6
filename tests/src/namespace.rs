//! Namespaces of a test's own, so that its faults never touch the machine.

use std::io::Read;
use std::process::{Child, Command, Stdio};

/// It lasts as long as this does, even if the test's own process is killed.
pub(crate) struct Namespace {
    holder: Child,
    kind: &'static str,
    has_own_users: bool,
}

impl Namespace {
    /// Makes one with privileges, or else in a user namespace. `kind` is the option of `unshare`,
    /// and `setup` a script to run in it.
    pub(crate) fn new(kind: &'static str, setup: &str) -> Self {
        // It says when the namespace is ready, and holds it until its input ends.
        let script = format!("{setup} && echo && exec cat");
        let mut complaints = String::new();
        for has_own_users in [false, true] {
            let mut holder = Command::new("unshare")
                .arg(kind)
                .args(has_own_users.then_some("--map-root-user"))
                .args(["sh", "-c", &script])
                .env("PATH", admin_path())
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .stderr(Stdio::piped())
                .spawn()
                .expect("unshare, from util-linux, is installed");
            if holder.stdout.take().unwrap().read_exact(&mut [0]).is_ok() {
                return Self {
                    holder,
                    kind,
                    has_own_users,
                };
            }
            complaints += &String::from_utf8_lossy(&holder.wait_with_output().unwrap().stderr);
        }
        panic!("`unshare {kind} {setup}` needs root or user namespaces:\n{complaints}");
    }

    /// A process in it.
    pub(crate) fn pid(&self) -> u32 {
        self.holder.id()
    }

    /// The words that run a command in it.
    pub(crate) fn wrapper(&self) -> Vec<String> {
        let target = format!("--target={}", self.pid());
        let mut words = vec!["nsenter", &target, self.kind];
        if self.has_own_users {
            words.extend(["--user", "--preserve-credentials"]);
        }
        words.into_iter().map(Into::into).collect()
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        // Waiting first closes its input.
        let _ = self.holder.wait();
    }
}

/// An ordinary user's PATH lacks `nft`.
pub(crate) fn admin_path() -> String {
    std::env::var("PATH").unwrap_or_default() + ":/usr/sbin:/sbin"
}
