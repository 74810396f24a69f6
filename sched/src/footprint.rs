//! Estimates how much memory a job's spec takes on a replica. Quotas refuse jobs by these numbers, so every
//! replica must get the same result. The estimates are therefore fixed rules of a [cluster
//! version](crate::ClusterVersion), and not the sizes of this build's types.

use crate::{
    Binding, DeviceChoice, Distribution, Gres, Inherited, JobSpec, MpiWorld, Process, Refinements,
    ResourceRequest,
};

/// The bytes that each string counts for, in addition to its length.
pub(crate) const STRING_OVERHEAD_BYTES: u64 = 32;
const NUMBER_BYTES: u64 = 4;
/// The bytes of the [`Refinements`], without their lists, for a job that has any.
const REFINEMENTS_BYTES: u64 = 256;
/// The bytes of the start limits, for a job that has any.
const START_LIMITS_BYTES: u64 = 128;

fn strings_bytes(strings: impl IntoIterator<Item: AsRef<[u8]>>) -> u64 {
    let lengths = strings.into_iter().map(|text| text.as_ref().len() as u64);
    lengths.map(|length| STRING_OVERHEAD_BYTES + length).sum()
}

fn numbers_bytes(numbers: &[u32]) -> u64 {
    NUMBER_BYTES * numbers.len() as u64
}

/// The footprint of the command's words, of the preview that stands in for a long command, and of the
/// variables.
pub(crate) fn command_bytes(process: &Process) -> u64 {
    let variables = (process.variables.iter()).flat_map(|(name, value)| [name, value]);
    let preview = process.stored.iter().flat_map(|stored| &stored.preview);
    strings_bytes(process.command.iter().chain(preview).chain(variables))
}

fn process_bytes(process: &Process) -> u64 {
    let paths = [
        Some(&process.directory),
        process.input.file(),
        process.output.as_ref(),
        process.error.as_ref(),
        process.task_prolog.as_ref(),
        process.task_epilog.as_ref(),
    ];
    let binding = match &process.binding {
        Binding::Listed(sets) => sets
            .iter()
            .map(|set| STRING_OVERHEAD_BYTES + numbers_bytes(set))
            .sum(),
        _ => 0,
    };
    let distribution = match &process.distribution {
        Distribution::Arbitrary(positions) => numbers_bytes(positions),
        _ => 0,
    };
    command_bytes(process)
        + strings_bytes(paths.into_iter().flatten())
        + binding
        + distribution
        + u64::from(process.world.is_set()) * world_bytes(&process.world)
}

fn world_bytes(world: &MpiWorld) -> u64 {
    let values = (world.parent_values.iter()).flat_map(|(key, value)| [key, value]);
    3 * STRING_OVERHEAD_BYTES
        + 4 * NUMBER_BYTES * world.programs.len() as u64
        + strings_bytes(&world.family)
        + strings_bytes(values)
}

fn request_bytes(request: &ResourceRequest) -> u64 {
    let gres = request.gres.iter().chain(&request.licenses);
    let names = gres.flat_map(|Gres { name, model, .. }| model.iter().chain([name]));
    let model = request.gpus.iter().flat_map(|gpus| &gpus.model);
    let lists = [&request.hosts, &request.excluded, &request.constraint];
    strings_bytes(names.chain(model).chain(lists.into_iter().flatten()))
        + numbers_bytes(&request.host_tasks)
        + u64::from(request.refinements.is_set()) * refinements_bytes(&request.refinements)
}

fn refinements_bytes(refinements: &Refinements) -> u64 {
    let masks = refinements.device_choices().map(|choice| match choice {
        DeviceChoice::Masks(masks) => 2 * NUMBER_BYTES * masks.len() as u64,
        _ => 0,
    });
    let texts = refinements.reservation.iter().chain(&refinements.preferred);
    REFINEMENTS_BYTES
        + strings_bytes(texts)
        + numbers_bytes(&refinements.node_counts)
        + masks.sum::<u64>()
}

impl Inherited {
    /// The estimated memory, in bytes, of the variables, the script and the configuration.
    pub fn footprint(&self) -> u64 {
        let variables = (self.environment.iter()).flat_map(|(name, value)| [name, value]);
        strings_bytes(variables.chain(&self.script).chain(&self.config))
    }
}

impl JobSpec {
    /// The estimated memory, in bytes, of the spec's strings and lists.
    pub fn footprint(&self) -> u64 {
        strings_bytes(self.partitions.iter().chain([&self.name]))
            + strings_bytes(self.labels.texts())
            + request_bytes(&self.request)
            + u64::from(self.start_limits.is_set()) * START_LIMITS_BYTES
            + process_bytes(&self.process)
            + strings_bytes(self.mail.iter().map(|mail| &mail.recipients))
            + strings_bytes(self.burst_buffer.iter().map(|buffer| &buffer.directives))
    }
}
