//! Reading the parts of the state that are stored in blobs, which may have to be fetched first.

use banyan_api::message::Error;
use banyan_base::cbor;
use banyan_store::{Hash, Lookup};
use bytes::Bytes;
use serde::de::DeserializeOwned;

/// Looks a blob up by its hash. If the blob is not on this node, the function starts a fetch and returns
/// `Pending`.
pub type Fetch<'a> = &'a mut dyn FnMut(Hash) -> Lookup<Bytes>;

/// The result of a read that needs blobs.
pub type BlobResult<T> = Result<T, BlobReadError>;

/// Why a read that needs blobs has given no result.
#[derive(Debug)]
pub enum BlobReadError {
    /// A blob is being fetched. Try again when a blob has arrived.
    Pending,
    /// The read has failed for good.
    Failed(Error),
}

impl From<Error> for BlobReadError {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl BlobReadError {
    /// Converts `result` into the answer for a client, or `None` while a blob is still being fetched.
    pub fn if_ready<T>(result: Result<T, Self>) -> Option<Result<T, Error>> {
        match result {
            Ok(answer) => Some(Ok(answer)),
            Err(Self::Failed(error)) => Some(Err(error)),
            Err(Self::Pending) => None,
        }
    }

    pub(crate) fn check_lookup<T>(lookup: Lookup<T>) -> Result<T, Self> {
        match lookup {
            Lookup::Ready(found) => Ok(found),
            Lookup::Pending => Err(Self::Pending),
            Lookup::Lost(hash) => Err(Error::gone(hash).into()),
        }
    }
}

pub(crate) fn load_blob<T: DeserializeOwned>(hash: Hash, fetch: Fetch) -> BlobResult<T> {
    let bytes = BlobReadError::check_lookup(fetch(hash))?;
    Ok(cbor::decode(&bytes).map_err(|_| Error::gone(hash))?)
}
