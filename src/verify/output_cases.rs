//! The fused output layer beside its definition, at sizes that fit no tile.

use super::op_case::OpCase;
use super::op_cases::{log_softmax, target, targets};
use super::real::{Array, Real};
use crate::error::Result;
use crate::ops::{Noise, Strata};
use crate::rng::Rng;
use crate::tensor::{Tensor, no_grad};

/// Sizes are rows, classes and width. A GPU keeps the logits in registers from 513 rows on, up to a width of 128.
pub(super) fn all(large: bool) -> Vec<OpCase> {
    let mut sizes = vec![[1, 1, 1], [0, 3, 2], [7, 97, 19], [5, 1009, 3], [531, 67, 21]];
    if large {
        sizes.extend([
            [263, 1201, 50],
            [23, 7479, 100],
            [9, 33_001, 7],
            [4201, 11, 3],
            [700, 199, 128],
            [70, 211, 131],
        ]);
    }
    let mut cases: Vec<_> = sizes.iter().map(|&size| whole("", size)).collect();
    // Multiples of 4 are exact operands in every precision, and give logits whose exponentials overflow f32.
    let far: fn(f32) -> f32 = |value| 4.0 * (2.0 * value).round();
    cases.extend([9, 531].map(|rows| whole(" far out", [rows, 203, 2]).on(far).without_differences()));
    cases.extend([[41, 301], [531, 203]].into_iter().flat_map(|size| [hits(size), unrecorded(size)]));
    cases.extend([sampled([9, 301, 5], 23), sampled([263, 1009, 19], 131)]);
    cases
}

/// `x` holds the input, the weight and the bias.
fn logit<'a>(x: &[Array<'a>], row: usize, class: usize) -> Real<'a> {
    x[0].row(row).dot(&x[1].row(class)) + x[2].at(class)
}

/// The summed loss of `logits`, where `column` gives each row's target.
fn summed_loss<'a>(logits: &Array<'a>, column: impl Fn(usize) -> Option<usize>) -> Array<'a> {
    let (ledger, shape) = (logits.ledger, &logits.shape);
    let largest: Vec<f64> =
        (0..shape[0]).map(|row| logits.row(row).values().into_iter().fold(f64::MIN, f64::max)).collect();
    let logs = log_softmax(&ledger.tabulate(shape, |at| logits.get(at) - largest[at[0]]), 1);
    ledger.tabulate(&[], |_| ledger.sum((0..shape[0]).filter_map(|row| Some(logs.get(&[row, column(row)?]) * -1.0))))
}

fn full_loss<'a>(x: &[Array<'a>]) -> Array<'a> {
    let (rows, classes) = (x[0].shape[0], x[2].len());
    summed_loss(&x[0].ledger.tabulate(&[rows, classes], |at| logit(x, at[0], at[1])), |row| target(row, classes))
}

fn fused_loss(x: &[Tensor]) -> Result<Tensor> {
    Ok(x[0].linear_cross_entropy(&x[1], &x[2], &targets(&x[0], x[2].len())?)?.loss)
}

fn small(value: f32) -> f32 {
    0.7 * value
}

fn whole(remark: &str, [rows, classes, width]: [usize; 3]) -> OpCase {
    let name = format!("linear_cross_entropy{remark}");
    let case = OpCase::new(&name, &[&[rows, width], &[classes, width], &[classes]], fused_loss, full_loss);
    // In the sum of many losses a small change to one is lost to rounding.
    if rows > 9 { case.without_differences() } else { case }.on(small).with_product()
}

/// Without gradients other kernels run. The last input carries a gradient.
fn unrecorded([rows, classes]: [usize; 2]) -> OpCase {
    OpCase::new(
        "linear_cross_entropy unrecorded",
        &[&[rows, 19], &[classes, 19], &[classes], &[]],
        |x| no_grad(|| fused_loss(x))?.mul(&x[3]),
        |x| x[3].map(|factor| factor * full_loss(x).at(0).value()),
    )
    .on(small)
    .with_product()
    .without_differences()
}

/// The logits have ties, of which the first wins: a row's input picks one column of the weight.
fn hits([rows, classes]: [usize; 2]) -> OpCase {
    const WIDTH: usize = 16;
    let level = move |class: usize, column: usize| ((class * 7 + column * 3) % (20 + 15 * column)) as f32;
    // Each column's first, second and last largest logit, and its very first one.
    let picked = move |row: usize| {
        let most = (0..classes).map(|class| level(class, row % WIDTH)).fold(0.0, f32::max);
        let best: Vec<usize> = (0..classes).filter(|&class| level(class, row % WIDTH) == most).collect();
        ([best[0], best[1 % best.len()], best[best.len() - 1], 0, best[0]][row % 5], best[0])
    };
    OpCase::new(
        &format!("linear_cross_entropy hits of {classes} classes"),
        &[&[rows]],
        move |x| {
            let device = x[0].device();
            let input = Tensor::from_fn(device, &[rows, WIDTH], |at| f32::from(at % WIDTH == at / WIDTH % WIDTH))?;
            let weight = Tensor::from_fn(device, &[classes, WIDTH], |at| level(at / WIDTH, at % WIDTH))?;
            let targets = Tensor::from_fn(device, &[rows], |row| picked(row).0 as u32)?;
            input.linear_cross_entropy(&weight, &Tensor::zeros(device, &[classes])?, &targets)?.hits.mul(&x[0])
        },
        move |x| x[0].ledger.tabulate(&[rows], |at| x[0].get(at) * f64::from(picked(at[0]).0 == picked(at[0]).1)),
    )
    .on(|value| value + 1.5)
}

fn sampled([rows, classes, width]: [usize; 3], count: usize) -> OpCase {
    let (seed, step, layer) = (0x1234_5678_9abc_def0, 0x5_0000_0007, 0xfedc_ba98_7654_3210);
    OpCase::new(
        &format!("linear_cross_entropy of {count} candidates"),
        &[&[rows, width], &[classes, width], &[classes]],
        move |x| {
            let strata = Strata::new(x[0].device(), classes, count)?;
            let noise = Noise::new(x[0].device(), seed, step)?.for_layer(layer).starting_at_row(11);
            Ok(x[0].sampled_cross_entropy([&x[1], &x[2]], &targets(&x[0], classes)?, (&strata, &noise))?.loss)
        },
        move |x| {
            let (starts, rng) = (Strata::starts(classes, count), Rng::new(seed).fork(step).fork(layer));
            let members = |stratum: usize| starts[stratum] as usize..starts[stratum + 1] as usize;
            let logits = x[0].ledger.tabulate(&[rows, count], |at| {
                let (members, draw) = (members(at[1]), f64::from(rng.bits_at(at[1] as u32)) / 2f64.powi(32));
                let own = target(at[0], classes).filter(|class| members.contains(class));
                let class = own.unwrap_or(members.start + (draw * members.len() as f64) as usize);
                logit(x, at[0], class) + (members.len() as f64).ln()
            });
            summed_loss(&logits, |row| {
                target(row, classes).and_then(|own| (0..count).find(|&at| members(at).contains(&own)))
            })
        },
    )
    .on(small)
    .with_product()
    .without_differences()
}
