//! Calls into libpmix.

#![allow(unsafe_code)]

use std::error::Error;
use std::ffi::{CStr, OsStr, OsString, c_int};
use std::mem::ManuallyDrop;
use std::os::unix::ffi::OsStrExt;
use std::ptr::null_mut;

use bstr::ByteSlice;
use bytes::Bytes;
use nix::unistd::{getegid, geteuid};

use crate::abi::{self, Key, Module, Namespace, Opaque, Proc, Status};
use crate::values::{self, Infos, Value};

const LIBRARY_FILE: &str = "libpmix.so.2";
const INSTALL_HINT: &str = "install libpmix 4.2 or later (on Debian and Ubuntu, libpmix-dev), \
    or name its directory in the job's LD_LIBRARY_PATH";
/// A function that libpmix has from release 4.2 on.
const NEWEST_FUNCTION: &str = "PMIx_Info_list_convert";

type TakeData = Box<dyn FnOnce(Option<Bytes>) + Send>;

/// The loaded library. It is never unloaded, because its threads never end. Errors are messages for the user.
///
/// Most methods wait for the library's thread, so no upcall may use them.
pub struct Library(ManuallyDrop<libloading::Library>);

/// The file of the libpmix that a task of the job `name` has loaded.
fn library_of_tasks(name: &str) -> Option<OsString> {
    let variable = format!("PMIX_NAMESPACE={name}");
    let own_users = format!("Uid:\t{0}\t{0}\t", geteuid());
    std::fs::read_dir("/proc").ok()?.find_map(|process| {
        let process = process.ok()?.path();
        // The kernel lets root read every process, and another user could set this variable too.
        let status = std::fs::read(process.join("status")).ok()?;
        status
            .lines()
            .find(|line| line.starts_with_str(&own_users))?;
        let environment = std::fs::read(process.join("environ")).ok()?;
        environment
            .split_str("\0")
            .find(|entry| *entry == variable.as_bytes())?;
        let maps = std::fs::read(process.join("maps")).ok()?;
        let mut paths = maps
            .lines()
            .filter_map(|line| Some(&line[line.find_byte(b'/')?..]));
        let is_library = |path: &&[u8]| {
            path.rsplit_once_str("/").is_some_and(|(_, file)| {
                file.starts_with_str("libpmix") && file.contains_str(".so.2")
            })
        };
        paths
            .find(is_library)
            .map(|path| OsStr::from_bytes(path).into())
    })
}

impl Library {
    /// Loads the libpmix that the tasks of the job `name` use, because a server and a client of different releases
    /// disagree on groups. If no task has one that is new enough, it loads the system's.
    pub fn load(name: &str) -> Result<Self, String> {
        let load = |file: &OsStr| {
            // SAFETY: this runs the initialisers of a library that the job's own tasks also load.
            let library = unsafe { libloading::Library::new(file) }?;
            // SAFETY: the symbol is only looked up.
            unsafe { library.get::<Opaque>(NEWEST_FUNCTION) }?;
            Ok(Self(ManuallyDrop::new(library)))
        };
        let of_tasks = library_of_tasks(name).and_then(|file| load(&file).ok());
        of_tasks
            .map_or_else(|| load(LIBRARY_FILE.as_ref()), Ok)
            .map_err(|error| describe_load_error(&error))
    }

    /// Starts the server's threads, which call `module` from now on.
    pub fn init(&self, module: Module, attributes: Infos) -> Result<(), String> {
        let (module, infos) = (
            Box::into_raw(Box::new(module)),
            &Box::leak(Box::new(attributes)).infos,
        );
        // SAFETY: the function's type matches the C header, and the module and the array are never freed.
        let status = unsafe {
            self.function::<abi::ServerInit>("PMIx_server_init")?(
                module,
                infos.as_ptr(),
                infos.len(),
            )
        };
        self.check("start its server", status)
    }

    /// Describes the job `name`, which has `local_tasks` on this node, to the server.
    pub fn register_job(
        &self,
        name: &[u8],
        local_tasks: usize,
        attributes: &Infos,
    ) -> Result<(), String> {
        let (name, infos) = (Namespace::new(name), &attributes.infos);
        // SAFETY: the function's type matches the C header. With no callback, the call is complete on return.
        let status = unsafe {
            let call = self.function::<abi::RegisterNspace>("PMIx_server_register_nspace")?;
            call(
                &name,
                local_tasks as c_int,
                infos.as_ptr(),
                infos.len(),
                None,
                null_mut(),
            )
        };
        self.check("register a job", status)
    }

