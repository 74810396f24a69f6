//! Lists and edits accounts and QOS.

use std::collections::BTreeMap;

use banyan_base::cbor;
use banyan_sched::{AccountEdit, AssociationInfo, EditRefusal, QosInfo};

use super::{Client, Error};
use crate::accounts::{AccountChange, EditPart, MAX_EDIT_PARTS};
use crate::message::MAX_CALL_BYTES;

/// A call takes no further edit once it has this many bytes.
const PART_BYTES: usize = MAX_CALL_BYTES * 7 / 8;
/// The root account and its member root have the ids below this.
const FIRST_ADDED_ID: u64 = 2;

impl Client {
    /// All accounts and members, in the order of the tree: each account, then its members, and then the
    /// accounts below it, both sorted by name.
    pub async fn associations(&mut self) -> Result<Vec<AssociationInfo>, Error> {
        let mut listed = self.associations_page(0).await?;
        while let Some(from) = listed.next {
            listed.append(self.associations_page(from).await?);
        }
        listed.items.sort_by_cached_key(|item| {
            let user = item.user.as_ref().map(|(name, _)| name.clone());
            std::cmp::Reverse((
                user.is_none(),
                item.account.clone(),
                user,
                item.partition.clone(),
            ))
        });
        let mut by_parent = BTreeMap::<_, Vec<_>>::new();
        for item in listed.items {
            by_parent.entry(item.parent).or_default().push(item);
        }
        let (mut open, mut ordered) = (by_parent.remove(&None).unwrap_or_default(), Vec::new());
        while let Some(item) = open.pop() {
            open.extend(by_parent.remove(&Some(item.id)).unwrap_or_default());
            ordered.push(item);
        }
        Ok(ordered)
    }

    /// Whether an account or a member has been added, so that jobs need an account and limits hold.
    pub async fn has_accounts(&mut self) -> Result<bool, Error> {
        Ok(!self
            .associations_page(FIRST_ADDED_ID)
            .await?
            .items
            .is_empty())
    }

    /// All QOS, in the order in which they were added.
    pub async fn qos(&mut self) -> Result<Vec<QosInfo>, Error> {
        let mut listed = self.qos_page(0).await?;
        while let Some(from) = listed.next {
            listed.append(self.qos_page(from).await?);
        }
        Ok(listed.items)
    }

    /// Applies all of the edits, or none. The inner error names the first edit that cannot be applied. If the
    /// caller may not make an edit, the error is of the kind [`Denied`](crate::message::ErrorKind::Denied).
    pub async fn edit_accounts(
        &mut self,
        edits: Vec<AccountEdit>,
    ) -> Result<Result<(), EditRefusal>, Error> {
        let (mut parts, mut part, mut bytes) = (Vec::new(), Vec::new(), 0);
        for (index, edit) in edits.into_iter().enumerate() {
            if bytes >= PART_BYTES {
                parts.push(std::mem::take(&mut part));
                bytes = 0;
            }
            if parts.len() >= MAX_EDIT_PARTS as usize {
                return Ok(Err(EditRefusal {
                    index,
                    is_denied: false,
                    message: "there are too many changes to make at once".into(),
                }));
            }
            bytes += cbor::encoded_size(&edit);
            part.push(edit);
        }
        parts.push(part);
        let (count, list) = (parts.len() as u32, getrandom::u64()?);
        for (number, edits) in (0..).zip(parts) {
            let is_last = number + 1 == count;
            let part = (count > 1).then_some(EditPart {
                list,
                number,
                is_last,
            });
            if let Some(refusal) = self.change_accounts(AccountChange { edits, part }).await? {
                return Ok(Err(refusal));
            }
        }
        Ok(Ok(()))
    }
}
