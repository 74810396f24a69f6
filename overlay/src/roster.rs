//! Who holds each rank. The log decides it, and copies flow down the tree a page at a time.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{Contact, Rank, frame};

/// The most nodes of one instance.
pub const MAX_NODES: u32 = 16_384;
const PAGE_MEMBERS: usize = 32;
const MAX_DELTA_BYTES: usize = 256 << 10;

/// What every agent knows of a node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Member {
    /// Its name.
    pub name: String,
    /// Its agent.
    pub contact: Contact,
    /// Whether it has attached in this boot, and not been marked down since.
    pub up: bool,
    /// Whether it votes in the council.
    pub voter: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Page {
    /// The roster's version at the page's last change. No two pages share one.
    version: u64,
    members: [Option<Member>; PAGE_MEMBERS],
    #[serde(skip)]
    encoded: OnceLock<Bytes>,
}

/// The members by rank. A clone shares the pages.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Roster {
    version: u64,
    pages: Vec<Arc<Page>>,
}

/// The pages that changed after one version, up to another.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Delta {
    since: u64,
    pages: Vec<EncodedPage>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct EncodedPage {
    index: u32,
    version: u64,
    bytes: Bytes,
}

impl Delta {
    /// The version that it leads to.
    pub fn version(&self) -> u64 {
        self.pages.last().map_or(self.since, |page| page.version)
    }
}

impl Roster {
    /// Grows with every change.
    pub fn version(&self) -> u64 {
        self.version
    }

    /// The holder of `rank`.
    pub fn get(&self, rank: Rank) -> Option<&Member> {
        let rank = rank.0 as usize;
        self.pages.get(rank / PAGE_MEMBERS)?.members[rank % PAGE_MEMBERS].as_ref()
    }

    /// Whether `rank` is held by a node that is up.
    pub fn is_up(&self, rank: Rank) -> bool {
        self.get(rank).is_some_and(|member| member.up)
    }

    /// All members, by rank.
    pub fn iter(&self) -> impl Iterator<Item = (Rank, &Member)> {
        let slots = self.pages.iter().flat_map(|page| &page.members);
        (0..)
            .zip(slots)
            .filter_map(|(rank, slot)| Some((Rank(rank), slot.as_ref()?)))
    }

    /// A rank above all that are held.
    pub fn end(&self) -> Rank {
        let slots = (self.pages.len() * PAGE_MEMBERS) as u32;
        Rank(
            (0..slots)
                .rfind(|&rank| self.get(Rank(rank)).is_some())
                .map_or(0, |last| last + 1),
        )
    }

    /// Gives `rank` to a member, or frees it.
    pub fn set(&mut self, rank: Rank, member: Option<Member>) {
        if self.get(rank) == member.as_ref() {
            return;
        }
        self.version += 1;
        let version = self.version;
        let page = Arc::make_mut(self.page_mut(rank.0 as usize / PAGE_MEMBERS));
        page.members[rank.0 as usize % PAGE_MEMBERS] = member;
        page.version = version;
        page.encoded.take();
    }

    /// Changes the holder of `rank`, if there is one.
    pub fn update(&mut self, rank: Rank, change: impl FnOnce(&mut Member)) {
        if let Some(mut member) = self.get(rank).cloned() {
            change(&mut member);
            self.set(rank, Some(member));
        }
    }

    /// The oldest changes after the version `since`, as many as suit one message.
    pub fn delta(&self, since: u64) -> Option<Delta> {
        let mut changed: Vec<_> = (0..)
            .zip(&self.pages)
            .filter(|(_, page)| page.version > since)
            .collect();
        changed.sort_by_key(|(_, page)| page.version);
        let mut size = 0;
        let pages = changed.into_iter().map_while(|(index, page)| {
            let bytes = page.encoded.get_or_init(|| frame::encode(page)).clone();
            let fits = size < MAX_DELTA_BYTES;
            size += bytes.len();
            fits.then_some(EncodedPage {
                index,
                version: page.version,
                bytes,
            })
        });
        Some(Delta {
            since,
            pages: pages.collect(),
        })
        .filter(|delta| !delta.pages.is_empty())
    }

