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
use crate::{RunCaptured, wait_until};

/// The request codes of `linux/fuse.h` that this file system knows.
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
const ROOT_INODE: u64 = 1;

/// The name of each file, and the request that hangs on that file.
const FILES: [(&str, u32); 3] = [("open", OPEN), ("write", WRITE), ("close", FLUSH)];

/// A file system that hangs, mounted at [`Self::PATH`] in a namespace of its own. Mounting it requires root.
///
/// It has the files `open`, `write` and `close`, and on each the system call of that name hangs. Looking up
/// any other name hangs too. No signal ends such a wait, but dropping the `HungMount` does.
pub struct HungMount {
    namespace: Namespace,
    hung_requests: Arc<AtomicUsize>,
    should_stop: Arc<AtomicBool>,
    server: Option<JoinHandle<()>>,
}

impl HungMount {
    /// The mount point.
    pub const PATH: &str = "/mnt";

    /// Mounts the file system. Without root or FUSE, prints that the test is skipped and returns `None`.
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
        let (hung_requests, should_stop) =
            (Arc::<AtomicUsize>::default(), Arc::<AtomicBool>::default());
        let shared = (hung_requests.clone(), should_stop.clone());
        let server = std::thread::spawn(move || serve(device, &shared.0, &shared.1));
        mount.finish().ok();
        Some(Self {
            namespace,
            hung_requests,
            should_stop,
            server: Some(server),
        })
    }

    /// A command prefix that runs a command in the mount's namespace, with the same working directory.
    pub fn wrapper(&self) -> Vec<String> {
        let script = format!(
            r#"exec {} env --chdir="$PWD" "$@""#,
            self.namespace.wrapper().join(" ")
        );
        vec!["sh".into(), "-c".into(), script, "sh".into()]
    }

    /// Waits until the file system has left `count` requests unanswered.
    #[track_caller]
    pub fn await_hung(&self, count: usize) {
        wait_until("requests to hang", || {
            self.hung_requests.load(Ordering::Relaxed) >= count
        });
    }
}

impl Drop for HungMount {
    fn drop(&mut self) {
        self.should_stop.store(true, Ordering::Relaxed);
        let _ = self.server.take().map(JoinHandle::join);
    }
}

fn serve(mut device: File, hung_requests: &AtomicUsize, should_stop: &AtomicBool) {
    let mut buffer = vec![0; 1 << 20];
    while !should_stop.load(Ordering::Relaxed) {
        let length = match device.read(&mut buffer) {
            Ok(length) => length,
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                let _ = poll(&mut [PollFd::new(device.as_fd(), PollFlags::POLLIN)], 20u8);
                continue;
            }
            // The file system is not mounted yet.
            Err(_) => {
                std::thread::sleep(std::time::Duration::from_millis(5));
                continue;
            }
        };
        let (header, body) = buffer[..length].split_at(REQUEST_HEADER_BYTES);
        let kind = u32::from_ne_bytes(header[4..8].try_into().unwrap());
        let inode = u64::from_ne_bytes(header[16..24].try_into().unwrap());
        if [FORGET, BATCH_FORGET, INTERRUPT].contains(&kind) {
            continue;
        }
        let Some(answer) = answer(kind, inode, body) else {
            hung_requests.fetch_add(1, Ordering::Relaxed);
            continue;
        };
        let (error, body) = answer.map_or_else(|errno| (-errno, vec![]), |body| (0, body));
        let length = (16 + body.len() as u32).to_ne_bytes();
        let _ = device.write(&[&length, &error.to_ne_bytes(), &header[8..16], &body].concat());
    }
}

/// The body of a reply, or an error number, or nothing if the request is to hang.
fn answer(kind: u32, inode: u64, body: &[u8]) -> Option<Result<Vec<u8>, i32>> {
    let words = |words: &[u32]| Vec::from_iter(words.iter().flat_map(|word| word.to_ne_bytes()));
    let file = inode
        .checked_sub(ROOT_INODE + 1)
        .map(|index| FILES[index as usize]);
    Some(Ok(match kind {
        _ if file.is_some_and(|(_, hanging)| hanging == kind) => return None,
        // Version 7.26, with lookups in parallel.
        INIT => [words(&[7, 26, 0, 1 << 18, 0, 4096]), vec![0; 40]].concat(),
        LOOKUP => {
            let name = body.strip_suffix(&[0])?;
            let index = FILES.iter().position(|file| file.0.as_bytes() == name)?;
            let inode = ROOT_INODE + 1 + index as u64;
            [&inode.to_ne_bytes()[..], &[0; 32], &attributes(inode)].concat()
        }
        GETATTR => [vec![0; 16], attributes(inode)].concat(),
        OPEN => vec![0; 16],
        WRITE => [&body[16..20], &[0; 4]].concat(),
        FLUSH => Vec::new(),
        _ => return Some(Err(nix::libc::ENOSYS)),
    }))
}

/// A `fuse_attr` with only its inode, mode and count of links.
fn attributes(inode: u64) -> Vec<u8> {
    let mode: u32 = if inode == ROOT_INODE {
        0o040777
    } else {
        0o100666
    };
    let (mode, links) = (mode.to_ne_bytes(), 1u32.to_ne_bytes());
    [&inode.to_ne_bytes()[..], &[0; 52], &mode, &links, &[0; 20]].concat()
}
