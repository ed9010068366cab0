//! Adding up the gradients of all replicas, in flat buckets that start while the backward pass goes on.

use std::sync::atomic::{AtomicUsize, Ordering};

use super::tiles::{GradientSums, Shard};
use crate::backend::{Buffer, Device};
use crate::error::Result;
use crate::tensor::Tensor;

/// Large enough that a sum takes longer than its latency. A model below this size has a single bucket.
pub(super) const BUCKET_BYTES: usize = 8 << 20;

struct Bucket {
    variables: Vec<Tensor>,
    gradients: Buffer,
}

/// The buckets from the end of the flat buffer to its start, which is about the order in which they fill. All replicas
/// send them in this order, whatever their tapes look like.
pub(super) struct Buckets {
    device: Device,
    buckets: Vec<Bucket>,
    /// In the step under way.
    started: AtomicUsize,
}

impl Buckets {
    /// A single one, unless sums can run beside the backward pass.
    pub fn new(sums: &GradientSums, least_bytes: usize) -> Self {
        Self::cut(sums, if sums.flat().device().replicas().overlaps_sums() { least_bytes } else { usize::MAX })
    }

    /// The first bucket includes the scores.
    fn cut(sums: &GradientSums, least_bytes: usize) -> Self {
        let (flat, mut buckets, mut variables) = (sums.flat(), Vec::new(), Vec::new());
        let device = flat.device().clone();
        let mut end = flat.len();
        for (variable, offset) in sums.variables().iter().rev() {
            variables.push(variable.clone());
            // What would be left for a last, small bucket costs less here than in a sum of its own.
            if 4 * (end - offset) >= least_bytes && 8 * offset >= least_bytes {
                let gradients = flat.buffer().view(*offset, end - offset);
                buckets.push(Bucket { variables: std::mem::take(&mut variables), gradients });
                end = *offset;
            }
        }
        buckets.push(Bucket { variables, gradients: flat.buffer().view(0, end) });
        Self { device, buckets, started: AtomicUsize::new(0) }
    }

    /// Adds the gradients of `loss` to `shard`. In a step's last tile, each bucket starts as soon as it is full.
    pub fn backpropagate(&self, shard: &mut Shard, loss: &Tensor, gradient: &Tensor) -> Result<()> {
        if self.buckets.len() == 1 || !shard.is_last {
            return shard.gradients.backpropagate(&[(loss, gradient)]);
        }
        let first_use = loss.first_uses();
        let full_after = |bucket: &Bucket| bucket.variables.iter().map(&first_use).min().unwrap_or(u64::MAX);
        let full_after: Vec<u64> = self.buckets.iter().map(full_after).collect();
        shard.gradients.backpropagate_stepwise(&[(loss, gradient)], &mut |op| {
            // Buckets follow the tape's own sums, so that the order of all sums is the same on every replica.
            let is_free = !self.device.replicas().has_open_sums();
            self.start(full_after.iter().take_while(|&&last_op| is_free && op <= last_op).count())
        })
    }

    /// Makes every replica's gradients and scores those of the whole batch.
    pub fn finish(&self) -> Result<()> {
        if let [only] = &self.buckets[..] {
            return self.device.replicas().sum(self.device.backend(), &only.gradients);
        }
        self.start(self.buckets.len())?;
        self.device.replicas().finish_sums()
    }

    pub fn begin(&mut self) {
        *self.started.get_mut() = 0;
    }

    /// Starts those of the first `count` buckets that have not started yet.
    fn start(&self, count: usize) -> Result<()> {
        let mut due = self.buckets[..count].iter().skip(self.started.fetch_max(count, Ordering::Relaxed));
        due.try_for_each(|bucket| self.device.replicas().start_sum(self.device.backend(), &bucket.gradients))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, Mutex};

    use super::*;
    use crate::nn::{Dense, Parameters};

    #[test]
    fn a_bucket_starts_right_after_the_last_op_that_adds_to_it() -> Result<()> {
        let device = Device::cpu()?;
        let mut parameters = Parameters::new(&device, 0);
        let layers = ["a", "b", "c"].map(|name| Dense::new(parameters.scope(name), 16, 16).unwrap());
        let sums = GradientSums::new(&parameters)?;
        // For each order of use: the buckets that have started when the backward pass has left each layer.
        for (order, expected) in [([0, 1, 2], [1, 2, 3]), ([2, 1, 2], [0, 0, 3]), ([0, 0, 1], [2, 2, 3])] {
            let (buckets, seen) = (Arc::new(Buckets::cut(&sums, 4 * 17 * 16)), Arc::new(Mutex::new(Vec::new())));
            let mut x = Tensor::zeros(&device, &[1, 16])?.variable();
            for layer in order {
                let (buckets, seen) = (buckets.clone(), seen.clone());
                let look = move |dy: &Tensor| {
                    seen.lock().unwrap().push(buckets.started.load(Ordering::Relaxed));
                    Ok(vec![dy.clone()])
                };
                x = layers[layer].forward(&Tensor::custom_op(&[&x], || Ok(x.clone()), look)?)?;
            }
            let mut shard = Shard { is_last: true, ..sums.total() };
            buckets.backpropagate(&mut shard, &x.sum_all()?, &Tensor::full(&device, &[], 1.0)?)?;
            assert_eq!(*seen.lock().unwrap(), expected, "{order:?}");
        }
        Ok(())
    }
}
