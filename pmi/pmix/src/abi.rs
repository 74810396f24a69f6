//! The part of `pmix_common.h` and `pmix_server.h` that the PMIx host uses. This part is the same in libpmix
//! 4.2, 5 and 6.

use std::ffi::{CStr, c_char, c_int, c_void};

pub type Status = c_int;
pub const SUCCESS: Status = 0;
pub const ERR_NOT_SUPPORTED: Status = -47;
/// Success, and no callback follows.
pub const OPERATION_SUCCEEDED: Status = -157;

pub type DataType = u16;
pub const BOOL: DataType = 1;
pub const STRING: DataType = 3;
pub const UINT32: DataType = 14;
pub const PROC_RANK: DataType = 40;

pub const RANK_WILDCARD: u32 = u32::MAX - 1;
const NAMESPACE_BYTES: usize = 256;

pub const SERVER_NSPACE: &CStr = c"pmix.srv.nspace";
pub const SERVER_RANK: &CStr = c"pmix.srv.rank";
pub const SERVER_TMPDIR: &CStr = c"pmix.srvr.tmpdir";
pub const SYSTEM_TMPDIR: &CStr = c"pmix.sys.tmpdir";
pub const HOSTNAME: &CStr = c"pmix.hname";
pub const HOSTNAME_KEEP_FQDN: &CStr = c"pmix.fqdn";
pub const JOBID: &CStr = c"pmix.jobid";
pub const JOB_SIZE: &CStr = c"pmix.job.size";
pub const JOB_NUM_APPS: &CStr = c"pmix.job.napps";
pub const UNIV_SIZE: &CStr = c"pmix.univ.size";
pub const MAX_PROCS: &CStr = c"pmix.max.size";
pub const APPNUM: &CStr = c"pmix.appnum";
pub const NODE_MAP: &CStr = c"pmix.nmap";
pub const PROC_MAP: &CStr = c"pmix.pmap";
pub const TMPDIR: &CStr = c"pmix.tmpdir";
pub const NSDIR: &CStr = c"pmix.nsdir";
pub const TDIR_RMCLEAN: &CStr = c"pmix.tdir.rmclean";

/// `pmix_proc_t`.
#[repr(C)]
pub struct Proc {
    pub namespace: [u8; NAMESPACE_BYTES],
    pub rank: u32,
}

impl Proc {
    pub fn new(name: &str, rank: u32) -> Self {
        let mut namespace = [0; NAMESPACE_BYTES];
        let length = name.len().min(NAMESPACE_BYTES - 1);
        namespace[..length].copy_from_slice(&name.as_bytes()[..length]);
        Self { namespace, rank }
    }
}

/// `pmix_data_array_t`.
#[repr(C)]
pub struct DataArray {
    pub kind: DataType,
    pub size: usize,
    pub array: Opaque,
}

/// A pointer that belongs to the library. The host only passes it back.
pub type Opaque = *mut c_void;
/// `pmix_op_cbfunc_t`.
pub type OpCallback = Option<unsafe extern "C" fn(Status, Opaque)>;
/// `pmix_modex_cbfunc_t`.
pub type ModexCallback = Option<
    unsafe extern "C" fn(Status, *const u8, usize, Opaque, unsafe extern "C" fn(Opaque), Opaque),
>;

/// `pmix_server_module_t`.
#[repr(C)]
pub struct Module {
    pub client_connected: unsafe extern "C" fn(&Proc, Opaque, OpCallback, Opaque) -> Status,
    pub client_finalized: unsafe extern "C" fn(&Proc, Opaque, OpCallback, Opaque) -> Status,
    pub abort: unsafe extern "C" fn(
        &Proc,
        Opaque,
        c_int,
        *const c_char,
        *const Proc,
        usize,
        OpCallback,
        Opaque,
    ) -> Status,
    pub fence_nb: unsafe extern "C" fn(
        *const Proc,
        usize,
        Opaque,
        usize,
        *mut u8,
        usize,
        ModexCallback,
        Opaque,
    ) -> Status,
    pub direct_modex: unsafe extern "C" fn(&Proc, Opaque, usize, ModexCallback, Opaque) -> Status,
    /// The remaining callbacks, all null, for which the library answers "not supported". libpmix 4.2 has 23
    /// of them, and each release adds a few, so the array is much longer than any release needs.
    pub others: [usize; 123],
}

pub type InfoListStart = unsafe extern "C" fn() -> Opaque;
pub type InfoListAdd =
    unsafe extern "C" fn(Opaque, *const c_char, *const c_void, DataType) -> Status;
pub type InfoListConvert = unsafe extern "C" fn(Opaque, &mut DataArray) -> Status;
pub type InfoListRelease = unsafe extern "C" fn(Opaque);
pub type ErrorString = unsafe extern "C" fn(Status) -> *const c_char;
pub type ServerInit = unsafe extern "C" fn(*mut Module, Opaque, usize) -> Status;
pub type RegisterNspace =
    unsafe extern "C" fn(*const u8, c_int, Opaque, usize, OpCallback, Opaque) -> Status;
pub type RegisterClient =
    unsafe extern "C" fn(&Proc, libc::uid_t, libc::gid_t, Opaque, OpCallback, Opaque) -> Status;
