//! Tests of one agent's connections, against a peer that the test plays.

use super::*;

const ME: PeerId = PeerId([1; 32]);
const PEER: Contact = Contact {
    peer: PeerId([2; 32]),
    boot: 1,
    address: SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 2),
};

#[derive(Serialize, Deserialize)]
struct Question;

impl WireMessage for Question {
    fn channel(&self) -> Channel {
        Channel::Control
    }

    fn expects_answer(&self) -> bool {
        true
    }
}

fn greeting() -> Greeting {
    Greeting {
        protocols: PROTOCOL_VERSIONS,
        name: "n2".into(),
        boot: 1,
        instance: Some(InstanceId(7)),
        generation: Generation::default(),
        recovery_source: None,
        abandoned: None,
        nonce: None,
        node: None,
    }
}

struct Agent {
    peers: Peers<Question>,
    now: Instant,
}

impl Agent {
    fn new() -> Self {
        let peers = Peers::new(
            Instant::now(),
            ME,
            (Ipv4Addr::LOCALHOST, 1).into(),
            greeting(),
        );
        Self {
            peers,
            now: Instant::now(),
        }
    }

    fn receive(&mut self, id: ConnectionId, bytes: Bytes) {
        self.peers.handle_event(
            self.now,
            net::Event::Frame(id, bytes),
            &MemberList::default(),
        );
    }

    fn connect(&mut self, connection: ConnectionId, greeting: Greeting) {
        let connected = net::Event::Connected {
            connection,
            peer: PEER.peer,
            address: PEER.address,
        };
        self.peers
            .handle_event(self.now, connected, &MemberList::default());
        self.receive(
            connection,
            Hello {
                greeting,
                observed_address: self.peers.listen,
                duplicate: None,
                age: None,
            }
            .encode(),
        );
    }

    fn receives_on(&mut self, id: ConnectionId) -> bool {
        self.receive(id, cbor::encode(&Frame::Message(Question)));
        self.peers
            .take_events()
            .into_iter()
            .any(|event| matches!(event, Event::Message(PEER, _)))
    }

    fn commands(&mut self) -> Vec<Command> {
        std::iter::from_fn(|| self.peers.poll_command()).collect()
    }

    fn ask(&mut self) -> Vec<Command> {
        self.commands();
        self.peers.send(self.now, PEER, &Question);
        self.commands()
    }
}

#[test]
fn only_an_agent_of_this_instance_generation_and_protocol_is_heard() {
    let recovered = Generation {
        count: 1,
        tiebreak: 0,
    };
    let cases = [
        (greeting(), true),
        (
            Greeting {
                instance: None,
                ..greeting()
            },
            true,
        ),
        (
            Greeting {
                protocols: (PROTOCOL_VERSIONS.1, PROTOCOL_VERSIONS.1 + 1),
                ..greeting()
            },
            true,
        ),
        (
            Greeting {
                protocols: (PROTOCOL_VERSIONS.1 + 1, PROTOCOL_VERSIONS.1 + 2),
                ..greeting()
            },
            false,
        ),
        (
            Greeting {
                instance: Some(InstanceId(8)),
                ..greeting()
            },
            false,
        ),
        (
            Greeting {
                generation: recovered,
                ..greeting()
            },
            false,
        ),
    ];
    for (theirs, is_heard) in cases {
        let mut agent = Agent::new();
        agent.connect(ConnectionId::Incoming(1), theirs.clone());
        assert_eq!(
            agent.receives_on(ConnectionId::Incoming(1)),
            is_heard,
            "{theirs:?}"
        );
    }
}

#[test]
fn an_incompatible_agent_is_refused_with_its_name_and_both_versions() {
    let ours = Greeting {
        protocols: (1, 2),
        ..greeting()
    };
    assert_eq!(
        ours.incompatibility_with(&Greeting {
            protocols: (3, 4),
            ..greeting()
        })
        .unwrap(),
        "\"n2\" speaks versions 3 to 4 of the protocol, and this agent 1 to 2"
    );
}

#[test]
fn a_malformed_frame_closes_only_its_connection() {
    let (mut agent, sound, broken) = (
        Agent::new(),
        ConnectionId::Incoming(1),
        ConnectionId::Incoming(2),
    );
    agent.connect(sound, greeting());
    agent.connect(broken, greeting());
    agent.commands();
    agent.receive(broken, "nonsense".into());
    assert!(matches!(agent.commands()[..], [Command::Close(id)] if id == broken));
    assert_eq!(
        (agent.receives_on(sound), agent.receives_on(broken)),
        (true, false)
    );
}

#[test]
fn a_silent_peer_is_dialled_afresh_each_second_and_the_new_connection_is_used() {
    let mut agent = Agent::new();
    agent.connect(ConnectionId::Incoming(1), greeting());
    assert!(matches!(agent.ask()[..], [Command::Send(..)]));
    agent.now += REDIAL_AFTER;
    let [Command::Send(..), Command::Dial(fresh, _)] = agent.ask()[..] else {
        panic!("no dial")
    };
    assert!(matches!(agent.ask()[..], [Command::Send(..)]));
    agent.connect(fresh, greeting());
    assert!(matches!(agent.ask()[..], [Command::Send(id, ..)] if id == fresh));
}

#[test]
fn an_unused_connection_closes() {
    let mut agent = Agent::new();
    agent.connect(ConnectionId::Incoming(1), greeting());
    agent.peers.handle_tick(agent.now + IDLE_TIMEOUT / 2);
    assert_eq!(agent.peers.connection_count(), 1);
    agent.peers.handle_tick(agent.now + IDLE_TIMEOUT);
    assert_eq!(agent.peers.connection_count(), 0);
    assert!(matches!(agent.commands().last(), Some(Command::Close(_))));
}
