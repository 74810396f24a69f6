//! Builds the [`JobReport`]s of a long listing.

use std::sync::Arc;
use std::time::Duration;

use banyan_api::report::{
    Amounts, JobExtras, JobPaths, JobReport, MAX_CONDITIONS, MAX_SHARE_RUNS, MAX_TEXT_BYTES, Parts,
};
use banyan_sched::{
    Event, Job, JobId, JobSpec, Phase, ResourceRequest, Stdin, Timestamp, User, value_of,
};

use crate::{JobDescriber, State, ViewContext};

/// Describes the jobs of one long listing.
pub(crate) struct JobReporter<'a> {
    state: &'a State,
    context: ViewContext<'a>,
    parts: Parts,
    describer: JobDescriber<'a>,
    /// What the previous job's spec gave. The members of an array have one spec.
    cached: Option<SpecSummary>,
}

struct SpecSummary {
    spec: Arc<JobSpec>,
    request: Arc<ResourceRequest>,
    paths: Option<Arc<JobPaths>>,
}

impl<'a> JobReporter<'a> {
    pub fn new(state: &'a State, context: ViewContext<'a>, parts: Parts) -> Self {
        Self {
            state,
            context,
            parts,
            describer: JobDescriber::new(state, context),
            cached: None,
        }
    }

    /// Describes a job from the job table or from the history.
    pub fn report(&mut self, id: JobId, job: &Job, spec: &Arc<JobSpec>, user: &User) -> JobReport {
        let (info, wait) = self.describer.describe_with_wait(id, job, spec, user);
        let (parts, table) = (self.parts, &self.state.jobs);
        let previous = (self.cached).take_if(|summary| !Arc::ptr_eq(&summary.spec, spec));
        // A shared request is not copied, and the page's encoding compares it by its address.
        let alike = previous.filter(|previous| previous.spec.request == spec.request);
        let summary = self.cached.get_or_insert_with(|| SpecSummary {
            spec: spec.clone(),
            request: match alike {
                Some(previous) => previous.request,
                None => Arc::new(shortened_request(&spec.request, parts)),
            },
            paths: parts.texts.then(|| Arc::new(paths(spec))),
        });
        let (earlier, latest) = match job.records.split_last() {
            Some((latest, earlier)) if info.start_time.is_some() => (earlier, Some(latest)),
            _ => (&job.records[..], None),
        };
        let held = latest.map(|record| Amounts {
            cores: record.cores,
            gpus: record.gpus,
            memory_mib: record.memory,
        });
        let has_shrunk =
            (job.attempt()).is_some_and(|attempt| !attempt.desired_state.removed.is_empty());
        let held = held.map(|held| if has_shrunk { total_of(job) } else { held });
        let rules = &self.state.settings.rules;
        let billing_weights = match latest {
            Some(record) => record.billing_weights.as_deref().copied(),
            None => (spec.partitions.first())
                .and_then(|name| rules.partition_index(name))
                .map(|index| rules.partitions[index].accounting.billing),
        };
        let dependency = table.dependency(job, if parts.texts { MAX_CONDITIONS + 1 } else { 0 });
        let is_blocked = job.is_held() || dependency.is_some();
        let dependency = dependency.filter(|_| parts.texts).map(|mut dependency| {
            let is_cut = dependency.conditions.len() > MAX_CONDITIONS;
            dependency.conditions.truncate(MAX_CONDITIONS);
            format!("{dependency}{}", if is_cut { "..." } else { "" })
        });
        let definition = job.index.and_then(|_| table.definition(job));
        let extras = JobExtras {
            uid: user.uid,
            gid: user.gid,
            kind: spec.kind,
            role: spec.process.role,
            wait,
            is_stopping: (job.attempt()).is_some_and(|attempt| {
                attempt.desired_state.stop || info.time_left == Some(Duration::ZERO)
            }),
            is_staging_out: matches!(job.phase, Phase::StagingOut(_)),
            suspend_time: suspend_time(job)
                .filter(|&time| info.start_time.is_some_and(|start| start <= time)),
            buffer_size: spec.burst_buffer.as_ref().map(|buffer| buffer.size),
            mail: (spec.mail.as_deref())
                .filter(|_| parts.texts && !self.context.hides_jobs_of(user))
                .map(|mail| Arc::new(mail.clone())),
            eligible_time: eligible_time(job).filter(|_| !is_blocked),
            nice: spec.nice,
            deadline: spec.start_limits.deadline,
            min_time: spec.start_limits.min_time,
            throttle: definition.and_then(|definition| definition.throttle()),
            update_id: job.update_id,
            request: summary.request.clone(),
            held: held.filter(|held| held.cores > 0),
            billing_weights: billing_weights.unwrap_or_default(),
            dependency,
            paths: (summary.paths.clone()).filter(|_| !self.context.hides_jobs_of(user)),
            steps: (parts.steps.then(|| self.context.steps_of(job, user))).flatten(),
            earlier_attempts: if parts.attempts { earlier } else { &[] }.to_vec(),
            shares: if parts.shares {
                shares(job)
            } else {
                Vec::new()
            },
            priority: (parts
                .priority
                .then(|| self.describer.priority_factors(&info)))
            .flatten(),
        };
        JobReport { info, extras }
    }
}

