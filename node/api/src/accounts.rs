//! The request that edits accounts and QOS. The edits themselves, and the listings, are types of
//! `banyan-sched`: see [`AccountEdit`] and [`AssociationInfo`](banyan_sched::AssociationInfo).

use banyan_sched::AccountEdit;
use serde::{Deserialize, Serialize};

/// The most calls over which one list of edits can be spread.
pub const MAX_EDIT_PARTS: u32 = 32;

/// A list of edits, or a part of one. A list takes effect as a whole, or not at all.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct AccountChange {
    /// The edits.
    pub edits: Vec<AccountEdit>,
    /// Set if the list is too long for one call. Only an operator may send such a list. The instance keeps the
    /// parts of one list until the last arrives, so of two lists that are sent at once, the earlier fails.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub part: Option<EditPart>,
}

/// Says which part of a long list of edits a call has.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct EditPart {
    /// A random number that all parts of the list have.
    pub list: u64,
    /// The part's number, from 0.
    pub number: u32,
    /// Whether the list is now complete.
    pub is_last: bool,
}
