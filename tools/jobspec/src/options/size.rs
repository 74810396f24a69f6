//! Completing the size options: the counts of nodes, tasks and GPUs imply and limit each other.

use banyan_sched::{GPU, Gres, MAX_TASKS, ResourceRequest};

use super::node_counts::NodeCounts;
use super::table::{SizeOptions, count_of};

impl SizeOptions {
    /// Drops the resources whose count is 0, moves GPUs from `--gres` to `--gpus-per-node`, and makes the
    /// counts agree.
    pub(super) fn complete(&mut self, warn: fn(&str)) -> Result<(), String> {
        let wanted = |resource: &Gres| resource.count > 0;
        let gres = self.gres.take().into_iter().flatten().filter(wanted);
        let (mut per_node, gres): (Vec<_>, _) = gres.partition(|resource| resource.name == GPU);
        per_node.extend(self.gpus_per_node.take().filter(wanted));
        if let Some(mut gpus) = self.gpus_per_socket.take().filter(wanted) {
            let sockets = self
                .sockets_per_node
                .or(self.extra_node_info.unwrap_or_default()[0]);
            let sockets = sockets.ok_or("--gpus-per-socket needs --sockets-per-node")?;
            gpus.count = gpus.count.saturating_mul(sockets.into());
            per_node.push(gpus);
        }
        per_node.dedup();
        if per_node.len() > 1 {
            return Err("ask for the GPUs of a node once, with --gres or --gpus-per-node".into());
        }
        (self.gres, self.gpus_per_node) = (Some(gres), per_node.pop());
        self.gpus = self.gpus.take().filter(wanted);
        self.gpus_per_task = self.gpus_per_task.take().filter(wanted);
        self.licenses.get_or_insert_default().retain(wanted);
        self.derive_counts_from_gpus()?;
        self.derive_counts_from_tasks_per_gpu()?;
        self.derive_tasks_from_sockets();
        self.limit_nodes_to_tasks(warn);
        Ok(())
    }

    /// Applies the counts of `-B` that no option of their own gives.
    pub(super) fn set_node_info(&self, request: &mut ResourceRequest) {
        if let Some([sockets, cores, threads]) = self.extra_node_info {
            request.refinements.min_sockets = self.sockets_per_node.or(sockets);
            request.refinements.min_cores_per_socket = self.cores_per_socket.or(cores);
            request.threads_per_core = self
                .threads_per_core
                .or(threads)
                .or(request.threads_per_core);
            self.set_max_threads(request);
        }
    }

    /// Without a count of tasks, the layout of a node may imply one: the sockets times their tasks, or else,
    /// on a fixed number of nodes, one task for each hardware thread of `-B`.
    fn derive_tasks_from_sockets(&mut self) {
        let [sockets, cores, threads] = self.extra_node_info.unwrap_or_default();
        let per_thread = || {
            self.nodes.as_ref().filter(|nodes| nodes.max.is_none())?;
            Some(
                (self.cores_per_socket.or(cores)?)
                    .saturating_mul(self.threads_per_core.or(threads)?),
            )
        };
        let per_socket = self.ntasks_per_socket.or_else(per_thread);
        if let Some((sockets, tasks)) = self.sockets_per_node.or(sockets).zip(per_socket)
            && self.ntasks.or(self.ntasks_per_node).is_none()
        {
            self.ntasks_per_node = Some(sockets.saturating_mul(tasks));
        }
    }

    /// `--ntasks-per-gpu` turns a count of GPUs into one of tasks, or the other way round.
    fn derive_counts_from_tasks_per_gpu(&mut self) -> Result<(), String> {
        let Some(each) = self.ntasks_per_gpu else {
            return Ok(());
        };
        match (
            count_of(&self.gpus_per_node),
            count_of(&self.gpus),
            self.ntasks,
        ) {
            (Some(gpus), _, None) => {
                _ = self
                    .ntasks_per_node
                    .get_or_insert(gpus.saturating_mul(each))
            }
            (None, Some(gpus), None) => self.ntasks = Some(gpus.saturating_mul(each)),
            (None, None, Some(tasks)) if tasks.is_multiple_of(each) => {
                let (name, count) = (GPU.into(), (tasks / each).into());
                self.gpus = Some(Gres {
                    name,
                    model: None,
                    count,
                });
            }
            (None, None, Some(tasks)) => {
                return Err(format!(
                    "-n {tasks} is no multiple of --ntasks-per-gpu {each}"
                ));
            }
            _ => {}
        }
        Ok(())
    }

    /// Any two GPU counts imply a number of nodes or tasks: `-G 8 --gpus-per-task 2` means 4 tasks.
    fn derive_counts_from_gpus(&mut self) -> Result<(), String> {
        let asked = [&self.gpus, &self.gpus_per_node, &self.gpus_per_task];
        let mut models = (asked.into_iter().flatten()).filter_map(|gpus| gpus.model.as_ref());
        let model = models.next();
        if models.any(|other| Some(other) != model) {
            return Err("the job's GPUs must all be of one model".into());
        }
        let [job, node, task] = asked.map(count_of);
        if let Some((job, node)) = job.zip(node) {
            let nodes = divide_gpus(job, node, "node")?;
            if self
                .nodes
                .as_ref()
                .is_some_and(|counts| !counts.accepts(nodes))
            {
                return Err(format!("the GPUs call for {nodes} nodes, but -N differs"));
            }
            self.nodes = Some(NodeCounts::exactly(nodes));
        }
        for (total, tasks, option) in [
            (job, &mut self.ntasks, "-n"),
            (node, &mut self.ntasks_per_node, "--ntasks-per-node"),
        ] {
            if let Some((total, task)) = total.zip(task) {
                let implied = divide_gpus(total, task, "task")?;
                if *tasks.get_or_insert(implied) != implied {
                    return Err(format!(
                        "the GPUs call for {implied} tasks, but {option} differs"
                    ));
                }
            }
        }
        Ok(())
    }

    /// Lowers the node count to the task count, so that no node is left without a task.
    fn limit_nodes_to_tasks(&mut self, warn: fn(&str)) {
        let (Some(counts), Some(tasks)) = (&mut self.nodes, self.ntasks) else {
            return;
        };
        let nodes = counts.min;
        if tasks < nodes {
            warn(&format!(
                "-n {tasks} leaves some of {nodes} nodes without a task, so -N is lowered to {tasks}"
            ));
        }
        counts.max = counts
            .max
            .map(|max| max.min(tasks))
            .filter(|&max| max > nodes);
        counts.min = nodes.min(tasks);
    }
}

/// Parses the value of `-B` into the sockets, the cores of each and the threads of each core.
pub(super) fn parse_node_info(text: &str) -> Result<[Option<u32>; 3], String> {
    let usage = "give up to three counts or *, as in 2:16:1";
    let mut counts = [None; 3];
    for (index, word) in text.split(':').enumerate() {
        let count = word
            .parse()
            .ok()
            .filter(|count| (1..=MAX_TASKS).contains(count));
        let is_valid = count.is_some() || word == "*";
        *counts.get_mut(index).filter(|_| is_valid).ok_or(usage)? = count;
    }
    Ok(counts)
}

fn divide_gpus(total: u32, part: u32, each: &str) -> Result<u32, String> {
    (total.is_multiple_of(part).then_some(total / part))
        .ok_or_else(|| format!("{total} GPUs cannot be split into {part} for each {each}"))
}
