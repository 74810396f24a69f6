//! A FUSE file system that leaves some requests unanswered, as one whose server has gone would.

use std::fs::File;
use std::io::{ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread::JoinHandle;

use nix::poll::{PollFd, PollFlags, poll};

use crate::namespace::Namespace;
use crate::{Launch, wait_until};

/// The requests of `linux/fuse.h` that it knows.
const LOOKUP: u32 = 1;
const FORGET: u32 = 2;
const GETATTR: u32 = 3;
const OPEN: u32 = 14;
const WRITE: u32 = 16;
const FLUSH: u32 = 25;
const INIT: u32 = 26;
const INTERRUPT: u32 = 36;
const BATCH_FORGET: u32 = 42;
const REQUEST_HEADER_BYTES: usize = 40;
const ROOT: u64 = 1;

/// Its files are named for the request that hangs on them.
const FILES: [(&str, u32); 3] = [("open", OPEN), ("write", WRITE), ("close", FLUSH)];

/// It is mounted at [`Self::PATH`] in a namespace of its own, which takes root. It has the files
/// `open`, `write` and `close`, on which that call hangs. Any other name hangs when it is looked up.
/// No signal ends such a wait, but dropping this does.
pub struct HungMount {
    namespace: Namespace,
    hung: Arc<AtomicUsize>,
    is_over: Arc<AtomicBool>,
    server: Option<JoinHandle<()>>,
}

impl HungMount {
    /// Where it is.
    pub const PATH: &str = "/mnt";

    /// Without root or FUSE there is none, and it says so.
    pub fn new() -> Option<Self> {
        let mut options = File::options();
        options.read(true).write(true);
        let device = options
            .custom_flags(nix::libc::O_NONBLOCK)
            .open("/dev/fuse");
        let (Ok(device), true) = (device, nix::unistd::geteuid().is_root()) else {
            eprintln!("SKIPPED: a hung mount takes root and /dev/fuse");
            return None;
        };
        let namespace = Namespace::new("--mount", "true");
        let settings = "fd=0,rootmode=40000,user_id=0,group_id=0,allow_other";
        let mut mount = Command::new("env");
        mount.args(namespace.wrapper());
        mount.args([
            "mount",
            "-i",
            "-t",
            "fuse",
            "-o",
            settings,
            "hung",
            Self::PATH,
        ]);
        let mount = mount.stdin(device.try_clone().unwrap()).start();
        let (hung, is_over) = (Arc::<AtomicUsize>::default(), Arc::<AtomicBool>::default());
        let shared = (hung.clone(), is_over.clone());
        let server = std::thread::spawn(move || serve(device, &shared.0, &shared.1));
        mount.finish().ok();
        Some(Self {
            namespace,
            hung,
            is_over,
            server: Some(server),
        })
    }

    /// The words that run a command where it is mounted, in the same directory.
    pub fn wrapper(&self) -> Vec<String> {
        let script = format!(
            r#"exec {} env --chdir="$PWD" "$@""#,
            self.namespace.wrapper().join(" ")
        );
        vec!["sh".into(), "-c".into(), script, "sh".into()]
    }

    /// Waits until it has left this many requests unanswered.
    #[track_caller]
    pub fn await_hung(&self, count: usize) {
        wait_until("requests to hang", || {
            self.hung.load(Ordering::Relaxed) >= count
        });
    }
}

impl Drop for HungMount {
    fn drop(&mut self) {
        self.is_over.store(true, Ordering::Relaxed);
        let _ = self.server.take().map(JoinHandle::join);
    }
}

fn serve(mut device: File, hung: &AtomicUsize, is_over: &AtomicBool) {
    let mut buffer = vec![0; 1 << 20];
    while !is_over.load(Ordering::Relaxed) {
        let length = match device.read(&mut buffer) {
            Ok(length) => length,
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                let _ = poll(&mut [PollFd::new(device.as_fd(), PollFlags::POLLIN)], 20u8);
                continue;
            }
            // It is not mounted yet.
            Err(_) => {
                std::thread::sleep(std::time::Duration::from_millis(5));
                continue;
            }
        };
        let (header, body) = buffer[..length].split_at(REQUEST_HEADER_BYTES);
        let kind = u32::from_ne_bytes(header[4..8].try_into().unwrap());
        let node = u64::from_ne_bytes(header[16..24].try_into().unwrap());
        if [FORGET, BATCH_FORGET, INTERRUPT].contains(&kind) {
            continue;
        }
        let Some(answer) = answer(kind, node, body) else {
            hung.fetch_add(1, Ordering::Relaxed);
            continue;
        };
        let (error, body) = answer.map_or_else(|errno| (-errno, vec![]), |body| (0, body));
        let length = (16 + body.len() as u32).to_ne_bytes();
        let _ = device.write(&[&length, &error.to_ne_bytes(), &header[8..16], &body].concat());
    }
}

/// The body of a reply, or an error number, or nothing if the request is to hang.
fn answer(kind: u32, node: u64, body: &[u8]) -> Option<Result<Vec<u8>, i32>> {
    let words = |words: &[u32]| Vec::from_iter(words.iter().flat_map(|word| word.to_ne_bytes()));
    let file = node
        .checked_sub(ROOT + 1)
        .map(|index| FILES[index as usize]);
    Some(Ok(match kind {
        _ if file.is_some_and(|(_, hanging)| hanging == kind) => return None,
        // Version 7.26, with lookups in parallel.
        INIT => [words(&[7, 26, 0, 1 << 18, 0, 4096]), vec![0; 40]].concat(),
        LOOKUP => {
            let name = body.strip_suffix(&[0])?;
            let index = FILES.iter().position(|file| file.0.as_bytes() == name)?;
            let node = ROOT + 1 + index as u64;
            [&node.to_ne_bytes()[..], &[0; 32], &attributes(node)].concat()
        }
        GETATTR => [vec![0; 16], attributes(node)].concat(),
        OPEN => vec![0; 16],
        WRITE => [&body[16..20], &[0; 4]].concat(),
        FLUSH => Vec::new(),
        _ => return Some(Err(nix::libc::ENOSYS)),
    }))
}

/// A `fuse_attr` with only its inode, mode and count of links.
fn attributes(node: u64) -> Vec<u8> {
    let mode: u32 = if node == ROOT { 0o040777 } else { 0o100666 };
    let (mode, links) = (mode.to_ne_bytes(), 1u32.to_ne_bytes());
    [&node.to_ne_bytes()[..], &[0; 52], &mode, &links, &[0; 20]].concat()
}
