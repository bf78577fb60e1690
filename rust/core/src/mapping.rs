//! A file's memory map, and which of its pages the kernel has cached.
#![allow(unsafe_code)]

use std::ops::Range;

use memmap2::{Advice, MmapOptions, MmapRaw, UncheckedAdvice};

use crate::sigbus::Watch;
use crate::{Error, File, Result};

/// From madvise(2). The `libc` crate has it only for glibc.
const MADV_COLLAPSE: libc::c_int = 25;

/// Private, so that a loader that edits a tensor never edits the file.
pub(crate) struct Mapping {
    // Dropped first: the addresses must be unwatched before anyone can reuse them.
    watch: Watch,
    map: MmapRaw,
    tells_residency: bool,
}

impl Mapping {
    pub fn new(file: &File) -> Result<Self> {
        let map = |offset, len| {
            let mut options = MmapOptions::new();
            options.offset(offset).len(len).no_reserve_swap();
            // SAFETY: the map is only reached through raw pointers, and is watched.
            let map = unsafe { options.map_copy(&file.handle) };
            map.map(MmapRaw::from).map_err(|error| Error::read(&file.path, error))
        };
        // To a user who may not write a file, the kernel calls every page cached.
        // A page far past the end shows whether it is doing so.
        let beyond = map((file.stamp.size + (1 << 30)).next_multiple_of(1 << 30), 1)?;
        let tells_residency = !is_resident(beyond.as_ptr() as usize);
        let map = map(0, file.stamp.size as usize)?;
        let start = map.as_ptr() as usize;
        Ok(Self { watch: Watch::new(start..start + map.len())?, map, tells_residency })
    }

    pub fn address(&self, offset: u64) -> usize {
        self.map.as_ptr() as usize + offset as usize
    }

    pub fn faulted(&self) -> bool {
        self.watch.faulted()
    }

    /// Whether the page at `offset` is cached, or `None` if the kernel will not say.
    pub fn is_cached(&self, offset: u64) -> Option<bool> {
        self.tells_residency.then(|| is_resident(self.address(offset)))
    }

    /// Asks for faults to read a huge page's worth at once, and nothing beyond it.
    ///
    /// Returns whether they will, which they do not in a kernel without huge pages.
    pub fn read_in_large_steps(&self) -> bool {
        self.map.advise(Advice::HugePage).is_ok() && self.map.advise(Advice::Random).is_ok()
    }

    /// Maps the range's pages, reading those that are not cached. Returns whether it could.
    pub fn populate(&self, range: &Range<u64>) -> bool {
        let (start, len) = self.clipped(range);
        self.map.advise_range(Advice::PopulateRead, start, len).is_ok()
    }

    /// Asks for the cached pages of the range to be moved into huge ones. The kernel may
    /// decline, as it does for pages that are being written, and always before Linux 6.1.
    pub fn make_huge(&self, range: &Range<u64>) {
        let (start, len) = self.clipped(range);
        // SAFETY: the range lies in the map, and the advice changes none of its bytes.
        unsafe { libc::madvise(self.address(start as u64) as _, len, MADV_COLLAPSE) };
    }

    /// Takes the range's pages out of this process's resident memory. They stay cached.
    ///
    /// # Safety
    /// No part of the map may be lent, since a borrower's edits would be lost.
    pub unsafe fn release(&self, range: &Range<u64>) {
        let (start, len) = self.clipped(range);
        // SAFETY: nobody has written to the pages, so a later read finds the same bytes.
        drop(unsafe { self.map.unchecked_advise_range(UncheckedAdvice::DontNeed, start, len) });
    }

    /// The start and size of what the file has of the range.
    fn clipped(&self, range: &Range<u64>) -> (usize, usize) {
        let [start, end] = [range.start, range.end].map(|at| self.map.len().min(at as usize));
        (start, end - start)
    }
}

fn is_resident(address: usize) -> bool {
    let page = address - address % rustix::param::page_size();
    let mut state = 0;
    // SAFETY: one page is asked about, so one byte is written.
    unsafe { libc::mincore(page as _, 1, &raw mut state) == 0 && state & 1 == 1 }
}
