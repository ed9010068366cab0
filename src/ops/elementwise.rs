//! Ops on each element alone.

use crate::backend::kernel::{Binary, Unary};
use crate::error::{Result, require};
use crate::tensor::{DType, Shape, Tensor};

impl Tensor {
    /// `self + other`. Like the other arithmetic ops, it broadcasts by NumPy's rules.
    pub fn add(&self, other: &Tensor) -> Result<Tensor> {
        let (a, b) = self.align("add", other)?;
        Ok(a.combine(Binary::Add, &b)?.recorded(&[&a, &b], |dy, inputs| {
            inputs.add(0, || Ok(dy.clone()))?;
            inputs.add(1, || Ok(dy.clone()))
        }))
    }

    /// `self - other`.
    pub fn sub(&self, other: &Tensor) -> Result<Tensor> {
        let (a, b) = self.align("sub", other)?;
        Ok(a.combine(Binary::Sub, &b)?.recorded(&[&a, &b], |dy, inputs| {
            inputs.add(0, || Ok(dy.clone()))?;
            inputs.add(1, || dy.scale(-1.0))
        }))
    }

    /// `self * other`, element by element.
    pub fn mul(&self, other: &Tensor) -> Result<Tensor> {
        let (a, b) = self.align("mul", other)?;
        let (left, right) = (a.detach(), b.detach());
        Ok(a.combine(Binary::Mul, &b)?.recorded(&[&a, &b], move |dy, inputs| {
            inputs.add(0, || dy.mul(&right))?;
            inputs.add(1, || dy.mul(&left))
        }))
    }

    /// `self / other`.
    pub fn div(&self, other: &Tensor) -> Result<Tensor> {
        let (a, b) = self.align("div", other)?;
        let (quotient, divisor) = (a.combine(Binary::Div, &b)?, b.detach());
        Ok(quotient.clone().recorded(&[&a, &b], move |dy, inputs| {
            let da = dy.div(&divisor)?;
            inputs.add(1, || da.mul(&quotient)?.scale(-1.0))?;
            inputs.add(0, || Ok(da))
        }))
    }

    /// `self * scale + shift`.
    pub fn affine(&self, scale: f32, shift: f32) -> Result<Tensor> {
        self.map("affine", Unary::Affine { scale, shift })
    }

    /// `self * factor`.
    pub fn scale(&self, factor: f32) -> Result<Tensor> {
        self.affine(factor, 0.0)
    }

    /// `self * self`.
    pub fn square(&self) -> Result<Tensor> {
        self.mul(self)
    }

    /// The exponential.
    pub fn exp(&self) -> Result<Tensor> {
        self.map("exp", Unary::Exp)
    }

    /// The natural logarithm.
    pub fn log(&self) -> Result<Tensor> {
        self.map("log", Unary::Log)
    }

    /// The square root.
    pub fn sqrt(&self) -> Result<Tensor> {
        self.map("sqrt", Unary::Sqrt)
    }

    /// The hyperbolic tangent.
    pub fn tanh(&self) -> Result<Tensor> {
        self.map("tanh", Unary::Tanh)
    }

    /// `1 / (1 + exp(-self))`.
    pub fn sigmoid(&self) -> Result<Tensor> {
        self.map("sigmoid", Unary::Sigmoid)
    }

    /// `max(self, 0)`.
    pub fn relu(&self) -> Result<Tensor> {
        self.map("relu", Unary::Relu)
    }

    fn map(&self, name: &'static str, op: Unary) -> Result<Tensor> {
        self.expect(name, DType::F32)?;
        let (x, y) = (self.detach(), self.sibling(self.shape())?);
        self.backend().unary(op, x.buffer(), y.buffer())?;
        Ok(y.clone().recorded(&[self], move |dy, inputs| {
            inputs.add(0, || {
                let dx = x.sibling(x.shape())?;
                x.backend().unary_backward(op, x.buffer(), y.buffer(), dy.buffer(), dx.buffer())?;
                Ok(dx)
            })
        }))
    }

    /// Untracked; the operands have one shape.
    pub(super) fn combine(&self, op: Binary, other: &Tensor) -> Result<Tensor> {
        let result = self.sibling(self.shape())?;
        self.backend().binary(op, self.buffer(), other.buffer(), result.buffer())?;
        Ok(result)
    }

    /// Both operands, broadcast to their common shape.
    fn align(&self, op: &'static str, other: &Tensor) -> Result<(Tensor, Tensor)> {
        self.expect(op, DType::F32)?;
        other.expect_like(op, "the second operand", self.device(), DType::F32, other.shape())?;
        let (a, b) = (self.shape(), other.shape());
        let from_end = |shape: &[usize], back: usize| shape.iter().rev().nth(back).copied().unwrap_or(1);
        let mut shape = Shape::new();
        for back in (0..a.len().max(b.len())).rev() {
            let (left, right) = (from_end(a, back), from_end(b, back));
            require!(left == right || left == 1 || right == 1, op, "shapes {a:?} and {b:?} do not broadcast");
            shape.push(if left == 1 { right } else { left });
        }
        Ok((self.broadcast_to(&shape)?, other.broadcast_to(&shape)?))
    }
}
