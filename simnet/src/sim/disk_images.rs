//! Images of state directories. An image can be restored later, or started on another machine as a clone.

use std::collections::{BTreeMap, BTreeSet};

use banyan_agent::next_boot;
use banyan_api::message::Request;
use banyan_overlay::Generation;
use banyan_raft::{LogPosition, Replica, StoredLog};
use banyan_store::Hash;
use bytes::Bytes;

use super::{Config, InstanceIndex, Sim};
use crate::machine::StateFiles;
use crate::{Node, SimResult, node_name, secs};

/// The port of the *test host*, which is the isolated machine on which `DiskImage::recovered` runs. No
/// machine of an instance ever uses this port.
const TEST_PORT: u16 = 9000;

/// A state directory, as it was at one instant.
#[derive(Clone)]
pub struct DiskImage {
    files: StateFiles,
    blobs: BTreeMap<Hash, Bytes>,
}

impl DiskImage {
    /// Whether the image has a replica of the log.
    pub fn has_log(&self) -> bool {
        self.files.log.is_some()
    }

    /// The image after `recover --force` has run on it, on a test host that reaches no other machine.
    pub fn recovered(&self) -> SimResult<Self> {
        let _span = tracing::error_span!("", "test host").entered();
        let mut host = Sim::new(Config {
            cores: 0,
            seed: self.files.peer.0[0].into(),
            ..Config::new(1, 2)
        });
        host.machines[0].address.set_port(TEST_PORT);
        host.restore_disk(0, self);
        let clone = (node_name(0), host.current_instance());
        host.clones.machines.insert(0, clone);
        host.start(0);
        let recovery = host.begin(&[0], Request::Recover { force: true });
        host.finish(recovery)?;
        host.run_until(secs(10), "the copy has a new generation", |host| {
            host.state_files(0).node_meta.generation > self.files.node_meta.generation
        })?;
        Ok(host.copy_disk(0))
    }
}

/// The machines that were started from images. They are not meant to be members of any instance.
#[derive(Default)]
pub(crate) struct Clones {
    /// Each clone's node name, and the instance whose seeds it is given.
    pub machines: BTreeMap<Node, (String, InstanceIndex)>,
    /// The generations that came from a recovery on a test host. No real node may join one.
    pub recovered_generations: BTreeSet<Generation>,
}

impl Sim {
    /// Takes an image of the machine's disk, whether or not its agent runs.
    pub fn copy_disk(&self, node: Node) -> DiskImage {
        self.log(format_args!("the disk of n{node} is copied"));
        let disk = &self.machines[node].disk;
        DiskImage {
            files: disk.files.clone(),
            blobs: disk.blob_storage.blobs.clone(),
        }
    }

    /// Crashes the machine, and replaces its disk with the image.
    pub fn restore_disk(&mut self, node: Node, image: &DiskImage) {
        self.lose_disk(node);
        self.log(format_args!("n{node} gets a copied disk"));
        let disk = &mut self.machines[node].disk;
        (disk.files, disk.blob_storage.blobs) = (image.files.clone(), image.blobs.clone());
    }

    /// Starts a new machine without cores from an image, with the seeds of the current instance. The clone
    /// takes the node name of `namesake`, or else a new name.
    pub fn start_clone(&mut self, image: &DiskImage, namesake: Option<Node>) -> Node {
        let (instance, node) = (self.current_instance(), self.machines.len());
        let generation = image.files.node_meta.generation;
        let is_older = |member| self.state_files(member).node_meta.generation < generation;
        if self.all_nodes().all(is_older) {
            self.clones.recovered_generations.insert(generation);
        }
        let config = Config {
            nodes: 1,
            cores: 0,
            checks_accounting: false,
            ..self.shared.config.clone()
        };
        self.add_instance(config);
        self.restore_disk(node, image);
        let name = node_name(namesake.unwrap_or(node));
        self.clones.machines.insert(node, (name, instance));
        self.switch_to(instance).start(node);
        node
    }

    /// Whether the image has the peer id that the machine has now.
    pub(crate) fn has_same_identity(&self, node: Node, image: &DiskImage) -> bool {
        self.state_files(node).peer == image.files.peer
    }

    /// Whether the machine is a member according to both its own disk and the leader.
    pub(crate) fn is_known_member(&self, node: Node) -> bool {
        let files = self.state_files(node);
        let state = self.leader_state();
        files.node_meta.instance.is_some()
            && state.is_some_and(|state| state.nodes().node_of_peer(files.peer).is_some())
    }

    /// Whether any machine of the current instance has no instance id on its disk.
    pub(crate) fn has_empty_disk(&self) -> bool {
        !self.all_nodes().all(|node| self.has_instance_id(node))
    }

    /// Whether an agent is running on a clone whose image was recovered on a test host.
    pub(crate) fn has_recovered_clone(&self) -> bool {
        let (clones, recovered) = (&self.clones.machines, &self.clones.recovered_generations);
        let mut agents = clones.keys().filter_map(|&node| self.inspect(node));
        agents.any(|agent| recovered.contains(&agent.meta.generation))
    }

    /// Whether the instance promises to carry on without an operator if the image is restored on the
    /// machine. That requires all of these:
    ///
    /// - The image has the machine's peer id, and will give a higher boot number than the machine has used.
    /// - If the image has a log, that log does not list just one voter, which could elect itself.
    /// - If the image has a log, every other voter can tell that the log is stale.
    pub(crate) fn survives_restore(&self, node: Node, image: &DiskImage) -> bool {
        let open = |stored: &StoredLog| Replica::open(self.shared.start_instant, stored.clone(), 0);
        let old_log = image.files.log.as_ref();
        let detects_stale_log = |voter: Node| {
            let logs = old_log.zip(self.state_files(voter).log.as_ref());
            logs.is_some_and(|(old, voter_log)| {
                let mut old = open(old);
                old.handle_log_summary(&open(voter_log).log_summary());
                old.has_stale_log()
            })
        };
        let mut others = self.voters().into_iter().filter(|&voter| voter != node);
        let needs_others = |stored: &StoredLog| {
            let mut old = open(stored);
            old.set_min_electable(Some(LogPosition::MAX));
            while old.poll_output().is_some() {}
            old.membership().voters.len() != 1
        };
        let machine = &self.machines[node];
        let boot = next_boot(image.files.boot, machine.clock.read(self.now()).wall);
        self.has_same_identity(node, image)
            && machine.disk.files.boot < boot
            && old_log.is_none_or(|log| others.all(detects_stale_log) && needs_others(log))
    }
}
