//! `sbcast`: copies a file to every node of a job. An exec on each node reads the file from its input.

use std::ffi::OsString;
use std::fs::{File, Metadata};
use std::os::unix::fs::MetadataExt;

use banyan_api::Client;
use banyan_sched::{JobKind, Stdin};

use super::getopt::Takes::{Nothing, OptionalValue, Value};
use super::getopt::{self, OptionSpec, Order};
use super::launch::{Target, find_target};
use crate::failure::{Context, Failure, Outcome};
use crate::job::{self, FRONTEND};
use crate::run::PlainReporter;
use crate::runtime::block_on;
use crate::{choose_instances, console, run};

const OPTIONS: [OptionSpec; 16] = [
    ("compress", Some('C'), OptionalValue),
    ("exclude", None, Value),
    ("fanout", None, Value),
    ("force", Some('f'), Nothing),
    ("help", None, Nothing),
    ("jobid", Some('j'), Value),
    ("no-allocation", Some('Z'), Nothing),
    ("nodelist", Some('w'), Value),
    ("preserve", Some('p'), Nothing),
    ("send-libs", None, OptionalValue),
    ("size", Some('s'), Value),
    ("timeout", Some('t'), Value),
    ("treewidth", Some('F'), Value),
    ("usage", None, Nothing),
    ("verbose", Some('v'), Nothing),
    ("version", Some('V'), Nothing),
];

const HELP: &str = "Usage: sbcast [OPTION...] SOURCE DEST

  -f, --force             Replace DEST if it exists
  -j, --jobid=ID[.STEP]   The job or step whose nodes get the file [default: $SLURM_JOB_ID]
  -p, --preserve          Keep the file's times
  -w, --nodelist=HOSTS    Copy the file only to these nodes of the job
      --help, --usage     Print this help
  -V, --version           Print the version

Accepted, and without effect here:
  --compress --exclude --fanout --size --timeout --treewidth --verbose

Refused:
  --no-allocation --send-libs
";

/// Fails with `EEXIST` if the destination exists. All nodes run this before any writes, because they may share
/// a file system.
const CHECK: &str = r#"[ ! -e "$1" ] || { echo "$1: File exists" >&2; exit 17; }"#;
/// Takes the destination, the size, the mode, and perhaps the times of access and of change. Only a whole file
/// gets the destination's name.
const COPY: &str = r#"set -e
[ ! -d "$1" ] || { echo "$1: Is a directory" >&2; exit 21; }
part=$(mktemp "${1%/*}/.sbcast.XXXXXX")
trap 'rm -f "$part"' EXIT
trap 'exit 1' HUP INT TERM
cat >"$part"
[ "$(wc -c <"$part")" = "$2" ] || { echo "$1: the source has changed, or was cut short" >&2; exit 1; }
chmod "$3" "$part"
[ -z "$4" ] || { touch -a -d "@$4" "$part"; touch -m -d "@$5" "$part"; }
mv -fT "$part" "$1""#;

#[derive(Default)]
struct Options {
    replaces: bool,
    keeps_times: bool,
    job: Option<OsString>,
    hosts: Option<String>,
}

/// Runs `sbcast`.
pub fn main(words: Vec<OsString>) -> Outcome {
    let arguments = getopt::parse(&OPTIONS, Order::Mixed, words).map_err(Failure::new)?;
    let is_set = |name| std::env::var_os(name).is_some();
    let mut options = Options {
        replaces: is_set("SBCAST_FORCE"),
        keeps_times: is_set("SBCAST_PRESERVE"),
        ..Options::default()
    };
    let from_variable =
        std::env::var_os("SBCAST_SEND_LIBS").map(|value| ("send-libs", Some(value)));
    for (name, value) in from_variable.into_iter().chain(arguments.options) {
        let text = value.as_deref().unwrap_or_default().to_string_lossy();
        match name {
            "help" | "usage" => return console::print(HELP),
            "version" => return super::print_version(),
            "force" => options.replaces = true,
            "preserve" => options.keeps_times = true,
            "jobid" => options.job = value,
            "nodelist" => options.hosts = Some(text.into()),
            "send-libs" if ["no", "n"].contains(&&*text) => {}
            "no-allocation" | "send-libs" => {
                return Err(Failure::new(format!("--{name} is not supported")));
            }
            _ => {}
        }
    }
    let [source, destination] = &arguments.operands[..] else {
        return Err(Failure::new("Need two file names: SOURCE and DEST"));
    };
    let (inside, step) = match find_target(options.job.as_ref())? {
        Target::NewJob => {
            return Err(Failure::new(
                "Need a job id to run this command.  Run from within a Slurm job or use the --jobid option.",
            ));
        }
        Target::EnclosingJob => (None, None),
        Target::Job(path) => match path.split_last().filter(|(job, _)| !job.is_root()) {
            Some((job, step)) => (Some(job), Some(step)),
            None => (Some(path), None),
        },
    };
    let action = format!("read {}", source.display());
    let file = (File::open(source).cannot(&action)).map_err(|failure| failure.with_status(255))?;
    let metadata = file.metadata().cannot(&action)?;
    if !metadata.is_file() {
        return Err("it is not a regular file").cannot(&action);
    }
    nix::unistd::dup2_stdin(&file).cannot(&action)?;
    let destination = std::path::absolute(destination).cannot("find the destination")?;
    let destination = [destination.into_os_string()];

    let instances = choose_instances(None, false, inside, false)?;
    block_on(async {
        if let Some(step) = step.filter(|_| options.hosts.is_none()) {
            let read = async |mut client: Client| Ok(client.job(step).await?.info.nodelist);
            options.hosts = Some(instances.in_default(read).await?);
        }
        if !options.replaces {
            let check = async |client| run_script(client, &options, CHECK, &destination).await;
            instances.in_default(check).await?;
        }
        let arguments = [&destination[..], &describe(&metadata, &options)].concat();
        let copy = async |client| run_script(client, &options, COPY, &arguments).await;
        instances.in_default(copy).await
    })
}

/// The arguments of [`COPY`] that follow the destination.
fn describe(file: &Metadata, options: &Options) -> Vec<OsString> {
    let times = [file.atime(), file.mtime()].into_iter();
    let times = times
        .filter(|_| options.keeps_times)
        .map(|time| time.to_string());
    let words = [file.len().to_string(), format!("{:o}", file.mode() & 0o777)];
    words.into_iter().chain(times).map(OsString::from).collect()
}

async fn run_script(
    client: Client,
    options: &Options,
    script: &str,
    arguments: &[OsString],
) -> Outcome {
    let shell = ["/bin/sh", "-c", script, "sbcast"].map(OsString::from);
    let command = [&shell, arguments].concat();
    let mut exec = job::inherit(JobKind::Exec, &command, FRONTEND).map_err(job::failure)?;
    exec.spec.request.hosts = options.hosts.clone();
    // The current directory need not exist on the other nodes.
    exec.spec.process.directory = "/".into();
    exec.spec.process.label = true;
    exec.spec.process.input = if script == COPY {
        Stdin::All
    } else {
        Stdin::None
    };
    run::run_with_input(client, exec, &mut PlainReporter).await
}
