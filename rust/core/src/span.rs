//! Host memory that a replay fills.
#![allow(unsafe_code)]

use std::marker::PhantomData;

/// Writable bytes with their length. Unlike slices, two may cover the same bytes, as the
/// storages of two tensors can.
#[derive(Debug)]
pub struct Span<'a> {
    pub(crate) address: usize,
    pub(crate) len: u64,
    memory: PhantomData<&'a mut [u8]>,
}

impl Span<'_> {
    /// # Safety
    /// The bytes must be writable host memory that nothing but spans uses while this one lives.
    /// Where spans overlap, their plans must give the shared bytes the same values.
    pub unsafe fn new(bytes: *mut [u8]) -> Self {
        Self { address: bytes.cast::<u8>() as usize, len: bytes.len() as u64, memory: PhantomData }
    }
}

impl<'a> From<&'a mut [u8]> for Span<'a> {
    fn from(bytes: &'a mut [u8]) -> Self {
        // SAFETY: the borrow is exclusive, and lasts as long as the span.
        unsafe { Self::new(bytes) }
    }
}
