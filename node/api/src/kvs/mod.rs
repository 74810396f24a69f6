//! A client of the key-value store, for programs. Start with [`Kvs`].

mod download;
mod snapshot;
mod upload;
mod watch;

use banyan_store::{
    Applied, CHUNK_BYTES, MAX_TXN_STEPS, MAX_VALUE_BYTES, Op, PinId, PinTarget, Refusal, Txn,
    Update, Value, Version, check_key,
};
use bytes::Bytes;

pub use self::download::Download;
pub use self::snapshot::Snapshot;
pub use self::upload::{Restore, Upload};
pub use self::watch::Watch;
use crate::Client;
use crate::client::Error;
pub use crate::message::Freshness;
use crate::message::{ErrorKind, MaintenanceKind};
use crate::view::{MaintenanceReport, Traffic};

/// The outcome of a transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Commit {
    /// The transaction has been applied, and is durable.
    Done {
        /// The store's revision afterwards.
        revision: u64,
        /// How many keys the transaction stored or removed.
        changes: u64,
    },
    /// Nothing has changed, because the condition with this index did not hold.
    Unmet(usize),
}

/// A client of one instance's key-value store. Each method makes one call at a time. To make many calls at
/// once, use [`Client::begin`].
///
/// ```no_run
/// use banyan_api::kvs::{Commit, Kvs};
/// use banyan_api::store::{Condition, Op, Txn};
///
/// # async fn example() -> Result<(), banyan_api::client::Error> {
/// let mut kvs = Kvs::new(banyan_api::Client::from_env());
/// kvs.put("greeting", "hello").await?;
/// assert_eq!(kvs.get("greeting").await?.unwrap(), "hello");
///
/// let lock = Txn {
///     conditions: vec![("lock".into(), Condition::Absent)],
///     ops: vec![Op::Put("lock".into(), "mine".into())],
/// };
/// if let Commit::Unmet(_) = kvs.commit(lock).await? {
///     println!("someone else has the lock");
/// }
/// # Ok(())
/// # }
/// ```
pub struct Kvs {
    client: Client,
}

impl Kvs {
    /// The store that `client` reaches.
    pub fn new(client: Client) -> Self {
        Self { client }
    }

    /// The client, for other calls.
    pub fn client(&mut self) -> &mut Client {
        &mut self.client
    }

    /// The latest value of `key`, all in memory. [`Self::open`] gives it in pieces.
    pub async fn get(&mut self, key: &str) -> Result<Option<Bytes>, Error> {
        match self.open(key, Freshness::Latest).await? {
            Some(download) => download.whole().await.map(Some),
            None => Ok(None),
        }
    }

    /// Stores a value durably. To write a value in pieces, use [`Self::upload`].
    pub async fn put(&mut self, key: &str, value: impl Into<Bytes>) -> Result<(), Error> {
        let value = value.into();
        check_key(key)?;
        let op = match value.len() {
            ..=CHUNK_BYTES => Op::Put(key.into(), value),
            size if size as u64 > MAX_VALUE_BYTES => return Err(Refusal::Value.into()),
            _ => {
                let mut upload = self.upload();
                upload.write(&value).await?;
                upload.finish(key).await?
            }
        };
        self.commit_op(op).await.map(drop)
    }

    /// Removes a key, and says whether it was there.
    pub async fn remove(&mut self, key: &str) -> Result<bool, Error> {
        Ok(self.commit_op(Op::Remove(key.into())).await? > 0)
    }

    /// Removes every key that begins with `prefix`, [`MAX_TXN_STEPS`] at a time. Returns how many there were.
    pub async fn remove_prefix(&mut self, prefix: &str) -> Result<u64, Error> {
        let mut removed = 0;
        loop {
            let Applied::Committed { changes, .. } =
                self.update(Update::RemoveBatch(prefix.into())).await?
            else {
                return Err(Error::Unexpected);
            };
            removed += changes;
            if changes < MAX_TXN_STEPS as u64 {
                return Ok(removed);
            }
        }
    }

