//! Checks a user's updates against that user's quotas, and records how much of each quota is used.

use super::keys::{blob_bytes, index_bytes_of};
use super::user_pins::UserPins;
use super::{PreparedOp, Store, apply_prepared};
use crate::{OverQuota, PinId, Quota, RestrictedUser, Usage};

/// A chunk of an upload counts as at least this many bytes, which bounds the memory that tiny chunks take.
const MIN_CHUNK_BYTES: u64 = 64 << 10;

impl Store {
    /// How much of each quota a user is using now.
    pub fn usage_of(&self, uid: u32) -> Usage {
        let (mut usage, user_pins) = (self.keys.usage_of(uid), self.user_pins.get(uid));
        usage.value_bytes += user_pins.map_or(0, UserPins::pinned_bytes);
        usage.pins = user_pins.map_or(0, |user_pins| user_pins.pins.len() as u64);
        usage
    }

    /// Whether `pin` belongs to a restricted user other than `user`. Always false if `user` is `None`, which
    /// stands for the administrator.
    pub(super) fn is_other_users_pin(&self, user: Option<RestrictedUser>, pin: PinId) -> bool {
        let owner = self.user_pins.owner_of(pin);
        user.zip(owner)
            .is_some_and(|(user, owner)| user.uid != owner)
    }

    pub(super) fn check_pin_quota(&self, user: RestrictedUser) -> Result<(), OverQuota> {
        let user_pins = self.user_pins.get(user.uid);
        let used = user_pins.map_or(0, |user_pins| user_pins.pins.len() as u64);
        user.check_quota(Quota::Pins, used, used + 1)
    }

    pub(super) fn charge_chunk(
        &mut self,
        user: RestrictedUser,
        upload: PinId,
        length: usize,
    ) -> Result<(), OverQuota> {
        let used = self.usage_of(user.uid).value_bytes;
        let bytes = MIN_CHUNK_BYTES.max(length as u64);
        // A refusal ends the upload, which frees its earlier chunks. So the error reports their size as part
        // of what the upload needs, and not as part of what the user already uses.
        let checked = user.check_quota(Quota::ValueBytes, used, used + bytes);
        checked.map_err(|over| OverQuota {
            used: used - self.user_pins.uploaded_bytes(upload),
            ..over
        })?;
        self.user_pins.record_upload(upload, bytes);
        Ok(())
    }

    /// Checks that the user stays within the quotas after `ops` are applied and `uploads` are closed. Records
    /// the size of the values that `ops` remove, as the user's pins may still keep those. The caller must
    /// apply the operations unless this fails.
    pub(super) fn charge_ops(
        &mut self,
        user: RestrictedUser,
        ops: &[PreparedOp],
        uploads: &[PinId],
    ) -> Result<(), OverQuota> {
        let (RestrictedUser { uid, limits, .. }, mut added) = (user, Usage::default());
        for op in ops {
            if let PreparedOp::Set(key, Some(value)) = op {
                added.key_bytes += index_bytes_of(key, value);
                added.value_bytes += blob_bytes(value);
            }
        }
        let (before, user_pins) = (self.keys.usage_of(uid), self.user_pins.get(uid));
        let fits_anyway = before.key_bytes + added.key_bytes <= limits.key_bytes
            && before.value_bytes + added.value_bytes <= limits.value_bytes;
        if fits_anyway && user_pins.is_none() {
            return Ok(());
        }
        let mut keys = self.keys.clone();
        apply_prepared(&mut keys, ops.to_vec(), |_, _| {});
        let after = keys.usage_of(uid);
        user.check_quota(Quota::KeyBytes, before.key_bytes, after.key_bytes)?;
        let removed = (before.value_bytes + added.value_bytes).saturating_sub(after.value_bytes);
        if added.value_bytes > 0 {
            let mut pins_after = user_pins.cloned().unwrap_or_default();
            pins_after.removed_bytes += removed;
            for pin in uploads {
                pins_after.pins.remove(pin);
            }
            let wanted = after.value_bytes + pins_after.pinned_bytes();
            user.check_quota(Quota::ValueBytes, self.usage_of(uid).value_bytes, wanted)?;
        }
        self.user_pins.record_removal(uid, removed);
        Ok(())
    }
}
