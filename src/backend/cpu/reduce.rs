//! Sums and maxima along an axis.

use super::Cpu;
use super::simd::{Simd, each_vector, vectorized};
use super::storage::{read, write};
use crate::backend::Buffer;
use crate::backend::kernel::{Reduction, Span};
use crate::error::Result;

/// Terms per partial sum. Adding in two levels keeps the rounding error of long sums small.
const BLOCK: usize = 64;

/// The sum of the values, or of their squares.
#[inline(always)]
pub(super) fn sum<V: Simd, const SQUARES: bool>(values: &[f32]) -> f64 {
    let mut total = 0.0;
    for block in values.chunks(BLOCK * V::LANES) {
        let mut sum = V::zero();
        each_vector!(V, block.len(), |lanes| {
            let values = V::load(block, lanes);
            sum = sum + if SQUARES { values * values } else { values };
        });
        total += f64::from(sum.sum());
    }
    total
}

impl<V: Simd> Cpu<V> {
    pub(super) fn reduce_axis(&self, op: Reduction, span: Span, x: &Buffer, out: &Buffer) -> Result<()> {
        let (x, Span { outer, len, inner }) = (read(x)?, span);
        self.team.for_rows(outer, x.len(), [&mut write(out)?], |slabs, [out]| {
            for (slab, out) in slabs.zip(out.chunks_exact_mut(inner.max(1))) {
                let x = &x[slab * len * inner..][..len * inner];
                match op {
                    Reduction::Sum if inner == 1 => out[0] = vectorized!(V, sum::<V, false>(x)) as f32,
                    Reduction::Sum => sum_rows::<V>(x, out),
                    Reduction::Max => max_rows(x, out),
                }
            }
        })
    }
}

fn sum_rows<V: Simd>(x: &[f32], out: &mut [f32]) {
    out.fill(0.0);
    vectorized!(V, {
        for block in x.chunks(BLOCK * out.len()) {
            each_vector!(V, out.len(), |lanes| {
                let mut sum = V::zero();
                for row in block.chunks_exact(out.len()) {
                    sum = sum + V::load(row, lanes);
                }
                sum.add_to(out, lanes);
            });
        }
    });
}

fn max_rows(x: &[f32], out: &mut [f32]) {
    out.fill(f32::NEG_INFINITY);
    for row in x.chunks_exact(out.len()) {
        for (largest, &value) in out.iter_mut().zip(row) {
            *largest = if value > *largest || value.is_nan() { value } else { *largest };
        }
    }
}
