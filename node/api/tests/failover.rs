//! The client against scripted agents that die, fall silent and come back.

use std::path::Path;

use banyan_api::Client;
use banyan_api::client::{Error, Foreground, ForegroundEvent};
use banyan_api::message::{
    Await, Call, Change, FromClient, LogPosition, PROTOCOL, Page, Progress, Query, Reply, Request,
    Response, ToClient,
};
use banyan_api::stream::{Chunk, OutputChannel, Sink, StreamBody, StreamMessage, StreamSegment};
use banyan_api::view::TreeEdge;
use banyan_base::NodeId;
use banyan_sched::{AttemptId, JobId, Submission};
use banyan_store::Update;
use bytes::Bytes;
use futures_util::{SinkExt, StreamExt};
use tempfile::TempDir;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::mpsc;
use tokio_util::codec::{Framed, LengthDelimitedCodec};

const JOB: JobId = JobId(7);
const NODE: NodeId = NodeId(3);

/// The agent's end of one connection.
struct Agent(Framed<UnixStream, LengthDelimitedCodec>);

impl Agent {
    async fn accept(listener: &UnixListener, first: ToClient) -> Self {
        let mut agent = Self(Framed::new(
            listener.accept().await.unwrap().0,
            LengthDelimitedCodec::new(),
        ));
        agent.send(first).await;
        agent
    }

    async fn greet(listener: &UnixListener) -> Self {
        Self::accept(
            listener,
            ToClient::Greeting {
                protocol: PROTOCOL,
                node: "n0".into(),
            },
        )
        .await
    }

    async fn send(&mut self, message: ToClient) {
        let mut bytes = Vec::new();
        ciborium::into_writer(&message, &mut bytes).unwrap();
        self.0.send(Bytes::from(bytes)).await.unwrap();
    }

    async fn receive(&mut self) -> FromClient {
        ciborium::from_reader(&self.0.next().await.unwrap().unwrap()[..]).unwrap()
    }

    async fn call(&mut self) -> Call {
        match self.receive().await {
            FromClient::Call(call) => *call,
            other => panic!("{other:?} is not a call"),
        }
    }

    async fn stream(&mut self) -> StreamBody {
        match self.receive().await {
            FromClient::Stream(NODE, message) => message.body,
            other => panic!("{other:?} is not for the keeper"),
        }
    }

    async fn reply(&mut self, call: &Call, response: Response) {
        self.send(ToClient::Reply(Reply {
            id: call.id,
            position: LogPosition(42),
            version: banyan_sched::ClusterVersion::LATEST,
            result: Ok(response),
            tickets: Vec::new(),
        }))
        .await;
    }

    async fn answer(&mut self, response: Response) -> Request {
        let call = self.call().await;
        self.reply(&call, response).await;
        call.request
    }

    async fn print(&mut self, text: &'static str) {
        let chunks = vec![Chunk {
            task: 0,
            channel: OutputChannel::Stdout,
            bytes: text.into(),
        }];
        let body = StreamBody::Output(
            Sink::Client,
            StreamSegment {
                offset: 0,
                chunks,
                wanted: text.len() as u64,
                ..StreamSegment::default()
            },
        );
        self.send(ToClient::Stream(
            NODE,
            StreamMessage {
                attempt: AttemptId {
                    job: JOB,
                    number: 1,
                },
                body,
            },
        ))
        .await;
    }
}

fn listen(dir: &Path, name: &str) -> UnixListener {
    UnixListener::bind(dir.join(name)).unwrap()
}

/// A client of the sockets `a` and `b` in a new directory.
fn client() -> (TempDir, Client) {
    let dir = tempfile::tempdir_in("/tmp").unwrap();
    let client = Client::new(format!("{0}/a:{0}/b", dir.path().display()));
    (dir, client)
}

fn put() -> Request {
    Request::Change(Change::Store(Update::RemoveBatch("k".into())))
}

const POSITION: Request = Request::Query(Query::Position);

#[tokio::test]
async fn a_change_is_repeated_at_the_next_socket_as_the_same_call() {
    let (dir, mut client) = client();
    let (a, b) = (listen(dir.path(), "a"), listen(dir.path(), "b"));
    let agents = async {
        let mut first = Agent::greet(&a).await;
        assert!(matches!(
            first.answer(Response::Done).await,
            Request::Query(Query::Position)
        ));
        let original = first.call().await;
        drop(first);
        let mut second = Agent::greet(&b).await;
        let repeat = second.call().await;
        assert_eq!(
            (repeat.id, repeat.since, original.since),
            (original.id, LogPosition(42), LogPosition(42))
        );
        second.reply(&repeat, Response::Done).await;
    };
    assert_eq!(
        tokio::join!(client.call(put()), agents).0.unwrap(),
        Response::Done
    );
}

#[tokio::test]
async fn agents_that_are_silent_are_passed_over() {
    let (dir, mut client) = client();
    let (a, b) = (listen(dir.path(), "a"), listen(dir.path(), "b"));
    let agents = async {
        let mut frozen = Agent::greet(&b).await;
        frozen.call().await;
        // Discard the client's first connection to this socket, which got no greeting.
        a.accept().await.unwrap();
        Agent::greet(&a).await.answer(Response::Done).await;
    };
    assert_eq!(
        tokio::join!(client.call(POSITION), agents).0.unwrap(),
        Response::Done
    );
}

