//! The one error type.

use std::path::{Path, PathBuf};
use std::{fmt, io};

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
    #[error("{0}")]
    Driver(String),
    #[error("interrupted")]
    Interrupted,
    #[error("internal error in fastreload: {0}")]
    Internal(String),
}

/// A name from a file as a message shows it: quoted, escaped, and cut if it is absurdly long.
pub(crate) fn quoted(name: &str) -> impl fmt::Display {
    Quoted(name)
}

struct Quoted<'a>(&'a str);

impl fmt::Display for Quoted<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self.0.char_indices().nth(300) {
            Some((cut, _)) => write!(formatter, "{:?}...", &self.0[..cut]),
            None => write!(formatter, "{:?}", self.0),
        }
    }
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
