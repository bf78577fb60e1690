//! `fastreload._core`. This crate only converts; `_core.pyi` documents it.

mod buffer;
mod catalog;
mod copier;
mod errors;
mod plan;
mod ring;
mod stream;

#[pyo3::pymodule]
mod _core {
    #[pymodule_export]
    const CHUNK: u64 = fastreload_core::CHUNK;
    #[pymodule_export]
    const DEBUG_BUILD: bool = cfg!(debug_assertions);
    #[pymodule_export]
    use crate::catalog::Catalog;
    #[pymodule_export]
    use crate::copier::Copier;
    #[pymodule_export]
    use crate::plan::{Plan, Prefetch, digest_keys, digest_memory, replay};
    #[pymodule_export]
    use crate::ring::Ring;
    #[pymodule_export]
    use crate::stream::{Block, Lend, Reader, Staging, Stream};

    #[pyo3::pyfunction]
    fn cores() -> usize {
        std::thread::available_parallelism().map_or(1, usize::from)
    }
}
