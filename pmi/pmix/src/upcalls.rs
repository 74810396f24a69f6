//! Calls from libpmix, which arrive on the library's thread. That thread must not wait for other nodes. So each upcall
//! copies its arguments, and a thread of its own does the rest and then calls the library back.
//!
//! # Safety
//!
//! Every upcall relies on the library to pass valid arrays and strings, which last until the upcall returns. Each
//! callback is called once, with the context that came with it, and only if the upcall has returned success.

#![allow(unsafe_code)]

use std::ffi::{c_char, c_int};
use std::thread;
use std::time::Duration;

use banyan_pmi::helper::{Answer, Call, SpawnedProgram};
use banyan_pmi::pmix::{FromHost, Request};
use bstr::ByteSlice;
use bytes::Bytes;

use crate::abi::{
    self, App, Info, InfoCallback, Key, LookupCallback, ModexCallback, Module, Namespace,
    OpCallback, Opaque, Proc, Published, SpawnCallback, Status, Texts, Upcall,
};
use crate::collectives::{Collective, Kind};
use crate::host::{HOST, Host};
use crate::keeper::{Awaited, lock};
use crate::values::{Infos, Value, find, items, text, texts};

/// The table of upcalls. [`HOST`] must be set before the server gets it.
pub fn server_module() -> Module {
    let mut module = [std::ptr::null(); _];
    let upcalls = [
        (Upcall::ClientConnected, client_connected as *const ()),
        (Upcall::ClientFinalized, client_finalized as _),
        (Upcall::Abort, abort as _),
        (Upcall::Fence, fence as _),
        (Upcall::DirectModex, direct_modex as _),
        (Upcall::Publish, publish as _),
        (Upcall::Lookup, lookup as _),
        (Upcall::Unpublish, unpublish as _),
        (Upcall::Spawn, spawn as _),
        (Upcall::Connect, connect as _),
        (Upcall::Disconnect, disconnect as _),
        (Upcall::Group, group as _),
        (Upcall::Allocate, allocate as _),
        (Upcall::Monitor, monitor as _),
        (Upcall::PullOutput, forward_streams as _),
        (Upcall::PushInput, forward_streams as _),
    ];
    for (place, function) in upcalls {
        module[place as usize] = function;
    }
    module
}

fn host() -> &'static Host {
    HOST.wait()
}

/// Runs `work` on a new thread, with the context for its callback. Returns the status for the upcall.
fn in_background(context: Opaque, work: impl FnOnce(Opaque) + Send + 'static) -> Status {
    // The host never dereferences the context, and the library's callbacks may be called on any thread.
    let address = context as usize;
    match thread::Builder::new().spawn(move || work(address as Opaque)) {
        Ok(_) => abi::SUCCESS,
        Err(_) => abi::ERR_OUT_OF_RESOURCE,
    }
}

/// Like [`in_background`], for an upcall whose only result is a status.
fn with_status(
    callback: OpCallback,
    context: Opaque,
    work: impl FnOnce() -> Status + Send + 'static,
) -> Status {
    // SAFETY: see the module.
    in_background(context, move |context| unsafe { callback(work(), context) })
}

/// Like [`in_background`], for an upcall whose result is data.
fn with_data(
    callback: ModexCallback,
    context: Opaque,
    work: impl FnOnce() -> Answer + Send + 'static,
) -> Status {
    in_background(context, move |context| {
        let (status, data) = into_status(work());
        let (start, length) = (
            data.first().map_or(std::ptr::null(), |_| data.as_ptr()),
            data.len(),
        );
        // SAFETY: see the module. The bytes live until the library calls `release`.
        unsafe {
            callback(
                status,
                start,
                length,
                context,
                release::<Bytes>,
                Box::into_raw(Box::new(data)).cast(),
            )
        }
    })
}

unsafe extern "C" fn release<T>(owner: Opaque) {
    // SAFETY: the pointer was made from a `Box<T>`, and the library hands it back once.
    drop(unsafe { Box::from_raw(owner.cast::<T>()) });
}

