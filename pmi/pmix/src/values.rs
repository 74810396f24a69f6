//! Converts between Rust's values and those of libpmix.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char};
use std::slice;

use bstr::BString;

use crate::abi::{self, DataArray, Info, Key, Proc, RawValue, Texts};

/// The value of an attribute.
pub enum Value {
    Flag(bool),
    Short(u16),
    Number(u32),
    Rank(u32),
    Size(usize),
    Text(Vec<u8>),
    Bytes(Vec<u8>),
    /// Bytes that the library may take for its own, and free.
    GivenBytes(Vec<u8>),
    Proc(Box<Proc>),
    Procs(Vec<Proc>),
}

impl Value {
    pub fn text(text: impl Into<Vec<u8>>) -> Self {
        Self::Text(text.into())
    }
}

/// An array of `pmix_info_t`, with the memory that it points into.
#[derive(Default)]
pub struct Infos {
    pub infos: Vec<Info>,
    values: Vec<Value>,
    #[expect(clippy::vec_box, reason = "`infos` points to each")]
    arrays: Vec<Box<DataArray>>,
}

/// The first word of a union whose member has these bytes.
fn word(bytes: &[u8]) -> usize {
    let mut word = [0; size_of::<usize>()];
    word[..bytes.len()].copy_from_slice(bytes);
    usize::from_ne_bytes(word)
}

impl Infos {
    pub fn new<'a>(attributes: impl IntoIterator<Item = (&'a str, Value)>) -> Self {
        let mut list = Self::default();
        for (key, value) in attributes {
            let (key, value) = (Key::new(key), list.keep(value));
            list.infos.push(Info {
                key,
                flags: 0,
                value,
            });
        }
        list
    }

    /// The value in the library's form, which is valid for as long as `self` lives.
    pub fn keep(&mut self, mut value: Value) -> RawValue {
        let (kind, first, second) = match &mut value {
            Value::Flag(flag) => (abi::BOOL, word(&[(*flag).into()]), 0),
            Value::Short(number) => (abi::UINT16, word(&number.to_ne_bytes()), 0),
            Value::Number(number) => (abi::UINT32, word(&number.to_ne_bytes()), 0),
            Value::Rank(rank) => (abi::PROC_RANK, word(&rank.to_ne_bytes()), 0),
            Value::Size(size) => (abi::SIZE, *size, 0),
            Value::Text(text) => {
                text.push(0);
                (abi::STRING, text.as_ptr() as usize, 0)
            }
            Value::Bytes(bytes) => (abi::BYTE_OBJECT, bytes.as_ptr() as usize, bytes.len()),
            Value::GivenBytes(bytes) => {
                let bytes = std::mem::take(bytes);
                // SAFETY: the copy has room for the bytes.
                let copy = unsafe {
                    let copy = libc::malloc(bytes.len()).cast::<u8>();
                    assert!(!copy.is_null(), "out of memory");
                    copy.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
                    copy
                };
                (abi::BYTE_OBJECT, copy as usize, bytes.len())
            }
            Value::Proc(proc) => (abi::PROC, &raw const **proc as usize, 0),
            Value::Procs(procs) => {
                let array = self.arrays.push_mut(Box::new(DataArray {
                    kind: abi::PROC,
                    size: procs.len(),
                    array: procs.as_ptr().cast(),
                }));
                (abi::DATA_ARRAY, &raw const **array as usize, 0)
            }
        };
        self.values.push(value);
        let data = [first, second, 0];
        RawValue { kind, data }
    }
}

impl Drop for Infos {
    fn drop(&mut self) {
        for (info, value) in self.infos.iter().zip(&self.values) {
            if let Value::GivenBytes(_) = value {
                // SAFETY: the pointer is from `malloc`, or else the library has taken the bytes and left null.
                unsafe { libc::free(info.value.data[0] as *mut _) };
            }
        }
    }
}

/// The value of the attribute `key`.
pub fn find<'a>(infos: &'a [Info], key: &str) -> Option<&'a RawValue> {
    let found = infos
        .iter()
        .find(|info| info.key.as_bytes() == key.as_bytes());
    found.map(|info| &info.value)
}

impl RawValue {
    /// The value, if it is a flag or a small number that is not negative.
    pub fn number(&self) -> Option<u64> {
        let bytes = self.data[0].to_ne_bytes();
        match self.kind {
            abi::BOOL | abi::PERSIST => Some(bytes[0].into()),
            abi::INT | abi::UINT32 => i32::from_ne_bytes(*bytes.first_chunk()?).try_into().ok(),
            _ => None,
        }
    }

    /// The value, if it is a string or bytes.
    ///
    /// # Safety
    ///
    /// The value must come from the library, and still be valid.
    pub unsafe fn bytes(&self) -> Option<BString> {
        // SAFETY: the caller guarantees that the union has the member which `kind` names.
        unsafe {
            match self.kind {
                abi::STRING => text(self.data[0] as *const c_char),
                abi::BYTE_OBJECT => Some(items(self.data[0] as *const u8, self.data[1]).into()),
                _ => None,
            }
        }
    }
}

/// # Safety
///
/// `start` must be null, or point to `length` items that outlive the result.
pub unsafe fn items<'a, T>(start: *const T, length: usize) -> &'a [T] {
    match start.is_null() {
        true => &[],
        // SAFETY: the caller guarantees that a non-null `start` points to `length` live items.
        false => unsafe { slice::from_raw_parts(start, length) },
    }
}

/// # Safety
///
/// `start` must be null, or point to a C string.
pub unsafe fn text(start: *const c_char) -> Option<BString> {
    // SAFETY: the caller guarantees that a non-null `start` is a C string.
    (!start.is_null()).then(|| unsafe { CStr::from_ptr(start) }.to_bytes().into())
}

/// # Safety
///
/// `list` must be null, or point to C strings that a null pointer follows.
pub unsafe fn texts(list: Texts) -> Vec<BString> {
    let indices = (0..).take_while(|_| !list.is_null());
    // SAFETY: the caller guarantees every pointer up to the null one, at which this stops.
    indices
        .map_while(|index| unsafe { text(*list.add(index)) })
        .collect()
}
