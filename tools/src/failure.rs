//! How a command ends other than with status 0.

use std::fmt::Display;

use crate::console;

pub type Outcome<T = ()> = Result<T, Failure>;

/// An exit status, and the sentence that explains it if one is due.
#[derive(Debug)]
pub struct Failure {
    pub status: u8,
    pub message: Option<String>,
}

impl Failure {
    pub fn new(message: impl Display) -> Self {
        Self {
            status: 1,
            message: Some(message.to_string()),
        }
    }

    pub fn usage(message: impl Display) -> Self {
        Self::new(message).with_status(2)
    }

    pub fn silent(status: u8) -> Self {
        Self {
            status,
            message: None,
        }
    }

    /// The status that a shell gives a process that `signal` ended.
    pub fn signalled(signal: i32) -> Self {
        Self::silent(128 | signal as u8)
    }

    pub fn with_status(self, status: u8) -> Self {
        Self { status, ..self }
    }

    /// Prints the message, and gives the status.
    pub fn report(self) -> u8 {
        if let Some(message) = &self.message {
            console::warn(message);
        }
        self.status
    }
}

impl<E: std::error::Error> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::new(error)
    }
}

/// Says what was being done when an error that does not know it occurred.
pub trait Context<T> {
    /// Fails with `cannot {action}: {error}`.
    fn cannot(self, action: impl Display) -> Outcome<T>;
}

impl<T, E: Display> Context<T> for Result<T, E> {
    fn cannot(self, action: impl Display) -> Outcome<T> {
        self.map_err(|error| Failure::new(format!("cannot {action}: {error}")))
    }
}
