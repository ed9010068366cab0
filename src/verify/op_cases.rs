//! Every op that is not recurrent, each beside its definition.

use super::op_case::OpCase;
use super::real::{Array, Real};
use crate::error::Result;
use crate::ops::{IGNORED_TARGET, Noise};
use crate::rng::Rng;
use crate::tensor::Tensor;

const EPSILON: f32 = 1e-3;

/// `large` adds sizes that are split into blocks and among threads.
pub(super) fn all(large: bool) -> Vec<OpCase> {
    let mut cases = Vec::new();
    let mut matrices = vec![[1, 1], [7, 81], [3, 300]];
    let mut products = vec![[1, 1, 1], [1, 81, 20], [7, 33, 19], [70, 5, 130], [9, 130, 3], [3, 2, 0], [0, 2, 3]];
    if large {
        matrices.extend([[700, 129], [5, 10_001]]);
        products.extend([[600, 81, 128], [1, 1000, 520], [130, 530, 1100], [3000, 17, 40]]);
    }
    for shape in matrices {
        cases.extend(elementwise(&shape));
        cases.extend((0..2).flat_map(|axis| along_axis(&shape, axis)));
        cases.extend(by_row(shape));
    }
    cases.extend(products.into_iter().flat_map(product));
    cases.extend(along_axis(&[3, 37, 5], 1));
    cases.extend(broadcasts());
    cases.extend(moves());
    cases.extend(extremes());
    cases.extend(super::output_cases::all(large));
    cases.extend([dropout(&[3, 7, 45], 1), dropout(&[5, 2, 4, 9], 0), dropout(&[33, 3], 1)]);
    cases
}

fn positive(value: f32) -> f32 {
    value + 1.5
}

fn unary(name: &str, shape: &[usize], engine: fn(&Tensor) -> Result<Tensor>, reference: fn(Real) -> Real) -> OpCase {
    OpCase::new(name, &[shape], move |x| engine(&x[0]), move |x| x[0].map(reference))
}

fn elementwise(shape: &[usize]) -> Vec<OpCase> {
    let mut cases = vec![
        unary("affine", shape, |x| x.affine(-1.5, 0.25), |x| x * -1.5 + 0.25),
        unary("square", shape, Tensor::square, |x| x * x),
        unary("exp", shape, Tensor::exp, |x| x.exp()),
        unary("log", shape, Tensor::log, |x| x.log()).on(|value| 2.0 * value + 4.0),
        unary("sqrt", shape, Tensor::sqrt, |x| x.sqrt()).on(positive),
        unary("tanh", shape, Tensor::tanh, |x| x.tanh()),
        unary("sigmoid", shape, Tensor::sigmoid, |x| x.sigmoid()),
        unary("relu", shape, Tensor::relu, relu).on(|value| value + 0.1f32.copysign(value)),
    ];
    cases.extend(arithmetic(shape, shape, shape));
    cases
}

fn relu(x: Real) -> Real {
    x * f64::from(x.value() > 0.0)
}

fn arithmetic(left: &[usize], right: &[usize], result: &[usize]) -> [OpCase; 4] {
    let case =
        |name, engine: fn(&Tensor, &Tensor) -> Result<Tensor>, op: for<'a> fn(Real<'a>, Real<'a>) -> Real<'a>| {
            let result = result.to_vec();
            OpCase::new(
                name,
                &[left, right],
                move |x| engine(&x[0], &x[1]),
                move |x| x[0].ledger.tabulate(&result, |index| op(x[0].get(index), x[1].get(index))),
            )
        };
    [
        case("add", Tensor::add, |a, b| a + b),
        case("sub", Tensor::sub, |a, b| a - b),
        case("mul", Tensor::mul, |a, b| a * b),
        case("div", Tensor::div, |a, b| a / b).on(positive),
    ]
}

fn broadcasts() -> impl Iterator<Item = OpCase> {
    let shapes: [[&[usize]; 3]; 4] = [
        [&[5, 33], &[33], &[5, 33]],
        [&[], &[4, 3], &[4, 3]],
        [&[2, 1, 3, 1, 2], &[3, 1, 5, 1], &[2, 3, 3, 5, 2]],
        [&[0, 3], &[3], &[0, 3]],
    ];
    shapes.into_iter().flat_map(|[left, right, result]| arithmetic(left, right, result))
}

