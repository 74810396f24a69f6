//! The two text protocols on `PMI_FD`. In both, a command is a list of named fields, one of which is `cmd`.

mod v1;
mod v2;

use bstr::{BString, ByteSlice};

/// The limits on keys and values that the server advertises, and that clients have room for. Both include
/// a C string's NUL.
pub const MAX_KEY_BYTES: usize = 64;
pub const MAX_VALUE_BYTES: usize = 1024;
/// The longest command.
pub const MAX_COMMAND_BYTES: usize = 64 << 10;
/// How much of a malformed command is quoted.
const QUOTED_BYTES: usize = 60;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Version {
    #[default]
    One,
    Two,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Malformed {
    #[error("a PMI command of more than {MAX_COMMAND_BYTES} bytes")]
    TooLong,
    #[error("a spawn whose commands take more than 1 MiB")]
    SpawnTooLong,
    #[error("the malformed PMI command {0:?}")]
    Syntax(BString),
}

impl Malformed {
    pub fn quoting(text: &[u8]) -> Self {
        Self::Syntax(text[..text.len().min(QUOTED_BYTES)].into())
    }
}

/// A command or a reply, as the names and values of its fields in order.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Command(Vec<(BString, BString)>);

impl Command {
    pub fn named(name: impl AsRef<[u8]>) -> Self {
        Self::default().with("cmd", name)
    }

    pub fn with(mut self, field: &str, value: impl AsRef<[u8]>) -> Self {
        self.0.push((field.into(), value.as_ref().into()));
        self
    }

    pub fn get(&self, field: &str) -> Option<&[u8]> {
        let found = self.0.iter().find(|(name, _)| name == field);
        found.map(|(_, value)| value.as_bytes())
    }

    pub fn fields(&self) -> impl Iterator<Item = &(BString, BString)> {
        self.0.iter()
    }

    pub fn number(&self, field: &str) -> Option<i32> {
        self.get(field)?.to_str().ok()?.parse().ok()
    }
}

/// The command that was parsed from `text`, or an error if there is none or it lacks `cmd`.
fn require_cmd(parsed: Option<Command>, text: &[u8]) -> Result<Command, Malformed> {
    let named = parsed.filter(|command| command.get("cmd").is_some());
    named.ok_or_else(|| Malformed::quoting(text))
}

impl Version {
    /// Parses the first command and advances `input` past it. Returns `None` if the command is incomplete.
    pub fn parse(self, input: &mut &[u8]) -> Result<Option<Command>, Malformed> {
        match self {
            Self::One => v1::parse(input),
            Self::Two => v2::parse(input),
        }
    }

    pub fn encode(self, command: &Command, out: &mut Vec<u8>) {
        match self {
            Self::One => v1::encode(command, out),
            Self::Two => v2::encode(command, out),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    /// The commands in `bytes`, which arrive `step` at a time.
    fn parse_all(version: Version, bytes: &[u8], step: usize) -> Result<Vec<Command>, Malformed> {
        let (mut commands, mut buffer) = (Vec::new(), Vec::new());
        for piece in bytes.chunks(step) {
            buffer.extend_from_slice(piece);
            let mut rest = &buffer[..];
            while let Some(command) = version.parse(&mut rest)? {
                commands.push(command);
            }
            buffer = rest.to_vec();
        }
        Ok(commands)
    }

    fn survives(version: Version, pairs: Vec<(String, String)>, step: usize) -> bool {
        let put = |(key, value)| Command::named("put").with("key", key).with("value", value);
        let (commands, mut bytes) = (Vec::from_iter(pairs.into_iter().map(put)), Vec::new());
        commands
            .iter()
            .for_each(|command| version.encode(command, &mut bytes));
        parse_all(version, &bytes, step) == Ok(commands)
    }

    proptest! {
        #[test]
        fn version_1_reads_what_it_writes_however_that_is_cut(
            pairs in vec(("[!-~]{1,9}", "[ -~]{0,30}"), 0..5),
            step in 1..80_usize,
        ) {
            prop_assert!(survives(Version::One, pairs, step));
        }

        #[test]
        fn version_2_reads_what_it_writes_however_that_is_cut(
            pairs in vec(("[;= a\n]{1,9}", "[;= a\n]{0,30}"), 0..5),
            step in 1..80_usize,
        ) {
            prop_assert!(survives(Version::Two, pairs, step));
        }

        #[test]
        fn any_bytes_give_the_same_commands_however_they_are_cut(
            text in "(cmd=|mcmd=spawn\n|endcmd|value=|[a=; \n\r]|[0-9]{1,2} {4,5}){0,16}",
            step in 1..9_usize,
        ) {
            for version in [Version::One, Version::Two] {
                let [cut, whole] = [step, 999].map(|size| parse_all(version, text.as_bytes(), size).ok());
                prop_assert_eq!(&cut, &whole);
                prop_assert!(whole.iter().flatten().all(|command| command.get("cmd").is_some()));
            }
        }
    }

    #[test]
    fn an_endless_command_is_refused_at_its_limit() {
        let line = vec![b'a'; MAX_COMMAND_BYTES + 1];
        assert_eq!(Version::One.parse(&mut &line[1..]), Ok(None));
        assert_eq!(Version::One.parse(&mut &line[..]), Err(Malformed::TooLong));
        assert_eq!(
            Version::Two.parse(&mut &b"999999"[..]),
            Err(Malformed::TooLong)
        );
    }
}
