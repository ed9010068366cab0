//! A running average of the weights, which lies nearer the optimum than any one step's.

use crate::error::Result;
use crate::nn::Parameters;
use crate::tensor::no_grad;

/// Neighbouring steps differ little, and a pass over the weights is not free.
const STEPS_APART: u64 = 8;

/// It looks back over a share of the steps so far, so it needs no starting point and suits a run of any length.
pub(super) struct Average<'a> {
    model: &'a Parameters,
    pub weights: Parameters,
    share: f64,
}

impl<'a> Average<'a> {
    /// `None` if `share` is 0.
    pub fn new(model: &'a Parameters, share: f64) -> Result<Option<Self>> {
        (share > 0.0).then(|| Ok(Self { model, weights: model.duplicate()?, share })).transpose()
    }

    /// Takes in the model's weights after `steps` steps, if they are due.
    pub fn follow(&self, steps: u64) -> Result<()> {
        let rate = STEPS_APART as f64 / (self.share * steps as f64);
        if rate < 1.0 && !steps.is_multiple_of(STEPS_APART) {
            return Ok(());
        }
        self.weights.iter().zip(self.model.iter()).try_for_each(|((_, mean), (_, latest))| match rate < 1.0 {
            true => no_grad(|| mean.add_assign(&latest.sub(mean)?.scale(rate as f32)?)),
            false => mean.assign(latest),
        })
    }

    /// Gives the model the average and keeps its weights, until this is called again.
    pub fn swap(&self) -> Result<()> {
        self.weights.iter().zip(self.model.iter()).try_for_each(|((_, own), (_, other))| {
            let spare = own.sibling(own.shape())?;
            spare.assign(own).and_then(|()| own.assign(other)).and_then(|()| other.assign(&spare))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Device;
    use crate::nn::Init;

    #[test]
    fn it_lags_a_steady_drift_by_its_share_and_swaps_back() -> Result<()> {
        let mut model = Parameters::new(&Device::cpu()?, 0);
        let weight = model.scope("").parameter("weight", &[1], Init::Constant(0.0))?;
        let average = Average::new(&model, 0.25)?.expect("the share is above 0");
        for step in 1..=4000 {
            weight.write(&[step as f32])?;
            average.follow(step)?;
        }
        average.swap()?;
        approx::assert_relative_eq!(weight.to_scalar()?, 4000.0 / 1.25, max_relative = 0.01);
        average.swap()?;
        assert_eq!(weight.to_scalar()?, 4000.0);
        Ok(())
    }
}
