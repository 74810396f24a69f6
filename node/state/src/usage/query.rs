//! Reads a report in pages, each of which takes the leader a few milliseconds.
//!
//! Usage moves from the running jobs to the open rows, and from there to a new blob. So the blobs are read
//! first. The last page has the open rows and the running jobs, of a state in which no blob is left to read.
//! If that is too much for one page, the further pages divide it by the report's own rows.

use banyan_api::message::{Error, ErrorKind};
use banyan_api::usage::{
    Hours, RowKey, UsageCursor, UsageKey, UsagePage, UsageRequest, UsageSubject, UsageTable,
    UsageTotals,
};
use banyan_sched::{Charge, Stamp};
use banyan_store::Lookup;
use bytes::Bytes;

use super::span::{self, Span};
use super::{MachineLevels, SealedRows, UsageArchive};
use crate::pages::PAGE_BYTES;
use crate::vectors::iter_from;
use crate::{BlobReadError, BlobResult, Fetch};

/// The most blobs that one page adds up.
const BLOBS_PER_PAGE: usize = 12;
/// This many blobs are fetched at once, so that those of the next page arrive meanwhile.
const BLOBS_FETCHED_AHEAD: usize = 2 * BLOBS_PER_PAGE;

impl UsageArchive {
    /// One page of a report. `running` and `levels` give what has not been recorded yet.
    pub fn page(
        &self,
        request: &UsageRequest,
        from: &UsageCursor,
        now: Stamp,
        running: impl Iterator<Item = Charge>,
        levels: impl FnOnce() -> MachineLevels,
        fetch: Fetch,
    ) -> BlobResult<UsagePage> {
        let first = from.blob.min(self.sealed.len() as u64);
        let unread = (first..).zip(iter_from(&self.sealed, first as usize));
        let unread = unread.filter(|(_, sealed)| sealed.hours.overlap(request.period).is_some());
        let unread = Vec::from_iter(unread.take(BLOBS_FETCHED_AHEAD));
        if from.after.is_none() && !unread.is_empty() {
            return page_of_blobs(request, &unread, fetch);
        } else if unread.len() > BLOBS_PER_PAGE {
            let message = "too much usage has been recorded since this report began; ask again";
            return Err(Error::new(ErrorKind::Behind, message).into());
        }
        let (mut table, mut lost) = (UsageTable::default(), Vec::new());
        for (_, sealed) in unread {
            lost.extend(add_blob(&mut table, request, sealed, fetch(sealed.hash))?);
        }
        let mut add = |key: RowKey<&str>, totals: UsageTotals| {
            if let Some((key, totals)) = request.select(key, totals) {
                table.add(key, totals);
            }
        };
        let mut keys = self.keys.clone();
        for charge in running.filter(|charge| Span::of(charge).touches(request.period)) {
            let jobs = match request.subject {
                UsageSubject::Jobs(grouping) => keys.reported_key_of(&charge, now.uptime, grouping),
                UsageSubject::Machine => UsageKey::default(),
            };
            span::charge_rows(&charge, jobs, &mut |key, totals| add(*key, totals));
        }
        let mut add = |key: &RowKey, totals| add(key.map(String::as_str), totals);
        for (key, totals) in &self.open.rows {
            add(key, *totals);
        }
        if request.subject == UsageSubject::Machine
            && let Some(mut clock) = self.clock.clone()
        {
            clock.advance(now, levels(), &mut add);
            clock.outage_rows(&mut add);
        }
        Ok(page_of_rest(&table, from, Hours::covering(lost)))
    }
}

/// Adds up the first of the `unread` blobs, each of which comes with its number. The page ends at a blob that
/// has not arrived, so a report advances even if the cache cannot hold all that is asked of it.
fn page_of_blobs(
    request: &UsageRequest,
    unread: &[(u64, &SealedRows)],
    fetch: Fetch,
) -> BlobResult<UsagePage> {
    let lookups = Vec::from_iter(unread.iter().map(|(_, sealed)| fetch(sealed.hash)));
    let (mut table, mut next, mut lost) = (UsageTable::default(), None, Vec::new());
    for (&(number, sealed), lookup) in unread.iter().zip(lookups).take(BLOBS_PER_PAGE) {
        let must_end = matches!(lookup, Lookup::Pending) || table.encoded_size() >= PAGE_BYTES;
        if must_end && next.is_some() {
            break;
        }
        lost.extend(add_blob(&mut table, request, sealed, lookup)?);
        next = Some(UsageCursor {
            blob: number + 1,
            after: None,
        });
    }
    let (table, lost) = (table.encode(), Hours::covering(lost));
    Ok(UsagePage { table, next, lost })
}

/// If the blob is lost, this adds nothing, and returns the hours of the report that the blob had rows for.
fn add_blob(
    table: &mut UsageTable,
    request: &UsageRequest,
    sealed: &SealedRows,
    lookup: Lookup<Bytes>,
) -> BlobResult<Option<Hours>> {
    if matches!(lookup, Lookup::Lost(_)) {
        return Ok(sealed.hours.overlap(request.period));
    }
    let bytes = BlobReadError::check_lookup(lookup)?;
    let added = table.add_selected(&bytes, |key, totals| request.select(key, totals));
    added.map_err(|_| Error::gone(sealed.hash))?;
    Ok(None)
}

/// The rows of `rest` that follow the cursor, as far as they fit in a page.
fn page_of_rest(rest: &UsageTable, from: &UsageCursor, lost: Option<Hours>) -> UsagePage {
    let after = from.after.as_deref().map(|key| key.map(String::as_str));
    let mut rows = Vec::from_iter(rest.rows().filter(|&(key, _)| Some(key) > after));
    rows.sort_unstable_by_key(|&(key, _)| key);
    let (mut table, mut next) = (UsageTable::default(), None);
    for (key, totals) in rows {
        table.add(key, totals);
        if table.encoded_size() >= PAGE_BYTES {
            let after = Some(Box::new(key.map(|&text| text.to_owned())));
            let blob = from.blob;
            next = Some(UsageCursor { blob, after });
            break;
        }
    }
    let table = table.encode();
    UsagePage { table, next, lost }
}
