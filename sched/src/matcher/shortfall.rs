//! Explains, with numbers, why a job could not run even if all nodes were up and idle.

use std::cmp::Reverse;

use super::NodeMatcher;
use crate::{GPU, Node, Profile, ResourceRequest, count};

/// The two halves of the message "the job needs …, but …".
type Shortfall = (String, String);

/// One resource of which each of a job's nodes needs a minimum amount.
struct NodeRequirement<'a> {
    description: String,
    amount: u64,
    /// How much of the resource a node has.
    supply: Box<dyn Fn(&Profile) -> u64 + 'a>,
    format: fn(u64) -> String,
}

fn node_requirements(request: &ResourceRequest) -> Vec<NodeRequirement<'_>> {
    fn need<'a>(
        amount: u64,
        noun: &str,
        supply: impl Fn(&Profile) -> u64 + 'a,
    ) -> NodeRequirement<'a> {
        NodeRequirement {
            description: count(amount, noun),
            amount,
            supply: Box::new(supply),
            format: |amount| amount.to_string(),
        }
    }
    let of_model = |noun: &str, model: &Option<String>| match model {
        Some(model) => format!("{model} {noun}"),
        None => noun.to_owned(),
    };
    let tasks = request.min_tasks_per_node();
    let memory = request.min_memory_for(tasks);
    let mib = |amount: u64| format!("{amount} MiB");
    let threads = request.threads_per_core.unwrap_or(0).into();
    let mut needs = vec![
        NodeRequirement {
            description: format!("cores of {}", count(threads, "thread")),
            ..need(threads, "", |profile| profile.threads_per_core.into())
        },
        need(request.cores_for(tasks), "core", |profile| {
            profile.capacity.cores.into()
        }),
        NodeRequirement {
            description: format!("{} of memory", mib(memory)),
            format: mib,
            ..need(memory, "", |profile| profile.capacity.memory)
        },
    ];
    let refinements = &request.refinements;
    needs.extend(refinements.is_set().then(|| NodeRequirement {
        description: "Banyan 0.2 or later".into(),
        format: |_| "an older release".into(),
        ..need(1, "", |profile| profile.details.is_some().into())
    }));
    let per_socket = refinements.tasks_per_socket;
    let sockets = per_socket.map(|each| tasks.div_ceil(each.max(1)));
    needs.extend(
        sockets
            .max(refinements.min_sockets)
            .map(|sockets| need(sockets.into(), "socket", |profile| profile.sockets().into())),
    );
    needs.extend(
        refinements
            .min_cores_per_socket
            .map(|cores| NodeRequirement {
                description: format!("sockets of {}", count(cores, "core")),
                ..need(cores.into(), "", |profile| {
                    profile.cores_per_socket().into()
                })
            }),
    );
    needs.extend(refinements.min_tmp.map(|size| NodeRequirement {
        description: format!("{} for temporary files", mib(size)),
        format: mib,
        ..need(size, "", Profile::tmp)
    }));
    needs.extend(request.gpus.iter().map(|gpus| {
        let model_matches =
            |profile: &Profile| u32::from(profile.has_model(GPU, gpus.model.as_deref()));
        let (amount, noun) = (request.gpus_for(tasks).into(), of_model("GPU", &gpus.model));
        need(amount, &noun, move |profile| {
            (profile.capacity.gpus * model_matches(profile)).into()
        })
    }));
    needs.extend(request.gres.iter().map(|gres| {
        let model_matches =
            |profile: &Profile| u64::from(profile.has_model(&gres.name, gres.model.as_deref()));
        NodeRequirement {
            description: format!("{} of {:?}", gres.count, of_model(&gres.name, &gres.model)),
            ..need(gres.count, "", move |profile| {
                profile.capacity.count_of(&gres.name) * model_matches(profile)
            })
        }
    }));
    needs.extend(request.shards().map(|shards| NodeRequirement {
        description: format!("{} of one GPU", count(shards, "shard")),
        ..need(shards, "", |profile| profile.capacity.shards_per_gpu())
    }));
    needs.extend(per_socket.map(|each| NodeRequirement {
        description: format!("room for {} at {each} to a socket", count(tasks, "task")),
        format: |tasks| format!("room for {tasks}"),
        ..need(tasks.into(), "", |profile| {
            request.room_within(profile, &profile.capacity).tasks.into()
        })
    }));
    needs
}

