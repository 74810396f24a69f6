//! Reads and sets the hardware threads that a process may run on. The `CpuSet` of `nix` is not used, as it
//! ends at 1,024 CPUs.

#![allow(unsafe_code)]

use std::ffi::c_ulong;

use banyan_sched::MAX_CPUS;
use nix::errno::Errno;
use syscalls::{Sysno, syscall};

const BITS: u32 = c_ulong::BITS;

/// A set of hardware threads, as the bit mask that the kernel takes.
pub struct Affinity(Vec<c_ulong>);

impl Affinity {
    pub fn of(cpus: &[u32]) -> Self {
        let mut words = vec![0; cpus.iter().max().map_or(0, |last| last / BITS + 1) as usize];
        for cpu in cpus {
            words[(cpu / BITS) as usize] |= 1 << (cpu % BITS);
        }
        Self(words)
    }

    /// The hardware threads that the calling thread may run on, in ascending order.
    pub fn current_cpus() -> nix::Result<Vec<u32>> {
        let mut words: Vec<c_ulong> = vec![0; (MAX_CPUS / BITS) as usize];
        // SAFETY: the pointer and length are those of `words`.
        Errno::result(unsafe {
            libc::sched_getaffinity(0, size_of_val(&words[..]), words.as_mut_ptr().cast())
        })?;
        let is_set = |cpu: &u32| words[(cpu / BITS) as usize] >> (cpu % BITS) & 1 == 1;
        Ok((0..MAX_CPUS).filter(is_set).collect())
    }

    /// Binds the calling thread, without touching the heap or `errno`. The affinity stays as it is if the
    /// set has no CPU that the thread may use, as when a CPU has gone offline.
    pub fn apply(&self) {
        if !self.0.is_empty() {
            // SAFETY: the pointer and length are those of `self.0`.
            let _ = unsafe {
                syscall!(
                    Sysno::sched_setaffinity,
                    0,
                    size_of_val(&self.0[..]),
                    self.0.as_ptr()
                )
            };
        }
    }
}
