//! A pseudo-terminal with a shell line running in it.

use std::fs::File;
use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::process::Child;

use nix::fcntl::OFlag;
use nix::pty::{grantpt, posix_openpt, ptsname_r, unlockpt};

use crate::process::Capture;
use crate::{Sandbox, wait_for};

/// A terminal on which a test types keys and reads the screen, as a user would.
pub struct Terminal {
    keyboard: File,
    screen: Capture,
    shell: Child,
}

impl Terminal {
    /// Runs `script` with `sh`, as the leader of a new session on a new terminal.
    pub fn open(sandbox: &Sandbox, script: &str) -> Self {
        let master = posix_openpt(OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC).unwrap();
        grantpt(&master).and_then(|()| unlockpt(&master)).unwrap();
        let mut options = File::options();
        options
            .read(true)
            .write(true)
            .custom_flags(OFlag::O_NOCTTY.bits());
        let open_slave = || options.open(ptsname_r(&master).unwrap()).unwrap();
        let mut command = sandbox.command("setsid");
        command
            .args(["--ctty", "sh", "-c", script])
            .stdin(open_slave())
            .stdout(open_slave())
            .stderr(open_slave());
        let shell = command
            .spawn()
            .expect("setsid, from util-linux, is installed");
        let keyboard = File::from(master.as_fd().try_clone_to_owned().unwrap());
        Self {
            screen: Capture::new(master),
            keyboard,
            shell,
        }
    }

    /// Types `keys`; Ctrl-C is `"\x03"`.
    pub fn press(&mut self, keys: &str) {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
    }

    /// Waits until the screen has shown `needle` `count` times.
    #[track_caller]
    pub fn await_text(&self, needle: &str, count: usize) {
        assert!(
            self.screen.await_text(needle, count),
            "no {count} of {needle:?} in {:?}",
            self.screen.text()
        );
    }

    /// Waits for the script's end, and gives its exit status and all that the screen has shown.
    #[track_caller]
    pub fn finish(mut self) -> (Option<i32>, String) {
        let status = wait_for("the terminal to close", || {
            self.shell
                .try_wait()
                .unwrap()
                .filter(|_| self.screen.has_ended())
        });
        (status.code(), self.screen.text().replace("\r\n", "\n"))
    }
}