fn without(shape: &[usize], axis: usize) -> Vec<usize> {
    [&shape[..axis], &shape[axis + 1..]].concat()
}

/// Applies `function` to the elements along `axis`, which is removed.
fn reduce<'a>(x: &Array<'a>, axis: usize, function: impl Fn(Vec<Real<'a>>) -> Real<'a>) -> Array<'a> {
    x.ledger.tabulate(&without(&x.shape, axis), |index| function(x.lane(axis, index)))
}

fn mean<'a>(x: &Array<'a>, axis: usize) -> Array<'a> {
    reduce(x, axis, |lane| x.ledger.sum(lane) / x.shape[axis] as f64)
}

/// The mean of the largest values, so that they share the gradient.
fn max<'a>(x: &Array<'a>, axis: usize) -> Array<'a> {
    reduce(x, axis, |mut lane| {
        let most = lane.iter().map(|each| each.value()).fold(f64::MIN, f64::max);
        lane.retain(|each| each.value() == most);
        let winners = lane.len() as f64;
        x.ledger.sum(lane) / winners
    })
}

pub(super) fn log_softmax<'a>(x: &Array<'a>, axis: usize) -> Array<'a> {
    let totals = reduce(x, axis, |lane| x.ledger.sum(lane.into_iter().map(Real::exp)).log());
    x.ledger.tabulate(&x.shape, |index| x.get(index) - totals.get(&without(index, axis)))
}

fn along_axis(shape: &[usize], axis: usize) -> [OpCase; 5] {
    let case =
        |op, engine: fn(&Tensor, usize) -> Result<Tensor>, define: for<'a> fn(&Array<'a>, usize) -> Array<'a>| {
            let name = format!("{op} on axis {axis}");
            OpCase::new(&name, &[shape], move |x| engine(&x[0], axis), move |x| define(&x[0], axis))
        };
    [
        case("sum", Tensor::sum, |x, axis| reduce(x, axis, |lane| x.ledger.sum(lane))),
        case("mean", Tensor::mean, mean),
        case("max", Tensor::max, max).on(|value| (value * 9.0).round() - 12.0).without_differences(),
        case("log_softmax", Tensor::log_softmax, log_softmax),
        case("softmax", Tensor::softmax, |x, axis| log_softmax(x, axis).map(Real::exp)),
    ]
}

/// Normalises the matrix `x[0]` along `axis`, then applies the weight `x[1]` and the bias `x[2]`.
fn normalize<'a>(x: &[Array<'a>], axis: usize) -> Array<'a> {
    let (ledger, shape, center) = (x[0].ledger, &x[0].shape, mean(&x[0], axis));
    let centered = ledger.tabulate(shape, |index| x[0].get(index) - center.at(index[1 - axis]));
    let deviation = mean(&centered.map(|each| each * each), axis).map(|each| (each + f64::from(EPSILON)).sqrt());
    ledger.tabulate(shape, |at| centered.get(at) / deviation.at(at[1 - axis]) * x[1].get(at) + x[2].get(at))
}

/// Bags with repeated ids and padding, and one that is all padding.
fn bags([rows, width]: [usize; 2]) -> OpCase {
    const SHAPE: [usize; 3] = [2, 9, 5];
    let id = move |at: usize| at * at % rows;
    let weight = |at: usize| if at / SHAPE[2] == 1 { 0.0 } else { (at % 4) as f32 * 0.5 };
    OpCase::new(
        "bags",
        &[&[rows, width]],
        move |x| {
            let device = x[0].device();
            x[0].bags(&Tensor::from_fn(device, &SHAPE, |at| id(at) as u32)?, &Tensor::from_fn(device, &SHAPE, weight)?)
        },
        move |x| {
            x[0].ledger.tabulate(&[SHAPE[0], SHAPE[1], width], |at| {
                let first = (at[0] * SHAPE[1] + at[1]) * SHAPE[2];
                let term = |entry| x[0].get(&[id(entry), at[2]]) * f64::from(weight(entry));
                x[0].ledger.sum((first..first + SHAPE[2]).map(term))
            })
        },
    )
}

