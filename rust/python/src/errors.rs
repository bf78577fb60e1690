//! Runs core code without the GIL, and turns its errors into exceptions.

use fastreload_core::{Error, Poll};
use pyo3::exceptions::{PyKeyboardInterrupt, PyMemoryError, PyValueError};
use pyo3::prelude::*;

mod python {
    pyo3::import_exception!(fastreload.errors, Error);
    pyo3::import_exception!(fastreload.errors, CheckpointError);
}

#[expect(clippy::needless_pass_by_value, reason = "made for `map_err`")]
pub fn raise(error: Error) -> PyErr {
    let message = error.to_string();
    match error {
        Error::File { .. } | Error::Read { .. } => python::CheckpointError::new_err(message),
        Error::Memory { .. } => PyMemoryError::new_err(message),
        Error::Argument(_) => PyValueError::new_err(message),
        Error::Interrupted => PyKeyboardInterrupt::new_err(()),
        Error::Driver(_) | Error::Internal(_) => python::Error::new_err(message),
    }
}

/// Python's signal handlers run while `work` waits, and an exception from one stops it.
pub fn detached<T: Send>(
    py: Python,
    work: impl FnOnce(Poll) -> Result<T, Error> + Send,
) -> PyResult<T> {
    polled(py, None, work)
}

/// The same, and `poll` is called beside the handlers, since they run only on the main thread.
pub fn polled<T: Send>(
    py: Python,
    poll: Option<&Py<PyAny>>,
    work: impl FnOnce(Poll) -> Result<T, Error> + Send,
) -> PyResult<T> {
    let ask = |py: Python| {
        py.check_signals()?;
        poll.map_or(Ok(()), |poll| poll.call0(py).map(drop))
    };
    let mut from_handler = None;
    let outcome = py.detach(|| {
        work(&mut || {
            from_handler = Python::attach(ask).err();
            if from_handler.is_some() { Err(Error::Interrupted) } else { Ok(()) }
        })
    });
    outcome.map_err(|error| from_handler.unwrap_or_else(|| raise(error)))
}
