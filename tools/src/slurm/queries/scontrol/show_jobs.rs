//! `scontrol show job` and `show step`.

use banyan_api::message::JobFilter;
use banyan_api::report::Parts;
use banyan_sched::{Memory, Per, hostlist};

use super::Session;
use crate::console;
use crate::failure::{Failure, Outcome};
use crate::slurm::queries::cluster::{Cluster, INVALID_JOB, failure_of, recent_jobs};
use crate::slurm::queries::job::{Job, Stream};
use crate::slurm::queries::job_fields::{JOB_FIELDS, derived_exit, submit_host};
use crate::slurm::queries::job_list;
use crate::slurm::queries::step::Step;
use crate::slurm::queries::syntax::split_list;
use crate::slurm::queries::target;
use crate::slurm::queries::values::{self, Value};

impl Session {
    pub(super) async fn show_jobs(&self, ids: Option<&str>) -> Outcome {
        let list = split_list(ids.unwrap_or_default());
        let targets = self.cluster.job_targets(list, invalid_id).await?;
        if let Some(step) = targets.iter().find(|target| target.step.is_some()) {
            return Err(invalid_id(&step.text));
        }
        let parts = Parts {
            texts: true,
            steps: self.has_details,
            shares: self.has_details,
            ..Parts::default()
        };
        let jobs = self
            .cluster
            .jobs_with_components(&targets, recent_jobs(), parts)
            .await;
        let jobs = jobs
            .and_then(|jobs| match ids.is_some() && jobs.is_empty() {
                true => Err(Failure::new(INVALID_JOB)),
                false => Ok(jobs),
            })
            .map_err(failure_of("slurm_load_jobs"))?;
        let jobs = job_list::fold(jobs, target::are_whole(&targets));
        let records = jobs.iter().map(|job| job_record(job, self.has_details));
        self.print_records(records, "No jobs in the system")
    }

    pub(super) async fn show_steps(&self, ids: Option<&str>) -> Outcome {
        let targets = (self.cluster).targets(split_list(ids.unwrap_or_default()), invalid_id)?;
        let parts = Parts {
            steps: true,
            ..Parts::default()
        };
        let jobs = self
            .cluster
            .jobs(&targets, JobFilter::default(), parts)
            .await;
        let jobs = jobs.map_err(failure_of("slurm_get_job_steps"))?;
        let mut steps = Vec::from_iter(jobs.into_iter().flat_map(Step::active_in));
        steps.retain(|step| ids.is_none() || targets.iter().any(|target| step.is_in(target)));
        match ids {
            Some(ids) if steps.is_empty() => Err(self.not_found("Job step", ids)),
            _ => self.print_records(steps.iter().map(step_record), "No job steps in the system"),
        }
    }
}

fn invalid_id(_: &str) -> Failure {
    failure_of("scontrol_print_job")(Failure::new(INVALID_JOB))
}

/// Runs `scontrol completing`.
pub async fn completing(cluster: &Cluster) -> Outcome {
    let jobs = cluster
        .jobs(&[], JobFilter::default(), Parts::default())
        .await?;
    let stopping = jobs.iter().filter(|job| job.extras.is_stopping);
    let line = |job: &Job| {
        format!(
            "JobId={} Nodes(COMPLETING)={}\n",
            job.raw_id(),
            job.info.nodelist
        )
    };
    console::print(String::from_iter(stopping.map(line)))
}

/// The value that `squeue -O` prints for the field with this name.
fn field<'a>(job: &'a Job, name: &str) -> Value<'a> {
    let field = JOB_FIELDS.iter().find(|field| field.name == name);
    field.map(|field| (field.value)(job)).unwrap_or_default()
}

