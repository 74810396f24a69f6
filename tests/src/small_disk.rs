//! A file system that a test can fill.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use crate::Cluster;
use crate::namespace::Namespace;

/// A tmpfs that holds one node's state. It is mounted only in a namespace of its own.
pub struct SmallDisk {
    mount_point: PathBuf,
    _namespace: Namespace,
}

impl SmallDisk {
    /// Mounts the tmpfs, and links the node's state directory to it. The node must not have run yet.
    pub fn new(cluster: &Cluster, node: usize, mebibytes: u32) -> Self {
        let mount = cluster.path(&format!("disk{node}"));
        fs::create_dir(&mount).unwrap();
        let mount = mount.display();
        let setup = format!("mount -t tmpfs -o size={mebibytes}m tmpfs {mount}");
        let namespace = Namespace::new("--mount", &setup);
        // This path leads into the namespace from outside.
        let mount_point = PathBuf::from(format!("/proc/{}/root{mount}", namespace.pid()));
        fs::create_dir(mount_point.join("state")).unwrap();
        symlink(mount_point.join("state"), cluster.state_dir(node)).unwrap();
        Self {
            mount_point,
            _namespace: namespace,
        }
    }

    /// Fills all the free space with a file.
    pub fn fill(&self) {
        let path = self.mount_point.join("filler");
        let mut filler = File::options().create(true).append(true).open(path);
        // Without optimisation, `io::repeat` takes seconds, and a test may keep an agent frozen meanwhile.
        let mut zeros = File::open("/dev/zero").unwrap();
        let error = io::copy(&mut zeros, filler.as_mut().unwrap()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::StorageFull);
    }

    /// Like [`Self::fill`], and also deletes the agent's disk reserve and fills that space.
    pub fn fill_including_reserve(&self) {
        self.fill();
        let _ = fs::remove_file(self.mount_point.join("state/reserve"));
        self.fill();
    }

    /// Frees the space that was filled.
    pub fn clear(&self) {
        fs::remove_file(self.mount_point.join("filler")).unwrap();
    }

    /// How many bytes are free.
    pub fn free_bytes(&self) -> u64 {
        let disk = nix::sys::statvfs::statvfs(&self.mount_point).unwrap();
        disk.blocks_available() * disk.fragment_size()
    }
}
