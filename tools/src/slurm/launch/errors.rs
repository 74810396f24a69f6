//! The exit statuses of errors, and the form of their messages.

use std::fmt::Display;

use super::phrases;
use crate::console;
use crate::failure::Failure;

/// The status for a bad option.
const STATUS_USAGE: u8 = 255;
/// The status of Banyan's own usage errors.
const NATIVE_STATUS_USAGE: u8 = 2;

/// The failure for an option that is wrong or refused.
pub fn invalid(message: impl Display) -> Failure {
    let message = message.to_string();
    // Slurm has another status for a count that is no number.
    let status = if message.contains("<COUNT>") {
        1
    } else {
        STATUS_USAGE
    };
    Failure::new(message).with_status(status)
}

/// Reports an error of `getopt`, which is printed without the word "error".
pub fn syntax(program: &str, message: &str) -> Failure {
    console::warn(message);
    let hint = format!("Try \"{program} --help\" for more information\n");
    let _ = console::write(banyan_api::stream::OutputChannel::Stderr, hint.as_bytes());
    Failure::silent(STATUS_USAGE)
}

/// Converts the failure to build or to queue a job. If Slurm has a phrase for it, this prints Banyan's
/// explanation, and the failure's message becomes `ACTION: PHRASE`.
pub fn refusal(action: &str, failure: Failure) -> Failure {
    let Some(message) = &failure.message else {
        return failure;
    };
    let phrase = failure.call_error.as_deref().and_then(phrases::for_error);
    match (failure.status, phrase) {
        (NATIVE_STATUS_USAGE, _) => invalid(message),
        (_, Some(phrase)) => {
            console::warn(&format!("error: {message}"));
            if let Some(code) = failure.call_error.as_deref().and_then(phrases::limit_code) {
                console::warn(&format!("error: {code}"));
            }
            Failure::new(format!("{action}: {phrase}")).with_status(status_of_errors())
        }
        (_, None) => Failure::new(format!("{action}: {message}")).with_status(status_of_errors()),
    }
}

/// The status for an error of Banyan's, which a script may choose in order to tell it from a task's.
pub fn status_of_errors() -> u8 {
    status_from_variable("SLURM_EXIT_ERROR")
}

/// The status that the variable gives, or else 1.
pub fn status_from_variable(name: &str) -> u8 {
    let status = std::env::var(name).ok().and_then(|text| text.parse().ok());
    status.filter(|&status| status != 0).unwrap_or(1)
}
