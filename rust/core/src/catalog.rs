//! Where each tensor of a checkpoint lies.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::Arc;

use safetensors::Dtype;

use crate::error::quoted;
use crate::header::{Budget, Header};
use crate::parallel::{self, Poll};
use crate::{Error, File, ReadOptions, Reader, Result};

/// Opening waits on storage, not on a core.
const OPENERS: usize = 16;

#[derive(Debug, PartialEq, Eq)]
pub struct Tensor {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<u64>,
    pub file: usize,
    /// From the start of the file.
    pub offset: u64,
    pub len: u64,
}

#[derive(Debug)]
pub struct Catalog {
    pub files: Vec<Arc<File>>,
    /// Each file's `__metadata__`.
    pub metadata: Vec<BTreeMap<String, String>>,
    /// Sorted by name, which keeps a module's tensors together on every rank.
    pub tensors: Vec<Tensor>,
    header_hashes: Vec<u64>,
}

impl Catalog {
    /// Whether both have the same tensors in the same places, as saves of one trainer do.
    pub fn is_like(&self, other: &Self) -> bool {
        let size = |file: &Arc<File>| file.stamp.size;
        self.tensors == other.tensors
            && self.files.iter().map(size).eq(other.files.iter().map(size))
    }

    /// Opens and validates `shards`, each a path and a prefix for its names.
    ///
    /// `owners` is the index: for a prefixed name, the shard that it comes from.
    pub fn open(
        shards: &[(PathBuf, String)],
        owners: &HashMap<String, usize>,
        poll: Poll,
    ) -> Result<Self> {
        let budget = Budget::default();
        // Errors are kept as values so that the first shard's is the one reported.
        let opened = parallel::map(shards, OPENERS, poll, |(path, _), (): &mut ()| {
            Ok(File::open(path).and_then(|file| Ok((Header::read(&file, &budget)?, file))))
        })?;
        let mut catalog =
            Self { files: vec![], metadata: vec![], tensors: vec![], header_hashes: vec![] };
        let mut indexed = 0;
        for (number, (opened, (_, prefix))) in opened.into_iter().zip(shards).enumerate() {
            let (header, file) = opened?;
            for (mut name, entry) in header.entries {
                name.insert_str(0, prefix);
                let owner = owners.get(&name);
                if owner.is_none_or(|&owner| owner == number) {
                    indexed += usize::from(owner.is_some());
                    let (start, end) = entry.data_offsets;
                    catalog.tensors.push(Tensor {
                        name,
                        dtype: entry.dtype,
                        shape: entry.shape,
                        file: number,
                        offset: header.data_start + start,
                        len: end - start,
                    });
                }
            }
            catalog.files.push(Arc::new(file));
            catalog.metadata.push(header.metadata);
            catalog.header_hashes.push(header.hash);
        }
        catalog.tensors.sort_by(|a, b| a.name.cmp(&b.name));
        catalog.check_unique()?;
        if indexed < owners.len() {
            catalog.check_index(owners)?;
        }
        Ok(catalog)
    }

    /// A reader that also accepts files that have been renamed, linked or given other permissions.
    ///
    /// Those move a file's change time, but so does a write whose modification time is set back.
    /// The header must be the same, so such a file is read whole as it is now, and digests judge it.
    pub fn reader(&self, options: ReadOptions) -> Result<Reader> {
        let mut reader = Reader::new(&self.files, options)?;
        for (number, (file, &hash)) in self.files.iter().zip(&self.header_hashes).enumerate() {
            let now = file.stamp_now()?;
            if now != file.stamp && now.has_size_and_time_of(&file.stamp) {
                if !Header::read(file, &Budget::default()).is_ok_and(|header| header.hash == hash) {
                    return Err(file.changed());
                }
                reader.accept(number, now);
            }
        }
        Ok(reader)
    }

    fn check_unique(&self) -> Result<()> {
        if let Some([first, second]) = self.tensors.windows(2).find(|t| t[0].name == t[1].name) {
            let (name, other) = (quoted(&first.name), &self.files[second.file].path);
            return Err(Error::file(
                &self.files[first.file].path,
                format!(
                    "and {other:?} both hold tensor {name}, and no index says which counts; \
                     remove the stale file"
                ),
            ));
        }
        Ok(())
    }

    fn check_index(&self, owners: &HashMap<String, usize>) -> Result<()> {
        let held = |name: &String| self.tensors.binary_search_by(|t| t.name.cmp(name)).is_ok();
        // Savers leave a tied head out of the shards. A model that needs its own says so later.
        let is_lacking = |name: &String| !name.ends_with("lm_head.weight") && !held(name);
        let Some((name, &owner)) = owners.iter().filter(|(name, _)| is_lacking(name)).min() else {
            return Ok(());
        };
        let file = self.files.get(owner).ok_or(Error::Argument(format!("no shard {owner}")))?;
        let name = quoted(name);
        let problem =
            format!("lacks tensor {name}, which the index puts there; download both again");
        Err(Error::file(&file.path, problem))
    }

    /// The tensors that start with a prefix in `include` and with none in `exclude`.
    pub fn select(&self, include: &[String], exclude: &[String]) -> Vec<usize> {
        let mut chosen = vec![false; self.tensors.len()];
        for (prefixes, verdict) in [(include, true), (exclude, false)] {
            for prefix in prefixes {
                let first = self.tensors.partition_point(|t| t.name < *prefix);
                let count = self.tensors[first..].partition_point(|t| t.name.starts_with(prefix));
                chosen[first..first + count].fill(verdict);
            }
        }
        (0..chosen.len()).filter(|&number| chosen[number]).collect()
    }
}
