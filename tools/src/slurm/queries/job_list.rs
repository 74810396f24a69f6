//! Searching, splitting and folding a list of jobs.

use std::collections::BTreeMap;
use std::rc::Rc;

use banyan_api::report::WaitReason;
use banyan_sched::JobState;

use super::job::Job;
use super::states::wait_code;
use super::values;
use crate::job::JobName;

/// The jobs that `name` stands for, among `jobs` as [`Cluster::jobs`](super::cluster::Cluster::jobs) sorts
/// them. It is quick enough to be called for each of many names.
pub fn named<'a>(jobs: &'a [Job], name: &JobName) -> Vec<&'a Job> {
    let instance = name.instance.to_string();
    let jobs = &jobs[jobs.partition_point(|job| {
        (job.instance.to_string(), job.info.id) < (instance.clone(), name.id)
    })..];
    // The ids of an array's members follow the array's own id, in the order of their indices.
    let belongs = |job: &Job| {
        *job.instance == name.instance
            && (job.info.id == name.id || job.info.array.is_some_and(|(array, _)| array == name.id))
    };
    let mut jobs = &jobs[..jobs.partition_point(belongs)];
    if let Some(index) = name.selector().and_then(|selector| selector.index) {
        let is_before = |job: &Job| job.info.array.is_some_and(|(_, other)| other < index);
        jobs = &jobs[jobs.partition_point(is_before)..];
        jobs = &jobs[..jobs.len().min(1)];
    }
    jobs.iter().filter(|job| job.has_name(name)).collect()
}

/// Joins the members of each array that have never started, and wait alike, into one job. `are_whole` says
/// that the arrays were not selected member by member.
pub fn fold(mut jobs: Vec<Job>, are_whole: bool) -> Vec<Job> {
    let (mut rows, mut groups) = (0, BTreeMap::new());
    jobs.retain(|job| {
        let is_new = job.info.state == JobState::Pending && job.info.attempt == 1;
        let is_row = job
            .info
            .array
            .filter(|_| is_new)
            .is_none_or(|(array, index)| {
                // Only the first member can be at the head of the queue.
                let wait = job.extras.wait.filter(|&wait| wait != WaitReason::Priority);
                let wait = wait_code(wait.unwrap_or(WaitReason::Resources));
                let key = (Rc::as_ptr(&job.instance), array, job.extras.update_id, wait);
                let (_, indices) = groups.entry(key).or_insert((rows, Vec::new()));
                indices.push(index);
                indices.len() == 1
            });
        rows += usize::from(is_row);
        is_row
    });
    for (position, indices) in groups.into_values() {
        let job = &mut jobs[position];
        if indices.len() > 1 || (are_whole && job.extras.update_id == 0) {
            let throttle = job.extras.throttle.filter(|_| are_whole);
            job.folded = Some(values::indices(&indices, throttle));
        }
    }
    jobs
}

/// A copy of the job for each partition that it waits for.
pub fn in_each_partition(job: &Job) -> impl Iterator<Item = Job> {
    job.info.partition.split(',').map(|partition| {
        let mut job = job.clone();
        job.info.partition = partition.into();
        job
    })
}

/// Splits `jobs` into this user's and the others. A change is refused as a whole, so the jobs of others must not
/// be in the same one as the user's.
pub fn by_owner(jobs: Vec<&Job>) -> [Vec<&Job>; 2] {
    let uid = nix::unistd::geteuid().as_raw();
    let (own, others) = jobs.into_iter().partition(|job| job.extras.uid == uid);
    [own, others]
}
