use std::sync::Arc;

use fastreload_core as core;
use parking_lot::Mutex;
use pyo3::exceptions::PyIndexError;
use pyo3::prelude::*;

use crate::buffer;
use crate::catalog::Catalog;
use crate::errors::{detached, raise};

type Item = (usize, u64, u64, u64);

#[pyclass(frozen, module = "fastreload._core")]
pub struct Staging(pub Arc<core::Staging>);

#[pymethods]
impl Staging {
    #[new]
    fn new(size: usize) -> PyResult<Self> {
        core::Staging::new(size).map(Self).map_err(raise)
    }

    #[getter]
    fn address(&self) -> usize {
        self.0.address()
    }

    #[getter]
    fn size(&self) -> usize {
        self.0.size()
    }

    fn buffer<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        let staging = &this.get().0;
        buffer::array(this, staging.address(), staging.size())
    }
}

#[pyclass(frozen, module = "fastreload._core")]
pub struct Block(Arc<core::Block>);

#[pymethods]
impl Block {
    fn buffer<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        let block = &this.get().0;
        buffer::array(this, block.address(), block.size())
    }
}

#[pyclass(frozen, eq, from_py_object, module = "fastreload._core", rename_all = "UPPERCASE")]
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lend {
    Never,
    Overflow,
    Cached,
}

#[pyclass(frozen, module = "fastreload._core")]
pub struct Reader {
    catalog: Arc<core::Catalog>,
    reader: Arc<core::Reader>,
}

#[pymethods]
#[expect(clippy::needless_pass_by_value, reason = "PyO3 extracts owned values")]
impl Reader {
    #[new]
    fn new(py: Python, catalog: &Catalog, threads: usize, direct: bool) -> PyResult<Self> {
        let (catalog, options) = (catalog.0.clone(), core::ReadOptions { threads, direct });
        let reader = detached(py, |_| catalog.reader(options))?;
        Ok(Self { catalog, reader: Arc::new(reader) })
    }

    fn lend(&self, file: usize) -> PyResult<Block> {
        let size = self.catalog.files.get(file).ok_or(PyIndexError::new_err(file))?.stamp.size;
        Ok(Block(Arc::new(self.reader.lend(file, &(0..size)))))
    }

    #[pyo3(signature = (order, staging, *, lend, split))]
    fn stream(
        &self,
        py: Python,
        order: Vec<usize>,
        staging: &Staging,
        lend: Lend,
        split: bool,
    ) -> PyResult<Stream> {
        let lend = match lend {
            Lend::Cached => core::Lend::Cached,
            Lend::Overflow => core::Lend::Overflow,
            Lend::Never => core::Lend::Never,
        };
        let stream = detached(py, |_| {
            let batches = core::Batch::of_tensors(&self.catalog, &order, staging.0.size(), split)?;
            core::Stream::new(self.reader.clone(), staging.0.clone(), batches, lend)
        });
        stream.map(Stream::from)
    }

    fn check(&self) -> PyResult<()> {
        (0..self.catalog.files.len()).try_for_each(|file| self.reader.check(file)).map_err(raise)
    }
}

#[pyclass(frozen, module = "fastreload._core")]
pub struct Stream(Mutex<Option<core::Stream>>);

impl From<core::Stream> for Stream {
    fn from(stream: core::Stream) -> Self {
        Self(Mutex::new(Some(stream)))
    }
}

#[pymethods]
impl Stream {
    fn next(&self, py: Python) -> PyResult<Option<(Block, Vec<Item>)>> {
        let next = detached(py, |poll| self.0.lock().as_mut().map_or(Ok(None), |s| s.next(poll)))?;
        let item = |core::Item { owner, start, at, len }| (owner, start, at, len);
        Ok(next.map(|(batch, block)| (Block(block), batch.items.into_iter().map(item).collect())))
    }

    fn is_starved(&self, py: Python) -> bool {
        py.detach(|| self.0.lock().as_mut().is_some_and(core::Stream::is_starved))
    }

    fn close(&self, py: Python) -> u64 {
        py.detach(|| self.0.lock().take().map_or(0, |stream| stream.uncached_bytes()))
    }
}
