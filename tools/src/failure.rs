//! The error type of all commands: an exit status and an optional message.

use std::any::Any;
use std::fmt::Display;

use banyan_api::client;

use crate::console;

/// The result of a command, or of a step in one.
pub type Outcome<T = ()> = Result<T, Failure>;

/// Why a command exits with a status other than 0. `main` prints the message and exits with the status.
#[derive(Debug)]
pub struct Failure {
    /// The process's exit status.
    pub status: u8,
    /// `None` if the status needs no explanation, as when it is a task's own.
    pub message: Option<String>,
    /// The error of the call to an instance that the failure was converted from, if any.
    pub call_error: Option<Box<client::Error>>,
}

impl Failure {
    /// A general failure, with status 1.
    pub fn new(message: impl Display) -> Self {
        Self {
            message: Some(message.to_string()),
            ..Self::silent(1)
        }
    }

    /// A usage error, with status 2.
    pub fn usage(message: impl Display) -> Self {
        Self::new(message).with_status(2)
    }

    /// A failure without a message.
    pub fn silent(status: u8) -> Self {
        Self {
            status,
            message: None,
            call_error: None,
        }
    }

    /// A silent failure with status 128 + `signal`, as a shell reports a process that the signal killed.
    pub fn signalled(signal: i32) -> Self {
        Self::silent(128 | signal as u8)
    }

    /// Replaces the exit status.
    pub fn with_status(self, status: u8) -> Self {
        Self { status, ..self }
    }

    /// Combines the outcomes of two parts of a command. Of two failures, this reports the first, and
    /// returns the second with the higher status.
    pub fn worse(first: Outcome, second: Outcome) -> Outcome {
        match (first, second) {
            (Err(first), Err(second)) => {
                let status = first.report().max(second.status);
                Err(second.with_status(status))
            }
            (first, second) => first.and(second),
        }
    }

    /// Prints the message, and returns the exit status.
    pub fn report(self) -> u8 {
        if let Some(message) = &self.message {
            console::warn(message);
        }
        self.status
    }
}

impl<E: std::error::Error + Any> From<E> for Failure {
    fn from(error: E) -> Self {
        let failure = Self::new(&error);
        let error: Box<dyn Any> = Box::new(error);
        Self {
            call_error: error.downcast().ok(),
            ..failure
        }
    }
}

/// Adds the action that failed to an error's message.
pub trait Context<T> {
    /// Fails with `cannot {action}: {error}`.
    fn cannot(self, action: impl Display) -> Outcome<T>;
}

impl<T, E: Display> Context<T> for Result<T, E> {
    fn cannot(self, action: impl Display) -> Outcome<T> {
        self.map_err(|error| Failure::new(format!("cannot {action}: {error}")))
    }
}
