//! The few calls of the CUDA driver that a ring needs, with the names and types of `cuda.h`.
//!
//! The library is loaded at run time, so that the wheel also works where there is no GPU.
#![allow(unsafe_code)]

use std::ffi::{CStr, OsStr, c_char, c_int, c_uint, c_void};
use std::marker::PhantomData;
use std::ptr;

use libloading::Library;

use crate::{Error, Result};

/// A `CUcontext`, `CUstream` or `CUevent`.
type Handle = *mut c_void;

/// `CU_STREAM_NON_BLOCKING`: the stream is not put in order with the default one.
const NON_BLOCKING: c_uint = 1;
/// `CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING`. A thread that spun while it waited would
/// use up the CPU time that the others need for reading.
const SLEEPS_UNTIMED: c_uint = 1 | 2;

/// Declares each call once: its symbol is its name, and it returns a `CUresult`.
macro_rules! calls {
    ($($name:ident($($argument:ty),*);)*) => {
        #[allow(non_snake_case)]
        struct Calls {
            $($name: unsafe extern "C" fn($($argument),*) -> c_int,)*
            _library: Library,
        }

        impl Calls {
            /// # Safety
            /// The library must be the CUDA driver, or keep its interface.
            unsafe fn load(path: &OsStr) -> Result<Self, libloading::Error> {
                // SAFETY: the caller vouches for the types, and the pointers stay with the library.
                unsafe {
                    let library = Library::new(path)?;
                    Ok(Self { $($name: *library.get(stringify!($name))?,)* _library: library })
                }
            }
        }
    };
}

calls! {
    cuGetErrorName(c_int, *mut *const c_char);
    cuInit(c_uint);
    cuDeviceGet(*mut c_int, c_int);
    cuDevicePrimaryCtxRetain(*mut Handle, c_int);
    cuDevicePrimaryCtxRelease_v2(c_int);
    cuCtxPushCurrent_v2(Handle);
    cuCtxPopCurrent_v2(*mut Handle);
    cuCtxSynchronize();
    cuMemHostRegister_v2(*mut c_void, usize, c_uint);
    cuMemHostUnregister(*mut c_void);
    cuStreamCreate(*mut Handle, c_uint);
    cuStreamDestroy_v2(Handle);
    cuEventCreate(*mut Handle, c_uint);
    cuEventRecord(Handle, Handle);
    cuEventSynchronize(Handle);
    cuEventDestroy_v2(Handle);
    cuMemcpyHtoDAsync_v2(u64, *const c_void, usize, Handle);
}

/// Makes a call, and names it in the error.
macro_rules! call {
    ($calls:expr, $name:ident($($argument:expr),*)) => {
        $calls.check(stringify!($name), ($calls.$name)($($argument),*))
    };
}

impl Calls {
    fn check(&self, call: &str, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        let mut name = ptr::null();
        // SAFETY: the driver gives a string that it never frees, or null for an unknown status.
        let name = unsafe {
            (self.cuGetErrorName)(status, &raw mut name);
            if name.is_null() { c"an unknown error" } else { CStr::from_ptr(name) }
        };
        Err(Error::Driver(format!("{call} failed with {} ({status})", name.to_string_lossy())))
    }
}

/// A device's primary context, which is the one that torch uses.
pub struct Context {
    calls: Calls,
    device: c_int,
    handle: Handle,
}

// SAFETY: the driver is thread-safe, and a context may be current on any number of threads.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    /// `ordinal` counts the visible devices, as torch's index does.
    ///
    /// # Safety
    /// `library` must name the CUDA driver, or a library that keeps its interface.
    pub unsafe fn open(library: &OsStr, ordinal: i32) -> Result<Self> {
        let (mut device, mut handle) = (0, ptr::null_mut());
        // SAFETY: the caller vouches for the library, and each pointer is to a live value.
        unsafe {
            let calls = Calls::load(library).map_err(|error| {
                let cause = std::error::Error::source(&error).unwrap_or(&error);
                Error::Driver(format!("the CUDA driver cannot be loaded: {cause}"))
            })?;
            call!(calls, cuInit(0))?;
            call!(calls, cuDeviceGet(&raw mut device, ordinal))?;
            call!(calls, cuDevicePrimaryCtxRetain(&raw mut handle, device))?;
            Ok(Self { calls, device, handle })
        }
    }

    pub(crate) fn enter(&self) -> Result<Current<'_>> {
        // SAFETY: the context is retained.
        unsafe { call!(self.calls, cuCtxPushCurrent_v2(self.handle))? };
        Ok(Current { calls: &self.calls, on_this_thread: PhantomData })
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: it was retained once, and everything that uses it borrows it.
        unsafe { (self.calls.cuDevicePrimaryCtxRelease_v2)(self.device) };
    }
}

