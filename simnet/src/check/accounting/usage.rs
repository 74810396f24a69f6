//! Compares the reports of usage with the sums of the checked charges.

use std::collections::BTreeMap;

use banyan_api::message::{Query, Request, Response};
use banyan_api::usage::{
    Grouping, Hours, ResourceMillis, RowKind, UsageCursor, UsageRequest, UsageSubject, UsageTable,
    UsageTotals,
};
use banyan_sched::{Charge, ChargePlace, ClusterVersion, ResourceKind};

use crate::check::{Invariant, SimResult};
use crate::client::unpack;
use crate::{Sim, Uid};

/// What the reports over all time must show.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct UsageSums {
    by_user: BTreeMap<Uid, UsageTotals>,
    /// What was held on the instance's own nodes.
    on_nodes: ResourceMillis,
}

impl UsageSums {
    pub fn add(&mut self, charge: &Charge) {
        let attempts = charge.held[ResourceKind::Jobs];
        let time = ResourceMillis::from_fn(|kind| {
            u128::from(charge.held[kind]) * charge.duration.as_millis()
        });
        if charge.place != ChargePlace::LocalPart {
            *self.by_user.entry(charge.uid).or_default() += UsageTotals { attempts, time };
        }
        if charge.place != ChargePlace::Delegated {
            self.add_on_nodes(time, 1);
        }
    }

    fn add_on_nodes(&mut self, time: ResourceMillis, count: u32) {
        for kind in ResourceKind::ALL {
            self.on_nodes[kind] += time[kind] * u128::from(count);
        }
    }
}

impl Sim {
    /// Reads a report of usage over all time.
    pub fn usage_report(&mut self, subject: UsageSubject) -> SimResult<UsageTable> {
        let period = Hours::ALL;
        let request = UsageRequest { period, subject };
        let (mut table, mut next) = (UsageTable::default(), Some(UsageCursor::default()));
        while let Some(from) = next {
            let page = unpack!(
                self.call(Request::Query(Query::Usage { request, from }))?,
                Usage
            );
            let added = table.add_encoded(&page.table);
            added.map_err(|error| Invariant::TrueCharge.violation(error.to_string()))?;
            next = page.next;
        }
        Ok(table)
    }

    /// Fails unless the reports show exactly the charges, and the parts of the machine's time add up.
    pub(in crate::check) fn audit_usage(&mut self) -> SimResult {
        let Some(charged) = self.final_usage() else {
            return Ok(());
        };
        let by_user = Grouping {
            user: true,
            ..Grouping::default()
        };
        let jobs = self.usage_report(UsageSubject::Jobs(by_user))?;
        let machine = self.usage_report(UsageSubject::Machine)?;
        // A parent or the crontab may have started a job meanwhile.
        if self.final_usage().as_ref() != Some(&charged) {
            return Ok(());
        }
        let mut reported = UsageSums::default();
        for (key, totals) in jobs.rows() {
            *reported.by_user.entry(key.jobs.uid).or_default() += totals;
        }
        for (key, totals) in machine.rows() {
            if matches!(key.kind, RowKind::OwnJobs | RowKind::LocalParts) {
                reported.add_on_nodes(totals.time, key.hours.count());
            }
        }
        Invariant::TrueCharge.require(reported == charged, || {
            format!("the reports show {reported:?}, but the charges were {charged:?}")
        })?;
        let time = machine.machine_time();
        let parts = [
            time.allocated,
            time.idle,
            time.reserved,
            time.maintenance,
            time.down,
        ];
        let sum = ResourceMillis::from_fn(|kind| parts.iter().map(|part| part[kind]).sum());
        Invariant::TrueCharge.require(sum == time.capacity, || {
            format!("the parts of the machine's time do not add up: {time:?}")
        })
    }

    /// The sums of the charges, if the checker has seen them all, and no running job adds to the reports.
    fn final_usage(&self) -> Option<UsageSums> {
        let checker = &self.shared.checker.accounting;
        let has_reports = checker.state.as_ref()?.version() >= ClusterVersion::V2;
        (has_reports && !checker.has_lost_track && checker.active.is_empty())
            .then(|| checker.usage.clone())
    }
}
