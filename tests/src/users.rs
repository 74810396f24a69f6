//! Runs commands as other users than the one who runs the tests. This requires root.

use std::ffi::OsStr;
use std::process::Command;

use crate::{Cluster, ClusterPlan, Finished, RunCaptured, Sandbox, binary};

/// A user to run commands as. The machine need not have an account with its ids.
#[derive(Clone, Copy)]
pub struct TestUser {
    /// The uid, which is also the gid. The user is in one more group, with the id `uid + 100`.
    pub uid: u32,
}

impl ClusterPlan {
    /// Starts agents that any user can reach, in a directory that anyone can write to, like `/tmp`. Without
    /// root, prints that the test is skipped and returns `None`.
    #[track_caller]
    pub fn start_for_users(self) -> Option<Cluster> {
        if !nix::unistd::geteuid().is_root() {
            eprintln!("SKIPPED: only root can act as other users");
            return None;
        }
        let cluster = self.start();
        // Link or copy the binary into the sandbox, as the checkout may be readable only by root.
        let script = r#"chmod 1777 . tmp shm && chmod 755 bin && rm bin/banyan && { ln "$0" bin/banyan || cp "$0" bin; }"#;
        cluster
            .command("sh")
            .args(["-c", script])
            .arg(binary())
            .run()
            .ok();
        Some(cluster)
    }
}

impl TestUser {
    /// Like [`Sandbox::command`], as this user.
    pub fn command(self, sandbox: &Sandbox, program: impl AsRef<OsStr>) -> Command {
        let (uid, mut command) = (self.uid, sandbox.command("setpriv"));
        command.args([
            format!("--reuid={uid}"),
            format!("--regid={uid}"),
            format!("--groups={}", uid + 100),
        ]);
        command.arg(program).env("HOME", sandbox.directory());
        command
    }

    /// Like [`Sandbox::run`], as this user.
    #[track_caller]
    pub fn run(self, sandbox: &Sandbox, arguments: &str) -> Finished {
        let arguments = shlex::split(arguments).expect("the quotes are balanced");
        self.command(sandbox, "banyan").args(arguments).run()
    }
}