/// Keeps a context current on this thread. The thread then gets back the one that it had.
pub(crate) struct Current<'a> {
    calls: &'a Calls,
    on_this_thread: PhantomData<Handle>,
}

impl Current<'_> {
    /// Waits for the work on all of the context's streams, torch's and destroyed ones included.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: it takes no arguments.
        unsafe { call!(self.calls, cuCtxSynchronize()) }
    }

    /// # Safety
    /// The memory must stay mapped until `unpin` has succeeded.
    pub unsafe fn pin(&self, address: usize, len: usize) -> Result<()> {
        // SAFETY: the caller vouches for it.
        unsafe { call!(self.calls, cuMemHostRegister_v2(address as _, len, 0)) }
    }

    /// # Safety
    /// No copy may still be reading the memory.
    pub unsafe fn unpin(&self, address: usize) -> Result<()> {
        // SAFETY: the caller vouches for it.
        unsafe { call!(self.calls, cuMemHostUnregister(address as _)) }
    }
}

impl Drop for Current<'_> {
    fn drop(&mut self) {
        let mut popped = ptr::null_mut();
        // SAFETY: this thread pushed it, and the pointer is to a live value.
        unsafe { (self.calls.cuCtxPopCurrent_v2)(&raw mut popped) };
    }
}

/// One thread's stream of copies, with numbered events that mark places in it.
///
/// Dropping it waits for nothing: the copies go on until the context is synchronized.
pub(crate) struct Copies<'a> {
    stream: Handle,
    events: Vec<Handle>,
    current: Current<'a>,
}

impl<'a> Copies<'a> {
    pub fn new(context: &'a Context, events: usize) -> Result<Self> {
        let (current, mut handle) = (context.enter()?, ptr::null_mut());
        // SAFETY: the context is current, and the pointer is to a live value.
        unsafe { call!(context.calls, cuStreamCreate(&raw mut handle, NON_BLOCKING))? };
        let mut copies = Self { stream: handle, events: vec![], current };
        for _ in 0..events {
            // SAFETY: as above.
            unsafe { call!(context.calls, cuEventCreate(&raw mut handle, SLEEPS_UNTIMED))? };
            copies.events.push(handle);
        }
        Ok(copies)
    }

    /// Starts a copy from host memory to the device.
    ///
    /// # Safety
    /// Until it has finished, nothing may write the source, or use or free the destination.
    pub unsafe fn start(&self, to: u64, from: usize, len: usize) -> Result<()> {
        // SAFETY: the stream is live, and the caller vouches for the memory.
        unsafe { call!(self.current.calls, cuMemcpyHtoDAsync_v2(to, from as _, len, self.stream)) }
    }

    /// Puts the event after all the copies so far.
    pub fn mark(&self, event: usize) -> Result<()> {
        // SAFETY: both are live, and of the current context.
        unsafe { call!(self.current.calls, cuEventRecord(self.events[event], self.stream)) }
    }

    /// Waits for the copies before the event. One that was never marked has none.
    pub fn wait(&self, event: usize) -> Result<()> {
        // SAFETY: the event is live.
        unsafe { call!(self.current.calls, cuEventSynchronize(self.events[event])) }
    }
}

impl Drop for Copies<'_> {
    fn drop(&mut self) {
        // SAFETY: each is destroyed once, which the driver allows while it has work to finish.
        unsafe {
            for &event in &self.events {
                (self.current.calls.cuEventDestroy_v2)(event);
            }
            (self.current.calls.cuStreamDestroy_v2)(self.stream);
        }
    }
}
