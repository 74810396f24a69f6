//! `agent`, and the entry point of the keeper.

use std::ffi::OsString;
use std::fs::File;
use std::io::stdin;
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use banyan_api::client::DEFAULT_SOCKET;
use banyan_node::{self, Address, AgentOptions, ConfigReader, LauncherShare, Listen, Settings};
use banyan_protocol::subinstance;
use banyan_sched::{Gres, MAX_CORES, hostlist, name_jobs_inside};
use clap::{Args, value_parser};
use serde::{Deserialize, Serialize};
use tracing::level_filters::LevelFilter;

use crate::config::{self, Config};
use crate::failure::{Context, Failure, Outcome};
use crate::job::hook;
use crate::{metrics, seeds};

/// The file name of the agent's socket inside a directory given with `--state-dir`.
pub const SOCKET_NAME: &str = "agent.sock";
/// The cluster key file, unless `--key` or the configuration names another.
pub const DEFAULT_KEY: &str = "/etc/banyan/key";
const DEFAULT_STATE_DIR: &str = "/var/lib/banyan";
const LOG_VARIABLE: &str = "BANYAN_LOG";
/// How long a starting agent waits for the ids of the groups in its configuration.
const GROUP_TIMEOUT: Duration = Duration::from_secs(3);

/// This type alias makes clap parse a list as one value. Clap would treat a plain `Vec` as a repeated option.
type Seeds = Vec<Address>;

#[derive(Args)]
pub struct AgentArgs {
    /// The cluster key, from `banyan keygen` [default: /etc/banyan/key]
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
    /// The seeds, the same on every node: a hostlist of host[:port] [default: create a new instance]
    #[arg(long, value_name = "ADDR[,ADDR...]", value_parser = seeds::parse_join)]
    join: Option<Seeds>,
    /// The node's name [default: the host's short name]
    #[arg(long, value_parser = |name: &str| hostlist::check_name(name).map(|()| name.to_owned()))]
    name: Option<String>,
    /// The UDP address for all traffic between agents [default: 0.0.0.0:7475]
    #[arg(long, value_name = "IP:PORT", value_parser = seeds::parse_listen)]
    listen: Option<SocketAddr>,
    /// Keep the state in this directory, and listen on DIR/agent.sock [default: /var/lib/banyan]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    #[command(flatten)]
    node: NodeOptions,
    /// For `start`: standard input is the bound UDP socket
    #[arg(long, hide = true)]
    listen_on_stdin: bool,
    /// For `start`: the original of the copied --config file, to which its paths are relative
    #[arg(long, hide = true)]
    config_origin: Option<PathBuf>,
    /// For `start`: the file that receives standard error, which the agent trims
    #[arg(long, hide = true)]
    log_file: Option<PathBuf>,
    /// For `start`: the state is temporary, so do not sync it
    #[arg(long, hide = true)]
    scratch: bool,
    /// For `start`: another agent of this host serves the metrics
    #[arg(long, hide = true)]
    no_metrics: bool,
    /// For `start`: the instance is new
    #[arg(long, hide = true)]
    fresh: bool,
    /// For `start`: the settings that come from the launcher, as JSON
    #[arg(long, hide = true, value_parser = |json: &str| serde_json::from_str::<LauncherSettings>(json))]
    launched: Option<LauncherSettings>,
    /// For `start`: how many job ids a new instance skips
    #[arg(long, hide = true, default_value_t)]
    skip_ids: u64,
}

/// What `start` tells an agent that runs under a launcher, such as `srun` or another instance. It is passed
/// as JSON in `--launched`.
#[derive(Clone, Serialize, Deserialize)]
pub struct LauncherSettings {
    /// The resources that the launcher has given to this agent.
    pub given: LauncherShare,
    /// The name of the first node, which is the only voter.
    pub first: String,
    /// The licences of the enclosing job.
    pub licenses: Vec<Gres>,
    /// The `kill_grace` of the enclosing instance. It applies if the configuration leaves `kill_grace` at its
    /// default.
    pub kill_grace: Option<Duration>,
    /// The number of the instance's first job, as a step of the enclosing job.
    pub first_step: u64,
}

