//! The member list: which agent has each node id. The list is part of the replicated state. It is divided
//! into pages of consecutive ids, and changed pages are sent down the tree, so that every agent has a copy.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};

use banyan_base::{NodeId, cbor};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::Contact;

/// The most nodes that one instance can have.
pub const MAX_NODES: u32 = 16_384;
const PAGE_MEMBERS: usize = 32;
/// A delta takes no further page once it has reached this size.
const MAX_DELTA_BYTES: usize = 256 << 10;

/// What every agent knows of a node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ClusterMember {
    /// The node's name.
    pub name: String,
    /// The identity and address of the node's agent.
    pub contact: Contact,
    /// Whether the node has attached to the tree since its agent last started, and has not been marked down
    /// since.
    pub up: bool,
    /// Whether the node votes in the council.
    pub voter: bool,
}

/// The members of `PAGE_MEMBERS` consecutive node ids. A page is always sent whole.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Page {
    /// The list's version at this page's last change. No two changed pages have the same version.
    version: u64,
    members: [Option<ClusterMember>; PAGE_MEMBERS],
    /// The page's encoding, cached because it is sent to many children.
    #[serde(skip)]
    encoded: OnceLock<Bytes>,
}

/// The nodes of an instance, indexed by node id. A clone is cheap, as it shares the pages.
///
/// The leader's list changes by [`Self::set`] and [`Self::update`]. A copy catches up by passing its
/// [`Self::version`] to the source's [`Self::delta`], and the result to its own [`Self::apply`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct MemberList {
    version: u64,
    pages: Vec<Arc<Page>>,
}

/// Pages that changed after the version `since`, oldest change first.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MemberListDelta {
    since: u64,
    pages: Vec<EncodedPage>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct EncodedPage {
    index: u32,
    version: u64,
    bytes: Bytes,
}

impl MemberListDelta {
    /// The version that a member list has after applying this delta.
    pub fn version(&self) -> u64 {
        self.pages.last().map_or(self.since, |page| page.version)
    }
}

impl MemberList {
    /// The list's version, which grows with every change.
    pub fn version(&self) -> u64 {
        self.version
    }

    /// The member whose id is `node`.
    pub fn get(&self, node: NodeId) -> Option<&ClusterMember> {
        let index = node.0 as usize;
        self.pages.get(index / PAGE_MEMBERS)?.members[index % PAGE_MEMBERS].as_ref()
    }

    /// Whether `node` is a member that is up.
    pub fn is_up(&self, node: NodeId) -> bool {
        self.get(node).is_some_and(|member| member.up)
    }

    /// All members, in the order of their ids.
    pub fn iter(&self) -> impl Iterator<Item = (NodeId, &ClusterMember)> {
        let slots = self.pages.iter().flat_map(|page| &page.members);
        let numbered = (0..).map(NodeId).zip(slots);
        numbered.filter_map(|(node, slot)| Some((node, slot.as_ref()?)))
    }

    /// The highest id in use plus one, or 0 if the list is empty.
    pub fn id_limit(&self) -> NodeId {
        let slots = (self.pages.len() * PAGE_MEMBERS) as u32;
        let last = (0..slots).rfind(|&id| self.get(NodeId(id)).is_some());
        NodeId(last.map_or(0, |last| last + 1))
    }

    /// Gives the id `node` to `member`, or with `None` frees the id.
    pub fn set(&mut self, node: NodeId, member: Option<ClusterMember>) {
        if self.get(node) == member.as_ref() {
            return;
        }
        self.version += 1;
        let version = self.version;
        let page = Arc::make_mut(self.page_mut(node.0 as usize / PAGE_MEMBERS));
        page.members[node.0 as usize % PAGE_MEMBERS] = member;
        page.version = version;
        page.encoded.take();
    }

    /// Applies `change` to the member whose id is `node`, if there is one.
    pub fn update(&mut self, node: NodeId, change: impl FnOnce(&mut ClusterMember)) {
        if let Some(mut member) = self.get(node).cloned() {
            change(&mut member);
            self.set(node, Some(member));
        }
    }