fn job_record(job: &Job, has_details: bool) -> Vec<String> {
    let mut lines = status_lines(job, has_details);
    lines.extend(resource_lines(job, has_details));
    let (labels, file) = (&job.info.labels, |stream| {
        job.file(stream, true).filter(|_| job.is_background())
    });
    let refinements = &job.extras.request.refinements;
    let switches = refinements
        .max_switches
        .map(|count| match refinements.switch_wait {
            Some(wait) => format!("{count}@{}", values::duration(wait)),
            None => count.to_string(),
        });
    let optional = [
        ("Command", Some(field(job, "Command").to_string())),
        ("WorkDir", Some(field(job, "WorkDir").to_string())),
        ("Comment", labels.comment.clone()),
        ("StdErr", file(Stream::Error)),
        ("StdIn", file(Stream::Input)),
        ("StdOut", file(Stream::Output)),
        ("Switches", switches),
        ("BurstBuffer", job.burst_buffer()),
        ("TresPerJob", job.gres_per(Per::Job)),
        ("TresPerNode", job.gres_per(Per::Node)),
        ("TresPerTask", job.gres_per(Per::Task)),
    ];
    lines.extend(
        optional
            .into_iter()
            .filter_map(|(key, value)| Some(format!("{key}={}", value?))),
    );
    if let Some(mail) = &job.extras.mail {
        let user = if mail.recipients.is_empty() {
            &job.info.user
        } else {
            &mail.recipients
        };
        lines.push(format!("MailUser={user} MailType={}", mail.types));
    }
    lines
}

/// The lines for the job's identity, state and times.
fn status_lines(job: &Job, has_details: bool) -> Vec<String> {
    let (info, extras, field) = (&job.info, &job.extras, |name| field(job, name));
    let time = |time| Value::time_or(time, "Unknown");
    let mut array = job.indices().map_or(String::new(), |indices| {
        format!(" ArrayJobId={} ArrayTaskId={indices}", job.array_id())
    });
    array.extend(
        extras
            .throttle
            .map(|throttle| format!(" ArrayTaskThrottle={throttle}")),
    );
    let component = job.component().map_or(String::new(), |own| {
        format!(" HetJobId={} HetJobOffset={}", own.primary, own.offset)
    });
    let wckey = info
        .labels
        .wckey
        .as_ref()
        .map(|key| format!(" WCKey={key}"));
    let mut lines = vec![format!(
        "JobId={}{array}{component} JobName={}",
        job.raw_id(),
        info.name
    )];
    lines.extend(
        job.component()
            .map(|own| format!("HetJobIdSet={}", own.ids)),
    );
    lines.extend([
        format!(
            "UserId={}({}) GroupId={}({}) MCS_label=N/A",
            info.user,
            extras.uid,
            field("GroupName"),
            extras.gid
        ),
        format!(
            "Priority={} Nice={} Account={} QOS={}{}",
            job.priority(),
            extras.nice,
            field("Account"),
            field("QOS"),
            wckey.unwrap_or_default()
        ),
        format!(
            "JobState={} Reason={} Dependency={}",
            job.state().name,
            job.reason(),
            field("Dependency")
        ),
        format!(
            "Requeue={} Restarts={} BatchFlag={} Reboot=0 ExitCode={}",
            field("Requeue"),
            field("RestartCnt"),
            field("BatchFlag"),
            field("exit_code")
        ),
    ]);
    lines.extend(
        has_details.then(|| format!("DerivedExitCode={}", values::exit_code(derived_exit(job)))),
    );
    lines.extend([
        format!(
            "RunTime={} TimeLimit={} TimeMin={}",
            values::duration(job.elapsed()),
            values::limit(info.time_limit),
            extras.min_time.map_or("N/A".into(), values::duration)
        ),
        format!(
            "SubmitTime={} EligibleTime={}",
            field("SubmitTime"),
            time(extras.eligible_time)
        ),
        format!("AccrueTime={}", time(extras.eligible_time)),
        format!(
            "StartTime={} EndTime={} Deadline={}",
            time(job.start()),
            time(job.end()),
            field("Deadline")
        ),
    ]);
    lines.extend(
        info.preemption
            .map(|_| format!("PreemptTime={}", field("PreemptTime"))),
    );
    lines.push(format!(
        "SuspendTime={} SecsPreSuspend={}",
        Value::time_or(extras.suspend_time, "None"),
        job.elapsed_before_suspension().as_secs()
    ));
    lines
}

