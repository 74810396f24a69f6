//! A node in Slurm's terms.

use std::collections::BTreeMap;

use banyan_api::Client;
use banyan_api::client::Error;
use banyan_api::view::{NodeInfo, NodeState};
use banyan_sched::{Gres, QueueState, Timestamp, hostlist};

use crate::reservations::{self, NodeReservations};

/// One node.
pub struct Node {
    /// What the instance says of the node.
    pub info: NodeInfo,
    /// When the node was last drained or marked down, if the event log still says so.
    pub reason_time: Option<Timestamp>,
    /// Who did that. `None` if Banyan did it by itself.
    pub reason_user: Option<String>,
    /// The reservations that hold on the node now.
    pub reserved: NodeReservations,
}

/// How much of a node is in use, or that it is down. The numbers are Slurm's, by which `sinfo` sorts.
#[derive(Clone, Copy, PartialEq)]
#[allow(missing_docs, reason = "the names say it")]
pub enum Base {
    Down = 1,
    Idle = 2,
    Allocated = 3,
    Mixed = 5,
}

impl Node {
    /// All nodes, sorted by name. With `reads_events`, the event log is searched for who took nodes out of
    /// service, and when.
    pub async fn all(client: &mut Client, reads_events: bool) -> Result<Vec<Self>, Error> {
        let (nodes, mut latest) = (client.nodes().await?, BTreeMap::new());
        let mut after =
            (reads_events && nodes.iter().any(|node| node.reason.is_some())).then_some(0);
        while let Some(cursor) = after {
            let events = client.event_log_page(cursor, false).await?;
            after = events.last().map(|event| event.cursor);
            for event in events
                .iter()
                .filter(|event| matches!(&*event.event, "drain" | "down"))
            {
                let cause = event.cause.trim_start_matches("marked down ");
                let user = cause
                    .strip_prefix("by ")
                    .and_then(|rest| rest.split(':').next());
                for name in hostlist::expand(&event.nodes).unwrap_or_default() {
                    latest.insert(
                        (name, event.event == "drain"),
                        (event.time, user.map(str::to_owned)),
                    );
                }
            }
        }
        let mut reserved = reservations::by_node(client).await?;
        let nodes = nodes.into_iter().map(|info| {
            let event = info
                .reason
                .as_ref()
                .and_then(|_| latest.remove(&(info.name.clone(), info.drained)));
            let (reason_time, reason_user) = event.unzip();
            Self {
                reserved: reserved.remove(&info.name).unwrap_or_default(),
                info,
                reason_time,
                reason_user: reason_user.flatten(),
            }
        });
        Ok(nodes.collect())
    }

    /// The number of CPUs that jobs hold.
    pub fn allocated_cpus(&self) -> u32 {
        self.info.cores.saturating_sub(self.info.free_cores)
    }

    /// The MiB that jobs hold.
    pub fn allocated_memory(&self) -> u64 {
        self.info
            .memory_mib
            .saturating_sub(self.info.free_memory_mib)
    }

    /// The number of GPUs that jobs hold.
    pub fn allocated_gpus(&self) -> u32 {
        self.info.gpus.saturating_sub(self.info.free_gpus)
    }

    /// The number of sockets.
    pub fn sockets(&self) -> u32 {
        self.info.sockets.max(1)
    }

    /// The number of cores in each socket.
    pub fn cores_per_socket(&self) -> u32 {
        self.info.cores / self.sockets()
    }

    /// The size of the file system for temporary files, in MiB.
    pub fn tmp_disk(&self) -> u64 {
        self.info.tmp_mib
    }

    /// The state without its flags.
    pub fn base(&self) -> Base {
        match self.allocated_cpus() {
            _ if self.info.state == NodeState::Down => Base::Down,
            0 => Base::Idle,
            _ if self.info.free_cores == 0 => Base::Allocated,
            _ => Base::Mixed,
        }
    }

