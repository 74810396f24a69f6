//! A job's burst buffer, from `--bb`, `--bbf` and the `#BB` lines of a script.

use std::io::Read;
use std::path::Path;

use banyan_sched::{BurstBuffer, JobSpec, MAX_DIRECTIVE_BYTES, units};

use crate::directives;

/// Reads a bare size, or directives whose `capacity=SIZE` words add up to the size. Blank text asks for no
/// buffer.
pub(crate) fn parse(text: &str) -> Result<Option<Box<BurstBuffer>>, String> {
    if text.len() > MAX_DIRECTIVE_BYTES {
        return Err(format!(
            "a job's burst buffer directives have at most {MAX_DIRECTIVE_BYTES} bytes"
        ));
    } else if text.trim().is_empty() {
        return Ok(None);
    }
    let mut size = 0_u64;
    for (position, word) in text.split_whitespace().enumerate() {
        let is_bare_size = position == 0 && word.starts_with(|first: char| first.is_ascii_digit());
        if let Some(amount) = word
            .strip_prefix("capacity=")
            .or(is_bare_size.then_some(word))
        {
            let amount = units::parse_mebibytes(amount)
                .map_err(|error| format!("bad size of the burst buffer: {error}"))?;
            size = size.saturating_add(amount);
        }
    }
    if size == 0 {
        return Err("a burst buffer needs a size, as in capacity=100G".into());
    }
    Ok(Some(Box::new(BurstBuffer {
        size,
        directives: text.into(),
    })))
}

/// Reads the file of `--bbf`.
pub(crate) fn read_file(path: &Path) -> Result<Option<Box<BurstBuffer>>, String> {
    let mut text = String::new();
    let read = |file: std::fs::File| {
        file.take(MAX_DIRECTIVE_BYTES as u64 + 1)
            .read_to_string(&mut text)
    };
    (std::fs::File::open(path).and_then(read))
        .map_err(|error| format!("cannot read --bbf {}: {error}", path.display()))?;
    parse(&text)
}

/// Appends the `#BB` lines in the header of `script` to the job's directives.
pub fn add_script_lines(spec: &mut JobSpec, script: &[u8]) -> Result<(), String> {
    let mut lines = Vec::from_iter(
        spec.burst_buffer
            .iter()
            .map(|buffer| buffer.directives.trim_end()),
    );
    let given = lines.len();
    for (number, line) in directives::header_lines(script) {
        if directives::is_for_burst_buffer(line) {
            lines.push(
                str::from_utf8(line)
                    .map_err(|_| format!("line {number} of the script is not UTF-8"))?,
            );
        }
    }
    if lines.len() > given {
        spec.burst_buffer = parse(&lines.join("\n"))
            .map_err(|error| format!("in the script's #BB lines: {error}"))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_size_is_bare_or_the_sum_of_the_capacities() {
        for (text, size) in [
            ("10", 10),
            ("2G in=/a", 2048),
            ("pool=a capacity=1GiB\ncapacity=5M", 1029),
        ] {
            let buffer = parse(text).unwrap().unwrap();
            assert_eq!((buffer.size, &*buffer.directives), (size, text));
        }
        for text in ["pool=a", "capacity=lots", "0", &"capacity=1 ".repeat(400)] {
            assert!(parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_scripts_lines_follow_the_option() {
        let mut spec = JobSpec {
            burst_buffer: parse("1G").unwrap(),
            ..JobSpec::default()
        };
        add_script_lines(
            &mut spec,
            b"#!/bin/sh\n#BB in=/a\n#BBQ\ntrue\n#BB capacity=9G\n",
        )
        .unwrap();
        let buffer = spec.burst_buffer.unwrap();
        assert_eq!((buffer.size, &*buffer.directives), (1024, "1G\n#BB in=/a"));
    }
}
