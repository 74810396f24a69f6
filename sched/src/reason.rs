//! How the replicated state stores why something happened.

use std::fmt;
use std::marker::PhantomData;

use serde::de::{self, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

use crate::ClusterVersion;

/// Why something happened. `Display` words it for users.
///
/// Applying a log entry stores a *fact*, which is an enum value of type `F`, and not the text that it
/// displays as. So replicas have the same state even if their releases word the fact differently.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub enum Reason<F> {
    /// Text that came in an entry, such as a user's or a keeper's, or a fact that was converted to text under
    /// cluster version 1. It is encoded as a bare string, like every reason that release 0.1 stores.
    Text(String),
    /// Made by [`Reason::new`]. It is encoded in an array, because a fact without fields would otherwise be a
    /// bare string too, and look like `Text`.
    #[non_exhaustive]
    Fact(Box<[F; 1]>),
}

impl<F: fmt::Display> Reason<F> {
    /// The reason to store for `fact`. Under cluster version 1 that is its wording, which must be what
    /// release 0.1 stores.
    pub fn new(fact: F, version: ClusterVersion) -> Self {
        match version >= ClusterVersion::V2 {
            true => Self::Fact(Box::new([fact])),
            false => Self::Text(fact.to_string()),
        }
    }

    /// The text, unless this is a fact. Code that applies log entries may depend on this text, but never on
    /// the wording of a fact.
    pub fn as_text(&self) -> Option<&str> {
        match self {
            Self::Text(text) => Some(text),
            Self::Fact(_) => None,
        }
    }
}

impl<F> From<String> for Reason<F> {
    fn from(text: String) -> Self {
        Self::Text(text)
    }
}

impl<F> From<&str> for Reason<F> {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

impl<F: fmt::Display> fmt::Display for Reason<F> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Text(text) => f.write_str(text),
            Self::Fact(fact) => fact[0].fmt(f),
        }
    }
}

/// This is written by hand, because a derived implementation would copy each reason into a buffer, to try one
/// variant after the other.
impl<'de, F: Deserialize<'de>> Deserialize<'de> for Reason<F> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ReasonVisitor(PhantomData))
    }
}

struct ReasonVisitor<F>(PhantomData<F>);

impl<'de, F: Deserialize<'de>> Visitor<'de> for ReasonVisitor<F> {
    type Value = Reason<F>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a string, or an array of one fact")
    }

    fn visit_str<E>(self, text: &str) -> Result<Self::Value, E> {
        Ok(text.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Self::Value, A::Error> {
        Box::deserialize(de::value::SeqAccessDeserializer::new(items)).map(Reason::Fact)
    }
}