impl LauncherSettings {
    /// Applies the launcher's values to `settings`, and returns the resources that the launcher gave the
    /// agent.
    fn override_settings(self, settings: &mut Settings) -> LauncherShare {
        (settings.council, settings.council_nodes) = (1, Some(self.first));
        settings.skipped_ids += self.first_step;
        let rules = &mut settings.rules;
        for license in self.licenses {
            rules.licenses.insert(license.name, license.count);
        }
        if rules.kill_grace == banyan_sched::Rules::default().kill_grace {
            rules.kill_grace = self.kill_grace.unwrap_or(rules.kill_grace);
        }
        // The configuration may describe the whole node, but the launcher has given the agent only a part.
        if self.given.cores.or(self.given.cpus).is_some() {
            for rule in &mut rules.nodes {
                (rule.memory, rule.threads_per_core) = (None, None);
                rule.gres.clear();
            }
        }
        self.given
    }
}

// The options that `start` passes on to its agents. Clap would take a doc comment for help text.
#[derive(Args, Default)]
pub struct NodeOptions {
    /// Schedulable cores on a node, whatever the hardware has; a node with 0 runs no tasks
    #[arg(long, value_name = "C", value_parser = value_parser!(u32).range(..=i64::from(MAX_CORES)))]
    pub cores: Option<u32>,
    /// Take the cores and memory from this hwloc file, as `lstopo FILE.xml` writes it
    #[arg(long, value_name = "XML")]
    pub topology: Option<PathBuf>,
    /// How many children a node ideally has in the tree, in a new instance [default: 16]
    #[arg(long, value_name = "K", value_parser = config::parse_fanout)]
    pub fanout: Option<u32>,
    /// A TOML file of settings; flags override it
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
}

/// Runs the keeper of the agent whose state is in `state_dir`.
pub fn keeper(state_dir: &Path) -> Outcome {
    log_to_stderr()?;
    Ok(banyan_node::run_keeper(state_dir)?)
}

/// Runs `banyan agent`. `socket` is the value of the global `--socket` option.
pub fn agent(mut args: AgentArgs, socket: Option<OsString>) -> Outcome {
    let default_config = config::default_file().filter(|_| args.state_dir.is_none());
    args.node.config = args.node.config.or(default_config);
    let config = match &args.node.config {
        Some(path) => {
            let origin = args.config_origin.as_ref().unwrap_or(path);
            Config::parse(&Config::read(path)?, origin)?
        }
        None => Config::default(),
    };
    if let Some(launched) = &args.launched {
        name_jobs_inside(subinstance::id_prefix(&launched.given.allocation));
    }
    let options = options(args, socket.map(PathBuf::from), config)?;
    log_to_stderr()?;
    Ok(banyan_node::run_agent(options)?)
}

