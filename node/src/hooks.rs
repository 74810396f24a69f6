//! The administrator's programs around a job.

use std::time::Duration;

use bstr::BString;
use serde::{Deserialize, Serialize};

/// The programs that a node runs for each job, by their absolute paths.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hooks {
    /// Before the job's tasks.
    pub prolog: Option<BString>,
    /// After them.
    pub epilog: Option<BString>,
    /// When the job has shed other nodes.
    pub resize: Option<BString>,
    /// How long each may run.
    pub timeout: Duration,
}

impl Default for Hooks {
    fn default() -> Self {
        Self {
            prolog: None,
            epilog: None,
            resize: None,
            timeout: Duration::from_secs(300),
        }
    }
}

impl Hooks {
    /// The program of that kind, if there is one.
    pub fn program(&self, kind: HookKind) -> Option<&BString> {
        match kind {
            HookKind::Prolog => self.prolog.as_ref(),
            HookKind::Epilog => self.epilog.as_ref(),
            HookKind::Resize => self.resize.as_ref(),
        }
    }
}

/// One of the [`Hooks`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "they are the fields of `Hooks`")]
pub enum HookKind {
    Prolog,
    Epilog,
    Resize,
}

impl HookKind {
    /// For a sentence.
    pub fn name(self) -> &'static str {
        match self {
            Self::Prolog => "prolog",
            Self::Epilog => "epilog",
            Self::Resize => "resize hook",
        }
    }
}
