//! Any pieces are refused, or replay inside their storages and give the digests of what they wrote.
#![no_main]

use std::io::Write;
use std::sync::{Arc, LazyLock};

use fastreload_core::{
    CHUNK, File, Piece, Plan, ReadOptions, Rows, Span, digest, file_digests, replay,
};

const GUARD: usize = 64;
const OPTIONS: ReadOptions = ReadOptions { threads: 2, direct: true };

static FILE: LazyLock<Arc<File>> = LazyLock::new(|| {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(&(0..4 * CHUNK).map(|at| (at % 251) as u8).collect::<Vec<_>>()).unwrap();
    Arc::new(File::open(file.path()).unwrap())
});

/// Near a multiple of half a chunk, or near the largest number.
fn number([halves, off]: [u8; 2]) -> u64 {
    (u64::from(halves % 6) * CHUNK / 2).wrapping_add_signed(i64::from(off as i8 % 3))
}

type Drawn = (u8, [[u8; 2]; 5], [u8; 2]);

libfuzzer_sys::fuzz_target!(|input: ([[u8; 2]; 2], Vec<Drawn>)| {
    let sizes = input.0.map(|size| number(size).min(3 * CHUNK));
    let piece = |(storage, numbers, [count, shift]): Drawn| {
        let [offset, at, len, file_step, memory_step] = numbers.map(number);
        // Narrow rows and many of them, as well as a few wide ones.
        let shift = shift % 8;
        let [len, file_step, memory_step] = [len, file_step, memory_step].map(|n| n >> shift);
        let count = if count == 0xFF { u64::MAX } else { u64::from(count % 5) << shift };
        let (file, storage) = (usize::from(storage == 0xFF), storage as usize % 3);
        Piece { file, offset, storage, at, len, rows: Rows { count, file_step, memory_step } }
    };
    let pieces = input.1.into_iter().map(piece).collect();
    let Ok(plan) = Plan::new(vec![FILE.clone()], sizes.to_vec(), pieces) else { return };

    let mut storages = sizes.map(|size| vec![0xFF_u8; size as usize + GUARD]);
    let own = storages.iter_mut().zip(sizes).map(|(storage, size)| &mut storage[..size as usize]);
    let mut placed = [(&plan, own.map(Span::from).collect())];
    let replayed = replay(&mut placed, OPTIONS, &mut || Ok(())).unwrap();

    let mut chunks = vec![];
    for (storage, size) in storages.iter().zip(sizes) {
        let (own, guard) = storage.split_at(size as usize);
        assert_eq!(guard, [0xFF; GUARD]);
        chunks.extend(own.chunks(CHUNK as usize));
    }
    let expected = |(chunk, covered): (&[u8], bool)| if covered { digest(chunk) } else { 0 };
    let digests: Vec<_> = chunks.into_iter().zip(plan.covered()).map(expected).collect();
    assert_eq!(replayed[0].digests, digests);
    assert_eq!(file_digests(&plan, OPTIONS, &mut || Ok(())).unwrap(), digests);
});
