//! A batch script: how it is read, and how it is run.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use banyan_jobspec::directives;
use bstr::{BString, ByteSlice};

use crate::failure::{Context, Outcome};

/// The variable that names a file which bash reads before a script.
pub const BASH_ENV: &str = "BASH_ENV";

/// Reads the files that `bash -l` reads before a script, in the same order. Bash expands `BASH_ENV` as if it
/// were in double quotes.
const READ_STARTUP_FILES: &str = r#"
if [ -r /etc/profile ]; then . /etc/profile; fi
if [ -r ~/.bash_profile ]; then . ~/.bash_profile
elif [ -r ~/.bash_login ]; then . ~/.bash_login
elif [ -r ~/.profile ]; then . ~/.profile
fi
eval "if [ -r \"${BASH_ENV-}\" ]; then . \"${BASH_ENV-}\"; fi"
"#;

/// The limit on a script, which is sent in one request with the job's environment.
const MAX_BYTES: u64 = 512 << 10;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// Reads and checks the script at `path`, or on standard input if there is no path.
pub fn read(path: Option<&Path>) -> Result<BString, String> {
    let source: io::Result<Box<dyn Read>> = match path {
        Some(path) => File::open(path).map(|file| Box::new(file) as _),
        None => Ok(Box::new(io::stdin())),
    };
    let mut bytes = Vec::new();
    let read = source.and_then(|reader| reader.take(MAX_BYTES + 1).read_to_end(&mut bytes));
    match read.map_err(|error| error.to_string())? as u64 {
        ..=MAX_BYTES => normalize(&bytes),
        _ => Err(format!("it is longer than {} KiB", MAX_BYTES >> 10)),
    }
}

/// Reads a file that may be a script, in order to look for directives. It tolerates UTF-16 and any line
/// endings. Returns `None` for an ELF binary or an unreadable file.
pub fn peek(path: &Path) -> Option<Vec<u8>> {
    const ELF: &[u8] = b"\x7fELF";
    let (file, mut bytes) = (File::open(path).ok()?, Vec::new());
    let mut magic = (&file).take(ELF.len() as u64);
    magic.read_to_end(&mut bytes).ok()?;
    if bytes == ELF {
        return None;
    }
    file.take(MAX_BYTES).read_to_end(&mut bytes).ok()?;
    if is_utf16(&bytes) {
        bytes.retain(|byte| (1..0x80).contains(byte));
    }
    let text = bytes.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&bytes);
    Some(text.replace("\r\n", "\n").replace("\r", "\n"))
}

fn is_utf16(text: &[u8]) -> bool {
    text.starts_with(b"\xff\xfe") || text.starts_with(b"\xfe\xff")
}

/// Checks a script, and undoes what Windows editors do: a byte-order mark and CRLF line endings. Any other
/// script is kept byte for byte.
fn normalize(bytes: &[u8]) -> Result<BString, String> {
    let text = bytes.strip_prefix(BYTE_ORDER_MARK).unwrap_or(bytes);
    let first = text.lines_with_terminator().next().unwrap_or_default();
    // Only the header is examined, because the rest may be binary data, such as an archive.
    let header = Vec::from_iter(directives::header_lines(text));
    let mut raw_header = text.lines_with_terminator().take(header.len());
    if is_utf16(text) {
        Err("it is in UTF-16; save it as UTF-8".into())
    } else if interpreter(text).is_empty() {
        Err("its first line must name its interpreter, as #!/bin/sh does".into())
    } else if first.trim_ascii_end().contains(&b'\r') {
        Err("its lines end in CR alone; save it with LF or CRLF".into())
    } else if let Some((line, _)) = header.iter().find(|(_, text)| text.contains(&0)) {
        Err(format!("line {line} holds a NUL byte; remove it"))
    } else if raw_header.any(|line| line.ends_with(b"\r\n")) {
        Ok(text.replace("\r\n", "\n").into())
    } else {
        Ok(text.into())
    }
}

