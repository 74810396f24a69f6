//! Environments, each stored once however many jobs have it.

use std::sync::Arc;

use imbl::OrdMap;
use serde::{Deserialize, Serialize};

use crate::Environment;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Digest(#[serde(with = "serde_bytes")] [u8; 32]);

/// Each with the number of its holders.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Environments(OrdMap<Digest, (Arc<Environment>, u32)>);

impl Environments {
    pub fn hold(&mut self, environment: Environment) -> Digest {
        let mut hasher = blake3::Hasher::new();
        for text in environment.iter().flat_map(|(name, value)| [name, value]) {
            hasher
                .update(&(text.len() as u64).to_be_bytes())
                .update(text);
        }
        let digest = Digest(hasher.finalize().into());
        self.0
            .entry(digest)
            .or_insert_with(|| (Arc::new(environment), 0))
            .1 += 1;
        digest
    }

    pub fn get(&self, digest: &Digest) -> Option<&Arc<Environment>> {
        self.0.get(digest).map(|(environment, _)| environment)
    }

    pub fn release(&mut self, digest: &Digest) {
        match self.0.get_mut(digest) {
            Some((_, holders)) if *holders > 1 => *holders -= 1,
            _ => _ = self.0.remove(digest),
        }
    }
}
