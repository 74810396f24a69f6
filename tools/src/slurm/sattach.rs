//! `sattach`: follows the output of a running step, or prints where its tasks are.

use std::ffi::OsString;

use banyan_api::Client;
use banyan_api::stream::{Chunk, OutputChannel};
use banyan_api::view::JobDetail;
use banyan_sched::{JobSelector, RankMap, hostlist};

use super::getopt::Takes::{Nothing, Value};
use super::getopt::{self, OptionSpec, Order};
use crate::failure::{Failure, Outcome};
use crate::job::{self, JobName};
use crate::run::{Labels, Printer};
use crate::runtime::block_on;
use crate::{choose_instances, console};

const OPTIONS: [OptionSpec; 11] = [
    ("error-filter", None, Value),
    ("help", Some('h'), Nothing),
    ("input-filter", None, Value),
    ("label", Some('l'), Nothing),
    ("layout", None, Nothing),
    ("output-filter", None, Value),
    ("pty", None, Nothing),
    ("quiet", Some('Q'), Nothing),
    ("usage", Some('u'), Nothing),
    ("verbose", Some('v'), Nothing),
    ("version", Some('V'), Nothing),
];

const HELP: &str = "Usage: sattach [OPTION...] JOB.STEP

      --error-filter=RANK   Print only this task's standard error
  -l, --label               Start each line with its task's rank
      --layout              Print which tasks run on which node, and exit
      --output-filter=RANK  Print only this task's standard output
  -h, --help, --usage       Print this help
  -V, --version             Print the version

Accepted, and without effect here:
  --quiet --verbose

Refused, as only a step's own srun gives it input:
  --input-filter --pty
";

/// Runs `sattach`.
pub fn main(words: Vec<OsString>) -> Outcome {
    let arguments = getopt::parse(&OPTIONS, Order::Mixed, words).map_err(Failure::new)?;
    let (mut has_labels, mut prints_layout) = (false, false);
    let (mut output_rank, mut error_rank) = (None, None);
    for (name, value) in arguments.options {
        let rank = || {
            let rank = value.as_ref().and_then(|text| text.to_str()?.parse().ok());
            rank.ok_or_else(|| Failure::new(format!("--{name} takes the rank of a task")))
        };
        match name {
            "help" | "usage" => return console::print(HELP),
            "version" => return super::print_version(),
            "label" => has_labels = true,
            "layout" => prints_layout = true,
            "output-filter" => output_rank = Some(rank()?),
            "error-filter" => error_rank = Some(rank()?),
            "input-filter" | "pty" => {
                return Err(Failure::new(format!(
                    "--{name} is not supported: only a step's own srun gives it input"
                )));
            }
            _ => {}
        }
    }
    let step = match &arguments.operands[..] {
        [word] => word.to_str().and_then(|text| text.parse::<JobName>().ok()),
        _ => None,
    };
    let step = step.filter(|step| !step.instance.is_root() && step.selector().is_some());
    let mut step = step.ok_or_else(|| Failure::new("name one step, as JOB.STEP"))?;
    super::launch::refuse_foreign_id(&step.instance.to_string())?;
    let instances = choose_instances(None, false, None, false)?;
    let mut printer = Printer::new(Labels::ranks_if(has_labels));
    let is_wanted = |chunk: &&Chunk| match chunk.channel {
        OutputChannel::Stdout => output_rank.is_none_or(|rank: u32| rank == chunk.task),
        OutputChannel::Stderr => error_rank.is_none_or(|rank: u32| rank == chunk.task),
    };
    let outcome = block_on(async {
        instances.resolve(std::slice::from_mut(&mut step)).await;
        if prints_layout {
            let print =
                async |client, steps: Vec<JobSelector>| print_layout(client, steps[0]).await;
            return instances.for_each(vec![step], print).await;
        }
        let print = |chunks: &[Chunk]| {
            printer.print(&Vec::from_iter(chunks.iter().filter(is_wanted).cloned()))
        };
        job::observe(&instances, step, print).await
    });
    (outcome.and(printer.finish())).map_err(|failure| match &failure.message {
        Some(message) if message.contains("there is no job") => {
            Failure::new("Could not get job step info: Invalid job id specified")
        }
        _ => failure,
    })
}

async fn print_layout(mut client: Client, step: JobSelector) -> Outcome {
    let JobDetail { info, spec, .. } = client.job(step).await?;
    let (nodes, mut tasks) = (hostlist::expand(&info.nodelist)?, Vec::new());
    for node in &nodes {
        tasks.push(client.allocation(info.id, node.clone()).await?.tasks);
    }
    let map = RankMap::new(tasks, &spec.process.distribution);
    let mut text = format!(
        "Job step layout:\n\t{} tasks, {} nodes ({})\n\n",
        info.tasks, info.nodes, info.nodelist
    );
    for (position, node) in (0..).zip(&nodes) {
        let ranks = map.ranks_of(position);
        let list = String::from_iter(ranks.iter().map(|rank| format!("{rank} ")));
        text += &format!(
            "\tNode {position} ({node}), {} task(s): {list}\n",
            ranks.len()
        );
    }
    console::print(text)
}
