//! What the libpmix server is told about itself, the job and its tasks.

use std::collections::BTreeMap;

use banyan_pmi::Locality;
use banyan_pmi::pmix::{HostSetup, SERVER_NAME};
use banyan_sched::{RankMap, hostlist};

use crate::abi::{self, Proc};
use crate::library::Library;
use crate::values::{Infos, Value};

pub fn server_attributes(setup: &HostSetup) -> Infos {
    let directory = || Value::text(setup.directory.clone());
    Infos::new([
        (abi::SERVER_NSPACE, Value::text(SERVER_NAME)),
        (abi::SERVER_RANK, Value::Rank(0)),
        (abi::SERVER_TMPDIR, directory()),
        (abi::SYSTEM_TMPDIR, directory()),
        (abi::HOSTNAME, Value::text(&*setup.node)),
        (abi::HOSTNAME_KEEP_FQDN, Value::Flag(true)),
    ])
}

pub fn register_own_job(library: &Library, setup: &HostSetup) -> Result<(), String> {
    let (job, directory) = (&setup.job, || Value::text(setup.directory.clone()));
    let nodes = hostlist::expand(&job.nodelist).map_err(|error| error.to_string())?;
    let attributes = Infos::new([
        (abi::JOBID, Value::text(&*job.name)),
        (abi::JOB_SIZE, Value::Number(job.rank_map.size())),
        (abi::UNIV_SIZE, Value::Number(job.universe_size)),
        (abi::MAX_PROCS, Value::Number(job.universe_size)),
        (abi::JOB_NUM_APPS, Value::Number(job.program_count)),
        // The library also accepts plain lists in place of its own compressed node and rank maps.
        (abi::NODE_MAP, Value::text(nodes.join(","))),
        (abi::PROC_MAP, Value::text(ranks_by_node(&job.rank_map))),
        (abi::TMPDIR, directory()),
        (abi::NSDIR, directory()),
        (abi::TDIR_RMCLEAN, Value::Flag(true)),
    ]);
    library.register_job(job.name.as_bytes(), job.tasks.len(), &attributes)?;
    let mut tasks_by_socket = BTreeMap::<u32, u16>::new();
    for task in &job.tasks {
        let mut attributes = vec![(abi::APPNUM, Value::Number(task.program))];
        if let Some(locality) = &task.locality {
            attributes.push((abi::LOCALITY_STRING, Value::text(locality_string(locality))));
            attributes.push((abi::CPUSET, Value::text(list(&locality.threads))));
            if let [socket] = locality.sockets[..] {
                let earlier = tasks_by_socket.entry(socket).or_default();
                attributes.push((abi::PACKAGE_RANK, Value::Short(*earlier)));
                *earlier = earlier.saturating_add(1);
            }
        }
        library.register_task(&Proc::new(&job.name, task.rank), attributes)?;
    }
    Ok(())
}

/// Describes a job that the ranks have connected to. It is given no nodes, so its ranks count as remote wherever they
/// run: they have another directory for shared memory.
pub fn register_other_job(library: &Library, name: &[u8], size: u32) -> Result<(), String> {
    library.register_job(name, 0, &Infos::new([(abi::JOB_SIZE, Value::Number(size))]))
}

/// The ranks of each node, with `;` between nodes, such as `0,2;1,3`.
fn ranks_by_node(map: &RankMap) -> String {
    let mut lists = vec![Vec::new(); map.tasks.len()];
    for (rank, node) in (0..).zip(map.positions()) {
        lists[node as usize].push(rank);
    }
    Vec::from_iter(lists.iter().map(|ranks| list(ranks))).join(";")
}

/// The form in which Open MPI compares two tasks, such as `SK0:NM0:CR0,1:HT0,1,8,9`.
fn locality_string(locality: &Locality) -> String {
    let Locality {
        sockets,
        numa_nodes,
        cores,
        threads,
    } = locality;
    format!(
        "SK{}:NM{}:CR{}:HT{}",
        list(sockets),
        list(numa_nodes),
        list(cores),
        list(threads)
    )
}

fn list(numbers: &[u32]) -> String {
    Vec::from_iter(numbers.iter().map(u32::to_string)).join(",")
}
