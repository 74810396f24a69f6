//! Tests of a session on a single node, with tasks that the test plays.
use banyan_sched::{Distribution, RankMap};

use super::*;
use crate::helper::{Answer, Call, MAX_CALL_BYTES, ToHelper};
use crate::pmix::{FromHost, PIECE_BYTES, Request};

const INIT: &str = "cmd=init pmi_version=1 pmi_subversion=1\n";
const BARRIER: &str = "cmd=barrier_in\n";

/// A job of one node.
struct Node {
    now: Instant,
    session: PmiSession,
    unread: BTreeMap<u32, String>,
    failure: Option<MpiFailure>,
    to_helper: Vec<ToHelper>,
    /// The outputs for which no other field is meant.
    others: Vec<Output>,
}

impl Node {
    fn new(tasks: u32) -> Self {
        let rank_map = RankMap {
            tasks: vec![tasks],
            distribution: Distribution::Block,
        };
        let job = MpiJob::new("j".into(), rank_map, "n0".into(), 0);
        Self {
            now: Instant::now(),
            session: PmiSession::new(job),
            unread: BTreeMap::new(),
            failure: None,
            to_helper: Vec::new(),
            others: Vec::new(),
        }
    }

    /// Sends `text`, and gives what the rank can then read.
    fn send(&mut self, rank: u32, text: &str) -> String {
        self.session.handle_pmi(self.now, rank, text.as_bytes());
        self.drain_outputs();
        self.unread.remove(&rank).unwrap_or_default()
    }

    fn send_v2(&mut self, rank: u32, text: &str) -> String {
        let answer = self.send(rank, &format!("{:<6}{text}", text.len()));
        answer.get(6..).unwrap_or_default().into()
    }

    fn send_from_host(&mut self, message: FromHost) {
        self.session.handle_pmix(self.now, message);
        self.drain_outputs();
    }

    fn exit(&mut self, rank: u32, exit: Exit) {
        self.session.handle_exited(self.now, rank, exit);
        self.drain_outputs();
    }

    fn drain_outputs(&mut self) {
        while let Some(output) = self.session.poll_output(self.now) {
            match output {
                Output::Pmi(HELPER_RANK, frame) => {
                    self.to_helper.push(cbor::decode(&frame[4..]).unwrap())
                }
                Output::Pmi(rank, bytes) => {
                    *self.unread.entry(rank).or_default() += str::from_utf8(&bytes).unwrap()
                }
                Output::Fail(failure) => assert_eq!(self.failure.replace(failure), None),
                other => self.others.push(other),
            }
        }
    }

    #[track_caller]
    fn assert_failed(&self, exit: Exit, words: &str) {
        let failure = self.failure.as_ref().expect("the job has failed");
        assert!(failure.message.contains(words), "{}", failure.message);
        assert_eq!(failure.exit, Some(exit));
    }
}

#[test]
fn values_appear_at_the_barrier_and_commands_behind_it_wait() {
    let mut node = Node::new(2);
    let get = "cmd=get kvsname=j key=k\n";
    node.send(0, "cmd=put kvsname=j key=k value=two words\n");
    assert!(node.send(1, get).contains("rc=-1"));
    assert_eq!(node.send(1, &[BARRIER, get].concat()), "");
    assert_eq!(node.send(0, BARRIER), "cmd=barrier_out rc=0\n");
    let answers = "cmd=barrier_out rc=0\ncmd=get_result rc=0 value=two words\n";
    assert_eq!(node.send(1, ""), answers);
}

#[test]
fn what_is_not_offered_gets_an_error_and_no_silence() {
    let mut node = Node::new(1);
    let long = format!("cmd=put key=k value={}\n", "v".repeat(1025));
    for command in [&long, "cmd=init pmi_version=3\n"] {
        assert!(node.send(0, command).contains(" rc=-1"), "{command}");
    }
    assert_eq!(node.failure, None);
}

