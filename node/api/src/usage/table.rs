//! [`UsageTable`], which adds up rows, and its encoding in blobs and pages.
//!
//! A report may read millions of rows, which CBOR would decode too slowly. So a table is a sequence of unsigned
//! LEB128 numbers: the number of texts, each text's length followed by its bytes, and then the rows. A row has
//! the numbers of [`key_numbers`] and of [`totals_numbers`]. The texts are numbered from 1, and 0 is the empty
//! text.

use banyan_sched::{PerResource, ResourceKind};
use bytes::Bytes;
use indexmap::map::Entry;
use indexmap::{IndexMap, IndexSet};
use rustc_hash::FxBuildHasher;

use super::{Hours, RowKey, RowKind, UsageKey, UsageTotals};

/// Bytes that are not an encoded [`UsageTable`].
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("a table of usage is malformed")]
pub struct MalformedTable;

/// A sum of rows, in which each key has one row. The rows keep the order in which they were first added.
#[derive(Debug, Default)]
pub struct UsageTable {
    /// The texts from number 1 on.
    texts: IndexSet<String>,
    /// Users choose texts, but not their numbers, so these keys can have a fast hash without a secret.
    rows: IndexMap<RowKey<u32>, UsageTotals, FxBuildHasher>,
    /// The encoded size of the texts and the rows.
    bytes: usize,
}

impl UsageTable {
    /// Adds one row.
    pub fn add(&mut self, key: RowKey<&str>, totals: UsageTotals) {
        let key = key.map(|text| self.number_of(text));
        self.add_numbered(key, totals);
    }

    /// Adds all the rows of an encoded table.
    pub fn add_encoded(&mut self, bytes: &[u8]) -> Result<(), MalformedTable> {
        self.add_selected(bytes, |key, totals| Some((key, totals)))
    }

    /// Adds what `select` makes of each row of an encoded table. It may replace a text by 0, the empty one.
    pub fn add_selected(
        &mut self,
        bytes: &[u8],
        select: impl Fn(RowKey<u32>, UsageTotals) -> Option<(RowKey<u32>, UsageTotals)>,
    ) -> Result<(), MalformedTable> {
        let mut reader = Reader(bytes);
        // Each text, with its number in this table once a selected row has needed it.
        let mut texts = vec![("", Some(0))];
        for _ in 0..reader.number::<u32>()? {
            texts.push((reader.text()?, None));
        }
        while !reader.0.is_empty() {
            let Some((key, totals)) = select(reader.key()?, reader.totals()?) else {
                continue;
            };
            let is_unknown = |&&number: &&u32| number as usize >= texts.len();
            if key.jobs.texts().iter().any(is_unknown) {
                return Err(MalformedTable);
            }
            let key = key.map(|&number| {
                let (text, own_number) = &mut texts[number as usize];
                *own_number.get_or_insert_with(|| self.number_of(text))
            });
            self.add_numbered(key, totals);
        }
        Ok(())
    }

    /// The rows.
    pub fn rows(&self) -> impl Iterator<Item = (RowKey<&str>, UsageTotals)> {
        let text = |&number: &u32| match number.checked_sub(1) {
            Some(index) => self.texts[index as usize].as_str(),
            None => "",
        };
        (self.rows.iter()).map(move |(key, totals)| (key.map(text), *totals))
    }

    /// For a report on jobs: each group of jobs with its totals.
    pub fn job_usage(&self) -> Vec<(UsageKey, UsageTotals)> {
        let rows = self.rows();
        Vec::from_iter(rows.map(|(key, totals)| (key.jobs.map(|&text| text.into()), totals)))
    }

    /// The length of what [`Self::encode`] gives.
    pub fn encoded_size(&self) -> usize {
        size_of_number(self.texts.len() as u128) + self.bytes
    }

    /// Encodes the table.
    pub fn encode(&self) -> Bytes {
        let mut bytes = Vec::with_capacity(self.encoded_size());
        write_number(&mut bytes, self.texts.len() as u128);
        for text in &self.texts {
            write_number(&mut bytes, text.len() as u128);
            bytes.extend(text.as_bytes());
        }
        for (key, totals) in &self.rows {
            let numbers = key_numbers(key).map(u128::from).into_iter();
            (numbers.chain(totals_numbers(totals)))
                .for_each(|number| write_number(&mut bytes, number));
        }
        bytes.into()
    }

    fn number_of(&mut self, text: &str) -> u32 {
        if text.is_empty() {
            return 0;
        }
        let index = self.texts.get_index_of(text).unwrap_or_else(|| {
            self.bytes += size_of_number(text.len() as u128) + text.len();
            self.texts.insert_full(text.into()).0
        });
        index as u32 + 1
    }

    fn add_numbered(&mut self, key: RowKey<u32>, totals: UsageTotals) {
        match self.rows.entry(key) {
            Entry::Occupied(mut row) => {
                let before = totals_numbers(row.get());
                *row.get_mut() += totals;
                for (old, new) in before.into_iter().zip(totals_numbers(row.get())) {
                    // A sum seldom gets a new highest bit, and only then can it take more bytes.
                    if old ^ new > old {
                        self.bytes += size_of_number(new) - size_of_number(old);
                    }
                }
            }
            Entry::Vacant(row) => {
                let numbers = key_numbers(&key).map(u128::from).into_iter();
                let sizes = numbers.chain(totals_numbers(&totals)).map(size_of_number);
                self.bytes += sizes.sum::<usize>();
                row.insert(totals);
            }
        }
    }
}

