//! Measures how much memory a part of the state takes.

use banyan_base::cbor;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub fn resident_bytes() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let mut values = status
        .lines()
        .filter_map(|line| line.strip_prefix("RssAnon:"));
    let kib = values.next().unwrap().trim().trim_end_matches(" kB");
    kib.parse::<u64>().unwrap() << 10
}

/// The memory of a copy of `value`. The first copies use up what the allocator holds free.
pub fn bytes_of_a_copy<T: Serialize + DeserializeOwned>(value: &T) -> u64 {
    const MEASURED_COPIES: u64 = 4;
    let (encoded, before) = (cbor::encode(value), resident_bytes());
    let mut copies = Vec::<T>::new();
    while resident_bytes() <= before {
        copies.push(cbor::decode(&encoded).unwrap());
    }
    let start = resident_bytes();
    copies.extend((0..MEASURED_COPIES).map(|_| cbor::decode::<T>(&encoded).unwrap()));
    (resident_bytes() - start) / MEASURED_COPIES
}
