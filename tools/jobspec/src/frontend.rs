//! What this crate needs from the program that uses it, and the errors that it hands back.

use banyan_sched::Inherited;

/// Functions through which this crate uses the program's terminal and environment.
#[derive(Clone, Copy)]
pub struct Frontend {
    /// Shows a warning.
    pub warn: fn(&str),
    /// What a job inherits, as [`read_inherited`](crate::read_inherited) gives it. This is called for every
    /// job, so a program whose environment and limits never change should read them only once.
    pub inherited: fn() -> Inherited,
}

/// Why the options could not be turned into a job. Each variant holds a message for the user.
#[derive(Debug)]
pub enum Error {
    /// The options are wrong, or contradict each other.
    Usage(String),
    /// Something else failed, such as finding the current directory.
    Other(String),
}

impl From<String> for Error {
    fn from(message: String) -> Self {
        Self::Usage(message)
    }
}

impl From<Error> for String {
    fn from((Error::Usage(message) | Error::Other(message)): Error) -> Self {
        message
    }
}