impl NodeMatcher<'_> {
    /// Refuses a job that could not run in the chosen partition and constraint alternative, even on idle
    /// nodes. `owner` is what the message calls the partition, such as `partition "gpu"` or `the instance`.
    pub fn check_fit(&self, nodes: &[Node], owner: &str) -> Result<(), String> {
        if let Some(name) = &self.unknown_host {
            return Err(format!(
                "there is no node {name:?}; `banyan nodes` lists them"
            ));
        }
        if self.fits(nodes, |_| true) {
            return Ok(());
        }
        let owner = match (self.among_named, self.excluded.is_empty()) {
            (true, _) => "its node list".to_owned(),
            (false, false) => format!("the rest of {owner}"),
            (false, true) => owner.to_owned(),
        };
        let (needs, has) = (self.named_node_shortfall(nodes, &owner))
            .or_else(|| self.arrangement_shortfall(nodes, &owner))
            .or_else(|| self.per_node_shortfall(nodes, &owner))
            .unwrap_or_else(|| self.total_shortfall(nodes, &owner));
        Err(format!("the job needs {needs}, but {has}; ask for less"))
    }

    /// Explains the first required node that cannot take its tasks, if there is one.
    fn named_node_shortfall(&self, nodes: &[Node], owner: &str) -> Option<Shortfall> {
        let is_too_small =
            |&position: &usize| self.idle_offer(position, &nodes[position]).is_none();
        let position = self.required().find(is_too_small)?;
        let (node, profile) = (&nodes[position], &*nodes[position].profile);
        let mut needs = node_requirements(self.request).into_iter();
        let (needed, has) = if !self.allows_node(position, node) {
            ("to run".into(), format!("is not in {owner}"))
        } else if !self.has_features(node) {
            let features = profile.features.join(",");
            (self.describe_constraint(), format!("has {features:?}"))
        } else if let Some(need) = needs.find(|need| (need.supply)(profile) < need.amount) {
            let supply = (need.format)((need.supply)(profile));
            (need.description, format!("has {supply}"))
        } else {
            let slots = self.request.room_within(profile, &profile.capacity).tasks;
            ("more tasks".into(), format!("has room for {slots}"))
        };
        let name = &profile.name;
        Some((format!("{needed} on {name}"), format!("that node {has}")))
    }

    fn describe_constraint(&self) -> String {
        let constraint = self.request.constraint.as_deref().unwrap_or_default();
        format!("the features {constraint:?}")
    }

    /// Filters the nodes by one requirement after another, and explains the point at which too few are left.
    /// Returns `None` if enough nodes meet all requirements.
    fn per_node_shortfall(&self, nodes: &[Node], owner: &str) -> Option<Shortfall> {
        let allowed = |(position, node)| self.allows_node(position, node).then_some(node);
        let mut pool = Vec::from_iter(nodes.iter().enumerate().filter_map(allowed));
        let min_nodes = self.node_count_range().0;
        let wanted = count(min_nodes as u64, "node");
        if min_nodes > pool.len() {
            return Some((wanted, format!("{owner} has {}", pool.len())));
        }
        if min_nodes > self.partition_max_nodes {
            let allows = format!("{owner} allows a job {}", self.partition_max_nodes);
            return Some((wanted, allows));
        }
        let (mut met, all) = (Vec::new(), pool.clone());
        pool.retain(|node| self.has_features(node));
        met.extend((pool.len() < all.len()).then(|| self.describe_constraint()));
        for requirement in node_requirements(self.request) {
            if pool.len() < min_nodes {
                break;
            }
            let supply = |node: &&Node| (requirement.supply)(&node.profile);
            let largest = all.iter().map(supply).max()?;
            if largest < requirement.amount {
                let largest = (requirement.format)(largest);
                let has = format!("the largest of {owner} has {largest}");
                return Some((format!("{} on one node", requirement.description), has));
            }
            let before = pool.len();
            pool.retain(|node| supply(node) >= requirement.amount);
            met.extend((pool.len() < before).then_some(requirement.description));
        }
        let has = format!("{owner} has {}", pool.len());
        (pool.len() < min_nodes).then(|| (format!("{wanted} with {}", met.join(" and ")), has))
    }

    /// Explains a job that has enough suitable nodes, but needs more GPUs or tasks than they have room for in
    /// total.
    fn total_shortfall(&self, nodes: &[Node], owner: &str) -> Shortfall {
        let offer = |(position, node)| self.idle_offer(position, node);
        let offers = Vec::from_iter(nodes.iter().enumerate().filter_map(offer));
        let max_nodes = self.node_count_range().1;
        let room = |mut amounts: Vec<u64>| -> u64 {
            amounts.sort_unstable_by_key(|&amount| Reverse(amount));
            amounts.iter().take(max_nodes).sum()
        };
        let on_nodes = |is_bound: bool| match is_bound {
            true => format!(" on {}", count(max_nodes as u64, "node")),
            false => String::new(),
        };
        let gpus = room(offers.iter().map(|offer| offer.gpus.into()).collect());
        if gpus < self.job_gpus() {
            let suffix = on_nodes(max_nodes < offers.len());
            let needs = count(self.job_gpus(), "GPU") + &suffix;
            return (needs, format!("{owner} has {gpus}{suffix}"));
        }
        let tasks = self.request.tasks.unwrap_or(1);
        let suffix =
            on_nodes(self.request.nodes.is_some() || max_nodes < offers.len().min(tasks as usize));
        let slots = room(offers.iter().map(|offer| offer.tasks.into()).collect());
        let cores = count(self.request.cores_for(tasks), "core");
        let slots = count(slots.min(u64::from(tasks) - 1), "such task");
        let needs = format!("{cores} for {}{suffix}", count(tasks, "task"));
        (needs, format!("{owner} has room for {slots}{suffix}"))
    }
}
