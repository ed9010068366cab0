//! refrain trains and runs recurrent text models on an engine of its own: tensors with reverse-mode autodiff,
//! and fused LSTM and GRU kernels for CPUs and CUDA GPUs.
//!
//! ```
//! use refrain::nn::{Dense, Parameters};
//! use refrain::train::{Optimizer, OptimizerSettings};
//! use refrain::{Device, Tensor};
//!
//! let device = Device::cpu()?;
//! let mut parameters = Parameters::new(&device, 0);
//! let line = Dense::new(parameters.scope("line"), 1, 1)?;
//! let mut optimizer = Optimizer::new(&parameters, OptimizerSettings::default())?;
//!
//! let x = Tensor::new(&device, &[3, 1], &[0.0f32, 1.0, 2.0])?;
//! let y = x.affine(2.0, 1.0)?;
//! for _ in 0..400 {
//!     optimizer.minimize(&line.forward(&x)?.sub(&y)?.square()?.mean_all()?, 0.1)?;
//! }
//! assert!((line.weight.to_scalar()? - 2.0).abs() < 0.01);
//! # Ok::<(), refrain::Error>(())
//! ```

#![deny(unsafe_code)]

#[allow(unsafe_code)]
mod backend;
pub mod bench;
mod cache;
pub mod data;
mod error;
pub mod experiment;
mod fingerprint;
mod http;
pub mod models;
pub mod nn;
pub mod ops;
mod rng;
pub mod serve;
mod tensor;
pub mod text;
pub mod train;
pub mod vectors;
pub mod verify;

pub use backend::comm::{Job, Replicas};
pub use backend::cpu::InstructionSet;
pub use backend::{Device, DeviceChoice, DeviceOptions, MemoryUse, Precision, ProfileEntry};
pub use error::{Error, Result};
pub use ops::Cell;
pub use rng::Rng;
pub use tensor::{DType, Element, Gradients, Tensor, no_grad};
pub use verify::gradcheck;

#[cfg(doctest)]
#[doc = include_str!("../docs/library.md")]
struct LibraryManual;
