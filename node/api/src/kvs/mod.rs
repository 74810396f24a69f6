//! The key-value store, for programs. Start with [`Kvs`].

mod download;
mod snapshot;
mod upload;
mod watch;

use banyan_store::{
    Applied, CHUNK_BYTES, Hash, Hold, MAX_TXN_STEPS, MAX_VALUE_BYTES, Op, PinId, Refusal, Txn,
    Update, Value, Version, check_key,
};
use bytes::Bytes;

pub use self::download::Download;
pub use self::snapshot::Snapshot;
pub use self::upload::{Restore, Upload};
pub use self::watch::Watch;
use crate::Client;
use crate::client::Error;
use crate::message::{Await, Change, ErrorKind, Query, Read, Request, Response, Upkeep};
use crate::view::{Traffic, Upkept};

/// How new a value must be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Freshness {
    /// It reflects every write that was acknowledged before the read began.
    Latest,
    /// See [`Read::Cached`].
    Cached,
}

/// What came of a transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Commit {
    /// It is durable.
    Done {
        /// The store's revision afterwards.
        revision: u64,
        /// How many keys it stored or removed.
        changes: u64,
    },
    /// Nothing has changed, because the condition at this position did not hold.
    Unmet(usize),
}

/// The store of one instance. Each method makes one call at a time; for many at once, see
/// [`Client::begin`].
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

    /// Stores a value durably. [`Self::upload`] takes one in pieces.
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

    /// Removes every key that begins with `prefix`, [`MAX_TXN_STEPS`] at a time, and counts them.
    pub async fn remove_prefix(&mut self, prefix: &str) -> Result<u64, Error> {
        let mut removed = 0;
        loop {
            let Applied::Committed { changes, .. } =
                self.update(Update::Sweep(prefix.into())).await?
            else {
                return Err(Error::Unexpected);
            };
            removed += changes;
            if changes < MAX_TXN_STEPS as u64 {
                return Ok(removed);
            }
        }
    }

    /// Carries out a transaction. The uploads that it links are used up, whatever comes of it.
    pub async fn commit(&mut self, txn: Txn) -> Result<Commit, Error> {
        let uploads = uploads_of(&txn.ops);
        let applied = self.update(Update::Commit(txn)).await;
        self.client.let_go(&uploads);
        // Its uploads would count toward the user's quota until their pins expired.
        if (applied.as_ref()).is_err_and(|error| error.kind() == Some(ErrorKind::Refused)) {
            self.close(uploads.clone()).await;
        }
        match applied? {
            Applied::Committed { revision, changes } => Ok(Commit::Done { revision, changes }),
            Applied::Unmet(position) => {
                self.close(uploads).await;
                Ok(Commit::Unmet(position as usize))
            }
            _ => Err(Error::Unexpected),
        }
    }

    /// The present version.
    pub async fn version(&mut self) -> Result<Version, Error> {
        self.version_of(None).await
    }

    /// Has every holder of the log collect or check its blobs.
    pub async fn upkeep(&mut self, kind: Upkeep) -> Result<Vec<Upkept>, Error> {
        match self
            .client
            .call(Request::Await(Await::Upkeep(kind)))
            .await?
        {
            Response::Upkept(reports) => Ok(reports),
            _ => Err(Error::Unexpected),
        }
    }

    /// The blobs that have passed through the client's agent.
    pub async fn traffic(&mut self) -> Result<Traffic, Error> {
        match self.client.call(Request::Read(Read::Traffic)).await? {
            Response::Traffic(traffic) => Ok(traffic),
            _ => Err(Error::Unexpected),
        }
    }

    /// The store's revision, and what the index says of `key`.
    async fn look_up(
        &mut self,
        key: &str,
        freshness: Freshness,
    ) -> Result<(u64, Option<Value>), Error> {
        check_key(key)?;
        let request = match freshness {
            Freshness::Latest => Request::Query(Query::Get(key.into())),
            Freshness::Cached => Request::Read(Read::Cached(key.into())),
        };
        match self.client.call(request).await? {
            Response::Value { revision, value } => Ok((revision, value)),
            _ => Err(Error::Unexpected),
        }
    }

    async fn version_of(&mut self, pin: Option<PinId>) -> Result<Version, Error> {
        match self
            .client
            .call(Request::Query(Query::Version(pin)))
            .await?
        {
            Response::Version(version) => Ok(version),
            _ => Err(Error::Unexpected),
        }
    }

    async fn blob(&mut self, hash: Hash) -> Result<Bytes, Error> {
        match self.client.call(Request::Read(Read::Blob(hash))).await? {
            Response::Blob(bytes) => Ok(bytes),
            _ => Err(Error::Unexpected),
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
        let request = Request::Change(Change::Store(update));
        match self.client.call(request).await? {
            Response::Applied(applied) => Ok(applied),
            _ => Err(Error::Unexpected),
        }
    }

    /// Opens a pin, which the client holds until it lets go of it.
    async fn pin(&mut self, hold: Hold) -> Result<(PinId, Applied), Error> {
        let pin = PinId(getrandom::u64()?);
        let applied = self.update(Update::Open(pin, hold)).await?;
        if applied != Applied::Pinned(None) {
            self.client.hold(pin).await?;
        }
        Ok((pin, applied))
    }

    /// Like [`Self::pin`], but a read goes on without one while the disks take no writes, as they
    /// then take no collection either.
    async fn pin_for_reading(&mut self, hold: Hold) -> Result<Option<(PinId, Applied)>, Error> {
        match self.pin(hold).await {
            Err(error) if error.kind() == Some(ErrorKind::Disk) => Ok(None),
            pinned => pinned.map(Some),
        }
    }

    /// A failure is of no concern: pins that nobody holds close by themselves.
    async fn close(&mut self, pins: Vec<PinId>) {
        self.client.let_go(&pins);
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
