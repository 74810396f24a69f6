//! The environments of tasks and hooks.

use banyan_pmi::Job;
use banyan_sched::{Environment, Mpi};
use bstr::BString;

use super::binding::Placement;
use crate::protocol::{Order, Preparation, Site};
use crate::slurm::tasks::{Held, Kind};
use crate::{nest, slurm};

/// Variables that describe the submitter's own job, if it has one, and would mislead this one.
const MISLEADING_PREFIXES: [&str; 7] = [
    "BANYAN_ARRAY_",
    "BANYAN_CGROUP",
    slurm::ENCLOSING_JOB_ID,
    slurm::ID_OFFSET,
    "GPU_DEVICE_ORDINAL",
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
];
/// Settings of libpmix under which a task could not talk to the host that it is offered.
const PMIX_CONNECTION_SETTINGS: [&str; 3] = ["PMIX_MCA_gds", "PMIX_MCA_psec", "PMIX_MCA_ptl"];
const HOOK_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Nothing in it comes from the job's own environment.
pub fn of_hook(order: &Preparation, site: &Site, nodelist: Option<&String>) -> Environment {
    let mut environment = vec![
        variable("PATH", HOOK_PATH),
        variable("BANYAN_JOB_ID", order.listed),
        variable("BANYAN_JOB_USER", &order.user.name),
        variable("BANYAN_JOB_UID", order.user.uid),
        variable("BANYAN_NODE", &site.name),
    ];
    environment.extend(nodelist.map(|nodelist| variable("BANYAN_NODELIST", nodelist)));
    environment
}

/// What a job keeps of its submitter's variables.
fn inherited(environment: &Environment, mpi: Mpi) -> impl Iterator<Item = &(BString, BString)> {
    let is_of_task = (environment.iter())
        .any(|(name, value)| name == "PMIX_NAMESPACE" && value.starts_with(b"banyan-"));
    environment.iter().filter(move |(name, value)| {
        let begins = |stems: &[&str]| stems.iter().any(|stem| name.starts_with(stem.as_bytes()));
        // A task got these with its PMIx. Without any, Open MPI aborts under the first if it finds
        // Slurm's variables, and the directories go with that task's job.
        let came_with_pmix = || {
            (name == "OMPI_MCA_schizo" && value == "ompi")
                || (name.starts_with(b"OMPI_MCA_") && name.ends_with(b"_backing_directory"))
        };
        !(begins(&MISLEADING_PREFIXES)
            || nest::VARIABLES.iter().any(|own| name == own)
            || slurm::describes_job(name)
            || banyan_pmi::is_of_connection(name)
            || (mpi.has_pmix() && begins(&PMIX_CONNECTION_SETTINGS))
            || (is_of_task && came_with_pmix()))
    })
}

/// What all tasks on a node have. Of two values for one name, the later counts.
pub fn of_share(
    order: &Order,
    site: &Site,
    job: &Job,
    mpi: Mpi,
    placement: &Placement,
) -> Environment {
    let (spec, map, kind) = (&order.spec, &job.map, Kind::of(order, site));
    let own = (spec.process.variables.iter()).filter(|(name, _)| name != slurm::ID_OFFSET);
    let mut environment = kind.map(Kind::defaults).unwrap_or_default();
    environment.extend(
        inherited(&order.inherited.environment, mpi)
            .chain(own)
            .cloned(),
    );
    environment.extend([
        variable("BANYAN_JOB_ID", order.known_as.job),
        variable(nest::LOCAL_JOB_ID, order.attempt.job),
        variable("BANYAN_JOB_NAME", spec.name.replace('\0', "")),
        variable("BANYAN_ATTEMPT", order.known_as.number),
        variable("BANYAN_PARTITION", &order.partition),
        variable("BANYAN_SIZE", map.size()),
        variable("BANYAN_LOCAL_SIZE", map.tasks[job.position as usize]),
        variable("BANYAN_CPUS_PER_TASK", spec.shape.cpus_per_task),
        variable("BANYAN_NODE", order.name_of(&site.name)),
        variable("BANYAN_NODE_INDEX", job.position),
        variable("BANYAN_NODE_COUNT", map.nodes()),
        variable("BANYAN_NODELIST", &order.nodelist),
        ("BANYAN_SOCKET".into(), site.socket.clone()),
        ("PWD".into(), spec.process.directory.clone()),
    ]);
    environment.extend(
        site.allocation
            .iter()
            .filter(|(name, _)| !slurm::describes_job(name))
            .map(|(name, value)| match name == nest::JOB_PATH {
                true => variable(
                    nest::JOB_PATH,
                    format_args!("{value}/{}", order.attempt.job),
                ),
                false => (name.clone(), value.clone()),
            }),
    );
    if let Some((array, index)) = order.array {
        environment.extend([
            variable("BANYAN_ARRAY_ID", array),
            variable("BANYAN_ARRAY_INDEX", index),
        ]);
    }
    if let Some(kind) = kind {
        let held = Held {
            cores: placement.holding.seats.len(),
            gpus: &placement.gpu_names,
        };
        environment.extend(kind.of_share(order, site, job, mpi, &held));
    }
    environment.extend(mpi.has_pmi().then(|| variable("PMI_SIZE", map.size())));
    environment
}

/// What one task has on top of that.
pub fn of_task(rank: u32, local_rank: usize, mpi: Mpi, kind: Option<Kind>) -> Environment {
    let mut environment = vec![
        variable("BANYAN_RANK", rank),
        variable("BANYAN_LOCAL_RANK", local_rank),
    ];
    environment.extend(mpi.has_pmi().then(|| variable("PMI_RANK", rank)));
    environment.extend(kind.iter().flat_map(|kind| kind.of_task(rank, local_rank)));
    environment
}

fn variable(name: &str, value: impl ToString) -> (BString, BString) {
    (name.into(), value.to_string().into())
}