/// The interpreter and its optional single argument, from the `#!` line, as Linux reads them.
fn interpreter(text: &[u8]) -> Vec<&[u8]> {
    let line = text.lines().next().unwrap_or_default();
    let line = line.strip_prefix(b"#!").unwrap_or_default().trim_ascii();
    let words = line.splitn(2, u8::is_ascii_whitespace);
    let words = words.map(<[u8]>::trim_ascii);
    words.filter(|word| !word.is_empty()).collect()
}

/// The command line that runs the `stored` script. It calls the interpreter explicitly, so it also works on
/// a `noexec` file system. `command` holds the name that the script was submitted under, and its arguments.
pub fn invocation(stored: &Path, command: &[OsString]) -> io::Result<Vec<OsString>> {
    let text = fs::read(stored)?;
    let mut words = Vec::from_iter(interpreter(&text).into_iter().map(OsStr::from_bytes));
    words.push(stored.as_os_str());
    words.extend(command.iter().skip(1).map(OsString::as_os_str));
    Ok(words.into_iter().map(OsStr::to_owned).collect())
}

/// A login shell's profile may replace PATH, and so lose `bin`, which has Banyan's and Slurm's commands. If
/// `words` start bash as a login shell, this writes a file that puts `bin` back, and returns the file's path for
/// `BASH_ENV`. A profile may replace `BASH_ENV` too, so `words` get `--noprofile`, and the file reads the
/// profiles in bash's place. It first restores `BASH_ENV`, because its path must not reach other nodes, where
/// any user could create it.
pub fn path_keeper(words: &mut Vec<OsString>, bin: &Path) -> Outcome<Option<PathBuf>> {
    let is_login = |option: &[u8]| match option.strip_prefix(b"-") {
        // With -p, bash would not read the file.
        Some(letters) if !letters.starts_with(b"-") => {
            letters.contains(&b'l') && !letters.contains(&b'p')
        }
        _ => option == b"--login",
    };
    if !matches!(&words[..], [shell, option, ..] if Path::new(shell).ends_with("bash") && is_login(option.as_bytes()))
    {
        return Ok(None);
    }
    let quoted =
        |text: &OsStr| shlex::bytes::try_quote(text.as_bytes()).map(|text| text.into_owned());
    let restore = match std::env::var_os(BASH_ENV) {
        Some(own) => [b"BASH_ENV=", &*quoted(&own)?].concat(),
        None => b"unset BASH_ENV".to_vec(),
    };
    let bin_first = [b"PATH=", &*quoted(bin.as_os_str())?, b":$PATH\n"].concat();
    let text = [&restore, READ_STARTUP_FILES.as_bytes(), &bin_first].concat();
    let file = bin.with_file_name("bash_env");
    fs::write(&file, text).cannot(format!("write {}", file.display()))?;
    words.insert(1, "--noprofile".into());
    Ok(Some(file))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_windows_has_done_is_undone() {
        let cleaned = |text: &str| normalize(text.as_bytes());
        assert_eq!(
            cleaned("\u{feff}#!/bin/sh\r\necho\r\n").unwrap(),
            "#!/bin/sh\necho\n"
        );
        assert_eq!(
            cleaned("#!/bin/sh\nexit\n\0\r\n").unwrap(),
            "#!/bin/sh\nexit\n\0\r\n"
        );
        assert_eq!(
            cleaned("#!/bin/sh\n#SBATCH -N 2\r\necho\r\n").unwrap(),
            "#!/bin/sh\n#SBATCH -N 2\necho\n"
        );
        for (text, cause) in [
            ("", "first line"),
            ("\n#!/bin/sh", "first line"),
            ("#! \n", "first line"),
            ("#!/bin/sh\recho\r", "CR alone"),
            ("#!/bin/sh\n# A job.\0\necho\n", "line 2 holds a NUL"),
        ] {
            assert!(cleaned(text).unwrap_err().contains(cause), "{text:?}");
        }
        assert_eq!(
            interpreter(b"#! /usr/bin/env  -S a b \n"),
            [&b"/usr/bin/env"[..], b"-S a b"]
        );
    }
}
