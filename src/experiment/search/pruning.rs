//! When a trial is not worth finishing.

/// Fewer trials than this have no median to trust.
const FEWEST_RIVALS: usize = 3;
/// Regularised models start slowly, so no trial is judged before this share of its epochs.
const GRACE: f64 = 1.0 / 3.0;

/// The validation loss after each epoch so far, and how many epochs are planned.
#[derive(Clone, Debug)]
pub(super) struct Showing {
    pub losses: Vec<f64>,
    pub planned: usize,
}

impl Showing {
    fn best_after(&self, epochs: usize) -> f64 {
        self.losses.iter().take(epochs).copied().fold(f64::INFINITY, f64::min)
    }

    /// Whether its best loss is worse than the median of what the `ended` trials had reached as far into their own
    /// plans. Going by that share keeps short schedules, which cool down sooner, from crowding out long ones.
    pub fn is_poor(&self, ended: &[Self]) -> bool {
        let done = self.losses.len();
        if ended.len() < FEWEST_RIVALS || (done as f64) < GRACE * self.planned as f64 || done >= self.planned {
            return false;
        }
        let own = self.best_after(done);
        let better = ended.iter().filter(|other| other.best_after(done * other.planned / self.planned) < own);
        2 * better.count() > ended.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_trial_is_poor_if_most_others_were_ahead_at_the_same_share_of_their_epochs() {
        let showing = |losses: &[f64], planned| Showing { losses: losses.into(), planned };
        let ended = [1.0, 2.0, 3.0].map(|last| showing(&[last + 2.0, last + 1.0, last], 3));
        assert!(showing(&[4.1], 3).is_poor(&ended));
        assert!(!showing(&[4.0], 3).is_poor(&ended), "it is the median");
        assert!(!showing(&[2.9, 9.0], 3).is_poor(&ended), "its best epoch counts");
        assert!(!showing(&[9.0], 3).is_poor(&ended[..2]), "there are too few others");
        assert!(!showing(&[9.0], 6).is_poor(&ended), "it has only begun");
        assert!(!showing(&[9.0, 3.9], 6).is_poor(&ended), "two epochs of six are as one of three");
        assert!(!showing(&[9.0; 3], 3).is_poor(&ended), "it has ended");
    }
}
