//! The threads of a CPU device. Each worker keeps its index, so it finds its data in its own cache, and they all run
//! at once, so they can meet at barriers. They spin briefly between jobs, because a wake-up costs more than many kernels.

use std::cell::Cell;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::lock;
use super::memory::Shared;
use super::simd::FlushSubnormals;
use crate::error::{Error, Result};

/// Polls before a waiting thread starts to offer its core to others.
const SPINS: usize = 2000;
/// How long an idle worker stays awake.
const LINGER: Duration = Duration::from_millis(1);
/// The fewest values of elementwise work that are worth a thread.
pub(super) const VALUES_PER_WORKER: usize = 1 << 15;

type Job<'a> = &'a (dyn Fn(usize) -> Result<()> + Sync);

thread_local! {
    /// This thread's index while it works on a job.
    static WORKER: Cell<Option<usize>> = const { Cell::new(None) };
}

pub(super) fn worker_index() -> usize {
    WORKER.get().unwrap_or(0)
}

/// Returns once `done` holds.
pub(super) fn wait_until(mut done: impl FnMut() -> bool) {
    let mut spins = 0;
    while !done() {
        spins += 1;
        if spins < SPINS { std::hint::spin_loop() } else { thread::yield_now() }
    }
}

/// Part number `part` of `0..len` cut into `parts` nearly equal ones.
pub(super) fn share(len: usize, part: usize, parts: usize) -> Range<usize> {
    len * part / parts..len * (part + 1) / parts
}

#[derive(Default)]
#[repr(align(128))]
struct Mailbox {
    has_job: AtomicBool,
    job: Mutex<Option<Job<'static>>>,
}

#[derive(Default)]
struct Board {
    /// Set by the first failure of a job, so that its other workers leave their barriers.
    failed: AtomicBool,
    failure: Mutex<Option<thread::Result<Error>>>,
    closing: AtomicBool,
}

impl Board {
    fn work(&self, job: Job, worker: usize) {
        WORKER.set(Some(worker));
        let outcome = catch_unwind(AssertUnwindSafe(|| job(worker)));
        WORKER.set(None);
        if let Some(failure) = outcome.map(Result::err).transpose() {
            lock(&self.failure).get_or_insert(failure);
            self.failed.store(true, Release);
        }
    }

    fn serve(&self, mailbox: &Mailbox, worker: usize) {
        let _flush = FlushSubnormals::new();
        while !self.closing.load(Acquire) {
            let idle_since = Instant::now();
            wait_until(|| mailbox.has_job.load(Acquire) || idle_since.elapsed() > LINGER);
            if !mailbox.has_job.load(Acquire) {
                thread::park();
                continue;
            }
            let job = lock(&mailbox.job).take();
            job.into_iter().for_each(|job| self.work(job, worker));
            mailbox.has_job.store(false, Release);
        }
    }
}

pub(super) struct Team {
    threads: usize,
    board: Arc<Board>,
    /// Started when first needed. The lock admits one job at a time.
    helpers: Mutex<Vec<(Arc<Mailbox>, JoinHandle<()>)>>,
}

impl Team {
    pub fn new(threads: usize) -> Self {
        Self { threads, board: Arc::default(), helpers: Mutex::default() }
    }

    pub fn threads(&self) -> usize {
        self.threads
    }

    /// The most workers that a job started here can have: one, within another job.
    pub fn available(&self) -> usize {
        if WORKER.get().is_some() { 1 } else { self.threads }
    }

    /// How many workers to put on `work`, of which each should get at least `per_worker`.
    pub fn workers_for(&self, work: usize, per_worker: usize) -> usize {
        (work / per_worker).clamp(1, self.available())
    }

