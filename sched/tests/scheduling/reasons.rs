//! How reasons are stored and sent under each cluster version.

use banyan_base::cbor;
use banyan_sched::*;

fn timed_out(version: ClusterVersion) -> JobReason {
    let late = JobReason::new(JobFact::CandidateLate, version);
    JobReason::new(JobFact::At("n1".into(), late), version)
}

const TIMED_OUT: &str = "n1: it was not ready within the launch timeout";

#[test]
fn a_reason_reads_and_writes_the_strings_of_format_1() {
    // The decoder hands over a string of more than 4 KiB in another way.
    for text in ["", "ClientGone", &"é".repeat(5000)] {
        let reason: JobReason = cbor::decode(&cbor::encode(&text)).unwrap();
        assert_eq!(reason.as_text(), Some(text));
        assert_eq!(cbor::encode(&reason), cbor::encode(&text));
    }
    let stored = cbor::encode(&timed_out(ClusterVersion::V1));
    assert_eq!(stored, cbor::encode(&TIMED_OUT));
}

#[test]
fn version_2_stores_the_fact_and_not_its_wording() {
    let stored = cbor::encode(&(timed_out(ClusterVersion::V2), 7));
    assert!(!String::from_utf8_lossy(&stored).contains("not ready"));
    let (reason, next): (JobReason, u8) = cbor::decode(&stored).unwrap();
    assert_eq!((&reason, next), (&timed_out(ClusterVersion::V2), 7));
    assert_eq!(reason.to_string(), TIMED_OUT);
}

#[test]
fn of_two_ends_with_one_cause_the_greater_text_wins() {
    let end = |text: &str| (EndCause::Cancelled, JobReason::from(text));
    assert_eq!(worse_end(Some(end("a")), end("b")), end("b"));
    assert_eq!(worse_end(Some(end("b")), end("a")), end("b"));
    let lost = (EndCause::NodeLost, "z".into());
    assert_eq!(worse_end(Some(end("a")), lost), end("a"));
}
