//! Copies rows into a chunk and adds them to its digest's sums, in one pass over the bytes.
//!
//! Each byte is loaded once, and the register that is summed is the one that is stored. The stores
//! go past the processor's cache, so the memory that they replace is never fetched.
#![allow(unsafe_code)]

use crate::digest::Sums;
use crate::region::Region;

/// Copies like [`Region::copy`], to byte `at` of the chunk at `chunk`.
///
/// Returns what the rows add to the chunk's sums, if they are whole rows of the digest and the
/// processor has the instructions.
///
/// # Safety
/// As for [`Region::copy`].
pub(crate) unsafe fn copy(region: &Region, source: usize, chunk: usize, at: u64) -> Option<Sums> {
    #[cfg(target_arch = "x86_64")]
    if avx2::can_copy(region, chunk, at) {
        // SAFETY: `can_copy` holds, and the caller vouches for the memory.
        return Some(unsafe { avx2::copy(region, source, chunk, at as usize) });
    }
    // SAFETY: the caller vouches for it.
    unsafe { region.copy(source, chunk + at as usize) };
    None
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch, _mm_sfence, _mm256_stream_si256};

    use super::{Region, Sums};
    use crate::digest::avx2::{Row, Vectors};
    use crate::digest::{ROW, row_keys};

    const LINE: usize = 64;
    /// How many bytes before their turn the source's are asked for. The processor's own
    /// prefetcher stops at each page's end, and cannot know where the next row starts.
    const AHEAD: usize = 2048;

    pub fn can_copy(region: &Region, chunk: usize, at: u64) -> bool {
        let sizes = [at, region.width(), region.rows.memory_step];
        sizes.iter().all(|size| size.is_multiple_of(ROW as u64))
            && chunk.is_multiple_of(LINE)
            && is_x86_feature_detected!("avx2")
    }

    /// # Safety
    /// As for [`Region::copy`], and `can_copy` must hold.
    #[target_feature(enable = "avx2")]
    pub unsafe fn copy(region: &Region, source: usize, chunk: usize, at: usize) -> Sums {
        let (width, rows, mut sums) = (region.width() as usize, region.rows, Vectors::new());
        let step = width.max(rows.file_step as usize);
        let (ahead, wraps_at) = (AHEAD / width * step + AHEAD % width, width - AHEAD % width);
        for number in 0..rows.count as usize {
            let (source, at) = (source + number * step, at + number * rows.memory_step as usize);
            for (n, keys) in row_keys()[at / ROW..][..width / ROW].iter().enumerate() {
                let column = n * ROW;
                let later =
                    source + column + ahead + if column < wraps_at { 0 } else { step - width };
                _mm_prefetch::<_MM_HINT_T0>(later as _);
                _mm_prefetch::<_MM_HINT_T0>((later + LINE) as _);
                // SAFETY: the bytes lie in a row of the region, which the caller vouches for.
                let row = unsafe { ((source + column) as *const Row).read_unaligned() };
                for (place, words) in row.into_iter().enumerate() {
                    let target = chunk + at + column + place * size_of_val(&words);
                    // SAFETY: the same holds for the target, which `can_copy` found aligned.
                    unsafe { _mm256_stream_si256(target as _, words) };
                }
                sums.add(row, keys);
            }
        }
        // No other way of synchronizing orders these stores.
        _mm_sfence();
        sums.into()
    }
}
