//! `--in`: reaching a job's subinstance from any node of the enclosing instance.
//!
//! The client connects to a *tunnel*: a socket that its own process serves. For each connection, the tunnel
//! starts a relay, which is an exec on the job's first node. The relay copies its input and output to and
//! from the socket of the subinstance's agent. So the client does not need the subinstance's key.

use std::ffi::OsStr;
use std::fs::{File, Permissions};
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::os::unix::net;
use std::path::PathBuf;
use std::time::Duration;

use banyan_api::Client;
use banyan_api::client::{Error, Foreground, ForegroundEvent};
use banyan_api::message::ErrorKind;
use banyan_api::stream::OutputChannel;
use banyan_sched::{JobId, JobKind, JobPath, JobState, Role, Submission, hostlist};
use bytes::Bytes;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::console;
use crate::failure::{Context, Failure, Outcome};
use crate::start::InstanceDirectory;

/// The limit on what [`ask_relay`] returns, which has about 200 bytes for each of a job's nodes.
const MAX_ANSWER_BYTES: usize = 64 << 20;
const READ_BYTES: usize = 64 << 10;
/// The relay tries [`MAX_TRIES`] times to connect to the subinstance's agent, with this pause between tries.
/// If all fail, the client starts a new relay, for as long as the job runs.
const RETRY_PAUSE: Duration = Duration::from_millis(20);
const MAX_TRIES: u32 = 50;

/// Opens a tunnel for each job of `path` after the first `depth`, starting from the instance whose agents are
/// at `sockets`. Then runs `command` with the socket that leads to the innermost instance. It stops early if
/// a tunnel fails for good, as when its job ends.
pub async fn run_inside<T>(
    sockets: &OsStr,
    path: &JobPath,
    depth: usize,
    command: impl AsyncFnOnce(&OsStr) -> Outcome<T>,
) -> Outcome<T> {
    let mut tunnels = JoinSet::new();
    let mut socket = PathBuf::from(sockets);
    // These descriptors keep the unlinked sockets reachable under `/proc/self/fd`.
    let mut handles = Vec::new();
    for job in (depth + 1..=path.jobs().len()).map(|length| path.truncated(length)) {
        let relay = relay_submission(Client::new(&socket), &job).await?;
        let (listener, handle) = listen_unlinked().cannot("make a socket in /tmp")?;
        tunnels.spawn(serve(listener, socket, job, relay));
        socket = format!("/proc/self/fd/{}", handle.as_raw_fd()).into();
        handles.push(handle);
    }
    tokio::select! {
        outcome = command(socket.as_os_str()) => outcome,
        Some(Ok(failure)) = tunnels.join_next() => Err(failure),
    }
}

/// Listens on a socket and unlinks it, so that no other process finds it and a crash leaves no file behind.
/// It stays reachable through the returned descriptor.
fn listen_unlinked() -> io::Result<(UnixListener, File)> {
    let directory = tempfile::Builder::new()
        .permissions(Permissions::from_mode(0o700))
        .tempdir_in("/tmp")?;
    let path = directory.path().join("socket");
    let listener = UnixListener::bind(&path)?;
    let mut options = File::options();
    options.read(true).custom_flags(libc::O_PATH);
    Ok((listener, options.open(path)?))
}

/// Builds the exec that runs [`relay`] on the job's first node. Fails unless the job is a running
/// subinstance.
async fn relay_submission(mut client: Client, name: &JobPath) -> Outcome<Submission> {
    let selector = name
        .jobs()
        .last()
        .ok_or_else(|| Failure::new("no job is named"))?;
    let job = client.job(*selector).await?;
    if job.spec.process.role != Role::Subinstance {
        return Err(Failure::new(format!(
            "job {name} has no instance inside, as only those of `batch` and `alloc` do"
        )));
    } else if job.info.state != JobState::Running {
        return Err(Failure::new(format!(
            "job {name} is {}, and only a running job has steps to start or to reach; `banyan show {name}` lists those that it has had",
            console::json_name(job.info.state)
        )));
    }
    let first_node = job.info.nodelist.split(',').next().unwrap_or_default();
    if let Some((child, _)) = first_node.split_once('/') {
        return Err(Failure::new(format!(
            "job {name} runs in the child {child}; use --in there, with the id that `banyan jobs` shows there"
        )));
    }
    let mut relay: Submission = Submission::default();
    relay.spec.kind = JobKind::Exec;
    relay.spec.request.hosts = hostlist::expand(&job.info.nodelist)?.into_iter().next();
    relay.spec.process.role = Role::Relay(job.info.id);
    relay.spec.process.command = vec![name.to_string().into()];
    relay.spec.process.directory = "/".into();
    Ok(relay)
}

