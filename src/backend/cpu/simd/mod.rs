//! One vector type per instruction set. Kernels are written once, generic over [`Simd`].
//!
//! Invariant behind every intrinsic call here: a vector type is named only where the back end is opened, after
//! [`InstructionSet::available`] has found its instructions.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
pub(super) mod math;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

use std::ops::{Add, Div, Mul, Sub};

use bytemuck::Pod;
#[cfg(target_arch = "aarch64")]
pub(super) use neon::Neon;
pub(super) use portable::Portable;
#[cfg(target_arch = "x86_64")]
pub(super) use {avx2::Avx2, avx512::Avx512, avx512::Avx512Bf16};

/// A family of SIMD instructions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum InstructionSet {
    /// x86-64 with 512-bit vectors.
    Avx512,
    /// x86-64 with 256-bit vectors and fused multiply-add.
    Avx2,
    /// 64-bit Arm.
    Neon,
    /// Plain Rust, for any processor.
    Portable,
}

impl InstructionSet {
    /// The sets that this processor has, fastest first.
    pub fn available() -> Vec<Self> {
        let sets = [
            #[cfg(target_arch = "x86_64")]
            (Self::Avx512, avx512::is_available()),
            #[cfg(target_arch = "x86_64")]
            (Self::Avx2, avx2::is_available()),
            (Self::Neon, cfg!(target_arch = "aarch64")),
            (Self::Portable, true),
        ];
        sets.into_iter().filter_map(|(set, present)| present.then_some(set)).collect()
    }
}

/// The most lanes that any vector has.
pub(super) const MAX_LANES: usize = 16;

/// The elements of a slice that one vector covers.
#[derive(Clone, Copy)]
pub(super) struct Lanes {
    pub at: usize,
    pub count: usize,
}

impl Lanes {
    #[inline(always)]
    pub fn shifted(self, by: usize) -> Self {
        Self { at: self.at + by, ..self }
    }

    #[inline(always)]
    fn of<T>(self, values: &[T]) -> &[T] {
        &values[self.at..self.at + self.count]
    }

    #[inline(always)]
    fn of_mut<T>(self, values: &mut [T]) -> &mut [T] {
        &mut values[self.at..self.at + self.count]
    }
}

/// Runs the body on each vector's worth of `0..len`. A macro, so that full vectors get a copy free of masks.
macro_rules! each_vector {
    ($V:ty, $len:expr, |$lanes:ident| $body:expr) => {{
        let (len, width): (usize, usize) = ($len, <$V as $crate::backend::cpu::simd::Simd>::LANES);
        for vector in 0..len / width {
            let $lanes = $crate::backend::cpu::simd::Lanes { at: vector * width, count: width };
            $body;
        }
        if len % width != 0 {
            let $lanes = $crate::backend::cpu::simd::Lanes { at: len - len % width, count: len % width };
            $body;
        }
    }};
}
pub(super) use each_vector;

/// Compiles the body with the vector type's instructions. Whatever it calls on vectors must be `#[inline(always)]`.
macro_rules! vectorized {
    ($V:ty, $body:expr) => {
        <$V as $crate::backend::cpu::simd::Simd>::enable(
            #[inline(always)]
            || $body,
        )
    };
}
pub(super) use vectorized;

/// Implements the arithmetic operators of a vector type by its intrinsics.
macro_rules! operators {
    ($vector:ty: $($operator:ident $method:ident $intrinsic:ident),*) => {$(
        impl std::ops::$operator for $vector {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                // SAFETY: the instruction set is present, by the invariant of `simd`.
                Self(unsafe { $intrinsic(self.0, other.0) })
            }
        }
    )*};
}
use operators;

