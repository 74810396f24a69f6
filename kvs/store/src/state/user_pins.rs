//! Tracks each user's pins, and the bytes that the pins keep on disk besides the user's current values.

use imbl::OrdMap;
use serde::{Deserialize, Serialize};

use crate::PinId;

/// What one pin counts toward its user's quota of value bytes.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) enum PinCharge {
    /// An upload. Its chunks count `bytes` so far, and their hashes are in `namespace`.
    Upload { bytes: u64, namespace: u32 },
    /// A *read pin*, which keeps `bytes` of existing values. It counts min(`bytes`, bytes of values that the
    /// user has removed or replaced since the pin was opened).
    Read {
        bytes: u64,
        /// The value of [`UserPins::removed_bytes`] when the pin was opened.
        removed_before: u64,
    },
}

/// The open pins of one user. This record is dropped when the last of them closes.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct UserPins {
    pub pins: OrdMap<PinId, PinCharge>,
    /// The bytes of values that the user has removed or replaced since this record was created.
    pub removed_bytes: u64,
}

impl UserPins {
    /// An upper bound on the bytes that the user's pins keep and the user's keys do not.
    ///
    /// Uploads count in full. A read pin counts min(its bytes, bytes removed since it opened). All read pins
    /// together count at most the bytes removed since the oldest of them was opened. So a removed value
    /// counts only once, however many pins keep it.
    pub fn pinned_bytes(&self) -> u64 {
        let (mut uploaded, mut kept, mut removed) = (0, 0, 0);
        for &charge in self.pins.values() {
            match charge {
                PinCharge::Upload { bytes, .. } => uploaded += bytes,
                PinCharge::Read {
                    bytes,
                    removed_before,
                } => {
                    let removed_since = self.removed_bytes - removed_before;
                    kept += bytes.min(removed_since);
                    removed = removed_since.max(removed);
                }
            }
        }
        uploaded + kept.min(removed)
    }
}

/// The pins of all restricted users. The administrator's pins are not listed.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct PinsByUser {
    by_user: OrdMap<u32, UserPins>,
    owners: OrdMap<PinId, u32>,
}

impl PinsByUser {
    pub fn is_empty(&self) -> bool {
        self.owners.is_empty()
    }

    /// The number of pins of all users together.
    pub fn pin_count(&self) -> usize {
        self.owners.len()
    }

    pub fn get(&self, uid: u32) -> Option<&UserPins> {
        self.by_user.get(&uid)
    }

    /// The bytes that have been charged so far for the chunks of an upload.
    pub fn uploaded_bytes(&self, pin: PinId) -> u64 {
        match self.charge_of(pin) {
            Some(PinCharge::Upload { bytes, .. }) => bytes,
            Some(PinCharge::Read { .. }) | None => 0,
        }
    }

    pub fn owner_of(&self, pin: PinId) -> Option<u32> {
        self.owners.get(&pin).copied()
    }

    /// The namespace of an upload's chunks. It is 0 for the administrator's uploads.
    pub fn namespace_of(&self, pin: PinId) -> u32 {
        match self.charge_of(pin) {
            Some(PinCharge::Upload { namespace, .. }) => namespace,
            _ => 0,
        }
    }

    pub fn open(&mut self, uid: u32, pin: PinId, charge: PinCharge) {
        let user_pins = self.by_user.entry(uid).or_default();
        user_pins.pins.insert(pin, charge);
        self.owners.insert(pin, uid);
    }

    pub fn close(&mut self, pin: PinId) {
        if let Some(uid) = self.owners.remove(&pin)
            && let Some(user_pins) = self.by_user.get_mut(&uid)
        {
            user_pins.pins.remove(&pin);
            if user_pins.pins.is_empty() {
                self.by_user.remove(&uid);
            }
        }
    }

    pub fn record_upload(&mut self, pin: PinId, added_bytes: u64) {
        if let Some(uid) = self.owner_of(pin)
            && let Some(user_pins) = self.by_user.get_mut(&uid)
            && let Some(PinCharge::Upload { bytes, .. }) = user_pins.pins.get_mut(&pin)
        {
            *bytes += added_bytes;
        }
    }

    pub fn record_removal(&mut self, uid: u32, bytes: u64) {
        if let Some(user_pins) = self.by_user.get_mut(&uid) {
            user_pins.removed_bytes += bytes;
        }
    }

    fn charge_of(&self, pin: PinId) -> Option<PinCharge> {
        self.get(self.owner_of(pin)?)?.pins.get(&pin).copied()
    }
}
