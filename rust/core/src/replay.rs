//! Carries out plans on host memory, taking each digest as its bytes are written.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use crate::parallel::{self, Poll};
use crate::progress::{Progress, Write};
use crate::read::{ALIGN, REQUEST, Scratch};
use crate::{CHUNK, Error, File, Piece, Plan, ReadOptions, Reader, Result, Span, digest};

/// Neighbouring cached requests that one thread takes. It then faults in by itself most of the
/// huge pages that it writes.
const CACHED_RUN: usize = 4;

/// The outcome of one plan.
#[derive(Debug)]
pub struct Replayed {
    /// The digest of the bytes that were written to each chunk; zero if not filled.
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
        for (chunk, part) in plan.parts() {
            let part = Piece { file: files.len() + part.file, ..part };
            writes.extend(Write::of(&part, &storages[part.storage], chunks + chunk));
        }
        files.extend_from_slice(&plan.files);
        chunks += plan.chunk_count();
    }
    writes.sort_unstable_by_key(|write| (write.file, write.region.start));
    let mut jobs = group(&writes);

    let reader = Reader::new(&files, options)?;
    let all_cached = jobs.iter().all(|(range, writes)| reader.is_cached(writes[0].file, range));
    if all_cached {
        // With no disk to keep in order, neighbours in memory go to one thread. Files hold
        // experts in the order of their names, which is not that of their numbers.
        jobs.sort_by_key(|(_, writes)| writes[0].chunk);
    }
    let progress = Progress::new(chunks);
    let runs: Vec<_> = jobs.chunks(if all_cached { CACHED_RUN } else { 1 }).collect();
    parallel::map(&runs, reader.threads(all_cached), poll, |run, scratch| {
        run.iter().try_for_each(|(range, writes)| {
            // SAFETY: each write lies in a span, and a plan writes no byte twice.
            unsafe { carry_out(&reader, range, writes, &progress, scratch) }
        })
    })?;

    let mut digests = progress.digests().map(Option::unwrap_or_default);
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
        let mut range = first.region.start..first.region.end;
        let joins = |Write { file, region, .. }: &&Write| {
            let end = range.end.max(region.end);
            // A gap that is no wider than those between its own rows does not end a request.
            let gap = ALIGN + region.rows.file_step.max(first.region.rows.file_step);
            let near = *file == first.file && region.start <= range.end + gap;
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
    progress: &Progress,
    scratch: &mut Scratch,
) -> Result<()> {
    reader.view(writes[0].file, range, scratch, |source| {
        for write in writes {
            let from = source + (write.region.start - range.start) as usize;
            // SAFETY: the write lies in the range that was read, and the caller has its target.
            unsafe { progress.write(write, from) };
        }
    })
}

/// The digests that a replay of `plan` would give, with nothing written.
pub fn file_digests(plan: &Plan, options: ReadOptions, poll: Poll) -> Result<Vec<u64>> {
    let reader = Reader::new(&plan.files, options)?;
    let parts = plan.parts_by_chunk();
    let chunks: Vec<_> = parts.chunk_by(|a, b| a.0 == b.0).collect();
    let jobs: Vec<_> = chunks.chunks((REQUEST / CHUNK) as usize).collect();
    let all_cached = plan.ranges().iter().all(|(file, range)| reader.is_cached(*file, range));
    let work = |job: &&[&[(usize, Piece)]], (scratch, bytes): &mut (Scratch, Vec<u8>)| {
        let mut digests = vec![];
        for parts in *job {
            bytes.resize(plan.chunk_len(&parts[0].1) as usize, 0);
            for (_, part) in *parts {
                let into = bytes.as_mut_ptr() as usize + (part.at % CHUNK) as usize;
                // SAFETY: `bytes` is as long as the chunk, in which each of its parts lies.
                unsafe { reader.read(part.file, &part.into(), into, scratch)? };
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
