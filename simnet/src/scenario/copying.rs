//! The faults of copied disks, as far as an instance promises to survive them.

use std::collections::BTreeMap;

use fastrand::Rng;

use crate::{Image, Net, Node};

/// The latest image of each node that has one.
#[derive(Default)]
pub(super) struct Backups(BTreeMap<Node, Image>);

impl Backups {
    /// Takes an image of a node that has none, so that it is old by the time it is used.
    pub fn take(&mut self, net: &Net, node: Node) {
        if net.is_listed(node) {
            self.0.entry(node).or_insert_with(|| net.copy_disk(node));
        }
    }

    /// A node and an image that may be put back on it.
    pub fn restorable(&self, net: &Net, rng: &mut Rng) -> Option<(Node, Image)> {
        let images = self.0.iter();
        let fit = Vec::from_iter(images.filter(|&(&node, image)| net.survives(node, image)));
        rng.choice(fit).map(|(&node, image)| (node, image.clone()))
    }

    /// What another machine may start on: a voter's image once it is recovered, or any other as it is.
    pub fn for_another_machine(&self, net: &Net, node: Node) -> Option<Image> {
        let image = self.0.get(&node)?;
        match image.has_log() {
            // A node without a state joins whichever council answers first.
            true if net.has_empty_disk() => None,
            true => image.recovered().ok(),
            false => net.is_identity_of(node, image).then(|| image.clone()),
        }
    }
}
