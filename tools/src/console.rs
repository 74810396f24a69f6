//! Writing to standard output and standard error, and formatting values for people to read.

use std::io::{self, ErrorKind, IsTerminal};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use banyan_api::stream::OutputChannel;
use banyan_sched::{Timestamp, units};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::unistd::User;
use serde::Serialize;

use crate::failure::{Failure, Outcome};

/// Whether the terminal's last line is a progress line from [`show_progress`].
static SHOWS_PROGRESS: AtomicBool = AtomicBool::new(false);

/// The name that begins this process's messages, if it is not `banyan`.
static PROGRAM_NAME: OnceLock<&str> = OnceLock::new();

/// Makes `name` begin the messages of [`warn`].
pub fn set_program_name(name: &'static str) {
    PROGRAM_NAME.get_or_init(|| name);
}

/// Shows what the command is waiting for, if standard error is a terminal and this process is in its
/// foreground. The line is erased when anything else is written.
pub fn show_progress(message: &str, waited: Duration) {
    let terminal = io::stderr();
    if terminal.is_terminal() && nix::unistd::tcgetpgrp(&terminal) == Ok(nix::unistd::getpgrp()) {
        let waited = units::format_duration(Duration::from_secs(waited.as_secs()));
        let message = escape(message);
        // Line wrapping is switched off, so that a long message stays on one line.
        let line = format!("\r\x1b[K\x1b[?7lbanyan: [{waited}] {message}\x1b[?7h");
        let _ = write_all(terminal.as_fd(), line.as_bytes());
        SHOWS_PROGRESS.store(true, Ordering::Relaxed);
    }
}

/// Erases the line of [`show_progress`], if there is one.
pub fn clear_progress() {
    if SHOWS_PROGRESS.swap(false, Ordering::Relaxed) {
        let _ = write_all(io::stderr().as_fd(), b"\r\x1b[K");
    }
}

/// Writes all of `bytes` without buffering.
pub fn write(channel: OutputChannel, bytes: &[u8]) -> io::Result<()> {
    clear_progress();
    match channel {
        OutputChannel::Stdout => write_all(io::stdout().as_fd(), bytes),
        OutputChannel::Stderr => write_all(io::stderr().as_fd(), bytes),
    }
}

fn write_all(fd: BorrowedFd, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        let count = retry_blocking(fd, PollFlags::POLLOUT, || nix::unistd::write(fd, bytes))?;
        bytes = &bytes[count..];
    }
    Ok(())
}

/// Repeats `operation` as if `fd` were blocking. Any process that shares the descriptor may have made it
/// non-blocking.
pub fn retry_blocking(
    fd: BorrowedFd,
    readiness: PollFlags,
    mut operation: impl FnMut() -> nix::Result<usize>,
) -> nix::Result<usize> {
    loop {
        match operation() {
            Err(Errno::EAGAIN) => _ = poll(&mut [PollFd::new(fd, readiness)], PollTimeout::NONE),
            Err(Errno::EINTR) => {}
            result => return result,
        }
    }
}

/// Converts a failed write into the command's failure. A closed pipe gives SIGPIPE's status and no message.
pub fn write_failure(error: &io::Error) -> Failure {
    match error.kind() {
        ErrorKind::BrokenPipe => Failure::signalled(libc::SIGPIPE),
        _ => Failure::new(format!("cannot write the output: {error}")),
    }
}

/// Writes `bytes` to standard output.
pub fn print(bytes: impl AsRef<[u8]>) -> Outcome {
    write(OutputChannel::Stdout, bytes.as_ref()).map_err(|error| write_failure(&error))
}

/// Writes `value` to standard output as one line of JSON.
pub fn print_json(value: &impl Serialize) -> Outcome {
    print(serde_json::to_string(value)? + "\n")
}

/// Writes one of Banyan's own messages to standard error, as `banyan: MESSAGE`.
pub fn warn(message: &str) {
    let program = PROGRAM_NAME.get().unwrap_or(&"banyan");
    let line = format!("{program}: {}\n", escape(message));
    // There is nowhere left to report that this failed.
    let _ = write(OutputChannel::Stderr, line.as_bytes());
}

/// Escapes the characters that could control a terminal, break a line or change the direction of text.
pub fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            escaped.extend(c.escape_default());
        } else {
            escaped.push(c);
        }
    }
    escaped
}

/// Formats `time` in the user's zone, to the millisecond.
pub fn local_time(time: Timestamp) -> String {
    format_time(time, "%F %T%.3f")
}

/// Formats `time` in the user's zone, to the second, in a form that `--begin` accepts.
pub fn local_time_seconds(time: Timestamp) -> String {
    format_time(time, "%FT%T")
}

fn format_time(time: Timestamp, format: &str) -> String {
    let Ok(time) = jiff::Timestamp::from_microsecond(time.0) else {
        return "out of range".to_owned();
    };
    let local = time.to_zoned_datetime(jiff::tz::TimeZone::system());
    local.strftime(format).to_string()
}

/// Formats `count` MiB in the largest unit in which it is a whole number or at least 10, rounding down.
/// For example, 2048 is `2G`, 1500 is `1500M` and 16,000 is `15G`.
pub fn format_mebibytes(count: u64) -> String {
    for (suffix, unit) in [('T', 1 << 20), ('G', 1 << 10)] {
        if count >= 10 * unit || count > 0 && count.is_multiple_of(unit) {
            return format!("{}{suffix}", count / unit);
        }
    }
    format!("{count}M")
}

/// The name of the user with this `uid`, if this machine knows one.
pub fn user_name(uid: u32) -> Option<String> {
    Some(User::from_uid(uid.into()).ok()??.name)
}

/// The name of an enum value in JSON, so that tables can use the same word.
pub fn json_name(state: impl Serialize) -> String {
    let value = serde_json::to_value(state).unwrap_or_default();
    value.as_str().unwrap_or_default().to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_is_short_and_never_overstated() {
        let texts = [0, 1500, 2048, 16_000, 3 << 20].map(format_mebibytes);
        assert_eq!(texts, ["0M", "1500M", "2G", "15G", "3T"]);
    }

    #[test]
    fn only_control_characters_are_escaped() {
        assert_eq!(
            escape("a\x1b[2J\n\u{9b}\u{202e}"),
            r"a\u{1b}[2J\n\u{9b}\u{202e}"
        );
        assert_eq!(escape("naïve \"日本\" \\"), "naïve \"日本\" \\");
    }
}
