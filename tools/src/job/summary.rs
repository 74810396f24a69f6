//! Jobs counted by partition and state.

use std::collections::{BTreeMap, BTreeSet};

use banyan_api::view::JobInfo;
use banyan_sched::JobState;
use serde::Serialize;

use super::list;
use crate::table::{Cell, Table};

/// The columns of `jobs --summary --csv`.
pub const CSV_COLUMNS: &str = "partition state jobs users tasks";

/// The jobs of one partition in one state. Scripts rely on these keys: none may be renamed or removed.
#[derive(Serialize)]
pub struct SummaryRow<'a> {
    partition: &'a str,
    state: JobState,
    jobs: usize,
    users: usize,
    tasks: u64,
}

/// Counts `jobs` by partition and state.
pub fn summary_rows(jobs: &[JobInfo]) -> Vec<SummaryRow<'_>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for job in jobs {
        let key = (&job.partition, job.state as u8);
        groups.entry(key).or_default().push(job);
    }
    let rows = groups.into_values().map(|group| SummaryRow {
        partition: &group[0].partition,
        state: group[0].state,
        jobs: group.len(),
        users: BTreeSet::from_iter(group.iter().map(|job| &job.user)).len(),
        tasks: group.iter().map(|job| u64::from(job.tasks)).sum(),
    });
    rows.collect()
}

/// The table of `jobs --summary`.
pub fn table(jobs: &[JobInfo]) -> Table {
    let mut table = Table::with_header("PARTITION STATE JOBS USERS TASKS");
    for row in summary_rows(jobs) {
        table.push([
            Cell::new(row.partition),
            list::state_cell(row.state),
            Cell::new(row.jobs),
            Cell::new(row.users),
            Cell::new(row.tasks),
        ]);
    }
    table
}
