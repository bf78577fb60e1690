//! Carries out plans on host memory, taking each digest while its bytes are in cache.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{ptr, slice};

use crate::parallel::{self, Poll};
use crate::read::{ALIGN, REQUEST, Scratch};
use crate::{CHUNK, Error, File, Piece, Plan, ReadOptions, Reader, Result, Span, digest};

/// Neighbouring cached requests that one thread takes. It then faults in, and finds in its own
/// cache, most of the huge pages that it writes.
const CACHED_RUN: usize = 4;

/// A copy into one chunk.
struct Write {
    file: usize,
    offset: u64,
    address: usize,
    len: u64,
    /// Numbered through all the plans.
    chunk: usize,
    chunk_address: usize,
    chunk_len: u64,
}

#[derive(Default)]
struct Progress {
    written: AtomicU64,
    digest: AtomicU64,
}

/// The outcome of one plan.
#[derive(Debug)]
pub struct Replayed {
    /// The digest of each chunk as it now is in memory; zero if not filled.
    pub digests: Vec<u64>,
    pub uncached_bytes: u64,
}

/// Writes each plan to its storages, all at once and in file order.
///
/// Whether a file is still the same is for the digests to tell.
pub fn replay(
    plans: &mut [(&Plan, Vec<Span>)],
    options: ReadOptions,
    poll: Poll,
) -> Result<Vec<Replayed>> {
    let (mut files, mut writes, mut chunks) = (Vec::<Arc<File>>::new(), vec![], 0);
    for (plan, storages) in &*plans {
        if !storages.iter().map(|storage| &storage.len).eq(&plan.sizes) {
            return Err(Error::Argument("the storages do not have the plan's sizes".into()));
        }
        writes.extend(plan.parts().map(|(chunk, part)| Write {
            file: files.len() + part.file,
            offset: part.offset,
            address: storages[part.storage].address + part.at as usize,
            len: part.len,
            chunk: chunks + chunk,
            chunk_address: storages[part.storage].address + (part.at / CHUNK * CHUNK) as usize,
            chunk_len: plan.chunk_len(&part),
        }));
        files.extend_from_slice(&plan.files);
        chunks += plan.chunk_count();
    }
    writes.sort_unstable_by_key(|write| (write.file, write.offset));
    let jobs = group(&writes);

    let reader = Reader::new(&files, options)?;
    let all_cached = jobs.iter().all(|(range, writes)| reader.is_cached(writes[0].file, range));
    let progress: Vec<Progress> = (0..chunks).map(|_| Progress::default()).collect();
    let runs: Vec<_> = jobs.chunks(if all_cached { CACHED_RUN } else { 1 }).collect();
    parallel::map(&runs, reader.threads(all_cached), poll, |run, scratch| {
        run.iter().try_for_each(|(range, writes)| {
            // SAFETY: each write lies in a span, and a plan writes no byte twice.
            unsafe { carry_out(&reader, range, writes, &progress, scratch) }
        })
    })?;

    let mut digests = progress.into_iter().map(|chunk| chunk.digest.into_inner());
    let mut uncached = reader.uncached_bytes();
    let of_plan = |(plan, _): &(&Plan, _)| Replayed {
        digests: digests.by_ref().take(plan.chunk_count()).collect(),
        uncached_bytes: uncached.by_ref().take(plan.files.len()).sum(),
    };
    Ok(plans.iter().map(of_plan).collect())
}

/// Cuts sorted writes into requests: neighbours in one file, with the range that spans them.
fn group(writes: &[Write]) -> Vec<(Range<u64>, &[Write])> {
    let (mut jobs, mut rest) = (vec![], writes);
    while let Some(first) = rest.first() {
        let mut range = first.offset..first.offset;
        let joins = |write: &&Write| {
            let end = range.end.max(write.offset + write.len);
            let near = write.file == first.file && write.offset <= range.end + ALIGN;
            (near && end - range.start <= REQUEST).then(|| range.end = end).is_some()
        };
        let (job, later) = rest.split_at(rest.iter().take_while(joins).count());
        jobs.push((range, job));
        rest = later;
    }
    jobs
}

/// # Safety
/// The caller must have the sole use of the memory that `writes` name.
unsafe fn carry_out(
    reader: &Reader,
    range: &Range<u64>,
    writes: &[Write],
    progress: &[Progress],
    scratch: &mut Scratch,
) -> Result<()> {
    let file = writes[0].file;
    let bounced = reader.bounce(file, range, scratch)?;
    for write in writes {
        // SAFETY: the write lies in the range that was read, and the caller has its target.
        unsafe {
            if let Some(source) = bounced {
                let from = source + (write.offset - range.start) as usize;
                ptr::copy_nonoverlapping(from as *const u8, write.address as _, write.len as usize);
            } else {
                reader.copy(file, &(write.offset..write.offset + write.len), write.address)?;
            }
        }
        let chunk = &progress[write.chunk];
        if chunk.written.fetch_add(write.len, Ordering::AcqRel) + write.len == write.chunk_len {
            // SAFETY: every write to this chunk has ended, as the count shows.
            let bytes = unsafe {
                slice::from_raw_parts(write.chunk_address as _, write.chunk_len as usize)
            };
            chunk.digest.store(digest(bytes), Ordering::Relaxed);
        }
    }
    Ok(())
}

/// The digests that a replay of `plan` would give, with nothing written.
pub fn file_digests(plan: &Plan, options: ReadOptions, poll: Poll) -> Result<Vec<u64>> {
    let reader = Reader::new(&plan.files, options)?;
    let parts: Vec<_> = plan.parts().collect();
    let chunks: Vec<_> = parts.chunk_by(|a, b| a.0 == b.0).collect();
    let jobs: Vec<_> = chunks.chunks((REQUEST / CHUNK) as usize).collect();
    let all_cached = plan.ranges().iter().all(|(file, range)| reader.is_cached(*file, range));
    let work = |job: &&[&[(usize, Piece)]], (scratch, bytes): &mut (Scratch, Vec<u8>)| {
        let mut digests = vec![];
        for parts in *job {
            bytes.resize(plan.chunk_len(&parts[0].1) as usize, 0);
            for (_, part) in *parts {
                let into = &mut bytes[(part.at % CHUNK) as usize..][..part.len as usize];
                let range = part.offset..part.offset + part.len;
                // SAFETY: `into` is a slice of as many bytes.
                unsafe { reader.read(part.file, &range, into.as_mut_ptr() as usize, scratch)? };
            }
            digests.push((parts[0].0, digest(bytes)));
        }
        Ok(digests)
    };
    let mut digests = vec![0; plan.chunk_count()];
    for (chunk, digest) in parallel::map(&jobs, reader.threads(all_cached), poll, work)?.concat() {
        digests[chunk] = digest;
    }
    Ok(digests)
}
