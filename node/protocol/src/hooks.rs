//! The administrator's programs that run before, during and after a job: prolog, resize hook and epilog.

use std::time::Duration;

use bstr::BString;
use serde::{Deserialize, Serialize};

/// The programs that a node runs for each job, by their absolute paths.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hooks {
    /// Runs before the job's tasks start.
    pub prolog: Option<BString>,
    /// Runs after the job's tasks have ended.
    pub epilog: Option<BString>,
    /// Runs when other nodes have been removed from the job.
    pub resize: Option<BString>,
    /// How long each program may run.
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
    /// The hook's name, for use in messages.
    pub fn name(self) -> &'static str {
        match self {
            Self::Prolog => "prolog",
            Self::Epilog => "epilog",
            Self::Resize => "resize hook",
        }
    }
}