fn into_status(answer: Answer) -> (Status, Bytes) {
    match answer {
        Answer::Done(bytes) => (abi::SUCCESS, bytes),
        Answer::NotFound => (abi::ERR_NOT_FOUND, Bytes::new()),
        Answer::Failed => (abi::ERROR, Bytes::new()),
    }
}

/// The status of the first call that fails. The later ones are not made.
fn call_each(calls: Vec<Call>) -> Status {
    let mut statuses = calls
        .into_iter()
        .map(|call| into_status(host().keeper.call(call)).0);
    statuses
        .find(|&status| status != abi::SUCCESS)
        .unwrap_or(abi::SUCCESS)
}

fn refuse(what: &str) -> Status {
    host().refuse(what);
    abi::ERR_NOT_SUPPORTED
}

// These three read none of their arguments, and C's calling conventions let a function ignore them.
extern "C" fn allocate() -> Status {
    refuse("changing the job's size through PMIx")
}

extern "C" fn monitor() -> Status {
    refuse("monitoring through PMIx")
}

extern "C" fn forward_streams() -> Status {
    refuse("forwarding input or output through PMIx")
}

extern "C" fn client_connected(task: &Proc) -> Status {
    host().keeper.send(FromHost::Connected(task.rank));
    abi::OPERATION_SUCCEEDED
}

extern "C" fn client_finalized(
    task: &Proc,
    _: Opaque,
    callback: OpCallback,
    context: Opaque,
) -> Status {
    let request = Request::Finalize(task.rank);
    with_status(callback, context, || {
        into_status(host().keeper.request(request, Bytes::new(), &Awaited::NONE)).0
    })
}

/// Never calls back, so the rank waits until the job is ended.
unsafe extern "C" fn abort(task: &Proc, _: Opaque, code: c_int, message: *const c_char) -> Status {
    host().keeper.send(FromHost::Abort {
        rank: task.rank,
        code,
        // SAFETY: see the module.
        message: unsafe { text(message) }.unwrap_or_default().to_string(),
    });
    abi::SUCCESS
}

unsafe extern "C" fn fence(
    tasks: *const Proc,
    task_count: usize,
    _: *const Info,
    _: usize,
    data: *mut u8,
    data_bytes: usize,
    callback: ModexCallback,
    context: Opaque,
) -> Status {
    // SAFETY: see the module. The library leaves it to the host to free `data`.
    let (tasks, data) = unsafe {
        let copy = Bytes::copy_from_slice(items(data, data_bytes));
        libc::free(data.cast());
        (items(tasks, task_count), copy)
    };
    let (host, collective) = (host(), Collective::new(host(), Kind::Fence, tasks));
    with_data(callback, context, move || {
        match collective.is_whole_job(host) {
            true => {
                let _turn = lock(&host.job_fence);
                host.keeper.request(Request::Fence, data, &Awaited::All)
            }
            false => collective
                .run(host, data)
                .map_or(Answer::Failed, |all| Answer::Done(all.into())),
        }
    })
}

extern "C" fn direct_modex(
    task: &Proc,
    _: *const Info,
    _: usize,
    callback: ModexCallback,
    context: Opaque,
) -> Status {
    let (host, job, rank) = (host(), task.namespace.as_bytes(), task.rank);
    if job != host.job.name.as_bytes() {
        let Some(data) = lock(&host.other_ranks).get(&(job.into(), rank)).cloned() else {
            return refuse("the data of another job's rank, without a connection to that rank,");
        };
        return with_data(callback, context, || Answer::Done(data));
    }
    let Some(node) = host.node_of(rank) else {
        return abi::ERR_NOT_FOUND;
    };
    with_data(callback, context, move || {
        host.keeper.request(
            Request::Fetch { node, rank },
            Bytes::new(),
            &Awaited::Ranks(vec![rank]),
        )
    })
}

