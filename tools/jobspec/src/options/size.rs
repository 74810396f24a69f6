//! Completing the size options: the counts of nodes, tasks and GPUs imply and limit each other.

use banyan_sched::{GPU, Gres};

use super::table::{SizeOptions, count_of};

impl SizeOptions {
    /// Drops the resources whose count is 0, moves GPUs from `--gres` to `--gpus-per-node`, and makes the
    /// counts agree.
    pub(super) fn complete(&mut self, warn: fn(&str)) -> Result<(), String> {
        let wanted = |resource: &Gres| resource.count > 0;
        let gres = self.gres.take().into_iter().flatten().filter(wanted);
        let (mut per_node, gres): (Vec<_>, _) = gres.partition(|resource| resource.name == GPU);
        per_node.extend(self.gpus_per_node.take().filter(wanted));
        per_node.dedup();
        if per_node.len() > 1 {
            return Err("ask for the GPUs of a node once, with --gres or --gpus-per-node".into());
        }
        (self.gres, self.gpus_per_node) = (Some(gres), per_node.pop());
        self.gpus = self.gpus.take().filter(wanted);
        self.gpus_per_task = self.gpus_per_task.take().filter(wanted);
        self.licenses.get_or_insert_default().retain(wanted);
        self.derive_counts_from_gpus()?;
        self.limit_nodes_to_tasks(warn);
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
            let (min, max) = self.nodes.unwrap_or((nodes, None));
            if !(min..=max.unwrap_or(min)).contains(&nodes) {
                return Err(format!("the GPUs call for {nodes} nodes, but -N differs"));
            }
            self.nodes = Some((nodes, None));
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
        let (Some((nodes, max)), Some(tasks)) = (self.nodes, self.ntasks) else {
            return;
        };
        if tasks < nodes {
            warn(&format!(
                "-n {tasks} leaves some of {nodes} nodes without a task, so -N is lowered to {tasks}"
            ));
        }
        let max = max.map(|max| max.min(tasks)).filter(|&max| max > nodes);
        self.nodes = Some((nodes.min(tasks), max));
    }
}

fn divide_gpus(total: u32, part: u32, each: &str) -> Result<u32, String> {
    (total.is_multiple_of(part).then_some(total / part))
        .ok_or_else(|| format!("{total} GPUs cannot be split into {part} for each {each}"))
}