/// The lines for what the job asks for and has.
fn resource_lines(job: &Job, has_details: bool) -> Vec<String> {
    let (info, request, field) = (&job.info, &job.extras.request, |name| field(job, name));
    let nodes = match request.max_nodes.filter(|_| info.start_time.is_none()) {
        Some(most) => format!("{}-{most}", info.nodes),
        None => info.nodes.to_string(),
    };
    let memory_unit = if matches!(request.memory, Memory::PerCpu(_)) {
        "CPU"
    } else {
        "Node"
    };
    let or_any = |name| field(name).text.replace("N/A", "*");
    let mut lines = vec![
        format!(
            "Partition={} AllocNode:Sid={}:0",
            info.partition,
            Value::or_null(submit_host(job))
        ),
        format!(
            "ReqNodeList={} ExcNodeList={}",
            Value::or_null(request.hosts.as_ref()),
            Value::or_null(request.excluded.as_ref())
        ),
        format!("NodeList={}", info.nodelist),
    ];
    lines.extend(job.first_node().map(|node| format!("BatchHost={node}")));
    lines.extend([
        format!(
            "NumNodes={nodes} NumCPUs={} NumTasks={} CPUs/Task={} ReqB:S:C:T=0:0:{}:{}",
            job.tres().cpus,
            info.tasks,
            request.cpus_per_task,
            field("Cores"),
            field("Threads")
        ),
        format!("ReqTRES={}", job.requested().list()),
        format!(
            "AllocTRES={}",
            Value::or_null(job.allocated().map(|tres| tres.list()))
        ),
        format!(
            "Socks/Node={} NtasksPerN:B:S:C={}:0:{}:{} CoreSpec=*",
            field("Sockets"),
            field("NTPerNode"),
            or_any("NTPerSocket"),
            or_any("NTPerCore")
        ),
    ]);
    if has_details {
        lines.extend(share_lines(job));
    }
    lines.extend([
        format!(
            "MinCPUsNode={} MinMemory{memory_unit}={} MinTmpDiskNode={}",
            job.min_cpus(),
            field("MinMemory"),
            field("MinTmpDisk")
        ),
        format!("Features={} DelayBoot=00:00:00", field("Feature")),
    ]);
    lines.extend(
        request
            .refinements
            .preferred
            .as_ref()
            .map(|features| format!("Prefer={features}")),
    );
    lines.extend(
        info.reservation
            .as_ref()
            .map(|name| format!("Reservation={name}")),
    );
    lines.push(format!(
        "OverSubscribe={} Contiguous={} Licenses={} Network=(null)",
        job.oversubscribe(),
        field("Contiguous"),
        field("Licenses")
    ));
    lines
}

/// What a running job has on each node. Which CPUs it has is known only to the nodes, so they are counted.
fn share_lines(job: &Job) -> Vec<String> {
    let nodes = hostlist::expand(&job.info.nodelist).unwrap_or_default();
    let mut nodes = nodes.iter().map(String::as_str);
    let lines = job.extras.shares.iter().map(|(count, share)| {
        let (nodes, cpus) = (
            hostlist::fold(nodes.by_ref().take(*count as usize)),
            job.cpus_in(share.cores),
        );
        let gpus = (share.gpus > 0).then(|| format!("gpu:{}", share.gpus));
        format!(
            "  Nodes={nodes} CPUs={cpus} Mem={} GRES={}",
            share.memory_mib,
            gpus.unwrap_or_default()
        )
    });
    lines.collect()
}

fn step_record(step: &Step) -> Vec<String> {
    let (job, record, tres) = (&step.job, &step.record, step.tres());
    let start = Value::time_or(record.began, "Unknown");
    vec![
        format!(
            "StepId={} UserId={} StartTime={start} TimeLimit=UNLIMITED",
            step.id(),
            job.extras.uid
        ),
        format!(
            "State={} Partition={} NodeList={}",
            step.state().name,
            job.info.partition,
            record.nodelist
        ),
        format!(
            "Nodes={} CPUs={} Tasks={} Name={} Network=(null)",
            record.nodes, tres.cpus, record.tasks, record.name
        ),
        format!("TRES={}", tres.list()),
    ]
}
