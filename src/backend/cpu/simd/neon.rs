//! NEON, which every 64-bit Arm processor has.
#![allow(clippy::undocumented_unsafe_blocks, reason = "the invariant of `simd` covers each plain intrinsic")]

use std::arch::aarch64::*;

use bytemuck::{Pod, Zeroable, cast};

use super::{Simd, operators};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(in crate::backend::cpu) struct Neon(float32x4_t);

operators!(Neon: Add add vaddq_f32, Sub sub vsubq_f32, Mul mul vmulq_f32, Div div vdivq_f32);

impl Simd for Neon {
    const NAME: &str = "neon";
    const LANES: usize = 4;
    const TILE_VECTORS: usize = 4;
    type Operand = f32;
    type Saved = f32;

    #[inline(always)]
    fn splat(value: f32) -> Self {
        Self(unsafe { vdupq_n_f32(value) })
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self(unsafe { vfmaq_f32(addend.0, self.0, factor.0) })
    }

    #[inline(always)]
    fn at_least(self, bound: Self) -> Self {
        Self(unsafe { vmaxq_f32(self.0, bound.0) })
    }

    #[inline(always)]
    fn at_most(self, bound: Self) -> Self {
        Self(unsafe { vminq_f32(self.0, bound.0) })
    }

    #[inline(always)]
    fn sqrt(self) -> Self {
        Self(unsafe { vsqrtq_f32(self.0) })
    }

    #[inline(always)]
    fn low_bits_as_exponent(self) -> Self {
        cast(unsafe { vshlq_n_u32::<23>(cast(self)) })
    }

    #[inline(always)]
    fn interleave(self, other: Self) -> (Self, Self) {
        unsafe { (Self(vzip1q_f32(self.0, other.0)), Self(vzip2q_f32(self.0, other.0))) }
    }
}
