//! `sstat`: shows what running steps have used so far.

use std::ffi::OsString;

use banyan_api::Client;
use banyan_api::report::Parts;
use banyan_sched::{JobId, JobState, Role};

use super::accounting_fields::{FIELDS, Record};
use super::cluster::{Cluster, recent_jobs};
use super::columns::{Columns, list_of_names};
use super::job::Job;
use super::job_list;
use super::step::Step;
use super::syntax::Support::{Does, Refused};
use super::syntax::{Syntax, report_error, split_list};
use super::target::Target;
use crate::console;
use crate::failure::{Failure, Outcome};

#[rustfmt::skip]
const SYNTAX: Syntax = Syntax {
    name: "sstat",
    operands: "[JOB[.STEP],...]",
    options: &[
        ("allsteps", 'a', "", Does("Show all steps of a job, and not only its first")),
        ("format|fields=LIST", 'o', "", Does("The fields, each as NAME[%[-]WIDTH]")),
        ("help", 'h', "", Does("Print this help")),
        ("helpformat", 'e', "", Does("List the fields")),
        ("jobs=LIST", 'j', "", Does("The jobs or steps")),
        ("noconvert", ' ', "", Does("Show sizes in their original units")),
        ("noheader", 'n', "", Does("Print no header")),
        ("parsable", 'p', "", Does("End each value with |")),
        ("parsable2", 'P', "", Does("Separate the values with |")),
        ("pidformat", 'i', "", Refused("nodes do not report the ids of processes")),
    ],
};

/// The fields of `sacct` that `sstat` has too begin with one of these.
const FIELD_PREFIXES: [&str; 11] = [
    "AllocTRES",
    "Ave",
    "ConsumedEnergy",
    "JobID",
    "Max",
    "Min",
    "NodeList",
    "NTasks",
    "ReqCPUFreq",
    "SLUID",
    "TRESUsage",
];
const DEFAULT_FORMAT: &str = "jobid,alloctres,maxvmsize,maxvmsizenode,maxvmsizetask,avevmsize,maxrss,maxrssnode,\
    maxrsstask,averss,maxpages,maxpagesnode,maxpagestask,avepages,mincpu,mincpunode,mincputask,avecpu,ntasks,\
    avecpufreq,reqcpufreqmin,reqcpufreqmax,reqcpufreqgov,consumedenergy,maxdiskread,maxdiskreadnode,\
    maxdiskreadtask,avediskread,maxdiskwrite,maxdiskwritenode,maxdiskwritetask,avediskwrite,tresusageinave,\
    tresusageinmax,tresusageinmaxnode,tresusageinmaxtask,tresusageinmin,tresusageinminnode,tresusageinmintask,\
    tresusageintot,tresusageoutave,tresusageoutmax,tresusageoutmaxnode,tresusageoutmaxtask,tresusageoutmin,\
    tresusageoutminnode,tresusageoutmintask,tresusageouttot";

/// Runs `sstat`.
pub fn sstat(words: Vec<OsString>) -> Outcome {
    SYNTAX.run(words, async |options, cluster| {
        let is_shared = |name: &str| FIELD_PREFIXES.iter().any(|prefix| name.starts_with(prefix));
        let fields = Vec::from_iter(FIELDS.iter().filter(|field| is_shared(field.name)));
        if options.has("helpformat") {
            return console::print(list_of_names(&fields));
        }
        let format = Some(options.list("format").join(",")).filter(|format| !format.is_empty());
        let columns = Columns::new(
            &fields,
            format.as_deref().unwrap_or(DEFAULT_FORMAT),
            &options,
        )?;
        let mut ids = options.list("jobs");
        ids.extend(options.operands.iter().flat_map(|list| split_list(list)));
        let targets = cluster.targets(ids, |id| {
            Failure::new(format!("Bad job/step specified: {id}"))
        })?;
        if targets.is_empty() {
            return Err(Failure::new("You didn't give me any jobs to stat."));
        }
        let parts = Parts {
            steps: true,
            ..Parts::default()
        };
        let jobs = cluster.jobs(&targets, recent_jobs(), parts).await?;
        let mut text = String::new();
        columns.push_header(&mut text)?;
        for target in &targets {
            let (mut steps, named) = (Vec::new(), job_list::named(&jobs, &target.job));
            for &job in named
                .iter()
                .filter(|job| job.info.state == JobState::Running)
            {
                steps.extend(
                    measured_steps(&cluster, job.clone(), target, options.has("allsteps")).await?,
                );
            }
            for step in &steps {
                columns.push(&mut text, &Record::Step(step))?;
            }
            console::print(std::mem::take(&mut text))?;
            if named.is_empty() {
                report_error(&format!("couldn't get steps for job {}", target.text));
            } else if steps.is_empty() {
                report_error(&format!("No steps running for job {}", target.text));
            }
        }
        Ok(())
    })
}

/// The running steps of `job` that `target` names, with their usage so far. If the target is the whole job,
/// this is only its first step, unless `wants_all`.
async fn measured_steps(
    cluster: &Cluster,
    mut job: Job,
    target: &Target,
    wants_all: bool,
) -> Outcome<Vec<Step>> {
    let (id, instance) = (job.info.id, job.instance.clone());
    let usage_of =
        |id: JobId| async move |client: &mut Client| Ok(client.job(id.into()).await?.info.usage);
    job.info.usage = cluster.call_in(&instance, usage_of(id)).await?;
    let mut steps = Step::active_in(job);
    steps.retain(|step| step.record.state == JobState::Running);
    let inner = |step: &Step| !step.is_batch && step.job.extras.role == Role::Subinstance;
    let mut inner_cpu_us = 0_u64;
    if steps.iter().any(inner) {
        let measure = async |client: &mut Client| {
            for step in steps.iter_mut().filter(|step| inner(step)) {
                let usage = usage_of(JobId::from_step(step.record.number))(client).await?;
                step.record.usage = usage.unwrap_or_default();
                inner_cpu_us = inner_cpu_us.saturating_add(step.record.usage.cpu_us);
            }
            Ok(())
        };
        cluster.call_in(&instance.join(id.into()), measure).await?;
    }
    for script in steps.iter_mut().filter(|step| step.is_batch) {
        script.record.usage.cpu_us = script.record.usage.cpu_us.saturating_sub(inner_cpu_us);
    }
    steps.retain(|step| step.is_in(target));
    if target.step.is_none() && !wants_all {
        // The script counts as the first step only if there is no other.
        steps.sort_by_key(|step| step.is_batch);
        steps.truncate(1);
    }
    Ok(steps)
}
