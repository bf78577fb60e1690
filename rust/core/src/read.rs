//! Reads a file range in the fastest way that its page residency allows.
#![allow(unsafe_code)]

use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::{fs, io, ptr, slice};

use crate::mapping::Mapping;
use crate::staging::Pages;
use crate::{Block, File, Result, Stamp};

/// What direct reads must align their offset, length and address to.
pub(crate) const ALIGN: u64 = 4096;
/// The most that one job reads.
pub(crate) const REQUEST: u64 = 4 << 20;
/// Requests in flight that keep a fast disk busy.
const QUEUE_DEPTH: usize = 16;

pub(crate) fn aligned(range: &Range<u64>) -> Range<u64> {
    range.start / ALIGN * ALIGN..range.end.next_multiple_of(ALIGN)
}

/// Cuts a range into requests.
pub(crate) fn requests(range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    let end = range.end;
    range.step_by(REQUEST as usize).map(move |start| start..end.min(start + REQUEST))
}

#[derive(Clone, Copy, Debug)]
pub struct ReadOptions {
    /// Cores that may copy at once.
    pub threads: usize,
    /// Whether uncached bytes may bypass the page cache.
    pub direct: bool,
}

/// A thread's bounce buffer, mapped on first use.
#[derive(Default)]
pub(crate) struct Scratch(Option<Pages>);

impl Scratch {
    fn address(&mut self) -> Result<usize> {
        let pages = self.0.take().map_or_else(|| Pages::new((REQUEST + ALIGN) as usize), Ok)?;
        Ok(self.0.insert(pages).address())
    }
}

struct Source {
    file: Arc<File>,
    mapping: Arc<Mapping>,
    direct: OnceLock<Option<fs::File>>,
    direct_refused: AtomicBool,
    uncached_bytes: AtomicU64,
    /// The version of the file that is being read.
    stamp: Stamp,
}

/// Files mapped for one operation. A map that was kept would count against the
/// process's resident memory, and would make its pages harder to reclaim.
pub struct Reader {
    sources: Vec<Source>,
    options: ReadOptions,
}

impl Reader {
    pub fn new(files: &[Arc<File>], options: ReadOptions) -> Result<Self> {
        let source = |file: &Arc<File>| {
            Ok(Source {
                file: file.clone(),
                mapping: Arc::new(Mapping::new(file)?),
                direct: OnceLock::new(),
                direct_refused: AtomicBool::new(!options.direct),
                uncached_bytes: AtomicU64::new(0),
                stamp: file.stamp,
            })
        };
        let sources = files.iter().map(source).collect::<Result<_>>()?;
        Ok(Self { sources, options })
    }

    /// Lets `check` accept `file` for as long as it has this stamp.
    pub(crate) fn accept(&mut self, file: usize, stamp: Stamp) {
        self.sources[file].stamp = stamp;
    }

    /// The file's own pages, as far as it has them, which are read when they are touched.
    pub fn lend(&self, file: usize, range: &Range<u64>) -> Block {
        let Source { file, mapping, .. } = &self.sources[file];
        let size = file.stamp.size;
        Block::lent(mapping.clone(), &(range.start.min(size)..range.end.min(size)))
    }

    /// Fails if `file` may have changed while it was read or lent.
    pub fn check(&self, file: usize) -> Result<()> {
        let Source { file, mapping, stamp, .. } = &self.sources[file];
        if mapping.faulted() { Err(file.changed()) } else { file.check_has(stamp) }
    }

    /// For each file, the bytes read past the page cache so far, which therefore still lacks them.
    pub(crate) fn uncached_bytes(&self) -> impl Iterator<Item = u64> {
        self.sources.iter().map(|source| source.uncached_bytes.load(Relaxed))
    }

    pub(crate) fn is_cached(&self, file: usize, range: &Range<u64>) -> bool {
        self.sources[file].mapping.is_cached(range) == Some(true)
    }

    /// Neither this nor `is_cached` holds where the kernel will not say.
    fn is_uncached(&self, file: usize, range: &Range<u64>) -> bool {
        self.sources[file].mapping.is_cached(range) == Some(false)
    }

