//! The [MPI helper](banyan_pmi::helper): takes its keeper's calls, and carries each out as a client of the instance.

mod names;
mod room;
mod spawn;

use std::os::unix::net::UnixStream;
use std::rc::Rc;

use banyan_base::cbor;
use banyan_pmi::helper::{Answer, Call, ToHelper};
use nix::sys::signal::Signal;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::OwnedReadHalf;
use tokio::sync::mpsc;
use tokio::task::{JoinSet, LocalSet};

use self::names::Names;
use crate::failure::{Context, Failure, Outcome};
use crate::instances::Instances;
use crate::run::signals::Signals;
use crate::runtime::block_on;
use crate::{console, sys};

/// Sends the answer to one call.
#[derive(Clone)]
struct Answerer {
    id: u64,
    frames: mpsc::UnboundedSender<Vec<u8>>,
}

impl Answerer {
    fn send(&self, answer: Answer) {
        let _ = self.frames.send(cbor::encode_frame(&(self.id, answer)));
    }

    /// Tells the user why the rank's `call` fails, and then the rank.
    fn refuse(&self, call: &str, failure: Failure) {
        console::warn(&format!(
            "{call} fails: {}",
            failure.message.unwrap_or_default()
        ));
        self.send(Answer::Failed);
    }
}

/// Serves the keeper until the node's tasks and all that they have spawned have ended. If a spawned job fails, so does
/// the helper, with that job's status.
pub fn run(family: String) -> Outcome {
    let fd = std::env::var("PMI_FD").ok().and_then(|fd| fd.parse().ok());
    let fd = fd.ok_or_else(|| Failure::usage("this command is for keepers"))?;
    let socket = UnixStream::from(sys::take_inherited_fd(fd).cannot("use PMI_FD")?);
    socket.set_nonblocking(true)?;
    let instances = Instances::new(None);
    // Messages name the spawned jobs as their instance does.
    block_on(
        LocalSet::new()
            .run_until(instances.in_default(async |_| serve(socket, family.into()).await)),
    )
}

async fn serve(socket: UnixStream, family: Rc<str>) -> Outcome {
    let (reader, mut writer) = tokio::net::UnixStream::from_std(socket)?.into_split();
    let (frames, mut unsent) = mpsc::unbounded_channel::<Vec<u8>>();
    tokio::spawn(async move {
        while let Some(frame) = unsent.recv().await {
            let _ = writer.write_all(&frame).await;
        }
    });
    let (sender, mut messages) = mpsc::unbounded_channel();
    tokio::spawn(read_messages(reader, sender));

    // The signals of the job reach the helper too, and each spawned job's client passes them on.
    let (mut signals, mut is_stopped) = (Signals::catch(false)?, false);
    outlive_other_signals();
    let names = Rc::new(Names::of_own_job()?);
    let (mut name_calls, mut spawned) = (JoinSet::new(), JoinSet::new());
    let mut outcome = loop {
        tokio::select! {
            caught = signals.next() => is_stopped |= caught.signal == Signal::SIGTERM,
            Some(_) = name_calls.join_next() => {}
            Some(ended) = spawned.join_next() => if let Ok(Err(failure)) = ended {
                break Err(failure);
            },
            message = messages.recv() => {
                let Some(ToHelper::Call(id, call)) = message else {
                    break Ok(());
                };
                let answerer = Answerer { id, frames: frames.clone() };
                match cbor::decode(&call) {
                    Err(error) => answerer.refuse("a call", Failure::new(error.to_string())),
                    Ok(Call::Spawn { programs, values }) => {
                        _ = spawned.spawn_local(spawn::run(family.clone(), programs, values, answerer))
                    }
                    Ok(call) => _ = name_calls.spawn_local(serve_name(names.clone(), call, answerer)),
                }
            }
        }
    };
    name_calls.shutdown().await;
    if outcome.is_ok() && !is_stopped {
        tokio::select! {
            () = names.await_readers() => {}
            _ = signals.next() => {}
        }
    }
    names.remove_all().await;
    while outcome.is_ok()
        && let Some(ended) = spawned.join_next().await
    {
        outcome = ended.unwrap_or(Ok(()));
    }
    outcome
}

/// The ranks may handle any signal, and then the job must go on. A handler stays when its stream is dropped.
fn outlive_other_signals() {
    for number in (1..=nix::libc::SIGRTMAX()).filter(|&number| number != nix::libc::SIGBUS) {
        // This fails for the signals that cannot be caught, or that report a fault.
        let _ = tokio::signal::unix::signal(number.into());
    }
}

async fn read_messages(
    mut keeper: OwnedReadHalf,
    messages: mpsc::UnboundedSender<ToHelper>,
) -> Option<()> {
    loop {
        let mut frame = vec![0; keeper.read_u32().await.ok()? as usize];
        keeper.read_exact(&mut frame).await.ok()?;
        messages.send(cbor::decode(&frame).ok()?).ok()?;
    }
}

async fn serve_name(names: Rc<Names>, call: Call, answerer: Answerer) {
    let (what, outcome) = match call {
        Call::Publish {
            name,
            value,
            is_read_once,
        } => (
            "publishing a name",
            names.publish(&name, value, is_read_once).await,
        ),
        Call::Lookup(name, wait) => ("looking a name up", names.look_up(&name, wait).await),
        Call::Unpublish(name) => ("removing a name", names.unpublish(&name).await),
        Call::Spawn { .. } => return,
    };
    match outcome {
        Ok(answer) => answerer.send(answer),
        Err(failure) => answerer.refuse(what, failure),
    }
}
