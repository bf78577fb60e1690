//! The one error type.

use std::io;
use std::path::{Path, PathBuf};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Paths and names are shown with `{:?}`, which escapes control characters.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{path:?} {problem}.")]
    File { path: PathBuf, problem: String },
    #[error("{path:?} cannot be read: {source}; check the file and its storage.")]
    Read { path: PathBuf, source: io::Error },
    #[error("cannot reserve {bytes} bytes of host memory: {source}")]
    Memory { bytes: usize, source: io::Error },
    #[error("{0}")]
    Argument(String),
    #[error("interrupted")]
    Interrupted,
    #[error("internal error in fastreload: {0}")]
    Internal(String),
}

impl Error {
    /// `problem` completes a sentence whose subject is the file.
    pub(crate) fn file(path: &Path, problem: impl Into<String>) -> Self {
        Self::File { path: path.into(), problem: problem.into() }
    }

    pub(crate) fn read(path: &Path, source: impl Into<io::Error>) -> Self {
        Self::Read { path: path.into(), source: source.into() }
    }
}
