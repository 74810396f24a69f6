//! Outliving a panic in sled, which asserts much about the files that it reads.

use std::cell::Cell;
use std::io;
use std::sync::{Once, mpsc};
use std::{panic, thread};

type Alarm = Box<dyn FnOnce(String)>;

thread_local! {
    static ALARM: Cell<Option<Alarm>> = const { Cell::new(None) };
}

/// Runs `act` on a thread of its own, and gives its result or the message of its panic.
///
/// A release aborts on a panic as soon as the hook returns, so there is nothing to catch. The hook
/// therefore parks that thread for good, with whatever it holds.
pub fn contain<T: Send + 'static>(
    act: impl FnOnce() -> T + Send + 'static,
) -> io::Result<Result<T, String>> {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let usual = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            let Ok(Some(alarm)) = ALARM.try_with(Cell::take) else {
                return usual(panic);
            };
            alarm(panic.payload_as_str().unwrap_or("a panic").into());
            loop {
                thread::park();
            }
        }));
    });
    let (sender, outcome) = mpsc::channel();
    thread::Builder::new().spawn(move || {
        let alarm = sender.clone();
        ALARM.set(Some(Box::new(move |message| _ = alarm.send(Err(message)))));
        let _ = sender.send(Ok(act()));
    })?;
    outcome.recv().map_err(io::Error::other)
}
