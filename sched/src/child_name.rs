//! The name of a child instance, in a form that can be copied.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::hostlist;

/// The name that a parent has for its child, such as `east`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct ChildName([u8; Self::MAX_BYTES]);

impl ChildName {
    /// The longest name. A shorter one is padded with zeros, which no name contains.
    pub const MAX_BYTES: usize = 32;
}

impl TryFrom<String> for ChildName {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        let mut bytes = [0; Self::MAX_BYTES];
        let used = bytes
            .get_mut(..name.len())
            .ok_or_else(|| format!("an instance's name has at most {} bytes", Self::MAX_BYTES))?;
        hostlist::check_name(&name)
            .map_err(|error| error.to_string().replacen("node name", "name", 1))?;
        used.copy_from_slice(name.as_bytes());
        Ok(Self(bytes))
    }
}

impl From<ChildName> for String {
    fn from(name: ChildName) -> Self {
        name.to_string()
    }
}

impl fmt::Display for ChildName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(String::from_utf8_lossy(&self.0).trim_end_matches('\0'))
    }
}

impl fmt::Debug for ChildName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
