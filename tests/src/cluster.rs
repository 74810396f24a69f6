//! A cluster of real agents, which a test can kill, freeze and restart.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::ops::Deref;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};

use serde_json::Value;

use crate::{
    Finished, RunCaptured, Sandbox, Signal, WAIT_TIMEOUT, binary, free_address, send_signal,
    wait_for, wait_until,
};

/// The settings of a [`Cluster`] that has yet to be created. [`Cluster::plan`] makes one.
pub struct ClusterPlan {
    count: usize,
    cores: u32,
    config: String,
    wrapper: Vec<String>,
    is_fresh: bool,
}

impl ClusterPlan {
    /// Cores of each node; 2 by default.
    pub fn cores(self, cores: u32) -> Self {
        Self { cores, ..self }
    }

    /// The fanout of the tree.
    pub fn fanout(self, fanout: u32) -> Self {
        self.config(&format!("fanout = {fanout}"))
    }

    /// Adds lines to the configuration file.
    pub fn config(self, lines: &str) -> Self {
        Self {
            config: format!("{}{lines}\n", self.config),
            ..self
        }
    }

    /// Starts each agent through this command, such as `nsenter`, which must exec its remaining arguments.
    pub fn wrapper(self, words: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self {
            wrapper: words.into_iter().map(Into::into).collect(),
            ..self
        }
    }

    /// Skips the three seconds for which founders listen for an older instance, as `banyan start` does.
    pub fn fresh(self) -> Self {
        Self {
            is_fresh: true,
            ..self
        }
    }

    /// Writes the key and chooses the addresses, but starts no agent.
    pub fn prepare(self) -> Cluster {
        let sandbox = Sandbox::default();
        sandbox.run("keygen key").ok();
        sandbox.write("banyan.toml", &self.config);
        let mut cluster = Cluster {
            sandbox,
            nodes: Vec::new(),
            join: String::new(),
            plan: self,
        };
        for _ in 0..cluster.plan.count {
            cluster.add_node();
        }
        let seeds = 0..if cluster.size() < 3 { 1 } else { 3 };
        cluster.join = seeds
            .map(|node| cluster.address(node).to_string())
            .collect::<Vec<_>>()
            .join(",");
        cluster
    }

    /// Starts all agents, and waits until they are up.
    #[track_caller]
    pub fn start(self) -> Cluster {
        let mut cluster = self.prepare();
        (0..cluster.size()).for_each(|node| cluster.start_agent(node));
        cluster.await_up(cluster.size());
        cluster
    }
}

/// Nodes `n0`, `n1`, … with durable state. The seeds are the first three, or only `n0` if there are fewer.
///
/// A cluster dereferences to a [`Sandbox`], whose commands are given all nodes' sockets, in order.
pub struct Cluster {
    sandbox: Sandbox,
    plan: ClusterPlan,
    join: String,
    nodes: Vec<Node>,
}

struct Node {
    address: SocketAddr,
    binary: PathBuf,
    agent: Option<Child>,
}

impl Deref for Cluster {
    type Target = Sandbox;

    fn deref(&self) -> &Sandbox {
        &self.sandbox
    }
}

impl Cluster {
    /// A plan for `count` nodes.
    pub fn plan(count: usize) -> ClusterPlan {
        ClusterPlan {
            count,
            cores: 2,
            config: String::new(),
            wrapper: Vec::new(),
            is_fresh: false,
        }
    }

    /// `count` nodes with default settings, all up.
    #[track_caller]
    pub fn up(count: usize) -> Self {
        Self::plan(count).start()
    }

    /// How many nodes there are, running or not.
    pub fn size(&self) -> usize {
        self.nodes.len()
    }

    /// Adds a node without starting its agent, and returns its number.
    pub fn add_node(&mut self) -> usize {
        self.nodes.push(Node {
            address: free_address(),
            binary: binary().into(),
            agent: None,
        });
        self.sandbox.sockets =
            std::env::join_paths((0..self.size()).map(|node| self.socket(node))).unwrap();
        self.size() - 1
    }