/// Runs a relay for `job` with the command `request` and no input, and returns what it has printed.
pub async fn ask_relay(socket: &OsStr, job: JobId, request: &str) -> Outcome<Vec<u8>> {
    let mut relay = relay_submission(Client::new(socket), &JobPath::ROOT.join(job.into())).await?;
    relay.spec.process.command = vec![request.into()];
    let mut exec = Foreground::submit(Client::new(socket), relay, mpsc::channel(1).1)?;
    let mut output = Vec::new();
    while output.len() <= MAX_ANSWER_BYTES {
        match exec.next_event().await? {
            ForegroundEvent::Output(delivery) => {
                let printed = delivery
                    .chunks
                    .iter()
                    .filter(|chunk| chunk.channel == OutputChannel::Stdout);
                printed.for_each(|chunk| output.extend_from_slice(&chunk.bytes));
                exec.written(delivery.node, delivery.end);
            }
            ForegroundEvent::Ended(ended)
                if ended
                    .worst
                    .as_ref()
                    .is_none_or(|job| job.exit_status() == 0) =>
            {
                return Ok(output);
            }
            ForegroundEvent::Ended(_) => break,
            _ => {}
        }
    }
    Err(Failure::new(format!(
        "the first node of job {job} has given no answer"
    )))
}

/// Serves one tunnel. The client uses one connection at a time, and makes another if it breaks. After each
/// connection the job is looked up again, and the tunnel fails if the job no longer runs.
async fn serve(
    listener: UnixListener,
    outer: PathBuf,
    job: JobPath,
    mut relay: Submission,
) -> Failure {
    let (sender, mut ends) = mpsc::channel::<Result<(), Error>>(1);
    loop {
        tokio::select! {
            accepted = listener.accept() => {
                let stream = match accepted.cannot(format!("open a tunnel into job {job}")) {
                    Ok((stream, _)) => stream,
                    Err(failure) => return failure,
                };
                let (forwarding, sender) = (forward(stream, Client::new(&outer), relay.clone()), sender.clone());
                tokio::spawn(async move { sender.send(forwarding.await).await });
            }
            Some(end) = ends.recv() => {
                if let Err(error) = end && error.kind() == Some(ErrorKind::Denied) {
                    return error.into();
                }
                match relay_submission(Client::new(&outer), &job).await {
                    Ok(submission) => relay = submission,
                    Err(failure) => return failure,
                }
            }
        }
    }
}

/// Runs the exec `relay`, and copies bytes between it and `stream` until either side closes.
async fn forward(mut stream: UnixStream, client: Client, relay: Submission) -> Result<(), Error> {
    let ((mut from_client, mut to_client), (input, receiver)) = (stream.split(), mpsc::channel(1));
    let mut exec = Foreground::submit(client, relay, receiver)?;
    let send = async {
        let mut buffer = vec![0; READ_BYTES];
        while let Ok(count @ 1..) = from_client.read(&mut buffer).await {
            let bytes = Bytes::copy_from_slice(&buffer[..count]);
            if input.send(bytes).await.is_err() {
                break;
            }
        }
    };
    let receive = async {
        loop {
            match exec.next_event().await? {
                ForegroundEvent::Output(delivery) => {
                    for chunk in &delivery.chunks {
                        let is_stdout = chunk.channel == OutputChannel::Stdout;
                        if is_stdout && to_client.write_all(&chunk.bytes).await.is_err() {
                            return Ok(());
                        }
                    }
                    exec.written(delivery.node, delivery.end);
                }
                ForegroundEvent::Ended(_) => return Ok(()),
                _ => {}
            }
        }
    };
    tokio::select! {
        () = send => Ok(()),
        outcome = receive => outcome,
    }
}

/// The far end of a tunnel: copies standard input and output to and from the agent of the subinstance in
/// `directory`. That agent may not be listening yet.
pub fn relay(directory: PathBuf) -> Outcome {
    let socket = InstanceDirectory::from_keeper(directory).command_socket();
    let connect = |tries| {
        std::thread::sleep(RETRY_PAUSE * u32::from(tries > 0));
        net::UnixStream::connect(&socket).ok()
    };
    let agent = (0..MAX_TRIES)
        .find_map(connect)
        .ok_or_else(|| Failure::new("no agent listens"))?;
    let mut to_agent = agent.try_clone()?;
    std::thread::Builder::new().spawn(move || {
        let _ = copy_without_splice(&mut io::stdin(), &mut to_agent);
        to_agent.shutdown(Shutdown::Both)
    })?;
    // Bypass `io::stdout`, whose buffer waits for the ends of lines.
    let mut output = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    Ok(copy_without_splice(&mut &agent, &mut output)?)
}

/// Copies through trait objects, so that `io::copy` does not use `splice`, which keeps the pipe locked while
/// it waits.
fn copy_without_splice(from: &mut dyn Read, to: &mut dyn Write) -> io::Result<()> {
    io::copy(from, to).map(drop)
}
