//! A linear support vector machine for each class against the rest, with the squared hinge loss.
//!
//! It is solved in the dual, a text at a time (Hsieh et al., "A Dual Coordinate Descent Method for Large-scale Linear
//! SVM"), for all classes in the same pass.

use super::linear::{Fitting, Linear};
use super::sparse::Entry;
use crate::rng::Rng;

/// It is done when the mean violation of the optimum, in margins, is below this.
const TOLERANCE: f32 = 0.02;
const MOST_PASSES: usize = 20;

/// The weights and bias that minimise `|w|^2 / 2 + cost * sum of weight * max(0, 1 - y w.x)^2` for each class.
pub(super) fn fit_svm(fitting: &Fitting, cost: f32) -> Linear {
    let &Fitting { texts, truth, weights, features, classes } = fitting;
    let mut model = Linear { weights: vec![0.0; features * classes].into(), bias: vec![0.0; classes] };
    let mut order: Vec<usize> = (0..truth.len()).filter(|&row| weights[row] > 0.0).collect();
    let (mut duals, mut changes, mut rng) = (vec![0.0; truth.len() * classes], vec![0.0; classes], Rng::new(0));
    for _ in 0..MOST_PASSES {
        rng.shuffle(&mut order);
        let mut violation = 0.0;
        for &row in &order {
            let (entries, slack) = (texts.row(row), 0.5 / (cost * weights[row]));
            let curvature = entries.iter().map(|entry| entry.weight * entry.weight).sum::<f32>() + 1.0 + slack;
            model.score(entries, &mut changes);
            let mut worst = 0.0f32;
            for (class, (change, dual)) in changes.iter_mut().zip(&mut duals[row * classes..]).enumerate() {
                let side = if class == truth[row] as usize { 1.0 } else { -1.0 };
                let step = ((1.0 - side * *change - slack * *dual) / curvature).max(-*dual);
                (*dual, *change, worst) = (*dual + step, side * step, worst.max(step.abs()));
            }
            if worst > 0.0 {
                violation += f64::from(worst * curvature);
                add(&mut model, entries, &changes);
            }
        }
        if violation < f64::from(TOLERANCE) * order.len() as f64 {
            break;
        }
    }
    model
}

fn add(model: &mut Linear, entries: &[Entry], changes: &[f32]) {
    let add =
        |sums: &mut [f32], weight: f32| sums.iter_mut().zip(changes).for_each(|(sum, change)| *sum += weight * change);
    add(&mut model.bias, 1.0);
    let weights = model.weights.make_mut();
    entries.iter().for_each(|&Entry { id, weight }| add(&mut weights[id as usize * changes.len()..], weight));
}

#[cfg(test)]
mod tests {
    use super::super::sparse::Sparse;
    use super::*;

    #[test]
    fn it_reaches_the_optimum_of_a_problem_that_can_be_solved_on_paper() {
        // Two mirrored texts: w^2 / 2 + (1 - w)^2 is least at w = 2/3, with no bias.
        let texts = Sparse::from_fn(2, |row, entries| entries.push(Entry { id: row as u32, weight: 1.0 }));
        let model = fit_svm(&Fitting::new(&texts, (&[0, 1], &[1.0; 2]), [2, 2]).unwrap(), 1.0);
        approx::assert_abs_diff_eq!(model.weights[..], [2.0, -2.0, -2.0, 2.0].map(|w| w / 3.0)[..], epsilon = 0.02);
        approx::assert_abs_diff_eq!(model.bias[..], [0.0; 2][..], epsilon = 0.02);
    }
}
