//! A large fence, and agents that die while it is under way.

use banyan_tests::{Cluster, Program, RunCaptured, Running};

const TASKS: usize = 4;
/// For each task, which makes 48 MB.
const KEYS: usize = 12_000;

/// Nine nodes, and a job on four of them whose fence only waits for rank 0.
struct FenceScenario {
    cluster: Cluster,
    run: Running,
    root: usize,
    /// A node of the job.
    leaf: usize,
    /// The parent of `leaf`, which is neither the root nor in the job.
    inner: usize,
}

impl FenceScenario {
    fn new() -> Self {
        let cluster = Cluster::plan(9).fanout(2).start();
        cluster.await_voters(&[0, 1, 2]);
        let (tree, root) = (cluster.await_balanced_tree(2), cluster.leader());
        let below_inner = |(&node, &parent): (&usize, &Option<usize>)| {
            Some((node, parent.filter(|&parent| parent != root)?))
        };
        let (leaf, inner) = tree.iter().rev().find_map(below_inner).unwrap();
        let others = cluster.nodes_except(&[root, inner, leaf]);
        let nodes = others[..TASKS - 1].iter().chain([&leaf]);
        let nodes = Vec::from_iter(nodes.map(|node| format!("n{node}"))).join(",");
        let arguments = format!("run -N {TASKS} -w {nodes} PROGRAM {KEYS} go");
        let run = cluster.mpi(Program::Fence, &arguments).start();
        run.await_stdout("ready", TASKS);
        Self {
            cluster,
            run,
            root,
            leaf,
            inner,
        }
    }

    /// Completes the fence with `victim` frozen, so that it cannot be over before that is killed.
    fn kill_in_mid_fence(&mut self, victim: usize) {
        self.cluster.freeze(victim);
        self.cluster.write("go", "");
        self.run.await_stdout("ready", TASKS);
        self.cluster.kill(victim);
    }

    fn finish(self) {
        assert_eq!(self.run.finish().ok().matches("fenced\n").count(), TASKS);
    }
}

#[test]
fn a_fence_of_48_mb_reaches_every_rank() {
    let fence_scenario = FenceScenario::new();
    fence_scenario.cluster.write("go", "");
    fence_scenario.finish();
}

#[test]
fn a_fence_outlives_an_inner_node() {
    let mut fence_scenario = FenceScenario::new();
    fence_scenario.kill_in_mid_fence(fence_scenario.inner);
    fence_scenario.finish();
}

#[test]
fn a_fence_outlives_the_root() {
    let mut fence_scenario = FenceScenario::new();
    fence_scenario.kill_in_mid_fence(fence_scenario.root);
    fence_scenario.finish();
}

#[test]
fn a_fence_outlives_the_restart_of_one_of_its_agents() {
    let mut fence_scenario = FenceScenario::new();
    fence_scenario.kill_in_mid_fence(fence_scenario.leaf);
    fence_scenario.cluster.start_agent(fence_scenario.leaf);
    fence_scenario.finish();
}
