//! The fields that `sacct` and `sstat` print of jobs and steps.

use std::sync::atomic::Ordering;
use std::time::Duration;

use banyan_sched::{Exit, JobState, Timestamp, Usage};

use super::job::{Job, Stream};
use super::job_fields::Needs::{self, Nothing, Steps, Texts};
use super::job_fields::{EXPANDS_PATTERNS, derived_exit};
use super::sizes::{self, Tres};
use super::states::{State, wait_code};
use super::step::Step;
use super::values;
use crate::slurm::cluster_name;

/// One line: a job, or one of its steps.
#[derive(Clone, Copy)]
pub enum Record<'a> {
    /// A job or one of its earlier attempts, with its state.
    Job(&'a Job, State),
    /// A step.
    Step(&'a Step),
}

/// Something that can be printed of a record.
pub struct Field {
    /// The name, which is also the title.
    pub name: &'static str,
    /// The default width. It is negative if the column is aligned to the left.
    pub width: i32,
    /// What a listing must have for this field.
    pub needs: Needs,
    /// The field's value, or `None` if the record has none.
    pub value: fn(&Record) -> Option<String>,
}

const fn field(
    name: &'static str,
    width: i32,
    needs: Needs,
    value: fn(&Record) -> Option<String>,
) -> Field {
    Field {
        name,
        width,
        needs,
        value,
    }
}

/// A field for something that Banyan lacks or does not measure. It is always empty.
const fn empty(name: &'static str, width: i32) -> Field {
    field(name, width, Nothing, |_| None)
}

/// `JobIDRaw`, with the value of `JobID`.
pub const RAW_ID_WITH_INDEX: Field = field("JobIDRaw", -12, Nothing, |record| Some(record.id()));

/// The fields of `sacct`, in the order in which a shortened name finds them.
#[rustfmt::skip]
pub const FIELDS: &[Field] = &[
    field("Account", 10, Nothing, |record| record.job().info.labels.account.clone()),
    empty("AdminComment", 15),
    field("AllocCPUS", 10, Nothing, |record| text(record.allocated().map_or(0, |tres| tres.cpus))),
    field("AllocNodes", 10, Nothing, |record| text(record.allocated().map_or(0, |tres| tres.nodes))),
    field("AllocTRES", 10, Nothing, |record| Some(record.allocated()?.sorted_list())),
    empty("AssocID", 7),
    field("AveCPU", 10, Nothing, |record| Some(values::duration(record.measured()?.cpu_time() / record.step()?.record.tasks.max(1)))),
    empty("AveCPUFreq", 10), empty("AveDiskRead", 14), empty("AveDiskWrite", 14), empty("AvePages", 10),
    field("AveRSS", 10, Nothing, |record| Some(sizes::kibibytes(record.memory_per_task()?))),
    empty("AveVMSize", 10), empty("BlockID", 16),
    field("Cluster", 10, Nothing, |_| Some(cluster_name())),
    field("Comment", 14, Nothing, |record| record.only_job()?.info.labels.comment.clone()),
    field("Constraints", 19, Texts, |record| record.only_job()?.extras.request.constraint.clone()),
    empty("ConsumedEnergy", 14), empty("ConsumedEnergyRaw", 17), empty("Container", 19),
    field("CPUTime", 10, Nothing, |record| Some(values::duration(record.times_cpus(record.elapsed())))),
    field("CPUTimeRAW", 10, Nothing, |record| text(record.times_cpus(record.elapsed()).as_secs())),
    empty("DBIndex", -21),
    field("DerivedExitCode", 15, Steps, |record| Some(values::exit_code(derived_exit(record.only_job()?)))),
    field("Elapsed", 10, Nothing, |record| Some(values::duration(record.elapsed()))),
    field("ElapsedRaw", 10, Nothing, |record| text(record.elapsed().as_secs())),
    field("Eligible", 19, Nothing, |record| time(record.step().map_or(record.job().extras.eligible_time, |step| step.record.began))),
    field("End", 19, Nothing, |record| time(record.end())),
    field("Exclusive", 14, Nothing, |record| text(record.only_job()?.exclusive())),
    field("ExitCode", 8, Nothing, |record| Some(values::exit_code(record.exit()))),
    empty("Extra", 14), empty("FailedNode", 8), empty("Flags", 19),
    field("GID", 6, Nothing, |record| text(record.only_job()?.extras.gid)),
    field("Group", 9, Nothing, |record| Some(values::group_name(record.only_job()?.extras.gid))),
    field("JobID", -12, Nothing, |record| Some(record.id())),
    field("JobIDRaw", -12, Nothing, |record| Some(record.raw_id())),
    field("JobName", 10, Nothing, |record| text(record.step().map_or(&record.job().info.name, |step| &step.record.name))),
    empty("Layout", 9),
    field("Licenses", 10, Nothing, |record| record.only_job()?.licenses()),
    empty("MaxDiskRead", 12), empty("MaxDiskReadNode", 15), empty("MaxDiskReadTask", 15),
    empty("MaxDiskWrite", 12), empty("MaxDiskWriteNode", 16), empty("MaxDiskWriteTask", 16),
    empty("MaxPages", 8), empty("MaxPagesNode", 12), empty("MaxPagesTask", 14),
    field("MaxRSS", 10, Nothing, |record| Some(sizes::kibibytes(record.measured()?.peak_kib))),
    field("MaxRSSNode", 10, Nothing, |record| record.measured().and(record.step()).filter(|step| step.record.nodes == 1).map(|step| step.record.nodelist.clone())),
    field("MaxRSSTask", 10, Nothing, |record| record.measured().and(record.step()).filter(|step| step.record.tasks == 1).and(text(0))),
    empty("MaxVMSize", 10), empty("MaxVMSizeNode", 14), empty("MaxVMSizeTask", 14), empty("McsLabel", 12),
    empty("MinCPU", 10), empty("MinCPUNode", 10), empty("MinCPUTask", 10),
    field("NCPUS", 10, Nothing, |record| text(record.allocated().map_or(0, |tres| tres.cpus))),
    field("NNodes", 8, Nothing, |record| text(record.tres().nodes)),
    field("NodeList", 15, Nothing, |record| Some(record.nodelist().into())),
    field("NTasks", 8, Nothing, |record| text(record.step()?.record.tasks)),
    empty("OriginalSLUID", 14),
    field("OverSubscribe", 14, Nothing, |record| text(record.only_job()?.oversubscribe())),
    field("Partition", 10, Nothing, |record| text(&record.only_job()?.info.partition)),
    field("Planned", 10, Nothing, |record| Some(values::duration(record.planned()?))),
    field("PlannedCPU", 10, Nothing, |record| Some(values::duration(record.times_cpus(record.planned()?)))),
    field("PlannedCPURAW", 13, Nothing, |record| text(record.times_cpus(record.planned()?).as_secs())),
    field("Priority", 10, Nothing, |record| text(record.only_job()?.priority())),
    field("QOS", 10, Nothing, |record| record.only_job()?.info.labels.qos.clone()),
    empty("QOSRAW", 6),
    field("QOSREQ", 10, Nothing, |record| record.only_job()?.info.labels.qos.clone()),
    field("Reason", 22, Nothing, |record| text(blocking_reason(record.only_job()?))),
    field("ReqCPUFreq", 10, Nothing, |_| text("Unknown")),
    field("ReqCPUFreqGov", 13, Nothing, |_| text("Unknown")),
    field("ReqCPUFreqMax", 13, Nothing, |_| text("Unknown")),
    field("ReqCPUFreqMin", 13, Nothing, |_| text("Unknown")),
    field("ReqCPUS", 8, Nothing, |record| text(record.only_job().map_or(record.tres(), Job::requested).cpus)),
    field("ReqMem", 10, Nothing, |record| Some(sizes::mebibytes(record.only_job()?.requested().memory_mib))),
    field("ReqNodes", 8, Nothing, |record| text(record.tres().nodes)),
    field("ReqTRES", 10, Nothing, |record| Some(record.only_job()?.requested().sorted_list())),
    field("Reservation", 20, Nothing, |record| record.only_job()?.info.reservation.clone()),
    empty("ReservationId", 8),
    field("ReqReservation", 20, Nothing, |record| record.only_job()?.extras.request.refinements.reservation.clone()),
    field("Restarts", 8, Nothing, |record| text(record.only_job()?.info.attempt.saturating_sub(1))),
    empty("SegmentSize", 11), empty("SLUID", 14),
    field("Start", 19, Nothing, |record| if record.start().is_none() && record.end().is_some() { text("None") } else { time(record.start()) }),
    field("State", 10, Nothing, |record| text(record.state().name)),
    field("StdErr", 20, Texts, |record| record.file(Stream::Error)),
    field("StdIn", 20, Texts, |record| record.file(Stream::Input)),
    field("StdOut", 20, Texts, |record| record.file(Stream::Output)),
    field("Submit", 19, Nothing, |record| time(Some(record.step().map_or(record.job().info.submit_time, |step| step.record.submitted)))),
    field("SubmitLine", 20, Nothing, |record| text(&record.step()?.record.command)),
    field("Suspended", 10, Nothing, |record| Some(values::duration(record.step().map_or(record.job().info.suspended_time, Step::suspended)))),
    empty("SystemComment", 15), empty("SystemCPU", 10),
    field("Timelimit", 10, Nothing, |record| Some(values::limit(record.only_job()?.info.time_limit))),
    field("TimelimitRaw", 10, Nothing, |record| record.only_job()?.info.time_limit.map_or(text("UNLIMITED"), |limit| text(limit.as_secs().div_ceil(60)))),
    field("TotalCPU", 10, Nothing, |record| Some(values::cpu_time(record.usage().cpu_time()))),
    field("TRESUsageInAve", 14, Nothing, |record| Some(usage_list(record.measured()?.cpu_time() / record.step()?.record.tasks.max(1), record.memory_per_task()?))),
    field("TRESUsageInMax", 14, Nothing, |record| Some(format!("mem={}", sizes::kibibytes(record.measured()?.peak_kib)))),
    empty("TRESUsageInMaxNode", 18), empty("TRESUsageInMaxTask", 18),
    empty("TRESUsageInMin", 14), empty("TRESUsageInMinNode", 18), empty("TRESUsageInMinTask", 18),
    field("TRESUsageInTot", 14, Nothing, |record| record.measured().map(|usage| usage_list(usage.cpu_time(), usage.peak_kib.saturating_mul(record.tres().nodes)))),
    empty("TRESUsageOutAve", 15), empty("TRESUsageOutMax", 15), empty("TRESUsageOutMaxNode", 19),
    empty("TRESUsageOutMaxTask", 19), empty("TRESUsageOutMin", 15), empty("TRESUsageOutMinNode", 19),
    empty("TRESUsageOutMinTask", 19), empty("TRESUsageOutTot", 15),
    field("UID", 6, Nothing, |record| text(record.only_job()?.extras.uid)),
    field("User", 9, Nothing, |record| text(&record.only_job()?.info.user)),
    empty("UserCPU", 10),
    field("WCKey", 10, Nothing, |record| record.only_job()?.info.labels.wckey.clone()),
    empty("WCKeyID", 10),
    field("WorkDir", 20, Texts, |record| text(record.only_job()?.directory()?)),
];

fn text(value: impl ToString) -> Option<String> {
    Some(value.to_string())
}

fn time(time: Option<Timestamp>) -> Option<String> {
    time.map_or(text("Unknown"), |time| Some(values::time(time)))
}

fn usage_list(cpu_time: Duration, kibibytes: u64) -> String {
    format!(
        "cpu={},mem={}",
        values::duration(cpu_time),
        sizes::kibibytes(kibibytes)
    )
}

/// What a pending job waits for, unless that is only its turn.
pub fn blocking_reason(job: &Job) -> &'static str {
    let code = job.extras.wait.map(wait_code);
    code.filter(|code| !["Priority", "Resources"].contains(code))
        .unwrap_or("None")
}

