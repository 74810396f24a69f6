//! Joining instances, as their operators would.

use banyan_api::kin::{Family, Joining, KinChange, Secret};
use banyan_api::message::{Await, Change, Query, Request, Response};

use super::{Config, Net, Site};
use crate::client::unpack;
use crate::{Failure, Invariant, Node, Verdict, name_of, secs};

impl Net {
    /// One more instance, which has started and settled. The view stays as it is.
    pub fn boot_site(&mut self, config: Config) -> Verdict<Site> {
        let (before, site) = (self.site(), self.add_site(config));
        self.all().for_each(|node| self.start(node));
        self.settle()?;
        self.at(before);
        Ok(site)
    }

    /// What any parent calls an instance.
    pub fn name_of_site(site: Site) -> String {
        format!("s{}", site.0)
    }

    pub(crate) fn site_called(name: &str) -> Option<Site> {
        name.strip_prefix('s')?.parse().ok().map(Site)
    }

    /// The name of a machine in an instance, from which `path` leads down to that machine's own.
    pub fn name_below(path: &[Site], node: Node) -> String {
        String::from_iter(path.iter().map(|&site| Self::name_of_site(site) + "/")) + &name_of(node)
    }

    /// What a child needs to join the instance in view, unless that cannot invite just now.
    pub fn invite(&mut self, child: Site) -> Verdict<Result<Joining, Failure>> {
        let [invitation, secret] =
            [(); 2].map(|()| Secret(std::array::from_fn(|_| self.shared.rng.u8(..))));
        let change = KinChange::Invite {
            secret: invitation,
            lifetime: secs(3600),
        };
        Ok(self
            .try_call(Request::Change(Change::Kin(change)))?
            .map(|response| Joining {
                invitation,
                addresses: unpack!(response, Addresses),
                name: Self::name_of_site(child),
                secret,
                allows_root: true,
                partitions: Vec::new(),
            }))
    }

    /// Has the instance in view join, leave or drop, and waits until that is done or has failed.
    pub fn change_link(&mut self, change: KinChange) -> Verdict<Result<(), Failure>> {
        match self.try_call(Request::Change(Change::Kin(change)))? {
            Ok(Response::Link { id, .. }) => {
                Ok(self.try_call(Request::Await(Await::Link(id)))?.map(drop))
            }
            other => Ok(other.map(drop)),
        }
    }

    /// Makes `child` a child of the instance in view, which must succeed.
    pub fn adopt(&mut self, child: Site) -> Verdict {
        let (parent, joining) = (self.site(), self.invite(child)?);
        let joined = match joining {
            Ok(joining) => self
                .at(child)
                .change_link(KinChange::Join(Box::new(joining)))?,
            Err(failure) => Err(failure),
        };
        self.at(parent);
        joined.map_err(|failure| {
            Invariant::Recovery.broken(format!("{child:?} cannot join: {failure:?}"))
        })
    }

    /// Lists the parent and the children.
    pub fn family(&mut self) -> Verdict<Family> {
        Ok(*unpack!(self.call(Request::Query(Query::Family))?, Family))
    }

    /// Cuts an instance off from all others.
    pub fn isolate(&mut self, site: Site) {
        self.partition(&Vec::from_iter(self.sites[site.0].0.clone()));
    }

    /// Whether neither of two instances knows where the other's leader listens.
    pub(crate) fn have_lost_each_other(&mut self, one: Site, other: Site) -> bool {
        [(one, other), (other, one)]
            .into_iter()
            .all(|(seeker, sought)| {
                let address = self
                    .at(sought)
                    .leader()
                    .map(|leader| self.machines[leader].address);
                let state = self
                    .at(seeker)
                    .leader()
                    .and_then(|leader| self.inspect(leader)?.state);
                let mut links = state.iter().flat_map(|state| state.kin.links.values());
                !links.any(|link| {
                    !link.is_severed() && address.is_some_and(|it| link.addresses.contains(&it))
                })
            })
    }

    fn try_call(&mut self, request: Request) -> Verdict<Result<Response, Failure>> {
        let id = self.begin(&self.any_sockets(), request);
        self.outcome(id)
    }
}
