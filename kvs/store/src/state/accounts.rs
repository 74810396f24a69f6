//! Users' pins, and the bytes that those keep on the disks beside the users' keys.

use imbl::OrdMap;
use serde::{Deserialize, Serialize};

use crate::PinId;

/// What one pin counts toward its user's values.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) enum Charge {
    Upload {
        bytes: u64,
        namespace: u32,
    },
    /// It keeps `bytes` of values, which count once they may have left the user's keys.
    Read {
        bytes: u64,
        /// [`Account::removed_bytes`] when it was opened.
        removed_before: u64,
    },
}

/// A user who has pins.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Account {
    pub pins: OrdMap<PinId, Charge>,
    /// The bytes of values that the user has removed or replaced since the account was opened.
    pub removed_bytes: u64,
}

impl Account {
    /// No less than what its pins keep and its keys do not. Many readers of a value count once.
    pub fn pinned_bytes(&self) -> u64 {
        let (mut uploaded, mut kept, mut removed) = (0, 0, 0);
        for &charge in self.pins.values() {
            match charge {
                Charge::Upload { bytes, .. } => uploaded += bytes,
                Charge::Read {
                    bytes,
                    removed_before,
                } => {
                    let since = self.removed_bytes - removed_before;
                    kept += bytes.min(since);
                    removed = since.max(removed);
                }
            }
        }
        uploaded + kept.min(removed)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Accounts {
    by_user: OrdMap<u32, Account>,
    owners: OrdMap<PinId, u32>,
}

impl Accounts {
    pub fn is_empty(&self) -> bool {
        self.owners.is_empty()
    }

    /// Of all users.
    pub fn pin_count(&self) -> usize {
        self.owners.len()
    }

    pub fn get(&self, uid: u32) -> Option<&Account> {
        self.by_user.get(&uid)
    }

    /// What the chunks of an upload have counted for so far.
    pub fn uploaded(&self, pin: PinId) -> u64 {
        let account = self.owner_of(pin).and_then(|uid| self.get(uid));
        match account.and_then(|account| account.pins.get(&pin)) {
            Some(&Charge::Upload { bytes, .. }) => bytes,
            Some(Charge::Read { .. }) | None => 0,
        }
    }

    pub fn owner_of(&self, pin: PinId) -> Option<u32> {
        self.owners.get(&pin).copied()
    }

    /// That of an upload's chunks.
    pub fn namespace_of(&self, pin: PinId) -> u32 {
        match self.charge_of(pin) {
            Some(Charge::Upload { namespace, .. }) => namespace,
            _ => 0,
        }
    }

    pub fn open(&mut self, uid: u32, pin: PinId, charge: impl FnOnce(&Account) -> Charge) {
        let account = self.by_user.entry(uid).or_default();
        account.pins.insert(pin, charge(account));
        self.owners.insert(pin, uid);
    }

    pub fn close(&mut self, pin: PinId) {
        if let Some(uid) = self.owners.remove(&pin)
            && let Some(account) = self.by_user.get_mut(&uid)
        {
            account.pins.remove(&pin);
            if account.pins.is_empty() {
                self.by_user.remove(&uid);
            }
        }
    }

    pub fn note_upload(&mut self, pin: PinId, more: u64) {
        if let Some(uid) = self.owner_of(pin)
            && let Some(account) = self.by_user.get_mut(&uid)
            && let Some(Charge::Upload { bytes, .. }) = account.pins.get_mut(&pin)
        {
            *bytes += more;
        }
    }

    pub fn note_removal(&mut self, uid: u32, bytes: u64) {
        if let Some(account) = self.by_user.get_mut(&uid) {
            account.removed_bytes += bytes;
        }
    }

    fn charge_of(&self, pin: PinId) -> Option<Charge> {
        self.get(self.owner_of(pin)?)?.pins.get(&pin).copied()
    }
}
