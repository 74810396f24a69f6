//! How much memory a job's spec takes on a voter. These numbers decide what is refused, so they are
//! rules of a [cluster version](crate::ClusterVersion), and not the sizes of this build's types.

use crate::{Binding, Counted, Distribution, Inherited, JobSpec, Process, Shape, Stdin};

/// What a text takes beside its bytes.
pub(crate) const WORD_BYTES: u64 = 32;
const NUMBER_BYTES: u64 = 4;

fn of_texts(texts: impl IntoIterator<Item: AsRef<[u8]>>) -> u64 {
    let lengths = texts.into_iter().map(|text| text.as_ref().len() as u64);
    lengths.map(|length| WORD_BYTES + length).sum()
}

fn of_numbers(numbers: &[u32]) -> u64 {
    NUMBER_BYTES * numbers.len() as u64
}

/// Its words and its variables.
pub(crate) fn of_command(process: &Process) -> u64 {
    let variables = (process.variables.iter()).flat_map(|(name, value)| [name, value]);
    let start = process.stored.iter().flat_map(|stored| &stored.start);
    of_texts(process.command.iter().chain(start).chain(variables))
}

fn of_process(process: &Process) -> u64 {
    let input = match &process.input {
        Stdin::File(pattern) => Some(pattern),
        Stdin::Rank(_) | Stdin::All | Stdin::None => None,
    };
    let paths = [
        Some(&process.directory),
        input,
        process.output.as_ref(),
        process.error.as_ref(),
        process.task_prolog.as_ref(),
        process.task_epilog.as_ref(),
    ];
    let binding = match &process.binding {
        Binding::Listed(sets) => sets.iter().map(|set| WORD_BYTES + of_numbers(set)).sum(),
        _ => 0,
    };
    let distribution = match &process.distribution {
        Distribution::Arbitrary(positions) => of_numbers(positions),
        _ => 0,
    };
    of_command(process) + of_texts(paths.into_iter().flatten()) + binding + distribution
}

fn of_shape(shape: &Shape) -> u64 {
    let counted = shape.gres.iter().chain(&shape.licenses);
    let names = counted.flat_map(|Counted { name, model, .. }| model.iter().chain([name]));
    let model = shape.gpus.iter().flat_map(|gpus| &gpus.model);
    let lists = [&shape.hosts, &shape.excluded, &shape.constraint];
    of_texts(names.chain(model).chain(lists.into_iter().flatten())) + of_numbers(&shape.host_tasks)
}

impl Inherited {
    /// The bytes that its variables and texts take in memory.
    pub fn footprint(&self) -> u64 {
        let variables = (self.environment.iter()).flat_map(|(name, value)| [name, value]);
        of_texts(variables.chain(&self.script).chain(&self.config))
    }
}

impl JobSpec {
    /// The bytes that its texts and lists take in memory.
    pub fn footprint(&self) -> u64 {
        of_texts(self.partitions.iter().chain([&self.name]))
            + of_shape(&self.shape)
            + of_process(&self.process)
    }
}
