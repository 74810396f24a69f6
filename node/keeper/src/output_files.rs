//! Collects the output of all an attempt's nodes on the one node that writes its files, and turns that
//! output into batches of [`FileWrites`].
//!
//! Each node keeps its output until the writer confirms that it is written. If the writer is lost, the nodes
//! send whatever is unconfirmed to its successor. Some of that may be in the files already, so the successor
//! learns from its predecessor's claim how much to skip. The [writer](crate::writer) module explains claims.
//!
//! Two kinds of offset are used for this. A *stream offset*, as in a [`Delivery`], restarts at 0 for each
//! writer. [`Offsets`] count from the start of the node's output, and so equal `base` plus the stream offset.
//! For example:
//!
//! ```text
//! the old writer wrote 150 bytes of a node's output    inherited offset = 150
//! but confirmed only 100                               base = 100
//! the node sends bytes 100..180 to the new writer      stream offsets 0..80
//! the new writer skips 100..150, and appends 150..180  offset = 180
//! ```

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::time::Instant;

use banyan_api::stream::{
    Delivery, Labeller, OutputChannel, OutputCollector, Receipt, StreamSegment,
};
use banyan_base::NodeId;
use banyan_protocol::RunRequest;
use banyan_sched::pattern::{self, Fields, JobIdentity};
use banyan_sched::{Process, Role, Tolerate, hostlist};
use bstr::BString;

use crate::io::{FileWrites, Offsets, WriterEpoch};

/// The file name pattern for a channel, if it goes to a file. Standard error without a pattern of its own
/// goes to the file of standard output, unless the job separates it.
pub fn pattern_for(process: &Process, channel: OutputChannel) -> Option<&BString> {
    match (channel, &process.error) {
        (OutputChannel::Stderr, Some(pattern)) => Some(pattern),
        (OutputChannel::Stderr, None) if process.separates_error => None,
        _ => process.output.as_ref(),
    }
}

/// Expands a file name pattern to an absolute path, for one task on the node with this name and position.
pub fn expand_path(
    request: &RunRequest,
    job: &JobIdentity,
    pattern: &BString,
    node: &str,
    node_index: u32,
    task: u32,
) -> BString {
    let fields = Fields {
        job,
        user: &request.user.name,
        node: &hostlist::flattened(node),
        node_index,
        task,
    };
    let name = pattern::expand(pattern.as_ref(), &fields);
    let directory = Path::new(OsStr::from_bytes(&request.spec.process.directory));
    let path = directory.join(OsStr::from_bytes(&name));
    path.into_os_string().into_vec().into()
}

/// The receiving end of an attempt's file output. It has one batch with the driver at a time.
pub struct OutputFiles {
    own_node: NodeId,
    job: JobIdentity,
    writer_epoch: WriterEpoch,
    /// Each node's position in the job, and its name.
    nodes: BTreeMap<NodeId, (u32, String)>,
    collector: OutputCollector,
    /// For `--label`: one labeller for each file, by path, as several tasks may share a file.
    labellers: BTreeMap<BString, Labeller>,
    /// Output that waits for the next batch, each piece with its [`StreamSegment::base`].
    queue: Vec<(Delivery, Option<u64>)>,
    /// Set while a batch is being written: the stream offset that the batch reaches for each node.
    writing: Option<BTreeMap<NodeId, u64>>,
    /// How much of each node's output earlier writers have written, whether or not they confirmed it.
    inherited_offsets: Offsets,
    /// How much output has been batched from each other node whose stream is still open. It becomes
    /// [`FileWrites::offsets`].
    offsets: Offsets,
    /// The last node in `offsets` has closed its stream. One more batch, even an empty one, is due so that
    /// the writer can withdraw its claim.
    should_withdraw_claim: bool,
}

