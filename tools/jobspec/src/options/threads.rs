//! The options that decide which hardware threads count as CPUs: `--threads-per-core`, `--hint` and
//! `--ntasks-per-core`.

use banyan_sched::{CpuOrder, MAX_CPUS, ResourceRequest};

use super::table::SizeOptions;
use crate::values;

/// The value of `--hint`.
#[derive(Clone, Copy, PartialEq)]
pub enum Hint {
    /// Every hardware thread is a CPU.
    AllThreads,
    /// Each core is a CPU, and tasks use one of its threads.
    OneThread,
    /// Like `OneThread`, with the tasks spread over the sockets to get the most memory bandwidth.
    MemoryBound,
}

impl Hint {
    pub fn parse(text: &str) -> Result<Self, String> {
        let words = [
            ("multithread", Self::AllThreads),
            ("nomultithread", Self::OneThread),
            ("compute_bound", Self::OneThread),
            ("memory_bound", Self::MemoryBound),
        ];
        values::parse_choice(text, &words)
    }

    /// The hint that `request` has. The other hints are stored as the options that they stand for.
    pub fn name_in(request: &ResourceRequest) -> Option<&'static str> {
        (request.refinements.max_threads_per_core == Some(MAX_CPUS)).then_some("multithread")
    }
}

impl SizeOptions {
    /// The threads per core that the options give as a number.
    fn given_threads(&self) -> Option<u32> {
        let has_one = matches!(self.hint, Some(Hint::OneThread | Hint::MemoryBound));
        self.threads_per_core.or(has_one.then_some(1))
    }

    pub(super) fn set_threads(&self, request: &mut ResourceRequest) {
        request.threads_per_core = self.given_threads();
        self.set_max_threads(request);
        if self.hint == Some(Hint::MemoryBound) {
            request.refinements.socket_order = CpuOrder::Cyclic;
        }
    }

    /// Leaves the threads per core to the instance, if the job wants several but gives no number.
    pub(super) fn set_max_threads(&self, request: &mut ResourceRequest) {
        let most = match self.hint {
            Some(Hint::AllThreads) => Some(MAX_CPUS),
            _ => request
                .refinements
                .tasks_per_core
                .filter(|&tasks| tasks > 1),
        };
        request.refinements.max_threads_per_core =
            most.filter(|_| request.threads_per_core.is_none());
    }
}