    /// Lets a client with this process's uid and gid connect as `task`, and tells it these attributes.
    pub fn register_task(&self, task: &Proc, attributes: Vec<(&str, Value)>) -> Result<(), String> {
        for (key, value) in attributes {
            let mut memory = Infos::default();
            let (key, value) = (Key::new(key), memory.keep(value));
            // SAFETY: the function's type matches the C header, and it copies the value.
            let status = unsafe {
                self.function::<abi::StoreInternal>("PMIx_Store_internal")?(task, &key, &value)
            };
            self.check("describe a task", status)?;
        }
        let (user, group) = (geteuid().as_raw(), getegid().as_raw());
        // SAFETY: the function's type matches the C header. With no callback, the call is complete on return.
        let status = unsafe {
            let call = self.function::<abi::RegisterClient>("PMIx_server_register_client")?;
            call(task, user, group, null_mut(), None, null_mut())
        };
        self.check("register a task", status)
    }

    /// Calls `take` with the data that a local task has committed for other nodes, once it has committed any.
    pub fn read_data(&self, task: &Proc, take: impl FnOnce(Option<Bytes>) + Send + 'static) {
        unsafe extern "C" fn finish(status: Status, data: *const u8, length: usize, take: Opaque) {
            // SAFETY: the library passes its bytes, and the pointer from `read_data`, which is used only here.
            let (data, take) = unsafe {
                (
                    values::items(data, length),
                    Box::from_raw(take.cast::<TakeData>()),
                )
            };
            take((status == abi::SUCCESS).then(|| Bytes::copy_from_slice(data)));
        }
        let take = Box::into_raw(Box::<TakeData>::new(Box::new(take))).cast();
        // SAFETY: the function's type matches the C header. It calls `finish` once if it succeeds, and else never.
        unsafe {
            let call = self.function::<abi::DmodexRequest>("PMIx_server_dmodex_request");
            if !call.is_ok_and(|call| call(task, finish, take) == abi::SUCCESS) {
                finish(abi::ERROR, null_mut(), 0, take);
            }
        }
    }

    /// Tells the local tasks, on behalf of `source`, that `tasks` have ended without finalizing.
    pub fn announce_losses(
        &self,
        source: &Proc,
        tasks: impl Iterator<Item = Proc>,
    ) -> Result<(), String> {
        let attributes =
            Infos::new(tasks.map(|task| (abi::EVENT_AFFECTED_PROC, Value::Proc(task.into()))));
        let infos = &attributes.infos;
        // SAFETY: the function's type matches the C header. With no callback, the call is complete on return.
        let status = unsafe {
            let call = self.function::<abi::NotifyEvent>("PMIx_Notify_event")?;
            call(
                abi::ERR_PROC_TERM_WO_SYNC,
                source,
                abi::RANGE_LOCAL,
                infos.as_ptr(),
                infos.len(),
                None,
                null_mut(),
            )
        };
        self.check("tell the ranks of a loss", status)
    }

    fn check(&self, action: &str, status: Status) -> Result<(), String> {
        if matches!(status, abi::SUCCESS | abi::OPERATION_SUCCEEDED) {
            return Ok(());
        }
        // SAFETY: the function's type matches the C header, and it returns a static string for any status.
        let description = unsafe {
            let describe = self.function::<abi::ErrorString>("PMIx_Error_string")?;
            CStr::from_ptr(describe(status)).to_string_lossy()
        };
        Err(format!("{LIBRARY_FILE} cannot {action}: {description}"))
    }

    /// Looks up the library's function `name`.
    ///
    /// # Safety
    ///
    /// `F` must be the function's type.
    unsafe fn function<F: Copy>(&self, name: &str) -> Result<F, String> {
        // SAFETY: the caller guarantees the type, and the library outlives any copy of the pointer.
        let symbol = unsafe { self.0.get::<F>(name) };
        symbol
            .map(|function| *function)
            .map_err(|error| describe_load_error(&error))
    }
}

fn describe_load_error(error: &libloading::Error) -> String {
    let cause = error.source().unwrap_or(error);
    format!("{LIBRARY_FILE} cannot be loaded ({cause}); {INSTALL_HINT}")
}
