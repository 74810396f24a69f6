use std::collections::BTreeMap;

use banyan_api::stream::Channel;
use bytes::Bytes;
use proptest::collection::vec;
use proptest::prelude::*;

use super::*;

const JOB: JobId = JobId(1);

/// Each byte from `from` on, or `None` where it was dropped. Only blobs that `logs` names exist.
fn read_all(logs: &mut Logs, from: u64) -> Vec<Option<u8>> {
    let made: BTreeMap<_, _> = (logs.take_new_blobs().into_iter())
        .map(|blob| (blob.hash(), blob.bytes().clone()))
        .collect();
    let kept: BTreeMap<_, _> = logs.blobs().map(|it| (it, made[&it].clone())).collect();
    let (mut read, mut next, mut more) = (Vec::new(), from, true);
    while more {
        let mut fetch = |hash| Lookup::Here(kept[&hash].clone());
        let Lookup::Here(page) = logs.read(JOB, next, &mut fetch) else {
            panic!("every blob is at hand");
        };
        read.extend((0..page.dropped).map(|_| None));
        read.extend(page.chunks.into_iter().flat_map(|it| it.bytes).map(Some));
        (next, more) = (page.next, page.more);
    }
    read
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
        let (mut logs, mut offset) = (Logs::default(), 0);
        for length in lengths {
            let chunk = Chunk {
                task: 0,
                channel: Channel::Stdout,
                bytes: all.slice(offset..offset + length),
            };
            for _repeat in 0..2 {
                let next = logs.take_next(JOB, NodeId(0), offset as u64, vec![chunk.clone()]);
                logs.extend(JOB, &next, limit as u64);
            }
            offset += length;
        }
        if is_over {
            logs.close(JOB);
        }
        let dropped = limit / 2..limit / 2 + all.len().saturating_sub(limit);
        let expected = all
            .iter()
            .enumerate()
            .map(|(position, &byte)| (!dropped.contains(&position)).then_some(byte));
        prop_assert!(read_all(&mut logs, from as u64).into_iter().eq(expected.skip(from)));
        // A segment at each edge of the gap may reach into it.
        let slack = 2 * (SEGMENT_BYTES + 40_000) + 40 * ENVELOPE_BYTES;
        prop_assert!(logs.total_bytes <= limit as u64 + slack);
        logs.remove(JOB);
        prop_assert_eq!(logs.total_bytes, 0);
    }

    #[test]
    fn a_cut_loses_only_its_own_chunks_and_the_owner_pays_for_the_rest(
        pieces in vec((prop_oneof![1..20_usize, 1..40_000_usize], any::<bool>()), 0..20),
        limit in prop_oneof![Just(usize::MAX), 0..200_000_usize],
    ) {
        let (mut logs, mut expected) = (Logs::default(), Vec::new());
        logs.assign(JOB, 7);
        for (byte, (length, is_cut)) in (0..).zip(pieces) {
            let chunk = Chunk { task: 0, channel: Channel::Stdout, bytes: vec![byte; length].into() };
            logs.extend_unless(JOB, &[chunk], limit as u64, |_, _| is_cut.then_some(Cut::Deleted));
            expected.extend(vec![(!is_cut).then_some(byte); length]);
        }
        let read = read_all(&mut logs, 0);
        prop_assert_eq!(read.len(), expected.len());
        let middle = limit / 2..expected.len().saturating_sub(limit - limit / 2);
        for (at, (read, expected)) in read.iter().zip(&expected).enumerate() {
            prop_assert!(read == expected || (read.is_none() && middle.contains(&at)));
        }
        prop_assert!(logs.bytes_of(7) >= read.iter().flatten().count() as u64);
        logs.delete(JOB);
        prop_assert_eq!((logs.bytes_of(7), logs.total_bytes), (0, 0));
        prop_assert_eq!(read_all(&mut logs, 0), vec![None; expected.len()]);
    }
}