impl OutputFiles {
    /// Makes this node the writer. Also returns the first batch, which opens every file, so that a task
    /// without output leaves an empty file.
    pub fn open(request: &RunRequest, job: JobIdentity, node: NodeId) -> (Self, FileWrites) {
        let names = hostlist::expand(&request.nodelist).unwrap_or_default();
        let files = Self {
            own_node: node,
            writer_epoch: writer_epoch(request, &job),
            job,
            nodes: request.layout.nodes().zip((0..).zip(names)).collect(),
            collector: OutputCollector::default(),
            labellers: BTreeMap::new(),
            queue: Vec::new(),
            // The first batch counts as being written. No output is batched until its result has brought the
            // inherited offsets.
            writing: Some(BTreeMap::new()),
            inherited_offsets: Offsets::new(),
            offsets: Offsets::new(),
            should_withdraw_claim: false,
        };
        let map = request.layout.rank_map(&request.spec.process);
        let nodes = Vec::from_iter(request.layout.nodes());
        let task_nodes = map.positions().map(|position| nodes[position as usize]);
        let paths_of = |(task, node)| {
            [OutputChannel::Stdout, OutputChannel::Stderr]
                .map(|channel| files.task_path(request, node, task, channel))
        };
        // If the first and the last task have the same paths, so do all, and one expansion is enough.
        let is_shared = match nodes[..] {
            [first, .., last] | [first @ last] => {
                paths_of((0, first)) == paths_of((map.size() - 1, last))
            }
            [] => true,
        };
        let distinct_tasks = if is_shared { 1 } else { usize::MAX };
        let tasks = (0..).zip(task_nodes).take(distinct_tasks);
        let paths = tasks.flat_map(paths_of).flatten();
        let writes = files.make_batch(request, paths.map(|path| (path, Vec::new())).collect());
        (files, writes)
    }

    /// Queues a node's output, or notes that the node has closed its stream. Such a node will send nothing to
    /// a successor, so its offset need no longer be recorded.
    pub fn handle_segment(&mut self, now: Instant, node: NodeId, segment: StreamSegment) {
        if !segment.is_closed {
            let base = segment.base;
            let delivery = self.collector.receive(now, node, segment);
            self.queue.extend(delivery.map(|delivery| (delivery, base)));
        } else if let Some((position, _)) = self.nodes.get(&node) {
            let was_open = self.offsets.remove(position).is_some();
            self.should_withdraw_claim |= was_open && self.offsets.is_empty();
        }
    }

    /// Confirms the batch that was being written to its senders. `inherited` is empty except after the first
    /// batch.
    pub fn handle_written(&mut self, now: Instant, inherited: Offsets) {
        for (node, end) in self.writing.take().unwrap_or_default() {
            self.collector.written(now, node, end);
        }
        // Carry these into this writer's claim, as its own successor may need them before those nodes have
        // sent anything here.
        self.offsets.extend(&inherited);
        self.inherited_offsets.extend(inherited);
    }

    /// The next batch, with all output that has arrived since the last one. `None` while a batch is being
    /// written, or if there is nothing to do.
    pub fn poll_writes(&mut self, request: &RunRequest) -> Option<FileWrites> {
        if self.writing.is_some() || (self.queue.is_empty() && !self.should_withdraw_claim) {
            return None;
        }
        let (mut contents, mut ends) = (BTreeMap::new(), BTreeMap::new());
        for (delivery, base) in std::mem::take(&mut self.queue) {
            ends.insert(delivery.node, delivery.end);
            self.add_delivery(request, &delivery, base, &mut contents);
        }
        (self.writing, self.should_withdraw_claim) = (Some(ends), false);
        Some(self.make_batch(request, contents))
    }

    /// Adds a delivery's chunks to the contents of their files, except those that an earlier writer wrote.
    fn add_delivery(
        &mut self,
        request: &RunRequest,
        delivery: &Delivery,
        base: Option<u64>,
        contents: &mut BTreeMap<BString, Vec<u8>>,
    ) {
        let Some(&(position, _)) = self.nodes.get(&delivery.node) else {
            return;
        };
        // A keeper of release 0.1 sends no base, so its offsets cannot be compared with the inherited ones.
        let inherited = base.and(self.inherited_offsets.get(&position).copied());
        let mut end = base.unwrap_or(0).saturating_add(delivery.offset);
        for chunk in &delivery.chunks {
            end = end.saturating_add(chunk.bytes.len() as u64);
            let path = self.task_path(request, delivery.node, chunk.task, chunk.channel);
            // Batches hold whole chunks, so a chunk is either inherited or new. With nothing inherited the
            // test always passes, as `None` is less than any `Some`.
            let Some(path) = path.filter(|_| Some(end) > inherited) else {
                continue;
            };
            let content = contents.entry(path.clone()).or_default();
            if request.spec.process.label {
                let labeller = self.labellers.entry(path).or_default();
                labeller.label(&chunk.task.to_string(), chunk, content);
            } else {
                content.extend_from_slice(&chunk.bytes);
            }
        }
        // The writer's own output needs no offset, as it is never sent again to a successor.
        if base.is_some() && delivery.node != self.own_node {
            self.offsets
                .insert(position, inherited.unwrap_or(0).max(end));
        }
    }

