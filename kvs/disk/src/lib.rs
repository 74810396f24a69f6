//! The files of a replica: the [`LogFile`], the [`BlobFiles`], and the [`DiskReserve`] that lets both keep
//! working when the disk is full.

mod blobs;
mod log_file;
mod reserve;

pub use blobs::{BlobFiles, is_catching_panics};
pub use log_file::{Error, LogFile};
pub use reserve::{DiskReserve, is_out_of_space};
