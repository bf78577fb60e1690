//! Survives a file that shrinks, or fails, under one of our maps.
//!
//! The handler puts zero pages over the rest of the map and raises a flag, which the
//! map's owner turns into an error. A fault anywhere else goes to the earlier handler.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering::SeqCst};
use std::{mem, ptr};

use parking_lot::Mutex;

use crate::{Error, Result};

/// Linux allows a process 65,530 maps unless told otherwise.
const SLOTS: usize = 1 << 16;

/// Free while `end` is zero. Atomics only, since a handler may not lock.
struct Slot {
    start: AtomicUsize,
    end: AtomicUsize,
    faulted: AtomicBool,
}

static WATCHED: [Slot; SLOTS] = [const {
    Slot { start: AtomicUsize::new(0), end: AtomicUsize::new(0), faulted: AtomicBool::new(false) }
}; SLOTS];
static EARLIER: AtomicPtr<libc::sigaction> = AtomicPtr::new(ptr::null_mut());
static PAGE: AtomicUsize = AtomicUsize::new(0);
static REGISTERING: Mutex<()> = Mutex::new(());

/// Guards a range of addresses until dropped.
pub(crate) struct Watch(&'static Slot);

impl Watch {
    pub fn new(addresses: Range<usize>) -> Result<Self> {
        let _only_writer = REGISTERING.lock();
        install();
        let slot = WATCHED.iter().find(|slot| slot.end.load(SeqCst) == 0);
        let slot = slot.ok_or(Error::Internal("too many files are mapped".into()))?;
        slot.faulted.store(false, SeqCst);
        slot.start.store(addresses.start, SeqCst);
        slot.end.store(addresses.end, SeqCst);
        Ok(Self(slot))
    }

    pub fn faulted(&self) -> bool {
        self.0.faulted.load(SeqCst)
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.0.end.store(0, SeqCst);
    }
}

/// Runs for every map, since torch and `faulthandler` install handlers of their own.
fn install() {
    PAGE.store(rustix::param::page_size(), SeqCst);
    // SAFETY: all zeros is a valid `sigaction`, and both pointers are to live values.
    unsafe {
        let (mut ours, mut earlier): (libc::sigaction, libc::sigaction) = mem::zeroed();
        ours.sa_sigaction = handle as *const () as usize;
        ours.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGBUS, &raw const ours, &raw mut earlier);
        if earlier.sa_sigaction != ours.sa_sigaction {
            // Never freed: a handler on another thread may be reading the last one.
            EARLIER.store(Box::into_raw(Box::new(earlier)), SeqCst);
        }
    }
}

extern "C" fn handle(signal: c_int, info: *mut libc::siginfo_t, _context: *mut c_void) {
    // SAFETY: the kernel passes a valid `siginfo_t` to an SA_SIGINFO handler.
    let (address, is_fault) = unsafe { ((*info).si_addr() as usize, (*info).si_code > 0) };
    if !(is_fault && mend(address)) {
        // SAFETY: `EARLIER` is null or a leaked `sigaction`; both calls are signal-safe.
        unsafe {
            // Taken once, so that two handlers cannot pass a signal back and forth.
            let earlier = EARLIER.swap(ptr::null_mut(), SeqCst);
            let default: libc::sigaction = mem::zeroed();
            libc::sigaction(signal, earlier.as_ref().unwrap_or(&default), ptr::null_mut());
            // A fault repeats by itself when this returns.
            if !is_fault {
                libc::raise(signal);
            }
        }
    }
}

fn mend(address: usize) -> bool {
    WATCHED.iter().any(|slot| {
        let end = slot.end.load(SeqCst);
        let ours = (slot.start.load(SeqCst)..end).contains(&address);
        // Read again, in case the slot changed hands between the two loads.
        if !ours || slot.end.load(SeqCst) != end {
            return false;
        }
        slot.faulted.store(true, SeqCst);
        let page = address - address % PAGE.load(SeqCst);
        let protection = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: the range lies in a private map of ours, which the faulting thread is using.
        unsafe { libc::mmap(page as _, end - page, protection, flags, -1, 0) != libc::MAP_FAILED }
    })
}
