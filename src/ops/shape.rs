//! Ops that move elements without changing them.

use super::with_axis;
use crate::backend::kernel::StridedCopy;
use crate::error::{Result, require};
use crate::tensor::{Shape, Tensor, element_count};

fn strides(shape: &[usize]) -> Shape {
    (0..shape.len()).map(|axis| shape[axis + 1..].iter().product()).collect()
}

impl Tensor {
    /// The same elements under another shape, without a copy.
    pub fn reshape(&self, shape: &[usize]) -> Result<Tensor> {
        require!(element_count("reshape", shape)? == self.len(), "reshape", "{:?} cannot be {shape:?}", self.shape());
        let original = Shape::from(self.shape());
        Ok(self.view(0, shape).recorded(&[self], move |dy, inputs| inputs.add(0, || dy.reshape(&original))))
    }

    /// The part of `axis` in `range`. It shares memory with `self` where it is contiguous.
    pub fn slice(&self, axis: usize, range: std::ops::Range<usize>) -> Result<Tensor> {
        let span = self.span("slice", axis)?;
        let fits = range.start <= range.end && range.end <= span.len;
        require!(fits, "slice", "{range:?} is outside axis {axis} of shape {:?}", self.shape());
        let shape = with_axis(self.shape(), axis, range.len());
        let part = if span.outer == 1 || range.len() == span.len {
            self.view(range.start * span.inner, &shape)
        } else {
            self.gather(range.start * span.inner, &shape, &strides(self.shape()))?
        };
        Ok(part.recorded(&[self], move |dy, inputs| {
            inputs.total(0)?.map_or(Ok(()), |total| total.place(axis, range.start, dy, true))
        }))
    }

    /// Joins `parts` along `axis`; their other axes must agree.
    pub fn concat(parts: &[&Tensor], axis: usize) -> Result<Tensor> {
        require!(!parts.is_empty(), "concat", "there are no tensors to join");
        let first = parts[0];
        first.span("concat", axis)?;
        let mut ranges = Vec::with_capacity(parts.len());
        let mut end = 0;
        for part in parts {
            let len = part.span("concat", axis)?.len;
            let expected = with_axis(first.shape(), axis, len);
            part.expect_like("concat", "a part", first.device(), first.dtype(), &expected)?;
            ranges.push(end..end + len);
            end += len;
        }
        if let [only] = parts {
            return Ok((*only).clone());
        }
        let joined = Tensor::allocate(first.device(), &with_axis(first.shape(), axis, end), first.dtype())?;
        parts.iter().zip(&ranges).try_for_each(|(part, range)| joined.place(axis, range.start, part, false))?;
        Ok(joined.recorded(parts, move |dy, inputs| {
            ranges.into_iter().enumerate().try_for_each(|(part, range)| inputs.add(part, || dy.slice(axis, range)))
        }))
    }

    /// A copy with two axes swapped.
    pub fn transpose(&self, first: usize, second: usize) -> Result<Tensor> {
        self.span("transpose", first.max(second))?;
        let (mut shape, mut strides) = (Shape::from(self.shape()), strides(self.shape()));
        shape.swap(first, second);
        strides.swap(first, second);
        let swapped = self.gather(0, &shape, &strides)?;
        Ok(swapped.recorded(&[self], move |dy, inputs| inputs.add(0, || dy.transpose(first, second))))
    }

    /// Repeats axes of size 1, and adds leading axes, to reach `shape`, by NumPy's rules.
    pub fn broadcast_to(&self, shape: &[usize]) -> Result<Tensor> {
        if self.shape() == shape {
            return Ok(self.clone());
        }
        let added = shape.len().saturating_sub(self.shape().len());
        let padded: Shape = std::iter::repeat_n(1, added).chain(self.shape().iter().copied()).collect();
        let fits =
            padded.len() == shape.len() && padded.iter().zip(shape).all(|(&have, &want)| have == want || have == 1);
        require!(fits, "broadcast", "{:?} cannot be repeated to {shape:?}", self.shape());
        let steps: Shape =
            strides(&padded).iter().zip(&padded).map(|(&step, &dim)| step * usize::from(dim != 1)).collect();
        let original = Shape::from(self.shape());
        Ok(self.gather(0, shape, &steps)?.recorded(&[self], move |dy, inputs| {
            inputs.add(0, || {
                let mut repeated = (0..padded.len()).filter(|&axis| padded[axis] != dy.shape()[axis]);
                repeated.try_fold(dy.clone(), |sum, axis| sum.sum_keeping(axis))?.reshape(&original)
            })
        }))
    }

    /// A dense, untracked copy of the elements that `from_strides` reaches from `start`.
    fn gather(&self, start: usize, shape: &[usize], from_strides: &[usize]) -> Result<Tensor> {
        let copy = Tensor::allocate(self.device(), shape, self.dtype())?;
        if !copy.is_empty() {
            let layout = StridedCopy::new(shape, from_strides, &strides(shape));
            self.backend().copy(&layout, &self.buffer().skip(start), copy.buffer())?;
        }
        Ok(copy)
    }

    /// Writes or adds `part` into `self`, from index `start` of `axis`.
    fn place(&self, axis: usize, start: usize, part: &Tensor, accumulate: bool) -> Result<()> {
        if part.is_empty() {
            return Ok(());
        }
        let to_strides = strides(self.shape());
        let layout = StridedCopy { accumulate, ..StridedCopy::new(part.shape(), &strides(part.shape()), &to_strides) };
        self.backend().copy(&layout, part.buffer(), &self.buffer().skip(start * to_strides[axis]))
    }
}
