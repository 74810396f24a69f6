//! The leader's part in the store: the voters' disks, job output, pins and watches.

pub mod disk_health;
pub mod disk_space;
pub mod key_watch;
pub mod maintenance;
pub mod output;
pub mod pins;
pub mod version_queries;
