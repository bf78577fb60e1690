//! Groups many small ranges into blocks that a few large reads fill.

use std::ops::Range;

use crate::read::aligned;
use crate::{Catalog, Error, Plan, Result};

/// Large enough to hide the cost of a hand-over, small enough to start the consumer early.
const BATCH_BYTES: u64 = 8 << 20;

/// A file range and its place in the block.
#[derive(Clone, Debug)]
pub(crate) struct Extent {
    pub file: usize,
    pub range: Range<u64>,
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
                    let extents = vec![Extent { file: tensor.file, range: pages, at: 0 }];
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
            extent.range.end = extent.range.end.max(pages.end);
            self.size = extent.range.end - extent.range.start;
        }
        fits
    }

    /// Batches that gather a plan's pieces in storage order, so that device copies are large.
    pub fn of_plan(plan: &Plan, staging_bytes: usize) -> Vec<Self> {
        let limit = limit(staging_bytes);
        let empty = || Self { has_digests: true, ..Self::default() };
        let (mut batches, mut batch) = (vec![], empty());
        for piece in &plan.pieces {
            let mut done = 0;
            while done < piece.len {
                let len = (piece.len - done).min(limit - batch.size);
                let (offset, start, at) = (piece.offset + done, piece.at + done, batch.size);
                batch.extents.push(Extent { file: piece.file, range: offset..offset + len, at });
                match batch.items.last_mut() {
                    Some(last) if (last.owner, last.start + last.len) == (piece.storage, start) => {
                        last.len += len;
                    }
                    _ => batch.items.push(Item { owner: piece.storage, start, at, len }),
                }
                batch.size += len;
                done += len;
                if batch.size == limit {
                    batches.push(std::mem::replace(&mut batch, empty()));
                }
            }
        }
        batches.extend((batch.size > 0).then_some(batch));
        batches
    }
}
