//! Copies of state directories: put back later, or started on another machine.

use std::collections::{BTreeMap, BTreeSet};

use banyan_api::message::Request;
use banyan_kvs::{Position, Replica, Stored};
use banyan_node::core::next_boot;
use banyan_overlay::Generation;
use banyan_store::Hash;
use bytes::Bytes;

use super::{Config, Net, Site};
use crate::machine::Files;
use crate::{Node, Verdict, name_of, secs};

/// No machine of an instance ever gets to this port.
const TEST_PORT: u16 = 9000;

/// A state directory, as it was at one instant.
#[derive(Clone)]
pub struct Image {
    files: Files,
    blobs: BTreeMap<Hash, Bytes>,
}

impl Image {
    /// Whether it has a copy of the log.
    pub fn has_log(&self) -> bool {
        self.files.log.is_some()
    }

    /// What `recover --force` makes of it on a test host that reaches no other machine.
    pub fn recovered(&self) -> Verdict<Self> {
        let _span = tracing::error_span!("", "test host").entered();
        let mut lab = Net::new(Config {
            cores: 0,
            seed: self.files.peer.0[0].into(),
            ..Config::new(1, 2)
        });
        lab.machines[0].address.set_port(TEST_PORT);
        lab.restore_disk(0, self);
        lab.copies.machines.insert(0, (name_of(0), lab.site()));
        lab.start(0);
        let recovery = lab.begin(&[0], Request::Recover { force: true });
        lab.finish(recovery)?;
        lab.run_until(secs(10), "the copy has a new generation", |lab| {
            lab.machines[0].disk.files.memory.generation > self.files.memory.generation
        })?;
        Ok(lab.copy_disk(0))
    }
}

/// The machines that were started from images, which belong to no instance.
#[derive(Default)]
pub(crate) struct Copies {
    /// With the name of each, and the instance whose seeds it has.
    pub machines: BTreeMap<Node, (String, Site)>,
    /// Those that only a test host has been told to recover.
    pub generations: BTreeSet<Generation>,
}

impl Net {
    /// Takes a snapshot of the machine's disk, whether or not its agent runs.
    pub fn copy_disk(&self, node: Node) -> Image {
        self.note(format_args!("the disk of n{node} is copied"));
        let disk = &self.machines[node].disk;
        Image {
            files: disk.files.clone(),
            blobs: disk.shelf.blobs.clone(),
        }
    }

    /// Crashes the machine, and gives it a new disk with these contents.
    pub fn restore_disk(&mut self, node: Node, image: &Image) {
        self.lose_disk(node);
        self.note(format_args!("n{node} gets a copied disk"));
        let disk = &mut self.machines[node].disk;
        (disk.files, disk.shelf.blobs) = (image.files.clone(), image.blobs.clone());
    }

    /// Starts a new machine from an image, with the seeds of the instance in view. It has the name
    /// of `namesake`, or else its own, and no cores.
    pub fn start_copy(&mut self, image: &Image, namesake: Option<Node>) -> Node {
        let (site, node) = (self.site(), self.machines.len());
        let generation = image.files.memory.generation;
        let is_unknown =
            (self.all()).all(|own| self.machines[own].disk.files.memory.generation < generation);
        let config = Config {
            nodes: 1,
            cores: 0,
            ..self.shared.config.clone()
        };
        self.add_site(config);
        self.restore_disk(node, image);
        let name = name_of(namesake.unwrap_or(node));
        self.copies.machines.insert(node, (name, site));
        (self.copies.generations).extend(is_unknown.then_some(generation));
        self.at(site).start(node);
        node
    }

    /// Whether the image has the identity that the machine has now.
    pub(crate) fn is_identity_of(&self, node: Node, image: &Image) -> bool {
        self.machines[node].disk.files.peer == image.files.peer
    }

    /// Whether both the machine's disk and the leader know it as a member.
    pub(crate) fn is_listed(&self, node: Node) -> bool {
        let files = &self.machines[node].disk.files;
        let state = self.leader().and_then(|leader| self.inspect(leader)?.state);
        files.memory.instance.is_some()
            && state.is_some_and(|state| state.nodes.of_peer(files.peer).is_some())
    }

    /// Whether any machine's disk knows of no instance.
    pub(crate) fn has_empty_disk(&self) -> bool {
        let mut machines = self.machines[self.all()].iter();
        machines.any(|machine| machine.disk.files.memory.instance.is_none())
    }

    /// Whether a recovered copy has an agent.
    pub(crate) fn has_test_host(&self) -> bool {
        let mut agents = (self.copies.machines.keys()).filter_map(|&node| self.inspect(node));
        agents.any(|agent| self.copies.generations.contains(&agent.memory.generation))
    }

    /// Whether the instance promises to go on by itself if the image is put back on the machine: the
    /// agent is not refused for its boot, its log needs other voters, and each of those can tell
    /// that the log is old.
    pub(crate) fn survives(&self, node: Node, image: &Image) -> bool {
        let open = |stored: &Stored| Replica::open(self.shared.origin, stored.clone(), 0);
        let can_tell = |voter: Node| {
            let logs = (image.files.log.as_ref()).zip(self.machines[voter].disk.files.log.as_ref());
            logs.is_some_and(|(old, theirs)| {
                let mut old = open(old);
                old.handle_testimony(&open(theirs).testimony());
                old.is_old_copy()
            })
        };
        let mut others = self.voters().into_iter().filter(|&voter| voter != node);
        let needs_others = |stored: &Stored| {
            let mut old = open(stored);
            old.set_election_floor(Some(Position::MAX));
            while old.poll_output(self.shared.origin).is_some() {}
            old.membership().voters.len() != 1
        };
        let machine = &self.machines[node];
        let boot = next_boot(image.files.boot, machine.clock.read(self.now()).wall);
        self.is_identity_of(node, image)
            && machine.disk.files.boot < boot
            && (image.files.log.as_ref())
                .is_none_or(|log| others.all(can_tell) && needs_others(log))
    }
}