/// Combines the flags, the configuration file and the defaults, in that order of precedence.
fn options(args: AgentArgs, socket: Option<PathBuf>, mut config: Config) -> Outcome<AgentOptions> {
    let listen = if args.listen_on_stdin {
        Listen::Socket(take_stdin_socket().cannot("take the socket on standard input")?)
    } else {
        let any = (Ipv4Addr::UNSPECIFIED, seeds::DEFAULT_PORT).into();
        Listen::Address(args.listen.or(config.listen).unwrap_or(any))
    };
    let is_launched = args.launched.is_some();
    let reader = args.node.config.filter(|_| !is_launched).map(config_reader);
    let metrics = config.metrics.filter(|_| !args.no_metrics && !is_launched);
    let metrics = metrics.map(metrics::listen).transpose()?;
    config.settings.skipped_ids = args.skip_ids;
    let launcher_share = args
        .launched
        .map(|launched| launched.override_settings(&mut config.settings));
    let in_state_dir = args.state_dir.as_ref().map(|dir| dir.join(SOCKET_NAME));
    let socket = socket.or(in_state_dir).or(config.socket);
    let socket = socket.unwrap_or(DEFAULT_SOCKET.into());
    let state_dir = args.state_dir.or(config.state_dir);
    let own_socket = socket.clone();
    let on_ready = Box::new(move || {
        if let Some(listener) = metrics {
            metrics::serve(listener, &own_socket);
        }
        if let Err(error) = sd_notify::notify(&[sd_notify::NotifyState::Ready]) {
            tracing::warn!("cannot tell the service manager that the agent is ready: {error}");
        }
    });
    let settings = Settings {
        fanout: args.node.fanout.unwrap_or(config.settings.fanout),
        ..config.settings
    };
    Ok(AgentOptions {
        on_ready,
        config_reader: reader,
        scripts: config.scripts,
        name: args.name.map_or_else(default_node_name, Ok)?,
        key_file: args.key.or(config.key).unwrap_or(DEFAULT_KEY.into()),
        seeds: args.join.or(config.join).unwrap_or_default(),
        listen,
        state_dir: state_dir.unwrap_or(DEFAULT_STATE_DIR.into()),
        socket,
        cores: args.node.cores,
        topology: args.node.topology,
        launcher_share,
        submit_hook: (config.submit_hook).map(|path| hook::submit_hook(path, config.hooks.timeout)),
        hooks: config.hooks,
        settings: Box::new(|| with_group_ids(settings)),
        durable: !args.scratch,
        log_file: args.log_file,
        fresh: args.fresh,
        keeper_command: vec![own_binary()?.into(), "keeper".into()],
    })
}

/// The ids matter only if this agent founds the instance, so their lack must not keep a node away.
fn with_group_ids(mut settings: Settings) -> Settings {
    if let Err(fault) = config::groups::resolve(settings.groups_mut(), GROUP_TIMEOUT) {
        tracing::warn!(
            "{fault}; if this agent founds the instance, the group has no members until `banyan config apply`"
        );
    }
    settings
}

/// Returns a function with which the running agent can read its configuration file again.
fn config_reader(path: PathBuf) -> ConfigReader {
    Box::new(move || match Config::load(&path) {
        Ok(config) => Ok((config.settings, config.fanout)),
        Err(failure) => Err(failure.message.unwrap_or_default()),
    })
}

/// Returns a path by which this program can be started again.
pub fn own_binary() -> Outcome<PathBuf> {
    let path = std::env::current_exe().cannot("find banyan's own binary through /proc")?;
    // An upgrade may have removed the file, or this user may have no access to its directory.
    let via_proc = || format!("/proc/{}/exe", std::process::id()).into();
    Ok(if path.exists() { path } else { via_proc() })
}

/// Takes the UDP socket that `start` passes as standard input, and puts `/dev/null` in its place so that
/// the keeper cannot inherit the port.
fn take_stdin_socket() -> std::io::Result<UdpSocket> {
    let socket = stdin().as_fd().try_clone_to_owned()?;
    nix::unistd::dup2_stdin(File::open("/dev/null")?)?;
    Ok(socket.into())
}

/// This machine's full name.
pub fn host_name() -> Outcome<String> {
    let name = nix::unistd::gethostname().cannot("read the host's name")?;
    Ok(name.to_string_lossy().into_owned())
}

/// The part of a host's name before the first dot.
pub fn short_name(host: &str) -> String {
    host.split('.').next().unwrap_or_default().to_owned()
}

fn default_node_name() -> Outcome<String> {
    let name = short_name(&host_name()?);
    hostlist::check_name(&name)
        .map_err(|error| Failure::new(format!("{error}; choose another with --name")))?;
    Ok(name)
}

fn log_to_stderr() -> Outcome {
    let level = match std::env::var(LOG_VARIABLE) {
        Ok(text) => text.parse().cannot(format!("use {LOG_VARIABLE}={text}"))?,
        Err(_) => LevelFilter::INFO,
    };
    // Without `log_internal_errors(false)`, a closed standard error would end the agent with a panic.
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_max_level(level)
        .with_target(false)
        .log_internal_errors(false)
        .init();
    Ok(())
}
