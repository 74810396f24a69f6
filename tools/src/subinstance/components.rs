//! The components of a heterogeneous job, as the processes inside the job know them.

use banyan_api::Client;
use banyan_api::view::JobDetail;
use banyan_protocol::subinstance::COMPONENTS;
use banyan_sched::{Environment, JobId, Memory, ResourceRequest};
use serde::{Deserialize, Serialize};

use crate::failure::Outcome;

/// What a step needs to know of one component.
#[derive(Clone, Serialize, Deserialize)]
pub struct JobComponent {
    /// The component's nodes.
    pub nodelist: String,
    /// What the component asked for, without its lists of nodes.
    pub request: ResourceRequest,
}

impl From<&JobDetail> for JobComponent {
    fn from(job: &JobDetail) -> Self {
        let mut request = job.spec.request.clone();
        (request.hosts, request.host_tasks, request.excluded) = (None, Vec::new(), None);
        Self {
            nodelist: job.info.nodelist.clone(),
            request,
        }
    }
}

impl JobComponent {
    /// The components of the job that this process runs in. Empty unless that job is heterogeneous.
    pub fn all_of_enclosing_job() -> Vec<Self> {
        serde_json::from_str(&std::env::var(COMPONENTS).unwrap_or_default()).unwrap_or_default()
    }
}

/// Looks up the `count` components of the job `primary`.
pub async fn read_components(
    client: &mut Client,
    primary: JobId,
    count: u16,
) -> Outcome<Vec<JobDetail>> {
    let mut components = Vec::new();
    for offset in 0..count {
        components.push(
            client
                .job(JobId(primary.0 + u64::from(offset)).into())
                .await?,
        );
    }
    Ok(components)
}

/// The variables that describe `components` to the processes of their job. Call it in a process of the primary.
pub fn component_variables(components: &[JobDetail]) -> Outcome<Environment> {
    if components.is_empty() {
        return Ok(Environment::new());
    }
    let json = serde_json::to_string(&Vec::from_iter(components.iter().map(JobComponent::from)))?;
    let mut variables = vec![
        (COMPONENTS.into(), json.into()),
        ("SLURM_HET_SIZE".into(), components.len().to_string().into()),
    ];
    // Inside another job, Slurm's ids have an offset.
    let first_id = std::env::var("SLURM_JOB_ID")
        .ok()
        .and_then(|id| id.parse::<u64>().ok());
    for (offset, JobDetail { info, spec, .. }) in (0..).zip(components) {
        let request = &spec.request;
        let mut set = |names: &[&str], value: &dyn ToString| {
            let full_names = names
                .iter()
                .map(|name| format!("SLURM_{name}_HET_GROUP_{offset}"));
            variables.extend(full_names.map(|name| (name.into(), value.to_string().into())));
        };
        set(
            &["JOB_ID", "JOBID"],
            &first_id.map_or(info.id.0, |first| first + offset),
        );
        set(&["JOB_NODELIST", "NODELIST"], &info.nodelist);
        set(&["JOB_NUM_NODES", "NNODES"], &info.nodes);
        set(&["JOB_NAME"], &info.name.replace('\0', ""));
        set(&["JOB_PARTITION"], &info.partition);
        if request.tasks.or(request.tasks_per_node).is_some() {
            set(&["NTASKS", "NPROCS"], &info.tasks);
        }
        if let Some(tasks) = request.tasks_per_node {
            set(&["NTASKS_PER_NODE"], &tasks);
        }
        set(&["CPUS_PER_TASK"], &request.cpus_per_task);
        match request.memory {
            Memory::PerNode(mib) => set(&["MEM_PER_NODE"], &mib),
            Memory::PerCpu(mib) => set(&["MEM_PER_CPU"], &mib),
            Memory::Proportional | Memory::All => {}
        }
    }
    Ok(variables)
}