/// The job's begin time, or else when it was last submitted, released or requeued.
fn eligible_time(job: &Job) -> Option<Timestamp> {
    let begin = job.deferred.as_ref().and_then(|deferred| deferred.begin);
    let frees = |event: &Event| matches!(event, Event::Submit | Event::Unhold | Event::Requeue);
    begin.or_else(|| Some(job.events.iter().rfind(|(_, event)| frees(event))?.0))
}

fn suspend_time(job: &Job) -> Option<Timestamp> {
    let mut events = job.events.iter();
    let latest = events.rfind(|(_, event)| matches!(event, Event::Suspend(_) | Event::Resume));
    latest.map(|&(time, _)| time)
}

/// What a running job has on each of its nodes.
fn amounts_by_node(job: &Job) -> impl Iterator<Item = Amounts> {
    job.attempt().into_iter().flat_map(|attempt| {
        attempt.nodes().map(|node| {
            let held = attempt.remaining.get(&node).map(|(_, held)| Amounts {
                cores: held.cores.into(),
                gpus: held.counted_gpus().into(),
                memory_mib: held.memory,
            });
            held.unwrap_or_default()
        })
    })
}

fn total_of(job: &Job) -> Amounts {
    amounts_by_node(job).fold(Amounts::default(), |total, share| Amounts {
        cores: total.cores + share.cores,
        gpus: total.gpus + share.gpus,
        memory_mib: total.memory_mib.saturating_add(share.memory_mib),
    })
}

fn shares(job: &Job) -> Vec<(u32, Amounts)> {
    let amounts = Vec::from_iter(amounts_by_node(job));
    let runs = amounts.chunk_by(Amounts::eq).take(MAX_SHARE_RUNS);
    runs.map(|run| (run.len() as u32, run[0])).collect()
}

fn shortened_request(request: &ResourceRequest, parts: Parts) -> ResourceRequest {
    let text = |text: &Option<String>| text.as_ref().filter(|_| parts.texts).map(shortened);
    let mut refinements = request.refinements.clone();
    if refinements.is_set() {
        refinements.node_counts.clear();
        refinements.preferred = text(&request.refinements.preferred);
        refinements.numa_binding = None;
        refinements.memory_binding = None;
        refinements.gpu_binding = None;
    }
    ResourceRequest {
        refinements,
        hosts: text(&request.hosts),
        excluded: text(&request.excluded),
        constraint: text(&request.constraint),
        host_tasks: Vec::new(),
        ..request.clone()
    }
}

fn paths(spec: &JobSpec) -> JobPaths {
    let process = &spec.process;
    let preview = process.stored.is_some().then(|| {
        let mut process = process.clone();
        process.show_command_preview();
        process.command
    });
    let command = preview.as_ref().unwrap_or(&process.command);
    JobPaths {
        program: command.first().map(shortened).unwrap_or_default(),
        directory: shortened(&process.directory),
        input: match &process.input {
            Stdin::File(pattern) => Some(shortened(pattern)),
            _ => None,
        },
        output: process.output.as_ref().map(shortened),
        error: process.error.as_ref().map(shortened),
        submit_host: value_of(&process.variables, "SLURM_SUBMIT_HOST").map(shortened),
        submit_directory: value_of(&process.variables, "SLURM_SUBMIT_DIR").map(shortened),
    }
}

fn shortened(bytes: impl AsRef<[u8]>) -> String {
    let mut text = String::from_utf8_lossy(bytes.as_ref()).into_owned();
    if text.len() > MAX_TEXT_BYTES {
        text.truncate(text.floor_char_boundary(MAX_TEXT_BYTES));
        text.push_str("...");
    }
    text
}
