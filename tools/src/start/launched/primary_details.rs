//! What a secondary must know to join its primary's subinstance, and how it gets that.
//!
//! The primary's first node writes the details to a file in its private directory. Each node of a secondary reads
//! them, and the cluster key, through a relay. So they travel encrypted, and only to the job's own user.

use std::ffi::OsStr;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use banyan_sched::JobId;
use serde::{Deserialize, Serialize};

use super::bootstrap::BootstrapNode;
use crate::agent::LauncherSettings;
use crate::failure::{Context, Failure, Outcome};
use crate::start::InstanceDirectory;
use crate::{console, subinstance};

/// The command of a relay that prints the details.
pub const DETAILS_REQUEST: &str = "details";
const DETAILS_FILE: &str = "primary.json";
/// The relay looks this many times whether the primary is ready, with this pause in between.
const MAX_POLLS: u32 = 100;
const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// The pause before a secondary starts another relay. It doubles each time, up to [`MAX_RETRY_PAUSE`].
const MIN_RETRY_PAUSE: Duration = Duration::from_millis(50);
const MAX_RETRY_PAUSE: Duration = Duration::from_secs(5);

/// The primary's side of a group.
#[derive(Serialize, Deserialize)]
pub struct PrimaryDetails {
    /// The primary's nodes, in rank order.
    pub nodes: Vec<BootstrapNode>,
    /// The settings of the first node's agent, with the primary's Slurm variables.
    pub settings: LauncherSettings,
    /// The text of the subinstance's configuration.
    pub config: Option<String>,
    /// Whether the command waits for secondaries. Otherwise they join only once the primary's own nodes are up,
    /// so that they are not counted in place of those.
    pub awaits_secondaries: bool,
}

impl PrimaryDetails {
    /// Writes the file. A reader that comes too early cannot parse it, and tries again.
    pub fn publish(&self, directory: &InstanceDirectory) -> Outcome {
        let path = directory.path().join(DETAILS_FILE);
        std::fs::write(&path, serde_json::to_vec(self)?).cannot(format!("write {}", path.display()))
    }

    /// Returns the details of `primary` and its cluster key. This waits for as long as the primary is not ready
    /// or cannot be reached, because a secondary is ended when its primary is.
    pub async fn fetch(socket: &OsStr, primary: JobId) -> Outcome<(Self, String)> {
        let mut pause = MIN_RETRY_PAUSE;
        loop {
            if let Ok(output) = subinstance::ask_relay(socket, primary, DETAILS_REQUEST).await {
                return serde_json::from_slice(&output).map_err(|_| {
                    Failure::new(format!("the first node of job {primary} has a keeper of an older release, which takes in no nodes"))
                });
            }
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(MAX_RETRY_PAUSE);
        }
    }
}

/// The relay's side: prints the details and the key of the subinstance in `directory`, and starts the
/// subinstance if it has not been used yet.
pub fn print_primary_details(directory: PathBuf) -> Outcome {
    let directory = InstanceDirectory::from_keeper(directory);
    let mut has_connected = false;
    for _ in 0..MAX_POLLS {
        has_connected = has_connected || UnixStream::connect(directory.command_socket()).is_ok();
        let text = std::fs::read(directory.path().join(DETAILS_FILE)).unwrap_or_default();
        if let Ok(details) = serde_json::from_slice::<PrimaryDetails>(&text)
            && (details.awaits_secondaries || directory.command_socket().is_symlink())
        {
            let key = std::fs::read_to_string(directory.key())?;
            return console::print(serde_json::to_string(&(details, key))?);
        }
        std::thread::sleep(POLL_INTERVAL);
    }
    Err(Failure::new("the subinstance is not up yet"))
}
