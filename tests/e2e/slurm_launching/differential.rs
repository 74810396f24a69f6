//! The same command lines on a real Slurm and on Banyan must give the same output and status.
//!
//! The files in `cases` are shell scripts. Each paragraph is a case, which runs in an empty directory after
//! `prelude.sh`. Only standard output is compared, so a case prints the files, variables and error texts
//! that it is about.

use std::path::Path;
use std::process::Command;

use banyan_tests::{RunCaptured, Slurm};

use super::Site;

const PRELUDE: &str = include_str!("cases/prelude.sh");
const SETTINGS: &str = "DefMemPerCPU=100\nSchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1\n";

/// What a case has printed, with its status and without the name of its directory.
struct Transcript {
    text: String,
    stderr: String,
}

fn run_case(mut shell: Command, directory: &Path, nodes: [&str; 2], case: &str) -> Transcript {
    std::fs::create_dir(directory).unwrap();
    shell.current_dir(directory).env("PWD", directory);
    shell.env("FIRST", nodes[0]).env("SECOND", nodes[1]);
    let finished = shell
        .env_remove("TMPDIR")
        .arg(format!("{PRELUDE}\n{case}"))
        .run();
    let text = finished.text().replace(directory.to_str().unwrap(), "DIR");
    assert!(
        !text.is_empty(),
        "{case}\nprints nothing:\n{}",
        finished.stderr
    );
    Transcript {
        text: format!("{text}status {}", finished.status),
        stderr: finished.stderr,
    }
}

/// Gives Slurm's nodes the names of Banyan's.
fn rename_nodes(text: &str) -> String {
    let words = text.split_inclusive(|c: char| !c.is_alphanumeric());
    let rename = |word: &str| match word.split_at_checked(2) {
        Some(("s1", rest)) if !rest.starts_with(char::is_alphanumeric) => format!("n0{rest}"),
        Some(("s2", rest)) if !rest.starts_with(char::is_alphanumeric) => format!("n1{rest}"),
        _ => word.to_owned(),
    };
    String::from_iter(words.map(rename)).replace("s[1-2]", "n[0-1]")
}

/// Whether a job of Slurm has to wait depends on whether Slurm has finished cleaning up after the last one.
fn without_waits(text: &str) -> String {
    let is_about_waiting = |line: &str| {
        line.ends_with(" queued and waiting for resources\n")
            || line.ends_with(" has been allocated resources\n")
    };
    String::from_iter((text.split_inclusive('\n')).filter(|line| !is_about_waiting(line)))
}

fn compare(cases: &str) {
    let cases = Vec::from_iter(cases.split("\n\n"));
    let run_all = |shell: &dyn Fn() -> Command, base: &Path, nodes| {
        let run =
            |(number, case)| run_case(shell(), &base.join(format!("case{number}")), nodes, case);
        Vec::from_iter(cases.iter().copied().enumerate().map(run))
    };
    let (expected, found) = std::thread::scope(|scope| {
        let theirs = scope.spawn(|| {
            let slurm = Slurm::with_cpus(2, 4, SETTINGS);
            run_all(&|| slurm.command("sh -c"), slurm.directory(), ["s1", "s2"])
        });
        let site = Site::usual();
        let ours = run_all(&|| site.shell_command(), site.directory(), ["n0", "n1"]);
        (theirs.join().unwrap(), ours)
    });
    let mut differences = String::new();
    for ((case, expected), found) in cases.iter().zip(expected).zip(found) {
        let wanted = rename_nodes(&without_waits(&expected.text));
        if wanted != found.text {
            differences += &format!(
                "\n{case}\n--- Slurm\n{wanted}\n{}--- Banyan\n{}\n{}",
                expected.stderr, found.text, found.stderr
            );
        }
    }
    assert!(differences.is_empty(), "{differences}");
}

#[test]
fn sbatch_does_as_slurms() {
    compare(include_str!("cases/sbatch.sh"));
}

#[test]
fn srun_and_salloc_do_as_slurms() {
    compare(include_str!("cases/srun.sh"));
}

#[test]
fn steps_get_what_they_get_under_slurm() {
    compare(include_str!("cases/steps.sh"));
}
