//! Ops along one axis, or over all elements.

use super::with_axis;
use crate::backend::kernel::{Binary, Reduction};
use crate::error::{Result, require};
use crate::tensor::{DType, Shape, Tensor};

impl Tensor {
    /// The sum along `axis`, which is removed.
    pub fn sum(&self, axis: usize) -> Result<Tensor> {
        self.sum_keeping(axis)?.without_axis(axis)
    }

    /// The mean along `axis`, which is removed.
    pub fn mean(&self, axis: usize) -> Result<Tensor> {
        self.sum(axis)?.scale(1.0 / self.shape()[axis] as f32)
    }

    /// The largest value along `axis`, which is removed. Equal maxima share the gradient evenly.
    pub fn max(&self, axis: usize) -> Result<Tensor> {
        let (x, largest) = (self.detach(), self.reduce("max", Reduction::Max, axis)?);
        let largest = largest.clone().recorded(&[self], move |dy, inputs| {
            let winners = x.combine(Binary::Equal, &largest.broadcast_to(x.shape())?)?;
            inputs.add(0, || winners.mul(&dy.div(&winners.sum_keeping(axis)?)?))
        });
        largest.without_axis(axis)
    }

    /// The sum of all elements, as a single value.
    pub fn sum_all(&self) -> Result<Tensor> {
        self.reshape(&[self.len()])?.sum(0)
    }

    /// The mean of all elements, as a single value.
    pub fn mean_all(&self) -> Result<Tensor> {
        self.reshape(&[self.len()])?.mean(0)
    }

    /// The logarithm of the softmax along `axis`. To train on it, [`Tensor::cross_entropy`] is faster.
    pub fn log_softmax(&self, axis: usize) -> Result<Tensor> {
        let shifted = self.sub(&self.reduce("softmax", Reduction::Max, axis)?)?;
        shifted.sub(&shifted.exp()?.sum_keeping(axis)?.log()?)
    }

    /// Probabilities along `axis`.
    pub fn softmax(&self, axis: usize) -> Result<Tensor> {
        self.log_softmax(axis)?.exp()
    }

    /// The sum along `axis`, which keeps size 1.
    pub(super) fn sum_keeping(&self, axis: usize) -> Result<Tensor> {
        let shape = Shape::from(self.shape());
        let sum = self.reduce("sum", Reduction::Sum, axis)?;
        Ok(sum.recorded(&[self], move |dy, inputs| inputs.add(0, || dy.broadcast_to(&shape))))
    }

    /// Untracked; `axis` keeps size 1.
    fn reduce(&self, name: &'static str, op: Reduction, axis: usize) -> Result<Tensor> {
        self.expect(name, DType::F32)?;
        let span = self.span(name, axis)?;
        require!(op == Reduction::Sum || span.len > 0, name, "axis {axis} of {:?} is empty", self.shape());
        let result = self.sibling(&with_axis(self.shape(), axis, 1))?;
        self.backend().reduce(op, span, self.buffer(), result.buffer())?;
        Ok(result)
    }

    fn without_axis(&self, axis: usize) -> Result<Tensor> {
        let mut shape = Shape::from(self.shape());
        shape.remove(axis);
        self.reshape(&shape)
    }
}