#[test]
fn a_node_attribute_is_awaited_and_the_ring_joins_neighbours() {
    let mut node = Node::new(3);
    (0..3).for_each(|rank| _ = node.send(rank, "cmd=init pmi_version=2 pmi_subversion=0\n"));
    assert_eq!(node.send_v2(1, "cmd=info-getnodeattr;key=k;wait=TRUE;"), "");
    node.send_v2(0, "cmd=info-putnodeattr;key=k;value=a;;b;");
    assert!(node.send(1, "").ends_with("found=TRUE;value=a;;b;"));
    let ring = |rank| format!("cmd=ring;ring-count=1;ring-left=l{rank};ring-right=r{rank};");
    let answers = [0, 1, 2].map(|rank| node.send_v2(rank, &ring(rank)));
    assert!(answers[2].ends_with("ring-count=2;ring-left=r1;ring-right=l0;"));
}

#[test]
fn a_node_with_the_most_attributes_can_still_change_one() {
    let mut node = Node::new(1);
    node.send(0, "cmd=init pmi_version=2 pmi_subversion=0\n");
    let mut is_stored = |key: u32| {
        let command = format!("cmd=info-putnodeattr;key={key};value=v;");
        node.send_v2(0, &command).contains("rc=0;")
    };
    assert!((0..65_536).all(&mut is_stored));
    assert_eq!([65_536, 0].map(is_stored), [false, true]);
}

#[test]
fn an_abort_gives_its_code_whatever_the_rank_does_next() {
    for (code, status) in [(7, 7), (-1, 255), (256, 1), (0, 0)] {
        let mut node = Node::new(2);
        node.send(1, &format!("{INIT}cmd=abort exitcode={code}\n"));
        node.exit(1, Exit::Signal(6));
        node.assert_failed(Exit::Code(status), "rank 1 called MPI_Abort");
    }
}

#[test]
fn only_a_rank_between_init_and_finalize_ends_the_job_by_crashing() {
    let mut node = Node::new(3);
    node.exit(0, Exit::Code(3));
    node.send(1, &[INIT, "cmd=finalize\n"].concat());
    node.exit(1, Exit::Code(3));
    node.send(2, INIT);
    assert_eq!(node.failure, None);
    node.exit(2, Exit::Signal(11));
    node.assert_failed(Exit::Signal(11), "rank 2 was killed by signal 11");
}

#[test]
fn a_rank_that_has_exited_fails_whoever_comes_to_wait_for_it() {
    let attribute = "cmd=init pmi_version=2\n37    cmd=info-getnodeattr;key=k;wait=TRUE;";
    for wait in [BARRIER, attribute] {
        let mut node = Node::new(2);
        node.exit(1, Exit::Code(0));
        node.send(0, wait);
        node.assert_failed(FAILED, "rank 1 exited with status 0 while others wait");
    }
}

#[test]
fn a_job_does_not_long_outlive_a_rank_that_skipped_finalize() {
    let mut node = Node::new(2);
    node.send(0, INIT);
    node.exit(0, Exit::Code(0));
    assert_eq!(node.failure, None);
    node.session.handle_timeout(node.now + UNFINALIZED_TIMEOUT);
    node.drain_outputs();
    node.assert_failed(FAILED, "rank 0 exited with status 0 without MPI_Finalize");
}