/// Begins a published value that is bytes, and not a string. No C string has this byte.
const BYTES_MARK: u8 = 0;

unsafe extern "C" fn publish(
    _: &Proc,
    infos: *const Info,
    info_count: usize,
    callback: OpCallback,
    context: Opaque,
) -> Status {
    // SAFETY: see the module.
    let infos = unsafe { items(infos, info_count) };
    let is_read_once = find(infos, abi::PERSISTENCE).and_then(|value| value.number())
        == Some(abi::PERSIST_FIRST_READ);
    let names = infos
        .iter()
        .filter(|info| !info.key.as_bytes().starts_with(b"pmix."));
    let calls = names.map(|Info { key, value, .. }| {
        let mark = (value.kind == abi::BYTE_OBJECT).then_some(BYTES_MARK);
        // SAFETY: see the module.
        let value = mark
            .into_iter()
            .chain(Vec::from(unsafe { value.bytes() }?))
            .collect();
        let name = key.as_bytes().into();
        Some(Call::Publish {
            name,
            value,
            is_read_once,
        })
    });
    match calls.collect() {
        Some(calls) => with_status(callback, context, || call_each(calls)),
        None => refuse("publishing a value other than a string or bytes"),
    }
}

unsafe extern "C" fn lookup(
    _: &Proc,
    names: Texts,
    infos: *const Info,
    info_count: usize,
    callback: LookupCallback,
    context: Opaque,
) -> Status {
    // SAFETY: see the module.
    let (names, infos) = unsafe { (texts(names), items(infos, info_count)) };
    let timeout = find(infos, abi::TIMEOUT)
        .and_then(|value| value.number())
        .filter(|&seconds| seconds > 0);
    let wait = find(infos, abi::WAIT).map_or(Duration::ZERO, |_| {
        timeout.map_or(Duration::MAX, Duration::from_secs)
    });
    in_background(context, move |context| {
        let (mut memory, mut found) = (Infos::default(), Vec::new());
        for name in names {
            if let Answer::Done(value) = host().keeper.call(Call::Lookup(name.clone(), wait)) {
                found.push(Published {
                    owner: Proc::new(&host().job.name, abi::RANK_WILDCARD),
                    key: Key::new(name),
                    value: memory.keep(match value.strip_prefix(&[BYTES_MARK]) {
                        Some(bytes) => Value::Bytes(bytes.into()),
                        None => Value::text(value),
                    }),
                });
            }
        }
        let status = if found.is_empty() {
            abi::ERR_NOT_FOUND
        } else {
            abi::SUCCESS
        };
        // SAFETY: see the module. The callback copies the values before it returns.
        unsafe { callback(status, found.as_ptr(), found.len(), context) }
    })
}

unsafe extern "C" fn unpublish(
    _: &Proc,
    names: Texts,
    _: *const Info,
    _: usize,
    callback: OpCallback,
    context: Opaque,
) -> Status {
    // SAFETY: see the module.
    let calls = Vec::from_iter(unsafe { texts(names) }.into_iter().map(Call::Unpublish));
    match calls.is_empty() {
        true => refuse("removing all published names in one call"),
        false => with_status(callback, context, || call_each(calls)),
    }
}

unsafe extern "C" fn spawn(
    _: &Proc,
    infos: *const Info,
    info_count: usize,
    apps: *const App,
    app_count: usize,
    callback: SpawnCallback,
    context: Opaque,
) -> Status {
    // SAFETY: see the module.
    let programs = unsafe {
        let job_infos = items(infos, info_count);
        let program = |app: &App| {
            let info = |key| {
                find(items(app.infos, app.info_count), key)
                    .or(find(job_infos, key))?
                    .bytes()
            };
            let arguments = texts(app.arguments).into_iter().skip(1);
            let variables = texts(app.environment);
            let variables = variables
                .iter()
                .filter_map(|entry| entry.split_once_str("="));
            SpawnedProgram {
                command: text(app.command).into_iter().chain(arguments).collect(),
                tasks: app.tasks.try_into().unwrap_or(0),
                directory: info(abi::WDIR).or(text(app.directory)),
                hosts: info(abi::HOST),
                variables: variables
                    .map(|(name, value)| (name.into(), value.into()))
                    .collect(),
            }
        };
        Vec::from_iter(items(apps, app_count).iter().map(program))
    };
    in_background(context, move |context| {
        let values = Vec::new();
        let (status, name) = into_status(host().keeper.call(Call::Spawn { programs, values }));
        // SAFETY: see the module. The callback copies the name before it returns.
        unsafe { callback(status, &Namespace::new(name), context) }
    })
}

