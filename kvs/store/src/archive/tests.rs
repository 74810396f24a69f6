use std::collections::BTreeMap;

use super::*;
use crate::{CHUNK_BYTES, Hold, Op, PinId, Tenant, Txn, Update, Usage, Value};

impl Image for Store {
    fn store(&self) -> &Store {
        self
    }

    fn blobs(&self) -> Vec<Hash> {
        Vec::new()
    }

    fn encode(&self) -> Bytes {
        let mut bytes = Vec::new();
        ciborium::into_writer(self, &mut bytes).unwrap();
        bytes.into()
    }
}

#[derive(Default)]
struct Holder {
    store: Store,
    archive: Archive,
    shelf: BTreeMap<Hash, Bytes>,
}

impl Holder {
    fn apply(&mut self, update: Update) {
        self.store.apply(update).unwrap();
        for work in self.store.take_work() {
            self.archive.perform(&mut self.shelf, Task::Work(work));
        }
    }

    fn commit(&mut self, ops: impl IntoIterator<Item = Op>) {
        let ops = ops.into_iter().collect();
        let conditions = Vec::new();
        self.apply(Update::Commit(Txn { conditions, ops }));
    }

    /// Stores a value of two chunks, which no history keeps, and gives its list.
    fn put_large(&mut self, key: &str, byte: u8) -> Hash {
        self.commit([Op::Put(key.into(), vec![byte; CHUNK_BYTES + 1].into())]);
        match self.store.keys().get(key) {
            Some(&Value::Chunks { list, .. }) => list,
            other => panic!("{other:?}"),
        }
    }

    fn run(&mut self, chore: Chore) -> Outcome {
        let task = Task::Chore(Ticket(1), chore);
        match self.archive.perform(&mut self.shelf, task).remove(0) {
            Report::Done(_, outcome) => outcome.unwrap(),
            other => panic!("{other:?}"),
        }
    }

    fn save(&mut self) -> Bytes {
        match self.run(Chore::Save(Arc::new(self.store.clone()))) {
            Outcome::Saved { bytes, .. } => bytes,
            other => panic!("{other:?}"),
        }
    }

    fn collect(&mut self) {
        self.save();
        let (checkpoint, present) = (Arc::new(self.store.clone()), Arc::new(self.store.clone()));
        self.run(Chore::Collect {
            checkpoint,
            present,
        });
    }

    fn missing(&mut self) -> Vec<Hash> {
        match self.run(Chore::Survey(Arc::new(self.store.clone()))) {
            Outcome::Surveyed { missing, .. } => missing,
            other => panic!("{other:?}"),
        }
    }

    /// Gives the index nodes that it could not read.
    fn restart(&mut self, checkpoint: &[u8]) -> Vec<Hash> {
        self.archive = Archive::default();
        match self.run(Chore::Load(ciborium::from_reader(checkpoint).unwrap())) {
            Outcome::Loaded { store, missing } => {
                self.store = *store;
                missing
            }
            other => panic!("{other:?}"),
        }
    }

    fn with_keys(count: usize) -> Self {
        let mut holder = Self::default();
        holder.commit((0..count).map(|number| Op::Put(number.to_string(), "v".into())));
        holder
    }

    fn root(&self) -> Hash {
        self.store.version().get().unwrap().root.unwrap()
    }
}

#[test]
fn keys_and_a_draft_come_back_from_a_checkpoint() {
    let mut holder = Holder::with_keys(2000);
    let (draft, ops) = (PinId(1), vec![Op::Put("staged".into(), "v".into())]);
    holder.apply(Update::Open(draft, Hold::Draft));
    holder.apply(Update::Stage { draft, ops });
    let (before, checkpoint) = (holder.store.clone(), holder.save());
    assert_eq!(holder.restart(&checkpoint), []);
    assert_eq!(holder.store.keys.map, before.keys.map);
    assert_eq!(holder.store.draft.map, before.draft.map);
    assert_eq!(holder.save(), checkpoint);
}

