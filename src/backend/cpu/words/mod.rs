//! The kernels of word vectors. They work on mapped files and on matrices that threads share, not on a device's buffers.

mod learn;
mod search;

pub(crate) use learn::{Examples, Loss, SharedMatrix};
pub(crate) use search::BLOCK_ROWS;

use super::simd::{self, FlushSubnormals, InstructionSet, vectorized};

/// Asks for the cache line that holds `value`.
#[inline(always)]
pub(crate) fn prefetch<T>(value: &T) {
    simd::prefetch(std::ptr::from_ref(value).cast());
}

/// The kernels, for an instruction set that this processor has.
#[derive(Clone, Copy, Debug)]
pub(crate) struct WordKernels(InstructionSet);

/// Calls a kernel that is generic over its vector type.
macro_rules! dispatch {
    ($kernels:expr, $module:ident::$kernel:ident $arguments:tt) => {
        match $kernels.0 {
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx512 => vectorized!(simd::Avx512, $module::$kernel::<simd::Avx512> $arguments),
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx2 => vectorized!(simd::Avx2, $module::$kernel::<simd::Avx2> $arguments),
            #[cfg(target_arch = "aarch64")]
            InstructionSet::Neon => vectorized!(simd::Neon, $module::$kernel::<simd::Neon> $arguments),
            _ => vectorized!(simd::Portable, $module::$kernel::<simd::Portable> $arguments),
        }
    };
}

impl WordKernels {
    /// Fastest first.
    pub fn available() -> impl Iterator<Item = Self> {
        InstructionSet::available().into_iter().map(Self)
    }

    pub fn fastest() -> Self {
        Self::available().next().expect("the portable set is always there")
    }

    /// Adds `rows` of a `matrix` of little-endian f32, at any alignment, to `sum` in their order.
    pub fn add_rows(self, matrix: &[u8], rows: &[usize], sum: &mut [f32]) {
        dispatch!(self, search::add_rows(matrix.as_chunks().0, rows, sum));
    }

    pub fn dot(self, left: &[f32], right: &[f32]) -> f32 {
        dispatch!(self, search::dot(left, right))
    }

    /// Rounds finite `values`, not all zero, to multiples of the returned step, and makes them one `row` of `block`.
    pub fn quantize(self, values: &[f32], block: &mut [[i8; BLOCK_ROWS]], row: usize) -> f32 {
        dispatch!(self, search::quantize(values, block, row))
    }

    /// The dot product of `query` with each row of `block`, which is stored dimension by dimension.
    pub fn score_block(self, query: &[f32], block: &[[i8; BLOCK_ROWS]]) -> [f32; BLOCK_ROWS] {
        dispatch!(self, search::score_block(query, block))
    }

    /// Stochastic gradient descent on `examples`, one after another. Threads may call this on the same matrices at once.
    pub fn learn(self, input: &SharedMatrix, output: &SharedMatrix, examples: &Examples, rate: f32) -> Loss {
        let _flush = FlushSubnormals::new();
        dispatch!(self, learn::learn(input, output, examples, rate))
    }
}
