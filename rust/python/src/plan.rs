use std::ffi::OsString;
use std::sync::Arc;

use fastreload_core as core;
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyCapsule};

use crate::buffer::bytes_of;
use crate::catalog::Catalog;
use crate::errors::{detached, polled, raise};
use crate::stream::{Staging, Stream};

pub type Bytes<'py> = Bound<'py, PyByteArray>;
pub type Storages<'py> = Vec<Bound<'py, PyCapsule>>;

pub fn packed<'py>(py: Python<'py>, digests: &[u64]) -> Bytes<'py> {
    PyByteArray::new(py, &digests.iter().flat_map(|d| d.to_ne_bytes()).collect::<Vec<_>>())
}

#[derive(FromPyObject)]
struct Piece(usize, u64, usize, u64, u64, u64, u64, u64);

impl From<Piece> for core::Piece {
    fn from(Piece(file, offset, storage, at, len, count, file_step, memory_step): Piece) -> Self {
        Self { file, offset, storage, at, len, rows: core::Rows { count, file_step, memory_step } }
    }
}

#[pyclass(frozen, module = "fastreload._core")]
pub struct Plan(pub core::Plan);

#[pymethods]
#[expect(clippy::needless_pass_by_value, reason = "PyO3 extracts owned values")]
impl Plan {
    #[new]
    fn new(
        py: Python,
        catalog: Option<&Catalog>,
        sizes: Vec<u64>,
        pieces: Vec<Piece>,
    ) -> PyResult<Self> {
        let files = catalog.map(|catalog| catalog.0.files.clone()).unwrap_or_default();
        let pieces = pieces.into_iter().map(core::Piece::from).collect();
        detached(py, |_| core::Plan::new(files, sizes, pieces)).map(Self)
    }

    #[getter]
    fn piece_count(&self) -> usize {
        self.0.piece_count()
    }

    #[getter]
    fn nbytes(&self) -> u64 {
        self.0.bytes()
    }

    fn covered(&self) -> Vec<bool> {
        self.0.covered()
    }

    fn only(&self, py: Python, keep: Vec<bool>) -> PyResult<Self> {
        detached(py, |_| self.0.only(&keep)).map(Self)
    }

    fn join(&self, py: Python, other: &Self) -> PyResult<Self> {
        detached(py, |_| self.0.join(&other.0)).map(Self)
    }

    fn moved(&self, old: &Catalog, new: &Catalog) -> PyResult<Self> {
        self.0.moved(&old.0.files, &new.0.files).map(Self).map_err(raise)
    }

    fn source(&self, chunk: usize) -> Option<OsString> {
        self.0.source(chunk).map(|file| file.path.clone().into())
    }

    #[pyo3(signature = (threads, poll=None))]
    fn digests<'py>(
        &self,
        py: Python<'py>,
        threads: usize,
        poll: Option<Py<PyAny>>,
    ) -> PyResult<Bytes<'py>> {
        // Through the page cache, which a wake will want filled.
        let options = core::ReadOptions { threads, direct: false };
        let digests = polled(py, poll.as_ref(), |poll| core::file_digests(&self.0, options, poll))?;
        Ok(packed(py, &digests))
    }

    #[pyo3(signature = (staging, threads, direct=true))]
    fn stream(
        &self,
        py: Python,
        staging: &Staging,
        threads: usize,
        direct: bool,
    ) -> PyResult<Stream> {
        let stream = detached(py, |_| {
            let reader = core::Reader::new(self.0.files(), core::ReadOptions { threads, direct })?;
            let batches = core::Batch::of_plan(&self.0, staging.0.size());
            core::Stream::new(Arc::new(reader), staging.0.clone(), batches, core::Lend::Never)
        });
        stream.map(Stream::from)
    }

    fn prefetch(&self) -> PyResult<Prefetch> {
        core::Prefetch::start(self.0.files().to_vec(), self.0.ranges()).map(Prefetch).map_err(raise)
    }

    fn compact(&self) -> PyResult<Prefetch> {
        let started = core::Prefetch::compact(self.0.files().to_vec(), self.0.ranges());
        started.map(Prefetch).map_err(raise)
    }
}

#[pyclass(frozen, module = "fastreload._core")]
pub struct Prefetch(pub core::Prefetch);

#[pymethods]
impl Prefetch {
    fn is_done(&self) -> bool {
        self.0.is_done()
    }
}

#[pyfunction]
#[expect(unsafe_code, clippy::needless_pass_by_value)]
#[pyo3(signature = (plans, threads, direct=true))]
pub fn replay<'py>(
    py: Python<'py>,
    plans: Vec<(Bound<'py, Plan>, Storages)>,
    threads: usize,
    direct: bool,
) -> PyResult<Vec<(Bytes<'py>, u64)>> {
    // SAFETY: `plans` keeps the tensors alive, and nothing uses a model while it is restored.
    let span = |storage| Ok(unsafe { core::Span::new(bytes_of(storage)?) });
    let mut placed = vec![];
    for (plan, storages) in &plans {
        placed.push((&plan.get().0, storages.iter().map(span).collect::<PyResult<_>>()?));
    }
    let options = core::ReadOptions { threads, direct };
    let done = detached(py, |poll| core::replay(&mut placed, options, poll))?;
    Ok(done.iter().map(|plan| (packed(py, &plan.digests), plan.uncached_bytes)).collect())
}

#[pyfunction]
#[expect(unsafe_code, clippy::needless_pass_by_value)]
pub fn digest_memory<'py>(
    py: Python<'py>,
    storages: Storages,
    threads: usize,
) -> PyResult<Bytes<'py>> {
    // SAFETY: `storages` keeps the tensors alive, and nothing writes a model while it is digested.
    let slices = storages.iter().map(|storage| Ok(unsafe { &*bytes_of(storage)? }));
    let slices = slices.collect::<PyResult<Vec<_>>>()?;
    Ok(packed(py, &detached(py, |poll| core::digest_memory(&slices, threads, poll))?))
}

#[pyfunction]
pub fn digest_keys(py: Python) -> Bytes {
    packed(py, &core::KEYS)
}
