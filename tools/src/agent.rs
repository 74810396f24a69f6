//! `agent`, `keygen`, and the entry points of the keeper and the PMIx host.

use std::ffi::OsString;
use std::fs::File;
use std::io::stdin;
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use banyan_api::client::DEFAULT_SOCKET;
use banyan_node::driver::{self, Address, AgentOptions, Given, Listen, Reread, Settings};
use banyan_sched::{Counted, hostlist};
use clap::{Args, value_parser};
use serde::{Deserialize, Serialize};
use tracing::level_filters::LevelFilter;

use crate::config::{self, Config};
use crate::failure::{Context, Failure, Outcome};
use crate::job::hook;
use crate::{metrics, seeds};

/// The name of the socket in a state directory that `--state-dir` names.
pub const SOCKET_NAME: &str = "agent.sock";
pub const DEFAULT_KEY: &str = "/etc/banyan/key";
const DEFAULT_STATE_DIR: &str = "/var/lib/banyan";
/// A node reports all its jobs in one frame, and may have one for each core.
const MAX_CORES: i64 = 1 << 14;
const LOG_VARIABLE: &str = "BANYAN_LOG";

/// One value to clap, which would take a plain `Vec` for a repeated option.
type Seeds = Vec<Address>;

#[derive(Args)]
pub struct AgentArgs {
    /// The cluster key, from `banyan keygen` [default: /etc/banyan/key]
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
    /// The seeds, the same on every node: a hostlist of host[:port] [default: found an instance alone]
    #[arg(long, value_name = "ADDR[,ADDR...]", value_parser = seeds::parse_join)]
    join: Option<Seeds>,
    /// The node's name [default: the host's short name]
    #[arg(long, value_parser = |name: &str| hostlist::check_name(name).map(|()| name.to_owned()))]
    name: Option<String>,
    /// The UDP address for all traffic between agents [default: 0.0.0.0:7475]
    #[arg(long, value_name = "IP:PORT", value_parser = seeds::parse_listen)]
    listen: Option<SocketAddr>,
    /// Where the state is kept, and the socket DIR/agent.sock [default: /var/lib/banyan]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    #[command(flatten)]
    node: NodeOptions,
    /// For `start`: standard input is the bound UDP socket
    #[arg(long, hide = true)]
    listen_on_stdin: bool,
    /// For `start`: the file of which the configuration is a copy, and from which its paths start
    #[arg(long, hide = true)]
    config_origin: Option<PathBuf>,
    /// For `start`: the file that standard error goes to, which the agent keeps short
    #[arg(long, hide = true)]
    log_file: Option<PathBuf>,
    /// For `start`: the state is not worth syncing
    #[arg(long, hide = true)]
    scratch: bool,
    /// For `start`: another agent of this host serves the metrics
    #[arg(long, hide = true)]
    no_metrics: bool,
    /// For `start`: the instance is new
    #[arg(long, hide = true)]
    fresh: bool,
    /// For `start`: what its launcher has said
    #[arg(long, hide = true, value_parser = |json: &str| serde_json::from_str::<Launched>(json))]
    launched: Option<Launched>,
}

/// What an agent of an instance under a launcher is told.
#[derive(Clone, Serialize, Deserialize)]
pub struct Launched {
    pub given: Given,
    /// The node that is the whole council.
    pub first: String,
    /// Those of the job that the instance is in.
    pub licenses: Vec<Counted>,
    pub kill_grace: Option<std::time::Duration>,
}

impl Launched {
    fn overrule(self, settings: &mut Settings) -> Given {
        (settings.council, settings.council_nodes) = (1, Some(self.first));
        (settings.rules.licenses).extend(self.licenses.into_iter().map(|it| (it.name, it.count)));
        let rules = &mut settings.rules;
        if rules.kill_grace == banyan_sched::Rules::default().kill_grace {
            rules.kill_grace = self.kill_grace.unwrap_or(rules.kill_grace);
        }
        // A file may describe the whole node, of which a resource manager has given only a part.
        if self.given.cores.or(self.given.cpus).is_some() {
            for rule in &mut rules.nodes {
                (rule.memory, rule.threads_per_core, rule.gres) = Default::default();
            }
        }
        self.given
    }
}

/// The options that `start` hands on to its agents.
#[derive(Args, Default)]
pub struct NodeOptions {
    /// Schedulable cores on a node, whatever the hardware has; with 0 it takes no tasks
    #[arg(long, value_name = "C", value_parser = value_parser!(u32).range(..=MAX_CORES))]
    pub cores: Option<u32>,
    /// Take the cores and memory from this hwloc file, as `lstopo FILE.xml` writes it
    #[arg(long, value_name = "XML")]
    pub topology: Option<PathBuf>,
    /// Children of each node in the tree, in a new instance [default: 16]
    #[arg(long, value_name = "K", value_parser = config::parse_fanout)]
    pub fanout: Option<u32>,
    /// A TOML file of settings; flags win over it
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
}

pub fn keygen(file: &Path) -> Outcome {
    Ok(driver::write_key(file)?)
}

