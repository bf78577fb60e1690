//! Reads a file range in the fastest way that its page residency allows.
#![allow(unsafe_code)]

use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::{fs, io, slice};

use crate::mapping::Mapping;
use crate::region::Region;
use crate::staging::Pages;
use crate::{Block, File, Result, Stamp};

/// What direct reads must align their offset, length and address to.
pub(crate) const ALIGN: u64 = 4096;
/// The most that one job reads.
pub(crate) const REQUEST: u64 = 4 << 20;
const HUGE_PAGE: u64 = 2 << 20;
/// Requests in flight that keep a fast disk busy.
const QUEUE_DEPTH: usize = 16;
/// The most of the files' pages that copying adds to the process's resident memory.
const RELEASE_EVERY: u64 = 128 << 20;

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
    /// Whether uncached bytes may bypass the page cache. Processes that read the same bytes
    /// must not let them, since it is the cache that makes one read of the disk serve all.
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
    /// A second map, which is never lent, for copying from and for filling the page cache.
    own: OnceLock<Option<Mapping>>,
    /// Whether that map has been read since its pages were last released.
    has_pages: AtomicBool,
    /// Asked for only once a page is missing, since the kernel then stops counting the map's
    /// reads as a reason to keep pages cached.
    reads_in_large_steps: OnceLock<bool>,
    /// Its server fetches ahead only for a reader that goes in order, through the page cache.
    is_on_fuse: bool,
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
    viewed_bytes: AtomicU64,
}

impl Reader {
    pub fn new(files: &[Arc<File>], options: ReadOptions) -> Result<Self> {
        let source = |file: &Arc<File>| Source::new(file, options, file.is_on_fuse());
        let sources = files.iter().map(source).collect::<Result<_>>()?;
        Ok(Self { sources, options, viewed_bytes: AtomicU64::new(0) })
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
        self.sources[file].is_cached(range) == Some(true)
    }

    /// Whether the range is in the page cache, or would be after it was read.
    pub(crate) fn uses_cache(&self, file: usize, range: &Range<u64>) -> bool {
        self.sources[file].direct_refused.load(Relaxed) || self.is_cached(file, range)
    }

    fn goes_direct(&self, file: usize, range: &Range<u64>) -> bool {
        let source = &self.sources[file];
        !source.direct_refused.load(Relaxed) && source.is_cached(range) == Some(false)
    }

    /// One thread keeps the reads in order, where that is wanted.
    pub(crate) fn threads(&self, all_cached: bool) -> usize {
        if all_cached {
            self.options.threads.max(1)
        } else if self.sources.iter().any(|source| source.is_on_fuse) {
            1
        } else if self.options.direct {
            self.options.threads.max(QUEUE_DEPTH)
        } else {
            // A fault reads one huge page at a time, which is half a request.
            self.options.threads.max(2 * QUEUE_DEPTH)
        }
    }

    /// Calls `consume` with an address at which it may read one request's bytes.
    ///
    /// If this then fails, what it read may have been zeros.
    pub(crate) fn view(
        &self,
        file: usize,
        range: &Range<u64>,
        scratch: &mut Scratch,
        consume: impl FnOnce(usize),
    ) -> Result<()> {
        assert!(range.end - range.start <= REQUEST);
        let source = &self.sources[file];
        if !self.goes_direct(file, range)
            && let Some(mapping) = source.mapped(range)
        {
            consume(mapping.address(range.start));
            self.release_now_and_then(file, range.end - range.start);
            return if mapping.faulted() { Err(source.file.changed()) } else { Ok(()) };
        }
        let (whole, address) = (aligned(range), scratch.address()?);
        // SAFETY: scratch is this thread's own, and holds any request once aligned.
        unsafe { self.read_aligned(file, &whole, address)? };
        consume(address + (range.start - whole.start) as usize);
        Ok(())
    }

