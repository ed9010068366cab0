//! The gate functions: all that tells an LSTM from a GRU.

use crate::backend::cpu::simd::Simd;
use crate::backend::cpu::simd::math::{sigmoid, tanh};

pub(super) const MAX_GATES: usize = 4;
/// Vectors kept for the backward pass per vector of units.
pub(super) const SAVED: usize = 5;

pub(super) struct Step<V> {
    pub output: V,
    pub carry: V,
    pub saved: [V; SAVED],
}

pub(super) struct StepGradient<V> {
    /// Of each gate's input product, and then of any recurrent product whose gradient differs from it.
    pub products: [V; MAX_GATES],
    /// Of the previous carry.
    pub carry: V,
}

/// A cell's *carry* is the state that passes from step to step outside the recurrent product.
pub(super) trait Gates {
    const GATES: usize;
    /// The carry is the hidden state itself, not a second state.
    const CARRIES_OUTPUT: bool;
    /// Where [`StepGradient::products`] has the gradient of each gate's recurrent product.
    const RECURRENT_GRADIENTS: &[usize];

    /// `input` and `recurrent` are each gate's products with their biases.
    fn forward<V: Simd>(input: [V; MAX_GATES], recurrent: [V; MAX_GATES], carry: V) -> Step<V>;
    fn backward<V: Simd>(saved: [V; SAVED], d_output: V, d_carry: V) -> StepGradient<V>;
}

/// Keeps an unbounded value finite in 16 bits. A cell state that large has long saturated its tanh.
#[inline(always)]
fn storable<V: Simd>(value: V) -> V {
    const F16_MAX: f32 = 65_504.0;
    if V::MIXED { value.at_least(V::splat(-F16_MAX)).at_most(V::splat(F16_MAX)) } else { value }
}

#[inline(always)]
fn sigmoid_slope<V: Simd>(y: V) -> V {
    y * (V::splat(1.0) - y)
}

#[inline(always)]
fn tanh_slope<V: Simd>(y: V) -> V {
    V::splat(1.0) - y * y
}

pub(super) struct Lstm;

impl Gates for Lstm {
    const GATES: usize = 4;
    const CARRIES_OUTPUT: bool = false;
    const RECURRENT_GRADIENTS: &[usize] = &[0, 1, 2, 3];

    #[inline(always)]
    fn forward<V: Simd>(x: [V; MAX_GATES], h: [V; MAX_GATES], previous: V) -> Step<V> {
        let (input, forget) = (sigmoid(x[0] + h[0]), sigmoid(x[1] + h[1]));
        let (candidate, output) = (tanh(x[2] + h[2]), sigmoid(x[3] + h[3]));
        let cell = forget.mul_add(previous, input * candidate);
        Step { output: output * tanh(cell), carry: cell, saved: [input, forget, candidate, output, storable(previous)] }
    }

    #[inline(always)]
    fn backward<V: Simd>(saved: [V; SAVED], d_output: V, d_carry: V) -> StepGradient<V> {
        let [input, forget, candidate, output, previous] = saved;
        let squashed = tanh(forget.mul_add(previous, input * candidate));
        let d_cell = (d_output * output).mul_add(tanh_slope(squashed), d_carry);
        let products = [
            d_cell * (candidate * sigmoid_slope(input)),
            d_cell * (previous * sigmoid_slope(forget)),
            d_cell * (input * tanh_slope(candidate)),
            squashed * (d_output * sigmoid_slope(output)),
        ];
        StepGradient { products, carry: d_cell * forget }
    }
}

pub(super) struct Gru;

impl Gates for Gru {
    const GATES: usize = 3;
    const CARRIES_OUTPUT: bool = true;
    const RECURRENT_GRADIENTS: &[usize] = &[0, 1, 3];

    #[inline(always)]
    fn forward<V: Simd>(x: [V; MAX_GATES], h: [V; MAX_GATES], previous: V) -> Step<V> {
        let (reset, update) = (sigmoid(x[0] + h[0]), sigmoid(x[1] + h[1]));
        let candidate = tanh(reset.mul_add(h[2], x[2]));
        let gap = previous - candidate;
        let output = update.mul_add(gap, candidate);
        Step { output, carry: output, saved: [reset, update, candidate, storable(h[2]), storable(gap)] }
    }

    #[inline(always)]
    fn backward<V: Simd>(saved: [V; SAVED], d_output: V, d_carry: V) -> StepGradient<V> {
        let [reset, update, candidate, recurrent, gap] = saved;
        let d_state = d_output + d_carry;
        let d_candidate = d_state * (V::splat(1.0) - update) * tanh_slope(candidate);
        let (d_reset, d_update) =
            (d_candidate * recurrent * sigmoid_slope(reset), d_state * gap * sigmoid_slope(update));
        StepGradient { products: [d_reset, d_update, d_candidate, d_candidate * reset], carry: d_state * update }
    }
}