    /// Commits a transaction. The uploads that its `Op::Link` operations name cannot be used again, whatever
    /// the outcome.
    pub async fn commit(&mut self, txn: Txn) -> Result<Commit, Error> {
        let uploads = uploads_of(&txn.ops);
        let applied = self.update(Update::Commit(txn)).await;
        self.client.drop_pins(&uploads);
        // Close the uploads now, or they would count toward the user's quota until their pins expired.
        if (applied.as_ref()).is_err_and(|error| error.kind() == Some(ErrorKind::Refused)) {
            self.close(uploads.clone()).await;
        }
        match applied? {
            Applied::Committed { revision, changes } => Ok(Commit::Done { revision, changes }),
            Applied::Unmet(position) => {
                self.close(uploads).await;
                Ok(Commit::Unmet(position as usize))
            }
            Applied::Done | Applied::Pinned(_) => Err(Error::Unexpected),
        }
    }

    /// The store's current version.
    pub async fn version(&mut self) -> Result<Version, Error> {
        self.client.store_version(None).await
    }

    /// Makes every replica garbage-collect or scrub its blobs, and returns their reports.
    pub async fn upkeep(&mut self, kind: MaintenanceKind) -> Result<Vec<MaintenanceReport>, Error> {
        self.client.maintain_store(kind).await
    }

    /// Counts of the blobs that have passed through the client's agent.
    pub async fn traffic(&mut self) -> Result<Traffic, Error> {
        self.client.blob_traffic().await
    }

    /// The store's revision, and the value of `key`. A large value is given only by its hash.
    async fn look_up(
        &mut self,
        key: &str,
        freshness: Freshness,
    ) -> Result<(u64, Option<Value>), Error> {
        check_key(key)?;
        match freshness {
            Freshness::Latest => self.client.latest_value(key.into()).await,
            Freshness::Cached => self.client.cached_value(key.into()).await,
        }
    }

    async fn commit_op(&mut self, op: Op) -> Result<u64, Error> {
        let txn = Txn {
            conditions: Vec::new(),
            ops: vec![op],
        };
        match self.commit(txn).await? {
            Commit::Done { changes, .. } => Ok(changes),
            Commit::Unmet(_) => Err(Error::Unexpected),
        }
    }

    async fn update(&mut self, update: Update) -> Result<Applied, Error> {
        update.check()?;
        self.client.update_store(update).await
    }

    /// Opens a pin, which stays open until the client drops or closes it.
    async fn pin(&mut self, pin_target: PinTarget) -> Result<(PinId, Applied), Error> {
        let pin = PinId(getrandom::u64()?);
        let applied = self.update(Update::Open(pin, pin_target)).await?;
        if applied != Applied::Pinned(None) {
            self.client.keep_pin(pin).await?;
        }
        Ok((pin, applied))
    }

    /// Like [`Self::pin`], but returns `None` if the voters' disks are full or failing. A read can then go on
    /// without a pin, because no garbage collection can run either.
    async fn pin_for_reading(
        &mut self,
        pin_target: PinTarget,
    ) -> Result<Option<(PinId, Applied)>, Error> {
        match self.pin(pin_target).await {
            Err(error) if error.kind() == Some(ErrorKind::Disk) => Ok(None),
            pinned => pinned.map(Some),
        }
    }

    /// Closes pins through the log. A failure is ignored, as a pin that no client keeps open expires by
    /// itself.
    async fn close(&mut self, pins: Vec<PinId>) {
        self.client.drop_pins(&pins);
        if !pins.is_empty() {
            let _ = self.update(Update::Close(pins)).await;
        }
    }
}

fn uploads_of(ops: &[Op]) -> Vec<PinId> {
    let upload = |op: &Op| match op {
        Op::Link { upload, .. } => Some(*upload),
        _ => None,
    };
    ops.iter().filter_map(upload).collect()
}