#[test]
fn a_collection_spares_what_each_kind_of_pin_keeps_until_it_closes() {
    for hold in [Hold::Value("k".into()), Hold::Version] {
        let mut holder = Holder::default();
        let list = holder.put_large("k", 1);
        holder.apply(Update::Open(PinId(1), hold));
        holder.commit([Op::Remove("k".into())]);
        let checkpoint = holder.save();
        holder.restart(&checkpoint);
        holder.collect();
        assert!(holder.shelf.contains_key(&list));
        assert_eq!(holder.missing(), []);
        holder.apply(Update::Close(vec![PinId(1)]));
        holder.collect();
        assert!(holder.shelf.is_empty());
    }
}

#[test]
fn a_collection_spares_an_open_upload_and_a_value_that_a_watch_may_want() {
    let mut holder = Holder::default();
    let (upload, bytes, recent) = (PinId(1), Bytes::from("chunk"), Bytes::from(vec![2; 999]));
    holder.apply(Update::Open(upload, Hold::Upload));
    holder.apply(Update::Chunk {
        upload,
        position: 0,
        bytes: bytes.clone(),
    });
    holder.commit([Op::Put("k".into(), recent.clone()), Op::Remove("k".into())]);
    holder.collect();
    assert_eq!(
        holder.shelf,
        [bytes, recent].map(|it| (Hash::of(&it), it)).into()
    );
}

#[test]
fn a_collection_spares_the_last_checkpoint() {
    let mut holder = Holder::default();
    let garbage = holder.put_large("k", 1);
    holder.put_large("k", 2);
    let (checkpoint, saved) = (Arc::new(holder.store.clone()), holder.save());
    holder.put_large("k", 3);
    let present = Arc::new(holder.store.clone());
    holder.run(Chore::Collect {
        checkpoint,
        present,
    });
    assert_eq!(holder.missing(), []);
    assert!(!holder.shelf.contains_key(&garbage));
    assert_eq!((holder.restart(&saved), holder.missing()), (vec![], vec![]));
}

#[test]
fn a_value_whose_bytes_are_an_index_node_hides_nothing_below_that_node() {
    let mut holder = Holder::with_keys(2000);
    holder.apply(Update::Open(PinId(1), Hold::Version));
    holder.save();
    let node = holder
        .shelf
        .values()
        .filter(|it| it[0] > 0)
        .max_by_key(|it| it.len());
    let (node, count) = (node.unwrap().clone(), holder.shelf.len());
    holder.commit([Op::RemovePrefix(String::new()), Op::Put("k".into(), node)]);
    holder.collect();
    assert_eq!(holder.shelf.len(), count + 1);
}

/// Every read fails with this kind of error.
struct Unreadable(BTreeMap<Hash, Bytes>, io::ErrorKind);

impl Shelf for Unreadable {
    fn get(&mut self, _: Hash) -> io::Result<Option<Bytes>> {
        Err(self.1.into())
    }
    fn put(&mut self, blobs: &[&Blob]) -> io::Result<()> {
        self.0.put(blobs)
    }
    fn remove(&mut self, hashes: &[Hash]) -> io::Result<()> {
        Shelf::remove(&mut self.0, hashes)
    }
    fn list(&mut self) -> io::Result<BTreeMap<Hash, u64>> {
        self.0.list()
    }
    fn room(&mut self) -> Room {
        Room::ENDLESS
    }
}

#[test]
fn nothing_is_collected_while_reads_fail() {
    let mut holder = Holder::default();
    holder.put_large("k", 1);
    holder.save();
    let (checkpoint, mut shelf) = (
        Arc::new(holder.store),
        Unreadable(holder.shelf.clone(), io::ErrorKind::Other),
    );
    let present = checkpoint.clone();
    let collect = Chore::Collect {
        checkpoint,
        present,
    };
    let reports = holder
        .archive
        .perform(&mut shelf, Task::Chore(Ticket(1), collect));
    assert!(matches!(reports[..], [Report::Done(_, Err(_))]));
    assert_eq!(shelf.0, holder.shelf);
}

