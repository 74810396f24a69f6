//! `--mpi torch`: before each task starts, rank 0 chooses a free port and tells the others of it through PMI.

use std::error::Error;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use banyan_api::Client;
use tokio::net::TcpSocket;

use super::child::PMI_FD;
use super::syscalls;

const KEY: &str = "torch-master";

/// The variables of `torch.distributed`. This waits for all tasks of the job.
pub fn agree_on_variables() -> Result<[(&'static str, String); 6], Box<dyn Error>> {
    let own = |name| std::env::var(name);
    let mut pmi = banyan_pmi::Client::new(syscalls::duplicate_socket(PMI_FD)?)?;
    if own("BANYAN_RANK")? == "0" {
        let address = own_address()?;
        pmi.put(
            KEY,
            &SocketAddr::new(address, reserve_port(address)?).to_string(),
        )?;
    }
    pmi.barrier()?;
    let master: SocketAddr = pmi.get(KEY)?.parse()?;
    pmi.finalize()?;
    Ok([
        ("MASTER_ADDR", master.ip().to_string()),
        ("MASTER_PORT", master.port().to_string()),
        ("RANK", own("BANYAN_RANK")?),
        ("WORLD_SIZE", own("BANYAN_SIZE")?),
        ("LOCAL_RANK", own("BANYAN_LOCAL_RANK")?),
        ("LOCAL_WORLD_SIZE", own("BANYAN_LOCAL_SIZE")?),
    ])
}

/// The address at which the other agents reach this node.
fn own_address() -> Result<IpAddr, Box<dyn Error>> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let nodes = runtime.block_on(async { Client::from_env().nodes().await })?;
    // A job from a parent instance knows the node by a name with a prefix.
    let name = std::env::var("BANYAN_NODE")?;
    let own = nodes
        .iter()
        .find(|node| Some(&*node.name) == name.rsplit('/').next());
    let address: SocketAddr = own
        .ok_or("the instance does not list this node")?
        .address
        .parse()?;
    Ok(address.ip().to_canonical())
}

/// Binds a free port, and leaves the socket open for the task to inherit. So the kernel gives the port to no one else,
/// but a server that names it can still listen there.
fn reserve_port(address: IpAddr) -> io::Result<u16> {
    let (socket, any) = match address {
        IpAddr::V4(_) => (TcpSocket::new_v4()?, IpAddr::from(Ipv4Addr::UNSPECIFIED)),
        IpAddr::V6(_) => (TcpSocket::new_v6()?, Ipv6Addr::UNSPECIFIED.into()),
    };
    socket.bind(SocketAddr::new(any, 0))?;
    socket.set_reuseaddr(true)?;
    // Unlike the original, a duplicate stays open across `exec`.
    std::mem::forget(nix::unistd::dup(&socket)?);
    Ok(socket.local_addr()?.port())
}
