//! The processes of an MPI job. MPI's default error handler ends the job, so no call here returns an error.

use std::sync::atomic::{AtomicBool, Ordering};

use mpi::collective::SystemOperation;
use mpi::environment::Universe;
use mpi::request::StaticScope;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives, Destination, Root, Source};
use mpi::{Rank, Tag, Threading};

use super::world::World;
use crate::error::{Error, Result};

/// The most values in one call, whose counts are 32-bit.
const PART: usize = 1 << 26;

pub struct Mpi {
    /// Dropping it finalizes MPI, which waits for all processes.
    universe: Universe,
    is_done: AtomicBool,
}

impl Mpi {
    pub fn start() -> Result<Self> {
        // The watchdog calls MPI while a replica waits in it.
        match mpi::initialize_with_threading(Threading::Multiple) {
            Some((universe, Threading::Multiple)) => Ok(Self { universe, is_done: AtomicBool::new(false) }),
            Some(_) => Err(Error::Device("this MPI lacks MPI_THREAD_MULTIPLE, which refrain needs".into())),
            None => Err(Error::Usage("a process can join its MPI job only once".into())),
        }
    }

    fn all(&self) -> SimpleCommunicator {
        self.universe.world()
    }
}

impl World for Mpi {
    fn process(&self) -> usize {
        self.all().rank() as usize
    }

    fn processes(&self) -> usize {
        self.all().size() as usize
    }

    fn gather(&self, own: &[u8]) -> Vec<Vec<u8>> {
        let mut lens = vec![0; self.processes()];
        self.all().all_gather_into(&own.len(), &mut lens[..]);
        let longest = lens.iter().fold(1, |longest, &len| len.max(longest));
        let (mut padded, mut all) = (own.to_vec(), vec![0u8; longest * lens.len()]);
        padded.resize(longest, 0);
        self.all().all_gather_into(&padded[..], &mut all[..]);
        all.chunks(longest).zip(lens).map(|(bytes, len)| bytes[..len].to_vec()).collect()
    }

    fn sum(&self, values: &mut [f32]) {
        for part in values.chunks_mut(PART) {
            let own = part.to_vec();
            self.all().all_reduce_into(&own[..], part, SystemOperation::sum());
        }
    }

    fn broadcast(&self, bytes: &mut [u8]) {
        bytes.chunks_mut(PART).for_each(|part| self.all().process_at_rank(0).broadcast_into(part));
    }

    fn signal(&self, process: usize, number: usize) {
        let all = self.all();
        let request = all.process_at_rank(process as Rank).immediate_send_with_tag(StaticScope, &0u8, number as Tag);
        // The receiver may never take it, and signals are rare.
        std::mem::forget(request);
    }

    fn next_signal(&self) -> Option<(usize, usize)> {
        let (message, _) = self.all().any_process().immediate_matched_probe()?;
        let status = message.matched_receive_into(&mut 0u8);
        Some((status.source_rank() as usize, status.tag() as usize))
    }

    fn set_done(&self, done: bool) {
        self.is_done.store(done, Ordering::Relaxed);
    }

    fn abort(&self) -> ! {
        self.all().abort(1)
    }
}

impl Drop for Mpi {
    fn drop(&mut self) {
        if !*self.is_done.get_mut() && self.processes() > 1 {
            self.abort();
        }
    }
}
