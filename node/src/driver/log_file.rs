//! Keeps the file that has the messages of a keeper or an agent short while that runs.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant};

/// The length past which the file is cut.
pub const MAX_LOG_FILE_BYTES: u64 = 1 << 20;
/// How much of its end stays of a log that has grown too long.
const KEPT_BYTES: u64 = MAX_LOG_FILE_BYTES / 4;
/// The least time between two looks at it.
const LOOK_EVERY: Duration = Duration::from_millis(100);

/// Under a service manager there is no such file, as that takes the messages.
pub struct LogFile {
    file: Option<File>,
    next_look: Instant,
}

impl LogFile {
    pub fn open(path: Option<&Path>) -> Self {
        Self {
            file: path.and_then(|path| File::options().read(true).append(true).open(path).ok()),
            next_look: Instant::now(),
        }
    }

    /// To be called whenever the process is awake anyway.
    pub fn trim(&mut self, now: Instant) {
        if let Some(file) = self.file.as_mut().filter(|_| now >= self.next_look) {
            self.next_look = now + LOOK_EVERY;
            // A complaint would only make it longer.
            let _ = keep_end(file);
        }
    }
}

fn keep_end(file: &mut File) -> io::Result<()> {
    let length = file.metadata()?.len();
    if length <= MAX_LOG_FILE_BYTES {
        return Ok(());
    }
    let mut end = vec![0; KEPT_BYTES as usize];
    file.read_exact_at(&mut end, length - KEPT_BYTES)?;
    file.set_len(0)?;
    let first_break = end.iter().position(|&byte| byte == b'\n');
    file.write_all(&end[first_break.map_or(0, |at| at + 1)..])
}