fn by_row([rows, width]: [usize; 2]) -> [OpCase; 8] {
    let (matrix, vector): (&[usize], &[usize]) = (&[rows, width], &[width]);
    let ids = move || (0..2 * rows + 6).map(move |at| at * at % rows);
    [
        OpCase::new(
            "sum_all",
            &[matrix],
            |x| x[0].sum_all(),
            |x| x[0].ledger.tabulate(&[], |_| x[0].ledger.sum(x[0].iter())),
        )
        .on(positive),
        OpCase::new(
            "layer_norm",
            &[matrix, vector, vector],
            |x| x[0].layer_norm(&x[1], &x[2], EPSILON),
            |x| normalize(x, 1),
        )
        .on(|value| 2.0 * value + 1.0),
        OpCase::new(
            "batch_norm",
            &[&[rows + 4, width], vector, vector],
            |x| x[0].batch_norm(&x[0].batch_moments()?, &x[1], &x[2], EPSILON),
            |x| normalize(x, 0),
        ),
        OpCase::new(
            "embedding",
            &[matrix],
            move |x| {
                let ids: Vec<u32> = ids().map(|id| id as u32).collect();
                x[0].embedding(&Tensor::new(x[0].device(), &[2, rows + 3], &ids)?)
            },
            move |x| x[0].ledger.collect(&[2, rows + 3, width], ids().flat_map(|id| x[0].row(id).iter())),
        ),
        bags([rows, width]),
        OpCase::new(
            "transpose",
            &[matrix],
            |x| x[0].transpose(0, 1),
            move |x| x[0].ledger.tabulate(&[width, rows], |at| x[0].get(&[at[1], at[0]])),
        ),
        cross_entropy("cross_entropy", [rows, width]),
        hits([rows, width]),
    ]
}

/// Every fourth row is padding.
pub(super) fn target(row: usize, classes: usize) -> Option<usize> {
    (row % 4 != 3).then_some(classes - 1 - row * 3 % classes)
}

/// One for each row of `x`.
pub(super) fn targets(x: &Tensor, classes: usize) -> Result<Tensor> {
    let id = |row| target(row, classes).map_or(IGNORED_TARGET, |class| class as u32);
    Tensor::from_fn(x.device(), &x.shape()[..1], id)
}

fn cross_entropy(name: &str, [rows, classes]: [usize; 2]) -> OpCase {
    OpCase::new(
        name,
        &[&[rows, classes]],
        move |x| Ok(x[0].cross_entropy(&targets(&x[0], classes)?)?.losses),
        move |x| {
            let (ledger, logs) = (x[0].ledger, log_softmax(&x[0], 1));
            let loss = |row| target(row, classes).map_or(ledger.constant(0.0), |class| logs.get(&[row, class]) * -1.0);
            ledger.collect(&[rows], (0..rows).map(loss))
        },
    )
}

/// Hits have no gradient, so the second input carries one. The logits have ties, of which the first wins.
fn hits([rows, classes]: [usize; 2]) -> OpCase {
    let logit = move |row: usize, class: usize| {
        f32::from(Some(class) == target(row, classes) || (row % 2 == 1 && class == row * 40 % classes))
    };
    OpCase::new(
        &format!("cross_entropy hits of {classes} classes"),
        &[&[rows]],
        move |x| {
            let logits = Tensor::from_fn(x[0].device(), &[rows, classes], |at| logit(at / classes, at % classes))?;
            logits.cross_entropy(&targets(&logits, classes)?)?.hits.mul(&x[0])
        },
        move |x| {
            let first = |row| (0..classes).find(|&class| logit(row, class) == 1.0).or(Some(0));
            x[0].ledger.tabulate(&[rows], |at| x[0].get(at) * f64::from(first(at[0]) == target(at[0], classes)))
        },
    )
    .on(positive)
}

fn product([m, n, k]: [usize; 3]) -> [OpCase; 2] {
    [
        OpCase::new(
            "matmul",
            &[&[m, k], &[k, n]],
            |x| x[0].matmul(&x[1]),
            move |x| {
                let columns = x[1].ledger.tabulate(&[n, k], |at| x[1].get(&[at[1], at[0]]));
                x[0].ledger.tabulate(&[m, n], |at| x[0].row(at[0]).dot(&columns.row(at[1])))
            },
        ),
        OpCase::new(
            "linear",
            &[&[m, k], &[n, k], &[n]],
            |x| x[0].linear(&x[1], Some(&x[2])),
            move |x| x[0].ledger.tabulate(&[m, n], |at| x[0].row(at[0]).dot(&x[1].row(at[1])) + x[2].get(at)),
        ),
    ]
    .map(OpCase::with_product)
}

