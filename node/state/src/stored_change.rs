//! The form in which the log stores a client's [`Change`].

use banyan_api::accounts::AccountChange;
use banyan_api::cron::CronChange;
use banyan_api::federation::FederationChange;
use banyan_api::hook_review::HookReview;
use banyan_api::message::Change;
use banyan_api::reservation::ReservationChange;
use banyan_api::settings::Settings;
use banyan_sched::{
    Inherited, JobId, JobSelector, JobUpdate, QueueState, Signal, StepLog, Submission,
};
use banyan_store::Update;
use serde::{Deserialize, Serialize};

/// The log's own encoding of a [`Change`], so that the socket's encoding is no part of the stored format. It
/// does not compile unless it has every variant and field of `Change`.
#[derive(Serialize, Deserialize)]
#[serde(remote = "Change")]
pub enum StoredChange {
    Submit(Box<Submission>),
    SubmitAll {
        inherited: Inherited,
        jobs: Vec<Submission<()>>,
    },
    Hold {
        jobs: Vec<JobSelector>,
        is_held: bool,
    },
    #[serde(rename = "Amend")]
    Update {
        jobs: Vec<JobSelector>,
        #[serde(rename = "amendment")]
        update: Box<JobUpdate>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        review: Option<HookReview>,
    },
    Queue {
        partitions: Vec<String>,
        state: QueueState,
    },
    Cancel(Vec<JobSelector>),
    Requeue {
        jobs: Vec<JobSelector>,
        is_held: bool,
    },
    Suspend {
        jobs: Vec<JobSelector>,
        is_suspended: bool,
    },
    Reservation(ReservationChange),
    Signal {
        jobs: Vec<JobSelector>,
        signal: Signal,
    },
    ReleaseNodes {
        job: JobSelector,
        hosts: String,
    },
    RecordSteps {
        job: JobId,
        attempt: u32,
        steps: Box<StepLog>,
    },
    Drain {
        hosts: String,
        reason: Option<String>,
    },
    Undrain {
        hosts: String,
    },
    NodeDown {
        hosts: String,
        reason: Option<String>,
    },
    NodeRemove {
        hosts: String,
    },
    Reboot {
        hosts: String,
        #[serde(rename = "most")]
        max_parallel: u32,
    },
    Configure(Box<Settings>),
    EditAccounts(AccountChange),
    Cron(CronChange),
    Store(Update),
    #[serde(rename = "Kin")]
    Federation(FederationChange),
}

#[cfg(test)]
mod tests {
    use banyan_base::cbor;

    use super::*;

    #[derive(Serialize, Deserialize)]
    struct Stored(#[serde(with = "StoredChange")] Change);

    /// Format 1 stored a change as the socket sent it. These are the variants with renamed parts.
    #[test]
    fn a_change_is_stored_as_in_format_1() {
        let changes = [
            Change::Update {
                jobs: vec![JobId(1).into()],
                update: Box::default(),
                review: None,
            },
            Change::Reboot {
                hosts: "n1".into(),
                max_parallel: 2,
            },
            Change::Federation(FederationChange::Leave { force: true }),
        ];
        for change in changes {
            assert_eq!(cbor::encode(&change), cbor::encode(&Stored(change)));
        }
    }
}
