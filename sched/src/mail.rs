//! Which mail a job's user wants, and where it goes.

use std::collections::BTreeSet;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// The longest [`MailRequest::recipients`], and the most addresses in it.
const MAX_RECIPIENT_BYTES: usize = 256;
const MAX_RECIPIENTS: usize = 8;

/// One of the values of `--mail-type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum MailType {
    /// The job has started.
    Begin,
    /// The job has ended.
    End,
    /// The job has ended, and has neither completed nor been cancelled.
    Fail,
    /// The job has gone back to the queue.
    Requeue,
    /// The job's dependency can no longer be met.
    InvalidDependency,
    /// The job's burst buffer has been staged out.
    StageOut,
    /// The job has used this percentage of its time limit. At 100, the limit has ended it.
    TimeLimit(u8),
    /// Not an event: each member of an array sends its own mail.
    ArrayTasks,
}

impl MailType {
    /// The first six are what `ALL` stands for.
    const NAMES: [(&str, Self); 11] = [
        ("BEGIN", Self::Begin),
        ("END", Self::End),
        ("FAIL", Self::Fail),
        ("REQUEUE", Self::Requeue),
        ("INVALID_DEPEND", Self::InvalidDependency),
        ("STAGE_OUT", Self::StageOut),
        ("TIME_LIMIT", Self::TimeLimit(100)),
        ("TIME_LIMIT_90", Self::TimeLimit(90)),
        ("TIME_LIMIT_80", Self::TimeLimit(80)),
        ("TIME_LIMIT_50", Self::TimeLimit(50)),
        ("ARRAY_TASKS", Self::ArrayTasks),
    ];
}

/// The value of `--mail-type`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct MailTypes(pub BTreeSet<MailType>);

impl MailTypes {
    /// Whether the user has asked for this type.
    pub fn has(&self, wanted: MailType) -> bool {
        self.0.contains(&wanted)
    }
}

impl FromStr for MailTypes {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut types = BTreeSet::new();
        for word in text.split(',').map(str::trim) {
            match (&*word.to_ascii_uppercase(), MailType::NAMES) {
                ("NONE", _) => {}
                ("ALL", names) => types.extend(names[..6].iter().map(|&(_, kind)| kind)),
                (upper, names) => {
                    let found = names
                        .iter()
                        .find(|(name, _)| *name == upper)
                        .ok_or_else(|| {
                            format!(
                                "{word:?} is not NONE, ALL, {}",
                                names.map(|(name, _)| name).join(", ")
                            )
                        })?;
                    types.insert(found.1);
                }
            }
        }
        Ok(Self(types))
    }
}

impl std::fmt::Display for MailTypes {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        let named = MailType::NAMES.iter().filter(|&&(_, kind)| self.has(kind));
        match &*Vec::from_iter(named.map(|&(name, _)| name)).join(",") {
            "" => formatter.write_str("NONE"),
            names => formatter.write_str(names),
        }
    }
}

/// The mail that a job sends.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct MailRequest {
    /// When mail is sent.
    pub types: MailTypes,
    /// Addresses, joined by commas. Empty stands for the job's user.
    pub recipients: String,
}

impl MailRequest {
    /// Refuses addresses that a mail program could take for an option, a file, a command or a header.
    pub fn check(&self) -> Result<(), String> {
        let addresses = || self.recipients.split_terminator(',');
        if self.recipients.len() > MAX_RECIPIENT_BYTES || addresses().count() > MAX_RECIPIENTS {
            return Err(format!(
                "mail goes to at most {MAX_RECIPIENTS} addresses, of {MAX_RECIPIENT_BYTES} bytes together"
            ));
        }
        let is_named = |kind: &MailType| MailType::NAMES.iter().any(|(_, named)| named == kind);
        match addresses().find(|address| !is_mail_address(address)) {
            Some(address) => Err(format!(
                "{address:?} is neither a mail address nor a user's name"
            )),
            None if self.types.0.iter().all(is_named) => Ok(()),
            None => Err("mail can be sent at 50, 80, 90 and 100% of the time limit".into()),
        }
    }
}

/// Whether `text` is a plain address or a user's name.
pub fn is_mail_address(text: &str) -> bool {
    let is_allowed = |character: char| character.is_alphanumeric() || "@._-+='".contains(character);
    text.starts_with(|first: char| first.is_alphanumeric() || first == '_')
        && text.chars().all(is_allowed)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn only_plain_addresses_pass() {
        let check = |recipients: &str| {
            let (types, recipients) = (MailTypes::default(), recipients.into());
            MailRequest { types, recipients }.check().is_ok()
        };
        assert_eq!(
            ["", "ada", "a.b+c@example.org,o'neil@example.org"].map(check),
            [true; 3]
        );
        let bad = [
            "-Xfile",
            "|sh",
            "/etc/x",
            "+folder",
            "a\nBcc: b",
            "a b",
            "a,,b",
            &"a,".repeat(9),
        ];
        assert_eq!(bad.map(check), [false; 8]);
    }

    proptest! {
        #[test]
        fn what_is_read_reads_back(text in "((?i)all|none|end|fail|time_limit(_[589]0)?|é| |,){0,6}") {
            if let Ok(types) = text.parse::<MailTypes>() {
                prop_assert_eq!(types.to_string().parse(), Ok(types));
            }
        }
    }
}