#[test]
fn a_malformed_or_endless_command_fails_the_job_and_is_quoted_as_text() {
    let flood = [BARRIER, &"cmd=get_appnum\n".repeat(100_000)].concat();
    let cases: [(&[&str], _); 4] = [
        (&["hello \x1b[2J\n"], r#"command "hello \x1b[2J""#),
        (&["cmd=get\n"], r#"command "cmd=get""#),
        (&[&"x".repeat(70_000)], "more than 65536 bytes"),
        (&[&flood, "\n"], "without waiting"),
    ];
    for (writes, words) in cases {
        let mut node = Node::new(2);
        writes.iter().for_each(|text| _ = node.send(0, text));
        node.assert_failed(FAILED, words);
    }
}

#[test]
fn a_spawn_of_two_programs_is_one_call_and_the_helper_outlasts_the_tasks() {
    let mut node = Node::new(1);
    let spawn = |part| {
        format!(
            "mcmd=spawn\nnprocs={part}\nexecname=p{part}\ntotspawns=2\nspawnssofar={part}\narg1=a b\narg2=\nargcnt=2\n\
             preput_num=1\npreput_key_0=k\npreput_val_0=v\ninfo_num=1\ninfo_key_0=wdir\ninfo_val_0=/w\nendcmd\n"
        )
    };
    assert_eq!(node.send(0, &(spawn(1) + &spawn(2))), "");
    assert_eq!(node.others, [Output::StartHelper]);
    let [ToHelper::Call(id, call)] = &node.to_helper[..] else {
        panic!("{:?}", node.to_helper);
    };
    let Ok(Call::Spawn { programs, values }) = cbor::decode(call) else {
        panic!("{call:?}");
    };
    assert_eq!(values, [("k".into(), "v".into())]);
    assert_eq!((programs[0].tasks, programs[1].tasks), (1, 2));
    assert_eq!(programs[1].command, ["p2", "a b", ""]);
    assert_eq!(programs[1].directory, Some("/w".into()));

    for byte in cbor::encode_frame(&(id, Answer::DONE)) {
        node.session.handle_pmi(node.now, HELPER_RANK, &[byte]);
    }
    assert_eq!(node.send(0, ""), "cmd=spawn_result rc=0\n");
    node.exit(0, Exit::Code(0));
    assert!(node.session.has_helper() && node.to_helper[1] == ToHelper::Finish);
    node.session.handle_helper_exited(Exit::Code(7));
    node.drain_outputs();
    node.assert_failed(Exit::Code(7), "spawned");
}

#[test]
fn what_a_job_can_make_its_keeper_hold_is_bounded() {
    let mut node = Node::new(1);
    let endless = format!(
        "mcmd=spawn\nnprocs=1\nexecname={}\ntotspawns=9\nspawnssofar=1\nendcmd\n",
        "p".repeat(60_000)
    );
    node.send(0, &endless.repeat(20));
    node.assert_failed(FAILED, "more than 1 MiB");

    let mut node = Node::new(1);
    let lookup = |name| Request::Call(cbor::encode(&Call::Lookup(name, Duration::MAX)));
    node.send_from_host(FromHost::Request(0, lookup(vec![0; MAX_CALL_BYTES].into())));
    (1..1000).for_each(|id| node.send_from_host(FromHost::Request(id, lookup("name".into()))));
    (0..1000).for_each(|id| node.send_from_host(FromHost::Warning(id.to_string())));
    let warnings = node
        .others
        .iter()
        .filter(|output| matches!(output, Output::Warn(_)));
    assert_eq!(
        (node.to_helper.len(), warnings.count()),
        (512, MAX_WARNINGS)
    );
    let piece = Bytes::from(vec![0; PIECE_BYTES]);
    (0..=MAX_BYTES / PIECE_BYTES as u64)
        .for_each(|_| node.send_from_host(FromHost::Piece(piece.clone())));
    node.assert_failed(FAILED, "more than 2 GiB");
}

#[test]
fn a_tolerant_job_survives_a_crash_only_after_its_ranks_have_met_and_while_a_rank_is_left() {
    let crash = Exit::Signal(11);
    let start = |has_met: bool| {
        let mut node = Node::new(2);
        node.session.server.job.tolerates_losses = true;
        (0..2).for_each(|rank| node.send_from_host(FromHost::Connected(rank)));
        if has_met {
            node.send_from_host(FromHost::Request(0, Request::Fence));
        }
        node.exit(0, crash);
        node
    };
    start(false).assert_failed(crash, "before MPI_Finalize");
    let mut node = start(true);
    assert_eq!(
        node.others.last(),
        Some(&Output::Pmix(ToHost::Lost(vec![0])))
    );
    assert_eq!(node.failure, None);
    node.exit(1, crash);
    node.assert_failed(crash, "no other rank is left");
}
