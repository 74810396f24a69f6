//! Calls from libpmix, which arrive on the library's thread. Each call becomes an [`Event`] for the host's
//! loop.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int};
use std::slice;
use std::sync::OnceLock;
use std::sync::mpsc::Sender;

use banyan_pmi::pmix::FromHost;

use crate::abi::{self, ModexCallback, Module, OpCallback, Opaque, Proc, Status};
use crate::host::Event;

/// The queue of the host's loop. It is global, because libpmix passes `fence_nb` no pointer to the host's
/// state. A process has only one server.
static EVENTS: OnceLock<Sender<Event>> = OnceLock::new();

/// A fence in which all of this node's participants wait.
pub struct FenceCall {
    /// The ranks that take part, or `None` for the whole job.
    pub ranks: Option<Vec<u32>>,
    /// This node's data for the fence.
    pub data: Vec<u8>,
    /// Completes the fence with the data of all nodes. With `None`, fails it as not supported.
    pub finish: Box<dyn FnOnce(Option<Vec<u8>>) + Send>,
}

/// The table of callbacks for the server, which pass each call to `events`. If this function is called again,
/// the callbacks keep using the first `events`.
pub fn server_module(events: Sender<Event>) -> Module {
    EVENTS.get_or_init(|| events);
    Module {
        client_connected,
        client_finalized,
        abort,
        fence_nb,
        direct_modex,
        others: [0; _],
    }
}

fn send(event: Event) {
    if let Some(events) = EVENTS.get() {
        let _ = events.send(event);
    }
}

/// The argument that the library wants back with a callback.
struct Context(Opaque);

// SAFETY: the host never dereferences the pointer, and the library's callbacks may be called on any thread.
unsafe impl Send for Context {}

impl Context {
    fn into_pointer(self) -> Opaque {
        self.0
    }
}

extern "C" fn client_connected(task: &Proc, _: Opaque, _: OpCallback, _: Opaque) -> Status {
    send(Event::Report(FromHost::Connected(task.rank)));
    abi::OPERATION_SUCCEEDED
}

unsafe extern "C" fn client_finalized(
    task: &Proc,
    _: Opaque,
    callback: OpCallback,
    context: Opaque,
) -> Status {
    let context = Context(context);
    let finish = move || {
        if let Some(callback) = callback {
            // SAFETY: the callback is called only once, with the context that the library passed in.
            unsafe { callback(abi::SUCCESS, context.into_pointer()) };
        }
    };
    send(Event::Finalizing(task.rank, Box::new(finish)));
    abi::SUCCESS
}

/// Never calls back, so the rank waits until the job is ended.
unsafe extern "C" fn abort(
    task: &Proc,
    _: Opaque,
    code: c_int,
    message: *const c_char,
    _: *const Proc,
    _: usize,
    _: OpCallback,
    _: Opaque,
) -> Status {
    // SAFETY: the library passes a string or null.
    let message = (!message.is_null()).then(|| unsafe { CStr::from_ptr(message) });
    send(Event::Report(FromHost::Abort {
        rank: task.rank,
        code,
        message: message.unwrap_or_default().to_string_lossy().into_owned(),
    }));
    abi::SUCCESS
}

unsafe extern "C" fn fence_nb(
    tasks: *const Proc,
    task_count: usize,
    _: Opaque,
    _: usize,
    data: *mut u8,
    data_bytes: usize,
    callback: ModexCallback,
    context: Opaque,
) -> Status {
    // SAFETY: the library passes arrays of these lengths, and leaves it to the host to free `data`.
    let (tasks, data) = unsafe {
        let copy = slice_from_raw(data, data_bytes).to_vec();
        libc::free(data.cast());
        (slice_from_raw(tasks, task_count), copy)
    };
    let ranks: Vec<_> = tasks.iter().map(|task| task.rank).collect();
    let context = Context(context);
    let finish = move |all: Option<Vec<u8>>| {
        let Some(callback) = callback else { return };
        let status = all
            .as_ref()
            .map_or(abi::ERR_NOT_SUPPORTED, |_| abi::SUCCESS);
        let all = Box::new(all.unwrap_or_default());
        let start = all.first().map_or(std::ptr::null(), |_| all.as_ptr());
        let (length, owner) = (all.len(), Box::into_raw(all).cast());
        let context = context.into_pointer();
        // SAFETY: the callback is called only once, with the context that the library passed in. The bytes
        // live until the library calls `free_fence_data`.
        unsafe { callback(status, start, length, context, free_fence_data, owner) };
    };
    send(Event::Fence(FenceCall {
        ranks: (!ranks.is_empty() && !ranks.contains(&abi::RANK_WILDCARD)).then_some(ranks),
        data,
        finish: Box::new(finish),
    }));
    abi::SUCCESS
}

unsafe extern "C" fn free_fence_data(owner: Opaque) {
    // SAFETY: `fence_nb` made this pointer from a `Box<Vec<u8>>`, and the library hands it back once.
    drop(unsafe { Box::from_raw(owner.cast::<Vec<u8>>()) });
}

extern "C" fn direct_modex(_: &Proc, _: Opaque, _: usize, _: ModexCallback, _: Opaque) -> Status {
    abi::ERR_NOT_SUPPORTED
}

/// # Safety
///
/// `start` must be null, or point to `length` items that outlive the result.
unsafe fn slice_from_raw<'a, T>(start: *const T, length: usize) -> &'a [T] {
    match start.is_null() {
        true => &[],
        // SAFETY: the caller guarantees that a non-null `start` points to `length` live items.
        false => unsafe { slice::from_raw_parts(start, length) },
    }
}
