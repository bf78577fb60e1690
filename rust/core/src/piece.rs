//! A copy from a file to a storage: one run of bytes, or many at even steps.

use std::ops::Range;

/// How a run of bytes repeats. A step is the distance from one row's start to the next one's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rows {
    pub count: u64,
    pub file_step: u64,
    pub memory_step: u64,
}

impl Rows {
    pub const ONE: Self = Self { count: 1, file_step: 0, memory_step: 0 };
}

/// Rows of `len` bytes. The first lies at `offset` in the file, and goes to `at` in the storage.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Piece {
    pub storage: usize,
    pub at: u64,
    pub len: u64,
    pub file: usize,
    pub offset: u64,
    pub rows: Rows,
}

impl Piece {
    /// Whether it has rows, they do not overlap, and they lie in a file and storage of these sizes.
    pub(crate) fn fits(&self, file_size: u64, storage_size: u64) -> bool {
        let Rows { count, file_step, memory_step } = self.rows;
        let fits = |start: u64, step: u64, size| {
            let last = count.checked_sub(1).and_then(|steps| steps.checked_mul(step));
            let end = last.and_then(|last| last.checked_add(start)?.checked_add(self.len));
            end.is_some_and(|end| end <= size) && (count == 1 || step >= self.len)
        };
        fits(self.offset, file_step, file_size) && fits(self.at, memory_step, storage_size)
    }

    /// The same copy, as one row if its rows touch on both sides.
    pub(crate) fn simplified(self) -> Self {
        let Rows { count, file_step, memory_step } = self.rows;
        if count == 1 || (file_step, memory_step) == (self.len, self.len) {
            return Self { len: self.bytes(), rows: Rows::ONE, ..self };
        }
        self
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.len * self.rows.count
    }

    /// From its first byte to its last in the file.
    pub(crate) fn file_range(&self) -> Range<u64> {
        self.offset..self.offset + (self.rows.count - 1) * self.rows.file_step + self.len
    }

    /// From its first byte to its last in the storage.
    pub(crate) fn storage_range(&self) -> Range<u64> {
        self.at..self.at + (self.rows.count - 1) * self.rows.memory_step + self.len
    }

    /// The ranges of the storage that it writes.
    pub(crate) fn targets(self) -> impl Iterator<Item = Range<u64>> {
        let Rows { count, memory_step: step, .. } = self.rows;
        let (count, len) = if step == self.len { (1, self.bytes()) } else { (count, self.len) };
        (0..count).map(move |row| self.at + row * step..self.at + row * step + len)
    }

    /// What it writes in `window` of the storage: the end of a row, whole rows, a row's start.
    pub(crate) fn within(&self, window: &Range<u64>) -> impl Iterator<Item = Self> + use<> {
        let (count, step) = (self.rows.count, self.rows.memory_step.max(self.len));
        let first = window.start.saturating_sub(self.at).div_ceil(step).min(count);
        let after = (window.end + step).saturating_sub(self.at + self.len) / step;
        let after = after.clamp(first, count);
        let clipped = |number: u64| {
            let row = self.some_rows(number..number + 1);
            let (at, end) = (row.at.max(window.start), (row.at + row.len).min(window.end));
            (at < end).then(|| Self { offset: row.offset + at - row.at, at, len: end - at, ..row })
        };
        let head = first.checked_sub(1).and_then(clipped);
        let whole = (first < after).then(|| self.some_rows(first..after));
        let tail = (after < count).then_some(after).and_then(clipped);
        [head, whole, tail].into_iter().flatten()
    }

    fn some_rows(&self, numbers: Range<u64>) -> Self {
        let offset = self.offset + numbers.start * self.rows.file_step;
        let at = self.at + numbers.start * self.rows.memory_step;
        let rows = Rows { count: numbers.end - numbers.start, ..self.rows };
        Self { at, offset, rows, ..*self }.simplified()
    }
}
