//! Random plans, carried out on host memory, against a byte-by-byte model.

mod common;

use std::io::Write;
use std::ops::Range;
use std::sync::Arc;

use fastreload_core::{CHUNK, File, Piece, Plan, ReadOptions, Rows, Span, digest, replay};
use proptest::prelude::*;

const SIZE: u64 = 3 * CHUNK + 5;
const UNWRITTEN: u8 = 0xFF;

fn source(offset: u64) -> u8 {
    (offset % 251) as u8
}

/// Pieces that take turns to fill `range` with rows of `width` bytes, and one for what is left.
fn woven(range: Range<u64>, offset: u64, width: u64, turns: u64) -> Vec<Piece> {
    let (memory_step, at) = (width * turns, range.start);
    let count = (range.end - at) / memory_step;
    let rest = at + count * memory_step;
    let plain =
        Piece { file: 0, offset, storage: 0, at: rest, len: range.end - rest, rows: Rows::ONE };
    let turn = |turn| {
        let rows = Rows { count, file_step: width + offset % 2 * width, memory_step };
        Piece { offset: offset + 7 * turn, at: at + turn * width, len: width, rows, ..plain }
    };
    (0..turns).filter(|_| count > 0).map(turn).chain([plain]).collect()
}

/// Neighbours that tile one storage, with some left out and some laid over others.
fn pieces() -> impl Strategy<Value = Vec<Piece>> {
    let cuts = prop::collection::btree_set(prop_oneof![1..SIZE, Just(CHUNK)], 0..6);
    let draw = (0..SIZE, 0..10_u8, prop_oneof![1..9000_u64, 1..SIZE], 1..4_u64);
    (cuts, prop::collection::vec(draw, 7)).prop_map(|(cuts, draws)| {
        let edges: Vec<_> = [0].into_iter().chain(cuts).chain([SIZE]).collect();
        let mut pieces = vec![];
        for (edge, (offset, fate, width, turns)) in edges.windows(2).zip(draws) {
            let mut some = woven(edge[0]..edge[1], offset, width, turns);
            match fate {
                0 => drop(some.remove(0)),
                1 => some.push(Piece { offset: offset + 1, len: 1, ..some[0] }),
                2 => some[0].at = some[0].at.saturating_sub(1),
                _ => {}
            }
            pieces.extend(some);
        }
        pieces
    })
}

proptest! {
    #![proptest_config(common::seeded())]

    #[test]
    fn a_chunk_is_written_only_if_each_byte_has_one_source(pieces in pieces()) {
        let mut temporary = tempfile::NamedTempFile::new()?;
        temporary.write_all(&(0..3 * SIZE + 16).map(source).collect::<Vec<_>>())?;
        let file = Arc::new(File::open(temporary.path())?);
        let plan = Plan::new(vec![file], vec![SIZE], pieces.clone())?;

        let (mut wanted, mut writes) = (vec![UNWRITTEN; SIZE as usize], vec![0; SIZE as usize]);
        for Piece { offset, at, len, rows, .. } in pieces {
            for (row, column) in (0..rows.count).flat_map(|row| (0..len).map(move |n| (row, n))) {
                let place = (at + row * rows.memory_step + column) as usize;
                wanted[place] = source(offset + row * rows.file_step + column);
                writes[place] += 1;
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

#[test]
fn an_overlap_does_not_make_up_for_a_gap_of_the_same_size() {
    let mut temporary = tempfile::NamedTempFile::new().unwrap();
    temporary.write_all(&[0; 16]).unwrap();
    let file = Arc::new(File::open(temporary.path()).unwrap());
    let covered = |second| {
        let rows = Rows { count: 2, file_step: 4, memory_step: 8 };
        let pieces =
            [0, second].map(|at| Piece { storage: 0, at, len: 4, file: 0, offset: 0, rows });
        Plan::new(vec![file.clone()], vec![16], pieces.into()).unwrap().covered()
    };
    assert_eq!([covered(4), covered(3)], [[true], [false]]);
}