    /// The address at which a node's agent listens for other agents.
    pub fn address(&self, node: usize) -> SocketAddr {
        self.nodes[node].address
    }

    /// The `--join` list that every agent is given. It does not change when a seed moves to a new port.
    pub fn join_list(&self) -> &str {
        &self.join
    }

    /// A node's state directory.
    pub fn state_dir(&self, node: usize) -> PathBuf {
        self.path(&format!("n{node}"))
    }

    /// A node's socket for clients.
    pub fn socket(&self, node: usize) -> PathBuf {
        self.state_dir(node).join("agent.sock")
    }

    /// What a node's agent has logged, over all its starts.
    pub fn log(&self, node: usize) -> String {
        self.read(&format!("n{node}.log"))
    }

    /// The process id of a node's agent.
    #[track_caller]
    pub fn pid(&self, node: usize) -> u32 {
        self.nodes[node]
            .agent
            .as_ref()
            .expect("the agent was started")
            .id()
    }

    /// The command that [`Self::start_agent`] runs.
    pub fn agent_command(&self, node: usize) -> Command {
        let mut command = self.command("env");
        command
            .args(&self.plan.wrapper)
            .arg(&self.nodes[node].binary)
            .args(["agent", "--key", "key", "--config", "banyan.toml"]);
        command.args([
            "--name",
            &format!("n{node}"),
            "--cores",
            &self.plan.cores.to_string(),
        ]);
        command.args([
            "--listen",
            &self.address(node).to_string(),
            "--join",
            &self.join,
        ]);
        command.arg("--state-dir").arg(self.state_dir(node));
        if self.plan.is_fresh && self.log(node).is_empty() {
            command.arg("--fresh");
        }
        command
    }

    /// Starts a node's agent, with whatever state it has, and does not wait for it.
    #[track_caller]
    pub fn start_agent(&mut self, node: usize) {
        assert!(self.nodes[node].agent.is_none(), "n{node} runs already");
        let log = File::options()
            .create(true)
            .append(true)
            .open(self.path(&format!("n{node}.log")))
            .unwrap();
        // The agent gets its own process group. In the tests' group, if that is orphaned, a frozen agent
        // would get SIGHUP whenever a `banyan start` ended.
        self.nodes[node].agent = Some(
            self.agent_command(node)
                .process_group(0)
                .stdout(Stdio::null())
                .stderr(log)
                .spawn()
                .unwrap(),
        );
    }

    /// Waits until a node's socket takes connections.
    #[track_caller]
    pub fn await_socket(&self, node: usize) {
        wait_until(&format!("the socket of n{node}"), || {
            UnixStream::connect(self.socket(node)).is_ok()
        });
    }

    /// Waits for an agent to end.
    #[track_caller]
    pub fn await_exit(&mut self, node: usize) -> ExitStatus {
        let mut agent = self.nodes[node]
            .agent
            .take()
            .expect("the agent was started");
        wait_for(&format!("n{node} to exit"), || agent.try_wait().unwrap())
    }

    /// Kills an agent. Its keeper and tasks live on.
    #[track_caller]
    pub fn kill(&mut self, node: usize) {
        send_signal(self.pid(node), Signal::SIGKILL);
        self.await_exit(node);
    }

    /// Kills an agent and its keeper, as far as possible at the same instant.
    #[track_caller]
    pub fn kill_with_keeper(&mut self, node: usize) {
        let keeper = self.keeper_pid(node);
        self.kill(node);
        send_signal(keeper, Signal::SIGKILL);
    }

    /// The process id of a node's keeper.
    #[track_caller]
    pub fn keeper_pid(&self, node: usize) -> u32 {
        let arguments = format!(" keeper {} ", self.state_dir(node).display());
        let find = || {
            self.processes()
                .into_iter()
                .filter(|(_, command)| command.ends_with(&arguments))
                .min()
        };
        wait_for(&format!("the keeper of n{node}"), find).0
    }

