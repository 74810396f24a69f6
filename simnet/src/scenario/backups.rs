//! Keeps disk images for a chaos run, and picks images to restore or to start as clones. It picks only cases
//! that an instance is guaranteed to survive.

use std::collections::BTreeMap;

use fastrand::Rng;

use crate::{DiskImage, Node, Sim};

/// At most one disk image for each node.
#[derive(Default)]
pub(super) struct Backups(BTreeMap<Node, DiskImage>);

impl Backups {
    /// Takes an image of a member that has none yet. An image is never replaced, so it is old when used.
    pub fn take(&mut self, sim: &Sim, node: Node) {
        if sim.is_known_member(node) {
            self.0.entry(node).or_insert_with(|| sim.copy_disk(node));
        }
    }

    /// Picks a node and an image that can safely be restored on it.
    pub fn restorable(&self, sim: &Sim, rng: &mut Rng) -> Option<(Node, DiskImage)> {
        let images = self.0.iter();
        let safe =
            Vec::from_iter(images.filter(|&(&node, image)| sim.survives_restore(node, image)));
        rng.choice(safe).map(|(&node, image)| (node, image.clone()))
    }

    /// The image from which a clone of `node` may start. An image with a log first goes through
    /// `recover --force` on an isolated machine (`DiskImage::recovered`). Any other image is used as it is.
    pub fn image_for_clone(&self, sim: &Sim, node: Node) -> Option<DiskImage> {
        let image = self.0.get(&node)?;
        match image.has_log() {
            // A node with an empty disk joins whichever council answers first, which could be the clone's.
            true if sim.has_empty_disk() => None,
            true => image.recovered().ok(),
            false => sim.has_same_identity(node, image).then(|| image.clone()),
        }
    }
}
