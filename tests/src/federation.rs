//! Joins clusters as parent and child.

use crate::Cluster;

impl Cluster {
    /// Creates an invitation with which one child may join this cluster.
    #[track_caller]
    pub fn invite(&self) -> String {
        self.run("instance invite").ok().trim_end().into()
    }

    /// Makes `child` a child of this cluster. It passes `--allow-root`, as the tests may be run by root.
    #[track_caller]
    pub fn accept_child(&self, name: &str, child: &Cluster) {
        child
            .run(&format!(
                "instance join {} --name {name} --allow-root",
                self.invite()
            ))
            .ok();
    }
}
