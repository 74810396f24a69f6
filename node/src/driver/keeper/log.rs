//! Keeps `keeper.log` short while the keeper runs.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant};

use crate::driver::local::{KEEPER_LOG, MAX_KEEPER_LOG_BYTES};

/// How much of its end stays of a log that has grown too long.
const KEPT_BYTES: u64 = MAX_KEEPER_LOG_BYTES / 4;
/// The least time between two looks at it.
const LOOK_EVERY: Duration = Duration::from_millis(100);

/// Under a service manager there is no such file, as that takes the keeper's messages.
pub struct Log {
    file: Option<File>,
    next_look: Instant,
}

impl Log {
    pub fn open(state_dir: &Path) -> Self {
        let path = state_dir.join(KEEPER_LOG);
        Self {
            file: File::options().read(true).append(true).open(path).ok(),
            next_look: Instant::now(),
        }
    }

    /// To be called whenever the keeper is awake anyway.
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
    if length <= MAX_KEEPER_LOG_BYTES {
        return Ok(());
    }
    let mut end = vec![0; KEPT_BYTES as usize];
    file.read_exact_at(&mut end, length - KEPT_BYTES)?;
    file.set_len(0)?;
    let first_break = end.iter().position(|&byte| byte == b'\n');
    file.write_all(&end[first_break.map_or(0, |at| at + 1)..])
}
