//! The health of this node's disks and, if the node is a replica, their free space.

use banyan_store::blob_store::{BlobRequest, DiskSpace, StorageHealth};

use super::blobs::Blobs;

/// The disk is measured on each tick, and after this many bytes of new blobs.
const MEASURE_EVERY_BYTES: u64 = 1 << 20;

/// The health of this node's log file and blob store, and the free space on their disk.
#[derive(Default)]
pub struct LocalDisks {
    pub log: StorageHealth,
    pub blobs: StorageHealth,
    /// The log's applied index when the measurement under way was asked for.
    requested_at_index: Option<u64>,
    /// [`Blobs::stored_bytes`] when the last measurement was asked for.
    stored_bytes: u64,
    /// The last measurement, and the last entry whose bytes it reflects.
    pub reading: Option<(DiskSpace, u64)>,
}

impl LocalDisks {
    pub fn worst_health(&self) -> StorageHealth {
        self.log.clone().max(self.blobs.clone())
    }

    pub fn is_measurement_due(&self, blobs: &Blobs) -> bool {
        blobs.stored_bytes >= self.stored_bytes + MEASURE_EVERY_BYTES
    }

    /// Does nothing while a measurement is under way.
    pub fn measure(&mut self, blobs: &mut Blobs, applied: u64) {
        if self.requested_at_index.is_none() {
            (self.requested_at_index, self.stored_bytes) = (Some(applied), blobs.stored_bytes);
            blobs.enqueue(BlobRequest::MeasureSpace);
        }
    }

    pub fn is_measuring(&self) -> bool {
        self.requested_at_index.is_some()
    }

    pub fn handle_measurement(&mut self, disk_space: DiskSpace) {
        self.reading = Some(disk_space).zip(self.requested_at_index.take());
    }

    /// Whether the free space is below [`DiskSpace::margin`].
    pub fn is_low(&self) -> bool {
        matches!(self.reading, Some((space, _)) if space.free < space.margin())
    }
}
