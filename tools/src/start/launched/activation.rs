//! Starts a subinstance when it is first used, so that a script without steps needs no agents.
//!
//! The command's socket is a listener of the first node's supervisor. The first connection starts that node's
//! agent, and a datagram to each other node's UDP port starts the others. Once all nodes are up, the socket
//! is replaced by a link to the agent's, and the connections that have waited are passed through.

use std::io;
use std::net::UdpSocket;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::time::Duration;

use tokio::io::copy_bidirectional;
use tokio::net::{UnixListener, UnixStream};

use crate::failure::{Context, Outcome};
use crate::start::InstanceDirectory;

/// The pause before the datagrams are repeated. It doubles each time, up to [`MAX_WAKE_INTERVAL`].
const MIN_WAKE_INTERVAL: Duration = Duration::from_millis(200);
const MAX_WAKE_INTERVAL: Duration = Duration::from_secs(2);

/// The command's socket, while the subinstance is not up. Only the job's user and root can reach it, as the
/// directory is private.
pub struct WaitingSocket {
    listener: UnixListener,
    first_client: Option<UnixStream>,
}

impl WaitingSocket {
    /// Listens on the command's socket.
    pub fn bind(directory: &InstanceDirectory) -> Outcome<Self> {
        let path = directory.command_socket();
        Ok(Self {
            listener: UnixListener::bind(&path).cannot(format!("listen on {}", path.display()))?,
            first_client: None,
        })
    }

    /// Waits until a client connects.
    pub async fn await_client(&mut self) -> Outcome {
        let (client, _) = self.listener.accept().await.cannot("accept a client")?;
        self.first_client = Some(client);
        Ok(())
    }

    /// Connects the clients that have been waiting to the agent at `agent_socket`, in the background.
    pub fn pass_through(mut self, agent_socket: PathBuf) {
        let pass = |mut client: UnixStream, agent_socket: PathBuf| async move {
            copy_bidirectional(&mut client, &mut UnixStream::connect(agent_socket).await?).await
        };
        tokio::spawn(async move {
            let mut next = self.first_client.take();
            loop {
                next.map(|client| tokio::spawn(pass(client, agent_socket.clone())));
                match self.listener.accept().await {
                    Ok((client, _)) => next = Some(client),
                    // Closing the listener makes the remaining clients fail, rather than wait.
                    Err(_) => return,
                }
            }
        });
    }
}

/// Makes the command's socket a link to the agent's, in one step.
pub fn open_command_socket(directory: &InstanceDirectory) -> Outcome {
    let path = directory.command_socket();
    let link = path.with_extension("new");
    let linked = symlink(directory.socket(0), &link).and_then(|()| std::fs::rename(&link, &path));
    linked.cannot(format!("create {}", path.display()))
}

/// Waits until a datagram arrives on the agent's socket, and leaves it there. It is either from
/// [`wake_nodes`], or from an agent that has started already.
pub async fn await_datagram(socket: &UdpSocket) -> Outcome {
    let wait = async {
        socket.set_nonblocking(true)?;
        let socket = tokio::net::UdpSocket::from_std(socket.try_clone()?)?;
        socket.peek_sender().await.map(drop)
    };
    let waited: io::Result<()> = wait.await;
    waited.cannot("wait on the agent's UDP port")
}

/// Sends a datagram to each of `addresses`, again and again. An agent ignores it.
pub async fn wake_nodes<T>(socket: UdpSocket, addresses: &[&str]) -> T {
    let mut interval = MIN_WAKE_INTERVAL;
    loop {
        for address in addresses {
            // A datagram that cannot be sent is like one that is lost.
            let _ = socket.send_to(&[0], address);
        }
        tokio::time::sleep(interval).await;
        interval = (interval * 2).min(MAX_WAKE_INTERVAL);
    }
}
