//! `--distribution`.

use std::collections::BTreeMap;
use std::path::Path;

use banyan_sched::{CpuOrder, Distribution, JobSpec, ResourceRequest, hostlist};

use crate::Error;
use crate::hosts::read_file;

/// Without `-w`, the first of these variables that is set names the host file for `-m arbitrary`.
const FILE_VARIABLES: [&str; 2] = ["BANYAN_HOSTFILE", "SLURM_HOSTFILE"];

/// The value of `-m`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Methods {
    /// An arbitrary distribution is empty until [`resolve_arbitrary`] fills it in.
    nodes: Distribution,
    /// `None` leaves the order to `--hint`.
    sockets: Option<CpuOrder>,
    cores: Option<CpuOrder>,
    packs_tasks: Option<bool>,
}

impl Methods {
    /// Writes the methods into `spec`, whose resource request must be complete.
    pub fn apply(&self, spec: &mut JobSpec) -> Result<(), Error> {
        spec.process.distribution = match &self.nodes {
            Distribution::Arbitrary(_) => resolve_arbitrary(&mut spec.request)?,
            other => other.clone(),
        };
        let refinements = &mut *spec.request.refinements;
        refinements.socket_order = self.sockets.unwrap_or(refinements.socket_order);
        refinements.core_order = self.cores.unwrap_or_default();
        refinements.packs_tasks = self.packs_tasks;
        Ok(())
    }
}

/// Parses `NODES[:SOCKETS[:CORES]][,Pack|NoPack]`.
pub fn parse(text: &str) -> Result<Methods, &'static str> {
    let (text, mut methods) = (text.to_ascii_lowercase(), Methods::default());
    for part in text.split(',') {
        match part {
            "pack" | "nopack" => methods.packs_tasks = Some(part == "pack"),
            levels => parse_levels(levels, &mut methods)?,
        }
    }
    // As in Slurm, packing applies only to blocks.
    let is_block = methods.nodes == Distribution::Block;
    methods.packs_tasks.take_if(|packs| *packs && !is_block);
    Ok(methods)
}

fn parse_levels(text: &str, methods: &mut Methods) -> Result<(), &'static str> {
    if let Some(size) = text.strip_prefix("plane") {
        let size = size
            .strip_prefix(['=', ':'])
            .and_then(|size| size.parse().ok());
        methods.nodes =
            Distribution::Plane(size.ok_or("a plane needs a size from 1, as in plane=4")?);
        return Ok(());
    }
    let mut levels = text.split(':');
    methods.nodes = match levels.next() {
        Some("block" | "*") => Distribution::Block,
        Some("cyclic") => Distribution::Cyclic,
        Some("arbitrary") => Distribution::Arbitrary(Vec::new()),
        _ => return Err("use block, cyclic, plane=SIZE or arbitrary"),
    };
    for order in [&mut methods.sockets, &mut methods.cores] {
        *order = match levels.next() {
            None | Some("*") => None,
            Some("block") => Some(CpuOrder::Block),
            Some("cyclic") => Some(CpuOrder::Cyclic),
            Some("fcyclic") => Some(CpuOrder::FullyCyclic),
            Some(_) => return Err("for sockets and cores, use block, cyclic or fcyclic"),
        };
    }
    match levels.next() {
        None => Ok(()),
        Some(_) => Err("give at most three methods: for nodes, sockets and cores"),
    }
}

/// Builds an arbitrary distribution from the job's host list, which has one entry for each rank. It also
/// sets the request's nodes and task counts to match, and removes the repeats from its hosts.
fn resolve_arbitrary(request: &mut ResourceRequest) -> Result<Distribution, Error> {
    let list = request.hosts.take().map_or_else(from_environment, Ok)?;
    let names = hostlist::expand(&list).map_err(|error| Error::Other(error.to_string()))?;
    let tasks = request.tasks.map_or(names.len(), |tasks| tasks as usize);
    let Some(names) = names.get(..tasks) else {
        let listed = names.len();
        return Err(Error::Usage(format!(
            "-m arbitrary needs a node for each of {tasks} tasks, but the list has {listed}; add more or lower -n"
        )));
    };
    let (mut hosts, mut position_by_name) = (Vec::new(), BTreeMap::new());
    let positions = Vec::from_iter(names.iter().map(|name| {
        *position_by_name.entry(name).or_insert_with(|| {
            hosts.push(name.as_str());
            hosts.len() as u32 - 1
        })
    }));
    let count = hosts.len() as u32;
    if let Some(min) = request.nodes
        && !(min..=request.max_nodes.unwrap_or(min)).contains(&count)
    {
        return Err(Error::Usage(format!(
            "-N disagrees with the list for -m arbitrary, whose count of nodes is {count}; leave -N out"
        )));
    }
    request.host_tasks = vec![0; hosts.len()];
    for &position in &positions {
        request.host_tasks[position as usize] += 1;
    }
    (request.nodes, request.max_nodes, request.tasks) = (Some(count), None, Some(tasks as u32));
    request.hosts = Some(hostlist::fold(hosts));
    Ok(Distribution::Arbitrary(positions))
}

fn from_environment() -> Result<String, String> {
    let mut paths = FILE_VARIABLES.into_iter().filter_map(std::env::var_os);
    let path = paths.find(|path| !path.is_empty()).ok_or(
        "-m arbitrary needs a node for each task; give -w a list or a ./file, or set BANYAN_HOSTFILE",
    )?;
    read_file(Path::new(&path))
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::hosts::nodelist;

    #[test]
    fn sruns_methods_are_read() {
        let plane = Distribution::Plane(4.try_into().unwrap());
        assert_eq!(
            ["plane=4", "Plane:4"].map(|text| parse(text).map(|methods| methods.nodes)),
            [Ok(plane.clone()), Ok(plane)]
        );
        let expected = Methods {
            sockets: Some(CpuOrder::FullyCyclic),
            packs_tasks: Some(true),
            ..Methods::default()
        };
        assert_eq!(parse("*:fcyclic:*,Pack"), Ok(expected));
        for text in [
            "plane",
            "plane=0",
            "block:plane",
            "*:*:*:*",
            "block,",
            "round",
        ] {
            assert!(parse(text).is_err(), "{text}");
        }
    }

    proptest! {
        #[test]
        fn each_rank_is_on_its_listed_host(names in vec("[ab][0-2]?", 1..20), extra in 0..3_usize) {
            let mut request = ResourceRequest {
                hosts: Some(nodelist(&format!("{},z*{}", names.join(","), extra + 1)).unwrap()),
                tasks: Some(names.len() as u32),
                ..ResourceRequest::default()
            };
            let distribution = resolve_arbitrary(&mut request).unwrap();
            prop_assert_eq!(request.check(), Ok(()));
            let hosts = hostlist::expand(&request.hosts.unwrap()).unwrap();
            let map = banyan_sched::RankMap::new(request.host_tasks, &distribution);
            prop_assert_eq!(&hosts[0], &names[0]);
            prop_assert_eq!(Vec::from_iter(map.positions().map(|position| hosts[position as usize].clone())), names);
        }
    }
}
