//! The phrases of Slurm's that tools look for when a job is refused.
//!
//! An instance's refusals are stored and sent as sentences of one [`ErrorKind`], so only their form tells them
//! apart. The end-to-end test `each_refusal_has_slurms_phrase` provokes every form, and so fails if one is
//! reworded.

use banyan_api::client::Error;
use banyan_api::message::ErrorKind;
use banyan_sched::Restriction;

use crate::slurm::limit_codes::restriction_code;

const INVALID_ACCOUNT: &str = "Invalid account or account/partition combination specified";
const INVALID_QOS: &str = "Invalid qos specification";

/// Each phrase, after the form of the refusals that it stands for. A form must match the whole message. In it,
/// `*` is any text, and `""` is any quoted name. The first match counts.
#[rustfmt::skip]
const FORMS: [(&str, &str); 21] = [
    (r#"there is no partition ""; *"#, "Invalid partition name specified"),
    (r#"there is no node ""; *"#, "Invalid node name specified"),
    (r#"there is no licence ""; *"#, "Invalid license specification"),
    (r#"there is no job * to depend on; *"#, "Job dependency problem"),
    (r#"partition "" is draining, *"#, "Required partition not available (inactive or drain)"),
    (r#"there is no account ""; *"#, INVALID_ACCOUNT),
    (r#"user "" has no *account; *"#, INVALID_ACCOUNT),
    (r#"user "" is no member of account *"#, INVALID_ACCOUNT),
    (r#"user "" in account * cannot use partition *"#, INVALID_ACCOUNT),
    (r#"partition "" does not allow account *"#, INVALID_ACCOUNT),
    (r#"partition "" is only for some accounts or QOS*"#, INVALID_ACCOUNT),
    (r#"there is no QOS ""; *"#, INVALID_QOS),
    (r#"user "" in account * may not use QOS *"#, INVALID_QOS),
    (r#"partition "" * QOS ""*"#, INVALID_QOS),
    (r#"partition "" is only for the groups *"#, "User's group not permitted to use this partition"),
    (r#"the job would * the limit *=* of *"#, "Job violates accounting/QOS policy (job submit limit, user's size and/or time limits)"),
    (r#"the job asks for *, but partition "" allows *"#, "Requested time limit is invalid (missing or exceeds some limit)"),
    (r#"a heterogeneous job * cannot be an array"#, "Invalid job array specification"),
    (r#"the job needs *the features ""*"#, "Invalid feature specification"),
    (r#"the job needs * has room for * such task*"#, "More processors requested than permitted"),
    (r#"the job needs *; ask for less"#, "Requested node configuration is not available"),
];

/// Slurm's phrase for the error with which a submission has failed, if it has one.
pub fn for_error(error: &Error) -> Option<&'static str> {
    match error {
        Error::NoAgent { .. } | Error::Silence { .. } | Error::HungUp => {
            Some("Unable to contact slurm controller (connect failure)")
        }
        Error::Instance(error) if error.kind == ErrorKind::Unavailable => {
            Some("Socket timed out on send/recv operation")
        }
        Error::Instance(error) => {
            let message = without_names(&error.message);
            let found = FORMS.iter().find(|(form, _)| has_form(&message, form));
            found.map(|&(_, phrase)| phrase)
        }
        _ => None,
    }
}

/// Slurm's code for the limit that has refused a job, such as `QOSMaxWallDurationPerJobLimit`.
pub fn limit_code(error: &Error) -> Option<&'static str> {
    let Error::Instance(error) = error else {
        return None;
    };
    let message = without_names(&error.message);
    let (_, rest) = message
        .strip_prefix("the job would ")?
        .split_once(" the limit ")?;
    let (name, rest) = rest.split_once('=')?;
    let limit = name.parse().ok()?;
    Some(restriction_code(match rest.contains(" of QOS ") {
        true => Restriction::QosLimit(limit),
        false => Restriction::AssociationLimit(limit),
    }))
}

/// Empties the quotes in `message`. They hold the user's own text, with Rust's escapes.
fn without_names(message: &str) -> String {
    let (mut is_quoted, mut is_escaped) = (false, false);
    let is_kept = |&character: &char| {
        let is_quote = character == '"' && !is_escaped;
        is_escaped = character == '\\' && !is_escaped;
        is_quoted ^= is_quote;
        is_quote || !is_quoted
    };
    message.chars().filter(is_kept).collect()
}

fn has_form(message: &str, form: &str) -> bool {
    let mut parts = form.split('*');
    let (start, end) = (parts.next().unwrap_or(""), parts.next_back().unwrap_or(""));
    let middle = (message.strip_prefix(start)).and_then(|rest| rest.strip_suffix(end));
    let skip_past = |rest, part| Some(str::split_once(rest, part)?.1);
    middle.is_some_and(|middle| parts.try_fold(middle, skip_past).is_some())
}

#[cfg(test)]
mod tests {
    use banyan_api::message;
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn an_instance_without_a_leader_has_the_phrase_that_tools_retry() {
        let error = message::Error::new(ErrorKind::Unavailable, "in any words");
        let phrase = for_error(&error.into());
        assert_eq!(phrase, Some("Socket timed out on send/recv operation"));
    }

    proptest! {
        #[test]
        fn no_name_changes_the_phrase(name in r#"(the features |"|\\|.){0,6}"#) {
            let message = format!("the job needs 2 licences for {name:?}, but has 1; ask for less");
            let phrase = for_error(&message::Error::refused(message).into());
            prop_assert_eq!(phrase, Some("Requested node configuration is not available"));
        }
    }
}
