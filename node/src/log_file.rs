//! Limits the length of the file that holds a running keeper's or agent's messages.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant};

/// The length past which the file is cut.
pub const MAX_LOG_FILE_BYTES: u64 = 1 << 20;
/// How much of the file's end is kept when it is cut.
const KEPT_BYTES: u64 = MAX_LOG_FILE_BYTES / 4;
/// The least time between two checks of the file's length.
const CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// Cuts the file of messages when it grows too long. Under a service manager, which collects the messages
/// itself, there is no file and this does nothing.
pub struct LogTrimmer {
    file: Option<File>,
    next_check: Instant,
}

impl LogTrimmer {
    pub fn open(path: Option<&Path>) -> Self {
        Self {
            file: path.and_then(|path| File::options().read(true).append(true).open(path).ok()),
            next_check: Instant::now(),
        }
    }

    /// Cuts the file if need be. It sets no timer, so call it whenever the process is awake anyway.
    pub fn trim(&mut self, now: Instant) {
        if let Some(file) = self.file.as_mut().filter(|_| now >= self.next_check) {
            self.next_check = now + CHECK_INTERVAL;
            // Logging a failure would only make the file longer.
            let _ = keep_tail(file);
        }
    }
}

fn keep_tail(file: &mut File) -> io::Result<()> {
    let length = file.metadata()?.len();
    if length <= MAX_LOG_FILE_BYTES {
        return Ok(());
    }
    let mut tail = vec![0; KEPT_BYTES as usize];
    file.read_exact_at(&mut tail, length - KEPT_BYTES)?;
    file.set_len(0)?;
    let first_break = tail.iter().position(|&byte| byte == b'\n');
    file.write_all(&tail[first_break.map_or(0, |at| at + 1)..])
}
