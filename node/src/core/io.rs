//! What [`Core`](super::Core) and its driver tell each other.

use std::net::SocketAddr;
use std::time::Instant;

pub use banyan_api::settings::Settings;
use banyan_kvs as kvs;
use banyan_overlay::net::{self, Address};
use banyan_overlay::{Contact, Generation, InstanceId, Origin, PageCache, PeerId};
use banyan_sched::{ClusterVersion, Environment, Hardware, Submission, Timestamp, User};
use banyan_store::archive::{self, Health};
use bstr::BString;
use bytes::Bytes;
use serde::{Deserialize, Serialize};

pub use super::clients::Ticket;
use crate::hooks::Hooks;
use crate::topology::Topology;
use crate::vitals::{Examination, Outfit, Sample};

/// Everything that an agent knows when it starts.
pub struct Setup {
    /// The node's name.
    pub name: String,
    /// The agent's identity.
    pub peer: PeerId,
    /// The highest that it supports: [`ClusterVersion::LATEST`], unless it simulates an older release.
    pub version: ClusterVersion,
    /// From [`next_boot`](super::next_boot), and on disk already.
    pub boot: u64,
    /// The bound address, whose IP may be unspecified.
    pub listen: SocketAddr,
    /// The `--join` list. If it is empty, this agent founds an instance alone.
    pub seeds: Vec<Address>,
    /// Whether the instance is known to be new, so that founders need not listen for an older one.
    pub fresh: bool,
    /// What the node has.
    pub hardware: Hardware,
    /// The same one by one, for the keeper.
    pub topology: Topology,
    /// See [`Site::allocation`](crate::protocol::Site::allocation).
    pub allocation: Environment,
    /// The agent's process id.
    pub pid: u32,
    /// The user that the agent runs as. Unless that is root, it serves nobody else.
    pub user: User,
    /// The same on every node, and known to no other user.
    pub secret: [u8; 32],
    /// How the agent is equipped.
    pub outfit: Outfit,
    /// The absolute path of the agent's socket, for tasks.
    pub socket: BString,
    /// The node's scripts.
    pub hooks: Hooks,
    /// Whether each job that is handed in here first goes through [`Output::Screen`].
    pub has_submit_hook: bool,
    /// The settings of the instance, should this agent found it.
    pub settings: Settings,
    /// The last [`Output::Remember`].
    pub memory: Memory,
    /// The replicated log, if this agent holds a copy.
    pub log: Option<kvs::Stored>,
    /// The seed of all random choices.
    pub entropy: u64,
    /// Lets agents in one process share the pages of their rosters.
    pub pages: PageCache,
}

/// What every agent keeps on disk about its instance.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Memory {
    /// The instance, once the agent has belonged to one.
    pub instance: Option<InstanceId>,
    /// Its latest known generation.
    pub generation: Generation,
    /// What that generation was recovered from, if the agent knows.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub origin: Option<Origin>,
    /// Its last known voters.
    pub council: Vec<Contact>,
}

/// The time, on both clocks.
#[derive(Clone, Copy, Debug)]
pub struct Now {
    /// Decides everything.
    pub instant: Instant,
    /// Is only recorded.
    pub wall: Timestamp,
}

/// A connection to the local socket. Never reused within a boot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ClientId(pub u64);

/// What the driver reports.
#[derive(Debug)]
pub enum Input {
    /// From the network.
    Net(net::Event),
    /// A client of this user has connected.
    ClientConnected(ClientId, User),
    /// A frame from a client.
    Client(ClientId, Bytes),
    /// A client's connection has ended.
    ClientGone(ClientId),
    /// The driver has reached the keeper, which it starts if there is none.
    KeeperConnected,
    /// A frame from the keeper.
    Keeper(Bytes),
    /// The keeper's connection has ended.
    KeeperGone,
    /// One [`Output::Log`] is on disk.
    Logged(kvs::Written),
    /// A write of the log has begun to fail, or has at last succeeded.
    LogHealth(Health),
    /// What the archive has said of an [`Output::Archive`].
    Archived(archive::Report),
    /// The job of an [`Output::Screen`], as the site's hook has left it.
    Screened(Ticket, Box<Submission<()>>),
    /// What has come of an [`Output::Probe`].
    Probed(Probed),
    /// The agent is told to stop. It takes its leave, and answers with [`Output::Exit`].
    Terminate,
}

/// What the core wants done, in this order.
#[derive(Debug)]
pub enum Output {
    /// For the network.
    Net(net::Command),
    /// A frame for a client. If too much waits for that client, its connection ends.
    Client(ClientId, Bytes),
    /// A frame for a client that is dropped if much waits for that client already.
    ClientIfRoom(ClientId, Bytes),
    /// Ends a client's connection, after the frames that wait for it. No `ClientGone` follows.
    CloseClient(ClientId),
    /// A frame for the keeper. It is dropped if there is none, or if too much waits for it.
    Keeper(Bytes),
    /// Writes to the replicated log's file. A write that fails is tried again until it succeeds.
    Log(kvs::Write),
    /// For the archive, which works through these in order, and apart from the log's writes.
    Archive(archive::Task),
    /// Replaces the [`Memory`] on disk, in order with the log's writes.
    Remember(Memory),
    /// Has the site's hook alter or veto a job. Exactly one [`Input::Screened`] follows.
    Screen(Ticket, User, Box<Submission<()>>),
    /// Looks at the node, or acts on it.
    Probe(Probe),
    /// Ends the agent once what waits has been sent: normally, or with this one-sentence error.
    Exit(Result<(), String>),
}

/// See [`Output::Probe`]. Each is answered by its namesake in [`Probed`].
#[derive(Clone, Copy, Debug)]
pub enum Probe {
    /// Asks the kernel for the load and the memory.
    Measure,
    /// Runs the health script.
    Health,
    /// Looks at the node's files afresh.
    Examine,
    /// Runs the reboot command.
    Reboot,
}

/// See [`Input::Probed`].
#[derive(Debug)]
pub enum Probed {
    /// What the kernel says.
    Measure(Sample),
    /// A failure is a clause.
    Health(Result<(), String>),
    /// It lacks the clock.
    Examine(Examination),
    /// The command has failed, as the clause says. Nothing is said of one that has not.
    Reboot(String),
}
