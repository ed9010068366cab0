//! Softmax and cross-entropy in one op.

use crate::backend::kernel;
use crate::error::{Result, require};
use crate::tensor::{DType, Tensor};

/// The result of [`Tensor::cross_entropy`]; both tensors have the shape of the targets.
#[derive(Clone, Debug)]
pub struct CrossEntropy {
    /// The loss of each target, in nats.
    pub losses: Tensor,
    /// 1 where the target was the likeliest class, else 0.
    pub hits: Tensor,
}

impl Tensor {
    /// Scores these logits `[..., classes]` against `targets` `[...]`, without storing probabilities.
    /// A target of [`IGNORED_TARGET`](super::IGNORED_TARGET) adds nothing.
    pub fn cross_entropy(&self, targets: &Tensor) -> Result<CrossEntropy> {
        let (leading, classes) = self.split_last("cross_entropy")?;
        require!(classes > 0, "cross_entropy", "shape {:?} has no classes", self.shape());
        targets.expect_like("cross_entropy", "the targets tensor", self.device(), DType::U32, leading)?;
        let (logits, targets) = (self.detach(), targets.clone());
        let (losses, hits, log_sum_exp) = (self.sibling(leading)?, self.sibling(leading)?, self.sibling(leading)?);
        self.backend().cross_entropy(&kernel::CrossEntropy {
            classes,
            logits: logits.buffer(),
            targets: targets.buffer(),
            losses: losses.buffer(),
            hits: hits.buffer(),
            log_sum_exp: log_sum_exp.buffer(),
        })?;
        let losses = losses.recorded(&[self], move |d_losses, inputs| {
            let d_logits = logits.sibling(logits.shape())?;
            logits.backend().cross_entropy_backward(&kernel::CrossEntropyBackward {
                classes,
                logits: logits.buffer(),
                targets: targets.buffer(),
                log_sum_exp: log_sum_exp.buffer(),
                d_losses: d_losses.buffer(),
                d_logits: d_logits.buffer(),
            })?;
            inputs.add(0, || Ok(d_logits))
        });
        Ok(CrossEntropy { losses, hits })
    }
}
