//! Copies from memory to storages on other threads, taking each digest as its bytes are written.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::Range;
use std::slice;
use std::sync::Arc;
use std::thread::JoinHandle;

use crossbeam_channel::{Receiver, Sender, unbounded};

use crate::parallel::{self, Poll};
use crate::progress::{Progress, Write};
use crate::{CHUNK, Piece, Result, Rows, Span, digest_memory};

/// Enough to hide the cost of waking a thread.
const WRITES_PER_JOB: usize = 16;

/// Evenly spaced rows in host memory.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub address: usize,
    pub width: u64,
    pub count: u64,
    /// From one row's start to the next one's. It is no less than the width.
    pub step: u64,
}

struct Job {
    writes: Vec<Write>,
    /// Dropped once they have ended.
    _pending: Sender<()>,
}

struct Storage<'a> {
    span: Span<'a>,
    first_chunk: usize,
    /// Whether it has taken a copy, and whether someone else may have written to it since.
    is_written: bool,
    is_spoiled: bool,
}

/// Takes copies that write no byte twice, so their order does not matter.
pub struct Copier<'a> {
    storages: Vec<Storage<'a>>,
    /// The number of each storage that takes copies, by its address.
    open: BTreeMap<usize, usize>,
    /// The end of each range that a copy has been given, by its start.
    taken: BTreeMap<usize, usize>,
    progress: Arc<Progress>,
    /// The writes that wait for their job to fill.
    unsent: Vec<Write>,
    queue: Option<(Sender<Job>, Receiver<Job>)>,
    pending: (Sender<()>, Receiver<()>),
    threads: Vec<JoinHandle<()>>,
}

impl<'a> Copier<'a> {
    /// Only the storages numbered in `open` take copies. The caller counts as one of the threads.
    pub fn new(spans: Vec<Span<'a>>, open: &[usize], threads: usize) -> Result<Self> {
        let open = open.iter().filter_map(|&n| Some((spans.get(n)?.address, n))).collect();
        let (mut storages, mut chunks) = (vec![], 0);
        for span in spans {
            let first_chunk = chunks;
            chunks += span.len.div_ceil(CHUNK) as usize;
            storages.push(Storage { span, first_chunk, is_written: false, is_spoiled: false });
        }
        let (sender, jobs) = unbounded();
        let mut copier = Self {
            storages,
            open,
            taken: BTreeMap::new(),
            progress: Arc::new(Progress::new(chunks)),
            unsent: vec![],
            queue: Some((sender, jobs.clone())),
            pending: unbounded(),
            threads: vec![],
        };
        for _ in 1..threads {
            let (progress, jobs) = (copier.progress.clone(), jobs.clone());
            let serve = move || jobs.iter().for_each(|job| carry_out(&progress, &job));
            let thread = parallel::builder().spawn(serve);
            copier.threads.push(thread.map_err(|error| parallel::no_thread(&error))?);
        }
        Ok(copier)
    }

    /// Starts to copy the rows to `target`, one after another, and returns whether it has.
    ///
    /// It declines a target outside the open storages, or one with a byte that it has been given
    /// before, and a source inside them.
    ///
    /// # Safety
    /// The source must stay readable and unchanged until the next [`Self::wait`] or the drop.
    pub unsafe fn start(&mut self, target: usize, source: Layout) -> bool {
        let Layout { address, width, count, step } = source;
        let end = target + (width * count) as usize;
        let is_taken = self.taken.range(..end).next_back().is_some_and(|(_, &last)| last > target);
        let source_end = address + (count.saturating_sub(1) * step + width) as usize;
        let Some(number) = self.holder(&(target..end)) else { return false };
        let Storage { span, first_chunk, .. } = &self.storages[number];
        let fits = span.address <= target && end <= span.address + span.len as usize;
        if !fits || is_taken || target == end || self.holder(&(address..source_end)).is_some() {
            return false;
        }
        let rows = Rows { count, file_step: step, memory_step: width };
        let (at, offset) = ((target - span.address) as u64, address as u64);
        let piece = Piece { storage: number, at, len: width, file: 0, offset, rows }.simplified();
        let mut writes = vec![];
        for chunk in at / CHUNK..(at + piece.bytes()).div_ceil(CHUNK) {
            for part in piece.within(&(chunk * CHUNK..(chunk + 1) * CHUNK)) {
                writes.extend(Write::of(&part, span, first_chunk + chunk as usize));
            }
        }
        for write in writes {
            self.unsent.push(write);
            if self.unsent.len() == WRITES_PER_JOB {
                self.send();
            }
        }
        self.taken.insert(target, end);
        self.storages[number].is_written = true;
        true
    }

