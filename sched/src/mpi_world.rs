//! What the ranks of a job are told about it beyond its size: which program each runs, and who has spawned it.

use std::ops::RangeInclusive;
use std::sync::LazyLock;

use bstr::BString;
use serde::{Deserialize, Serialize};

use crate::sparse::SharedDefault;

const MAX_FAMILY_BYTES: usize = 100;

/// The parts of a job's description that only jobs with several programs, and spawned jobs, have.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "crate::is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct MpiWorld {
    /// Ranks, with the number of their program. The first range that has a rank counts.
    pub programs: Vec<(RangeInclusive<u32>, u32)>,
    /// For a job that `MPI_Comm_spawn` has started: the MPI name of its first ancestor.
    pub family: Option<String>,
    /// The PMI keys and values that the job's parent has left for it.
    pub parent_values: Vec<(BString, BString)>,
}

impl MpiWorld {
    /// A world whose programs have these numbers of ranks, in order.
    pub fn of_programs(sizes: impl IntoIterator<Item = u32>) -> Self {
        let mut end = 0_u32;
        let programs = (0..).zip(sizes).map(|(number, size)| {
            let first = end;
            end = end.saturating_add(size);
            (first..=end.saturating_sub(1), number)
        });
        Self {
            programs: programs.collect(),
            ..Self::default()
        }
    }

    /// The number of the rank's program, which is its `MPI_APPNUM`.
    pub fn program_of(&self, rank: u32) -> u32 {
        let found = self
            .programs
            .iter()
            .find(|(ranks, _)| ranks.contains(&rank));
        found.map_or(0, |&(_, number)| number)
    }

    /// How many programs there are.
    pub fn program_count(&self) -> u32 {
        let last = self.programs.iter().map(|&(_, number)| number).max();
        last.unwrap_or(0).saturating_add(1)
    }

    /// The name becomes a part of variables and of the lines of PMI.
    pub(crate) fn check(&self) -> Result<(), String> {
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b".-".contains(&byte);
        match &self.family {
            Some(name) if name.len() > MAX_FAMILY_BYTES || !name.bytes().all(is_plain) => {
                Err(format!(
                    "the MPI name of a job has at most {MAX_FAMILY_BYTES} letters, digits, dots and hyphens"
                ))
            }
            _ => Ok(()),
        }
    }
}

impl SharedDefault for MpiWorld {
    fn shared_default() -> &'static Self {
        static DEFAULT: LazyLock<MpiWorld> = LazyLock::new(MpiWorld::default);
        &DEFAULT
    }
}
