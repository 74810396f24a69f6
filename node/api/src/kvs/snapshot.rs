//! Lists one consistent version of the store, however long the listing takes.

use banyan_store::index::Listing;
use banyan_store::{PinId, PinTarget, Value, Version, check_prefix};

use super::{Download, Kvs};
use crate::client::Error;
use crate::message::ErrorKind;

/// The keys under a prefix, and their values, as they were at one moment.
pub struct Snapshot<'a> {
    kvs: &'a mut Kvs,
    pin: Option<PinId>,
    version: Version,
    prefix: String,
    /// The last key returned so far, or `None` after the last page.
    after: Option<String>,
}

impl Kvs {
    /// Begins to list the keys under `prefix`. The current version is pinned until the last page is read.
    pub async fn snapshot(&mut self, prefix: &str) -> Result<Snapshot<'_>, Error> {
        check_prefix(prefix)?;
        let pinned = self.pin_for_reading(PinTarget::Version).await?;
        let pin = pinned.map(|(pin, _)| pin);
        let version = self.client.store_version(pin).await;
        let version = version.inspect_err(|_| self.client.drop_pins(pin.as_slice()))?;
        Ok(Snapshot {
            kvs: self,
            pin,
            version,
            prefix: prefix.into(),
            after: Some(String::new()),
        })
    }

    /// Calls `on_page` with each page of the keys under `prefix`, all from one version. A listing that fits
    /// in one page needs no pin, and so no write.
    pub async fn list<E: From<Error>>(
        &mut self,
        prefix: &str,
        mut on_page: impl FnMut(Vec<(String, Value)>) -> Result<(), E>,
    ) -> Result<(), E> {
        check_prefix(prefix).map_err(Error::from)?;
        let version = self.version().await?;
        match self.page(version, prefix, "").await {
            Ok(Listing { entries, more }) if !more => return on_page(entries),
            Err(error) if error.kind() != Some(ErrorKind::Gone) => return Err(error.into()),
            _ => {}
        }
        let mut snapshot = self.snapshot(prefix).await?;
        while let Some(entries) = snapshot.next_page().await? {
            on_page(entries)?;
        }
        Ok(())
    }

    async fn page(
        &mut self,
        version: Version,
        prefix: &str,
        after: &str,
    ) -> Result<Listing, Error> {
        let Some(root) = version.root else {
            return Ok(Listing::default());
        };
        self.client
            .keys_page(root, version.revision, prefix.into(), after.into())
            .await
    }
}

impl Snapshot<'_> {
    /// The version of the store that is being listed.
    pub fn version(&self) -> Version {
        self.version
    }

    /// The next keys in order, with their values, or `None` at the end.
    pub async fn next_page(&mut self) -> Result<Option<Vec<(String, Value)>>, Error> {
        let Some(after) = &self.after else {
            self.kvs.close(Vec::from_iter(self.pin.take())).await;
            return Ok(None);
        };
        let Listing { entries, more } = self.kvs.page(self.version, &self.prefix, after).await?;
        self.after = entries.last().filter(|_| more).map(|entry| entry.0.clone());
        Ok(Some(entries))
    }

    /// Begins to read values from this snapshot's pages, one after another.
    pub async fn download(
        &mut self,
        values: impl IntoIterator<Item = &Value>,
    ) -> Result<Download<'_>, Error> {
        Download::new(self.kvs, None, values).await
    }
}

impl Drop for Snapshot<'_> {
    fn drop(&mut self) {
        self.kvs.client.drop_pins(self.pin.as_slice());
    }
}