/// A vector of f32 lanes, with the precision in which it multiplies matrices.
///
/// A matrix product steps through its depth in 32-bit *words*: one f32, or two bf16 that are neighbours in depth.
/// The provided methods are those of f32.
pub(super) trait Simd:
    Pod + Send + Sync + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    const NAME: &str;
    const LANES: usize;
    /// The width of a product tile of six rows, in vectors: as many as the registers hold.
    const TILE_VECTORS: usize;
    /// An element of a matrix product's operand.
    type Operand: Pod + Send + Sync;
    /// An activation kept for the backward pass.
    type Saved: Pod + Send + Sync;
    const OPERANDS_PER_WORD: usize = 4 / size_of::<Self::Operand>();
    const MIXED: bool = Self::OPERANDS_PER_WORD == 2;

    /// See [`vectorized`].
    #[inline(always)]
    fn enable<R>(body: impl FnOnce() -> R) -> R {
        body()
    }

    fn splat(value: f32) -> Self;
    /// `self * factor + addend`
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// Keeps a NaN of `self`.
    fn at_least(self, bound: Self) -> Self;
    /// Keeps a NaN of `self`.
    fn at_most(self, bound: Self) -> Self;
    fn sqrt(self) -> Self;
    /// Shifts each lane's lowest bits up into its exponent.
    fn low_bits_as_exponent(self) -> Self;
    /// The lanes of both, alternating: first those of the lower halves, then of the upper.
    fn interleave(self, other: Self) -> (Self, Self);

    #[inline(always)]
    fn zero() -> Self {
        Self::splat(0.0)
    }

    /// Fewer than `LANES` values; the other lanes are zero.
    #[inline(always)]
    fn load_partial(values: &[f32]) -> Self {
        let mut vector = Self::zero();
        bytemuck::cast_slice_mut(std::slice::from_mut(&mut vector))[..values.len()].copy_from_slice(values);
        vector
    }

    #[inline(always)]
    fn store_partial(self, values: &mut [f32]) {
        values.copy_from_slice(&bytemuck::cast_slice(&[self])[..values.len()]);
    }

    #[inline(always)]
    fn load(values: &[f32], lanes: Lanes) -> Self {
        match lanes.count == Self::LANES {
            true => bytemuck::pod_read_unaligned(bytemuck::cast_slice(lanes.of(values))),
            false => Self::load_partial(lanes.of(values)),
        }
    }

    #[inline(always)]
    fn store(self, values: &mut [f32], lanes: Lanes) {
        match lanes.count == Self::LANES {
            true => lanes.of_mut(values).copy_from_slice(bytemuck::cast_slice(&[self])),
            false => self.store_partial(lanes.of_mut(values)),
        }
    }

    #[inline(always)]
    fn add_to(self, values: &mut [f32], lanes: Lanes) {
        (Self::load(values, lanes) + self).store(values, lanes);
    }

    /// Replaces the lanes that `lanes` does not cover by zero.
    #[inline(always)]
    fn keep(self, lanes: Lanes) -> Self {
        Self::load(bytemuck::cast_slice(&[self]), Lanes { at: 0, ..lanes })
    }

    /// Combines the lanes pairwise, in a fixed order.
    #[inline(always)]
    fn fold(self, combine: impl Fn(f32, f32) -> f32) -> f32 {
        let mut lanes = [0.0; MAX_LANES];
        self.store(&mut lanes, Lanes { at: 0, count: Self::LANES });
        let mut half = Self::LANES / 2;
        while half > 0 {
            for lane in 0..half {
                lanes[lane] = combine(lanes[lane], lanes[lane + half]);
            }
            half /= 2;
        }
        lanes[0]
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        self.fold(f32::add)
    }

    /// `self / divisor`, as exactly as this precision's gates need it.
    #[inline(always)]
    fn gate_quotient(self, divisor: Self) -> Self {
        self / divisor
    }

    /// Adds the products of two vectors of words.
    #[inline(always)]
    fn add_dot(self, left: Self, right: Self) -> Self {
        left.mul_add(right, self)
    }

    /// Words whose first operands are `self` and whose second ones, if words have two, are `next`.
    #[inline(always)]
    fn words_with(self, _next: Self) -> Self {
        self
    }

    /// The operands of `self`, then if words have two those of `next`, as consecutive words.
    #[inline(always)]
    fn words_then(self, _next: Self) -> Self {
        self
    }

    /// As [`Simd::words_with`], from operands.
    #[inline(always)]
    fn load_words(first: &[Self::Operand], _next: &[Self::Operand], lanes: Lanes) -> Self {
        Self::load_operands(first, lanes)
    }

    #[inline(always)]
    fn load_operands(operands: &[Self::Operand], lanes: Lanes) -> Self {
        Self::load(bytemuck::cast_slice(operands), lanes)
    }

    #[inline(always)]
    fn store_operands(self, operands: &mut [Self::Operand], lanes: Lanes) {
        self.store(bytemuck::cast_slice_mut(operands), lanes);
    }

    /// Always a whole vector.
    #[inline(always)]
    fn load_saved(saved: &[Self::Saved], at: usize) -> Self {
        Self::load(bytemuck::cast_slice(saved), Lanes { at, count: Self::LANES })
    }

    #[inline(always)]
    fn store_saved(self, saved: &mut [Self::Saved], at: usize) {
        self.store(bytemuck::cast_slice_mut(saved), Lanes { at, count: Self::LANES });
    }
}

/// Asks for the cache line at `address`, which need not be valid, in the second-level cache.
#[inline(always)]
pub(super) fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and SSE is part of x86-64.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// As [`prefetch`], for each line of `len` values.
#[inline(always)]
pub(super) fn prefetch_values(start: *const f32, len: usize) {
    (0..len).step_by(16).for_each(|at| prefetch(start.wrapping_add(at).cast()));
}

/// While it lives, this thread treats subnormal numbers as zero. Gradients decay into that range over long
/// sequences, where Intel's processors are a hundred times slower. Arm's are not, so there it does nothing.
pub(super) struct FlushSubnormals {
    #[cfg(target_arch = "x86_64")]
    previous: u32,
}

#[cfg(target_arch = "x86_64")]
impl FlushSubnormals {
    pub fn new() -> Self {
        const FLUSH_RESULTS_AND_INPUTS: u32 = 0x8040;
        let mut previous = 0u32;
        // SAFETY: writes four bytes to `previous`.
        unsafe { std::arch::asm!("stmxcsr [{}]", in(reg) &raw mut previous, options(nostack)) };
        Self::set(previous | FLUSH_RESULTS_AND_INPUTS);
        Self { previous }
    }

    fn set(control: u32) {
        // SAFETY: only the flush bits differ from the thread's own setting, and no kernel's indexing depends on them.
        unsafe { std::arch::asm!("ldmxcsr [{}]", in(reg) &raw const control, options(nostack)) };
    }
}

#[cfg(target_arch = "x86_64")]
impl Drop for FlushSubnormals {
    fn drop(&mut self) {
        Self::set(self.previous);
    }
}

#[cfg(not(target_arch = "x86_64"))]
impl FlushSubnormals {
    pub fn new() -> Self {
        Self {}
    }
}