    /// Calls `job` with each index below `workers`: all at once if that many are available, else in turn.
    pub fn run(&self, workers: usize, job: Job) -> Result<()> {
        if workers <= 1 || workers > self.available() {
            return (0..workers).try_for_each(job);
        }
        let mut helpers = lock(&self.helpers);
        while helpers.len() + 1 < workers {
            let (mailbox, board, worker) = (Arc::new(Mailbox::default()), self.board.clone(), helpers.len() + 1);
            let own = mailbox.clone();
            let started =
                thread::Builder::new().name(format!("refrain-{worker}")).spawn(move || board.serve(&own, worker));
            helpers.push((mailbox, started.map_err(|cause| Error::Device(format!("cannot start a thread: {cause}")))?));
        }
        // SAFETY: this function neither returns nor unwinds before every helper is done with the job.
        let job = unsafe { std::mem::transmute::<Job<'_>, Job<'static>>(job) };
        let called = &helpers[..workers - 1];
        for (mailbox, handle) in called {
            *lock(&mailbox.job) = Some(job);
            mailbox.has_job.store(true, Release);
            handle.thread().unpark();
        }
        self.board.work(job, 0);
        wait_until(|| called.iter().all(|(mailbox, _)| !mailbox.has_job.load(Acquire)));
        self.board.failed.store(false, Relaxed);
        let failure = lock(&self.board.failure).take();
        failure.map_or(Ok(()), |failure| Err(failure.unwrap_or_else(|panic| resume_unwind(panic))))
    }

    /// Cuts `0..rows` among as many workers as `values` values of work deserve. `body` gets its rows, and
    /// their part of each output; an output has the same number of values for every row.
    pub fn for_rows<const N: usize>(
        &self,
        rows: usize,
        values: usize,
        outputs: [&mut [f32]; N],
        body: impl Fn(Range<usize>, [&mut [f32]; N]) + Sync,
    ) -> Result<()> {
        let workers = self.workers_for(values, VALUES_PER_WORKER).min(rows);
        let outputs = outputs.map(|output| (output.len() / rows.max(1), Shared::new(output)));
        self.run(workers, &|worker| {
            let own = share(rows, worker, workers);
            // SAFETY: the workers' rows are disjoint.
            let parts = outputs.map(|(width, output)| unsafe { output.part_mut(own.start * width, own.len() * width) });
            body(own, parts);
            Ok(())
        })
    }

    /// A meeting point for `members` workers of one job.
    pub fn barrier(&self, members: usize) -> Barrier<'_> {
        Barrier { board: &self.board, members, arrivals: AtomicUsize::new(0) }
    }
}

impl Drop for Team {
    fn drop(&mut self) {
        self.board.closing.store(true, Release);
        lock(&self.helpers).iter().for_each(|(_, handle)| handle.thread().unpark());
    }
}

#[repr(align(128))]
pub(super) struct Barrier<'a> {
    board: &'a Board,
    members: usize,
    arrivals: AtomicUsize,
}

impl Barrier<'_> {
    /// Returns when all members have come, and sees all they wrote before; fails if a worker of the job has failed.
    pub fn wait(&self) -> Result<()> {
        if self.members > 1 {
            let goal = (self.arrivals.fetch_add(1, AcqRel) + 1).next_multiple_of(self.members);
            wait_until(|| self.arrivals.load(Acquire) >= goal || self.board.failed.load(Acquire));
            if self.arrivals.load(Acquire) < goal {
                return Err(Error::Device("another thread failed".into()));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failing_worker_frees_the_others_from_their_barrier_and_names_the_cause() {
        let team = Team::new(3);
        let barrier = team.barrier(3);
        let outcome =
            team.run(3, &|worker| if worker == 1 { Err(Error::Data("cause".into())) } else { barrier.wait() });
        assert_eq!(outcome.unwrap_err().to_string(), "cause");

        let (barrier, before) = (team.barrier(3), AtomicUsize::new(0));
        let meet = |_| {
            before.fetch_add(1, Relaxed);
            barrier.wait().map(|()| assert_eq!(before.load(Relaxed), 3))
        };
        team.run(3, &meet).unwrap();
    }

    #[test]
    fn a_panic_in_a_helper_reaches_the_caller() {
        let team = Team::new(2);
        let job = |worker| if worker == 1 { panic!("in the helper") } else { Ok(()) };
        assert!(catch_unwind(AssertUnwindSafe(|| team.run(2, &job))).is_err());
        assert!(team.run(2, &|_| Ok(())).is_ok());
    }
}
