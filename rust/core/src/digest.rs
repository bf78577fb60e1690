//! The digest. `docs/architecture.md` defines it; the GPU kernel computes the same.
#![allow(unsafe_code)]

use std::slice;

use crate::Result;
use crate::parallel::{self, Poll};

/// Each storage has one digest for each this many bytes, which fit a core's own cache.
pub const CHUNK: u64 = 256 << 10;

const STEP: u64 = 0x9E37_79B9_7F4A_7C15;
const CHUNKS_PER_JOB: usize = 16;

/// The digest of one chunk.
pub fn digest(chunk: &[u8]) -> u64 {
    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "avx512f")]
        fn avx512(chunk: &[u8]) -> u64 {
            portable(chunk)
        }
        #[target_feature(enable = "avx2")]
        fn avx2(chunk: &[u8]) -> u64 {
            portable(chunk)
        }
        if is_x86_feature_detected!("avx512f") {
            // SAFETY: the processor has the feature.
            return unsafe { avx512(chunk) };
        }
        if is_x86_feature_detected!("avx2") {
            // SAFETY: the processor has the feature.
            return unsafe { avx2(chunk) };
        }
    }
    portable(chunk)
}

#[expect(clippy::inline_always, reason = "each caller compiles it for its own vector width")]
#[inline(always)]
fn portable(chunk: &[u8]) -> u64 {
    let term = |word: [u8; 8], key: u64| {
        let x = u64::from_le_bytes(word) ^ key;
        ((x & 0xFFFF_FFFF) * (x >> 32)).wrapping_add(x)
    };
    let (words, tail) = chunk.as_chunks::<8>();
    let (mut sum, mut key) = (0_u64, 0_u64);
    for word in words {
        key = key.wrapping_add(STEP);
        sum = sum.wrapping_add(term(*word, key));
    }
    if !tail.is_empty() {
        let mut word = [0; 8];
        word[..tail.len()].copy_from_slice(tail);
        sum = sum.wrapping_add(term(word, key.wrapping_add(STEP)));
    }
    sum
}

/// The digests of every chunk of `storages`, each an address and a size, in order.
///
/// # Safety
/// Each storage must be readable host memory for the whole call.
pub unsafe fn digest_memory(
    storages: &[(usize, u64)],
    threads: usize,
    poll: Poll,
) -> Result<Vec<u64>> {
    let chunks = storages.iter().flat_map(|&(address, size)| {
        let starts = (0..size).step_by(CHUNK as usize);
        starts.map(move |start| (address + start as usize, CHUNK.min(size - start) as usize))
    });
    let chunks: Vec<_> = chunks.collect();
    // Neighbours go to one thread, whose hardware prefetcher then sees one long run.
    let runs: Vec<_> = chunks.chunks(CHUNKS_PER_JOB).collect();
    let digests = parallel::map(&runs, threads, poll, |run, (): &mut ()| {
        // SAFETY: the caller vouches for it.
        let bytes = |&(address, len)| unsafe { slice::from_raw_parts(address as *const u8, len) };
        Ok(run.iter().map(bytes).map(digest).collect::<Vec<_>>())
    })?;
    Ok(digests.concat())
}
