//! `grow`: a running `batch` or `alloc` job asks for more nodes.

use std::collections::BTreeSet;
use std::time::Duration;

use banyan_api::Client;
use banyan_api::message::JobFilter;
use banyan_api::view::{JobInfo, NodeState};
use banyan_jobspec::values::count_parser;
use banyan_sched::{GroupRole, JobId, JobSelector, JobState, Submission, count, hostlist};
use clap::Args;

use super::{EnclosingJob, host_files};
use crate::console;
use crate::failure::{Failure, Outcome};
use crate::instances::Instances;
use crate::job::{self, FRONTEND, JobName};

/// The pause between two looks at the extension. It doubles each time, up to [`MAX_POLL_INTERVAL`].
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(20);
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Args)]
#[command(allow_missing_positional = true)]
pub struct GrowArgs {
    /// A running job of `batch` or `alloc` [default: the one that this runs in]
    #[arg(value_name = "ID")]
    pub job: Option<JobName>,
    /// How many nodes to add
    #[arg(value_parser = count_parser())]
    count: u32,
    /// Wait until steps can use the nodes
    #[arg(short = 'W', long)]
    wait: bool,
}

/// Runs `banyan grow`.
pub async fn grow(instances: &Instances, args: GrowArgs) -> Outcome {
    let enclosing = instances
        .enclosing()
        .split_last()
        .map(|(outer, job)| JobName::new(outer, job));
    let name = args.job.or(enclosing).ok_or_else(|| {
        Failure::usage("this runs in no job of `batch` or `alloc`, so give an ID")
    })?;
    let selector = name
        .selector()
        .ok_or_else(|| Failure::usage("name one member of the array, as in 7_3"))?;
    let path = name.instance.join(selector);
    let submit = async |mut client: Client, jobs: Vec<JobSelector>| {
        let id = extend(&mut client, jobs[0], args.count).await?;
        console::print(format!("{id}\n"))?;
        if !args.wait {
            return Ok(());
        }
        let mut pause = MIN_POLL_INTERVAL;
        loop {
            let extension = client.job(id.into()).await?.info;
            if extension.state.has_ended() {
                return Err(Failure::new(job::describe_end(&extension)));
            } else if extension.state == JobState::Running {
                let list = async |mut inner: Client| Ok(inner.nodes().await?);
                let mut nodes = instances.in_instance(&path, list).await?;
                let names = BTreeSet::from_iter(hostlist::expand(&extension.nodelist)?);
                nodes.retain(|node| node.state == NodeState::Up && names.contains(&node.name));
                if nodes.len() == names.len() {
                    return match EnclosingJob::current().filter(|_| path == *instances.enclosing())
                    {
                        Some(job) => {
                            instances
                                .in_instance(&path, async |mut inner| {
                                    host_files::update_now(&mut inner, &job).await
                                })
                                .await
                        }
                        None => Ok(()),
                    };
                }
            }
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(MAX_POLL_INTERVAL);
        }
    };
    instances.for_each(vec![name], submit).await
}

/// Asks for as many nodes as the job lacks of `total`, with its extensions counted. Fails if it has an extension and
/// more than `total` nodes.
pub async fn grow_to(client: &mut Client, job: &JobInfo, total: u32) -> Outcome {
    let filter = JobFilter {
        users: vec![job.user.clone()],
        ..JobFilter::default()
    };
    let others = client.jobs(&filter).await?;
    let extensions = others
        .iter()
        .filter(|other| other.group == Some(GroupRole::Extension(job.id)));
    let present = extensions
        .map(|extension| extension.nodes)
        .fold(job.nodes, u32::saturating_add);
    match total.checked_sub(present) {
        Some(0) => Ok(()),
        None if present == job.nodes => Ok(()),
        Some(lacking) => extend(client, job.id.into(), lacking).await.map(drop),
        None => Err(Failure::new(format!(
            "job {} has {} with its extensions; cancel an extension to give its nodes back",
            job.id,
            count(present, "node")
        ))),
    }
}

/// Queues an extension, and returns its id. The instance works out what each node needs, so the rest of the spec
/// only tells the submit hook what kind of job grows.
async fn extend(client: &mut Client, job: JobSelector, nodes: u32) -> Outcome<JobId> {
    let primary = client.job(job).await?;
    let mut spec = primary.spec.extension(primary.info.id, nodes, [1, 1]);
    // Another user's command is hidden.
    if spec.process.command.is_empty() {
        return Err(Failure::new(format!(
            "job {job} belongs to {}, and only its owner can extend it",
            primary.info.user
        )));
    }
    // An operator may have lowered it, and only an operator may submit a negative value.
    spec.nice = 0;
    let submission = Submission {
        spec,
        inherited: (FRONTEND.inherited)(),
        ..Submission::default()
    };
    Ok(client.submit(submission).await?)
}
