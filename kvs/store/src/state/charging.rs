//! Holding a tenant's updates to its quotas.

use super::accounts::Account;
use super::keys::{blob_bytes, weight_of};
use super::{Step, Store, take_steps};
use crate::{OverQuota, PinId, Quota, Tenant, Usage};

/// A chunk of an upload counts as at least this much, which bounds the memory for tiny ones.
const MIN_CHUNK_BYTES: u64 = 64 << 10;

impl Store {
    /// What a user has now.
    pub fn usage_of(&self, uid: u32) -> Usage {
        let (mut usage, account) = (self.keys.usage_of(uid), self.accounts.get(uid));
        usage.value_bytes += account.map_or(0, Account::pinned_bytes);
        usage.pins = account.map_or(0, |account| account.pins.len() as u64);
        usage
    }

    /// Whether the pin is another tenant's.
    pub(super) fn is_foreign(&self, tenant: Option<Tenant>, pin: PinId) -> bool {
        (tenant.zip(self.accounts.owner_of(pin))).is_some_and(|(tenant, owner)| tenant.uid != owner)
    }

    pub(super) fn check_pins(&self, tenant: Tenant) -> Result<(), OverQuota> {
        let account = self.accounts.get(tenant.uid);
        let used = account.map_or(0, |account| account.pins.len() as u64);
        tenant.check(Quota::Pins, used, used + 1)
    }

    pub(super) fn charge_chunk(
        &mut self,
        tenant: Tenant,
        upload: PinId,
        length: usize,
    ) -> Result<(), OverQuota> {
        let used = self.usage_of(tenant.uid).value_bytes;
        let bytes = MIN_CHUNK_BYTES.max(length as u64);
        // A refusal ends the upload, so its earlier chunks are part of what it needs.
        (tenant.check(Quota::ValueBytes, used, used + bytes)).map_err(|over| OverQuota {
            used: used - self.accounts.uploaded(upload),
            ..over
        })?;
        self.accounts.note_upload(upload, bytes);
        Ok(())
    }

    /// For `steps` that will be taken unless this fails, and that use up `uploads`.
    pub(super) fn charge_steps(
        &mut self,
        tenant: Tenant,
        steps: &[Step],
        uploads: &[PinId],
    ) -> Result<(), OverQuota> {
        let (Tenant { uid, limits, .. }, mut added) = (tenant, Usage::default());
        for step in steps {
            if let Step::Set(key, Some(value)) = step {
                added.key_bytes += weight_of(key, value);
                added.value_bytes += blob_bytes(value);
            }
        }
        let (before, account) = (self.keys.usage_of(uid), self.accounts.get(uid));
        let fits_anyway = before.key_bytes + added.key_bytes <= limits.key_bytes
            && before.value_bytes + added.value_bytes <= limits.value_bytes;
        if fits_anyway && account.is_none() {
            return Ok(());
        }
        let mut keys = self.keys.clone();
        take_steps(&mut keys, steps.to_vec(), |_, _| {});
        let after = keys.usage_of(uid);
        tenant.check(Quota::KeyBytes, before.key_bytes, after.key_bytes)?;
        let removed = (before.value_bytes + added.value_bytes).saturating_sub(after.value_bytes);
        if added.value_bytes > 0 {
            let mut account = account.cloned().unwrap_or_default();
            account.removed_bytes += removed;
            uploads.iter().for_each(|pin| _ = account.pins.remove(pin));
            let wanted = after.value_bytes + account.pinned_bytes();
            tenant.check(Quota::ValueBytes, self.usage_of(uid).value_bytes, wanted)?;
        }
        self.accounts.note_removal(uid, removed);
        Ok(())
    }
}