#[test]
fn a_damaged_blob_is_never_read_and_then_counts_as_missing() {
    let mut holder = Holder::default();
    let list = holder.put_large("k", 1);
    holder.save();
    holder.shelf.insert(list, "rot".into());
    let reports = holder.archive.perform(&mut holder.shelf, Task::Read(list));
    assert!(matches!(reports[..], [Report::Read(_, Reading::Damaged)]));
    assert_eq!(holder.missing(), [list]);
}

#[test]
fn a_damaged_index_node_is_made_again_from_memory() {
    let mut holder = Holder::with_keys(2000);
    holder.save();
    let root = holder.root();
    holder.shelf.insert(root, "rot".into());
    let scrubbed = holder.run(Chore::Scrub { is_first: true });
    assert!(matches!(scrubbed, Outcome::Scrubbed { damaged, is_last: true } if damaged == [root]));
    assert_eq!(holder.missing(), []);
    let checkpoint = holder.save();
    assert_eq!(holder.restart(&checkpoint), []);
}

#[test]
fn a_restart_names_the_index_node_that_it_lacks_and_has_the_other_keys() {
    let mut holder = Holder::with_keys(2000);
    let checkpoint = holder.save();
    let (&leaf, _) = holder.shelf.iter().find(|(_, node)| node[0] == 0).unwrap();
    BTreeMap::remove(&mut holder.shelf, &leaf);
    assert_eq!(holder.restart(&checkpoint), [leaf]);
    assert!((1800..2000).contains(&holder.store.keys().count()));
}

#[test]
fn a_version_that_a_user_has_pinned_keeps_only_the_values_of_that_user() {
    let mut holder = Holder::with_keys(300);
    let own = (0..300).map(|number| Op::Put(format!("user/7/{number}"), "v".into()));
    holder.commit(own);
    let [first, last, other] = [("user/7/!", 1), ("user/7/~", 2), ("user/8/k", 3)]
        .map(|(key, byte)| holder.put_large(key, byte));
    let limits = Usage {
        pins: 1,
        ..Usage::default()
    };
    let (uid, namespace) = (7, 7);
    let tenant = Tenant {
        uid,
        limits,
        namespace,
    };
    let open = Update::Open(PinId(1), Hold::Version);
    holder.store.apply_for(Some(tenant), open).unwrap();
    holder.commit([Op::RemovePrefix("user/".into())]);
    holder.collect();
    let is_kept = [first, last, other].map(|list| holder.shelf.contains_key(&list));
    assert_eq!(is_kept, [true, true, false]);
    let version = holder.store.pinned_version(PinId(1)).unwrap().get();
    let mut fetch = |hash| crate::Lookup::Here(holder.shelf[&hash].clone());
    let listing = crate::index::list(version.unwrap().root, "user/7/", "", &mut fetch);
    assert_eq!(
        listing.map(|page| page.entries.len()),
        crate::Lookup::Here(302)
    );
}

#[test]
fn an_index_that_cannot_be_read_for_lack_of_room_is_not_missing() {
    let mut holder = Holder::with_keys(10);
    let checkpoint = holder.save();
    let load = |kind| {
        let chore = Chore::Load(ciborium::from_reader(&checkpoint[..]).unwrap());
        let mut shelf = Unreadable(holder.shelf.clone(), kind);
        Archive::default()
            .perform(&mut shelf, Task::Chore(Ticket(1), chore))
            .remove(0)
    };
    assert!(matches!(
        load(io::ErrorKind::StorageFull),
        Report::Done(_, Err(_))
    ));
    let Report::Done(_, Ok(Outcome::Loaded { missing, .. })) = load(io::ErrorKind::Other) else {
        panic!("damage must not keep a recovery waiting")
    };
    assert_eq!(missing, [holder.root()]);
}