fn moves() -> Vec<OpCase> {
    let slice = |axis: usize| {
        OpCase::new(
            &format!("slice on axis {axis}"),
            &[&[5, 6, 7]],
            move |x| x[0].slice(axis, 1..4),
            move |x| {
                let shape: Vec<_> = (0..3).map(|each| if each == axis { 3 } else { x[0].shape[each] }).collect();
                x[0].ledger.tabulate(&shape, |at| x[0].get(&[0, 1, 2].map(|each| at[each] + usize::from(each == axis))))
            },
        )
    };
    let mut cases: Vec<_> = (0..3).map(slice).collect();
    cases.extend([
        OpCase::new(
            "reshape",
            &[&[3, 10]],
            |x| x[0].reshape(&[5, 2, 3]),
            |x| x[0].ledger.collect(&[5, 2, 3], x[0].iter()),
        ),
        OpCase::new(
            "concat",
            &[&[3, 2, 5], &[3, 0, 5], &[3, 7, 5]],
            |x| Tensor::concat(&[&x[0], &x[1], &x[2], &x[0]], 1),
            |x| {
                let parts = (0..3).flat_map(|row| [0, 1, 2, 0].map(|part| x[part].row(row)));
                x[0].ledger.collect(&[3, 11, 5], parts.flat_map(|part| part.iter()))
            },
        ),
        OpCase::new(
            "transpose",
            &[&[2, 3, 4, 5, 3]],
            |x| x[0].transpose(3, 1),
            |x| x[0].ledger.tabulate(&[2, 5, 4, 3, 3], |at| x[0].get(&[at[0], at[3], at[2], at[1], at[4]])),
        ),
        // A slice shares memory, so this product's operands are not aligned.
        OpCase::new(
            "linear of slices",
            &[&[6, 17], &[10, 17]],
            |x| x[0].slice(0, 1..6)?.linear(&x[1].slice(0, 3..10)?, None),
            |x| x[0].ledger.tabulate(&[5, 7], |at| x[0].row(at[0] + 1).dot(&x[1].row(at[1] + 3))),
        )
        .with_product(),
    ]);
    cases
}

/// Inputs whose exponentials overflow f32, and ReLU's kink.
fn extremes() -> [OpCase; 4] {
    let far: fn(f32) -> f32 = |value| 200.0 * value.powi(5);
    [
        unary("tanh far out", &[99], Tensor::tanh, |x| x.tanh()).on(far),
        unary("sigmoid far out", &[99], Tensor::sigmoid, |x| x.sigmoid()).on(far),
        cross_entropy("cross_entropy far out", [9, 40]).on(far),
        unary("relu at zero", &[40], Tensor::relu, relu).on(f32::round),
    ]
    .map(OpCase::without_differences)
}

/// Every bit of seed, step, layer and row must reach the mask.
fn dropout(shape: &[usize], batch_axis: usize) -> OpCase {
    let (seed, step, layer, first_row) = (0x1234_5678_9abc_def0, 0x5_0000_0007, 0xfedc_ba98_7654_3210, 11);
    let (rows, inner) = (shape[batch_axis], shape[batch_axis + 1..].iter().product::<usize>());
    let factor = move |flat: usize| {
        let example = Rng::new(seed).fork(step).fork(layer).fork((first_row + flat / inner % rows) as u64);
        let position = flat / inner / rows * inner + flat % inner;
        f64::from(example.bits_at(position as u32) >= 1 << 30) / 0.75
    };
    OpCase::new(
        &format!("dropout on axis {batch_axis}"),
        &[shape],
        move |x| {
            let noise = Noise::new(x[0].device(), seed, step)?.for_layer(layer).starting_at_row(first_row);
            x[0].dropout(0.25, batch_axis, &noise)
        },
        move |x| x[0].ledger.collect(&x[0].shape, x[0].iter().enumerate().map(|(flat, each)| each * factor(flat))),
    )
    .on(positive)
}
