//! Loads the user's login environment for a batch script, as `--get-user-env` asks.

use std::ffi::{OsStr, OsString};
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::process::{ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use banyan_protocol::slurm::{self, GET_USER_ENV};
use bstr::ByteSlice;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::unistd::{User, getuid};

use crate::failure::{Context, Outcome};
use crate::{console, sys};

/// How long the user's profile may take, as in Slurm.
const TIMEOUT: Duration = Duration::from_secs(120);
/// The most that the profile and the list of variables may write together.
const MAX_OUTPUT_BYTES: usize = 8 << 20;
/// The search path with which the login shell starts.
const FIRST_PATH: &str = "/usr/local/bin:/usr/bin:/bin";
/// These lines set the variables apart from whatever the profile prints.
const BEGIN: &str = "BANYAN-LOGIN-BEGIN\n";
const END: &str = "\0BANYAN-LOGIN-END\n";
/// What the login shell runs. It suits sh, csh and fish alike.
const PRINT_VARIABLES: &str = "echo BANYAN-LOGIN-BEGIN; /usr/bin/env -0; echo BANYAN-LOGIN-END";
/// The variables that describe the login shell's own process.
const SHELL_STATE: [&str; 4] = ["OLDPWD", "PWD", "SHLVL", "_"];

/// If the job asks for it, adds the login variables that this process lacks to its environment. Call it only
/// before any thread has been started.
pub fn load_login_environment() -> Outcome {
    if std::env::var_os(GET_USER_ENV).is_none() {
        return Ok(());
    }
    let Some(user) = User::from_uid(getuid()).cannot("look the job's user up")? else {
        console::warn("the job has no login environment, as its user is unknown on this node");
        return Ok(());
    };
    let shell = Some(user.shell.as_os_str()).filter(|shell| !shell.is_empty());
    let shell = shell.unwrap_or("/bin/sh".as_ref());
    let basics: [(&str, &OsStr); 5] = [
        ("HOME", user.dir.as_ref()),
        ("LOGNAME", user.name.as_ref()),
        ("PATH", FIRST_PATH.as_ref()),
        ("SHELL", shell),
        ("USER", user.name.as_ref()),
    ];
    let mut command = Command::new(shell);
    // A shell whose name starts with a hyphen is a login shell. Unlike `-l`, that works for csh too.
    let name = user.shell.file_name().unwrap_or("sh".as_ref());
    command.arg0(OsString::from_iter(["-".as_ref(), name]));
    command
        .args(["-c", PRINT_VARIABLES])
        .env_clear()
        .envs(basics);
    if user.dir.is_dir() {
        command.current_dir(&user.dir);
    }
    let output = run_shell(command).cannot("load the login environment")?;
    let variables = parse_variables(&output).unwrap_or_else(|| {
        console::warn(&format!("the login shell {shell:?} gave no environment, so the job has only HOME, LOGNAME, PATH, SHELL and USER of it"));
        Vec::new()
    });
    for (name, value) in variables.into_iter().chain(basics) {
        let is_wanted = !SHELL_STATE.contains(&name) && !slurm::is_job_variable(name.as_bytes());
        if is_wanted && std::env::var_os(name).is_none() {
            sys::set_variable(name, value);
        }
    }
    Ok(())
}

/// Returns what the shell prints, which is nothing if this node lacks the shell.
fn run_shell(mut command: Command) -> io::Result<Vec<u8>> {
    sys::unblock_signals_in(&mut command);
    command.stdin(Stdio::null()).stderr(Stdio::null());
    let mut shell = match command.stdout(Stdio::piped()).spawn() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        spawned => spawned?,
    };
    let output = (shell.stdout.take()).map_or(Ok(Vec::new()), |pipe| read_output(pipe, TIMEOUT));
    shell.kill()?;
    shell.wait()?;
    output
}

/// Reads up to [`END`], and not to the end of the pipe, which a daemon of the profile's may keep open.
fn read_output(mut pipe: ChildStdout, timeout: Duration) -> io::Result<Vec<u8>> {
    let (deadline, mut output, mut chunk) = (Instant::now() + timeout, Vec::new(), [0; 4096]);
    loop {
        let left = deadline.saturating_duration_since(Instant::now());
        let mut watched = [PollFd::new(pipe.as_fd(), PollFlags::POLLIN)];
        if left.is_zero()
            || poll(
                &mut watched,
                PollTimeout::try_from(left).unwrap_or(PollTimeout::MAX),
            )? == 0
        {
            return Err(io::Error::other(format!(
                "the login shell took more than {timeout:?}"
            )));
        }
        let (searched, count) = (
            output.len().saturating_sub(END.len()),
            pipe.read(&mut chunk)?,
        );
        output.extend_from_slice(&chunk[..count]);
        if count == 0 || output[searched..].contains_str(END) {
            return Ok(output);
        }
        if output.len() > MAX_OUTPUT_BYTES {
            let mib = MAX_OUTPUT_BYTES >> 20;
            return Err(io::Error::other(format!(
                "the login shell wrote more than {mib} MiB"
            )));
        }
    }
}

/// The variables in the shell's output, or `None` if the shell did not print them all.
fn parse_variables(output: &[u8]) -> Option<Vec<(&str, &OsStr)>> {
    let (list, _) = output.split_once_str(BEGIN)?.1.split_once_str(END)?;
    let variables = list.split_str("\0").filter_map(|entry| {
        let (name, value) = entry.split_once_str("=")?;
        let name = name.to_str().ok().filter(|name| !name.is_empty())?;
        Some((name, OsStr::from_bytes(value)))
    });
    Some(variables.collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs a shell with this profile, and reads its output.
    fn output_after(profile: &str, timeout: Duration) -> io::Result<Vec<u8>> {
        let mut command = Command::new("/bin/sh");
        command
            .arg("-c")
            .arg(format!("{profile}; {PRINT_VARIABLES}; read line"));
        let mut shell = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let output = read_output(shell.stdout.take().unwrap(), timeout);
        shell.kill()?;
        shell.wait()?;
        output
    }

    #[test]
    fn what_a_profile_prints_is_not_taken_for_variables() {
        let output = output_after("printf 'FAKE=1'; export TWO='a\nb=c'", TIMEOUT).unwrap();
        let variables = parse_variables(&output).unwrap();
        assert!(variables.contains(&("TWO", "a\nb=c".as_ref())));
        assert!(variables.iter().all(|(name, _)| !name.starts_with("FAKE")));
        assert_eq!(
            parse_variables(&output_after("exit", TIMEOUT).unwrap()),
            None
        );
    }

    #[test]
    fn a_profile_that_hangs_or_floods_is_given_up() {
        let hung = output_after("read line", Duration::from_millis(20)).unwrap_err();
        assert!(hung.to_string().contains("took more than"), "{hung}");
        let flood = output_after("exec yes", TIMEOUT).unwrap_err();
        assert!(flood.to_string().contains("wrote more than"), "{flood}");
    }
}
