//! What one user may keep in the store.

use std::fmt;

use serde::{Deserialize, Serialize};

/// What a user's keys begin with.
pub fn home_of(uid: u32) -> String {
    format!("user/{uid}/")
}

/// The user in whose home `key` lies.
pub(crate) fn owner_of(key: &str) -> Option<u32> {
    key.strip_prefix("user/")?.split_once('/')?.0.parse().ok()
}

/// What a user has in the store, or may have.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    /// The keys, counted as for [`MAX_INDEX_BYTES`](crate::MAX_INDEX_BYTES).
    pub key_bytes: u64,
    /// The values that lie in blobs, with uploads and the removed values that pins keep.
    pub value_bytes: u64,
    /// The open pins.
    pub pins: u64,
}

/// A user other than the administrator.
#[derive(Clone, Copy, Debug)]
pub struct Tenant {
    /// Who it is. Its updates name only keys in its [home](home_of).
    pub uid: u32,
    /// Its quotas.
    pub limits: Usage,
    /// Where its new blobs go: see [`Hash`](crate::Hash).
    pub namespace: u32,
}

/// One of a user's limits. It displays as the name of its setting.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Quota {
    /// See [`Usage::key_bytes`].
    KeyBytes,
    /// See [`Usage::value_bytes`].
    ValueBytes,
    /// See [`Usage::pins`].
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
    /// Which.
    pub quota: Quota,
    /// Its value.
    pub limit: u64,
    /// The use before the update.
    pub used: u64,
    /// The use after it.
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

impl Tenant {
    /// A user who is past a quota may still do what uses no more.
    pub(crate) fn check(&self, quota: Quota, used: u64, wanted: u64) -> Result<(), OverQuota> {
        let limit = match quota {
            Quota::KeyBytes => self.limits.key_bytes,
            Quota::ValueBytes => self.limits.value_bytes,
            Quota::Pins => self.limits.pins,
        };
        match wanted > limit.max(used) {
            true => Err(OverQuota {
                quota,
                limit,
                used,
                wanted,
            }),
            false => Ok(()),
        }
    }
}
