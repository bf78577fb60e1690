//! Parses and validates the header of one safetensors file.

use std::collections::{BTreeMap, HashSet};
use std::fmt;

use safetensors::Dtype;
use serde::Deserialize;
use serde::de::{self, MapAccess, Visitor};

use crate::{Error, File, Result};

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;
/// torch's limit.
const MAX_DIMENSIONS: usize = 64;

#[derive(Debug, Deserialize)]
pub(crate) struct Entry {
    pub dtype: Dtype,
    pub shape: Vec<u64>,
    pub data_offsets: (u64, u64),
}

#[derive(Debug, Default)]
pub(crate) struct Header {
    /// Where in the file `data_offsets` count from.
    pub data_start: u64,
    pub metadata: BTreeMap<String, String>,
    pub entries: Vec<(String, Entry)>,
}

impl Header {
    pub fn read(file: &File) -> Result<Self> {
        let damaged =
            |problem| Error::file(&file.path, format!("{problem}; download or save it again"));
        let size = file.stamp.size;
        let mut start = vec![0; size.min(64) as usize];
        file.read_at(&mut start, 0)?;
        let length = declared_length(&start, size).map_err(damaged)?;
        let mut json = vec![0; length as usize];
        file.read_at(&mut json, 8)?;
        let mut header: Self = serde_json::from_slice(&json).map_err(|error| {
            // serde quotes the file's text as it stands, however long.
            let cause: String = error.to_string().escape_debug().take(300).collect();
            damaged(format!("has an invalid header ({cause})"))
        })?;
        header.data_start = 8 + length;
        header.validate(size - header.data_start).map_err(damaged)?;
        Ok(header)
    }

    fn validate(&mut self, data_bytes: u64) -> Result<(), String> {
        self.entries.sort_by_key(|(_, entry)| entry.data_offsets);
        let mut names = HashSet::with_capacity(self.entries.len());
        let mut next = 0;
        for (name, Entry { dtype, shape, data_offsets: (start, end) }) in &self.entries {
            if !names.insert(name) {
                return Err(format!("lists tensor {name:?} twice"));
            }
            if shape.len() > MAX_DIMENSIONS {
                return Err(format!("gives tensor {name:?} over {MAX_DIMENSIONS} dimensions"));
            }
            if end < start || byte_size(*dtype, shape) != Some(end - start) {
                return Err(format!(
                    "gives tensor {name:?} bytes {start} to {end}, \
                     which is not the size of {dtype} in shape {shape:?}"
                ));
            }
            if *start != next {
                let fault = if *start < next { "overlaps" } else { "leaves a hole after" };
                return Err(format!("has tensor {name:?}, which {fault} the data before it"));
            }
            if *end > data_bytes {
                return Err(format!("is cut off: it ends before tensor {name:?} does"));
            }
            next = *end;
        }
        match data_bytes - next {
            0 => Ok(()),
            extra => Err(format!("has {extra} stray bytes after its last tensor")),
        }
    }
}

/// `None` unless the tensor is a whole number of bytes that torch can index.
fn byte_size(dtype: Dtype, shape: &[u64]) -> Option<u64> {
    let bitsize = dtype.bitsize() as u64;
    // Checked without the zeros, which would hide an absurd dimension.
    let bits = shape.iter().try_fold(bitsize, |bits, &size| bits.checked_mul(size.max(1)))?;
    let bits = if shape.contains(&0) { 0 } else { bits };
    bits.is_multiple_of(8).then_some(bits / 8)
}

/// The length of the header, or what the file is instead of a safetensors file.
fn declared_length(start: &[u8], size: u64) -> Result<u64, String> {
    let length = start.first_chunk().map(|bytes| u64::from_le_bytes(*bytes));
    let text = start.strip_prefix("\u{feff}".as_bytes()).unwrap_or(start).trim_ascii_start();
    let problem = match length {
        Some(length) if length <= MAX_HEADER_BYTES && 8 + length <= size => return Ok(length),
        Some(0..=MAX_HEADER_BYTES) => "is cut off inside its header",
        _ if size == 0 => "is empty",
        _ if text.starts_with(b"version https://git-lfs") => {
            "is a Git LFS pointer, not the weights (`git lfs pull` fetches them)"
        }
        _ if text.starts_with(b"<") => "is an HTML or XML page, not the weights",
        _ if text.starts_with(b"GGUF") => "is a GGUF file, not a safetensors file",
        _ if text.starts_with(b"PK\x03\x04") => "is a PyTorch or zip file, not a safetensors file",
        None => "is cut off inside its header",
        Some(_) => {
            "is not a safetensors file: its header would pass the limit of 100,000,000 bytes"
        }
    };
    Err(problem.into())
}

// By hand, because a derived map would hide a repeated name.
impl<'de> Deserialize<'de> for Header {
    fn deserialize<D: de::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Header {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object of tensors")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(name) = map.next_key::<String>()? {
            if name == "__metadata__" {
                self.metadata = map.next_value::<Option<_>>()?.unwrap_or_default();
            } else {
                let named = |error| de::Error::custom(format!("tensor {name}: {error}"));
                let entry = map.next_value().map_err(named)?;
                self.entries.push((name, entry));
            }
        }
        Ok(self)
    }
}
