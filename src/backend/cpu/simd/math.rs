//! exp, sigmoid and tanh on vectors. All keep a NaN.
//!
//! Each writes `e^x` as `2^n * 2^r` with `n` whole and `|r| <= 1/2`, and `2^r` as `1 + r p(r)`, where `p`
//! interpolates at Chebyshev nodes. Keeping the 1 apart leaves tanh accurate near zero.

use std::f32::consts::{LN_2, LOG2_E};

use super::Simd;

/// `2^r` within 2e-7.
const EXACT: &[f32] = &[LN_2, 0.240_223_5, 0.055_503_81, 0.009_666_368, 0.001_338_130_2];
/// `2^r` within 2e-4, a tenth of bf16's rounding error.
const ROUGH: &[f32] = &[LN_2, 0.242_035_33, 0.055_754_65];
/// Adding this rounds to a whole number, and leaves that plus the exponent's bias in the lowest bits.
const ROUNDER: f32 = (3 << 22) as f32 + 127.0;

/// `2^n`, `r` and `p(r)` for the power `2^(x * scale)`, whose `n` must be from -127 (zero) to 128 (infinity).
#[inline(always)]
fn power_parts<V: Simd>(x: V, scale: f32, coefficients: &[f32]) -> (V, V, V) {
    let rounded = x.mul_add(V::splat(scale), V::splat(ROUNDER));
    let rest = x.mul_add(V::splat(scale), V::splat(ROUNDER) - rounded);
    let (&highest, lower) = coefficients.split_last().expect("a polynomial has a coefficient");
    let mut polynomial = V::splat(highest);
    for &coefficient in lower.iter().rev() {
        polynomial = polynomial.mul_add(rest, V::splat(coefficient));
    }
    (rounded.low_bits_as_exponent(), rest, polynomial)
}

#[inline(always)]
fn clamp<V: Simd>(x: V, lowest: f32, highest: f32) -> V {
    x.at_least(V::splat(lowest)).at_most(V::splat(highest))
}

/// Zero below -87.7 and infinite above 88.4.
#[inline(always)]
pub fn exp<V: Simd>(x: V) -> V {
    let (power, rest, polynomial) = power_parts(clamp(x, -88.0, 89.0), LOG2_E, EXACT);
    power * polynomial.mul_add(rest, V::splat(1.0))
}

#[inline(always)]
fn sigmoid_divisor<V: Simd>(x: V, coefficients: &[f32]) -> V {
    let (power, rest, polynomial) = power_parts(clamp(x, -87.0, 87.0), -LOG2_E, coefficients);
    power.mul_add(polynomial.mul_add(rest, V::splat(1.0)), V::splat(1.0))
}

/// `e^(2x) - 1` and `e^(2x) + 1`. From 10 on, their quotient rounds to 1.
#[inline(always)]
fn tanh_fraction<V: Simd>(x: V, coefficients: &[f32]) -> (V, V) {
    let (power, rest, polynomial) = power_parts(clamp(x, -10.0, 10.0), 2.0 * LOG2_E, coefficients);
    let less_one = (power * rest).mul_add(polynomial, power - V::splat(1.0));
    (less_one, less_one + V::splat(2.0))
}

#[inline(always)]
pub fn exact_sigmoid<V: Simd>(x: V) -> V {
    V::splat(1.0) / sigmoid_divisor(x, EXACT)
}

#[inline(always)]
pub fn exact_tanh<V: Simd>(x: V) -> V {
    let (dividend, divisor) = tanh_fraction(x, EXACT);
    dividend / divisor
}

/// For gates: as exact as the precision needs.
#[inline(always)]
pub fn sigmoid<V: Simd>(x: V) -> V {
    V::splat(1.0).gate_quotient(sigmoid_divisor(x, if V::MIXED { ROUGH } else { EXACT }))
}

/// For gates: as exact as the precision needs.
#[inline(always)]
pub fn tanh<V: Simd>(x: V) -> V {
    let (dividend, divisor) = tanh_fraction(x, if V::MIXED { ROUGH } else { EXACT });
    dividend.gate_quotient(divisor)
}

#[cfg(test)]
mod tests {
    use crate::{Device, DeviceOptions, InstructionSet, Result, Tensor};

    type Function = (fn(&Tensor) -> Result<Tensor>, fn(f64) -> f64);
    const FUNCTIONS: [Function; 3] =
        [(Tensor::exp, f64::exp), (Tensor::tanh, f64::tanh), (Tensor::sigmoid, |x| 1.0 / (1.0 + (-x).exp()))];

    fn on_each_set(inputs: &[f32], check: impl Fn(f32, f64, f64) -> bool) {
        for set in InstructionSet::available() {
            let device = Device::open(&DeviceOptions { simd: Some(set), ..Default::default() }).unwrap();
            let x = Tensor::new(&device, &[inputs.len()], inputs).unwrap();
            for (index, (ours, exact)) in FUNCTIONS.iter().enumerate() {
                for (&x, y) in inputs.iter().zip(ours(&x).unwrap().to_vec::<f32>().unwrap()) {
                    assert!(check(x, y.into(), exact(x.into())), "function {index} of {x} is {y} with {set:?}");
                }
            }
        }
    }

    #[test]
    fn relative_errors_are_small_from_tiny_to_large_arguments() {
        let inputs: Vec<f32> =
            (-6000..=630).flat_map(|step| [1.0, -1.0].map(|sign| sign * (step as f32 / 100.0).exp2())).collect();
        // The error of scaling by log2(e) grows with the argument.
        on_each_set(&inputs, |x, ours, exact| (ours / exact - 1.0).abs() < 1e-6 + 1e-7 * f64::from(x.abs()));
    }

    #[test]
    fn extremes_saturate_and_nan_stays() {
        let inputs = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 1e30, -1e30, 100.0, -100.0, 0.0];
        on_each_set(&inputs, |x, ours, exact| match x.is_nan() {
            true => ours.is_nan(),
            false => ours as f32 == exact as f32 || (ours - exact).abs() < 1e-37,
        });
    }
}
