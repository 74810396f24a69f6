//! Knowing how much room a holder's disk has.

use banyan_store::archive::{Room, Task};

use super::Blobs;

/// The disk is measured on each beat, and after this many bytes of new blobs.
const MEASURE_EVERY_BYTES: u64 = 1 << 20;

#[derive(Default)]
pub struct Gauge {
    /// The log's applied index when the measurement under way was asked for.
    asked: Option<u64>,
    /// [`Blobs::kept_bytes`] at that time.
    kept_bytes: u64,
    /// The last measurement, and the last entry whose bytes it reflects.
    pub reading: Option<(Room, u64)>,
}

impl Gauge {
    pub fn is_due(&self, blobs: &Blobs) -> bool {
        blobs.kept_bytes >= self.kept_bytes + MEASURE_EVERY_BYTES
    }

    /// Does nothing while a measurement is under way.
    pub fn measure(&mut self, blobs: &mut Blobs, applied: u64) {
        if self.asked.is_none() {
            (self.asked, self.kept_bytes) = (Some(applied), blobs.kept_bytes);
            blobs.ask(Task::Measure);
        }
    }

    pub fn is_measuring(&self) -> bool {
        self.asked.is_some()
    }

    pub fn handle_room(&mut self, room: Room) {
        self.reading = self.asked.take().map(|index| (room, index));
    }

    /// Whether the disk has less room than Banyan leaves free.
    pub fn is_short(&self) -> bool {
        (self.reading).is_some_and(|(room, _)| room.free < room.margin())
    }
}
