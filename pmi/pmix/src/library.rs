//! Calls into libpmix. Each call is made only once, or once for each rank, so it does no harm that their
//! memory is never freed.

#![allow(unsafe_code)]

use std::error::Error;
use std::ffi::{CStr, CString, c_int};
use std::mem::ManuallyDrop;
use std::ptr::{self, null_mut};

use nix::unistd::{getegid, geteuid};

use crate::abi::{self, DataArray, Module, Proc, Status};

const LIBRARY_FILE: &str = "libpmix.so.2";
const INSTALL_HINT: &str = "install libpmix 4.2 or later (on Debian and Ubuntu, libpmix-dev), \
    or name its directory in the job's LD_LIBRARY_PATH";

/// The value of an attribute.
pub enum Value<'a> {
    Flag(bool),
    Number(u32),
    Rank(u32),
    Text(&'a [u8]),
}

/// The loaded library. It is never unloaded, because its threads never end. Errors are messages for the user.
pub struct Library(ManuallyDrop<libloading::Library>);

impl Library {
    pub fn load() -> Result<Self, String> {
        // SAFETY: this runs the initialisers of a library that the job's own tasks also load.
        match unsafe { libloading::Library::new(LIBRARY_FILE) } {
            Ok(library) => Ok(Self(ManuallyDrop::new(library))),
            Err(error) => Err(describe_load_error(&error)),
        }
    }

    /// Starts the server's threads, which call `module` from now on.
    pub fn init(&self, module: Module, attributes: &[(&CStr, Value)]) -> Result<(), String> {
        let infos = self.info_array(attributes)?;
        let module = Box::into_raw(Box::new(module));
        // SAFETY: the function's type matches the C header, and the module and the array are never freed.
        let status = unsafe {
            self.function::<abi::ServerInit>("PMIx_server_init")?(module, infos.array, infos.size)
        };
        self.check("start its server", status)
    }

    /// Describes the job `name` to the server, and lets clients with this process's uid and gid connect as
    /// its `local` ranks.
    pub fn register(
        &self,
        name: &str,
        local: &[u32],
        attributes: &[(&CStr, Value)],
    ) -> Result<(), String> {
        let (job, infos) = (Proc::new(name, 0), self.info_array(attributes)?);
        // SAFETY: the function's type matches the C header. With no callback, the call is complete on return.
        let status = unsafe {
            self.function::<abi::RegisterNspace>("PMIx_server_register_nspace")?(
                job.namespace.as_ptr(),
                local.len() as c_int,
                infos.array,
                infos.size,
                None,
                null_mut(),
            )
        };
        self.check("register the job", status)?;
        let (user, group) = (geteuid().as_raw(), getegid().as_raw());
        local.iter().try_for_each(|&rank| {
            let task = Proc::new(name, rank);
            // SAFETY: as for the call above.
            let status = unsafe {
                let call = self.function::<abi::RegisterClient>("PMIx_server_register_client")?;
                call(&task, user, group, null_mut(), None, null_mut())
            };
            self.check("register a task", status)
        })
    }

    /// An array of `pmix_info_t`. The library builds it, so this crate need not know the layout of that type.
    fn info_array(&self, attributes: &[(&CStr, Value)]) -> Result<DataArray, String> {
        let mut infos = DataArray {
            kind: 0,
            size: 0,
            array: null_mut(),
        };
        // SAFETY: the functions' types match the C header. Each value is passed with its own data type, and
        // `add` copies it. The array is a copy of the list, so it stays valid once the list is released.
        unsafe {
            let list = self.function::<abi::InfoListStart>("PMIx_Info_list_start")?();
            let add = self.function::<abi::InfoListAdd>("PMIx_Info_list_add")?;
            for (key, value) in attributes {
                let text;
                let (value, kind) = match value {
                    Value::Flag(flag) => (ptr::from_ref(flag).cast(), abi::BOOL),
                    Value::Number(number) => (ptr::from_ref(number).cast(), abi::UINT32),
                    Value::Rank(rank) => (ptr::from_ref(rank).cast(), abi::PROC_RANK),
                    Value::Text(bytes) => {
                        text = CString::new(*bytes).map_err(|error| error.to_string())?;
                        (text.as_ptr().cast(), abi::STRING)
                    }
                };
                self.check("take an attribute", add(list, key.as_ptr(), value, kind))?;
            }
            let convert = self.function::<abi::InfoListConvert>("PMIx_Info_list_convert")?;
            self.check("list attributes", convert(list, &mut infos))?;
            self.function::<abi::InfoListRelease>("PMIx_Info_list_release")?(list);
        }
        Ok(infos)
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