    /// Asks an agent to exit, and waits until it has.
    #[track_caller]
    pub fn terminate(&mut self, node: usize) -> ExitStatus {
        send_signal(self.pid(node), Signal::SIGTERM);
        self.await_exit(node)
    }

    /// Freezes an agent with SIGSTOP.
    pub fn freeze(&self, node: usize) {
        send_signal(self.pid(node), Signal::SIGSTOP);
    }

    /// Undoes [`Self::freeze`].
    pub fn thaw(&self, node: usize) {
        send_signal(self.pid(node), Signal::SIGCONT);
    }

    /// Kills an agent, starts it again at the same address, and waits for its socket.
    #[track_caller]
    pub fn restart(&mut self, node: usize) {
        self.kill(node);
        self.start_agent(node);
        self.await_socket(node);
    }

    /// Gives a node a new port for its next start.
    pub fn move_to_new_port(&mut self, node: usize) {
        self.nodes[node].address = free_address();
    }

    /// Makes a node run another binary, such as an older release, from its next start.
    pub fn set_binary(&mut self, node: usize, binary: &Path) {
        self.nodes[node].binary = binary.into();
    }

    /// Removes the state of a node whose agent is dead.
    #[track_caller]
    pub fn wipe(&self, node: usize) {
        assert!(self.nodes[node].agent.is_none(), "n{node} still runs");
        fs::remove_dir_all(self.state_dir(node)).unwrap();
    }

    /// Like [`Sandbox::banyan`], with only one node's socket.
    #[track_caller]
    pub fn banyan_at(&self, node: usize, arguments: &str) -> Command {
        let mut command = self.banyan(arguments);
        command.env("BANYAN_SOCKET", self.socket(node));
        command
    }

    /// Like [`Sandbox::run`], with only one node's socket.
    #[track_caller]
    pub fn run_at(&self, node: usize, arguments: &str) -> Finished {
        self.banyan_at(node, arguments).run()
    }

    /// The entries of a listing such as `nodes` or `jobs --all`.
    #[track_caller]
    pub fn list(&self, listing: &str) -> Vec<Value> {
        serde_json::from_value(self.run(&format!("{listing} --json")).json())
            .expect("a listing is an array")
    }

    /// Waits until `count` nodes are up and take jobs.
    #[track_caller]
    pub fn await_up(&self, count: usize) {
        self.run(&format!(
            "nodes --wait {count} --timeout {}",
            WAIT_TIMEOUT.as_secs() / 2
        ))
        .ok();
    }

    /// A node's entry in `nodes`, or null if it has none.
    #[track_caller]
    pub fn node(&self, node: usize) -> Value {
        let name = format!("n{node}");
        self.list("nodes")
            .into_iter()
            .find(|entry| entry["name"] == name)
            .unwrap_or_default()
    }

    /// Waits until `nodes` shows a node in this state.
    #[track_caller]
    pub fn await_node_state(&self, node: usize, state: &str) {
        wait_until(&format!("n{node} to be {state}"), || {
            self.node(node)["state"] == state
        });
    }

    /// Runs `submit` with `arguments`, and gives the id.
    #[track_caller]
    pub fn submit(&self, arguments: &str) -> u64 {
        self.run(&format!("submit {arguments}"))
            .ok()
            .trim_end()
            .parse()
            .expect("submit prints an id")
    }

    /// A job's entry in `jobs`.
    #[track_caller]
    pub fn job(&self, id: u64) -> Value {
        self.list(&format!("jobs {id}")).remove(0)
    }

    /// Waits until a job is in this state, and gives its entry.
    #[track_caller]
    pub fn await_job_state(&self, id: u64, state: &str) -> Value {
        wait_for(&format!("job {id} to be {state}"), || {
            Some(self.job(id)).filter(|job| job["state"] == state)
        })
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        for agent in self.nodes.iter_mut().filter_map(|node| node.agent.as_mut()) {
            let _ = agent.kill();
            let _ = agent.wait();
        }
    }
}
