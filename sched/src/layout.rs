//! The layout of an attempt: how many tasks and GPUs it has on each node.

use banyan_base::NodeId;
use serde::{Deserialize, Serialize};

use crate::{
    Distribution, KeeperId, LinkId, Process, RankMap, ResourceRequest, Role, Sharing, Stdin,
};

/// Who runs the tasks of a [`NodeShare`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Runner {
    /// The node is in this instance, and only this keeper may start the tasks.
    Keeper(KeeperId),
    /// The tasks are delegated to the instance at the other end of this link.
    Instance(LinkId),
}

impl Runner {
    /// The keeper, if the node is in this instance.
    pub fn keeper(self) -> Option<KeeperId> {
        match self {
            Self::Keeper(keeper) => Some(keeper),
            Self::Instance(_) => None,
        }
    }

    /// Only the id of the keeper or link is stored. The node's id tells which of the two it is.
    pub(crate) fn decode(node: NodeId, id: u64) -> Self {
        match node.is_remote() {
            true => Self::Instance(LinkId(id)),
            false => Self::Keeper(KeeperId(id)),
        }
    }

    pub(crate) fn encode(self) -> u64 {
        match self {
            Self::Keeper(KeeperId(id)) | Self::Instance(LinkId(id)) => id,
        }
    }
}

/// One node's part of an attempt.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct NodeShare {
    /// The node.
    pub node: NodeId,
    /// Who runs the tasks.
    pub runner: Runner,
    /// The number of tasks.
    pub tasks: u32,
    /// The number of GPUs. The keeper chooses which ones, as it does for cores.
    pub gpus: u32,
}

impl ResourceRequest {
    /// How many cores the job needs for its share of a node.
    pub fn cores_of(&self, share: NodeShare) -> u64 {
        self.cores_with_gpus(share.tasks, share.gpus)
    }

    /// How many of the `held` cores that the job is allocated for `share` its tasks get. A job with a limit of
    /// tasks on each socket may hold more than it gets.
    pub fn usable_cores(&self, share: NodeShare, held: u32) -> u32 {
        match self.sharing {
            Sharing::Shared => self.cores_of(share).min(held.into()) as u32,
            Sharing::Exclusive | Sharing::Overlap => held,
        }
    }
}

impl NodeShare {
    /// The share of the job's node at `position`, if that node belongs to another instance. `link` leads to
    /// that instance.
    pub(crate) fn remote(position: u32, link: LinkId, tasks: u32) -> Self {
        Self {
            node: NodeId::from_position(position),
            runner: Runner::Instance(link),
            tasks,
            gpus: 0,
        }
    }
}

/// The shares of an attempt, in order of their first ranks.
///
/// Every node of a job reads all the shares, so they are packed. Each takes 16 bytes: the node (4), the GPUs
/// (2), the tasks (2) and the runner (8), all big-endian.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Layout(#[serde(with = "serde_bytes")] Vec<u8>);

fn unpack(&bytes: &[u8; 16]) -> NodeShare {
    let packed = u128::from_be_bytes(bytes);
    let node = NodeId((packed >> 96) as u32);
    NodeShare {
        node,
        gpus: ((packed >> 80) as u16).into(),
        tasks: ((packed >> 64) as u16).into(),
        runner: Runner::decode(node, packed as u64),
    }
}

