//! The values of `-w` and `-x`: lists of hosts, and the files that hold such lists.

use std::fs::File;
use std::io::Read;
use std::iter::repeat_n;
use std::path::Path;

use banyan_sched::hostlist::{self, MAX_HOSTS};

use crate::values;

const MAX_FILE_BYTES: u64 = 16 << 20;

/// The value of `-w` or `-x`. A file is read by `read` and not by `parse`, because options are parsed twice
/// and a pipe can be read only once.
#[derive(Clone)]
pub enum HostSource {
    /// A hostlist.
    List(String),
    /// A value with a `/`: a file's path, or else the names of nodes in child instances.
    File(String),
}

impl HostSource {
    /// Checks a hostlist at once, but only stores a path, for `read`.
    pub fn parse(text: &str) -> Result<Self, String> {
        match text {
            "" => Ok(Self::List(String::new())),
            path if path.contains('/') => Ok(Self::File(path.to_owned())),
            list => nodelist(list).map(Self::List),
        }
    }

    /// Reads the file, if there is one, and returns a hostlist that keeps the order and any repeats.
    pub fn read(&self) -> Result<String, String> {
        match self {
            Self::List(list) => Ok(list.clone()),
            Self::File(path) => nodelist(path),
        }
    }
}

/// Parses the value of a job's `-w`: a hostlist whose entries may be `NAME*COUNT`, or, if it has a `/`, a
/// file of such lists. Returns a plain hostlist with all repeats written out.
pub fn nodelist(text: &str) -> Result<String, String> {
    // The names of a child instance's nodes contain a `/` too, but never start with `/` or `.`.
    if text.contains('/') && (text.starts_with(['/', '.']) || Path::new(text).is_file()) {
        return read_file(Path::new(text));
    }
    if !text.contains('*') {
        return values::parse_hostlist(text);
    }
    let mut names = Vec::new();
    add_names(text, &mut names)?;
    fold(&names)
}

/// Reads a file of hostlists, in which `#` starts a comment.
pub fn read_file(path: &Path) -> Result<String, String> {
    let (name, mut bytes) = (path.display(), Vec::new());
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| format!("cannot read the file of hosts {name}: {error}"))?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(format!("{name} has more than {} MiB", MAX_FILE_BYTES >> 20));
    }
    read_lines(&String::from_utf8_lossy(&bytes)).map_err(|error| format!("{name}: {error}"))
}

fn read_lines(text: &str) -> Result<String, String> {
    let mut names = Vec::new();
    for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').lines()) {
        let (line, _) = line.split_once('#').unwrap_or((line, ""));
        for list in line.split_whitespace() {
            add_names(list, &mut names).map_err(|error| format!("line {number}: {error}"))?;
        }
    }
    fold(&names)
}

fn add_names(list: &str, names: &mut Vec<String>) -> Result<(), String> {
    for entry in values::split_hostlist(list) {
        let (hosts, count) = entry.split_once('*').unwrap_or((entry, "1"));
        let Ok(count @ 1..) = count.parse::<usize>() else {
            return Err("a * needs a count from 1, as in n3*4".into());
        };
        for name in hostlist::expand_typed(hosts).map_err(|error| error.to_string())? {
            hostlist::check_path(&name).map_err(|error| error.to_string())?;
            if count > MAX_HOSTS - names.len() {
                return Err(format!("the list has more than {MAX_HOSTS} entries"));
            }
            names.extend(repeat_n(name, count));
        }
    }
    Ok(())
}

fn fold(names: &[String]) -> Result<String, String> {
    match names {
        [] => Err("the list names no node".into()),
        _ => Ok(hostlist::fold(names.iter().map(String::as_str))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_read_as_people_write_it() {
        let list = read_lines("\u{feff}# ranks\r\nb\r\n\r\n a*2 # twice\r\nn[1,3]*2,b, c").unwrap();
        let names = hostlist::expand(&list).unwrap();
        assert_eq!(names.join(" "), "b a a n1 n1 n3 n3 b c");
    }

    #[test]
    fn a_bad_line_is_named() {
        for (text, needle) in [
            ("a\n\nb*0", "line 3: a * needs a count"),
            ("a\nb slots=4", "line 2: "),
            ("a*99999999999", "more than 100000"),
            ("n[0-999999999999]", "more than 100000"),
            ("# nothing", "no node"),
        ] {
            assert!(read_lines(text).unwrap_err().contains(needle), "{text}");
        }
    }
}