    pub fn poll_receipt(&mut self) -> Option<(NodeId, Receipt)> {
        self.collector.poll_receipt()
    }

    fn task_path(
        &self,
        request: &RunRequest,
        node: NodeId,
        task: u32,
        channel: OutputChannel,
    ) -> Option<BString> {
        // A subinstance has only the files of its command, which counts as task 0 on the first node.
        let (node, task) = match request.spec.process.role {
            Role::Subinstance => (request.layout.nodes().next()?, 0),
            _ => (node, task),
        };
        let (position, name) = self.nodes.get(&node)?;
        let pattern = pattern_for(&request.spec.process, channel)?;
        Some(expand_path(
            request, &self.job, pattern, name, *position, task,
        ))
    }

    fn make_batch(&self, request: &RunRequest, contents: BTreeMap<BString, Vec<u8>>) -> FileWrites {
        // Whether the attempt can go on without this node. A successor would then trust the offsets in the
        // claim, so the bytes that they count must be durable.
        let is_replaceable = request.spec.resilience.tolerate == Tolerate::All
            || request.desired_state.removed.contains(&self.own_node);
        let process = &request.spec.process;
        let is_first_attempt = request.origin_attempt.number == 1;
        let writes = contents.into_iter();
        FileWrites {
            user: request.user.clone(),
            // A later writer of the attempt must keep what the first has written.
            truncate: self.writer_epoch.writer == 0 && process.truncate.unwrap_or(is_first_attempt),
            umask: process.umask,
            writes: writes.map(|(path, bytes)| (path, bytes.into())).collect(),
            writer_epoch: self.writer_epoch.clone(),
            offsets: self.offsets.clone(),
            needs_sync: is_replaceable && !self.offsets.is_empty(),
        }
    }
}

/// The epoch of the node that the desired state has just made the writer. The job's first node is writer
/// 0. Any other has the number `resume_only << 32 | revision`, which is higher for each later writer.
/// `resume_only` is the high part because a recovery may have lost log entries, and so set the revision back.
fn writer_epoch(request: &RunRequest, job: &JobIdentity) -> WriterEpoch {
    let (desired, attempt) = (&request.desired_state, request.origin_attempt.number);
    let writer = match desired.writer == request.layout.nodes().next() {
        true => 0,
        false => u64::from(desired.resume_only) << u32::BITS | u64::from(desired.revision),
    };
    WriterEpoch {
        claims_directory: claims_directory(request, job),
        attempt,
        writer,
        submitted: request.submitted.map_or(0, |time| time.0.unsigned_abs()),
        has_predecessor: writer > 0
            || (attempt > 1 && request.spec.process.truncate != Some(false)),
    }
}

/// The path of the claims directory, `.banyan-JOB-DIGEST`. It is in the deepest directory of the output
/// path that is the same for every task and node. The digest covers the patterns, the working directory and
/// the uid, which all attempts have in common, in whichever instance they run.
fn claims_directory(request: &RunRequest, job: &JobIdentity) -> BString {
    let process = &request.spec.process;
    let patterns = process.output.iter().chain(&process.error);
    let words = patterns.clone().chain([&process.directory]);
    let uid = request.user.uid.to_be_bytes();
    let bytes = words.flat_map(|word| word.iter().chain(&[0])).chain(&uid);
    // The hash is FNV-1a, because all releases must compute the same name.
    let digest = bytes.fold(0x811c_9dc5_u32, |digest, &byte| {
        (digest ^ u32::from(byte)).wrapping_mul(0x0100_0193)
    });
    let mut file_patterns = patterns.filter(|&pattern| pattern != "/dev/null");
    let pattern = file_patterns.next().cloned().unwrap_or_default();
    // Expand the pattern for two different tasks and nodes, and keep the directories that both paths share.
    let mut path = expand_path(request, job, &pattern, "a", 0, 0);
    let other_path = expand_path(request, job, &pattern, "b", 1, 1);
    let pairs = path.iter().zip(other_path.iter());
    let common_length = pairs.take_while(|(one, other)| one == other).count();
    let slash = path[..common_length].iter().rposition(|&byte| byte == b'/');
    path.truncate(slash.unwrap_or(0));
    let step = job.step.map(|step| format!(".{step}")).unwrap_or_default();
    path.extend(format!("/.banyan-{}{step}-{digest:08x}", job.id).bytes());
    path
}
