//! Calls into libpmix. Each is made once or once for each rank, so what they allocate is not freed.

#![allow(unsafe_code)]

use std::error::Error;
use std::ffi::{CStr, CString, c_int};
use std::mem::ManuallyDrop;
use std::ptr::{self, null_mut};

use nix::unistd::{getegid, geteuid};

use super::abi::{self, DataArray, Module, Proc, Status};

const FILE: &str = "libpmix.so.2";
const ADVICE: &str = "install libpmix 4.2 or later (on Debian and Ubuntu, libpmix-dev), \
    or name its directory in the job's LD_LIBRARY_PATH";

/// The value of an attribute.
pub enum Value<'a> {
    Flag(bool),
    Number(u32),
    Rank(u32),
    Text(&'a [u8]),
}

/// The library, which is never unloaded because its threads never end. Errors are clauses.
pub struct Library(ManuallyDrop<libloading::Library>);

impl Library {
    pub fn load() -> Result<Self, String> {
        // SAFETY: this runs the initialisers of a library that the job's own tasks also load.
        match unsafe { libloading::Library::new(FILE) } {
            Ok(library) => Ok(Self(ManuallyDrop::new(library))),
            Err(error) => Err(unusable(&error)),
        }
    }

    /// Starts the server's threads, which call `module` from now on.
    pub fn init(&self, module: Module, attributes: &[(&CStr, Value)]) -> Result<(), String> {
        let infos = self.infos(attributes)?;
        let module = Box::into_raw(Box::new(module));
        // SAFETY: the type is that of the header, and the module and the array live for ever.
        let status = unsafe {
            self.function::<abi::ServerInit>("PMIx_server_init")?(module, infos.array, infos.size)
        };
        self.check("start its server", status)
    }

    /// Describes a job, and lets clients that give this user's ids be its `local` ranks.
    pub fn register(
        &self,
        name: &str,
        local: &[u32],
        attributes: &[(&CStr, Value)],
    ) -> Result<(), String> {
        let (job, infos) = (Proc::new(name, 0), self.infos(attributes)?);
        // SAFETY: the type is that of the header. With no callback, the call is done on return.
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

    /// An array of `pmix_info_t`. The library builds it, so its layout does not matter here.
    fn infos(&self, attributes: &[(&CStr, Value)]) -> Result<DataArray, String> {
        let mut infos = DataArray {
            kind: 0,
            size: 0,
            array: null_mut(),
        };
        // SAFETY: the types are those of the header. Each value has the type that goes with it, and
        // is copied by the call that takes it. The array is a copy of the list.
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
        // SAFETY: the type is that of the header, and any status has a static string.
        let words = unsafe {
            let describe = self.function::<abi::ErrorString>("PMIx_Error_string")?;
            CStr::from_ptr(describe(status)).to_string_lossy()
        };
        Err(format!("{FILE} cannot {action}: {words}"))
    }

    /// # Safety
    ///
    /// `F` must be the function's type.
    unsafe fn function<F: Copy>(&self, name: &str) -> Result<F, String> {
        // SAFETY: the caller vouches for the type, and the library outlives any copy of the pointer.
        let symbol = unsafe { self.0.get::<F>(name) };
        symbol.map(|it| *it).map_err(|error| unusable(&error))
    }
}

fn unusable(error: &libloading::Error) -> String {
    let cause = error.source().unwrap_or(error);
    format!("{FILE} cannot be loaded ({cause}); {ADVICE}")
}
