//! Links instances into a federation, with the commands that operators would give.

use std::ops::Range;

use banyan_api::federation::{FederationChange, FederationInfo, JoinOptions, Secret};
use banyan_api::message::{Await, Change, Query, Request, Response};
use banyan_sched::ClusterVersion;

use super::{Config, InstanceIndex, Sim};
use crate::client::unpack;
use crate::{CommandFailure, Invariant, Node, SimResult, node_name, secs};

impl Sim {
    /// Adds an instance, starts it and waits until it has converged. The current instance does not change.
    pub fn boot_instance(&mut self, config: Config) -> SimResult<InstanceIndex> {
        let (before, instance) = (self.current_instance(), self.add_instance(config));
        self.boot()?;
        self.switch_to(before);
        Ok(instance)
    }

    /// The name that an instance has as a child, such as `s1`.
    pub fn instance_name(instance: InstanceIndex) -> String {
        format!("s{}", instance.0)
    }

    pub(crate) fn parse_instance_name(name: &str) -> Option<InstanceIndex> {
        name.strip_prefix('s')?.parse().ok().map(InstanceIndex)
    }

    /// The name by which an ancestor knows a machine, such as `s1/s2/n5`. `path` lists the instances below
    /// the ancestor, down to the machine's own.
    pub fn node_path(path: &[InstanceIndex], node: Node) -> String {
        let names = path.iter().copied().map(Self::instance_name);
        Vec::from_iter(names.chain([node_name(node)])).join("/")
    }

    /// The machines of an instance.
    pub fn nodes_of(&self, instance: InstanceIndex) -> Range<Node> {
        self.instances[instance.0].0.clone()
    }

    /// Calls `act`, and gives the commands that it begins `-M` with the name of the current instance. Their
    /// sockets must be those of the parent. The checker counts them as commands of the current instance.
    pub fn through_parent<T>(&mut self, act: impl FnOnce(&mut Self) -> T) -> T {
        self.shared.name_in_parent = Some(Self::instance_name(self.current_instance()));
        let result = act(self);
        self.shared.name_in_parent = None;
        result
    }

    /// Has the current instance make an invitation, and returns the options with which `child` can join it.
    /// They allow all that the child's cluster version can.
    /// The inner error is the failure of the invite command.
    pub fn invite(
        &mut self,
        child: InstanceIndex,
    ) -> SimResult<Result<JoinOptions, CommandFailure>> {
        let [invitation, secret] =
            [(); 2].map(|()| Secret(std::array::from_fn(|_| self.shared.rng.u8(..))));
        let change = FederationChange::Invite {
            secret: invitation,
            lifetime: secs(3600),
        };
        let outcome = self.try_call(Request::Change(Change::Federation(change)))?;
        let mut states = self
            .nodes_of(child)
            .filter_map(|node| self.inspect(node)?.state);
        let allows_calls = states.any(|state| state.version() >= ClusterVersion::V2);
        Ok(outcome.map(|response| JoinOptions {
            invitation,
            addresses: unpack!(response, Addresses),
            name: Self::instance_name(child),
            secret,
            allows_root: true,
            partitions: Vec::new(),
            allows_calls,
        }))
    }

    /// Has the current instance join a parent, leave it or drop a child, and waits for the result.
    pub fn change_link(
        &mut self,
        change: FederationChange,
    ) -> SimResult<Result<(), CommandFailure>> {
        match self.try_call(Request::Change(Change::Federation(change)))? {
            Ok(Response::Link { id, .. }) => {
                Ok(self.try_call(Request::Await(Await::Link(id)))?.map(drop))
            }
            other => Ok(other.map(drop)),
        }
    }

    /// Makes `child` a child of the current instance. A failure is a violation.
    pub fn accept_child(&mut self, child: InstanceIndex) -> SimResult {
        let (parent, invitation) = (self.current_instance(), self.invite(child)?);
        let joined = match invitation {
            Ok(options) => {
                let join = FederationChange::Join(Box::new(options));
                self.switch_to(child).change_link(join)?
            }
            Err(failure) => Err(failure),
        };
        self.switch_to(parent);
        joined.map_err(|failure| {
            Invariant::Recovery.violation(format!("{child:?} cannot join: {failure:?}"))
        })
    }

    /// Lists the current instance's parent and children.
    pub fn federation(&mut self) -> SimResult<FederationInfo> {
        Ok(*unpack!(self.query(Query::Federation)?, Federation))
    }

    /// Cuts an instance off from all others.
    pub fn isolate(&mut self, instance: InstanceIndex) {
        self.partition(&Vec::from_iter(self.instances[instance.0].0.clone()));
    }

    /// Whether neither instance has the address of the other's leader, so that neither can dial the other.
    /// It changes the current instance.
    pub(crate) fn have_stale_addresses(
        &mut self,
        one: InstanceIndex,
        other: InstanceIndex,
    ) -> bool {
        !self.can_dial(one, other) && !self.can_dial(other, one)
    }

    fn can_dial(&mut self, dialler: InstanceIndex, target: InstanceIndex) -> bool {
        let leader = self.switch_to(target).leader();
        let address = leader.map(|leader| self.machines[leader].address);
        let state = self.switch_to(dialler).leader_state();
        state.zip(address).is_some_and(|(state, address)| {
            let mut links = state.federation().links().values();
            links.any(|link| !link.is_disconnected() && link.addresses().contains(&address))
        })
    }

    fn try_call(&mut self, request: Request) -> SimResult<Result<Response, CommandFailure>> {
        let id = self.begin(&self.any_sockets(), request);
        self.outcome(id)
    }
}
