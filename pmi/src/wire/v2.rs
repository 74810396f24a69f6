//! PMI-2: a length in six characters, then `name=value;` fields, with each `;` in a value doubled.

use bstr::ByteSlice;

use super::{Command, MAX_COMMAND_BYTES, Malformed, require_cmd};

const LENGTH_BYTES: usize = 6;

pub fn parse(input: &mut &[u8]) -> Result<Option<Command>, Malformed> {
    let Some((digits, rest)) = input.split_at_checked(LENGTH_BYTES) else {
        return Ok(None);
    };
    let digits = digits.to_str().ok();
    let length = digits.and_then(|digits| digits.trim().parse().ok());
    let length: usize = length.ok_or_else(|| Malformed::quoting(input))?;
    if length > MAX_COMMAND_BYTES {
        return Err(Malformed::TooLong);
    }
    let Some((text, rest)) = rest.split_at_checked(length) else {
        return Ok(None);
    };
    *input = rest;
    require_cmd(parse_fields(text), text).map(Some)
}

fn parse_fields(mut text: &[u8]) -> Option<Command> {
    let mut fields = Vec::new();
    while !text.is_empty() {
        let (name, rest) = text.split_once_str("=")?;
        text = rest;
        let mut value = Vec::new();
        loop {
            let (part, rest) = text.split_once_str(";")?;
            value.extend_from_slice(part);
            text = rest;
            let Some(rest) = text.strip_prefix(b";") else {
                break;
            };
            value.push(b';');
            text = rest;
        }
        fields.push((name.into(), value.into()));
    }
    Some(Command(fields))
}

pub fn encode(Command(fields): &Command, out: &mut Vec<u8>) {
    let mut text = Vec::new();
    for (name, value) in fields {
        for part in [name, &b"="[..], &value.replace(";", ";;"), b";"] {
            text.extend_from_slice(part);
        }
    }
    out.extend(format!("{:<LENGTH_BYTES$}", text.len()).bytes());
    out.extend(text);
}
