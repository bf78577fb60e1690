//! Which file range goes to which range of which storage.

use std::ops::Range;
use std::sync::Arc;

use crate::{CHUNK, Error, File, Piece, Result, Rows};

/// A storage, and a range of it.
pub(crate) type Window = (usize, Range<u64>);

/// Fills each chunk of its storages either wholly, with no byte written twice, or not at all.
///
/// Chunks are numbered through all the storages, in order.
#[derive(Clone, Debug)]
pub struct Plan {
    pub(crate) files: Vec<Arc<File>>,
    pub(crate) sizes: Vec<u64>,
    /// The number of each storage's first chunk, and then the count of all chunks.
    first_chunks: Vec<usize>,
    covered: Vec<bool>,
    /// None is empty.
    pub(crate) pieces: Vec<Piece>,
}

impl Plan {
    /// Drops the chunks that `pieces` do not tile exactly.
    pub fn new(files: Vec<Arc<File>>, sizes: Vec<u64>, mut pieces: Vec<Piece>) -> Result<Self> {
        let is_valid = |piece: &Piece| {
            let both = files.get(piece.file).zip(sizes.get(piece.storage));
            both.is_some_and(|(file, &size)| piece.fits(file.stamp.size, size))
        };
        if let Some(piece) = pieces.iter().find(|piece| !is_valid(piece)) {
            let problem = "lies outside its file or storage, or over itself";
            return Err(Error::Argument(format!("{piece:?} {problem}")));
        }
        pieces = pieces.into_iter().filter(|piece| piece.len > 0).map(Piece::simplified).collect();
        pieces.sort_unstable();
        pieces.dedup();
        let mut first_chunks = vec![0];
        for size in &sizes {
            first_chunks.push(first_chunks[first_chunks.len() - 1] + size.div_ceil(CHUNK) as usize);
        }
        let covered = vec![false; first_chunks[sizes.len()]];
        let mut plan = Self { files, sizes, first_chunks, covered, pieces };
        for parts in plan.parts_by_chunk().chunk_by(|a, b| a.0 == b.0) {
            plan.covered[parts[0].0] = plan.is_tiled_by(parts);
        }
        plan.only(&plan.covered)
    }

    /// Whether the parts of one chunk write each of its bytes once.
    fn is_tiled_by(&self, parts: &[(usize, Piece)]) -> bool {
        let first = &parts[0].1;
        // With the right total, no gap means no overlap. This also bounds the list below.
        if parts.iter().map(|(_, part)| part.bytes()).sum::<u64>() != self.chunk_len(first) {
            return false;
        }
        let mut targets: Vec<_> = parts.iter().flat_map(|(_, part)| part.targets()).collect();
        targets.sort_by_key(|target| target.start);
        targets.windows(2).all(|pair| pair[0].end == pair[1].start)
    }

    pub fn chunk_count(&self) -> usize {
        self.covered.len()
    }

    /// The part of this plan that fills the chunks marked in `keep`.
    pub fn only(&self, keep: &[bool]) -> Result<Self> {
        if keep.len() != self.chunk_count() {
            return Err(Error::Argument("one mark is needed for each chunk".into()));
        }
        let covered: Vec<_> = self.covered.iter().zip(keep).map(|(a, b)| a & b).collect();
        let mut pieces: Vec<Piece> = vec![];
        for (_, part) in self.cut(&self.windows(&covered)) {
            let next = |last: &Piece| {
                let (offset, at) = (last.offset + last.len, last.at + last.len);
                Piece { offset, at, len: part.len, ..*last }
            };
            match pieces.last_mut() {
                Some(last) if last.rows == Rows::ONE && next(last) == part => last.len += part.len,
                _ => pieces.push(part),
            }
        }
        // A file that no piece needs is left out, so that the plan does not keep it open.
        let (mut files, mut numbers) = (vec![], vec![None; self.files.len()]);
        for piece in &mut pieces {
            piece.file = *numbers[piece.file].get_or_insert_with(|| {
                files.push(self.files[piece.file].clone());
                files.len() - 1
            });
        }
        Ok(Self {
            files,
            sizes: self.sizes.clone(),
            first_chunks: self.first_chunks.clone(),
            covered,
            pieces,
        })
    }

    /// One plan for the same storages from two that fill different chunks.
    pub fn join(&self, other: &Self) -> Result<Self> {
        if self.sizes != other.sizes {
            return Err(Error::Argument("the plans are for different storages".into()));
        }
        let moved = other.pieces.iter().map(|p| Piece { file: p.file + self.files.len(), ..*p });
        let pieces = self.pieces.iter().copied().chain(moved).collect();
        Self::new([&self.files[..], &other.files].concat(), self.sizes.clone(), pieces)
    }

