//! The processes of a job, and how to tell that there are several.

use std::sync::Arc;

use crate::error::{Error, Result};

/// Where Open MPI, Slurm's `srun`, and MPICH with its kin say how many processes they have started.
const SIZE_VARIABLES: [&str; 3] = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"];

/// The defaults are those of a single process. A call that fails ends the whole job.
pub trait World: Send + Sync {
    fn process(&self) -> usize {
        0
    }
    fn processes(&self) -> usize {
        1
    }

    /// The bytes of each process.
    fn gather(&self, own: &[u8]) -> Vec<Vec<u8>> {
        vec![own.to_vec()]
    }
    fn sum(&self, _values: &mut [f32]) {}
    /// From process 0.
    fn broadcast(&self, _bytes: &mut [u8]) {}

    /// Sends a number below 32768 without waiting. It may be called while another thread is in one of the calls above.
    fn signal(&self, _process: usize, _number: usize) {}
    /// A signal that has arrived: its sender and its number.
    fn next_signal(&self) -> Option<(usize, usize)> {
        None
    }

    /// Whether the other processes expect nothing more of this one. If they do when it leaves, the job is aborted.
    fn set_done(&self, _done: bool) {}
    /// Ends all processes at once.
    fn abort(&self) -> ! {
        unsafe extern "C" {
            safe fn _exit(status: std::ffi::c_int) -> !;
        }
        // Without exit handlers, since the driver's would wait for a GPU that hangs.
        _exit(1)
    }
}

pub struct OneProcess;

impl World for OneProcess {}

/// The processes that were started together with this one.
pub fn join() -> Result<Arc<dyn World>> {
    let started = SIZE_VARIABLES.iter().find_map(|&name| Some((name, std::env::var(name).ok()?.parse().ok()?)));
    match started {
        None | Some((_, 0 | 1)) => Ok(Arc::new(OneProcess)),
        Some((variable, processes)) => connect(variable, processes),
    }
}

#[cfg(feature = "mpi")]
fn connect(variable: &str, processes: usize) -> Result<Arc<dyn World>> {
    let world = super::mpi::Mpi::start()?;
    if world.processes() != processes {
        return Err(Error::Device(format!(
            "{processes} processes were started, but MPI sees {}; use the mpirun of the MPI that refrain was built \
             with, or srun --mpi=pmix; to run each alone, unset {variable}",
            world.processes()
        )));
    }
    Ok(Arc::new(world))
}

#[cfg(not(feature = "mpi"))]
fn connect(variable: &str, processes: usize) -> Result<Arc<dyn World>> {
    Err(Error::Usage(format!(
        "this is one of {processes} processes, but refrain was built without MPI; build it with --features mpi, \
         or, to run each alone, unset {variable}"
    )))
}
