//! Collects all nodes' output for an attempt's files, on the one node that writes them.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::time::Instant;

use banyan_api::stream::{Channel, Collector, Delivery, Labeller, Receipt, Segment};
use banyan_sched::pattern::{self, Fields};
use banyan_sched::{NodeId, Process, Role, Tolerate, hostlist};
use bstr::BString;

use super::io::{FileWrites, Offsets, Tenure};
use crate::protocol::Order;

/// The pattern of the file that takes a channel, if one does.
pub fn pattern_for(process: &Process, channel: Channel) -> Option<&BString> {
    process
        .error
        .as_ref()
        .filter(|_| channel == Channel::Stderr)
        .or(process.output.as_ref())
}

/// The absolute path that a pattern stands for, for one task on the node of that name and position.
pub fn path(order: &Order, pattern: &BString, node: &str, node_index: u32, task: u32) -> BString {
    let fields = Fields {
        job: order.known_as.job,
        array: order.array,
        name: &order.spec.name,
        user: &order.user.name,
        node: &hostlist::flattened(node),
        node_index,
        task,
    };
    let name = pattern::expand(pattern.as_ref(), &fields);
    let directory = Path::new(OsStr::from_bytes(&order.spec.process.directory));
    let path = directory.join(OsStr::from_bytes(&name));
    path.into_os_string().into_vec().into()
}

pub struct Files {
    own: NodeId,
    tenure: Tenure,
    /// Each node's position in the job, and its name.
    nodes: BTreeMap<NodeId, (u32, String)>,
    collector: Collector,
    labellers: BTreeMap<BString, Labeller>,
    /// What waits for the next batch, each with its [`Segment::base`].
    queue: Vec<(Delivery, Option<u64>)>,
    /// For the batch under way: whose output it has, and up to where.
    writing: Option<BTreeMap<NodeId, u64>>,
    /// What earlier writers have written, whether or not they confirmed it.
    inherited: Offsets,
    /// See [`FileWrites::offsets`].
    offsets: Offsets,
    /// The last of those nodes has closed its stream, and the writer can withdraw its claim.
    owes_withdrawal: bool,
}

impl Files {
    /// Also gives the write that opens every file, so that a task without output leaves an empty one.
    pub fn open(order: &Order, node: NodeId) -> (Self, FileWrites) {
        let names = hostlist::expand(&order.nodelist).unwrap_or_default();
        let files = Self {
            own: node,
            tenure: tenure(order),
            nodes: order.layout.nodes().zip((0..).zip(names)).collect(),
            collector: Collector::default(),
            labellers: BTreeMap::new(),
            queue: Vec::new(),
            writing: Some(BTreeMap::new()),
            inherited: Offsets::new(),
            offsets: Offsets::new(),
            owes_withdrawal: false,
        };
        let map = order.layout.rank_map(&order.spec.process);
        let nodes = Vec::from_iter(order.layout.nodes());
        let shares = map.positions().map(|at| nodes[at as usize]);
        let paths_of = |(task, node)| {
            [Channel::Stdout, Channel::Stderr].map(|channel| files.path(order, node, task, channel))
        };
        let last = nodes.last().map(|&last| (map.size() - 1, last));
        let is_shared = last.is_none_or(|last| paths_of(last) == paths_of((0, node)));
        let paths = (0..)
            .zip(shares)
            .take(if is_shared { 1 } else { usize::MAX })
            .flat_map(paths_of)
            .flatten();
        let writes = files.writes(order, paths.map(|path| (path, Vec::new())).collect());
        (files, writes)
    }

    pub fn handle_segment(&mut self, now: Instant, node: NodeId, segment: Segment) {
        if !segment.is_closed {
            let base = segment.base;
            let delivery = self.collector.receive(now, node, segment);
            self.queue.extend(delivery.map(|delivery| (delivery, base)));
        } else if let Some((position, _)) = self.nodes.get(&node) {
            let was_open = self.offsets.remove(position).is_some();
            self.owes_withdrawal |= was_open && self.offsets.is_empty();
        }
    }

    pub fn handle_written(&mut self, now: Instant, inherited: Offsets) {
        for (node, end) in self.writing.take().unwrap_or_default() {
            self.collector.written(now, node, end);
        }
        self.offsets.extend(&inherited);
        self.inherited.extend(inherited);
    }

    /// All that has come since the last batch, once that is written.
    pub fn poll_writes(&mut self, order: &Order) -> Option<FileWrites> {
        if self.writing.is_some() || (self.queue.is_empty() && !self.owes_withdrawal) {
            return None;
        }
        let (mut contents, mut ends) = (BTreeMap::new(), BTreeMap::new());
        for (delivery, base) in std::mem::take(&mut self.queue) {
            ends.insert(delivery.node, delivery.end);
            self.add(order, &delivery, base, &mut contents);
        }
        (self.writing, self.owes_withdrawal) = (Some(ends), false);
        Some(self.writes(order, contents))
    }

