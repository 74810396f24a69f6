//! Quotas: how much one user may keep in the store.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The prefix of all of a user's keys.
pub fn user_prefix(uid: u32) -> String {
    format!("user/{uid}/")
}

/// The user whose prefix `key` has, if any.
pub(crate) fn owner_of(key: &str) -> Option<u32> {
    key.strip_prefix("user/")?.split_once('/')?.0.parse().ok()
}

/// How much a user has in the store. The same type gives a user's limits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    /// The size of the keys, counted as for [`MAX_INDEX_BYTES`](crate::MAX_INDEX_BYTES).
    pub key_bytes: u64,
    /// The size of the values that are stored in blobs, including unfinished uploads, and removed values that
    /// are still pinned.
    pub value_bytes: u64,
    /// The number of open pins.
    pub pins: u64,
}

/// A user other than the administrator.
#[derive(Clone, Copy, Debug)]
pub struct RestrictedUser {
    /// The user's uid. The user's updates name only keys that begin with its [`user_prefix`].
    pub uid: u32,
    /// The user's quotas.
    pub limits: Usage,
    /// The number that is mixed into the names of the user's new blobs, as [`Hash`](crate::Hash) explains.
    pub namespace: u32,
}

/// One of a user's limits. It displays as the name of its setting.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Quota {
    /// The limit on the size of the keys, [`Usage::key_bytes`].
    KeyBytes,
    /// The limit on the size of the values in blobs, [`Usage::value_bytes`].
    ValueBytes,
    /// The limit on the number of open pins, [`Usage::pins`].
    Pins,
}

impl fmt::Display for Quota {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::KeyBytes => "max_user_key_bytes",
            Self::ValueBytes => "max_user_value_bytes",
            Self::Pins => "max_user_pins",
        })
    }
}

/// An update would take its user past a quota.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
#[error(
    "the quota {quota} is {limit}, you use {used}, and this needs at least {} more; {}",
    .wanted - .used,
    self.remedy()
)]
pub struct OverQuota {
    /// The quota that would be exceeded.
    pub quota: Quota,
    /// The value of that quota.
    pub limit: u64,
    /// The usage before the update.
    pub used: u64,
    /// The usage that the update would lead to.
    pub wanted: u64,
}

impl OverQuota {
    fn remedy(&self) -> &'static str {
        match self.quota {
            Quota::KeyBytes | Quota::ValueBytes => "remove some keys with `banyan kvs rm`",
            Quota::Pins => "let some of your large reads and writes end first",
        }
    }
}

impl RestrictedUser {
    /// Refuses a change from `used` to `wanted` if `wanted > max(limit, used)`. So a user who is already over
    /// a quota may still make updates that do not increase the usage.
    pub(crate) fn check_quota(
        &self,
        quota: Quota,
        used: u64,
        wanted: u64,
    ) -> Result<(), OverQuota> {
        let limit = match quota {
            Quota::KeyBytes => self.limits.key_bytes,
            Quota::ValueBytes => self.limits.value_bytes,
            Quota::Pins => self.limits.pins,
        };
        if wanted <= limit.max(used) {
            return Ok(());
        }
        Err(OverQuota {
            quota,
            limit,
            used,
            wanted,
        })
    }
}
