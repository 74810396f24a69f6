//! Changing the settings of a running instance.

use banyan_api::message::Error;
use banyan_api::settings::Settings;
use banyan_sched::{Admission, MAX_PARTITIONS, User, hostlist};

use crate::{NodeFact, State, StateEffect};

const MAX_PATH_BYTES: usize = 4096;

impl State {
    /// Replaces the settings, except for `recent_jobs` and `skipped_ids`. Jobs that have left the queue keep their allocations.
    pub(crate) fn configure(&mut self, user: &User, settings: Settings) -> Result<(), Error> {
        self.check_settings(&settings)
            .map_err(|fault| Error::refused(format!("{fault}; nothing was changed")))?;
        let settings = Settings {
            recent_jobs: self.settings.recent_jobs,
            skipped_ids: self.settings.skipped_ids,
            ..settings
        };
        let old = std::mem::replace(&mut self.settings, settings);
        self.nodes.apply_rules(&self.settings.rules);
        self.federation.apply_rules(&self.settings.rules);
        let nodes = self.all_nodes();
        let admission = Admission::new(&self.settings.rules, &nodes, self.jobs.accounts());
        self.jobs.apply_rules(&old.rules, &admission);
        self.jobs
            .update_priorities(self.stamp, &self.settings.rules);
        self.send_inventory();
        self.reconfigure_mail();
        let (all, user) = (self.nodes.all().clone(), user.name.clone());
        self.record_fact("config", &all, NodeFact::Configured { user });
        self.effects.push(StateEffect::Configured);
        Ok(())
    }

    fn check_settings(&self, new: &Settings) -> Result<(), String> {
        let is_in_range = (2..=Settings::MAX_FANOUT).contains(&new.fanout)
            && Settings::COUNCIL_SIZES.contains(&new.council)
            && (1..=MAX_PARTITIONS).contains(&new.rules.partitions.len());
        if !is_in_range {
            return Err(
                "the fanout, the council or the number of partitions is out of range".into(),
            );
        }
        new.rules.check()?;
        let is_bad = |path: &&String| {
            !path.starts_with('/') || path.len() > MAX_PATH_BYTES || path.contains('\0')
        };
        if let Some(path) = new.site_programs().find(is_bad) {
            return Err(format!("the program {path:.100} is not an absolute path"));
        }
        if new.rules.burst_buffer.is_none()
            && self.settings.rules.burst_buffer.is_some()
            && self.jobs.uses_buffers()
        {
            return Err(
                "the burst buffer would be gone, but jobs need it; keep it until they have ended"
                    .into(),
            );
        }
        if let Some(hosts) = &new.council_nodes {
            let names = hostlist::expand(hosts).map_err(|error| error.to_string())?;
            let mut nodes = names.iter().filter_map(|name| self.nodes.find(name).ok());
            if !nodes.any(|node| self.nodes.is_up(node)) {
                return Err(format!("none of the council_nodes {hosts} is up"));
            }
        }
        let partitions = &self.settings.rules.partitions;
        let names = partitions.iter().map(|partition| &partition.name);
        for name in names.filter(|name| new.rules.partition_index(name).is_none()) {
            let load = self.jobs.partition_load(name);
            if load.pending + load.active > 0 {
                return Err(format!(
                    "the partition {name:?} would be gone, but has jobs; keep it until they have ended"
                ));
            } else if self
                .jobs
                .reservations()
                .any(|own| own.spec.partition.as_ref() == Some(name))
            {
                return Err(format!(
                    "the partition {name:?} would be gone, but a reservation names it"
                ));
            } else if self.federation.offers_partition(name) {
                return Err(format!(
                    "the partition {name:?} would be gone, but is offered to the parent"
                ));
            }
        }
        Ok(())
    }
}
