//! PMI-1: a line of `name=value` words. Only `spawn` takes several lines, one for each field.

use bstr::ByteSlice;

use super::{Command, MAX_COMMAND_BYTES, Malformed, require_cmd};

/// Fields whose value is the rest of the line.
const TEXT_FIELDS: [&[u8]; 4] = [b"value", b"message", b"error_msg", b"msg"];

pub fn parse(input: &mut &[u8]) -> Result<Option<Command>, Malformed> {
    *input = input.trim_ascii_start();
    let is_multiline = input.starts_with(b"mcmd=");
    let terminator = if is_multiline { "\nendcmd\n" } else { "\n" };
    let end = input.find(terminator);
    if end.unwrap_or(input.len()) > MAX_COMMAND_BYTES {
        return Err(Malformed::TooLong);
    }
    let Some(end) = end else { return Ok(None) };
    let text = &input[..end];
    *input = &input[end + terminator.len()..];
    let command = match is_multiline {
        // Dropping the first byte turns `mcmd` into an ordinary `cmd`.
        true => parse_lines(&text[1..]),
        false => parse_words(text.strip_suffix(b"\r").unwrap_or(text)),
    };
    require_cmd(command, text).map(Some)
}

fn parse_lines(text: &[u8]) -> Option<Command> {
    let fields = text.lines().map(|line| line.split_once_str("="));
    let fields = fields.map(|field| field.map(|(name, value)| (name.into(), value.into())));
    fields.collect::<Option<_>>().map(Command)
}

fn parse_words(mut line: &[u8]) -> Option<Command> {
    let mut fields = Vec::new();
    while !line.is_empty() {
        let (name, rest) = line
            .split_once_str("=")
            .filter(|field| !field.0.contains(&b' '))?;
        let end = rest
            .find_byte(b' ')
            .filter(|_| !TEXT_FIELDS.contains(&name));
        let (value, rest) = rest.split_at(end.unwrap_or(rest.len()));
        fields.push((name.into(), value.into()));
        line = rest.trim_ascii_start();
    }
    Some(Command(fields))
}

pub fn encode(Command(fields): &Command, out: &mut Vec<u8>) {
    for (name, value) in fields {
        for part in [name, &b"="[..], value, b" "] {
            out.extend_from_slice(part);
        }
    }
    out.pop();
    out.push(b'\n');
}
