//! Groups many small ranges into blocks that a few large reads fill.

use std::ops::Range;

use crate::read::aligned;
use crate::region::Region;
use crate::{Catalog, Error, Plan, Result};

/// Large enough to hide the cost of a hand-over, small enough to start the consumer early.
const BATCH_BYTES: u64 = 8 << 20;

/// A region of a file, and the place of its first row in the block.
#[derive(Clone, Debug)]
pub(crate) struct Extent {
    pub file: usize,
    pub range: Region,
    pub at: u64,
}

/// `len` bytes of tensor or storage `owner`, from its byte `start`, lie at `at` in the block.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Item {
    pub owner: usize,
    pub start: u64,
    pub at: u64,
    pub len: u64,
}

#[derive(Debug, Default)]
pub struct Batch {
    pub items: Vec<Item>,
    pub size: u64,
    pub(crate) extents: Vec<Extent>,
    /// Digests will judge these bytes, so a file that was merely touched is no error.
    pub(crate) has_digests: bool,
}

fn limit(staging_bytes: usize) -> u64 {
    aligned(&(0..BATCH_BYTES.min(staging_bytes as u64 / 4).max(1))).end
}

impl Batch {
    /// Batches that deliver the tensors in `order`, each a run of whole pages of one file.
    ///
    /// With `split`, a tensor larger than a batch arrives in parts.
    pub fn of_tensors(
        catalog: &Catalog,
        order: &[usize],
        staging_bytes: usize,
        split: bool,
    ) -> Result<Vec<Self>> {
        let limit = limit(staging_bytes);
        let mut batches: Vec<Self> = vec![];
        for &owner in order {
            let tensor = catalog.tensors.get(owner);
            let tensor = tensor.ok_or_else(|| Error::Argument(format!("no tensor {owner}")))?;
            let step = if split { limit } else { tensor.len.max(1) };
            for start in (0..tensor.len.max(1)).step_by(step as usize) {
                let (offset, len) = (tensor.offset + start, step.min(tensor.len - start));
                let pages = aligned(&(offset..offset + len));
                if !batches.last_mut().is_some_and(|last| last.grow(tensor.file, &pages, limit)) {
                    let size = pages.end - pages.start;
                    let extents = vec![Extent { file: tensor.file, range: pages.into(), at: 0 }];
                    batches.push(Self { items: vec![], size, extents, has_digests: false });
                }
                if let Some(batch) = batches.last_mut() {
                    let at = offset - batch.extents[0].range.start;
                    batch.items.push(Item { owner, start, at, len });
                }
            }
        }
        Ok(batches)
    }

    /// Takes in `pages` if they continue this batch's run and fit.
    fn grow(&mut self, file: usize, pages: &Range<u64>, limit: u64) -> bool {
        let extent = &mut self.extents[0];
        let continues = (extent.range.start..=extent.range.end).contains(&pages.start);
        let fits = extent.file == file && continues && pages.end - extent.range.start <= limit;
        if fits {
            extent.range = (extent.range.start..extent.range.end.max(pages.end)).into();
            self.size = extent.range.end - extent.range.start;
        }
        fits
    }

    /// Batches that gather a plan's pieces in storage order, so that device copies are large.
    pub fn of_plan(plan: &Plan, staging_bytes: usize) -> Vec<Self> {
        let limit = limit(staging_bytes);
        let mut batches: Vec<Self> = vec![];
        // Each item as a window of its storage, and its batch and place there.
        let (mut windows, mut places) = (vec![], vec![]);
        for (owner, Range { mut start, end }) in plan.windows(&plan.covered()) {
            while start < end {
                if batches.last().is_none_or(|last| last.size == limit) {
                    batches.push(Self { has_digests: true, ..Self::default() });
                }
                let number = batches.len() - 1;
                let batch = &mut batches[number];
                let (at, len) = (batch.size, (end - start).min(limit - batch.size));
                batch.items.push(Item { owner, start, at, len });
                windows.push((owner, start..start + len));
                places.push((number, at));
                batch.size += len;
                start += len;
            }
        }
        for (window, part) in plan.cut(&windows) {
            let (batch, at) = places[window];
            let at = at + part.at - windows[window].1.start;
            batches[batch].extents.push(Extent { file: part.file, range: Region::from(&part), at });
        }
        batches
    }
}