    /// Notes that someone else writes to the storage that has this address.
    pub fn spoil(&mut self, address: usize) {
        if let Some(number) = self.holder(&(address..address + 1)) {
            self.storages[number].is_spoiled = true;
        }
    }

    /// Helps with the copies, and returns once all have ended.
    pub fn wait(&mut self) {
        self.send();
        if let Some((_, jobs)) = &self.queue {
            jobs.try_iter().for_each(|job| carry_out(&self.progress, &job));
        }
        let (sender, ended) = std::mem::replace(&mut self.pending, unbounded());
        drop(sender);
        ended.iter().for_each(drop);
    }

    /// The storages that have taken copies, and that nobody else is known to have written.
    pub fn written(&self) -> Vec<usize> {
        let numbered = self.storages.iter().enumerate();
        numbered.filter(|(_, each)| each.is_written && !each.is_spoiled).map(|(n, _)| n).collect()
    }

    /// Every chunk's digest. Only whole chunks that it wrote in `trusted` are not read again.
    pub fn digests(&mut self, trusted: &[usize], threads: usize, poll: Poll) -> Result<Vec<u64>> {
        self.wait();
        let mut known: Vec<_> = self.progress.digests().collect();
        let mut unknown = vec![];
        for (number, Storage { span, first_chunk, is_spoiled, .. }) in
            self.storages.iter().enumerate()
        {
            // SAFETY: the span's bytes are ours, and no copy is running.
            let bytes = unsafe { slice::from_raw_parts(span.address as _, span.len as usize) };
            let is_trusted = !is_spoiled && trusted.contains(&number);
            for (digest, chunk) in known[*first_chunk..].iter_mut().zip(bytes.chunks(CHUNK as _)) {
                *digest = digest.filter(|_| is_trusted);
                unknown.extend(digest.is_none().then_some(chunk));
            }
        }
        let mut read = digest_memory(&unknown, threads, poll)?.into_iter();
        Ok(known.into_iter().filter_map(|digest| digest.or_else(|| read.next())).collect())
    }

    fn send(&mut self) {
        if let Some((queue, _)) = self.queue.as_ref().filter(|_| !self.unsent.is_empty()) {
            let writes = std::mem::take(&mut self.unsent);
            // Cannot fail: `queue` holds a receiver.
            drop(queue.send(Job { writes, _pending: self.pending.0.clone() }));
        }
    }

    /// The last open storage that starts before the range ends, if it reaches into the range.
    fn holder(&self, range: &Range<usize>) -> Option<usize> {
        let (start, &number) = self.open.range(..range.end).next_back()?;
        (start + self.storages[number].span.len as usize > range.start).then_some(number)
    }
}

fn carry_out(progress: &Progress, job: &Job) {
    for write in &job.writes {
        // SAFETY: `start` took only bytes of a span that no other copy has, and its caller
        // vouches for the source, whose address is the region's start.
        unsafe { progress.write(write, write.region.start as usize) };
    }
}

impl Drop for Copier<'_> {
    fn drop(&mut self) {
        self.wait();
        self.queue = None;
        for thread in self.threads.drain(..) {
            drop(thread.join());
        }
    }
}
