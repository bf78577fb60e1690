//! Runs jobs on threads while the caller stays responsive.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError, unbounded};

use crate::{Error, Result};

/// Called now and then on the waiting thread. An error stops the work.
pub type Poll<'a> = &'a mut dyn FnMut() -> Result<()>;

const POLL_EVERY: Duration = Duration::from_millis(20);

/// Hands each message to `take` until every sender is gone.
pub(crate) fn drain<T>(
    messages: &Receiver<Result<T>>,
    poll: Poll,
    mut take: impl FnMut(T),
) -> Result<()> {
    let mut deadline = Instant::now() + POLL_EVERY;
    loop {
        match messages.recv_deadline(deadline) {
            Ok(message) => take(message?),
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
            Err(RecvTimeoutError::Timeout) => {
                poll()?;
                deadline = Instant::now() + POLL_EVERY;
            }
        }
    }
}

/// Turns a panic into an error.
pub(crate) fn contain<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("a thread panicked");
        Err(Error::Internal(text.into()))
    })
}

pub(crate) fn builder() -> thread::Builder {
    thread::Builder::new().name("fastreload".into())
}

pub(crate) fn no_thread(error: &std::io::Error) -> Error {
    Error::Internal(format!("cannot start a thread: {error}"))
}

/// Maps `jobs`, starting them in order. Each thread has a scratch value of its own.
///
/// No thread outlives the call, even after an error.
pub(crate) fn map<J: Sync, S: Default, T: Send>(
    jobs: &[J],
    threads: usize,
    poll: Poll,
    work: impl Fn(&J, &mut S) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let next = AtomicUsize::new(0);
    let run = || {
        let (mut scratch, mut done) = (S::default(), vec![]);
        loop {
            let number = next.fetch_add(1, Relaxed);
            let Some(job) = jobs.get(number) else { return Ok(done) };
            done.push((number, work(job, &mut scratch)?));
        }
    };
    let mut results = Vec::with_capacity(jobs.len());
    thread::scope(|scope| {
        let (sender, receiver) = unbounded();
        let started = (0..threads.max(1).min(jobs.len())).try_for_each(|_| {
            let sender = sender.clone();
            let thread = builder().spawn_scoped(scope, move || drop(sender.send(contain(run))));
            thread.map(drop).map_err(|error| no_thread(&error))
        });
        drop(sender);
        let outcome = started.and_then(|()| drain(&receiver, poll, |done| results.extend(done)));
        next.store(jobs.len(), Relaxed);
        outcome
    })?;
    results.sort_unstable_by_key(|(number, _)| *number);
    Ok(results.into_iter().map(|(_, result)| result).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_in_a_job_is_an_error() {
        let result = map(&[1, 2], 2, &mut || Ok(()), |job, (): &mut ()| {
            assert!(*job != 2, "job two");
            Ok(())
        });
        assert!(matches!(result, Err(Error::Internal(text)) if text == "job two"));
    }

    #[test]
    fn an_interrupt_leaves_later_jobs_undone() {
        let done = AtomicUsize::new(0);
        let result = map(&[(); 1000], 1, &mut || Err(Error::Interrupted), |(), (): &mut ()| {
            thread::sleep(Duration::from_millis(10));
            Ok(done.fetch_add(1, Relaxed))
        });
        assert!(matches!(result, Err(Error::Interrupted)));
        assert!(done.into_inner() < 1000);
    }
}
