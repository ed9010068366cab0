//! Which devices each process of a job takes.

use super::job::host_name;
use super::{Job, even_part};
use crate::backend::cuda::nccl;
use crate::backend::{Device, DeviceChoice, DeviceOptions};
use crate::error::{Error, Result};

impl Job {
    /// Opens this process's devices. All processes must call it.
    ///
    /// Processes that see the same GPUs share them out under [`DeviceChoice::AllGpus`], which is also what
    /// [`DeviceChoice::Auto`] means to several processes. Those that run on the same cores share them out likewise,
    /// unless [`DeviceOptions::threads`] is set.
    pub fn open(&self, options: &DeviceOptions) -> Result<Vec<Device>> {
        self.world.set_done(false);
        let is_one_of_several = self.processes() > 1;
        let uses_gpus = || options.simd.is_none() && Device::cuda_count().is_ok();
        let ordinals = match &options.choice {
            DeviceChoice::AllGpus => self.own_gpus()?,
            DeviceChoice::Auto if is_one_of_several && uses_gpus() => self.own_gpus()?,
            DeviceChoice::Auto | DeviceChoice::Cpu if is_one_of_several => {
                let (_, sharers) = self.place_among(&allowed_cores())?;
                let cores = std::thread::available_parallelism().map_or(1, usize::from);
                let threads = options.threads.or(Some((cores / sharers).max(1)));
                return Ok(vec![Device::open(&DeviceOptions { threads, ..options.clone() })?]);
            }
            DeviceChoice::Gpus(ordinals) => ordinals.clone(),
            _ => return Ok(vec![Device::open(options)?]),
        };
        let open = |&ordinal| Device::open(&DeviceOptions { choice: DeviceChoice::Cuda(ordinal), ..options.clone() });
        let devices = ordinals.iter().map(open).collect::<Result<Vec<_>>>()?;
        if devices.len() > 1 || is_one_of_several {
            nccl::probe()?;
        }
        Ok(devices)
    }

    fn own_gpus(&self) -> Result<Vec<usize>> {
        let gpus = Device::cuda_count()?;
        let (place, sharers) = self.place_among(&nccl::identities(gpus)?)?;
        if sharers > gpus {
            let host = host_name();
            return Err(Error::Usage(format!(
                "{sharers} processes on {host} share {gpus} GPUs, but each needs its own; start fewer, or use --device cpu"
            )));
        }
        Ok(even_part(&(0..gpus), place, sharers).collect())
    }

    /// This process's place among those on its host that name the same `resource`, and their number.
    fn place_among(&self, resource: &str) -> Result<(usize, usize)> {
        let own = format!("{} {resource}", host_name());
        let all = self.gather(&own)?;
        let sharers = |processes: &[String]| processes.iter().filter(|&other| *other == own).count();
        Ok((sharers(&all[..self.world.process()]), sharers(&all)))
    }
}

/// The cores that this process is bound to, where the system says so.
fn allowed_cores() -> String {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    status.lines().find(|line| line.starts_with("Cpus_allowed_list")).unwrap_or_default().to_owned()
}