fn meet(kind: Kind, tasks: &[Proc], callback: OpCallback, context: Opaque) -> Status {
    let collective = Collective::new(host(), kind, tasks);
    with_status(callback, context, move || {
        collective
            .run(host(), Bytes::new())
            .map_or(abi::ERROR, |_| abi::SUCCESS)
    })
}

unsafe extern "C" fn connect(
    tasks: *const Proc,
    count: usize,
    _: *const Info,
    _: usize,
    callback: OpCallback,
    context: Opaque,
) -> Status {
    // SAFETY: see the module.
    meet(
        Kind::Connect,
        unsafe { items(tasks, count) },
        callback,
        context,
    )
}

unsafe extern "C" fn disconnect(
    tasks: *const Proc,
    count: usize,
    _: *const Info,
    _: usize,
    callback: OpCallback,
    context: Opaque,
) -> Status {
    // SAFETY: see the module.
    meet(
        Kind::Disconnect,
        unsafe { items(tasks, count) },
        callback,
        context,
    )
}

unsafe extern "C" fn group(
    operation: c_int,
    name: *const c_char,
    tasks: *const Proc,
    task_count: usize,
    infos: *const Info,
    info_count: usize,
    callback: InfoCallback,
    context: Opaque,
) -> Status {
    // SAFETY: see the module.
    let (name, tasks, data) = unsafe {
        let data =
            find(items(infos, info_count), abi::GROUP_ENDPT_DATA).and_then(|value| value.bytes());
        (
            text(name).unwrap_or_default(),
            items(tasks, task_count).to_vec(),
            data.unwrap_or_default(),
        )
    };
    let is_local = |task: &Proc| {
        task.namespace.as_bytes() == host().job.name.as_bytes()
            && match task.rank {
                abi::RANK_WILDCARD => host().job.rank_map.nodes() == 1,
                rank => host().node_of(rank) == Some(host().job.position),
            }
    };
    let kind = match operation {
        abi::GROUP_CONSTRUCT => Kind::ConstructGroup(name),
        // For a group within one node, libpmix 5 makes this upcall twice unless the first is over at once.
        _ if tasks.iter().all(is_local) => return abi::OPERATION_SUCCEEDED,
        _ => Kind::DestructGroup(name),
    };
    let collective = Collective::new(host(), kind, &tasks);
    in_background(context, move |context| {
        let all = collective.run(host(), Vec::from(data).into());
        let status = all.as_ref().map_or(abi::ERROR, |_| abi::SUCCESS);
        let data = all
            .filter(|all| !all.is_empty())
            .map(|all| (abi::GROUP_ENDPT_DATA, Value::GivenBytes(all)));
        // The id is a hash, so the groups of different ranks need not agree on who gets which.
        let context_id = (
            abi::GROUP_CONTEXT_ID,
            Value::Size((collective.id >> 1) as usize),
        );
        let results = [context_id, (abi::GROUP_MEMBERSHIP, Value::Procs(tasks))];
        let mut results = Box::new(Infos::new(results.into_iter().chain(data)));
        let (start, length) = (results.infos.as_mut_ptr(), results.infos.len());
        // SAFETY: see the module. The results live until the library calls `release`.
        unsafe {
            callback(
                status,
                start,
                length,
                context,
                release::<Infos>,
                Box::into_raw(results).cast(),
            )
        }
    })
}