    /// Notes that so much of a file's own map has been read. Each release interrupts every core.
    fn release_now_and_then(&self, file: usize, bytes: u64) {
        self.sources[file].has_pages.store(true, Relaxed);
        let before = self.viewed_bytes.fetch_add(bytes, Relaxed);
        if before / RELEASE_EVERY == (before + bytes) / RELEASE_EVERY {
            return;
        }
        for source in self.sources.iter().filter(|source| source.has_pages.swap(false, Relaxed)) {
            if let Some(Some(mapping)) = source.own.get() {
                // SAFETY: this map is never lent.
                unsafe { mapping.release(&(0..source.file.stamp.size)) };
            }
        }
    }

    /// Reads a region to `address`. A contiguous one may end in the file's last page.
    ///
    /// # Safety
    /// The caller must have the sole use of the rows' places at `address`.
    pub(crate) unsafe fn read(
        &self,
        file: usize,
        region: &Region,
        address: usize,
        scratch: &mut Scratch,
    ) -> Result<()> {
        region.requests().try_for_each(|(at, request)| {
            // SAFETY: the request's places are among the region's.
            unsafe { self.read_request(file, request, address + at as usize, scratch) }
        })
    }

    /// # Safety
    /// As for `read`.
    unsafe fn read_request(
        &self,
        file: usize,
        mut region: Region,
        address: usize,
        scratch: &mut Scratch,
    ) -> Result<()> {
        if region.is_contiguous() {
            let source = &self.sources[file];
            let is_aligned = aligned(&region) == *region && (address as u64).is_multiple_of(ALIGN);
            if is_aligned && self.goes_direct(file, &region) {
                // SAFETY: the caller vouches for the destination, and both are aligned.
                return unsafe { self.read_aligned(file, &region, address) };
            }
            region = (region.start..region.end.min(source.file.stamp.size)).into();
            // For a plain copy, this is faster than mapping the pages.
            if source.is_on_fuse || source.is_cached(&region) != Some(false) {
                // SAFETY: the caller vouches for it.
                let buffer =
                    unsafe { slice::from_raw_parts_mut(address as _, region.bytes() as usize) };
                return source.file.read_at(buffer, region.start);
            }
        }
        // SAFETY: the caller vouches for the destination, and `view` for the source.
        self.view(file, &region, scratch, |source| unsafe { region.copy(source, address) })
    }

    /// Brings one request into the page cache.
    pub(crate) fn cache(
        &self,
        file: usize,
        range: &Range<u64>,
        scratch: &mut Scratch,
    ) -> Result<()> {
        let source = &self.sources[file];
        if self.is_cached(file, range) {
            return Ok(());
        }
        if let Some(mapping) = source.mapped(range) {
            // SAFETY: this map is never lent.
            unsafe { mapping.release(range) };
            return Ok(());
        }
        let len = range.end.min(source.file.stamp.size) - range.start;
        assert!(len <= REQUEST);
        // SAFETY: scratch is this thread's own, and holds any request.
        let buffer = unsafe { slice::from_raw_parts_mut(scratch.address()? as _, len as usize) };
        source.file.read_at(buffer, range.start)
    }

    /// Moves one request into huge pages of the page cache, if it is cached. Few pages are much
    /// cheaper to map and to copy from than many.
    pub(crate) fn compact(&self, file: usize, range: &Range<u64>) {
        let source = &self.sources[file];
        let start = range.start / HUGE_PAGE * HUGE_PAGE;
        let whole = start..range.end.next_multiple_of(HUGE_PAGE).min(source.file.stamp.size);
        // Given pages that are not cached, the kernel would read them.
        if !source.is_on_fuse
            && self.is_cached(file, range)
            && let Some(mapping) = source.mapped(range)
        {
            mapping.make_huge(&whole);
            // SAFETY: this map is never lent.
            unsafe { mapping.release(&whole) };
        }
    }

    /// # Safety
    /// The caller must have the sole use of as many bytes at `address`. Both must be aligned.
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
    fn new(file: &Arc<File>, options: ReadOptions, is_on_fuse: bool) -> Result<Self> {
        Ok(Self {
            file: file.clone(),
            mapping: Arc::new(Mapping::new(file)?),
            own: OnceLock::new(),
            has_pages: AtomicBool::new(false),
            reads_in_large_steps: OnceLock::new(),
            is_on_fuse,
            direct: OnceLock::new(),
            direct_refused: AtomicBool::new(!options.direct || is_on_fuse),
            uncached_bytes: AtomicU64::new(0),
            stamp: file.stamp,
        })
    }

