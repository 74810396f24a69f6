//! Running asynchronous work, and starting threads for work that blocks.

use std::{io, thread};

use tokio::runtime::Builder;

use crate::failure::{Context, Outcome};

/// Runs `work` to its end on this thread, in a new runtime.
pub fn block_on<T, E: From<io::Error>>(work: impl Future<Output = Result<T, E>>) -> Result<T, E> {
    let runtime = Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(work)
}

/// Starts a thread that nobody joins. The process exits without waiting for it.
pub fn spawn_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Outcome {
    let spawned = thread::Builder::new().spawn(work);
    spawned.map(drop).cannot("start a thread")
}
