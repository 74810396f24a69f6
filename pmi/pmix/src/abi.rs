//! The part of `pmix_common.h` and `pmix_server.h` that the PMIx host uses. This part is the same in libpmix
//! 4.2, 5 and 6.

use std::ffi::{c_char, c_int, c_void};

use bstr::ByteSlice;

pub type Status = c_int;
pub const SUCCESS: Status = 0;
pub const ERROR: Status = -1;
pub const ERR_OUT_OF_RESOURCE: Status = -29;
pub const ERR_NOT_FOUND: Status = -46;
pub const ERR_NOT_SUPPORTED: Status = -47;
/// Success, and no callback follows.
pub const OPERATION_SUCCEEDED: Status = -157;
/// The event for a rank that has ended without finalizing.
pub const ERR_PROC_TERM_WO_SYNC: Status = -200;

pub type DataType = u16;
pub const BOOL: DataType = 1;
pub const STRING: DataType = 3;
pub const SIZE: DataType = 4;
pub const INT: DataType = 6;
pub const UINT16: DataType = 13;
pub const UINT32: DataType = 14;
pub const PROC: DataType = 22;
pub const BYTE_OBJECT: DataType = 27;
pub const PERSIST: DataType = 30;
pub const DATA_ARRAY: DataType = 39;
pub const PROC_RANK: DataType = 40;

pub const RANK_WILDCARD: u32 = u32::MAX - 1;
pub const PERSIST_FIRST_READ: u64 = 1;
/// The range of an event that is for the clients of this server.
pub const RANGE_LOCAL: u8 = 2;
pub const GROUP_CONSTRUCT: c_int = 0;

pub const SERVER_NSPACE: &str = "pmix.srv.nspace";
pub const SERVER_RANK: &str = "pmix.srv.rank";
pub const SERVER_TMPDIR: &str = "pmix.srvr.tmpdir";
pub const SYSTEM_TMPDIR: &str = "pmix.sys.tmpdir";
pub const HOSTNAME: &str = "pmix.hname";
pub const HOSTNAME_KEEP_FQDN: &str = "pmix.fqdn";
pub const JOBID: &str = "pmix.jobid";
pub const JOB_SIZE: &str = "pmix.job.size";
pub const JOB_NUM_APPS: &str = "pmix.job.napps";
pub const UNIV_SIZE: &str = "pmix.univ.size";
pub const MAX_PROCS: &str = "pmix.max.size";
pub const APPNUM: &str = "pmix.appnum";
pub const NODE_MAP: &str = "pmix.nmap";
pub const PROC_MAP: &str = "pmix.pmap";
pub const TMPDIR: &str = "pmix.tmpdir";
pub const NSDIR: &str = "pmix.nsdir";
pub const TDIR_RMCLEAN: &str = "pmix.tdir.rmclean";
pub const CPUSET: &str = "pmix.cpuset";
pub const LOCALITY_STRING: &str = "pmix.locstr";
pub const PACKAGE_RANK: &str = "pmix.pkgrank";
pub const PERSISTENCE: &str = "pmix.persist";
pub const WAIT: &str = "pmix.wait";
pub const TIMEOUT: &str = "pmix.timeout";
pub const WDIR: &str = "pmix.wdir";
pub const HOST: &str = "pmix.host";
pub const EVENT_AFFECTED_PROC: &str = "pmix.evproc";
pub const GROUP_CONTEXT_ID: &str = "pmix.grp.ctxid";
pub const GROUP_ENDPT_DATA: &str = "pmix.grp.endpt";
pub const GROUP_MEMBERSHIP: &str = "pmix.grp.mbrs";

/// A C string in an array of its own.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
#[repr(transparent)]
pub struct Name<const BYTES: usize>([u8; BYTES]);

impl<const BYTES: usize> Name<BYTES> {
    pub fn new(text: impl AsRef<[u8]>) -> Self {
        let (mut name, text) = ([0; BYTES], text.as_ref());
        let length = text.len().min(BYTES - 1);
        name[..length].copy_from_slice(&text[..length]);
        Self(name)
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0[..self.0.find_byte(0).unwrap_or(BYTES)]
    }
}

