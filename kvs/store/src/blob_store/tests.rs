use std::collections::BTreeMap;

use super::*;
use crate::{CHUNK_BYTES, Op, PinId, PinTarget, RestrictedUser, Txn, Update, Usage, Value};

impl StateImage for Store {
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

impl BlobStorage for BTreeMap<Hash, Bytes> {
    fn get(&mut self, hash: Hash) -> io::Result<Option<Bytes>> {
        Ok(BTreeMap::get(self, &hash).cloned())
    }

    fn put(&mut self, blobs: &[&Blob]) -> io::Result<()> {
        self.extend(blobs.iter().map(|blob| (blob.hash(), blob.bytes().clone())));
        Ok(())
    }

    fn remove(&mut self, hashes: &[Hash]) -> io::Result<()> {
        for hash in hashes {
            BTreeMap::remove(self, hash);
        }
        Ok(())
    }

    fn list(&mut self) -> io::Result<BTreeMap<Hash, u64>> {
        let sizes = self.iter().map(|(&hash, bytes)| (hash, bytes.len() as u64));
        Ok(sizes.collect())
    }

    fn disk_space(&mut self) -> DiskSpace {
        DiskSpace::UNLIMITED
    }
}

#[derive(Default)]
struct Replica {
    store: Store,
    blob_store: BlobStore,
    storage: BTreeMap<Hash, Bytes>,
}

impl Replica {
    fn apply(&mut self, update: Update) {
        self.store.apply(update).unwrap();
        for work in self.store.take_work() {
            self.blob_store
                .handle_request(&mut self.storage, BlobRequest::Work(work));
        }
    }

    fn commit(&mut self, ops: impl IntoIterator<Item = Op>) {
        let ops = ops.into_iter().collect();
        let conditions = Vec::new();
        self.apply(Update::Commit(Txn { conditions, ops }));
    }

    /// Stores a value of two chunks, whose blobs the change history does not keep. Returns its chunk list.
    fn put_large(&mut self, key: &str, byte: u8) -> Hash {
        self.commit([Op::Put(key.into(), vec![byte; CHUNK_BYTES + 1].into())]);
        match self.store.keys().get(key) {
            Some(&Value::Chunks { list, .. }) => list,
            other => panic!("{other:?}"),
        }
    }

    fn run(&mut self, blob_task: BlobTask) -> BlobTaskOutcome {
        let blob_request = BlobRequest::Task(BlobTaskId(1), blob_task);
        match self
            .blob_store
            .handle_request(&mut self.storage, blob_request)
            .remove(0)
        {
            BlobReport::Done(_, outcome) => outcome.unwrap(),
            other => panic!("{other:?}"),
        }
    }

    fn save(&mut self) -> Bytes {
        match self.run(BlobTask::Save(Arc::new(self.store.clone()))) {
            BlobTaskOutcome::Saved { bytes, .. } => bytes,
            other => panic!("{other:?}"),
        }
    }

    fn collect_garbage(&mut self) {
        self.save();
        let (checkpoint, present) = (Arc::new(self.store.clone()), Arc::new(self.store.clone()));
        self.run(BlobTask::CollectGarbage {
            checkpoint,
            present,
        });
    }

    fn missing(&mut self) -> Vec<Hash> {
        match self.run(BlobTask::Scan(Arc::new(self.store.clone()))) {
            BlobTaskOutcome::Scanned { missing, .. } => missing,
            other => panic!("{other:?}"),
        }
    }

    /// Restarts from `checkpoint`, and returns the index nodes that could not be read.
    fn restart(&mut self, checkpoint: &[u8]) -> Vec<Hash> {
        self.blob_store = BlobStore::default();
        match self.run(BlobTask::Load(ciborium::from_reader(checkpoint).unwrap())) {
            BlobTaskOutcome::Loaded { store, missing } => {
                self.store = *store;
                missing
            }
            other => panic!("{other:?}"),
        }
    }

    fn with_keys(count: usize) -> Self {
        let mut replica = Self::default();
        replica.commit((0..count).map(|number| Op::Put(number.to_string(), "v".into())));
        replica
    }

