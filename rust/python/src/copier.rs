#![allow(unsafe_code)]

use fastreload_core as core;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::buffer::{bytes_of, layout_of};
use crate::errors::{detached, raise};
use crate::plan::{Bytes, Storages, packed};

#[pyclass(module = "fastreload._core")]
pub struct Copier {
    // Dropped first, which waits for the copies that use the capsules' memory.
    core: core::Copier<'static>,
    _storages: Vec<Py<PyCapsule>>,
    sources: Vec<Py<PyCapsule>>,
    threads: usize,
}

#[pymethods]
#[expect(clippy::needless_pass_by_value, reason = "PyO3 extracts owned values")]
impl Copier {
    #[new]
    fn new(storages: Storages, open: Vec<usize>, threads: usize) -> PyResult<Self> {
        // SAFETY: the capsules are kept, and nothing else uses the bytes that a load copies to.
        let span = |storage| Ok(unsafe { core::Span::new(bytes_of(storage)?) });
        let spans = storages.iter().map(span).collect::<PyResult<_>>()?;
        let core = core::Copier::new(spans, &open, threads).map_err(raise)?;
        let kept = storages.into_iter().map(Bound::unbind).collect();
        Ok(Self { core, _storages: kept, sources: vec![], threads })
    }

    fn start(&mut self, target: Bound<PyCapsule>, source: Bound<PyCapsule>) -> PyResult<bool> {
        let (Some(to), Some(from)) = (layout_of(&target)?, layout_of(&source)?) else {
            return Ok(false);
        };
        let fits = to.count == 1 && to.width == from.width * from.count;
        // SAFETY: the source's capsule is kept until the next wait.
        let has_started = fits && unsafe { self.core.start(to.address, from) };
        self.sources.extend(has_started.then(|| source.unbind()));
        Ok(has_started)
    }

    fn spoil(&mut self, address: usize) {
        self.core.spoil(address);
    }

    fn wait(&mut self, py: Python) {
        py.detach(|| self.core.wait());
        self.sources.clear();
    }

    fn written(&self) -> Vec<usize> {
        self.core.written()
    }

    fn digests<'py>(&mut self, py: Python<'py>, trusted: Vec<usize>) -> PyResult<Bytes<'py>> {
        Ok(packed(py, &detached(py, |poll| self.core.digests(&trusted, self.threads, poll))?))
    }
}