pub type Namespace = Name<256>;
pub type Key = Name<512>;

/// `pmix_proc_t`.
#[derive(Clone)]
#[repr(C)]
pub struct Proc {
    pub namespace: Namespace,
    pub rank: u32,
}

impl Proc {
    pub fn new(name: impl AsRef<[u8]>, rank: u32) -> Self {
        let namespace = Name::new(name);
        Self { namespace, rank }
    }
}

/// `pmix_value_t`. `data` is a union, whose largest member has three words.
#[repr(C)]
pub struct RawValue {
    pub kind: DataType,
    pub data: [usize; 3],
}

/// `pmix_info_t`.
#[repr(C)]
pub struct Info {
    pub key: Key,
    pub flags: u32,
    pub value: RawValue,
}

/// `pmix_pdata_t`.
#[repr(C)]
pub struct Published {
    pub owner: Proc,
    pub key: Key,
    pub value: RawValue,
}

/// `pmix_data_array_t`.
#[repr(C)]
pub struct DataArray {
    pub kind: DataType,
    pub size: usize,
    pub array: *const c_void,
}

/// `pmix_app_t`.
#[repr(C)]
pub struct App {
    pub command: *const c_char,
    pub arguments: Texts,
    pub environment: Texts,
    pub directory: *const c_char,
    pub tasks: c_int,
    pub infos: *const Info,
    pub info_count: usize,
}

/// A pointer that belongs to one side. The other side only passes it back.
pub type Opaque = *mut c_void;
/// Strings, up to a null pointer.
pub type Texts = *const *const c_char;
/// `pmix_release_cbfunc_t`.
pub type Release = unsafe extern "C" fn(Opaque);
/// `pmix_op_cbfunc_t`.
pub type OpCallback = unsafe extern "C" fn(Status, Opaque);
/// `pmix_modex_cbfunc_t`.
pub type ModexCallback = unsafe extern "C" fn(Status, *const u8, usize, Opaque, Release, Opaque);
/// `pmix_info_cbfunc_t`.
pub type InfoCallback = unsafe extern "C" fn(Status, *mut Info, usize, Opaque, Release, Opaque);
/// `pmix_lookup_cbfunc_t`.
pub type LookupCallback = unsafe extern "C" fn(Status, *const Published, usize, Opaque);
/// `pmix_spawn_cbfunc_t`.
pub type SpawnCallback = unsafe extern "C" fn(Status, &Namespace, Opaque);
/// `pmix_dmodex_response_fn_t`.
pub type DataCallback = unsafe extern "C" fn(Status, *const u8, usize, Opaque);

/// `pmix_server_module_t`, which is a table of functions. The library answers "not supported" for a null entry.
/// libpmix 4.2 has 28 entries, and each release adds a few, so this is much longer than any release needs.
pub type Module = [*const (); 128];

/// The places in a [`Module`].
pub enum Upcall {
    ClientConnected,
    ClientFinalized,
    Abort,
    Fence,
    DirectModex,
    Publish,
    Lookup,
    Unpublish,
    Spawn,
    Connect,
    Disconnect,
    Allocate = 18,
    Monitor = 20,
    PullOutput = 23,
    PushInput,
    Group,
}

pub type ErrorString = unsafe extern "C" fn(Status) -> *const c_char;
pub type ServerInit = unsafe extern "C" fn(*mut Module, *const Info, usize) -> Status;
pub type RegisterNspace = unsafe extern "C" fn(
    &Namespace,
    c_int,
    *const Info,
    usize,
    Option<OpCallback>,
    Opaque,
) -> Status;
pub type RegisterClient = unsafe extern "C" fn(
    &Proc,
    libc::uid_t,
    libc::gid_t,
    Opaque,
    Option<OpCallback>,
    Opaque,
) -> Status;
pub type StoreInternal = unsafe extern "C" fn(&Proc, &Key, &RawValue) -> Status;
pub type DmodexRequest = unsafe extern "C" fn(&Proc, DataCallback, Opaque) -> Status;
pub type NotifyEvent = unsafe extern "C" fn(
    Status,
    &Proc,
    u8,
    *const Info,
    usize,
    Option<OpCallback>,
    Opaque,
) -> Status;
