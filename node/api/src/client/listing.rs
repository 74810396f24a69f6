//! Complete listings, which the client puts together from their pages.

use banyan_sched::JobId;
use banyan_sched::hostlist::natural_order;

use super::{Client, Error};
use crate::cron::CronInfo;
use crate::message::{JobFilter, Page};
use crate::report::{JobReport, Parts};
use crate::reservation::ReservationInfo;
use crate::view::{JobInfo, NodeInfo, TreeEdge};

impl<T> Page<T> {
    pub(super) fn append(&mut self, next_page: Self) {
        self.items.extend(next_page.items);
        self.next = next_page.next;
    }

    /// The listed jobs, sorted by id. A job is listed twice if it moves into the history between two pages,
    /// and then the later entry is kept.
    fn into_jobs(mut self, id: impl Fn(&T) -> JobId) -> Vec<T> {
        // Jobs are large, so moving them takes much of a listing's time. They are usually in order already.
        if !self.items.is_sorted_by(|one, next| id(one) < id(next)) {
            self.items.reverse();
            self.items.sort_by_cached_key(&id);
            self.items.dedup_by_key(|job| id(job));
        }
        self.items
    }
}

impl Client {
    /// All reservations, by name.
    pub async fn reservations(&mut self) -> Result<Vec<ReservationInfo>, Error> {
        let mut listed = self.reservation_page(0).await?;
        while let Some(from) = listed.next {
            listed.append(self.reservation_page(from).await?);
        }
        Ok(listed.items)
    }

    /// All nodes, sorted by name.
    pub async fn nodes(&mut self) -> Result<Vec<NodeInfo>, Error> {
        let mut nodes = self.nodes_page(0).await?;
        while let Some(from) = nodes.next {
            nodes.append(self.nodes_page(from).await?);
        }
        nodes.items.sort_by(|a, b| natural_order(&a.name, &b.name));
        Ok(nodes.items)
    }

    /// The nodes that are attached to the tree, each with its parent, sorted by name.
    pub async fn tree(&mut self) -> Result<Vec<TreeEdge>, Error> {
        let mut edges = self.tree_page(0).await?;
        while let Some(from) = edges.next {
            edges.append(self.tree_page(from).await?);
        }
        edges.items.sort_by(|a, b| natural_order(&a.name, &b.name));
        Ok(edges.items)
    }

    /// The jobs that pass the filter, sorted by id.
    pub async fn jobs(&mut self, filter: &JobFilter) -> Result<Vec<JobInfo>, Error> {
        let mut jobs = self.jobs_page(filter, 0).await?;
        while let Some(from) = jobs.next {
            jobs.append(self.jobs_page(filter, from).await?);
        }
        Ok(jobs.into_jobs(|job| job.id))
    }

    /// Like [`Self::jobs`], in the long form. Unknown jobs and partitions in the filter match nothing.
    pub async fn reports(
        &mut self,
        filter: &JobFilter,
        parts: Parts,
    ) -> Result<Vec<JobReport>, Error> {
        let mut jobs = self.reports_page(filter, parts, 0).await?;
        while let Some(from) = jobs.next {
            jobs.append(self.reports_page(filter, parts, from).await?);
        }
        Ok(jobs.into_jobs(|job| job.info.id))
    }

    /// The entries of the crontab, sorted by id.
    pub async fn crontab(&mut self) -> Result<Vec<CronInfo>, Error> {
        let mut entries = self.crontab_page(0).await?;
        while let Some(from) = entries.next {
            entries.append(self.crontab_page(from).await?);
        }
        Ok(entries.items)
    }
}