    /// The same plan, with each of the files `from` replaced by the one in its place in `to`.
    pub fn moved(&self, from: &[Arc<File>], to: &[Arc<File>]) -> Result<Self> {
        let twin = |file: &Arc<File>| {
            let found = from.iter().zip(to).find(|(old, _)| Arc::ptr_eq(old, file));
            let found = found.filter(|(old, new)| old.stamp.size == new.stamp.size);
            found.map(|(_, new)| new.clone())
        };
        let files = self.files.iter().map(twin).collect::<Option<_>>();
        let files = files.ok_or(Error::Argument("the files are not alike".into()))?;
        Ok(Self { files, ..self.clone() })
    }

    /// Whether each chunk is filled.
    pub fn covered(&self) -> Vec<bool> {
        self.covered.clone()
    }

    pub fn bytes(&self) -> u64 {
        self.pieces.iter().map(Piece::bytes).sum()
    }

    pub fn piece_count(&self) -> usize {
        self.pieces.len()
    }

    pub fn files(&self) -> &[Arc<File>] {
        &self.files
    }

    /// The file that the first byte of `chunk` comes from.
    pub fn source(&self, chunk: usize) -> Option<&File> {
        let found =
            self.parts().find(|(number, part)| *number == chunk && part.at.is_multiple_of(CHUNK));
        found.map(|(_, part)| &*self.files[part.file])
    }

    /// The ranges that are read, gaps between rows included, joined and in file order.
    pub fn ranges(&self) -> Vec<(usize, Range<u64>)> {
        let mut ranges: Vec<_> = self.pieces.iter().map(|p| (p.file, p.file_range())).collect();
        ranges.sort_unstable_by_key(|(file, range)| (*file, range.start));
        ranges.dedup_by(|(file, range), (last_file, last)| {
            let touches = file == last_file && range.start <= last.end;
            if touches {
                last.end = last.end.max(range.end);
            }
            touches
        });
        ranges
    }

    /// Each run of neighbouring chunks that are marked, in order.
    pub(crate) fn windows(&self, marks: &[bool]) -> Vec<Window> {
        let mut windows = vec![];
        for (storage, (&size, ends)) in
            self.sizes.iter().zip(self.first_chunks.windows(2)).enumerate()
        {
            let mut start = 0;
            for run in marks[ends[0]..ends[1]].chunk_by(|a, b| a == b) {
                let end = size.min(start + run.len() as u64 * CHUNK);
                windows.extend(run[0].then_some((storage, start..end)));
                start = end;
            }
        }
        windows
    }

    /// What the pieces write in `windows`, which are in order, each with its window's number.
    pub(crate) fn cut(&self, windows: &[Window]) -> impl Iterator<Item = (usize, Piece)> {
        self.pieces.iter().flat_map(move |piece| {
            let Range { start, end } = piece.storage_range();
            let first = windows.partition_point(|(n, w)| (*n, w.end) <= (piece.storage, start));
            let after = windows.partition_point(|(n, w)| (*n, w.start) < (piece.storage, end));
            (first..after).flat_map(move |n| piece.within(&windows[n].1).map(move |part| (n, part)))
        })
    }

    /// The pieces cut at chunk boundaries, each with its chunk's number.
    pub(crate) fn parts(&self) -> impl Iterator<Item = (usize, Piece)> {
        self.pieces.iter().flat_map(move |piece| {
            let Range { start, end } = piece.storage_range();
            (start / CHUNK..end.div_ceil(CHUNK)).flat_map(move |chunk| {
                let number = self.first_chunks[piece.storage] + chunk as usize;
                piece.within(&(chunk * CHUNK..(chunk + 1) * CHUNK)).map(move |part| (number, part))
            })
        })
    }

    /// The same, in the order of their chunks.
    pub(crate) fn parts_by_chunk(&self) -> Vec<(usize, Piece)> {
        let mut parts: Vec<_> = self.parts().collect();
        parts.sort_by_key(|(chunk, _)| *chunk);
        parts
    }

    /// The size of the chunk that `part` lies in.
    pub(crate) fn chunk_len(&self, part: &Piece) -> u64 {
        CHUNK.min(self.sizes[part.storage] - part.at / CHUNK * CHUNK)
    }
}
