//! Reads batches ahead of a consumer that takes them in order.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::sync::Arc;
use std::thread::JoinHandle;

use crossbeam_channel::{Receiver, Sender, unbounded};

use crate::batch::Extent;
use crate::parallel::{self, Poll};
use crate::read::Scratch;
use crate::{Batch, Block, Error, Reader, Result, Staging};

struct Job {
    extent: Extent,
    /// `None` only brings the range into the page cache.
    block: Option<Arc<Block>>,
    failures: Sender<Result<()>>,
}

struct Started {
    batch: Batch,
    block: Arc<Block>,
    /// Disconnects when the batch's last job has ended.
    failures: Receiver<Result<()>>,
}

/// Which batches are not copied. A lent block is the file's own pages and changes if the file
/// does, so it suits a consumer that reads it at once and calls [`Reader::check`] afterwards.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lend {
    Never,
    /// Those that do not fit: they are too large, or the consumer is keeping all the staging.
    Overflow,
    /// Those, and any that are in the page cache or would be read through it.
    Cached,
}

pub struct Stream {
    reader: Arc<Reader>,
    staging: Arc<Staging>,
    lend: Lend,
    waiting: VecDeque<Batch>,
    started: VecDeque<Started>,
    queue: Option<(Sender<Job>, Receiver<Job>)>,
    threads: Vec<JoinHandle<()>>,
    has_failed: bool,
}

impl Stream {
    pub fn new(
        reader: Arc<Reader>,
        staging: Arc<Staging>,
        batches: Vec<Batch>,
        lend: Lend,
    ) -> Result<Self> {
        let mut extents = batches.iter().flat_map(|batch| &batch.extents);
        let all_cached = extents.all(|extent| reader.is_cached(extent.file, &extent.range));
        let (sender, jobs) = unbounded();
        let mut stream = Self {
            reader,
            staging,
            lend,
            waiting: batches.into(),
            started: VecDeque::new(),
            queue: Some((sender, jobs.clone())),
            threads: vec![],
            has_failed: false,
        };
        for _ in 0..stream.reader.threads(all_cached) {
            let (reader, jobs) = (stream.reader.clone(), jobs.clone());
            let thread = parallel::builder().spawn(move || serve(&reader, &jobs));
            stream.threads.push(thread.map_err(|error| parallel::no_thread(&error))?);
        }
        stream.read_ahead();
        Ok(stream)
    }

    /// The next batch and its bytes. It never waits for the consumer to release a block.
    ///
    /// After one error every call fails, since carrying on would skip the batch that was lost.
    pub fn next(&mut self, poll: Poll) -> Result<Option<(Batch, Arc<Block>)>> {
        if self.has_failed {
            return Err(Error::Argument("the stream has already failed".into()));
        }
        self.take(poll).inspect_err(|_| self.has_failed = true)
    }

    fn take(&mut self, poll: Poll) -> Result<Option<(Batch, Arc<Block>)>> {
        if self.is_starved() {
            self.overflow()?;
        }
        let Some(Started { batch, block, failures }) = self.started.pop_front() else {
            return Ok(None);
        };
        parallel::drain(&failures, poll, drop)?;
        if !batch.has_digests {
            for run in batch.extents.chunk_by(|a, b| a.file == b.file) {
                self.reader.check(run[0].file)?;
            }
        }
        Ok(Some((batch, block)))
    }

    /// Whether the next batch would overflow unless a block is released first.
    pub fn is_starved(&mut self) -> bool {
        self.read_ahead();
        self.started.is_empty() && !self.waiting.is_empty()
    }

    /// Bytes read past the page cache so far.
    pub fn uncached_bytes(&self) -> u64 {
        self.reader.uncached_bytes().sum()
    }

    fn read_ahead(&mut self) {
        while let Some(batch) = self.waiting.pop_front() {
            let oversized = batch.size as usize > self.staging.size() / 2;
            if let Some(Extent { file, range, .. }) = self.lendable(&batch)
                && (oversized || self.lend == Lend::Cached && self.reader.uses_cache(*file, range))
            {
                let block = self.reader.lend(*file, range);
                self.start(batch, block, false);
            } else if let Some(block) = self.staging.take(batch.size as usize) {
                self.start(batch, block, true);
            } else {
                self.waiting.push_front(batch);
                return;
            }
        }
    }

    /// Starts several batches, so that a consumer that keeps everything still has reads in flight.
    fn overflow(&mut self) -> Result<()> {
        let mut bytes = 0;
        while bytes <= self.staging.size() / 4
            && let Some(batch) = self.waiting.pop_front()
        {
            bytes += batch.size as usize;
            if let Some(Extent { file, range, .. }) = self.lendable(&batch) {
                let block = self.reader.lend(*file, range);
                self.start(batch, block, false);
            } else {
                let block = Block::overflow(batch.size as usize)?;
                self.start(batch, block, true);
            }
            self.read_ahead();
        }
        Ok(())
    }

    fn lendable<'a>(&self, batch: &'a Batch) -> Option<&'a Extent> {
        match &batch.extents[..] {
            [extent] if self.lend != Lend::Never && extent.range.is_contiguous() => Some(extent),
            _ => None,
        }
    }

    fn start(&mut self, batch: Batch, block: Block, fill: bool) {
        let Some((queue, _)) = &self.queue else { return };
        let (block, (sender, failures)) = (Arc::new(block), unbounded());
        for &Extent { file, ref range, at } in &batch.extents {
            for (within, request) in range.requests() {
                if fill || !self.reader.is_cached(file, &request) {
                    let extent = Extent { file, range: request, at: at + within };
                    let block = fill.then(|| block.clone());
                    // Cannot fail: `queue` holds a receiver.
                    drop(queue.send(Job { extent, block, failures: sender.clone() }));
                }
            }
        }
        self.started.push_back(Started { batch, block, failures });
    }
}

fn serve(reader: &Reader, jobs: &Receiver<Job>) {
    let mut scratch = Scratch::default();
    for Job { extent: Extent { file, range, at }, block, failures } in jobs {
        let outcome = parallel::contain(|| match block {
            // SAFETY: the block is as large as its batch, whose requests do not overlap,
            // and the consumer does not see it until they have all ended.
            Some(block) => unsafe {
                reader.read(file, &range, block.address() + at as usize, &mut scratch)
            },
            None => reader.cache(file, &range, &mut scratch),
        });
        if outcome.is_err() {
            drop(failures.send(outcome));
        }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if let Some((_, jobs)) = self.queue.take() {
            jobs.try_iter().for_each(drop);
        }
        for thread in self.threads.drain(..) {
            drop(thread.join());
        }
    }
}