#[tokio::test]
async fn only_an_agent_that_was_there_is_waited_for() {
    let (dir, mut client) = client();
    assert!(matches!(
        client.call(POSITION).await,
        Err(Error::NoAgent { others: 1, .. })
    ));
    let a = listen(dir.path(), "a");
    let agents = async {
        Agent::greet(&a).await.call().await;
        drop(a);
        std::fs::remove_file(dir.path().join("a")).unwrap();
        // This sleep is the outage that the client must outlast. It does not wait for any event.
        tokio::time::sleep(std::time::Duration::from_millis(100)).await;
        Agent::greet(&listen(dir.path(), "a"))
            .await
            .answer(Response::Done)
            .await;
    };
    assert_eq!(
        tokio::join!(client.call(POSITION), agents).0.unwrap(),
        Response::Done
    );
}

#[tokio::test]
async fn an_agent_that_will_not_serve_is_an_error() {
    let (dir, mut client) = client();
    let a = listen(dir.path(), "a");
    let refusal = Agent::accept(&a, ToClient::Refusal("not yours".into()));
    assert_eq!(
        tokio::join!(client.call(POSITION), refusal)
            .0
            .unwrap_err()
            .to_string(),
        "not yours"
    );
    let newer = Agent::accept(
        &a,
        ToClient::Greeting {
            protocol: PROTOCOL + 1,
            node: "n0".into(),
        },
    );
    assert!(matches!(
        tokio::join!(client.call(POSITION), newer).0,
        Err(Error::Protocol { .. })
    ));
    let hang_up = async {
        loop {
            Agent::greet(&a).await.call().await;
        }
    };
    tokio::select! {
        result = client.call(POSITION) => assert!(matches!(result, Err(Error::HungUp))),
        () = hang_up => {}
    }
}

#[tokio::test]
async fn pages_are_joined_and_sorted() {
    let (dir, mut client) = client();
    let a = listen(dir.path(), "a");
    let edge = |name: &str| TreeEdge {
        name: name.into(),
        parent: None,
    };
    let agent = async {
        let mut agent = Agent::greet(&a).await;
        agent
            .answer(Response::Tree(Page {
                items: vec![edge("n10")],
                next: Some(5),
            }))
            .await;
        let request = agent
            .answer(Response::Tree(Page {
                items: vec![edge("n2")],
                next: None,
            }))
            .await;
        assert!(matches!(request, Request::Query(Query::Tree { from: 5 })));
    };
    assert_eq!(
        tokio::join!(client.tree(), agent).0.unwrap(),
        [edge("n2"), edge("n10")]
    );
}

#[tokio::test]
async fn a_foreground_job_resumes_its_streams_through_another_agent() {
    let (dir, client) = client();
    let (a, b) = (listen(dir.path(), "a"), listen(dir.path(), "b"));
    let (keyboard, input) = mpsc::channel(1);
    keyboard.send("typed".into()).await.unwrap();
    let typed = StreamBody::Input {
        offset: 0,
        bytes: "typed".into(),
        end: false,
    };
    let agents = async {
        let mut first = Agent::greet(&a).await;
        first.answer(Response::Done).await;
        let submit = first.call().await;
        first.print("early").await;
        first
            .reply(
                &submit,
                Response::Submitted {
                    id: JOB,
                    nodes: String::new(),
                    skipped: String::new(),
                },
            )
            .await;
        let attach = first.call().await;
        assert!(matches!(
            attach.request,
            Request::Await(Await::Attach {
                job: JOB,
                serial: 0
            })
        ));
        assert!(
            matches!(first.stream().await, StreamBody::Receipt(_, receipt) if receipt.written == 5)
        );
        first
            .send(ToClient::Progress(
                attach.id,
                Progress::Started {
                    readers: vec![NODE],
                    nodelist: String::new(),
                },
            ))
            .await;
        assert_eq!(first.stream().await, typed);
        drop(first);

        let mut second = Agent::greet(&b).await;
        let attach = second.call().await;
        assert!(matches!(
            attach.request,
            Request::Await(Await::Attach {
                job: JOB,
                serial: 1
            })
        ));
        assert_eq!(second.stream().await, typed);
        second.print("early").await;
        second.reply(&attach, Response::Ended(Box::default())).await;
        second
    };
    let user = async {
        let mut job = Foreground::submit(client, Submission::default(), input).unwrap();
        assert!(matches!(
            job.next_event().await,
            Ok(ForegroundEvent::Submitted { id: JOB, .. })
        ));
        let Ok(ForegroundEvent::Output(delivery)) = job.next_event().await else {
            panic!("no output")
        };
        assert_eq!(delivery.chunks[0].bytes, "early");
        job.written(delivery.node, delivery.end);
        assert!(matches!(
            job.next_event().await,
            Ok(ForegroundEvent::Started)
        ));
        assert!(matches!(
            job.next_event().await,
            Ok(ForegroundEvent::Ended(_))
        ));
    };
    tokio::join!(user, agents);
}