    /// Takes what is new in `delta`, unless an earlier one is missing.
    pub fn apply(&mut self, delta: Delta, cache: &PageCache) {
        if delta.since > self.version {
            return;
        }
        for encoded in delta.pages {
            let (index, version) = (encoded.index as usize, encoded.version);
            if version <= self.version {
                continue;
            }
            if index >= MAX_NODES as usize / PAGE_MEMBERS {
                return;
            }
            let Some(page) = cache.decode(encoded) else {
                return;
            };
            *self.page_mut(index) = page;
            self.version = version;
        }
    }

    fn page_mut(&mut self, index: usize) -> &mut Arc<Page> {
        if index >= self.pages.len() {
            self.pages.resize(index + 1, Arc::default());
        }
        &mut self.pages[index]
    }
}

/// Decodes each page once for all who share the cache. An agent has its own; the thousands of
/// agents in a simulation have one between them.
#[derive(Clone, Default)]
pub struct PageCache(Arc<Mutex<Decoded>>);

/// Pages by index and version.
type Decoded = BTreeMap<(u32, u64), Weak<Page>>;

impl PageCache {
    fn decode(&self, encoded: EncodedPage) -> Option<Arc<Page>> {
        let EncodedPage {
            index,
            version,
            bytes,
        } = encoded;
        let mut pages = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let known = pages.get(&(index, version)).and_then(Weak::upgrade);
        if let Some(page) = known.filter(|page| page.encoded.get() == Some(&bytes)) {
            return Some(page);
        }
        let page = Arc::new(Page {
            encoded: bytes.clone().into(),
            ..frame::decode(&bytes).ok()?
        });
        pages
            .extract_if((index, 0)..(index, version), |_, old| {
                old.strong_count() == 0
            })
            .for_each(drop);
        pages.insert((index, version), Arc::downgrade(&page));
        Some(page)
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::PeerId;

    fn member(boot: u64) -> Member {
        let contact = Contact {
            peer: PeerId([1; 32]),
            boot,
            address: ([127, 0, 0, 1], 7475).into(),
        };
        Member {
            name: "n".repeat(64),
            contact,
            up: true,
            voter: false,
        }
    }

    /// Says how many messages it took.
    fn catch_up(copy: &mut Roster, source: &Roster, cache: &PageCache) -> usize {
        let step = || {
            source
                .delta(copy.version())
                .map(|delta| copy.apply(frame::decode(&frame::encode(&delta)).unwrap(), cache))
        };
        std::iter::from_fn(step).take(100).count()
    }

    #[test]
    fn the_largest_roster_comes_in_pieces_and_its_copies_share_pages() {
        let (mut source, cache) = (Roster::default(), PageCache::default());
        (0..MAX_NODES).for_each(|rank| source.set(Rank(rank), Some(member(1))));
        assert!(frame::encode(&source.delta(0)).len() < frame::MAX_FRAME_BYTES);
        let mut copies = [Roster::default(), Roster::default()];
        for copy in &mut copies {
            assert!(catch_up(copy, &source, &cache) > 1);
            assert!(copy.iter().eq(source.iter()));
        }
        assert!(Arc::ptr_eq(&copies[0].pages[7], &copies[1].pages[7]));
    }

    proptest! {
        #[test]
        fn a_copy_converges_whichever_deltas_it_was_sent_before(
            steps in vec((0..200_u32, proptest::option::of(0..3_u64), proptest::option::of(0..60_u64)), 0..60),
        ) {
            let (mut source, mut copy, cache) =
                (Roster::default(), Roster::default(), PageCache::default());
            for (rank, boot, since) in steps {
                source.set(Rank(rank), boot.map(member));
                if let Some(delta) = since.and_then(|since| source.delta(since)) {
                    copy.apply(delta, &cache);
                }
            }
            catch_up(&mut copy, &source, &cache);
            prop_assert!(copy.iter().eq(source.iter()));
            prop_assert_eq!(
                copy.end().0,
                source.iter().last().map_or(0, |(rank, _)| rank.0 + 1)
            );
        }
    }
}
