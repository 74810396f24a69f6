//! Reports of usage.

use super::{Client, Error};
use crate::usage::{
    Grouping, Hours, MachineTime, UsageCursor, UsageKey, UsageRequest, UsageSubject, UsageTable,
    UsageTotals,
};

impl Client {
    /// What each group of jobs has held in `period`, in no useful order. Running jobs count up to now. An
    /// account has only its own jobs, and not those of the accounts below it.
    pub async fn job_usage(
        &mut self,
        period: Hours,
        grouping: Grouping,
    ) -> Result<Vec<(UsageKey, UsageTotals)>, Error> {
        let subject = UsageSubject::Jobs(grouping);
        let table = self.usage_table(UsageRequest { period, subject }).await?;
        Ok(table.job_usage())
    }

    /// How the time of the instance's own nodes was spent in `period`, up to now.
    pub async fn machine_time(&mut self, period: Hours) -> Result<MachineTime, Error> {
        let subject = UsageSubject::Machine;
        let table = self.usage_table(UsageRequest { period, subject }).await?;
        Ok(table.machine_time())
    }

    async fn usage_table(&mut self, request: UsageRequest) -> Result<UsageTable, Error> {
        let (mut table, mut next) = (UsageTable::default(), Some(UsageCursor::default()));
        while let Some(from) = next {
            let page = self.usage_page(request, from).await?;
            (table.add_encoded(&page.table)).map_err(|_| Error::Unexpected)?;
            next = page.next;
        }
        Ok(table)
    }
}