    /// Whether jobs run on the node.
    pub fn is_busy(&self) -> bool {
        matches!(self.base(), Base::Allocated | Base::Mixed)
    }

    /// Whether the node's agent answers.
    pub fn responds(&self) -> bool {
        self.info.state == NodeState::Up
    }

    /// Whether the node is neither down nor drained.
    pub fn is_in_service(&self) -> bool {
        self.base() != Base::Down && !self.info.drained
    }

    /// The names of the reservations that hold on the node now, joined by commas.
    pub fn reservation(&self) -> Option<String> {
        (!self.reserved.names.is_empty()).then(|| self.reserved.names.join(","))
    }

    /// The state as one word, in the compact or the long form.
    pub fn state(&self, is_compact: bool) -> String {
        let (compact, long) = match self.base() {
            _ if self.info.drained && self.is_busy() => ("drng", "draining"),
            _ if self.info.drained => ("drain", "drained"),
            Base::Down => ("down", "down"),
            Base::Idle if self.reserved.is_maintenance => ("maint", "maint"),
            Base::Idle if self.reservation().is_some() => ("resv", "reserved"),
            Base::Idle => ("idle", "idle"),
            Base::Allocated => ("alloc", "allocated"),
            Base::Mixed => ("mix", "mixed"),
        };
        let mark = match () {
            _ if !self.responds() => "*",
            _ if self.reserved.is_maintenance && compact != "maint" => "$",
            _ => "",
        };
        format!("{}{mark}", if is_compact { compact } else { long })
    }

    /// The state and its flags, joined by `+`.
    pub fn complete_state(&self) -> String {
        let base = match self.base() {
            Base::Down => "DOWN",
            Base::Idle => "IDLE",
            Base::Allocated => "ALLOCATED",
            Base::Mixed => "MIXED",
        };
        let drain = if self.info.drained { "+DRAIN" } else { "" };
        let silence = if self.responds() {
            ""
        } else {
            "+NOT_RESPONDING"
        };
        let reserved = match self.reservation() {
            Some(_) if self.reserved.is_maintenance => "+MAINTENANCE+RESERVED",
            Some(_) => "+RESERVED",
            None => "",
        };
        format!("{base}{drain}{reserved}{silence}")
    }

    /// The place of the node's state in the order of `sinfo`.
    pub fn state_rank(&self) -> u32 {
        let flags = [
            self.reservation().is_some(),
            self.info.drained,
            !self.responds(),
            self.reserved.is_maintenance,
        ];
        let bits = flags
            .into_iter()
            .zip([8, 16, 32, 64])
            .filter_map(|(is_set, bit)| is_set.then_some(bit));
        self.base() as u32 + bits.sum::<u32>()
    }

    /// The features, joined by commas.
    pub fn features(&self) -> Option<String> {
        (!self.info.features.is_empty()).then(|| self.info.features.join(","))
    }

    /// The generic resources.
    pub fn gres(&self) -> Option<String> {
        (!self.info.gres.is_empty()).then(|| banyan_jobspec::gres::format(&self.info.gres))
    }

    /// The GPUs that jobs hold. The use of other generic resources is not listed.
    pub fn gres_used(&self) -> Option<String> {
        let gpus = self.info.gres.iter().find(|gres| gres.name == "gpu")?;
        Some(banyan_jobspec::gres::format(&[Gres {
            count: self.allocated_gpus().into(),
            ..gpus.clone()
        }]))
    }

    /// The host and the port of the agent's address. A node of a child instance has neither.
    pub fn address(&self) -> (&str, &str) {
        let (host, port) = self
            .info
            .address
            .rsplit_once(':')
            .unwrap_or((&self.info.name, "0"));
        (host.trim_matches(['[', ']']), port)
    }
}

/// Slurm's word for the state of a partition.
pub fn partition_state(state: QueueState) -> &'static str {
    match state {
        QueueState::Started => "up",
        QueueState::Stopped => "down",
        QueueState::Draining => "drain",
    }
}
