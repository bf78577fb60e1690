//! Memory that crosses to or from Python, always with its length and its owner.
//!
//! The stable ABI of Python 3.10 has no buffer protocol, and a tensor does not offer one.
//! So tensors come in as `DLPack` capsules, and blocks go out as `ctypes` arrays.
#![allow(unsafe_code)]

use std::ptr::{self, NonNull};
use std::slice;

use fastreload_core::Layout;
use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyCapsule;

/// `kDLCPU`, and the pinned host memory of CUDA and of `ROCm`.
const HOST_DEVICES: [i32; 3] = [1, 3, 11];
/// `kDLUInt`, of 8 bits, in one lane.
const BYTE: (u8, u8, u16) = (1, 8, 1);

/// `DLTensor`, with which the contents of a capsule named `dltensor` begin.
#[repr(C)]
struct Tensor {
    data: *mut u8,
    device_type: i32,
    device_id: i32,
    dimensions: i32,
    type_code: u8,
    bits: u8,
    lanes: u16,
    shape: *const usize,
    strides: *const i64,
    byte_offset: usize,
}

fn tensor_of<'a>(capsule: &'a Bound<PyCapsule>) -> PyResult<&'a Tensor> {
    // SAFETY: the capsule's name says what it holds.
    Ok(unsafe { capsule.pointer_checked(Some(c"dltensor"))?.cast::<Tensor>().as_ref() })
}

/// The bytes of a tensor in host memory, if in order they are evenly spaced rows.
pub fn layout_of(capsule: &Bound<PyCapsule>) -> PyResult<Option<Layout>> {
    let tensor = tensor_of(capsule)?;
    let is_usable = HOST_DEVICES.contains(&tensor.device_type) && !tensor.data.is_null();
    if !is_usable || tensor.strides.is_null() || tensor.dimensions < 1 {
        return Ok(None);
    }
    let dimensions = tensor.dimensions.unsigned_abs() as usize;
    // SAFETY: there is a size and a stride for each dimension.
    let (sizes, strides) = unsafe {
        (
            slice::from_raw_parts(tensor.shape, dimensions),
            slice::from_raw_parts(tensor.strides, dimensions),
        )
    };
    let item = u64::from(tensor.bits) * u64::from(tensor.lanes) / 8;
    let (mut width, mut count, mut step) = (item, 1, item);
    for (&size, &stride) in sizes.iter().zip(strides).rev().filter(|(size, _)| **size != 1) {
        let Ok(stride) = u64::try_from(stride).map(|stride| stride * item) else { return Ok(None) };
        if count == 1 && stride == width {
            width *= size as u64;
            step = width;
        } else if count == 1 && stride > width && width > item {
            (count, step) = (size as u64, stride);
        } else if stride == count * step {
            count *= size as u64;
        } else {
            return Ok(None);
        }
    }
    Ok(Some(Layout { address: tensor.data as usize + tensor.byte_offset, width, count, step }))
}

/// The bytes of a flat `uint8` tensor in host memory, which last as long as its capsule.
pub fn bytes_of(capsule: &Bound<PyCapsule>) -> PyResult<*mut [u8]> {
    let refusal = || PyValueError::new_err("a storage must be flat bytes in host memory");
    let tensor = tensor_of(capsule)?;
    let is_bytes = (tensor.type_code, tensor.bits, tensor.lanes) == BYTE;
    if !(is_bytes && tensor.dimensions == 1 && HOST_DEVICES.contains(&tensor.device_type)) {
        return Err(refusal());
    }
    // SAFETY: there is a size for the one dimension, and a stride unless the pointer is null.
    let (len, stride) = unsafe { (*tensor.shape, tensor.strides.as_ref().map_or(1, |s| *s)) };
    let start = match len {
        0 => NonNull::dangling().as_ptr(),
        _ if tensor.data.is_null() || (len > 1 && stride != 1) => return Err(refusal()),
        _ => tensor.data.wrapping_add(tensor.byte_offset),
    };
    Ok(ptr::slice_from_raw_parts_mut(start, len))
}

/// An array over the `len` bytes that `owner` has at `address`. It keeps `owner` alive.
pub fn array<'py>(
    owner: &Bound<'py, PyAny>,
    address: usize,
    len: usize,
) -> PyResult<Bound<'py, PyAny>> {
    static UBYTE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let py = owner.py();
    let kind = UBYTE.import(py, "ctypes", "c_ubyte")?.mul(len)?;
    let array = kind.call_method1(intern!(py, "from_address"), (address,))?;
    array.setattr(intern!(py, "owner"), owner)?;
    Ok(array)
}
