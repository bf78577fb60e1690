//! Random copies between host buffers, against a byte-by-byte model.
#![allow(unsafe_code)]

mod common;

use fastreload_core::{CHUNK, Copier, Layout, Span, digest};
use proptest::prelude::*;

const SIZE: usize = 3 * CHUNK as usize + 5;
const UNWRITTEN: u8 = 0xFF;

fn row(address: usize, width: u64) -> Layout {
    Layout { address, width, count: 1, step: width }
}

/// For each of some neighbouring ranges: its start and end, and the width and gap of its rows.
fn copies() -> impl Strategy<Value = Vec<(usize, usize, usize, usize)>> {
    let cuts = prop::collection::btree_set(prop_oneof![1..SIZE, Just(CHUNK as usize)], 0..6);
    let draw = (prop_oneof![1..9000_usize, Just(4096), Just(SIZE)], 0..3_usize, 0..8_u8);
    (cuts, prop::collection::vec(draw, 7)).prop_map(|(cuts, draws)| {
        let edges: Vec<_> = [0].into_iter().chain(cuts).chain([SIZE]).collect();
        let mut copies = vec![];
        for (edge, (width, gap, fate)) in edges.windows(2).zip(draws) {
            let width = width.min(edge[1] - edge[0]);
            let rest = edge[1] - (edge[1] - edge[0]) % width;
            copies.push((edge[0], rest, width, gap * width / 2));
            match fate {
                0 => {}
                1 => copies.push((rest - 1, edge[1], edge[1] - rest + 1, 0)),
                _ if rest < edge[1] => copies.insert(0, (rest, edge[1], edge[1] - rest, 0)),
                _ => {}
            }
        }
        copies
    })
}

proptest! {
    #![proptest_config(common::seeded())]

    #[test]
    fn no_byte_is_written_twice_and_the_digests_are_the_memorys(copies in copies()) {
        let source: Vec<_> = (0..2 * SIZE).map(|n| (n % 251) as u8).collect();
        let (mut memory, mut wanted) = (vec![UNWRITTEN; SIZE], vec![UNWRITTEN; SIZE]);
        let (from, to) = (source.as_ptr() as usize, memory.as_mut_ptr() as usize);
        let mut copier = Copier::new(vec![Span::from(&mut memory[..])], &[0], 3)?;
        for (start, end, width, gap) in copies {
            let (count, step) = ((end - start) / width, width + gap);
            let rows = Layout { count: count as u64, step: step as u64, ..row(from, width as u64) };
            let is_free = wanted[start..end].iter().all(|&byte| byte == UNWRITTEN);
            // SAFETY: the source outlives the copier, and never changes.
            prop_assert_eq!(unsafe { copier.start(to + start, rows) }, is_free);
            for n in (0..end - start).filter(|_| is_free) {
                wanted[start + n] = source[n / width * step + n % width];
            }
        }
        let digests = copier.digests(&[0], 2, &mut || Ok(()))?;
        drop(copier);
        prop_assert!(memory == wanted);
        prop_assert_eq!(digests, wanted.chunks(CHUNK as usize).map(digest).collect::<Vec<_>>());
    }
}

#[test]
fn a_copy_must_go_from_outside_the_open_storages_into_one_of_them() {
    let (source, mut memory) = ([1_u8; 16], [0_u8; 32]);
    let (from, to) = (source.as_ptr() as usize, memory.as_mut_ptr() as usize);
    let spans = memory.chunks_mut(8).map(Span::from).collect();
    let mut copier = Copier::new(spans, &[1, 2], 1).unwrap();
    // SAFETY: both buffers outlive the copier.
    let mut start = |at, from| unsafe { copier.start(to + at, row(from, 4)) };
    let declined = [(0, from), (6, from), (14, from), (22, from), (8, to + 16), (8, to + 6)];
    assert_eq!(declined.map(|(at, from)| start(at, from)), [false; 6]);
    assert!(start(12, from));
    assert_eq!(copier.written(), [1]);
    drop(copier);
    assert_eq!(memory.iter().position(|&byte| byte == 1), Some(12));
    assert_eq!(memory.iter().sum::<u8>(), 4);
}
