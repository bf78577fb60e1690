//! A file's memory map, and which of its pages the kernel has cached.
#![allow(unsafe_code)]

use std::ops::Range;

use memmap2::{MmapOptions, MmapRaw};

use crate::sigbus::Watch;
use crate::{Error, File, Result};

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

    /// Judged from a few pages inside the range, or `None` if the kernel will not say.
    pub fn is_cached(&self, range: &Range<u64>) -> Option<bool> {
        let len = range.end - range.start;
        let sampled = |eighth| is_resident(self.address(range.start + len * eighth / 8));
        self.tells_residency.then(|| [1, 4, 7].into_iter().all(sampled))
    }
}

fn is_resident(address: usize) -> bool {
    let page = address - address % rustix::param::page_size();
    let mut state = 0;
    // SAFETY: one page is asked about, so one byte is written.
    unsafe { libc::mincore(page as _, 1, &raw mut state) == 0 && state & 1 == 1 }
}