    fn root(&self) -> Hash {
        self.store.version().get().unwrap().root.unwrap()
    }
}

#[test]
fn keys_and_a_draft_come_back_from_a_checkpoint() {
    let mut replica = Replica::with_keys(2000);
    let (draft, ops) = (PinId(1), vec![Op::Put("staged".into(), "v".into())]);
    replica.apply(Update::Open(draft, PinTarget::Draft));
    replica.apply(Update::Stage { draft, ops });
    let (before, checkpoint) = (replica.store.clone(), replica.save());
    assert_eq!(replica.restart(&checkpoint), []);
    assert_eq!(replica.store.keys.map, before.keys.map);
    assert_eq!(replica.store.draft.map, before.draft.map);
    assert_eq!(replica.save(), checkpoint);
}

#[test]
fn gc_keeps_what_each_kind_of_pin_needs_until_it_closes() {
    for pin_target in [PinTarget::Value("k".into()), PinTarget::Version] {
        let mut replica = Replica::default();
        let list = replica.put_large("k", 1);
        replica.apply(Update::Open(PinId(1), pin_target));
        replica.commit([Op::Remove("k".into())]);
        let checkpoint = replica.save();
        replica.restart(&checkpoint);
        replica.collect_garbage();
        assert!(replica.storage.contains_key(&list));
        assert_eq!(replica.missing(), []);
        replica.apply(Update::Close(vec![PinId(1)]));
        replica.collect_garbage();
        assert!(replica.storage.is_empty());
    }
}

#[test]
fn gc_keeps_an_open_upload_and_a_value_that_a_watch_may_want() {
    let mut replica = Replica::default();
    let (upload, bytes, recent) = (PinId(1), Bytes::from("chunk"), Bytes::from(vec![2; 999]));
    replica.apply(Update::Open(upload, PinTarget::Upload));
    replica.apply(Update::Chunk {
        upload,
        position: 0,
        bytes: bytes.clone(),
    });
    replica.commit([Op::Put("k".into(), recent.clone()), Op::Remove("k".into())]);
    replica.collect_garbage();
    assert_eq!(
        replica.storage,
        [bytes, recent]
            .map(|content| (Hash::of(&content), content))
            .into()
    );
}

#[test]
fn gc_keeps_the_last_checkpoint() {
    let mut replica = Replica::default();
    let garbage = replica.put_large("k", 1);
    replica.put_large("k", 2);
    let (checkpoint, saved) = (Arc::new(replica.store.clone()), replica.save());
    replica.put_large("k", 3);
    let present = Arc::new(replica.store.clone());
    replica.run(BlobTask::CollectGarbage {
        checkpoint,
        present,
    });
    assert_eq!(replica.missing(), []);
    assert!(!replica.storage.contains_key(&garbage));
    assert_eq!(
        (replica.restart(&saved), replica.missing()),
        (vec![], vec![])
    );
}

#[test]
fn a_value_whose_bytes_are_an_index_node_hides_nothing_below_that_node() {
    let mut replica = Replica::with_keys(2000);
    replica.apply(Update::Open(PinId(1), PinTarget::Version));
    replica.save();
    let node = replica
        .storage
        .values()
        .filter(|bytes| bytes[0] > 0)
        .max_by_key(|bytes| bytes.len());
    let (node, count) = (node.unwrap().clone(), replica.storage.len());
    replica.commit([Op::RemovePrefix(String::new()), Op::Put("k".into(), node)]);
    replica.collect_garbage();
    assert_eq!(replica.storage.len(), count + 1);
}

/// Every read fails with this kind of error.
struct UnreadableStorage(BTreeMap<Hash, Bytes>, io::ErrorKind);

impl BlobStorage for UnreadableStorage {
    fn get(&mut self, _: Hash) -> io::Result<Option<Bytes>> {
        Err(self.1.into())
    }
    fn put(&mut self, blobs: &[&Blob]) -> io::Result<()> {
        self.0.put(blobs)
    }
    fn remove(&mut self, hashes: &[Hash]) -> io::Result<()> {
        BlobStorage::remove(&mut self.0, hashes)
    }
    fn list(&mut self) -> io::Result<BTreeMap<Hash, u64>> {
        self.0.list()
    }
    fn disk_space(&mut self) -> DiskSpace {
        DiskSpace::UNLIMITED
    }
}

#[test]
fn nothing_is_collected_while_reads_fail() {
    let mut replica = Replica::default();
    replica.put_large("k", 1);
    replica.save();
    let (checkpoint, mut storage) = (
        Arc::new(replica.store),
        UnreadableStorage(replica.storage.clone(), io::ErrorKind::Other),
    );
    let present = checkpoint.clone();
    let collect = BlobTask::CollectGarbage {
        checkpoint,
        present,
    };
    let reports = replica
        .blob_store
        .handle_request(&mut storage, BlobRequest::Task(BlobTaskId(1), collect));
    assert!(matches!(reports[..], [BlobReport::Done(_, Err(_))]));
    assert_eq!(storage.0, replica.storage);
}

#[test]
fn a_damaged_blob_is_never_read_and_then_counts_as_missing() {
    let mut replica = Replica::default();
    let list = replica.put_large("k", 1);
    replica.save();
    replica.storage.insert(list, "rot".into());
    let reports = replica
        .blob_store
        .handle_request(&mut replica.storage, BlobRequest::Read(list));
    assert!(matches!(
        reports[..],
        [BlobReport::Read(_, BlobRead::Damaged)]
    ));
    assert_eq!(replica.missing(), [list]);
}

#[test]
fn a_damaged_index_node_is_made_again_from_memory() {
    let mut replica = Replica::with_keys(2000);
    replica.save();
    let root = replica.root();
    replica.storage.insert(root, "rot".into());
    let scrubbed = replica.run(BlobTask::Scrub { is_first: true });
    assert!(
        matches!(scrubbed, BlobTaskOutcome::Scrubbed { damaged, is_last: true } if damaged == [root])
    );
    assert_eq!(replica.missing(), []);
    let checkpoint = replica.save();
    assert_eq!(replica.restart(&checkpoint), []);
}

#[test]
fn a_restart_names_the_index_node_that_it_lacks_and_has_the_other_keys() {
    let mut replica = Replica::with_keys(2000);
    let checkpoint = replica.save();
    let (&leaf, _) = replica
        .storage
        .iter()
        .find(|(_, node)| node[0] == 0)
        .unwrap();
    BTreeMap::remove(&mut replica.storage, &leaf);
    assert_eq!(replica.restart(&checkpoint), [leaf]);
    assert!((1800..2000).contains(&replica.store.keys().map.len()));
}

#[test]
fn a_version_that_a_user_has_pinned_keeps_only_the_values_of_that_user() {
    let mut replica = Replica::with_keys(300);
    let own = (0..300).map(|number| Op::Put(format!("user/7/{number}"), "v".into()));
    replica.commit(own);
    let [first, last, other] = [("user/7/!", 1), ("user/7/~", 2), ("user/8/k", 3)]
        .map(|(key, byte)| replica.put_large(key, byte));
    let limits = Usage {
        pins: 1,
        ..Usage::default()
    };
    let (uid, namespace) = (7, 7);
    let user = RestrictedUser {
        uid,
        limits,
        namespace,
    };
    let open = Update::Open(PinId(1), PinTarget::Version);
    replica.store.apply_for(Some(user), open).unwrap();
    replica.commit([Op::RemovePrefix("user/".into())]);
    replica.collect_garbage();
    let is_kept = [first, last, other].map(|list| replica.storage.contains_key(&list));
    assert_eq!(is_kept, [true, true, false]);
    let version = replica.store.pinned_version(PinId(1)).unwrap().get();
    let mut fetch = |hash| crate::Lookup::Ready(replica.storage[&hash].clone());
    let listing = crate::index::list(version.unwrap().root, "user/7/", "", &mut fetch);
    assert_eq!(
        listing.map(|page| page.entries.len()),
        crate::Lookup::Ready(302)
    );
}

#[test]
fn an_index_that_cannot_be_read_on_a_full_disk_is_not_missing() {
    let mut replica = Replica::with_keys(10);
    let checkpoint = replica.save();
    let load = |kind| {
        let blob_task = BlobTask::Load(ciborium::from_reader(&checkpoint[..]).unwrap());
        let mut storage = UnreadableStorage(replica.storage.clone(), kind);
        BlobStore::default()
            .handle_request(&mut storage, BlobRequest::Task(BlobTaskId(1), blob_task))
            .remove(0)
    };
    assert!(matches!(
        load(io::ErrorKind::StorageFull),
        BlobReport::Done(_, Err(_))
    ));
    let BlobReport::Done(_, Ok(BlobTaskOutcome::Loaded { missing, .. })) =
        load(io::ErrorKind::Other)
    else {
        panic!("damage must not keep a recovery waiting")
    };
    assert_eq!(missing, [replica.root()]);
}
