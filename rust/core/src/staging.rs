//! A bounded pool of page-aligned host memory.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use memmap2::{Advice, MmapMut, MmapRaw};
use parking_lot::Mutex;

use crate::mapping::Mapping;
use crate::read::ALIGN;
use crate::{Error, Result};

const HUGE_PAGE: usize = 2 << 20;

/// Anonymous memory that is committed as it is touched, on huge pages if it can fill one.
pub(crate) struct Pages {
    map: MmapRaw,
    alignment: usize,
}

impl Pages {
    pub fn new(bytes: usize) -> Result<Self> {
        // A small block on a huge page of its own would cost all of that page.
        let alignment = if bytes >= HUGE_PAGE { HUGE_PAGE } else { 1 };
        let map = MmapMut::map_anon(bytes.saturating_add(alignment - 1));
        let map = MmapRaw::from(map.map_err(|source| Error::Memory { bytes, source })?);
        if bytes >= HUGE_PAGE {
            // Only a hint: a kernel without huge pages refuses it.
            drop(map.advise(Advice::HugePage));
        }
        Ok(Self { map, alignment })
    }

    pub fn address(&self) -> usize {
        (self.map.as_ptr() as usize).next_multiple_of(self.alignment)
    }
}

/// One range of addresses, so that one call pins all of it.
pub struct Staging {
    pages: Pages,
    size: usize,
    /// The start and end of each free range. No two touch.
    free: Mutex<BTreeMap<usize, usize>>,
}

impl Staging {
    pub fn new(bytes: usize) -> Result<Arc<Self>> {
        let size = bytes - bytes % ALIGN as usize;
        if size == 0 {
            return Err(Error::Argument(format!("staging needs at least {ALIGN} bytes")));
        }
        let free = Mutex::new(BTreeMap::from([(0, size)]));
        Ok(Arc::new(Self { pages: Pages::new(size)?, size, free }))
    }

    pub fn address(&self) -> usize {
        self.pages.address()
    }

    pub fn size(&self) -> usize {
        self.size
    }

    /// The lowest free range that fits, so that a pool touches only the pages it needs.
    pub(crate) fn take(self: &Arc<Self>, bytes: usize) -> Option<Block> {
        let len = bytes;
        let bytes = len.max(1).next_multiple_of(ALIGN as usize);
        let mut free = self.free.lock();
        let (&start, &end) = free.iter().find(|(start, end)| *end - *start >= bytes)?;
        free.remove(&start);
        if start + bytes < end {
            free.insert(start + bytes, end);
        }
        let backing = Backing::Staged(self.clone(), start..start + bytes);
        Some(Block { address: self.address() + start, len, backing })
    }

    fn give_back(&self, Range { mut start, end }: Range<usize>) {
        let mut free = self.free.lock();
        let end = free.remove(&end).unwrap_or(end);
        if let Some((&before, &its_end)) = free.range(..start).next_back()
            && its_end == start
        {
            start = before;
        }
        free.insert(start, end);
    }
}

/// Memory that keeps its bytes until it is dropped.
pub struct Block {
    address: usize,
    len: usize,
    backing: Backing,
}

enum Backing {
    Staged(Arc<Staging>, Range<usize>),
    Overflow { _pages: Pages },
    Lent { _mapping: Arc<Mapping> },
}

impl Block {
    /// Pageable memory, for when the pool has no room.
    pub(crate) fn overflow(bytes: usize) -> Result<Self> {
        let pages = Pages::new(bytes)?;
        Ok(Self {
            address: pages.address(),
            len: bytes,
            backing: Backing::Overflow { _pages: pages },
        })
    }

    pub(crate) fn lent(mapping: Arc<Mapping>, range: &Range<u64>) -> Self {
        let (address, len) = (mapping.address(range.start), (range.end - range.start) as usize);
        Self { address, len, backing: Backing::Lent { _mapping: mapping } }
    }

    pub fn address(&self) -> usize {
        self.address
    }

    pub fn size(&self) -> usize {
        self.len
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if let Backing::Staged(staging, range) = &self.backing {
            staging.give_back(range.clone());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn freed_neighbours_join_in_any_order() {
        for order in [[0, 1, 2], [2, 1, 0], [0, 2, 1], [1, 0, 2]] {
            let staging = Staging::new(3 * 4096).unwrap();
            let mut blocks = [(); 3].map(|()| staging.take(4000));
            assert!(blocks.iter().all(Option::is_some));
            for number in order {
                assert!(staging.take(3 * 4096).is_none());
                blocks[number] = None;
            }
            assert_eq!(staging.take(3 * 4096).unwrap().address(), staging.address());
        }
    }
}
