//! Parses and validates the header of one safetensors file.

use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use safetensors::Dtype;
use serde::Deserialize;
use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};

use crate::error::quoted;
use crate::{Error, File, Result};

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;
/// torch's limit.
const MAX_DIMENSIONS: usize = 64;
/// No less than the `safetensors` package reads. The format itself needs three levels.
const MAX_NESTING: usize = 128;
/// Tensors and metadata keys in all shards: four times what the largest real checkpoint has.
const MAX_ENTRIES: u64 = 2_000_000;
/// Room for that many entries with long names.
const MAX_ALL_HEADER_BYTES: u64 = 500_000_000;

/// What the headers of one checkpoint have used of the limits that they share.
#[derive(Default)]
pub(crate) struct Budget {
    bytes: AtomicU64,
    entries: AtomicU64,
}

impl Budget {
    fn spend_entry<E: de::Error>(&self) -> Result<(), E> {
        if self.entries.fetch_add(1, Relaxed) < MAX_ENTRIES {
            return Ok(());
        }
        Err(E::custom("the checkpoint is over the limit of 2,000,000 tensors and metadata keys"))
    }
}

#[derive(Debug, Deserialize)]
pub(crate) struct Entry {
    pub dtype: Dtype,
    #[serde(deserialize_with = "shape")]
    pub shape: Vec<u64>,
    pub data_offsets: (u64, u64),
}

#[derive(Debug, Default)]
pub(crate) struct Header {
    /// Where in the file `data_offsets` count from.
    pub data_start: u64,
    /// Of its text, for comparisons within one process.
    pub hash: u64,
    pub metadata: BTreeMap<String, String>,
    pub entries: Vec<(String, Entry)>,
}

impl Header {
    pub fn read(file: &File, budget: &Budget) -> Result<Self> {
        let damaged =
            |problem| Error::file(&file.path, format!("{problem}; download or save it again"));
        let size = file.stamp.size;
        let mut start = vec![0; size.min(64) as usize];
        file.read_at(&mut start, 0)?;
        let length = declared_length(&start, size).map_err(damaged)?;
        if budget.bytes.fetch_add(length, Relaxed) + length > MAX_ALL_HEADER_BYTES {
            let problem = "takes the checkpoint's headers over the limit of 500,000,000 bytes";
            return Err(damaged(problem.into()));
        }
        let mut json = vec![0; length as usize];
        file.read_at(&mut json, 8)?;
        let mut header = Self::parse(&json, budget)
            .map_err(|cause| damaged(format!("has an invalid header ({cause})")))?;
        header.data_start = 8 + length;
        header.hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(&json);
        header.validate(size - header.data_start).map_err(damaged)?;
        Ok(header)
    }

    fn parse(json: &[u8], budget: &Budget) -> Result<Self, String> {
        if is_nested_too_deeply(json) {
            return Err(format!("over the limit of {MAX_NESTING} levels of nesting"));
        }
        let mut parser = serde_json::Deserializer::from_slice(json);
        let header = parser.deserialize_map(HeaderVisitor(budget));
        header.and_then(|header| parser.end().map(|()| header)).map_err(|error| {
            // serde quotes the file's text as it stands, however long.
            let escaped = |c| match c {
                ' '..='~' => String::from(c),
                _ => c.escape_debug().collect(),
            };
            error.to_string().chars().take(600).map(escaped).collect()
        })
    }