    pub(crate) fn threads(&self, all_cached: bool) -> usize {
        self.options.threads.max(if all_cached { 1 } else { QUEUE_DEPTH })
    }

    /// The address of one uncached request's bytes, good until `scratch` is used again.
    ///
    /// `None` if they may be cached. They are then best taken with `copy`.
    pub(crate) fn bounce(
        &self,
        file: usize,
        range: &Range<u64>,
        scratch: &mut Scratch,
    ) -> Result<Option<usize>> {
        assert!(range.end - range.start <= REQUEST);
        if !self.is_uncached(file, range) {
            return Ok(None);
        }
        let (whole, address) = (aligned(range), scratch.address()?);
        // SAFETY: scratch is this thread's own, and holds any request once aligned.
        unsafe { self.read_aligned(file, &whole, address)? };
        Ok(Some(address + (range.start - whole.start) as usize))
    }

    /// Reads through the page cache, which is faster than faulting a map in and copying from it.
    ///
    /// # Safety
    /// As for `read`.
    pub(crate) unsafe fn copy(
        &self,
        file: usize,
        range: &Range<u64>,
        address: usize,
    ) -> Result<()> {
        let file = &self.sources[file].file;
        let len = range.end.min(file.stamp.size) - range.start;
        // SAFETY: the caller vouches for it.
        file.read_at(unsafe { slice::from_raw_parts_mut(address as _, len as usize) }, range.start)
    }

    /// Reads one request to `address`. An aligned range may end in the file's last page.
    ///
    /// # Safety
    /// The caller must have the sole use of as many bytes at `address`.
    pub(crate) unsafe fn read(
        &self,
        file: usize,
        range: &Range<u64>,
        address: usize,
        scratch: &mut Scratch,
    ) -> Result<()> {
        let is_aligned = aligned(range) == *range && (address as u64).is_multiple_of(ALIGN);
        // SAFETY: the caller vouches for the destination, and `bounce` for the source.
        unsafe {
            if is_aligned && self.is_uncached(file, range) {
                return self.read_aligned(file, range, address);
            }
            let Some(from) = self.bounce(file, range, scratch)? else {
                return self.copy(file, range, address);
            };
            let len = (range.end - range.start) as usize;
            ptr::copy_nonoverlapping(from as *const u8, address as *mut u8, len);
        }
        Ok(())
    }

    /// Brings one request into the page cache.
    pub(crate) fn cache(
        &self,
        file: usize,
        range: &Range<u64>,
        scratch: &mut Scratch,
    ) -> Result<()> {
        if self.is_cached(file, range) {
            return Ok(());
        }
        assert!(range.end - range.start <= REQUEST);
        // SAFETY: scratch is this thread's own, and holds any request.
        unsafe { self.copy(file, range, scratch.address()?) }
    }

    /// # Safety
    /// As for `read`, with the range and the address aligned.
    unsafe fn read_aligned(&self, file: usize, range: &Range<u64>, address: usize) -> Result<()> {
        let source = &self.sources[file];
        let len = (range.end - range.start) as usize;
        // SAFETY: the caller vouches for it.
        let buffer = unsafe { slice::from_raw_parts_mut(address as *mut u8, len) };
        let wanted = (range.end.min(source.file.stamp.size) - range.start) as usize;
        let mut done = 0;
        if let Some(direct) = source.direct() {
            match direct.read_at(buffer, range.start) {
                Ok(count) => done = count.min(wanted),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                // File systems and pinned pages refuse direct reads with many codes.
                // A real fault comes back from the buffered read.
                Err(_) => source.direct_refused.store(true, Relaxed),
            }
            source.uncached_bytes.fetch_add(done as u64, Relaxed);
        }
        source.file.read_at(&mut buffer[done..wanted], range.start + done as u64)
    }
}

impl Source {
    /// A direct handle, unless direct reads are refused.
    fn direct(&self) -> Option<&fs::File> {
        if self.direct_refused.load(Relaxed) {
            return None;
        }
        // Through the descriptor, because the path may lead to another file by now.
        let path = format!("/proc/self/fd/{}", self.file.handle.as_raw_fd());
        let open = || fs::File::options().read(true).custom_flags(libc::O_DIRECT).open(path).ok();
        self.direct.get_or_init(open).as_ref()
    }
}