impl Layout {
    /// The shares, in order.
    pub fn shares(&self) -> impl ExactSizeIterator<Item = NodeShare> + '_ {
        self.0.as_chunks().0.iter().map(unpack)
    }

    /// The share at a position.
    pub fn share(&self, position: usize) -> Option<NodeShare> {
        self.0.as_chunks().0.get(position).map(unpack)
    }

    /// The nodes, in order.
    pub fn nodes(&self) -> impl ExactSizeIterator<Item = NodeId> + '_ {
        self.shares().map(|share| share.node)
    }

    /// The position of the share that has tasks for this node and keeper, if there is one.
    pub fn position_of(&self, node: NodeId, keeper: KeeperId) -> Option<u32> {
        let is_match = |share: NodeShare| {
            (share.node, share.runner) == (node, Runner::Keeper(keeper)) && share.tasks > 0
        };
        Some(self.shares().position(is_match)? as u32)
    }

    pub(crate) fn with_names(&self, nodelist: String) -> NamedLayout {
        let tasks = self.shares().map(|share| share.tasks).collect();
        NamedLayout { nodelist, tasks }
    }

    /// The assignment of ranks to nodes. A subinstance has one rank on each node.
    pub fn rank_map(&self, process: &Process) -> RankMap {
        let tasks = self.shares().map(|share| share.tasks);
        match process.role {
            Role::Subinstance => RankMap::new(vec![1; tasks.len()], &Distribution::Block),
            _ => RankMap::new(tasks.collect(), &process.distribution),
        }
    }

    /// The nodes whose tasks read the standard input of the job's client.
    pub fn stdin_nodes(&self, process: &Process) -> Vec<NodeId> {
        let position = match process.input {
            Stdin::All => return self.nodes().collect(),
            Stdin::Rank(0) => Some(0),
            Stdin::Rank(rank) => (self.rank_map(process).positions()).nth(rank as usize),
            Stdin::None | Stdin::File(_) => None,
        };
        Vec::from_iter(position.and_then(|index| self.nodes().nth(index as usize)))
    }
}

impl FromIterator<NodeShare> for Layout {
    fn from_iter<I: IntoIterator<Item = NodeShare>>(shares: I) -> Self {
        let pack = |share: NodeShare| {
            let counts = u128::from(share.gpus as u16) << 80 | u128::from(share.tasks as u16) << 64;
            (u128::from(share.node.0) << 96 | counts | u128::from(share.runner.encode()))
                .to_be_bytes()
        };
        Self(shares.into_iter().flat_map(pack).collect())
    }
}

/// The nodes of a job by name, in order of their first ranks.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NamedLayout {
    /// The nodes' names, as a hostlist.
    pub nodelist: String,
    /// The number of tasks on each node.
    pub tasks: Vec<u32>,
}

/// Stores [`Attempt::remaining`](crate::Attempt::remaining), in which a [`Runner`] is only a number.
pub(crate) mod stored_shares {
    use std::collections::BTreeMap;

    use serde::{Deserializer, Serializer};

    use super::{Deserialize, NodeId, Runner};
    use crate::Resources;

    type Shares<R> = BTreeMap<NodeId, (R, Resources)>;

    pub fn serialize<S: Serializer>(shares: &Shares<Runner>, to: S) -> Result<S::Ok, S::Error> {
        let shares = shares.iter();
        to.collect_map(shares.map(|(node, (runner, held))| (node, (runner.encode(), held))))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Shares<Runner>, D::Error> {
        let decode = |(node, (id, held))| (node, (Runner::decode(node, id), held));
        Ok(Shares::deserialize(from)?.into_iter().map(decode).collect())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use banyan_base::cbor;

    use super::*;
    use crate::Resources;

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Stored(#[serde(with = "stored_shares")] BTreeMap<NodeId, (Runner, Resources)>);

    #[test]
    fn runners_are_stored_as_the_numbers_of_format_1() {
        let (local, remote, held) = (NodeId(3), NodeId::from_position(3), Resources::default);
        let old = cbor::encode(&BTreeMap::from([
            (local, (7, held())),
            (remote, (9, held())),
        ]));
        let new = Stored(BTreeMap::from([
            (local, (Runner::Keeper(KeeperId(7)), held())),
            (remote, (Runner::Instance(LinkId(9)), held())),
        ]));
        assert_eq!(cbor::encode(&new), old);
        assert_eq!(cbor::decode::<Stored>(&old).unwrap(), new);
    }
}
