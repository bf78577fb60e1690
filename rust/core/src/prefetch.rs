//! Brings file ranges into the page cache, or into huge pages there, in the background.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::JoinHandle;

use crate::read::{Scratch, requests};
use crate::{Error, File, ReadOptions, Reader, Result, parallel};

/// Few, since an engine may be serving beside them.
const THREADS: usize = 4;

/// Stops when dropped.
pub struct Prefetch {
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Prefetch {
    pub fn start(files: Vec<Arc<File>>, ranges: Vec<(usize, Range<u64>)>) -> Result<Self> {
        Self::run(files, ranges, THREADS, Reader::cache)
    }

    /// Reads nothing, and moves what is already cached into huge pages.
    pub fn compact(files: Vec<Arc<File>>, ranges: Vec<(usize, Range<u64>)>) -> Result<Self> {
        Self::run(files, ranges, 1, |reader, file, range, _| {
            reader.compact(file, range);
            Ok(())
        })
    }

    fn run(
        files: Vec<Arc<File>>,
        ranges: Vec<(usize, Range<u64>)>,
        threads: usize,
        work: fn(&Reader, usize, &Range<u64>, &mut Scratch) -> Result<()>,
    ) -> Result<Self> {
        let stop = Arc::new(AtomicBool::new(false));
        let stopped = stop.clone();
        let run = move || {
            let reader = Reader::new(&files, ReadOptions { threads, direct: false })?;
            let cut = |(file, range)| requests(range).map(move |request| (file, request));
            let jobs: Vec<_> = ranges.into_iter().flat_map(cut).collect();
            parallel::map(
                &jobs,
                threads.min(reader.threads(false)),
                &mut || Ok(()),
                |(file, range), scratch| {
                    if stopped.load(Relaxed) {
                        return Err(Error::Interrupted);
                    }
                    work(&reader, *file, range, scratch)
                },
            )
        };
        // A failure costs only speed, and the read that matters reports it.
        let thread = parallel::builder().spawn(move || drop(run()));
        Ok(Self { stop, thread: Some(thread.map_err(|error| parallel::no_thread(&error))?) })
    }

    pub fn is_done(&self) -> bool {
        self.thread.as_ref().is_none_or(JoinHandle::is_finished)
    }
}

impl Drop for Prefetch {
    fn drop(&mut self) {
        self.stop.store(true, Relaxed);
        drop(self.thread.take().map(JoinHandle::join));
    }
}
