//! A file system that a test can fill.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use crate::Cluster;
use crate::namespace::Namespace;

/// A tmpfs that holds one node's state. It is mounted only in a namespace of its own.
pub struct SmallDisk {
    root: PathBuf,
    _namespace: Namespace,
}

impl SmallDisk {
    /// For a node that has not yet run.
    pub fn new(cluster: &Cluster, node: usize, mebibytes: u32) -> Self {
        let mount = cluster.path(&format!("disk{node}"));
        fs::create_dir(&mount).unwrap();
        let mount = mount.display();
        let setup = format!("mount -t tmpfs -o size={mebibytes}m tmpfs {mount}");
        let namespace = Namespace::new("--mount", &setup);
        // This path leads into the namespace from outside.
        let root = PathBuf::from(format!("/proc/{}/root{mount}", namespace.pid()));
        fs::create_dir(root.join("state")).unwrap();
        symlink(root.join("state"), cluster.state_dir(node)).unwrap();
        Self {
            root,
            _namespace: namespace,
        }
    }

    /// Takes all the room that is left.
    pub fn fill(&self) {
        let path = self.root.join("filler");
        let mut filler = File::options().create(true).append(true).open(path);
        let error = io::copy(&mut io::repeat(0), filler.as_mut().unwrap()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::StorageFull);
    }

    /// Takes the agent's reserve as well.
    pub fn exhaust(&self) {
        self.fill();
        let _ = fs::remove_file(self.root.join("state/reserve"));
        self.fill();
    }

    /// Gives that room back.
    pub fn clear(&self) {
        fs::remove_file(self.root.join("filler")).unwrap();
    }

    /// How many bytes are free.
    pub fn free(&self) -> u64 {
        let disk = nix::sys::statvfs::statvfs(&self.root).unwrap();
        disk.blocks_available() * disk.fragment_size()
    }
}
