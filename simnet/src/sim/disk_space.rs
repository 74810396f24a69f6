//! Sets the size of disks, and reports how much machines and users have stored.

use banyan_api::message::{Query, Response};
use banyan_api::quota::StorageUsage;

use super::Sim;
use crate::client::unpack;
use crate::{Node, SimResult, Uid};

impl Sim {
    /// Sets the size of the machine's disk. Only blobs count as used space. The size affects only the free
    /// space that the agent sees: a write beyond it still succeeds.
    pub fn set_disk_size(&mut self, node: Node, bytes: u64) {
        self.log(format_args!("the disk of n{node} has {bytes} bytes"));
        self.machines[node].disk.blob_storage.size = Some(bytes);
    }

    /// How many bytes of blobs the machine's disk holds.
    pub fn disk_usage(&self, node: Node) -> u64 {
        self.machines[node].disk.blob_storage.used_bytes()
    }

    /// The storage that counts toward the user's quotas.
    pub fn storage_usage(&mut self, user: Uid) -> SimResult<StorageUsage> {
        let response = self.as_user(user, |sim| sim.query(Query::Quotas))?;
        Ok(unpack!(response, Quotas)[0].used)
    }
}