    /// Judged from a few pages inside the range, or `None` if the kernel will not say.
    fn is_cached(&self, range: &Range<u64>) -> Option<bool> {
        for eighth in [1, 4, 7] {
            let offset = range.start + (range.end - range.start) * eighth / 8;
            if !self.mapping.is_cached(offset).or_else(|| self.file.is_cached(offset))? {
                return Some(false);
            }
        }
        Some(true)
    }

    /// A map whose pages in the range are cached by now, unless a plain read must fetch them.
    fn mapped(&self, range: &Range<u64>) -> Option<&Mapping> {
        let mapping = self.own.get_or_init(|| Mapping::new(&self.file).ok()).as_ref()?;
        let ask = || !self.is_on_fuse && mapping.read_in_large_steps();
        let has_pages = self.is_cached(range) == Some(true)
            || (*self.reads_in_large_steps.get_or_init(ask) && mapping.populate(range));
        has_pages.then_some(mapping)
    }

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

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    const OPTIONS: ReadOptions = ReadOptions { threads: 8, direct: true };

    /// A file with no page in the cache. It is not in `/tmp`, which may be in memory.
    fn uncached() -> Arc<File> {
        let beside = std::env::current_exe().unwrap();
        let mut temporary = tempfile::NamedTempFile::new_in(beside.parent().unwrap()).unwrap();
        temporary.write_all(&vec![7; REQUEST as usize]).unwrap();
        temporary.as_file().sync_all().unwrap();
        rustix::fs::fadvise(&temporary, 0, None, rustix::fs::Advice::DontNeed).unwrap();
        Arc::new(File::open(temporary.path()).unwrap())
    }

    #[test]
    fn a_read_that_may_not_wait_tells_warm_from_cold() {
        let file = uncached();
        if Mapping::new(&file).unwrap().is_cached(0) == Some(true) || file.is_cached(0).is_none() {
            return eprintln!("this file system cannot say, or keeps its files in memory");
        }
        // Asking starts a read, which a quick disk may now and then finish before the answer.
        assert!((1..8).any(|eighth| file.is_cached(REQUEST * eighth / 8) == Some(false)));
        file.read_at(&mut vec![0; REQUEST as usize], 0).unwrap();
        assert!((1..8).all(|eighth| file.is_cached(REQUEST * eighth / 8) == Some(true)));
    }

    #[test]
    fn fuse_is_read_by_one_thread_through_the_page_cache() {
        let file = uncached();
        assert!(!file.is_on_fuse());
        let reader = Reader {
            sources: vec![Source::new(&file, OPTIONS, true).unwrap()],
            ..Reader::new(&[], OPTIONS).unwrap()
        };
        assert_eq!([reader.threads(false), reader.threads(true)], [1, 8]);
        let mut first = 0;
        // SAFETY: the view has a request's bytes.
        let take = |address| first = unsafe { *(address as *const u8) };
        reader.view(0, &(0..REQUEST), &mut Scratch::default(), take).unwrap();
        assert_eq!((first, reader.uncached_bytes().sum()), (7, 0_u64));
        assert!(reader.is_cached(0, &(0..REQUEST)));
    }

    #[test]
    fn a_file_that_shrinks_while_it_is_viewed_is_an_error() {
        let mut temporary = tempfile::NamedTempFile::new().unwrap();
        temporary.write_all(&vec![7; 1 << 20]).unwrap();
        let reader =
            Reader::new(&[Arc::new(File::open(temporary.path()).unwrap())], OPTIONS).unwrap();
        let outcome = reader.view(0, &(0..1 << 20), &mut Scratch::default(), |address| {
            temporary.as_file().set_len(0).unwrap();
            // SAFETY: the view has that many bytes.
            unsafe { (address as *const u8).add(1 << 19).read_volatile() };
        });
        assert!(outcome.unwrap_err().to_string().contains("changed"));
    }
}
