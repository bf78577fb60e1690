use std::collections::{BTreeMap, HashMap};
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;

use fastreload_core as core;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::errors::{detached, raise};
use crate::plan::Prefetch;

type Stamp = (u64, u64, u64, i128, i128);
type Row<'a, 'py> = (&'a str, String, Bound<'py, PyTuple>, usize, u64, u64);

fn fields(core::Stamp { device, inode, size, modified_ns, changed_ns }: core::Stamp) -> Stamp {
    (device, inode, size, modified_ns, changed_ns)
}

#[pyclass(frozen, module = "fastreload._core")]
pub struct Catalog(pub Arc<core::Catalog>);

#[pymethods]
#[expect(clippy::needless_pass_by_value, reason = "PyO3 extracts owned values")]
impl Catalog {
    #[new]
    fn new(
        py: Python,
        shards: Vec<(PathBuf, String)>,
        owners: HashMap<String, usize>,
    ) -> PyResult<Self> {
        let catalog = detached(py, |poll| core::Catalog::open(&shards, &owners, poll))?;
        Ok(Self(Arc::new(catalog)))
    }

    fn files(&self) -> Vec<(OsString, Stamp)> {
        self.0.files.iter().map(|file| (file.path.clone().into(), fields(file.stamp))).collect()
    }

    fn stamps(&self) -> PyResult<Vec<Stamp>> {
        self.0.files.iter().map(|file| file.stamp_now().map(fields).map_err(raise)).collect()
    }

    fn metadata(&self) -> Vec<BTreeMap<String, String>> {
        self.0.metadata.clone()
    }

    fn tensors<'py>(&self, py: Python<'py>) -> PyResult<Vec<Row<'_, 'py>>> {
        let rows = self.0.tensors.iter().map(|t| {
            Ok((
                &*t.name,
                t.dtype.to_string(),
                PyTuple::new(py, &t.shape)?,
                t.file,
                t.offset,
                t.len,
            ))
        });
        rows.collect()
    }

    fn select(&self, include: Vec<String>, exclude: Vec<String>) -> Vec<usize> {
        self.0.select(&include, &exclude)
    }

    fn check(&self) -> PyResult<()> {
        self.0.files.iter().try_for_each(|file| file.check_unchanged()).map_err(raise)
    }

    fn is_like(&self, other: &Self) -> bool {
        self.0.is_like(&other.0)
    }

    fn is_intact(&self) -> bool {
        self.check().is_ok()
    }

    fn may_be_intact(&self) -> bool {
        self.0.files.iter().all(|file| file.may_be_unchanged())
    }

    fn prefetch(&self) -> PyResult<Prefetch> {
        let files = self.0.files.clone();
        let ranges = files.iter().map(|file| 0..file.stamp.size).enumerate().collect();
        core::Prefetch::start(files, ranges).map(Prefetch).map_err(raise)
    }
}
