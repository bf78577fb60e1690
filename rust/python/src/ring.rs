#![allow(unsafe_code)]

use std::ffi::OsString;

use fastreload_core as core;
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::buffer::bytes_of;
use crate::errors::detached;
use crate::plan::Plan;

#[derive(FromPyObject)]
enum Place<'py> {
    Device(u64, u64),
    Host(Bound<'py, PyCapsule>),
}

impl Place<'_> {
    fn converted(&self) -> PyResult<core::Place<'_>> {
        Ok(match *self {
            Self::Device(address, len) => core::Place::Device { address, len },
            Self::Host(ref bytes) => {
                // SAFETY: the capsule keeps the tensor alive, and nothing uses a model while it
                // is restored.
                core::Place::Host(unsafe { core::Span::new(bytes_of(bytes)?) })
            }
        })
    }
}

#[pyclass(frozen, module = "fastreload._core")]
pub struct Ring {
    ring: Mutex<core::Ring>,
    #[pyo3(get)]
    size: usize,
}

#[pymethods]
#[expect(clippy::needless_pass_by_value, reason = "PyO3 extracts owned values")]
impl Ring {
    #[new]
    fn new(
        py: Python,
        driver: OsString,
        device: i32,
        limit: usize,
        threads: usize,
    ) -> PyResult<Self> {
        let ring = detached(py, |_| {
            // SAFETY: the package names only the CUDA driver, and its tests a stand-in for it.
            core::Ring::new(unsafe { core::Context::open(&driver, device)? }, limit, threads)
        })?;
        Ok(Self { size: ring.size(), ring: Mutex::new(ring) })
    }

    #[pyo3(signature = (plans, threads, direct=true))]
    fn replay(
        &self,
        py: Python,
        plans: Vec<(Bound<Plan>, Vec<Place>)>,
        threads: usize,
        direct: bool,
    ) -> PyResult<Vec<u64>> {
        let mut placed = vec![];
        for (plan, storages) in &plans {
            let storages = storages.iter().map(Place::converted).collect::<PyResult<_>>()?;
            placed.push((&plan.get().0, storages));
        }
        let options = core::ReadOptions { threads, direct };
        // SAFETY: the caller holds the tensors, and nothing uses a model while it is restored.
        detached(py, |poll| unsafe { self.ring.lock().replay(&placed, options, poll) })
    }
}
