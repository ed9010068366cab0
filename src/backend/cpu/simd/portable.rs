//! Four lanes in plain Rust, which the compiler vectorises as far as the target allows.

use std::array::from_fn;

use bytemuck::{Pod, Zeroable};

use super::Simd;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(in crate::backend::cpu) struct Portable([f32; 4]);

impl Portable {
    #[inline(always)]
    fn zip(self, other: Self, combine: impl Fn(f32, f32) -> f32) -> Self {
        Self(from_fn(|lane| combine(self.0[lane], other.0[lane])))
    }
}

macro_rules! lanewise {
    ($($operator:ident $method:ident),*) => {$(
        impl std::ops::$operator for Portable {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                self.zip(other, std::ops::$operator::$method)
            }
        }
    )*};
}
lanewise!(Add add, Sub sub, Mul mul, Div div);

impl Simd for Portable {
    const NAME: &str = "portable";
    const LANES: usize = 4;
    const TILE_VECTORS: usize = 2;
    type Operand = f32;
    type Saved = f32;

    #[inline(always)]
    fn splat(value: f32) -> Self {
        Self([value; 4])
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        self * factor + addend
    }

    #[inline(always)]
    fn at_least(self, bound: Self) -> Self {
        self.zip(bound, |value, bound| if value < bound { bound } else { value })
    }

    #[inline(always)]
    fn at_most(self, bound: Self) -> Self {
        self.zip(bound, |value, bound| if value > bound { bound } else { value })
    }

    #[inline(always)]
    fn sqrt(self) -> Self {
        Self(self.0.map(f32::sqrt))
    }

    #[inline(always)]
    fn low_bits_as_exponent(self) -> Self {
        Self(self.0.map(|value| f32::from_bits(value.to_bits() << 23)))
    }

    #[inline(always)]
    fn interleave(self, other: Self) -> (Self, Self) {
        let (Self(a), Self(b)) = (self, other);
        (Self([a[0], b[0], a[1], b[1]]), Self([a[2], b[2], a[3], b[3]]))
    }
}
