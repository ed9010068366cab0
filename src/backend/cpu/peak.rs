//! Measuring the most arithmetic that the processor can do, as a yardstick for benchmarks.

use std::hint::black_box;
use std::time::{Duration, Instant};

use super::Cpu;
use super::simd::{Simd, vectorized};
use crate::error::Result;

const ROUNDS: usize = 1 << 19;
/// Independent sums: enough to hide the latency, and few enough for the registers of every set.
const CHAINS: usize = 14;
const PROBE_TIME: Duration = Duration::from_millis(300);

impl<V: Simd> Cpu<V> {
    /// The best rate of products on registers alone, with all threads at once.
    pub(super) fn measure_peak_gflops(&self) -> Result<f64> {
        let (threads, began, mut best) = (self.team.threads(), Instant::now(), Duration::MAX);
        while began.elapsed() < PROBE_TIME {
            let start = Instant::now();
            self.team.run(threads, &|_| {
                vectorized!(V, {
                    let (mut sums, operand) = (black_box([V::zero(); CHAINS]), black_box(V::splat(0.5)));
                    for _ in 0..ROUNDS {
                        for sum in &mut sums {
                            *sum = sum.add_dot(operand, operand);
                        }
                    }
                    let mut total = V::zero();
                    for sum in sums {
                        total = total + sum;
                    }
                    black_box(total);
                });
                Ok(())
            })?;
            best = best.min(start.elapsed());
        }
        Ok((threads * ROUNDS * CHAINS * V::LANES * V::OPERANDS_PER_WORD * 2) as f64 / best.as_secs_f64() / 1e9)
    }
}
