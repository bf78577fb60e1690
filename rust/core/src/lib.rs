//! Moves byte ranges from safetensors files to memory, in parallel.
//!
//! A [`Catalog`] says where each tensor lies. A [`Stream`] brings tensors through
//! [`Staging`] to a consumer. A [`Plan`] maps file ranges to live storages, and
//! [`replay`] writes them there and takes their digests. A [`Ring`] writes them to a GPU.
//! A [`Copier`] does as a replay does, for the copies that a model's own code asks for.

mod batch;
mod catalog;
mod copier;
mod digest;
mod driver;
mod error;
mod file;
mod header;
mod mapping;
mod parallel;
mod piece;
mod plan;
mod prefetch;
mod progress;
mod read;
mod region;
mod replay;
mod ring;
mod sigbus;
mod span;
mod staging;
mod stream;
mod summing;

pub use batch::{Batch, Item};
pub use catalog::{Catalog, Tensor};
pub use copier::{Copier, Layout};
pub use digest::{CHUNK, KEYS, digest, digest_memory};
pub use driver::Context;
pub use error::{Error, Result};
pub use file::{File, Stamp};
pub use parallel::Poll;
pub use piece::{Piece, Rows};
pub use plan::Plan;
pub use prefetch::Prefetch;
pub use read::{ReadOptions, Reader};
pub use replay::{Replayed, file_digests, replay};
pub use ring::{Place, Ring};
pub use span::Span;
pub use staging::{Block, Staging};
pub use stream::{Lend, Stream};
