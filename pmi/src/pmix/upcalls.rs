//! Calls from libpmix, on its own thread. Each becomes an [`Upcall`] for the host's loop.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int};
use std::slice;
use std::sync::OnceLock;

use super::abi::{self, ModexCallback, Module, OpCallback, Opaque, Proc, Status};

type Sink = Box<dyn Fn(Upcall) + Send + Sync>;

/// The library has one server for each process, and gives a fence no context.
static SINK: OnceLock<Sink> = OnceLock::new();

/// What the server asks of its host.
pub enum Upcall {
    Connected(u32),
    /// The rank waits until the function is called.
    Finalizing(u32, Box<dyn FnOnce() + Send>),
    Abort {
        rank: u32,
        code: i32,
        message: String,
    },
    Fence(Fence),
}

/// A fence in which all of this node's participants wait.
pub struct Fence {
    /// Who takes part, or `None` for the whole job.
    pub ranks: Option<Vec<u32>>,
    /// What this node brings.
    pub data: Vec<u8>,
    /// Ends it with what all nodes have brought, or with `None` as not supported.
    pub finish: Box<dyn FnOnce(Option<Vec<u8>>) + Send>,
}

/// The functions for the server, which hand everything to `sink`. A process has only one.
pub fn module(sink: impl Fn(Upcall) + Send + Sync + 'static) -> Module {
    SINK.get_or_init(|| Box::new(sink));
    Module {
        client_connected,
        client_finalized,
        abort,
        fence_nb,
        direct_modex,
        others: [0; _],
    }
}

fn pass_on(upcall: Upcall) {
    if let Some(sink) = SINK.get() {
        sink(upcall);
    }
}

/// The argument that the library wants back with a callback.
struct Context(Opaque);

// SAFETY: the host never looks behind it, and the library's callbacks may be called on any thread.
unsafe impl Send for Context {}

impl Context {
    fn into_pointer(self) -> Opaque {
        self.0
    }
}

extern "C" fn client_connected(task: &Proc, _: Opaque, _: OpCallback, _: Opaque) -> Status {
    pass_on(Upcall::Connected(task.rank));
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
            // SAFETY: this is the one call that the library waits for, with its own argument.
            unsafe { callback(abi::SUCCESS, context.into_pointer()) };
        }
    };
    pass_on(Upcall::Finalizing(task.rank, Box::new(finish)));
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
    pass_on(Upcall::Abort {
        rank: task.rank,
        code,
        message: message.unwrap_or_default().to_string_lossy().into_owned(),
    });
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
        let copy = array(data, data_bytes).to_vec();
        libc::free(data.cast());
        (array(tasks, task_count), copy)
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
        // SAFETY: this is the one call that the library waits for, with its own argument. The bytes
        // live until it calls `release`.
        unsafe {
            callback(
                status,
                start,
                length,
                context.into_pointer(),
                release,
                owner,
            )
        };
    };
    pass_on(Upcall::Fence(Fence {
        ranks: (!ranks.is_empty() && !ranks.contains(&abi::RANK_WILDCARD)).then_some(ranks),
        data,
        finish: Box::new(finish),
    }));
    abi::SUCCESS
}

unsafe extern "C" fn release(owner: Opaque) {
    // SAFETY: `fence_nb` made this pointer from such a box, and the library hands it back once.
    drop(unsafe { Box::from_raw(owner.cast::<Vec<u8>>()) });
}

extern "C" fn direct_modex(_: &Proc, _: Opaque, _: usize, _: ModexCallback, _: Opaque) -> Status {
    abi::ERR_NOT_SUPPORTED
}

/// # Safety
///
/// `start` must be null, or point to `length` items that outlive the result.
unsafe fn array<'a, T>(start: *const T, length: usize) -> &'a [T] {
    match start.is_null() {
        true => &[],
        // SAFETY: the caller vouches for it.
        false => unsafe { slice::from_raw_parts(start, length) },
    }
}