impl<'a> Record<'a> {
    fn job(self) -> &'a Job {
        match self {
            Self::Job(job, _) => job,
            Self::Step(step) => &step.job,
        }
    }

    fn step(self) -> Option<&'a Step> {
        match self {
            Self::Job(..) => None,
            Self::Step(step) => Some(step),
        }
    }

    /// The job, unless this is a step.
    fn only_job(self) -> Option<&'a Job> {
        self.step().is_none().then(|| self.job())
    }

    fn id(self) -> String {
        self.step().map_or_else(|| self.job().id(), Step::id)
    }

    fn raw_id(self) -> String {
        let id = self.job().raw_id();
        match self.step() {
            Some(step) => format!("{id}.{}", step.number()),
            None => id,
        }
    }

    fn state(self) -> State {
        match self {
            Self::Job(_, state) => state,
            Self::Step(step) => step.state(),
        }
    }

    /// The exit of a job that was stopped is only on the line of its script.
    fn exit(self) -> Option<Exit> {
        match self {
            Self::Job(
                _,
                State::CANCELLED | State::TIMEOUT | State::REQUEUED | State::PREEMPTED,
            ) => None,
            Self::Job(job, _) => job.info.exit,
            Self::Step(step) => step.record.exit,
        }
    }

    fn start(self) -> Option<Timestamp> {
        self.step()
            .map_or(self.job().info.start_time, |step| step.record.began)
    }

    fn end(self) -> Option<Timestamp> {
        self.step()
            .map_or(self.job().info.end_time, |step| step.record.ended)
    }

    fn elapsed(self) -> Duration {
        self.step()
            .map_or_else(|| self.job().elapsed(), Step::elapsed)
    }

    /// How long the job was free to start, and did not.
    fn planned(self) -> Option<Duration> {
        let job = self.only_job()?;
        Some((job.extras.eligible_time).map_or(Duration::ZERO, |time| job.waited_since(time)))
    }

    fn nodelist(self) -> &'a str {
        match self
            .step()
            .map_or(&self.job().info.nodelist, |step| &step.record.nodelist)
        {
            nodelist if nodelist.is_empty() && self.start().is_none() => "None assigned",
            nodelist => nodelist,
        }
    }

    fn tres(self) -> Tres {
        self.step().map_or_else(|| self.job().tres(), Step::tres)
    }

    fn allocated(self) -> Option<Tres> {
        self.start().map(|_| self.tres())
    }

    fn times_cpus(self, span: Duration) -> Duration {
        Duration::from_secs(span.as_secs().saturating_mul(self.tres().cpus))
    }

    fn usage(self) -> Usage {
        let of_job = self.job().info.usage.unwrap_or_default();
        self.step().map_or(of_job, |step| step.record.usage)
    }

    /// A step's usage, once it has been measured.
    fn measured(self) -> Option<Usage> {
        let record = &self.step()?.record;
        let is_known = record.usage != Usage::default() || record.state == JobState::Completed;
        is_known.then_some(record.usage)
    }

    /// The peak of the busiest node, divided among as many tasks as a node has.
    fn memory_per_task(self) -> Option<u64> {
        let record = &self.step()?.record;
        let tasks_per_node = record.tasks.div_ceil(record.nodes.max(1)).max(1);
        Some(self.measured()?.peak_kib / u64::from(tasks_per_node))
    }

    fn file(self, stream: Stream) -> Option<String> {
        self.only_job()?
            .file(stream, EXPANDS_PATTERNS.load(Ordering::Relaxed))
    }
}
