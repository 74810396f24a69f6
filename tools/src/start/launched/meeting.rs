//! How the nodes of an instance learn of each other, and of its key, through their launcher's PMI.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::path::Path;

use banyan_sched::{Memory, hostlist};
use data_encoding::HEXLOWER as HEX;
use serde::{Deserialize, Serialize};

use super::handover::{self, Carrier};

/// What each node says of itself.
#[derive(Clone, Serialize, Deserialize)]
pub struct Member {
    pub name: String,
    pub host: String,
    /// Where its agent listens, as `--join` takes it.
    pub address: String,
    pub tasks: u32,
    /// See [`Part::memory`](super::launcher::Part::memory).
    pub memory: Option<Memory>,
    /// Equal for processes of one host that may use the same cores and GPUs.
    pub claim: String,
}

/// Gives all members in the order of their ranks, and leaves the same new key at `key` on each.
pub fn meet(
    pmi: File,
    carrier: Carrier,
    [rank, size]: [u32; 2],
    own: &Member,
    key: &Path,
) -> io::Result<Vec<Member>> {
    let mut pmi = banyan_pmi::Client::new(pmi)?;
    pmi.put(
        &format!("banyan-{rank}"),
        &HEX.encode(&serde_json::to_vec(own)?),
    )?;
    handover::share_key(&mut pmi, carrier, [rank, size], key)?;
    let member = |rank| {
        let text = pmi.get(&format!("banyan-{rank}"))?;
        Ok(serde_json::from_slice(
            &HEX.decode(text.as_bytes()).map_err(io::Error::other)?,
        )?)
    };
    let mut members: Vec<Member> = (0..size).map(member).collect::<io::Result<_>>()?;
    pmi.finalize()?;
    let names = BTreeSet::from_iter(members.iter().map(|it| &it.name));
    if names.len() < members.len() || names.iter().any(|it| hostlist::check_name(it).is_err()) {
        (members.iter_mut().enumerate()).for_each(|(rank, it)| it.name = format!("n{rank}"));
    }
    Ok(members)
}
