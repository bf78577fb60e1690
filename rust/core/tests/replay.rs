//! Random plans, carried out on host memory, against a byte-by-byte model.

use std::io::Write;
use std::sync::Arc;

use fastreload_core::{CHUNK, File, Piece, Plan, ReadOptions, Span, digest, replay};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const SIZE: u64 = 3 * CHUNK + 5;
const UNWRITTEN: u8 = 0xFF;

fn source(offset: u64) -> u8 {
    (offset % 251) as u8
}

/// Neighbours that tile one storage, with some left out and some laid over others.
fn pieces() -> impl Strategy<Value = Vec<Piece>> {
    let cuts = prop::collection::btree_set(prop_oneof![1..SIZE, Just(CHUNK)], 0..6);
    (cuts, prop::collection::vec((0..SIZE, 0..8_u8), 7)).prop_map(|(cuts, draws)| {
        let edges: Vec<_> = [0].into_iter().chain(cuts).chain([SIZE]).collect();
        let mut pieces = vec![];
        for (edge, (offset, fate)) in edges.windows(2).zip(draws) {
            let piece = Piece { file: 0, offset, storage: 0, at: edge[0], len: edge[1] - edge[0] };
            match fate {
                0 => {}
                1 => pieces.extend([piece, Piece { offset: offset + 1, len: 1, ..piece }]),
                _ => pieces.push(piece),
            }
        }
        pieces
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 24,
        rng_seed: RngSeed::Fixed(0),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_chunk_is_written_only_if_each_byte_has_one_source(pieces in pieces()) {
        let mut temporary = tempfile::NamedTempFile::new()?;
        temporary.write_all(&(0..2 * SIZE).map(source).collect::<Vec<_>>())?;
        let file = Arc::new(File::open(temporary.path())?);
        let plan = Plan::new(vec![file], vec![SIZE], pieces.clone())?;

        let (mut wanted, mut writes) = (vec![UNWRITTEN; SIZE as usize], vec![0; SIZE as usize]);
        for piece in pieces {
            for step in 0..piece.len {
                wanted[(piece.at + step) as usize] = source(piece.offset + step);
                writes[(piece.at + step) as usize] += 1;
            }
        }
        let mut memory = vec![UNWRITTEN; SIZE as usize];
        let options = ReadOptions { threads: 2, direct: true };
        let mut placed = [(&plan, vec![Span::from(&mut memory[..])])];
        let digests = replay(&mut placed, options, &mut || Ok(()))?.remove(0).digests;

        for (number, found) in memory.chunks(CHUNK as usize).enumerate() {
            let range = number * CHUNK as usize..number * CHUNK as usize + found.len();
            let is_tiled = writes[range.clone()].iter().all(|&count| count == 1);
            prop_assert_eq!(plan.covered()[number], is_tiled);
            if is_tiled {
                prop_assert!(found == &wanted[range]);
                prop_assert_eq!(digests[number], digest(found));
            } else {
                prop_assert!(found.iter().all(|&byte| byte == UNWRITTEN));
            }
        }
    }
}
