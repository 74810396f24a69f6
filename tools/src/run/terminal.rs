//! The size and the raw mode of the user's terminal, for `--pty` and `top`.

use std::io::{IsTerminal, stderr, stdin, stdout};
use std::os::fd::AsFd;

use banyan_sched::WindowSize;
use nix::sys::termios::{SetArg, Termios, cfmakeraw, tcgetattr, tcsetattr};
use nix::unistd::{getpgrp, tcgetpgrp};

use crate::sys;

/// The window size to use if there is no terminal.
const DEFAULT_WINDOW: WindowSize = WindowSize {
    rows: 24,
    columns: 80,
};

/// The size of the terminal on any of the standard streams, or [`DEFAULT_WINDOW`].
pub fn window_size() -> WindowSize {
    let (input, output, error) = (stdin(), stdout(), stderr());
    [input.as_fd(), output.as_fd(), error.as_fd()]
        .into_iter()
        .filter_map(sys::window_size)
        .find(|size| size.rows > 0 && size.columns > 0)
        .unwrap_or(DEFAULT_WINDOW)
}

/// Whether standard input and output are terminals, and this process is not in the background.
pub fn is_interactive() -> bool {
    let is_in_background = tcgetpgrp(stdin()).is_ok_and(|group| group != getpgrp());
    stdin().is_terminal() && stdout().is_terminal() && !is_in_background
}

/// Keeps the terminal in raw mode until this is dropped, so that every key, even Ctrl-C, is read unchanged.
pub struct RawMode {
    saved_modes: Termios,
}

impl RawMode {
    /// Switches to raw mode. Returns `None` if standard input is not a terminal.
    pub fn enter() -> Option<Self> {
        let saved_modes = tcgetattr(stdin()).ok()?;
        // A panic aborts without running `drop`, so the panic hook must restore the modes.
        let modes = libc::termios::from(saved_modes.clone());
        let previous_hook = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            set(&modes.into());
            previous_hook(panic);
        }));
        let raw = Self { saved_modes };
        raw.reapply();
        Some(raw)
    }

    /// Sets raw mode again. A shell sets its own modes while this process is stopped.
    pub fn reapply(&self) {
        let mut modes = self.saved_modes.clone();
        cfmakeraw(&mut modes);
        set(&modes);
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        set(&self.saved_modes);
    }
}

/// Ignores errors, which occur only if the terminal has hung up.
fn set(modes: &Termios) {
    let _ = tcsetattr(stdin(), SetArg::TCSANOW, modes);
}
