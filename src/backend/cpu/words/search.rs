//! Reading and comparing stored vectors.

use crate::backend::cpu::simd::{Lanes, MAX_LANES, Simd, each_vector, prefetch};

/// The rows of an index that are scored together: one cache line a dimension.
pub(crate) const BLOCK_ROWS: usize = 64;
/// How many cache lines ahead a scan asks for. The processor's own prefetching stops at each page's end.
const LINES_AHEAD: usize = 64;

#[inline(always)]
pub(super) fn add_rows<V: Simd>(matrix: &[[u8; 4]], rows: &[usize], sum: &mut [f32]) {
    let width = sum.len();
    each_vector!(V, width, |lanes| {
        let mut total = V::load(sum, lanes);
        for row in rows {
            total = total + widen::<V, _>(&matrix[row * width + lanes.at..][..lanes.count], f32::from_le_bytes);
        }
        total.store(sum, lanes)
    });
}

/// At most a vector's worth of stored values. The compiler makes one or two instructions of it.
#[inline(always)]
fn widen<V: Simd, T: Copy>(stored: &[T], convert: impl Fn(T) -> f32) -> V {
    let mut lanes = [0.0; MAX_LANES];
    for (lane, &value) in lanes.iter_mut().zip(stored) {
        *lane = convert(value);
    }
    V::load(&lanes, Lanes { at: 0, count: V::LANES })
}

#[inline(always)]
pub(super) fn dot<V: Simd>(left: &[f32], right: &[f32]) -> f32 {
    let mut sum = V::zero();
    each_vector!(V, left.len(), |lanes| sum = V::load(left, lanes).mul_add(V::load(right, lanes), sum));
    sum.sum()
}

#[inline(always)]
pub(super) fn quantize<V: Simd>(values: &[f32], block: &mut [[i8; BLOCK_ROWS]], row: usize) -> f32 {
    /// Adding this rounds to a whole number, and leaves it in the lowest bits.
    const ROUNDER: f32 = (3 << 22) as f32;
    let mut largest = V::zero();
    each_vector!(V, values.len(), |lanes| {
        let value = V::load(values, lanes);
        largest = largest.at_least(value).at_least(V::zero() - value);
    });
    let step = largest.fold(f32::max) / f32::from(i8::MAX);
    let per_step = step.recip();
    for (codes, value) in block.iter_mut().zip(values) {
        codes[row] = (value * per_step + ROUNDER).to_bits() as i8;
    }
    step
}

#[inline(always)]
pub(super) fn score_block<V: Simd>(query: &[f32], block: &[[i8; BLOCK_ROWS]]) -> [f32; BLOCK_ROWS] {
    const FEWEST_LANES: usize = 4;
    let mut sums = [V::zero(); BLOCK_ROWS / FEWEST_LANES];
    let sums = &mut sums[..BLOCK_ROWS / V::LANES];
    for (codes, &weight) in block.iter().zip(query) {
        prefetch(codes.as_ptr().wrapping_add(LINES_AHEAD * BLOCK_ROWS).cast());
        for (vector, sum) in sums.iter_mut().enumerate() {
            *sum = widen::<V, _>(&codes[vector * V::LANES..][..V::LANES], f32::from).mul_add(V::splat(weight), *sum);
        }
    }
    bytemuck::pod_read_unaligned(bytemuck::cast_slice(sums))
}

#[cfg(test)]
mod tests {
    use super::super::WordKernels;
    use super::*;
    use crate::Rng;

    #[test]
    fn every_instruction_set_matches_plain_arithmetic() {
        for (kernels, width) in WordKernels::available().flat_map(|set| [1, 7, 16, 50].map(|width| (set, width))) {
            let mut rng = Rng::new(width as u64);
            let rows: Vec<Vec<f32>> = (0..BLOCK_ROWS).map(|_| (0..width).map(|_| rng.normal()).collect()).collect();
            let exact_dot = |row: &[f32]| row.iter().zip(&rows[0]).map(|(a, b)| a * b).sum::<f32>();

            let stored: Vec<u8> = [0].into_iter().chain(rows.concat().into_iter().flat_map(f32::to_le_bytes)).collect();
            let mut sum = vec![0.0; width];
            kernels.add_rows(&stored[1..], &Vec::from_iter(0..BLOCK_ROWS), &mut sum);
            assert_eq!(sum, (0..width).map(|at| rows.iter().map(|row| row[at]).sum()).collect::<Vec<f32>>());

            let mut block = vec![[0; BLOCK_ROWS]; width];
            let steps: Vec<f32> = (0..BLOCK_ROWS).map(|row| kernels.quantize(&rows[row], &mut block, row)).collect();
            for (row, score) in kernels.score_block(&rows[0], &block).into_iter().enumerate() {
                let codes: Vec<f32> = block.iter().map(|codes| codes[row].into()).collect();
                assert!(codes.iter().zip(&rows[row]).all(|(code, value)| (code - value / steps[row]).abs() < 0.5001));
                assert!((score - exact_dot(&codes)).abs() < 1e-3, "{kernels:?}");
                assert!((kernels.dot(&rows[row], &rows[0]) - exact_dot(&rows[row])).abs() < 1e-4, "{kernels:?}");
            }
        }
    }
}
