//! What one read is asked for: rows of a file, and how far apart they go in memory.
#![allow(unsafe_code)]

use std::ops::{Deref, Range};
use std::ptr;

use crate::read::REQUEST;
use crate::{Piece, Rows};

/// It dereferences to the range of the file from its first byte to its last.
#[derive(Clone, Debug)]
pub(crate) struct Region {
    span: Range<u64>,
    pub rows: Rows,
}

impl Deref for Region {
    type Target = Range<u64>;

    fn deref(&self) -> &Range<u64> {
        &self.span
    }
}

impl From<Range<u64>> for Region {
    fn from(span: Range<u64>) -> Self {
        Self { span, rows: Rows::ONE }
    }
}

impl From<&Piece> for Region {
    fn from(piece: &Piece) -> Self {
        Self { span: piece.file_range(), rows: piece.rows }
    }
}

impl Region {
    pub fn is_contiguous(&self) -> bool {
        self.rows.count == 1
    }

    /// The size of a row.
    pub fn width(&self) -> u64 {
        self.end - self.start - (self.rows.count - 1) * self.rows.file_step
    }

    pub fn bytes(&self) -> u64 {
        self.width() * self.rows.count
    }

    /// Cuts it into regions of at most one request, each with its place in this one's memory.
    pub fn requests(&self) -> impl Iterator<Item = (u64, Self)> + use<> {
        let (start, width, rows) = (self.start, self.width(), self.rows);
        let together = REQUEST.saturating_sub(width) / rows.file_step.max(1) + 1;
        (0..rows.count).step_by(together as usize).flat_map(move |row| {
            let count = together.min(rows.count - row);
            (0..width).step_by(REQUEST as usize).map(move |column| {
                let start = start + row * rows.file_step + column;
                let end = start + (count - 1) * rows.file_step + REQUEST.min(width - column);
                let request = Self { span: start..end, rows: Rows { count, ..rows } };
                (row * rows.memory_step + column, request)
            })
        })
    }

    /// Copies the rows to `target`, from a copy or a map of their range at `source`.
    ///
    /// # Safety
    /// The source must be readable, and the caller must have the sole use of the rows' places.
    pub unsafe fn copy(&self, source: usize, target: usize) {
        let width = self.width() as usize;
        for row in 0..self.rows.count {
            let from = source + (row * self.rows.file_step) as usize;
            let to = target + (row * self.rows.memory_step) as usize;
            // SAFETY: the caller vouches for both sides.
            unsafe { ptr::copy_nonoverlapping(from as *const u8, to as *mut u8, width) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn places(region: &Region, at: u64) -> Vec<(Range<u64>, u64)> {
        let row = |n| {
            let start = region.start + n * region.rows.file_step;
            (start..start + region.width(), at + n * region.rows.memory_step)
        };
        (0..region.rows.count).map(row).collect()
    }

    #[test]
    fn rows_that_are_wider_than_a_request_are_cut() {
        let rows = Rows { count: 2, file_step: 3 * REQUEST, memory_step: 2 * REQUEST };
        let region = Region { span: 0..4 * REQUEST + 5, rows };
        let found: Vec<_> = region.requests().flat_map(|(at, part)| places(&part, at)).collect();
        let part =
            |start: u64, len, at: u64| (start * REQUEST..start * REQUEST + len, at * REQUEST);
        assert_eq!(found, [part(0, REQUEST, 0), part(1, 5, 1), part(3, REQUEST, 2), part(4, 5, 3)]);
    }
}
