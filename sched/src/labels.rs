//! Free text that a user attaches to a job.

use serde::{Deserialize, Serialize};

/// The longest label.
pub const MAX_LABEL_BYTES: usize = 1024;

/// Free text that a user attaches to a job. Every label is stored, listed, and can be changed until the job
/// ends. Labels exist from cluster version 2 on.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "Option::is_none")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Labels {
    /// Any note of the user's.
    pub comment: Option<String>,
    /// The account that the job is charged to.
    pub account: Option<String>,
    /// The job's quality of service.
    pub qos: Option<String>,
    /// The job's workload characterisation key.
    pub wckey: Option<String>,
}

impl Labels {
    /// Each label as `(name, text)`. The name is also that of the label's command-line option, and its key in
    /// JSON.
    pub fn entries(&self) -> [(&'static str, Option<&str>); 4] {
        let Self {
            comment,
            account,
            qos,
            wckey,
        } = self;
        [
            ("comment", comment),
            ("account", account),
            ("qos", qos),
            ("wckey", wckey),
        ]
        .map(|(name, text)| (name, text.as_deref()))
    }

    /// These labels after an update. An empty text in `update` removes a label.
    pub(crate) fn updated(&self, update: &Self) -> Self {
        let newest = |old: &Option<String>, new: &Option<String>| {
            let text = new.as_ref().or(old.as_ref());
            text.filter(|text| !text.is_empty()).cloned()
        };
        Self {
            comment: newest(&self.comment, &update.comment),
            account: newest(&self.account, &update.account),
            qos: newest(&self.qos, &update.qos),
            wckey: newest(&self.wckey, &update.wckey),
        }
    }

    /// The texts of the labels that are set.
    pub fn texts(&self) -> impl Iterator<Item = &str> {
        self.entries().into_iter().filter_map(|(_, text)| text)
    }

    pub(crate) fn check(&self) -> Result<(), String> {
        for (name, text) in self.entries() {
            if text.is_some_and(|text| text.len() > MAX_LABEL_BYTES) {
                return Err(format!(
                    "a job's {name} has at most {MAX_LABEL_BYTES} bytes"
                ));
            }
        }
        Ok(())
    }
}
