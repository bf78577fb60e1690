//! Carries out plans on a GPU, through a little host memory that stays pinned.
//!
//! Each thread has a lane of the ring: one or two slots, and a stream. It reads a batch into a
//! slot, starts the batch's copies, and comes back to that slot once they have finished.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::driver::{Context, Copies};
use crate::parallel::{self, Poll};
use crate::read::{ALIGN, Scratch};
use crate::staging::Pages;
use crate::{Batch, Error, Item, Plan, ReadOptions, Reader, Result, Span};

/// Large enough to hide the driver's calls, and small enough to stay in a core's cache.
const SLOT_BYTES: usize = 2 << 20;
/// As many reads in flight keep a fast disk busy.
const FEWEST_SLOTS: usize = 16;
/// A thread fills one slot while the device reads the other.
const SLOTS_PER_LANE: usize = 2;
/// Batches of a plan that are looked for in the page cache, to choose the number of threads.
const SAMPLES: usize = 64;

/// Where a storage lies.
#[derive(Debug)]
pub enum Place<'a> {
    Host(Span<'a>),
    Device { address: u64, len: u64 },
}

impl Place<'_> {
    fn len(&self) -> u64 {
        match self {
            Self::Host(span) => span.len,
            Self::Device { len, .. } => *len,
        }
    }
}

pub struct Ring {
    /// Our own pages and not the driver's, because direct reads may be refused into those.
    pages: ManuallyDrop<Pages>,
    slots: usize,
    slot_bytes: usize,
    context: Context,
}

struct Job<'a> {
    batch: Batch,
    reader: &'a Reader,
    storages: &'a [Place<'a>],
}

impl Ring {
    /// Pins what `threads` can use, and at most `limit` bytes.
    pub fn new(context: Context, limit: usize, threads: usize) -> Result<Self> {
        let page = ALIGN as usize;
        let slot_bytes = (limit / FEWEST_SLOTS / page * page).clamp(page, SLOT_BYTES);
        let slots = threads.saturating_mul(SLOTS_PER_LANE).max(FEWEST_SLOTS);
        let slots = slots.min(limit / slot_bytes);
        if slots == 0 {
            return Err(Error::Argument(format!("a ring needs at least {ALIGN} bytes")));
        }
        let pages = Pages::new(slots * slot_bytes)?;
        // SAFETY: the pages are ours, and `drop` unmaps them only once they are unpinned.
        unsafe {
            // After a fork, an older kernel would move our writes off the pages that are pinned.
            libc::madvise(pages.address() as _, slots * slot_bytes, libc::MADV_DONTFORK);
            context.enter()?.pin(pages.address(), slots * slot_bytes)?;
        }
        Ok(Self { pages: ManuallyDrop::new(pages), slots, slot_bytes, context })
    }

    pub fn size(&self) -> usize {
        self.slots * self.slot_bytes
    }

    /// Writes each plan to its storages, and returns the bytes that each read past the page cache.
    ///
    /// The writes follow all work that the device already has, and have finished on return, also
    /// after an error, unless the driver refuses to wait. Digests must judge what was written.
    ///
    /// # Safety
    /// Each place on the device must be memory of this ring's device that nothing else uses.
    pub unsafe fn replay(
        &mut self,
        plans: &[(&Plan, Vec<Place>)],
        options: ReadOptions,
        poll: Poll,
    ) -> Result<Vec<u64>> {
        let readers = plans.iter().map(|(plan, _)| Reader::new(plan.files(), options));
        let readers = readers.collect::<Result<Vec<_>>>()?;
        let (mut jobs, mut threads) = (vec![], 1);
        for ((plan, storages), reader) in plans.iter().zip(&readers) {
            if !storages.iter().map(Place::len).eq(plan.sizes.iter().copied()) {
                return Err(Error::Argument("the storages do not have the plan's sizes".into()));
            }
            // A batch takes a quarter of the staging that it is made for.
            let batches = Batch::of_plan(plan, 4 * self.slot_bytes);
            threads = threads.max(reader.threads(seem_cached(&batches, reader)));
            jobs.extend(batches.into_iter().map(|batch| Job { batch, reader, storages }));
        }
        let (lanes, taken) = (threads.min(self.slots), AtomicUsize::new(0));
        let slots = (self.slots / lanes).min(SLOTS_PER_LANE);

        let current = self.context.enter()?;
        current.synchronize()?;
        let outcome = parallel::map(&jobs, lanes, poll, |job, lane: &mut Option<Lane>| {
            let lane = match lane {
                Some(lane) => lane,
                None => lane.insert(Lane::new(self, taken.fetch_add(1, Relaxed), slots)?),
            };
            // SAFETY: each thread has a lane of its own, the sizes agree, a plan writes no byte
            // twice, and the caller vouches for the device's memory.
            unsafe { lane.carry_out(job) }
        });
        outcome.and(current.synchronize())?;
        Ok(readers.iter().map(|reader| reader.uncached_bytes().sum()).collect())
    }
}

