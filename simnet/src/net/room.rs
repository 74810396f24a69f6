//! Small disks, and what users have stored on them.

use banyan_api::message::{Query, Request, Response};
use banyan_api::quota::Footprint;

use super::Net;
use crate::client::unpack;
use crate::{Node, Uid, Verdict};

impl Net {
    /// Gives the machine a disk of this size. Only its blobs count toward that, and nothing stops them.
    pub fn set_disk_size(&mut self, node: Node, bytes: u64) {
        self.note(format_args!("the disk of n{node} has {bytes} bytes"));
        self.machines[node].disk.shelf.size = Some(bytes);
    }

    /// How many bytes of blobs the machine's disk holds.
    pub fn disk_use(&self, node: Node) -> u64 {
        self.machines[node].disk.shelf.used()
    }

    /// What counts toward the user's quotas.
    pub fn footprint(&mut self, user: Uid) -> Verdict<Footprint> {
        let response = self.as_user(user, |net| net.call(Request::Query(Query::Accounts)))?;
        Ok(unpack!(response, Accounts)[0].used)
    }
}