    fn add(
        &mut self,
        order: &Order,
        delivery: &Delivery,
        base: Option<u64>,
        contents: &mut BTreeMap<BString, Vec<u8>>,
    ) {
        let Some(&(position, _)) = self.nodes.get(&delivery.node) else {
            return;
        };
        // Without a base, which a keeper of release 0.1 does not give, no offsets can be compared.
        let inherited = base.and(self.inherited.get(&position).copied());
        let mut end = base.unwrap_or(0).saturating_add(delivery.offset);
        for chunk in &delivery.chunks {
            end = end.saturating_add(chunk.bytes.len() as u64);
            let path = self.path(order, delivery.node, chunk.task, chunk.channel);
            let Some(path) = path.filter(|_| Some(end) > inherited) else {
                continue;
            };
            let content = contents.entry(path.clone()).or_default();
            if order.spec.process.label {
                let labeller = self.labellers.entry(path).or_default();
                labeller.label(&chunk.task.to_string(), chunk, content);
            } else {
                content.extend_from_slice(&chunk.bytes);
            }
        }
        if base.is_some() && delivery.node != self.own {
            self.offsets
                .insert(position, inherited.unwrap_or(0).max(end));
        }
    }

    pub fn poll_receipt(&mut self) -> Option<(NodeId, Receipt)> {
        self.collector.poll_receipt()
    }

    fn path(&self, order: &Order, node: NodeId, task: u32, channel: Channel) -> Option<BString> {
        // A nest has only the files of its command.
        let (node, task) = match order.spec.process.role {
            Role::Nest => (order.layout.nodes().next()?, 0),
            _ => (node, task),
        };
        let (position, name) = self.nodes.get(&node)?;
        let pattern = pattern_for(&order.spec.process, channel)?;
        Some(path(order, pattern, name, *position, task))
    }

    fn writes(&self, order: &Order, contents: BTreeMap<BString, Vec<u8>>) -> FileWrites {
        let is_replaceable = order.spec.resilience.tolerate == Tolerate::All
            || order.directive.shed.contains(&self.own);
        FileWrites {
            user: order.user.clone(),
            truncate: self.tenure.writer == 0
                && (order.spec.process.truncate).unwrap_or(order.known_as.number == 1),
            umask: order.spec.process.umask,
            writes: contents
                .into_iter()
                .map(|(path, bytes)| (path, bytes.into()))
                .collect(),
            tenure: self.tenure.clone(),
            offsets: self.offsets.clone(),
            is_synced: is_replaceable && !self.offsets.is_empty(),
        }
    }
}

/// For the node that the order's directive has just made the writer.
fn tenure(order: &Order) -> Tenure {
    let (directive, attempt) = (&order.directive, order.known_as.number);
    let writer = match directive.writer == order.layout.nodes().next() {
        true => 0,
        false => u64::from(directive.resume_only) << u32::BITS | u64::from(directive.revision),
    };
    Tenure {
        claims: claims(order),
        attempt,
        writer,
        submitted: order.submitted.map_or(0, |time| time.0.unsigned_abs()),
        has_predecessor: writer > 0 || (attempt > 1 && order.spec.process.truncate != Some(false)),
    }
}

/// `.banyan-JOB-DIGEST`, in the deepest directory of the job's files that is the same for all tasks
/// on any nodes. The digest is of what all attempts have in common, in whichever instance they run.
fn claims(order: &Order) -> BString {
    let process = &order.spec.process;
    let patterns = process.output.iter().chain(&process.error);
    let words = patterns.clone().chain([&process.directory]);
    let uid = order.user.uid.to_be_bytes();
    let bytes = words.flat_map(|word| word.iter().chain(&[0])).chain(&uid);
    // FNV-1a, as all releases must find the same name.
    let digest = bytes.fold(0x811c_9dc5_u32, |digest, &byte| {
        (digest ^ u32::from(byte)).wrapping_mul(0x0100_0193)
    });
    let mut kept = patterns.filter(|&pattern| pattern != "/dev/null");
    let pattern = kept.next().cloned().unwrap_or_default();
    let (mut place, other) = (
        path(order, &pattern, "a", 0, 0),
        path(order, &pattern, "b", 1, 1),
    );
    let pairs = place.iter().zip(other.iter());
    let shared = pairs.take_while(|(one, other)| one == other).count();
    let slash = place[..shared].iter().rposition(|&byte| byte == b'/');
    place.truncate(slash.unwrap_or(0));
    place.extend(format!("/.banyan-{}-{digest:08x}", order.known_as.job).bytes());
    place
}