    fn validate(&mut self, data_bytes: u64) -> Result<(), String> {
        self.entries.sort_by_key(|(_, entry)| entry.data_offsets);
        let mut names = HashSet::with_capacity(self.entries.len());
        let mut next = 0;
        for (name, Entry { dtype, shape, data_offsets: (start, end) }) in &self.entries {
            let (is_new, name) = (names.insert(name), quoted(name));
            if !is_new {
                return Err(format!("lists tensor {name} twice"));
            }
            if end < start || byte_size(*dtype, shape) != Some(end - start) {
                return Err(format!(
                    "gives tensor {name} bytes {start} to {end}, \
                     which is not the size of {dtype} in shape {shape:?}"
                ));
            }
            if *start != next {
                let fault = if *start < next { "overlaps" } else { "leaves a hole after" };
                return Err(format!("has tensor {name}, which {fault} the data before it"));
            }
            if *end > data_bytes {
                return Err(format!("is cut off: it ends before tensor {name} does"));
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
        Some(0) if start.iter().all(|&byte| byte == 0) => {
            "starts with zeros, as an unfinished download or copy does"
        }
        Some(length) if length <= MAX_HEADER_BYTES && 8 + length <= size => return Ok(length),
        Some(0..=MAX_HEADER_BYTES) => "is cut off inside its header",
        _ if size == 0 => "is empty",
        _ if text.starts_with(b"version https://git-lfs") => {
            "is a Git LFS pointer, not the weights (`git lfs pull` fetches them)"
        }
        _ if text.starts_with(b"<") => "is an HTML or XML page, not the weights",
        _ if text.starts_with(b"{\"") => "is JSON text, such as a server's error, not the weights",
        _ if text.starts_with(b"GGUF") => "is a GGUF file, not a safetensors file",
        _ if text.starts_with(b"PK\x03\x04") => "is a PyTorch or zip file, not a safetensors file",
        None => "is cut off inside its header",
        Some(_) => {
            "is not a safetensors file: its header would pass the limit of 100,000,000 bytes"
        }
    };
    Err(problem.into())
}

/// Checked apart, because serde skips a field that it does not know at any depth.
fn is_nested_too_deeply(json: &[u8]) -> bool {
    let (mut depth, mut in_string, mut escaped) = (0_usize, false, false);
    json.iter().any(|byte| {
        match byte {
            _ if escaped => escaped = false,
            b'\\' => escaped = true,
            b'"' => in_string = !in_string,
            b'[' | b'{' if !in_string => depth += 1,
            b']' | b'}' if !in_string => depth = depth.saturating_sub(1),
            _ => {}
        }
        depth > MAX_NESTING
    })
}

// The visitors are written by hand: derived ones would hide a repeated name, and would
// build all of an absurd value before any limit could refuse it.

struct HeaderVisitor<'a>(&'a Budget);

impl<'de> Visitor<'de> for HeaderVisitor<'_> {
    type Value = Header;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object of tensors")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Header, A::Error> {
        let mut header = Header::default();
        while let Some(name) = map.next_key::<String>()? {
            if name == "__metadata__" {
                header.metadata = map.next_value_seed(MetadataVisitor(self.0))?;
            } else {
                self.0.spend_entry()?;
                let named = |error| de::Error::custom(format!("tensor {}: {error}", quoted(&name)));
                let entry = map.next_value().map_err(named)?;
                header.entries.push((name, entry));
            }
        }
        Ok(header)
    }
}

struct MetadataVisitor<'a>(&'a Budget);

impl<'de> DeserializeSeed<'de> for MetadataVisitor<'_> {
    type Value = BTreeMap<String, String>;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Self::Value, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for MetadataVisitor<'_> {
    type Value = BTreeMap<String, String>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object of strings as __metadata__")
    }

    fn visit_unit<E>(self) -> Result<Self::Value, E> {
        Ok(BTreeMap::new())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut metadata = BTreeMap::new();
        while let Some((key, value)) = map.next_entry()? {
            self.0.spend_entry()?;
            metadata.insert(key, value);
        }
        Ok(metadata)
    }
}

struct ShapeVisitor;

fn shape<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u64>, D::Error> {
    deserializer.deserialize_seq(ShapeVisitor)
}

impl<'de> Visitor<'de> for ShapeVisitor {
    type Value = Vec<u64>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a list of dimensions")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut sizes: A) -> Result<Vec<u64>, A::Error> {
        let mut shape = vec![];
        while let Some(size) = sizes.next_element()? {
            if shape.len() == MAX_DIMENSIONS {
                let problem = format!("over the limit of {MAX_DIMENSIONS} dimensions");
                return Err(de::Error::custom(problem));
            }
            shape.push(size);
        }
        Ok(shape)
    }
}
