//! A step of several parts, as from `srun A : B` or `--het-group=0,1`. It is one inner job, so that its tasks
//! form one MPI world.
//!
//! An inner job has one size for all its tasks. So the parts are laid out here, each on nodes of its own, and
//! the step takes those nodes whole. A shell then gives each task the command and the variables of its part.

use std::collections::BTreeSet;

use banyan_api::view::{NodeInfo, NodeState};
use banyan_sched::{
    Constraint, Distribution, Environment, Process, ResourceRequest, Sharing, Submission, count,
    hostlist,
};

use crate::failure::{Failure, Outcome};
use crate::run::programs::{self, Program};

/// Makes `step` the first of several parts, of which `later` are the others. `nodes` are the subinstance's.
pub fn combine_parts(
    step: &mut Submission,
    later: &[Submission],
    mut nodes: Vec<NodeInfo>,
) -> Outcome {
    nodes.retain(|node| node.state != NodeState::Down && !node.drained);
    let parts = Vec::from_iter(std::iter::once(&*step).chain(later));
    let mut variables = step.spec.process.variables.clone();
    variables.retain(|variable| {
        later
            .iter()
            .all(|part| part.spec.process.variables.contains(variable))
    });
    let (mut request, mut hosts, mut programs) =
        (ResourceRequest::default(), Vec::new(), Vec::new());
    request.sharing = Sharing::Exclusive;
    for (index, part) in parts.iter().enumerate() {
        let in_part = |message| Failure::new(format!("part {index} of the step {message}"));
        check_part(part, step).map_err(in_part)?;
        let (own, mut program) = (&part.spec.request, program_of(part, &variables));
        for (node, tasks) in lay_out(own, &mut nodes).map_err(in_part)? {
            request.refinements.overcommits |= tasks > node.cores;
            request.host_tasks.push(tasks);
            hosts.push(node.name);
            program.tasks += tasks;
        }
        if own.sharing == Sharing::Overlap {
            request.sharing = Sharing::Overlap;
        }
        programs.push(program);
    }
    request.tasks = Some(request.host_tasks.iter().sum());
    request.nodes = Some(hosts.len() as u32);
    request.hosts = Some(hostlist::fold(hosts.iter().map(String::as_str)));
    step.spec.request = request;
    step.spec.process.variables = variables;
    (step.spec.process.command, *step.spec.process.world) = programs::dispatch(&programs);
    Ok(())
}

/// Refuses what the tasks of one inner job cannot differ in.
fn check_part(part: &Submission, first: &Submission) -> Result<(), String> {
    let shared = |part: &Submission| Process {
        command: Vec::new(),
        variables: Vec::new(),
        ..part.spec.process.clone()
    };
    if part.spec.process.distribution != Distribution::Block {
        Err("has -m, but the ranks of a step with several parts are placed in blocks".into())
    } else if shared(part) != shared(first)
        || part.inherited != first.inherited
        || part.spec.time_limit != first.spec.time_limit
    {
        Err("differs from the first in more than its command, size and --export values; give the other options once, in the first part".into())
    } else {
        Ok(())
    }
}

/// Takes the nodes for `request` out of `free`, and returns each with its number of tasks.
fn lay_out(
    request: &ResourceRequest,
    free: &mut Vec<NodeInfo>,
) -> Result<Vec<(NodeInfo, u32)>, String> {
    let names = |list: &Option<String>| {
        let names = hostlist::expand(list.as_deref().unwrap_or_default());
        names
            .map(BTreeSet::from_iter)
            .map_err(|error| error.to_string())
    };
    let (named, excluded) = (names(&request.hosts)?, names(&request.excluded)?);
    let constraint = request
        .constraint
        .as_deref()
        .map(str::parse::<Constraint>)
        .transpose()?;
    let suits = |node: &NodeInfo| {
        !excluded.contains(&node.name)
            && (request.gpus.is_none() || node.gpus > 0)
            && constraint.as_ref().is_none_or(|constraint| {
                (0..constraint.alternatives())
                    .any(|alternative| constraint.admits(alternative, &node.features))
            })
    };
    let mut usable = Vec::from_iter(free.iter().filter(|node| suits(node)).cloned());
    if let Some(name) = named
        .iter()
        .find(|&name| usable.iter().all(|node| node.name != *name))
    {
        return Err(format!("cannot have the node {name}"));
    }
    usable.sort_by_key(|node| !named.contains(&node.name));
    let most = request
        .tasks
        .unwrap_or(u32::MAX)
        .min(usable.len() as u32)
        .max(1);
    let wanted = request.nodes.unwrap_or(most);
    if usable.len() < wanted as usize {
        return Err(format!(
            "needs {} of its own, and the job has {} for it",
            count(wanted, "node"),
            usable.len()
        ));
    }
    usable.truncate(wanted as usize);
    free.retain(|node| usable.iter().all(|taken| taken.name != node.name));

    let room = |node: &NodeInfo| {
        let cpus = node
            .cores
            .saturating_mul(request.threads_per_core.unwrap_or(1));
        let is_unlimited = request.refinements.overcommits || request.sharing == Sharing::Overlap;
        let fitting = if is_unlimited {
            u32::MAX
        } else {
            cpus / request.cpus_held_per_task()
        };
        fitting.min(request.tasks_per_node.unwrap_or(u32::MAX))
    };
    let total = request
        .tasks
        .unwrap_or(wanted.saturating_mul(request.tasks_per_node.unwrap_or(1)));
    // The smallest nodes get their shares first, so that the larger ones can take what is left.
    let mut order = Vec::from_iter(0..usable.len());
    order.sort_by_key(|&index| (room(&usable[index]), std::cmp::Reverse(index)));
    let (mut tasks, mut left) = (vec![0; usable.len()], total);
    for (nodes_left, index) in (1..=wanted).rev().zip(order) {
        tasks[index] = room(&usable[index]).min(left / nodes_left);
        left -= tasks[index];
    }
    match left > 0 || tasks.contains(&0) {
        true => Err(format!(
            "has {}, for which the job has too few CPUs on {}",
            count(total, "task"),
            count(wanted, "node")
        )),
        false => Ok(usable.into_iter().zip(tasks).collect()),
    }
}

/// The program of `part`, without its tasks. `common` are the variables that all parts have.
fn program_of(part: &Submission, common: &Environment) -> Program {
    let (process, cpus) = (&part.spec.process, part.spec.request.cpus_per_task);
    let own = process.variables.iter();
    let own =
        own.filter(|variable| !common.contains(variable) || variable.0 == "SLURM_CPUS_PER_TASK");
    Program {
        command: process.command.clone(),
        variables: own
            .cloned()
            .chain([("BANYAN_CPUS_PER_TASK".into(), cpus.to_string().into())])
            .collect(),
        ..Program::default()
    }
}