fn key_numbers(RowKey { hours, kind, jobs }: &RowKey<u32>) -> [u64; 10] {
    [
        hours.first.into(),
        hours.count().into(),
        *kind as u64,
        jobs.uid.into(),
        jobs.size,
        jobs.user.into(),
        jobs.account.into(),
        jobs.qos.into(),
        jobs.wckey.into(),
        jobs.partition.into(),
    ]
}

fn totals_numbers(totals: &UsageTotals) -> [u128; 7] {
    let [jobs, nodes, cpus, memory, gpus, billing] =
        ResourceKind::ALL.map(|kind| totals.time[kind]);
    let attempts = totals.attempts.into();
    [attempts, jobs, nodes, cpus, memory, gpus, billing]
}

fn size_of_number(number: u128) -> usize {
    (number | 1).ilog2() as usize / 7 + 1
}

fn write_number(bytes: &mut Vec<u8>, mut number: u128) {
    while number >= 0x80 {
        bytes.push(number as u8 | 0x80);
        number >>= 7;
    }
    bytes.push(number as u8);
}

/// The rest of an encoded table.
struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    #[inline(always)]
    fn number<T: TryFrom<u128>>(&mut self) -> Result<T, MalformedTable> {
        let number = match self.short_number() {
            Some(number) => number.into(),
            None => self.any_number()?,
        };
        T::try_from(number).map_err(|_| MalformedTable)
    }

    /// Reads a number of up to 8 bytes, if 8 are left. The lengths vary from row to row, so a loop over the
    /// bytes would spend most of its time on mispredicted branches.
    #[inline(always)]
    fn short_number(&mut self) -> Option<u64> {
        let word = u64::from_le_bytes(*self.0.first_chunk()?);
        let last_bytes = !word & 0x8080_8080_8080_8080;
        if last_bytes == 0 {
            return None;
        }
        self.0 = &self.0[last_bytes.trailing_zeros() as usize / 8 + 1..];
        // Drops the later bytes, and joins the groups of 7 bits into groups of 14, 28 and 56.
        let word = word & (last_bytes ^ (last_bytes - 1));
        let word = (word & 0x007f_007f_007f_007f) | ((word & 0x7f00_7f00_7f00_7f00) >> 1);
        let word = (word & 0x0000_3fff_0000_3fff) | ((word & 0x3fff_0000_3fff_0000) >> 2);
        Some((word & 0x0fff_ffff) | ((word >> 32) << 28))
    }

    #[cold]
    fn any_number(&mut self) -> Result<u128, MalformedTable> {
        let mut number = 0;
        for (count, &byte) in self.0.iter().take(size_of_number(u128::MAX)).enumerate() {
            number |= u128::from(byte & 0x7f) << (7 * count);
            if byte < 0x80 {
                self.0 = &self.0[count + 1..];
                return Ok(number);
            }
        }
        Err(MalformedTable)
    }

    fn text(&mut self) -> Result<&'a str, MalformedTable> {
        let length = self.number::<usize>()?;
        let text = self.0.split_off(..length).ok_or(MalformedTable)?;
        str::from_utf8(text).map_err(|_| MalformedTable)
    }

    #[inline]
    fn key(&mut self) -> Result<RowKey<u32>, MalformedTable> {
        let first: u32 = self.number()?;
        let end = first.checked_add(self.number()?).ok_or(MalformedTable)?;
        let kind = RowKind::ALL.get(self.number::<usize>()?);
        Ok(RowKey {
            hours: Hours { first, end },
            kind: *kind.ok_or(MalformedTable)?,
            jobs: UsageKey {
                uid: self.number()?,
                size: self.number()?,
                user: self.number()?,
                account: self.number()?,
                qos: self.number()?,
                wckey: self.number()?,
                partition: self.number()?,
            },
        })
    }

    #[inline]
    fn totals(&mut self) -> Result<UsageTotals, MalformedTable> {
        let (attempts, mut time) = (self.number()?, PerResource::default());
        for kind in ResourceKind::ALL {
            time[kind] = self.number()?;
        }
        Ok(UsageTotals { attempts, time })
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_table_decodes_to_its_rows(rows in vec((0..7_usize, 0..3_u32, "[aé]{0,2}", any::<u128>(), 0..128_u32), 0..40)) {
            let (mut table, mut decoded) = (UsageTable::default(), UsageTable::default());
            for (kind, hour, text, amount, shift) in &rows {
                let jobs = UsageKey { uid: 1, size: u64::MAX, user: "u", account: "", qos: "q", wckey: text.as_str(), partition: "p" };
                let key = RowKey { hours: Hours { first: *hour, end: u32::MAX }, kind: RowKind::ALL[*kind], jobs };
                let time = PerResource::from_fn(|kind| amount >> shift >> kind as u32);
                table.add(key, UsageTotals { attempts: 1, time });
            }
            prop_assert_eq!(table.encode().len(), table.encoded_size());
            decoded.add_encoded(&table.encode()).unwrap();
            prop_assert!(decoded.rows().eq(table.rows()));
            prop_assert_eq!(decoded.rows().map(|row| row.1.attempts).sum::<u64>(), rows.len() as u64);
        }

        #[test]
        fn any_bytes_are_refused_or_give_a_sound_table(bytes in vec(prop_oneof![9 => 0..2_u8, 1 => any::<u8>()], 0..60)) {
            let mut table = UsageTable::default();
            if table.add_encoded(&bytes).is_ok() {
                prop_assert!(table.encoded_size() <= bytes.len());
                prop_assert!(table.job_usage().len() <= bytes.len() / 17);
            }
        }
    }
}