impl Drop for Ring {
    /// Where the driver refuses, the pages are left mapped, since the device may still read them.
    fn drop(&mut self) {
        let Ok(current) = self.context.enter() else { return };
        // SAFETY: no copy is running once the context is idle, and nothing uses the pages again.
        unsafe {
            if current.synchronize().and_then(|()| current.unpin(self.pages.address())).is_ok() {
                ManuallyDrop::drop(&mut self.pages);
            }
        }
    }
}

/// Asking about every batch would keep the device waiting.
fn seem_cached(batches: &[Batch], reader: &Reader) -> bool {
    let sampled = batches.iter().step_by(batches.len().div_ceil(SAMPLES).max(1));
    let mut extents = sampled.filter_map(|batch| batch.extents.first());
    extents.all(|extent| reader.is_cached(extent.file, &extent.range))
}

/// One thread's part of the ring. Event `n` follows the last copy from slot `n`.
struct Lane<'a> {
    copies: Copies<'a>,
    address: usize,
    slots: usize,
    slot_bytes: usize,
    next: usize,
    scratch: Scratch,
}

impl<'a> Lane<'a> {
    fn new(ring: &'a Ring, number: usize, slots: usize) -> Result<Self> {
        assert!((number + 1) * slots <= ring.slots);
        Ok(Self {
            copies: Copies::new(&ring.context, slots)?,
            address: ring.pages.address() + number * slots * ring.slot_bytes,
            slots,
            slot_bytes: ring.slot_bytes,
            next: 0,
            scratch: Scratch::default(),
        })
    }

    /// # Safety
    /// The caller must have the sole use of the lane's slots and of the batch's destinations,
    /// until the context is synchronized. After an error, the lane must not be used again.
    unsafe fn carry_out(&mut self, Job { batch, reader, storages }: &Job) -> Result<()> {
        assert!(batch.size as usize <= self.slot_bytes);
        let slot = self.next;
        let address = self.address + slot * self.slot_bytes;
        self.next = (slot + 1) % self.slots;
        self.copies.wait(slot)?;
        for extent in &batch.extents {
            for (within, request) in extent.range.requests() {
                let into = address + (extent.at + within) as usize;
                // SAFETY: the batch fits in the slot, which the device has finished reading.
                unsafe { reader.read(extent.file, &request, into, &mut self.scratch)? };
            }
        }
        for &Item { owner, start, at, len } in &batch.items {
            let (from, len) = (address + at as usize, len as usize);
            // SAFETY: the item lies in the slot and in its storage, and the slot is not written
            // again before the event below has passed.
            unsafe {
                match &storages[owner] {
                    Place::Device { address, .. } => {
                        self.copies.start(address + start, from, len)?;
                    }
                    Place::Host(span) => {
                        let to = span.address + start as usize;
                        ptr::copy_nonoverlapping(from as *const u8, to as *mut u8, len);
                    }
                }
            }
        }
        self.copies.mark(slot)
    }
}
