//! An instance on hosts that have their own names and networks, and the MPI libraries that run on it.

use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use crate::programs::build;
use crate::{Hosts, RunCaptured, wait_until};

/// An MPI library. Debian has the first two. The others are in the directory that `BANYAN_TEST_MPI` names, where
/// `scripts/install-mpi-libraries` puts them.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, reason = "the names say it all")]
pub enum Library {
    Mpich4,
    OpenMpi4,
    Mpich5,
    OpenMpi5,
    IntelMpi,
}

impl Library {
    /// The Python environment that the library is installed in, unless it is Debian's.
    fn prefix(self) -> Option<PathBuf> {
        let name = match self {
            Self::Mpich4 | Self::OpenMpi4 => return None,
            Self::Mpich5 => "mpich",
            Self::OpenMpi5 => "openmpi",
            Self::IntelMpi => "intel",
        };
        let all =
            std::env::var_os("BANYAN_TEST_MPI").expect("scripts/test-long sets BANYAN_TEST_MPI");
        Some(Path::new(&all).join(name))
    }

    /// Lines of shell that set the library up as a site's module would, with its commands in `MPICC` and `MPIRUN`.
    pub fn setup(self) -> String {
        let own = match self {
            // MPICH 4 over UCX's TCP hangs in `MPI_Finalize`.
            Self::Mpich4 => "MPICC=mpicc.mpich MPIRUN=mpirun.mpich UCX_TLS=self,sm",
            Self::OpenMpi4 => "MPICC=mpicc.openmpi MPIRUN=mpirun.openmpi",
            // UCX's addresses are too long for the name of a port.
            Self::Mpich5 => "MPICC=mpicc MPIRUN=mpirun MPIR_CVAR_CH4_NETMOD=ofi FI_PROVIDER=tcp",
            Self::OpenMpi5 => {
                "MPICC=mpicc MPIRUN=mpirun OPAL_PREFIX=\"$prefix\" OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,sm,tcp"
            }
            Self::IntelMpi => "MPICC=mpigcc MPIRUN=mpirun I_MPI_ROOT=\"$prefix\"",
        };
        let prefix = self.prefix().map_or(String::new(), |prefix| {
            format!(
                "prefix={}; PATH=$prefix/bin:$PATH;",
                shlex::try_quote(prefix.to_str().unwrap()).unwrap()
            )
        });
        format!(
            "{prefix} export {own} OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_mpi_yield_when_idle=1"
        )
    }

    /// Builds `source`, which is relative to `tests/programs`, and returns the executable's path.
    pub fn build(self, source: &str) -> String {
        let stem = Path::new(source).file_stem().unwrap().display();
        build(
            &format!("{}; $MPICC {source}", self.setup()),
            &format!("{stem}-{self:?}"),
        )
    }
}

/// The hosts `n0`, `n1`, … with an agent of two cores each. Dropping this ends them.
pub struct MpiHosts {
    agents: Vec<Child>,
    /// The hosts. Their sandbox has the command `rsh HOST WORD...`.
    pub hosts: Hosts,
}

impl MpiHosts {
    /// Starts the hosts and their agents. `config` is the agents' configuration.
    pub fn start(count: usize, config: &str) -> Self {
        let names = Vec::from_iter((0..count).map(|node| format!("n{node}")));
        let hosts = Hosts::new(&Vec::from_iter(names.iter().map(String::as_str)), "10.7.0.");
        let sandbox = &hosts.sandbox;
        sandbox.run("keygen key").ok();
        sandbox.write("banyan.toml", config);
        let cases = String::from_iter(
            names
                .iter()
                .map(|name| format!("{name}) pid={};; ", hosts.pid(name))),
        );
        sandbox.script(
            "bin/rsh",
            &format!(r#"case $1 in {cases}esac; shift; exec nsenter --net --uts --mount --wd --target=$pid sh -c "$*""#),
        );
        let start_agent = |name: &String| {
            // Debian's libraries need these of its /etc.
            sandbox
                .shell(&format!("cp -a /etc/alternatives /etc/openmpi {name}/etc"))
                .ok();
            let agent =
                "exec banyan agent --key key --config banyan.toml --cores 2 --join n0 --fresh";
            let mut agent = hosts.shell(name, &format!("{agent} 2>{name}.log"));
            agent.stdout(Stdio::null()).spawn().unwrap()
        };
        let agents = names.iter().map(start_agent).collect();
        let this = Self { agents, hosts };
        wait_until("all nodes to be up", || {
            let listing = this.hosts.shell("n0", "banyan nodes --json").run();
            listing.text().matches("\"up\"").count() == count
        });
        this
    }

    /// A command that runs `lines` on `n0`, with the library set up.
    pub fn shell(&self, library: Library, lines: &str) -> Command {
        self.hosts
            .shell("n0", &format!("{}; {lines}", library.setup()))
    }

    /// Kills every process on a host, as if it had lost power, and has the instance mark its node down.
    pub fn lose(&self, node: usize) {
        let network_of = |pid: u32| std::fs::read_link(format!("/proc/{pid}/ns/net")).ok();
        let holder = self.hosts.pid(&format!("n{node}"));
        let processes = self
            .hosts
            .sandbox
            .processes()
            .into_iter()
            .map(|(pid, _)| pid);
        let victims = Vec::from_iter(
            processes.filter(|&pid| pid != holder && network_of(pid) == network_of(holder)),
        );
        // All are stopped first, so that none can report the death of another.
        let pids = String::from_iter(victims.iter().map(|pid| format!(" {pid}")));
        self.hosts
            .sandbox
            .shell(&format!("kill -STOP{pids}; kill -KILL{pids}"));
        self.hosts
            .shell("n0", &format!("banyan node down n{node}"))
            .run()
            .ok();
    }
}

impl Drop for MpiHosts {
    fn drop(&mut self) {
        for agent in &mut self.agents {
            let _ = (agent.kill(), agent.wait());
        }
    }
}