    /// The oldest changes after the version `since`, as many as fit one message. `None` if there are none.
    pub fn delta(&self, since: u64) -> Option<MemberListDelta> {
        let mut changed = Vec::from_iter((0..).zip(&self.pages));
        changed.retain(|(_, page)| page.version > since);
        changed.sort_by_key(|(_, page)| page.version);
        let mut size = 0;
        let pages = changed.into_iter().map_while(|(index, page)| {
            let bytes = page.encoded.get_or_init(|| cbor::encode(page)).clone();
            let fits = size < MAX_DELTA_BYTES;
            size += bytes.len();
            fits.then_some(EncodedPage {
                index,
                version: page.version,
                bytes,
            })
        });
        let pages = Vec::from_iter(pages);
        (!pages.is_empty()).then_some(MemberListDelta { since, pages })
    }

    /// Applies the pages of `delta` that are newer than this list. Ignores a delta that begins after this
    /// list's version, as the changes in between are missing. Stops at a malformed page.
    pub fn apply(&mut self, delta: MemberListDelta, cache: &PageCache) {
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

/// Lets member lists share their decoded pages. A real agent has its own cache. The thousands of agents in
/// a simulation share one, so that each page is decoded and held only once.
#[derive(Clone, Default)]
pub struct PageCache(Arc<Mutex<DecodedPages>>);

/// Pages by index and version.
type DecodedPages = BTreeMap<(u32, u64), Weak<Page>>;

impl PageCache {
    fn decode(&self, encoded: EncodedPage) -> Option<Arc<Page>> {
        let (index, version, bytes) = (encoded.index, encoded.version, encoded.bytes);
        let mut pages = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let known = pages.get(&(index, version)).and_then(Weak::upgrade);
        if let Some(page) = known.filter(|page| page.encoded.get() == Some(&bytes)) {
            return Some(page);
        }
        let page = Arc::new(Page {
            encoded: bytes.clone().into(),
            ..cbor::decode(&bytes).ok()?
        });
        // Forget the older versions of this page that no list holds any more.
        let older = (index, 0)..(index, version);
        let unused = pages.extract_if(older, |_, old| old.strong_count() == 0);
        unused.for_each(drop);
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

    fn member(boot: u64) -> ClusterMember {
        let contact = Contact {
            peer: PeerId([1; 32]),
            boot,
            address: ([127, 0, 0, 1], 7475).into(),
        };
        ClusterMember {
            name: "n".repeat(64),
            contact,
            up: true,
            voter: false,
        }
    }

    /// Brings `copy` up to date with `source`, and returns the number of deltas that it took.
    fn catch_up(copy: &mut MemberList, source: &MemberList, cache: &PageCache) -> usize {
        let step = || {
            source
                .delta(copy.version())
                .map(|delta| copy.apply(cbor::decode(&cbor::encode(&delta)).unwrap(), cache))
        };
        std::iter::from_fn(step).take(100).count()
    }

    #[test]
    fn the_largest_member_list_comes_in_pieces_and_its_copies_share_pages() {
        let (mut source, cache) = (MemberList::default(), PageCache::default());
        (0..MAX_NODES).for_each(|id| source.set(NodeId(id), Some(member(1))));
        assert!(cbor::encode(&source.delta(0)).len() < cbor::MAX_FRAME_BYTES);
        let mut copies = [MemberList::default(), MemberList::default()];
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
                (MemberList::default(), MemberList::default(), PageCache::default());
            for (id, boot, since) in steps {
                source.set(NodeId(id), boot.map(member));
                if let Some(delta) = since.and_then(|since| source.delta(since)) {
                    copy.apply(delta, &cache);
                }
            }
            catch_up(&mut copy, &source, &cache);
            prop_assert!(copy.iter().eq(source.iter()));
            prop_assert_eq!(
                copy.id_limit().0,
                source.iter().last().map_or(0, |(node, _)| node.0 + 1)
            );
        }
    }
}
