//! The listings of an instance's links and of its children's nodes.

use banyan_api::federation::{FederationInfo, LinkInfo, LinkState};
use banyan_api::view::NodeInfo;
use banyan_sched::{LinkId, hostlist};

use super::inventory::{Liveness, PeerViews};
use crate::State;
use crate::links::{Link, LinkStage};

impl State {
    pub(crate) fn federation_info(&self, peer_views: &PeerViews) -> FederationInfo {
        let info = |(id, link): (LinkId, &Link)| {
            let (pending, running) = self.link_load(id);
            let cores = link.nodes.iter().map(|profile| profile.capacity.cores);
            LinkInfo {
                name: link.name.clone(),
                state: match peer_views.get(&id).map(|view| view.liveness) {
                    Some(Liveness::Alive) | None => LinkState::Up,
                    Some(Liveness::Silent | Liveness::Lost) => LinkState::Unreachable,
                },
                leaving: link.stage == LinkStage::Leaving,
                nodes: link.nodes.len() as u32,
                cores: cores.map(u64::from).sum(),
                pending,
                running,
            }
        };
        let mut children = Vec::from_iter(self.federation.children().map(info));
        children.sort_by(|a, b| hostlist::natural_order(&a.name, &b.name));
        let parent = self.federation.parent().filter(|(_, link)| link.is_live());
        let parent = parent.map(info);
        FederationInfo { parent, children }
    }

    /// The children's nodes from the page key `from` on. A key is `(link id << 32) + index of the node`, so
    /// these keys sort after all local node ids.
    pub(crate) fn remote_nodes<'a>(
        &'a self,
        from: u64,
        peer_views: &'a PeerViews,
    ) -> impl Iterator<Item = (u64, NodeInfo)> {
        self.federation.children().flat_map(move |(id, link)| {
            let first = from.saturating_sub(id.0 << 32);
            let statuses = link.node_statuses(peer_views.get(&id), first as usize);
            let nodes = statuses.map(|(profile, status)| self.build_node_info(profile, status));
            ((id.0 << 32) + first..).zip(nodes)
        })
    }
}
