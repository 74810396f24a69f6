//! What an agent asks of the kernel, as strace sees it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

use banyan_tests::Cluster;

/// Runs the agent under strace, with `$options` after its own. Each call is one line, in hex.
const SCRIPT: &str = "exec strace -D -f --seccomp-bpf -z -qq -ttt -T -y -xx -s 1000000 \
    -e 'trace=/^(p?write(64)?$|sendto|f(data)?sync|openat$|mkdir|rename)' -o trace.$$ \"$@\"";

/// For [`banyan_tests::ClusterPlan::wrapper`]. The agent gets `options` as well.
pub fn wrapper(options: &str) -> [String; 4] {
    ["sh", "-c", &format!("{SCRIPT} {options}"), "sh"].map(Into::into)
}

/// A moment, in microseconds.
pub type Time = u64;

struct Call {
    began: Time,
    ended: Time,
    effect: Effect,
}

enum Effect {
    Write(PathBuf, Vec<u8>),
    Sync(PathBuf),
    Create(PathBuf),
    Rename(PathBuf, PathBuf),
}

/// The successful calls of one agent.
pub struct Trace(Vec<Call>);

impl Trace {
    /// As far as it has been written.
    pub fn of(cluster: &Cluster, node: usize) -> Self {
        let text = cluster.read(&format!("trace.{}", cluster.pid(node)));
        Self(text.lines().filter_map(parse).collect())
    }

    /// When the first write with `needle` began, among those to files and sockets that `is_to` picks.
    pub fn first_write(&self, needle: &[u8], is_to: impl Fn(&Path) -> bool) -> Option<Time> {
        let has_needle = |bytes: &[u8]| bytes.windows(needle.len()).any(|window| window == needle);
        self.0.iter().find_map(|call| match &call.effect {
            Effect::Write(path, bytes) if is_to(path) && has_needle(bytes) => Some(call.began),
            _ => None,
        })
    }

    /// The bytes of each write to `file`, with when it began and ended.
    pub fn writes_to(&self, file: &Path) -> impl Iterator<Item = (Range<Time>, &[u8])> {
        self.0.iter().filter_map(move |call| match &call.effect {
            Effect::Write(path, bytes) if path == file => {
                Some((call.began..call.ended, &bytes[..]))
            }
            _ => None,
        })
    }

    /// Whether a whole sync of `file` lies in that time.
    pub fn has_sync(&self, file: &Path, within: Range<Time>) -> bool {
        self.0.iter().any(|call| {
            matches!(&call.effect, Effect::Sync(path) if path == file)
                && within.start <= call.began
                && call.ended <= within.end
        })
    }

    /// What a power cut at `cut` could take from the calls that began by `since`: the files that
    /// were written, and the directories that got entries, with no whole sync between.
    pub fn unsynced(&self, since: Time, cut: Time) -> Vec<PathBuf> {
        let mut changed = BTreeMap::<&Path, Time>::new();
        for Call {
            began,
            ended,
            effect,
        } in &self.0
        {
            match effect {
                Effect::Sync(path) => {
                    if *ended <= cut && changed.get(&**path).is_some_and(|at| at <= began) {
                        changed.remove(&**path);
                    }
                }
                _ if *began > since => {}
                Effect::Write(path, _) => _ = changed.insert(path, *ended),
                Effect::Create(path) => {
                    changed.extend(path.parent().map(|directory| (directory, *ended)))
                }
                Effect::Rename(from, to) => {
                    let content = changed.remove(&**from).map(|at| (&**to, at));
                    changed.extend(
                        content
                            .into_iter()
                            .chain(to.parent().map(|directory| (directory, *ended))),
                    );
                }
            }
        }
        changed.into_keys().map(Path::to_owned).collect()
    }
}

/// Reads `PID TIME name(3<path>, "text", …) = RESULT <DURATION>`.
fn parse(line: &str) -> Option<Call> {
    let (head, rest) = line.split_once('(')?;
    let (arguments, result) = rest.rsplit_once(") = ")?;
    let mut head = head.split_whitespace().skip(1);
    let micros = |seconds: &str| seconds.replace('.', "").parse::<Time>().ok();
    let began = micros(head.next()?)?;
    let ended = began + micros(result.strip_suffix('>')?.rsplit_once('<')?.1)?;
    let path = |hex| Some(PathBuf::from(String::from_utf8(unhex(hex)).ok()?));
    let descriptor = || path(arguments.split(['<', '>']).nth(1)?);
    let mut texts = arguments.split('"').skip(1).step_by(2);
    let effect = match head.next()? {
        "fsync" | "fdatasync" => Effect::Sync(descriptor()?),
        "openat" if !arguments.contains("O_CREAT") => return None,
        "openat" | "mkdir" | "mkdirat" => Effect::Create(path(texts.next()?)?),
        name if name.starts_with("rename") => {
            Effect::Rename(path(texts.next()?)?, path(texts.next()?)?)
        }
        _ => Effect::Write(descriptor()?, unhex(texts.next()?)),
    };
    Some(Call {
        began,
        ended,
        effect,
    })
}

fn unhex(text: &str) -> Vec<u8> {
    let byte = |digits| u8::from_str_radix(digits, 16).expect("strace prints hex");
    text.split("\\x").skip(1).map(byte).collect()
}
