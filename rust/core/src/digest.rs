//! The digest. `docs/formats.md` defines it and gives its bound; the GPU kernel computes the same.
//!
//! A chunk is read as rows of 16 words. NH runs down each column twice, with independent keys,
//! and multiply-shift folds the 32 sums and the length into one word. A row's words share their
//! keys, which keeps the table small and needs no sum across vector lanes or GPU threads.
#![allow(unsafe_code)]

use crate::Result;
use crate::parallel::{self, Poll};

/// Each storage has one digest for each this many bytes, which fit a core's own cache.
pub const CHUNK: u64 = 256 << 10;

const COLUMNS: usize = 16;
pub(crate) const ROW: usize = 8 * COLUMNS;
const ROW_KEYS: usize = 2 * CHUNK as usize / ROW;
/// A constant term, then one key for the length and one for each half of each sum.
const FOLD_KEYS: usize = 2 + 4 * COLUMNS;
const CHUNKS_PER_JOB: usize = 16;

/// Two keys for each row, then those of two folds: the outputs of `SplitMix64` from seed 0.
pub static KEYS: [u64; ROW_KEYS + 2 * FOLD_KEYS] = {
    let (mut keys, mut number) = ([0; _], 0);
    while number < keys.len() {
        let mut z = 0x9E37_79B9_7F4A_7C15_u64.wrapping_mul(number as u64 + 1);
        z = (z ^ (z >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        z = (z ^ (z >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
        keys[number] = z ^ (z >> 31);
        number += 1;
    }
    keys
};

/// For each of the two passes, the sum of each column.
pub(crate) type Sums = [[u64; COLUMNS]; 2];

/// The digest of one chunk.
///
/// # Panics
/// If it is longer than [`CHUNK`].
pub fn digest(chunk: &[u8]) -> u64 {
    assert!(chunk.len() <= CHUNK as usize);
    let (rows, tail) = chunk.as_chunks::<ROW>();
    let keys = row_keys();
    let mut sums = sum_rows(rows, keys);
    if !tail.is_empty() {
        let mut row = [0; ROW];
        row[..tail.len()].copy_from_slice(tail);
        add_row(&mut sums, &row, &keys[rows.len()]);
    }
    finish(&sums, chunk.len())
}

pub(crate) fn row_keys() -> &'static [[u64; 2]] {
    KEYS[..ROW_KEYS].as_chunks().0
}

/// Adds the sums of other rows of the same chunk.
pub(crate) fn merge(sums: &mut Sums, other: &Sums) {
    for (sum, other) in sums.as_flattened_mut().iter_mut().zip(other.as_flattened()) {
        *sum = sum.wrapping_add(*other);
    }
}

/// The digest of a chunk of `len` bytes, from the sums of all its rows.
pub(crate) fn finish(sums: &Sums, len: usize) -> u64 {
    let (low, high) = KEYS[ROW_KEYS..].split_at(FOLD_KEYS);
    fold(sums, len, low) | fold(sums, len, high) << 32
}

fn sum_rows(rows: &[[u8; ROW]], keys: &[[u64; 2]]) -> Sums {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        // SAFETY: the processor has the feature.
        return unsafe { avx2::sum_rows(rows, keys) };
    }
    sum_rows_portably(rows, keys)
}

fn sum_rows_portably(rows: &[[u8; ROW]], keys: &[[u64; 2]]) -> Sums {
    let mut sums = Sums::default();
    rows.iter().zip(keys).for_each(|(row, keys)| add_row(&mut sums, row, keys));
    sums
}

fn add_row(sums: &mut Sums, row: &[u8; ROW], keys: &[u64; 2]) {
    for (sums, &key) in sums.iter_mut().zip(keys) {
        for (sum, word) in sums.iter_mut().zip(row.as_chunks::<8>().0) {
            let word = u64::from_le_bytes(*word);
            let low = (word as u32).wrapping_add(key as u32);
            let high = ((word >> 32) as u32).wrapping_add((key >> 32) as u32);
            *sum = sum.wrapping_add(u64::from(low) * u64::from(high));
        }
    }
}

#[cfg(target_arch = "x86_64")]
pub(crate) mod avx2 {
    use std::arch::x86_64::{
        __m256i, _mm256_add_epi32, _mm256_add_epi64, _mm256_mul_epu32, _mm256_set1_epi64x,
        _mm256_setzero_si256, _mm256_srli_epi64,
    };
    use std::mem::transmute;

    use super::{COLUMNS, ROW, Sums};

    pub type Row = [__m256i; COLUMNS / 4];

    /// The sums, in registers.
    pub struct Vectors([Row; 2]);

    impl Vectors {
        #[target_feature(enable = "avx2")]
        pub fn new() -> Self {
            Self([[_mm256_setzero_si256(); COLUMNS / 4]; 2])
        }

        #[inline]
        #[target_feature(enable = "avx2")]
        pub fn add(&mut self, row: Row, keys: &[u64; 2]) {
            for (sums, key) in self.0.iter_mut().zip(keys) {
                let key = _mm256_set1_epi64x(key.cast_signed());
                for (sum, words) in sums.iter_mut().zip(row) {
                    let keyed = _mm256_add_epi32(words, key);
                    let product = _mm256_mul_epu32(keyed, _mm256_srli_epi64::<32>(keyed));
                    *sum = _mm256_add_epi64(*sum, product);
                }
            }
        }
    }

    impl From<Vectors> for Sums {
        fn from(vectors: Vectors) -> Self {
            // SAFETY: both types are 256 bytes of plain integers, in the same order.
            unsafe { transmute::<[Row; 2], Self>(vectors.0) }
        }
    }

    #[target_feature(enable = "avx2")]
    pub fn sum_rows(rows: &[[u8; ROW]], keys: &[[u64; 2]]) -> Sums {
        let mut sums = Vectors::new();
        for (row, keys) in rows.iter().zip(keys) {
            // SAFETY: both types are 128 bytes of plain integers, and a copy needs no alignment.
            sums.add(unsafe { transmute::<[u8; ROW], Row>(*row) }, keys);
        }
        sums.into()
    }
}

/// Gives 32 bits.
fn fold(sums: &Sums, len: usize, keys: &[u64]) -> u64 {
    let halves = sums.as_flattened().iter().flat_map(|sum| [sum & 0xFFFF_FFFF, sum >> 32]);
    let terms = [1, len as u64].into_iter().chain(halves).zip(keys);
    terms.fold(0_u64, |total, (value, key)| total.wrapping_add(key.wrapping_mul(value))) >> 32
}

/// The digests of every chunk of `storages`, in order.
pub fn digest_memory(storages: &[&[u8]], threads: usize, poll: Poll) -> Result<Vec<u64>> {
    let chunks: Vec<_> = storages.iter().flat_map(|bytes| bytes.chunks(CHUNK as usize)).collect();
    // Starting a thread would take longer.
    if chunks.len() <= 1 {
        return Ok(chunks.into_iter().map(digest).collect());
    }
    // Neighbours go to one thread, whose hardware prefetcher then sees one long run.
    let runs: Vec<_> = chunks.chunks(CHUNKS_PER_JOB).collect();
    let digests = parallel::map(&runs, threads, poll, |run, (): &mut ()| {
        Ok(run.iter().copied().map(digest).collect::<Vec<_>>())
    })?;
    Ok(digests.concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_keys_are_the_generators_own() {
        assert_eq!(KEYS[..2], [0xE220_A839_7B1D_CDAF, 0x6E78_9E6A_A1B9_65F4]);
    }

    #[test]
    fn a_processor_without_vector_instructions_gets_the_same_sums() {
        let bytes: Vec<_> = KEYS.iter().rev().flat_map(|key| key.to_le_bytes()).collect();
        let (rows, keys) = (bytes[3..].as_chunks().0, KEYS.as_chunks().0);
        assert_eq!(sum_rows(rows, keys), sum_rows_portably(rows, keys));
    }
}
