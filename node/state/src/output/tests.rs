//! Property tests of stored output: what is kept, what is dropped, and what counts toward the quota.

use banyan_api::stream::OutputChannel;
use bytes::Bytes;
use proptest::collection::vec;
use proptest::prelude::*;

use super::*;

const JOB: JobId = JobId(1);

/// Each byte from `from` on, or `None` where it was dropped. Only the blobs that `stored_outputs` still
/// names can be fetched.
fn read_all(stored_outputs: &mut StoredOutputs, from: u64) -> Vec<Option<u8>> {
    let made: BTreeMap<_, _> = (stored_outputs.take_new_blobs().into_iter())
        .map(|blob| (blob.hash(), blob.bytes().clone()))
        .collect();
    let kept: BTreeMap<_, _> = stored_outputs
        .blobs()
        .map(|hash| (hash, made[&hash].clone()))
        .collect();
    let (mut read, mut next, mut more) = (Vec::new(), from, true);
    while more {
        let mut fetch = |hash| Lookup::Ready(kept[&hash].clone());
        let Lookup::Ready(page) = stored_outputs.read(JOB, next, &mut fetch) else {
            panic!("every blob is at hand");
        };
        read.extend((0..page.dropped).map(|_| None));
        read.extend(
            page.chunks
                .into_iter()
                .flat_map(|chunk| chunk.bytes)
                .map(Some),
        );
        (next, more) = (page.next, page.more);
    }
    read
}

#[test]
fn a_wrong_total_or_a_missing_charge_breaks_an_invariant() {
    let mut correct = StoredOutputs::default();
    let chunk = Chunk {
        task: 0,
        channel: OutputChannel::Stdout,
        bytes: "hello".into(),
    };
    correct.set_owner(JOB, 7);
    correct.extend(JOB, &[chunk], u64::MAX, |_, _| None);
    correct.close(JOB);
    assert_eq!(correct.check_invariants(), Ok(()));
    let corruptions: [fn(&mut StoredOutputs); 3] = [
        |outputs| outputs.total_bytes += 1,
        |outputs| outputs.refund([(7, 1)]),
        |outputs| outputs.jobs_with_segments.clear(),
    ];
    for corrupt in corruptions {
        let mut outputs = correct.clone();
        corrupt(&mut outputs);
        assert!(outputs.check_invariants().is_err());
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(64))]

    #[test]
    fn the_head_and_the_tail_are_kept_and_the_rest_is_counted(
        lengths in vec(prop_oneof![1..20_usize, 1..40_000_usize], 0..40),
        limit in prop_oneof![0..100_usize, 0..600_000_usize],
        from in prop_oneof![0..50_usize, 0..400_000_usize],
        is_over: bool,
    ) {
        let all = Bytes::from_iter((0..lengths.iter().sum()).map(|at: usize| (at % 251) as u8));
        let (mut stored_outputs, mut offset) = (StoredOutputs::default(), 0);
        for length in lengths {
            let chunk = Chunk {
                task: 0,
                channel: OutputChannel::Stdout,
                bytes: all.slice(offset..offset + length),
            };
            for _repeat in 0..2 {
                let next = stored_outputs.take_next_chunks(JOB, NodeId(0), offset as u64, vec![chunk.clone()]);
                stored_outputs.extend(JOB, &next, limit as u64, |_, _| None);
            }
            offset += length;
            prop_assert_eq!(stored_outputs.check_invariants(), Ok(()));
        }
        if is_over {
            stored_outputs.close(JOB);
        }
        let dropped = limit / 2..limit / 2 + all.len().saturating_sub(limit);
        let expected = all
            .iter()
            .enumerate()
            .map(|(position, &byte)| (!dropped.contains(&position)).then_some(byte));
        prop_assert!(read_all(&mut stored_outputs, from as u64).into_iter().eq(expected.skip(from)));
        // A segment at each edge of the gap may reach into it.
        let margin = 2 * (SEGMENT_BYTES + 40_000) + 40 * CHUNK_OVERHEAD_BYTES;
        prop_assert!(stored_outputs.total_bytes <= limit as u64 + margin);
        stored_outputs.remove(JOB);
        prop_assert_eq!(stored_outputs.total_bytes, 0);
    }

    #[test]
    fn only_the_dropped_chunks_are_lost_and_the_rest_count_toward_the_quota(
        pieces in vec((prop_oneof![1..20_usize, 1..40_000_usize], any::<bool>()), 0..20),
        limit in prop_oneof![Just(usize::MAX), 0..200_000_usize],
    ) {
        let (mut stored_outputs, mut expected) = (StoredOutputs::default(), Vec::new());
        stored_outputs.set_owner(JOB, 7);
        for (byte, (length, is_dropped)) in (0..).zip(pieces) {
            let chunk = Chunk { task: 0, channel: OutputChannel::Stdout, bytes: vec![byte; length].into() };
            stored_outputs.extend(JOB, &[chunk], limit as u64, |_, _| is_dropped.then_some(DropReason::Deleted));
            expected.extend(vec![(!is_dropped).then_some(byte); length]);
            prop_assert_eq!(stored_outputs.check_invariants(), Ok(()));
        }
        let read = read_all(&mut stored_outputs, 0);
        prop_assert_eq!(read.len(), expected.len());
        let middle = limit / 2..expected.len().saturating_sub(limit - limit / 2);
        for (at, (read, expected)) in read.iter().zip(&expected).enumerate() {
            prop_assert!(read == expected || (read.is_none() && middle.contains(&at)));
        }
        prop_assert!(stored_outputs.bytes_of(7) >= read.iter().flatten().count() as u64);
        stored_outputs.delete(JOB);
        prop_assert_eq!((stored_outputs.bytes_of(7), stored_outputs.total_bytes), (0, 0));
        prop_assert_eq!(read_all(&mut stored_outputs, 0), vec![None; expected.len()]);
    }
}
