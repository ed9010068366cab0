//! AVX-512, in f32 and with bf16 dot products.
#![allow(clippy::undocumented_unsafe_blocks, reason = "the invariant of `simd` covers each plain intrinsic")]

use std::arch::x86_64::*;
use std::mem::transmute;

use bytemuck::{Pod, Zeroable, cast};

use super::{Lanes, Simd, operators};

pub(super) fn is_available() -> bool {
    is_x86_feature_detected!("avx512f")
        && is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512vl")
        && is_x86_feature_detected!("avx512dq")
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(in crate::backend::cpu) struct Avx512(__m512);

/// Multiplies bf16 operands, and saves activations as f16, whose three extra bits tell a gate of 0.999 from 1.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(in crate::backend::cpu) struct Avx512Bf16(__m512);

operators!(Avx512: Add add _mm512_add_ps, Sub sub _mm512_sub_ps, Mul mul _mm512_mul_ps, Div div _mm512_div_ps);
operators!(Avx512Bf16: Add add _mm512_add_ps, Sub sub _mm512_sub_ps, Mul mul _mm512_mul_ps, Div div _mm512_div_ps);

#[inline(always)]
fn first_lanes(count: usize) -> __mmask16 {
    ((1u32 << count.min(16)) - 1) as __mmask16
}

/// The methods that do not depend on the precision.
macro_rules! shared_methods {
    ($features:literal) => {
        const LANES: usize = 16;
        const TILE_VECTORS: usize = 4;

        #[inline(always)]
        fn enable<R>(body: impl FnOnce() -> R) -> R {
            #[target_feature(enable = $features)]
            fn enabled<R>(body: impl FnOnce() -> R) -> R {
                body()
            }
            unsafe { enabled(body) }
        }

        #[inline(always)]
        fn splat(value: f32) -> Self {
            Self(unsafe { _mm512_set1_ps(value) })
        }

        #[inline(always)]
        fn mul_add(self, factor: Self, addend: Self) -> Self {
            Self(unsafe { _mm512_fmadd_ps(self.0, factor.0, addend.0) })
        }

        #[inline(always)]
        fn at_least(self, bound: Self) -> Self {
            Self(unsafe { _mm512_max_ps(bound.0, self.0) })
        }

        #[inline(always)]
        fn at_most(self, bound: Self) -> Self {
            Self(unsafe { _mm512_min_ps(bound.0, self.0) })
        }

        #[inline(always)]
        fn sqrt(self) -> Self {
            Self(unsafe { _mm512_sqrt_ps(self.0) })
        }

        #[inline(always)]
        fn low_bits_as_exponent(self) -> Self {
            cast(unsafe { _mm512_slli_epi32::<23>(cast(self)) })
        }

        #[inline(always)]
        fn interleave(self, other: Self) -> (Self, Self) {
            const LOWER: [u32; 16] = [0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23];
            const UPPER: [u32; 16] = [8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31];
            unsafe {
                let lower = _mm512_permutex2var_ps(self.0, cast(LOWER), other.0);
                (Self(lower), Self(_mm512_permutex2var_ps(self.0, cast(UPPER), other.0)))
            }
        }

        #[inline(always)]
        fn load_partial(values: &[f32]) -> Self {
            // SAFETY: the mask keeps the load within `values`.
            Self(unsafe { _mm512_maskz_loadu_ps(first_lanes(values.len()), values.as_ptr()) })
        }

        #[inline(always)]
        fn store_partial(self, values: &mut [f32]) {
            // SAFETY: the mask keeps the store within `values`.
            unsafe { _mm512_mask_storeu_ps(values.as_mut_ptr(), first_lanes(values.len()), self.0) }
        }

        #[inline(always)]
        fn keep(self, lanes: Lanes) -> Self {
            Self(unsafe { _mm512_maskz_mov_ps(first_lanes(lanes.count), self.0) })
        }
    };
}

impl Simd for Avx512 {
    const NAME: &str = "avx512";
    type Operand = f32;
    type Saved = f32;

    shared_methods!("avx512f,avx512bw,avx512vl,avx512dq");
}

impl Avx512Bf16 {
    pub fn is_available() -> bool {
        is_available() && is_x86_feature_detected!("avx512bf16")
    }

    /// AMD's cores do twice the work of f32 per bf16 instruction at the same rate; Intel's run them at a quarter of it.
    pub fn is_faster_than_f32() -> bool {
        Self::is_available() && __cpuid(0).ebx == u32::from_le_bytes(*b"Auth")
    }

    /// Each operand in the lower half of a lane.
    #[inline(always)]
    fn widen(operands: &[u16], lanes: Lanes) -> __m512i {
        let start = lanes.of(operands).as_ptr().cast();
        // SAFETY: the mask keeps the load within `operands`.
        unsafe { _mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(first_lanes(lanes.count), start)) }
    }
}

impl Simd for Avx512Bf16 {
    const NAME: &str = "avx512-bf16";
    type Operand = u16;
    type Saved = u16;

    shared_methods!("avx512f,avx512bw,avx512vl,avx512dq,avx512bf16");

    #[inline(always)]
    fn gate_quotient(self, divisor: Self) -> Self {
        self * Self(unsafe { _mm512_rcp14_ps(divisor.0) })
    }

    #[inline(always)]
    fn add_dot(self, left: Self, right: Self) -> Self {
        unsafe {
            let (left, right) = (transmute::<Self, __m512bh>(left), transmute::<Self, __m512bh>(right));
            Self(_mm512_dpbf16_ps(self.0, left, right))
        }
    }

    #[inline(always)]
    fn words_with(self, next: Self) -> Self {
        const ALTERNATING: [u16; 32] = {
            let (mut order, mut at) = ([0; 32], 0);
            while at < 32 {
                order[at] = (at / 2 + at % 2 * 16) as u16;
                at += 1;
            }
            order
        };
        cast(unsafe { _mm512_permutexvar_epi16(cast(ALTERNATING), cast(self.words_then(next))) })
    }

    #[inline(always)]
    fn words_then(self, next: Self) -> Self {
        unsafe { transmute::<__m512bh, Self>(_mm512_cvtne2ps_pbh(next.0, self.0)) }
    }

    #[inline(always)]
    fn load_words(first: &[u16], next: &[u16], lanes: Lanes) -> Self {
        cast(unsafe { _mm512_or_si512(Self::widen(first, lanes), _mm512_slli_epi32::<16>(Self::widen(next, lanes))) })
    }

    #[inline(always)]
    fn load_operands(operands: &[u16], lanes: Lanes) -> Self {
        cast(unsafe { _mm512_slli_epi32::<16>(Self::widen(operands, lanes)) })
    }

    #[inline(always)]
    fn store_operands(self, operands: &mut [u16], lanes: Lanes) {
        let start = lanes.of_mut(operands).as_mut_ptr().cast();
        // SAFETY: the mask keeps the store within `operands`.
        unsafe {
            let rounded = transmute::<__m256bh, __m256i>(_mm512_cvtneps_pbh(self.0));
            _mm256_mask_storeu_epi16(start, first_lanes(lanes.count), rounded);
        }
    }

    #[inline(always)]
    fn load_saved(saved: &[u16], at: usize) -> Self {
        Self(unsafe { _mm512_cvtph_ps(bytemuck::pod_read_unaligned(bytemuck::cast_slice(&saved[at..at + 16]))) })
    }

    #[inline(always)]
    fn store_saved(self, saved: &mut [u16], at: usize) {
        let halves: [u16; 16] = cast(unsafe { _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.0) });
        saved[at..at + 16].copy_from_slice(&halves);
    }
}
