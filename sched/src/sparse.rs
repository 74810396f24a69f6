//! A group of fields that few jobs set.

use std::hash::{Hash, Hasher};
use std::ops::{Deref, DerefMut};

use serde::{Deserialize, Serialize};

/// A type whose default value can be borrowed without being built.
pub trait SharedDefault: Default + PartialEq + 'static {
    /// A value that equals [`Default::default`].
    fn shared_default() -> &'static Self;
}

/// Behaves as a `T`, but takes only the memory of a pointer until it is first changed.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Sparse<T>(Option<Box<T>>);

impl<T: SharedDefault> Sparse<T> {
    /// Whether any field differs from its default.
    pub fn is_set(&self) -> bool {
        (self.0.as_deref()).is_some_and(|value| value != T::shared_default())
    }
}

impl<T: SharedDefault> Deref for Sparse<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_deref().unwrap_or_else(|| T::shared_default())
    }
}

impl<T: SharedDefault> DerefMut for Sparse<T> {
    fn deref_mut(&mut self) -> &mut T {
        self.0.get_or_insert_default()
    }
}

impl<T: SharedDefault> PartialEq for Sparse<T> {
    fn eq(&self, other: &Self) -> bool {
        (self.0.is_none() && other.0.is_none()) || **self == **other
    }
}

impl<T: SharedDefault + Eq> Eq for Sparse<T> {}

impl<T: SharedDefault + Hash> Hash for Sparse<T> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.is_set().then_some(&**self).hash(state);
    }
}