pub fn keeper(state_dir: &Path) -> Outcome {
    log_to_stderr()?;
    Ok(driver::run_keeper(state_dir)?)
}

pub fn pmix_host() -> Outcome {
    banyan_pmi::pmix::run_host().cannot("serve PMIx")
}

pub fn agent(mut args: AgentArgs, socket: Option<OsString>) -> Outcome {
    let usual = Some(PathBuf::from(config::DEFAULT_PATH));
    let usual = usual.filter(|path| args.state_dir.is_none() && path.exists());
    args.node.config = args.node.config.or(usual);
    let config = match &args.node.config {
        Some(path) => Config::parse(
            &Config::read(path)?,
            args.config_origin.as_ref().unwrap_or(path),
        )?,
        None => Config::default(),
    };
    let options = options(args, socket.map(PathBuf::from), config)?;
    log_to_stderr()?;
    Ok(driver::run_agent(options)?)
}

fn options(args: AgentArgs, socket: Option<PathBuf>, mut config: Config) -> Outcome<AgentOptions> {
    let listen = if args.listen_on_stdin {
        Listen::Socket(take_stdin_socket().cannot("take the socket on standard input")?)
    } else {
        Listen::Address(
            args.listen
                .or(config.listen)
                .unwrap_or((Ipv4Addr::UNSPECIFIED, seeds::DEFAULT_PORT).into()),
        )
    };
    let reread = args
        .node
        .config
        .filter(|_| args.launched.is_none())
        .map(reread);
    let metrics = config
        .metrics
        .filter(|_| !args.no_metrics && args.launched.is_none());
    let metrics = metrics.map(metrics::listen).transpose()?;
    let given = args.launched.map(|it| it.overrule(&mut config.settings));
    let in_state_dir = args.state_dir.as_ref().map(|dir| dir.join(SOCKET_NAME));
    let socket = socket
        .or(in_state_dir)
        .or(config.socket)
        .unwrap_or(DEFAULT_SOCKET.into());
    let own_socket = socket.clone();
    let on_ready = Box::new(move || {
        metrics
            .into_iter()
            .for_each(|listener| metrics::serve(listener, &own_socket));
        if let Err(error) = sd_notify::notify(&[sd_notify::NotifyState::Ready]) {
            tracing::warn!("cannot tell the service manager that the agent is ready: {error}");
        }
    });
    Ok(AgentOptions {
        on_ready,
        reread,
        care: config.care,
        name: args.name.map_or_else(host_name, Ok)?,
        key_file: args.key.or(config.key).unwrap_or(DEFAULT_KEY.into()),
        seeds: args.join.or(config.join).unwrap_or_default(),
        listen,
        state_dir: args
            .state_dir
            .or(config.state_dir)
            .unwrap_or(DEFAULT_STATE_DIR.into()),
        socket,
        cores: args.node.cores,
        topology: args.node.topology,
        given,
        submit_hook: (config.submit_hook).map(|path| hook::at(path, config.hooks.timeout)),
        hooks: config.hooks,
        settings: Settings {
            fanout: args.node.fanout.unwrap_or(config.settings.fanout),
            ..config.settings
        },
        durable: !args.scratch,
        log_file: args.log_file,
        fresh: args.fresh,
        keeper_command: vec![own_binary()?.into(), "keeper".into()],
    })
}

fn reread(path: PathBuf) -> Reread {
    Box::new(move || match Config::load(&path) {
        Ok(config) => Ok((config.settings, config.fanout)),
        Err(failure) => Err(failure.message.unwrap_or_default()),
    })
}

pub fn own_binary() -> Outcome<PathBuf> {
    let path = std::env::current_exe().cannot("find banyan's own binary through /proc")?;
    // An upgrade may have removed the file, or this user may have no way to it.
    let held = || format!("/proc/{}/exe", std::process::id()).into();
    Ok(if path.exists() { path } else { held() })
}

/// Leaves `/dev/null` in its place, so that the keeper cannot inherit the port.
fn take_stdin_socket() -> std::io::Result<UdpSocket> {
    let socket = stdin().as_fd().try_clone_to_owned()?;
    nix::unistd::dup2_stdin(File::open("/dev/null")?)?;
    Ok(socket.into())
}

fn host_name() -> Outcome<String> {
    let full = nix::unistd::gethostname().cannot("read the host's name")?;
    let name = full
        .to_string_lossy()
        .split('.')
        .next()
        .unwrap_or_default()
        .to_owned();
    hostlist::check_name(&name)
        .map_err(|error| Failure::new(format!("{error}; choose another with --name")))?;
    Ok(name)
}

fn log_to_stderr() -> Outcome {
    let level = match std::env::var(LOG_VARIABLE) {
        Ok(level) => level
            .parse()
            .cannot(format!("use {LOG_VARIABLE}={level}"))?,
        Err(_) => LevelFilter::INFO,
    };
    // Without the last setting, a closed standard error would end the agent with a panic.
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_max_level(level)
        .with_target(false)
        .log_internal_errors(false)
        .init();
    Ok(())
}
