//! Flags that several subcommands share.

use std::time::Duration;

use clap::builder::RangedU64ValueParser;
use rayon::ThreadPoolBuilder;
use refrain::experiment::Run;
use refrain::{Device, DeviceChoice, DeviceOptions, Error, Job, Precision, Result};

use super::output::note;

const MAX_THREADS: u64 = 1024;

/// `--device`, `--precision` and `--threads`.
#[derive(clap::Args)]
#[command(next_help_heading = "Device")]
pub struct DeviceFlags {
    /// Where to run: auto, cpu, cuda or cuda:N; train, tune and eval also take several, as cuda:0,2 or cuda:all
    #[arg(long, default_value = "auto")]
    device: DeviceChoice,
    /// The arithmetic of matrix products [default: mixed where it is faster]
    #[arg(long, value_name = "f32|mixed", hide_possible_values = true)]
    precision: Option<Precision>,
    #[command(flatten)]
    pub threads: ThreadFlag,
}

#[derive(clap::Args)]
pub struct ThreadFlag {
    /// CPU threads [default: one per core]
    #[arg(long, global = true, value_name = "N")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=MAX_THREADS))]
    pub threads: Option<usize>,
}

impl ThreadFlag {
    /// Limits the threads that work on text and vectors. A device has its own.
    pub fn start_pool(&self) -> Result<()> {
        self.start(ThreadPoolBuilder::new().use_current_thread())
    }

    /// The same for a command whose work is not on the main thread, which then cannot count as one of the pool.
    pub fn start_pool_for_other_threads(&self) -> Result<()> {
        self.start(ThreadPoolBuilder::new())
    }

    fn start(&self, pool: ThreadPoolBuilder) -> Result<()> {
        let started = pool.num_threads(self.threads.unwrap_or(0)).build_global();
        started.map_err(|cause| Error::Device(format!("cannot start threads: {cause}")))
    }
}

impl DeviceFlags {
    pub fn options(&self) -> DeviceOptions {
        DeviceOptions {
            choice: self.device.clone(),
            precision: self.precision,
            threads: self.threads.threads,
            ..Default::default()
        }
    }
}

/// For the commands that can run on several devices and machines.
#[derive(clap::Args)]
#[command(next_help_heading = "Device")]
pub struct JobFlags {
    /// Among several devices, how long one waits for another before all fail
    #[arg(long, value_name = "SECONDS", default_value_t = Job::STALL_SECONDS)]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=1_000_000))]
    stall_limit: u64,
}

impl JobFlags {
    pub fn join(&self) -> Result<Job> {
        Ok(Job::join()?.with_stall_limit(Duration::from_secs(self.stall_limit)))
    }
}

/// Opens a device, and says why if `auto` passed over the GPU or the precision is not the one asked for.
pub fn open_device(options: &DeviceOptions) -> Result<Device> {
    let device = Device::open(options).inspect(explain_fallback)?;
    if options.precision.is_some_and(|asked| asked != device.precision()) {
        note(format_args!("computing in f32: mixed precision needs AVX-512 with bf16 dot products"));
    }
    Ok(device)
}

/// Opens a device on which to use `run`.
pub fn open_device_for(run: &Run, options: DeviceOptions) -> Result<Device> {
    open_device(&run.device_options(&options))
}

pub fn explain_fallback(device: &Device) {
    if let Some(reason) = device.fallback_reason() {
        note(format_args!("using the CPU: {reason}"));
    }
}
