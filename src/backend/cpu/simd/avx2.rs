//! AVX2 with fused multiply-add.
#![allow(clippy::undocumented_unsafe_blocks, reason = "the invariant of `simd` covers each plain intrinsic")]

use std::arch::x86_64::*;

use bytemuck::{Pod, Zeroable, cast};

use super::{Simd, operators};

pub(super) fn is_available() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma")
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(in crate::backend::cpu) struct Avx2(__m256);

operators!(Avx2: Add add _mm256_add_ps, Sub sub _mm256_sub_ps, Mul mul _mm256_mul_ps, Div div _mm256_div_ps);

#[inline(always)]
fn first_lanes(count: usize) -> __m256i {
    unsafe { _mm256_cmpgt_epi32(_mm256_set1_epi32(count.min(8) as i32), cast([0, 1, 2, 3, 4, 5, 6, 7])) }
}

impl Simd for Avx2 {
    const NAME: &str = "avx2";
    const LANES: usize = 8;
    const TILE_VECTORS: usize = 2;
    type Operand = f32;
    type Saved = f32;

    #[inline(always)]
    fn enable<R>(body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma")]
        fn enabled<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        unsafe { enabled(body) }
    }

    #[inline(always)]
    fn splat(value: f32) -> Self {
        Self(unsafe { _mm256_set1_ps(value) })
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self(unsafe { _mm256_fmadd_ps(self.0, factor.0, addend.0) })
    }

    #[inline(always)]
    fn at_least(self, bound: Self) -> Self {
        Self(unsafe { _mm256_max_ps(bound.0, self.0) })
    }

    #[inline(always)]
    fn at_most(self, bound: Self) -> Self {
        Self(unsafe { _mm256_min_ps(bound.0, self.0) })
    }

    #[inline(always)]
    fn sqrt(self) -> Self {
        Self(unsafe { _mm256_sqrt_ps(self.0) })
    }

    #[inline(always)]
    fn low_bits_as_exponent(self) -> Self {
        cast(unsafe { _mm256_slli_epi32::<23>(cast(self)) })
    }

    #[inline(always)]
    fn interleave(self, other: Self) -> (Self, Self) {
        unsafe {
            let (low, high) = (_mm256_unpacklo_ps(self.0, other.0), _mm256_unpackhi_ps(self.0, other.0));
            (Self(_mm256_permute2f128_ps::<0x20>(low, high)), Self(_mm256_permute2f128_ps::<0x31>(low, high)))
        }
    }

    #[inline(always)]
    fn load_partial(values: &[f32]) -> Self {
        // SAFETY: the mask keeps the load within `values`.
        Self(unsafe { _mm256_maskload_ps(values.as_ptr(), first_lanes(values.len())) })
    }

    #[inline(always)]
    fn store_partial(self, values: &mut [f32]) {
        // Plain stores of 4, 2 and 1 lanes: AMD runs the masked store in microcode.
        let lanes: [f32; 8] = cast(self);
        let mut at = 0;
        for width in [4, 2, 1] {
            if values.len() & width != 0 {
                values[at..at + width].copy_from_slice(&lanes[at..at + width]);
                at += width;
            }
        }
    }
}
