//! Tests of the engine through its public interface and its `check` and `bench` commands.
//!
//! Those with `cuda` in their name need a GPU: `cargo test --test engine cuda -- --ignored`.

mod commands;
mod errors;
mod fixture;
mod properties;
mod pytorch;
mod steps;
mod tape;

use refrain::{Device, DeviceChoice, DeviceOptions, InstructionSet, Precision};

/// Makes a module with a test for the CPU and an ignored one for CUDA, each of which calls `$check` on its devices.
macro_rules! on_each_device {
    ($($check:ident),+ $(,)?) => {$(
        mod $check {
            #[test]
            fn cpu() {
                crate::cpus().iter().for_each(super::$check);
            }

            #[test]
            #[ignore = "needs a CUDA device"]
            fn cuda() {
                crate::gpus().iter().for_each(super::$check);
            }
        }
    )+};
}
pub(crate) use on_each_device;

fn in_both_precisions(options: DeviceOptions) -> Vec<Device> {
    let open = |precision| Device::open(&DeviceOptions { precision: Some(precision), ..options.clone() }).unwrap();
    let mut devices = vec![open(Precision::F32), open(Precision::Mixed)];
    devices.dedup_by_key(|device| device.precision());
    devices
}

/// Each instruction set that the host has, in each precision that it has.
fn cpus() -> Vec<Device> {
    let options = |set| DeviceOptions { simd: Some(set), ..on_threads(2) };
    InstructionSet::available().into_iter().map(options).flat_map(in_both_precisions).collect()
}

fn gpus() -> Vec<Device> {
    in_both_precisions(DeviceOptions { choice: DeviceChoice::Cuda(0), ..Default::default() })
}

fn on_threads(threads: usize) -> DeviceOptions {
    DeviceOptions { choice: DeviceChoice::Cpu, threads: Some(threads), ..Default::default() }
}

fn by_precision(device: &Device, exact: f32, mixed: f32) -> f32 {
    if device.precision() == Precision::F32 { exact } else { mixed }
}

/// Fails unless the relative error in the 2-norm is a number within `limit`.
#[track_caller]
fn assert_close(ours: &[f32], expected: &[f32], limit: f32, what: &str) {
    assert_eq!(ours.len(), expected.len(), "{what}");
    let gap = ours.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum::<f32>().sqrt();
    let size = expected.iter().map(|value| value * value).sum::<f32>().sqrt();
    assert!(gap <= limit * size, "{what} is off by {:.1e}, over {limit:.0e}", gap / size);
}
