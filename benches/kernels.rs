//! Single kernels: `cargo bench`. `REFRAIN_DEVICE` and `REFRAIN_PRECISION` take the values of `--device` and
//! `--precision`. Throughput counts floating-point operations for products and cells, and values for the rest.

use std::time::Instant;

use clap::ValueEnum;
use criterion::{Criterion, Throughput};
use refrain::nn::{Init, Mode, Parameters, Recurrent, RecurrentSettings};
use refrain::ops::CellWeights;
use refrain::train::{Optimizer, OptimizerSettings};
use refrain::{Cell, Device, DeviceOptions, Error, Precision, Result, Rng, Tensor};

struct Bench {
    criterion: Criterion,
    device: Device,
    rng: Rng,
}

impl Bench {
    fn random(&mut self, shape: &[usize]) -> Result<Tensor> {
        Tensor::from_fn(&self.device, shape, |_| self.rng.symmetric(1.0))
    }

    /// The clock stops once the device has finished.
    fn time<R>(&mut self, group: &str, name: &str, elements: usize, mut run: impl FnMut() -> Result<R>) {
        let mut group =
            self.criterion.benchmark_group(format!("{}-{}/{group}", self.device.name(), self.device.precision()));
        group.throughput(Throughput::Elements(elements as u64)).bench_function(name, |bencher| {
            bencher.iter_custom(|runs| {
                let start = Instant::now();
                (0..runs).try_for_each(|_| run().map(drop)).and_then(|()| self.device.synchronize()).expect(name);
                start.elapsed()
            });
        });
    }

    fn products(&mut self) -> Result<()> {
        for [m, n, k] in [[1, 512, 128], [3200, 81, 128], [3200, 512, 128], [1024, 1024, 1024]] {
            let (x, weight) = (self.random(&[m, k])?, self.random(&[n, k])?.variable());
            self.time("gemm", &format!("{m}x{n}x{k}"), 2 * m * n * k, || x.linear(&weight, None));
        }
        Ok(())
    }

    fn layer_norm(&mut self) -> Result<()> {
        for shape @ [rows, width] in [[3200, 128], [3200, 1024]] {
            let (x, flow) = (self.random(&shape)?.variable(), self.random(&shape)?);
            let (weight, bias) = (self.random(&[width])?.variable(), self.random(&[width])?.variable());
            let both_ways = || Tensor::backward_from(&[(&x.layer_norm(&weight, &bias, 1e-5)?, &flow)]);
            self.time("layer_norm", &format!("{rows}x{width}"), x.len(), both_ways);
        }
        Ok(())
    }

    fn loss(&mut self) -> Result<()> {
        for shape @ [rows, classes] in [[3200, 81], [700, 10_000]] {
            let logits = self.random(&shape)?.variable();
            let targets = Tensor::from_fn(&self.device, &[rows], |_| self.rng.below(classes) as u32)?;
            let both_ways = || logits.cross_entropy(&targets)?.losses.sum_all()?.backward();
            self.time("cross_entropy", &format!("{rows}x{classes}"), logits.len(), both_ways);
        }
        Ok(())
    }

    /// The loss reads one weight, so nearly all the time is the update's.
    fn optimizer(&mut self) -> Result<()> {
        for side in [512, 2048] {
            let mut parameters = Parameters::new(&self.device, 0);
            let weights = parameters.scope("").parameter("weights", &[side, side], Init::Normal(1.0))?;
            let single = parameters.scope("").parameter("single", &[], Init::Constant(0.0))?;
            let settings = OptimizerSettings { clip_norm: 1.0, l2: 0.01, ..Default::default() };
            let mut optimizer = Optimizer::new(&parameters, settings)?;
            self.time("adam", &weights.len().to_string(), weights.len(), || optimizer.minimize(&single, 1e-6));
        }
        Ok(())
    }

    fn cells(&mut self) -> Result<()> {
        let [steps, batch, hidden] = [100, 32, 128];
        for (name, cell) in [("lstm", Cell::Lstm), ("gru", Cell::Gru)] {
            let layer = Recurrent::new(
                Parameters::new(&self.device, 0).scope(""),
                RecurrentSettings::new(cell, hidden, hidden),
            )?;
            let weights = layer.layer(0, &Mode::Inference).weights[0].clone();
            let (x, flow) = (self.random(&[steps, batch, hidden])?.variable(), self.random(&[steps, batch, hidden])?);
            let fused = || Ok(layer.forward(&x, None, None, &Mode::Inference)?.0);
            let gap = fused()?.sub(&unfused(cell, &weights, &x)?)?.square()?.mean_all()?.to_scalar()?;
            assert!(gap < 1e-5, "the two forms of the {name} differ");

            let flops = 12 * cell.gates() * hidden * x.len();
            self.time(name, "fused", flops, || Tensor::backward_from(&[(&fused()?, &flow)]));
            self.time(name, "unfused", flops, || Tensor::backward_from(&[(&unfused(cell, &weights, &x)?, &flow)]));
        }
        Ok(())
    }
}

/// The same layer from separate ops, with one input product for all steps.
fn unfused(cell: Cell, weights: &CellWeights<Tensor>, x: &Tensor) -> Result<Tensor> {
    let hidden = weights.weight_hh.shape()[1];
    let gate = |sums: &Tensor, index: usize| sums.slice(2, index * hidden..(index + 1) * hidden);
    let projected = x.linear(&weights.weight_ih, Some(&weights.bias_ih))?;
    let mut h = Tensor::zeros(x.device(), &[1, x.shape()[1], hidden])?;
    let (mut c, mut outputs) = (h.clone(), Vec::new());
    for step in 0..x.shape()[0] {
        let from_input = projected.slice(0, step..step + 1)?;
        let from_state = h.linear(&weights.weight_hh, Some(&weights.bias_hh))?;
        let sums = from_input.add(&from_state)?;
        let open = |index| gate(&sums, index)?.sigmoid();
        h = if cell == Cell::Lstm {
            c = open(1)?.mul(&c)?.add(&open(0)?.mul(&gate(&sums, 2)?.tanh()?)?)?;
            open(3)?.mul(&c.tanh()?)?
        } else {
            let new = gate(&from_input, 2)?.add(&open(0)?.mul(&gate(&from_state, 2)?)?)?.tanh()?;
            new.add(&open(1)?.mul(&h.sub(&new)?)?)?
        };
        outputs.push(h.clone());
    }
    Tensor::concat(&outputs.iter().collect::<Vec<_>>(), 0)
}

fn main() -> Result<()> {
    let choice = std::env::var("REFRAIN_DEVICE").as_deref().unwrap_or("auto").parse()?;
    let precision = std::env::var("REFRAIN_PRECISION").ok().map(|name| Precision::from_str(&name, false));
    let precision = precision.transpose().map_err(Error::Usage)?;
    let device = Device::open(&DeviceOptions { choice, precision, ..Default::default() })?;
    let mut bench =
        Bench { criterion: Criterion::default().sample_size(20).configure_from_args(), device, rng: Rng::new(0) };
    for part in [Bench::products, Bench::layer_norm, Bench::loss, Bench::optimizer, Bench::cells] {
        part(&mut bench)?;
    }
    bench.criterion.final_summary();
    Ok(())
}
