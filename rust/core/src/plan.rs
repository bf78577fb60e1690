//! Which file range goes to which range of which storage.

use std::ops::Range;
use std::sync::Arc;

use crate::{CHUNK, Error, File, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Piece {
    pub file: usize,
    pub offset: u64,
    pub storage: usize,
    pub at: u64,
    pub len: u64,
}

/// Fills each chunk of its storages either wholly, with no byte written twice, or not at all.
///
/// Chunks are numbered through all the storages, in order.
#[derive(Clone, Debug)]
pub struct Plan {
    pub(crate) files: Vec<Arc<File>>,
    pub(crate) sizes: Vec<u64>,
    /// The number of each storage's first chunk, and then the count of all chunks.
    first_chunks: Vec<usize>,
    /// In storage order.
    pub(crate) pieces: Vec<Piece>,
}

impl Plan {
    /// Drops the chunks that `pieces` do not tile exactly.
    pub fn new(files: Vec<Arc<File>>, sizes: Vec<u64>, mut pieces: Vec<Piece>) -> Result<Self> {
        let within = |start: u64, len, size| start.checked_add(len).is_some_and(|end| end <= size);
        let is_valid = |p: &Piece| {
            files.get(p.file).is_some_and(|file| within(p.offset, p.len, file.stamp.size))
                && sizes.get(p.storage).is_some_and(|&size| within(p.at, p.len, size))
        };
        if let Some(piece) = pieces.iter().find(|piece| !is_valid(piece)) {
            return Err(Error::Argument(format!("{piece:?} lies outside its file or storage")));
        }
        pieces.sort_unstable_by_key(|p| (p.storage, p.at, p.len, p.file, p.offset));
        pieces.dedup();
        let mut first_chunks = vec![0];
        for size in &sizes {
            first_chunks.push(first_chunks[first_chunks.len() - 1] + size.div_ceil(CHUNK) as usize);
        }
        let plan = Self { files, sizes, first_chunks, pieces };

        // How far each chunk is filled, or `None` after a gap or an overlap.
        let mut filled = vec![Some(0); plan.chunk_count()];
        let mut tiled = vec![false; plan.chunk_count()];
        for (chunk, part) in plan.parts() {
            let follows = filled[chunk] == Some(part.at % CHUNK);
            filled[chunk] = follows.then_some(part.at % CHUNK + part.len);
            tiled[chunk] = filled[chunk] == Some(plan.chunk_len(&part));
        }
        plan.only(&tiled)
    }

    pub fn chunk_count(&self) -> usize {
        self.first_chunks[self.sizes.len()]
    }

    /// The part of this plan that fills the chunks marked in `keep`.
    pub fn only(&self, keep: &[bool]) -> Result<Self> {
        if keep.len() != self.chunk_count() {
            return Err(Error::Argument("one mark is needed for each chunk".into()));
        }
        let mut pieces: Vec<Piece> = vec![];
        for (_, part) in self.parts().filter(|(chunk, _)| keep[*chunk]) {
            let end = |p: &Piece| (p.file, p.offset + p.len, p.storage, p.at + p.len);
            match pieces.last_mut() {
                Some(last) if end(last) == end(&Piece { len: 0, ..part }) => last.len += part.len,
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

    /// Whether each chunk is filled.
    pub fn covered(&self) -> Vec<bool> {
        let mut covered = vec![false; self.chunk_count()];
        self.parts().for_each(|(chunk, _)| covered[chunk] = true);
        covered
    }

    pub fn bytes(&self) -> u64 {
        self.pieces.iter().map(|piece| piece.len).sum()
    }

    pub fn files(&self) -> &[Arc<File>] {
        &self.files
    }

    /// The file that the first byte of `chunk` comes from.
    pub fn source(&self, chunk: usize) -> Option<&File> {
        let found = self.parts().find(|(number, _)| *number == chunk);
        found.map(|(_, part)| &*self.files[part.file])
    }

    /// The ranges that are read, joined where they touch, in file order.
    pub fn ranges(&self) -> Vec<(usize, Range<u64>)> {
        let mut pieces = self.pieces.clone();
        pieces.sort_unstable_by_key(|piece| (piece.file, piece.offset));
        let mut ranges: Vec<(usize, Range<u64>)> = vec![];
        for Piece { file, offset, len, .. } in pieces {
            match ranges.last_mut() {
                Some((last, range)) if *last == file && offset <= range.end => {
                    range.end = range.end.max(offset + len);
                }
                _ => ranges.push((file, offset..offset + len)),
            }
        }
        ranges
    }

    /// The pieces cut at chunk boundaries, each with its chunk's number, in storage order.
    pub(crate) fn parts(&self) -> impl Iterator<Item = (usize, Piece)> {
        self.pieces.iter().filter(|piece| piece.len > 0).flat_map(move |piece| {
            let end = piece.at + piece.len;
            (piece.at / CHUNK..end.div_ceil(CHUNK)).map(move |chunk| {
                let at = piece.at.max(chunk * CHUNK);
                let len = end.min((chunk + 1) * CHUNK) - at;
                let part = Piece { offset: piece.offset + at - piece.at, at, len, ..*piece };
                (self.first_chunks[piece.storage] + chunk as usize, part)
            })
        })
    }

    /// The size of the chunk that `part` lies in.
    pub(crate) fn chunk_len(&self, part: &Piece) -> u64 {
        CHUNK.min(self.sizes[part.storage] - part.at / CHUNK * CHUNK)
    }
}
