//! An open file, and whether it still is what it was.

use std::fs;
use std::io::{ErrorKind, IoSliceMut};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::io::{Errno, ReadWriteFlags, preadv2};

use crate::{Error, Result};

/// `FUSE_SUPER_MAGIC`, from statfs(2).
const FUSE: rustix::fs::FsWord = 0x6573_5546;

/// What tells one version of a file from another without reading it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    pub device: u64,
    pub inode: u64,
    pub size: u64,
    pub modified_ns: i128,
    /// Unlike the modification time, this cannot be set back.
    pub changed_ns: i128,
}

impl Stamp {
    pub(crate) fn has_size_and_time_of(&self, other: &Self) -> bool {
        (self.size, self.modified_ns) == (other.size, other.modified_ns)
    }
}

impl From<&fs::Metadata> for Stamp {
    fn from(meta: &fs::Metadata) -> Self {
        let ns = |seconds, nanos| i128::from(seconds) * 1_000_000_000 + i128::from(nanos);
        Self {
            device: meta.dev(),
            inode: meta.ino(),
            size: meta.len(),
            modified_ns: ns(meta.mtime(), meta.mtime_nsec()),
            changed_ns: ns(meta.ctime(), meta.ctime_nsec()),
        }
    }
}

/// Stays open, so its bytes outlive a deletion or a replacement of its path.
#[derive(Debug)]
pub struct File {
    pub path: PathBuf,
    pub stamp: Stamp,
    pub(crate) handle: fs::File,
}

impl File {
    pub fn open(path: &Path) -> Result<Self> {
        // Without O_NONBLOCK, opening a named pipe would wait for a writer.
        let opened = fs::File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path);
        let handle = opened.map_err(|error| match error.kind() {
            ErrorKind::NotFound if path.is_symlink() => {
                Error::file(path, "is a link to a missing file; download it again")
            }
            ErrorKind::NotFound => Error::file(path, "is missing; restore or download it"),
            _ if error.raw_os_error() == Some(libc::EMFILE) => Error::file(
                path,
                "cannot be opened: this process may open no more files; raise `ulimit -n`",
            ),
            _ => Error::read(path, error),
        })?;
        let meta = handle.metadata().map_err(|error| Error::read(path, error))?;
        if !meta.is_file() {
            return Err(Error::file(path, "is not a regular file; put the shard in its place"));
        }
        Ok(Self { path: path.into(), stamp: Stamp::from(&meta), handle })
    }

    pub fn stamp_now(&self) -> Result<Stamp> {
        Ok(Stamp::from(&self.metadata()?))
    }

    /// Fails if the file may have been written to since it was opened.
    pub fn check_unchanged(&self) -> Result<()> {
        self.check_has(&self.stamp)
    }

    /// Whether nothing but the change time has moved, as a rename, a link or `chmod` moves it.
    pub fn may_be_unchanged(&self) -> bool {
        self.stamp_now().is_ok_and(|now| now.has_size_and_time_of(&self.stamp))
    }

    pub(crate) fn check_has(&self, stamp: &Stamp) -> Result<()> {
        let meta = self.metadata()?;
        let now = Stamp::from(&meta);
        // Deleting a file moves its change time and leaves its bytes.
        let is_same = now == *stamp || (meta.nlink() == 0 && now.has_size_and_time_of(stamp));
        if is_same { Ok(()) } else { Err(self.changed()) }
    }

    fn metadata(&self) -> Result<fs::Metadata> {
        self.handle.metadata().map_err(|error| Error::read(&self.path, error))
    }

    pub(crate) fn changed(&self) -> Error {
        let problem = "changed or became unreadable while in use; try again once it is complete";
        Error::file(&self.path, problem)
    }

    pub(crate) fn is_on_fuse(&self) -> bool {
        rustix::fs::fstatfs(&self.handle).is_ok_and(|system| system.f_type == FUSE)
    }

    /// Whether the byte at `offset` can be read without waiting, which any reader may ask.
    ///
    /// `None` if the file system cannot say. Asking may start a read of a few pages.
    pub(crate) fn is_cached(&self, offset: u64) -> Option<bool> {
        let mut byte = [0];
        match preadv2(
            &self.handle,
            &mut [IoSliceMut::new(&mut byte)],
            offset,
            ReadWriteFlags::NOWAIT,
        ) {
            Ok(_) => Some(true),
            Err(Errno::AGAIN) => Some(false),
            Err(_) => None,
        }
    }

    pub(crate) fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<()> {
        self.handle.read_exact_at(buffer, offset).map_err(|error| match error.kind() {
            ErrorKind::UnexpectedEof => self.changed(),
            _ => Error::read(&self.path, error),
        })
    }
}
