//! Reports of usage.

use super::{Client, Error};
use crate::usage::{
    Grouping, Hours, MachineTime, UsageCursor, UsageKey, UsageReport, UsageRequest, UsageSubject,
    UsageTable, UsageTotals,
};

impl Client {
    /// What each group of jobs has held in `period`, in no useful order. Running jobs count up to now. An
    /// account has only its own jobs, and not those of the accounts below it.
    pub async fn job_usage(
        &mut self,
        period: Hours,
        grouping: Grouping,
    ) -> Result<UsageReport<Vec<(UsageKey, UsageTotals)>>, Error> {
        let subject = UsageSubject::Jobs(grouping);
        self.usage_report(UsageRequest { period, subject }, UsageTable::job_usage)
            .await
    }

    /// How the time of the instance's own nodes was spent in `period`, up to now.
    pub async fn machine_time(&mut self, period: Hours) -> Result<UsageReport<MachineTime>, Error> {
        let subject = UsageSubject::Machine;
        self.usage_report(UsageRequest { period, subject }, UsageTable::machine_time)
            .await
    }

    async fn usage_report<T>(
        &mut self,
        request: UsageRequest,
        read: fn(&UsageTable) -> T,
    ) -> Result<UsageReport<T>, Error> {
        let mut lost = None;
        let (mut table, mut next) = (UsageTable::default(), Some(UsageCursor::default()));
        while let Some(from) = next {
            let page = self.usage_page(request, from).await?;
            (table.add_encoded(&page.table)).map_err(|_| Error::Unexpected)?;
            (next, lost) = (
                page.next,
                Hours::covering(page.lost.into_iter().chain(lost)),
            );
        }
        let usage = read(&table);
        Ok(UsageReport { usage, lost })
    }
}
