//! Writes to chunks of host memory. Each chunk has its digest once its last write has ended.
#![allow(unsafe_code)]

use std::slice;

use parking_lot::Mutex;

use crate::digest::{Sums, finish, merge};
use crate::region::Region;
use crate::{CHUNK, Piece, Span, digest, summing};

/// A copy into one chunk.
pub(crate) struct Write {
    pub file: usize,
    pub region: Region,
    /// The place of its first row in the chunk.
    at: u64,
    /// The chunk's number in the `Progress`.
    pub chunk: usize,
    chunk_address: usize,
    chunk_len: u64,
}

impl Write {
    /// Cuts a part, which lies in the chunk of this number, into writes of one request at most.
    pub fn of(part: &Piece, storage: &Span, chunk: usize) -> impl Iterator<Item = Self> + use<> {
        let (start, file, at) = (part.at / CHUNK * CHUNK, part.file, part.at % CHUNK);
        let (chunk_address, chunk_len) =
            (storage.address + start as usize, CHUNK.min(storage.len - start));
        Region::from(part).requests().map(move |(within, region)| Self {
            file,
            region,
            at: at + within,
            chunk,
            chunk_address,
            chunk_len,
        })
    }
}

#[derive(Default)]
struct Chunk {
    written: u64,
    /// How many of those bytes are in `sums`, which are kept only until the chunk is whole.
    summed: u64,
    sums: Option<Box<Sums>>,
    digest: Option<u64>,
}

/// What has been written to each of some chunks.
pub(crate) struct Progress(Vec<Mutex<Chunk>>);

impl Progress {
    pub fn new(chunks: usize) -> Self {
        Self((0..chunks).map(|_| Mutex::default()).collect())
    }

    /// Carries out a write, whose first byte is at `source`.
    ///
    /// # Safety
    /// The source must be readable. The caller must have the sole use of the bytes that are
    /// written, and no other write of this `Progress` may have any of them.
    pub unsafe fn write(&self, write: &Write, source: usize) {
        // SAFETY: the caller vouches for both sides.
        let sums = unsafe { summing::copy(&write.region, source, write.chunk_address, write.at) };
        let mut chunk = self.0[write.chunk].lock();
        chunk.written += write.region.bytes();
        if let Some(sums) = &sums {
            chunk.summed += write.region.bytes();
            merge(chunk.sums.get_or_insert_default(), sums);
        }
        if chunk.written == write.chunk_len {
            let len = write.chunk_len as usize;
            chunk.digest = Some(match chunk.sums.take() {
                Some(sums) if chunk.summed == write.chunk_len => finish(&sums, len),
                // SAFETY: every write to this chunk has ended, as the count shows.
                _ => digest(unsafe { slice::from_raw_parts(write.chunk_address as _, len) }),
            });
        }
    }

    /// The digest of each chunk that has been written whole.
    pub fn digests(&self) -> impl Iterator<Item = Option<u64>> {
        self.0.iter().map(|chunk| chunk.lock().digest)
    }
}
