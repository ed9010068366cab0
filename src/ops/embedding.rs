//! Looking up rows of a table.

use super::with_last;
use crate::backend::kernel::Bags;
use crate::error::{Result, require};
use crate::tensor::{DType, Tensor};

impl Tensor {
    /// The rows of this table `[tokens, width]` that `ids` names, of shape `[..ids.shape(), width]`.
    pub fn embedding(&self, ids: &Tensor) -> Result<Tensor> {
        let width = self.table_width("embedding", ids)?;
        let (rows, ids) = (self.sibling(&with_last(ids.shape(), width))?, ids.clone());
        self.backend().gather_rows(width, self.buffer(), ids.buffer(), rows.buffer())?;
        Ok(rows.recorded(&[self], move |dy, inputs| {
            let dy = dy.clone();
            inputs.scatter(0, move |total| {
                dy.backend().scatter_add_rows(width, dy.buffer(), ids.buffer(), total.buffer())
            })
        }))
    }

    /// Weighted sums of this table's rows: `ids` and `weights` `[..., size]` give `[..., width]`. This is the product
    /// of a sparse matrix and the table. A weight of 0 is padding. No gradient flows to the weights.
    pub fn bags(&self, ids: &Tensor, weights: &Tensor) -> Result<Tensor> {
        let width = self.table_width("bags", ids)?;
        weights.expect_like("bags", "the weights tensor", self.device(), DType::F32, ids.shape())?;
        let (leading, size) = weights.split_last("bags")?;
        require!(size > 0, "bags", "the ids {:?} have no entry in a bag", ids.shape());
        require!(!weights.tracks_gradient(), "bags", "the weights cannot have a gradient; detach them");
        let bags = Bags { width, size, ids: ids.buffer().clone(), weights: weights.buffer().clone() };
        let sums = self.sibling(&with_last(leading, width))?;
        self.backend().gather_bags(&bags, self.buffer(), sums.buffer())?;
        Ok(sums.recorded(&[self], move |dy, inputs| {
            let dy = dy.clone();
            inputs.scatter(0, move |total| dy.backend().scatter_add_bags(&bags, dy.buffer(), total.buffer()))
        }))
    }

    fn table_width(&self, op: &'static str, ids: &Tensor) -> Result<usize> {
        let (leading, width) = self.split_last(op)?;
        require!(leading.len() == 1 && width > 0, op, "{:?} is not a table", self.shape());
        ids.expect_like(op, "the ids tensor", self.device(), DType::U32, ids.shape()).map(|()| width)
    }
}
