//! An op of one's own, with its backward rule: the Huber loss, used to fit a line through outliers.
//!
//! `cargo run --example custom_op`

use refrain::nn::{Dense, Parameters};
use refrain::train::{Optimizer, OptimizerSettings};
use refrain::{Device, Result, Tensor, gradcheck};

/// Quadratic within 1 of zero and linear beyond. It computes on the host; an op built from other ops stays on
/// the device.
fn huber(x: &Tensor) -> Result<Tensor> {
    let values: Vec<f32> = x.to_vec()?;
    let slope = |at: usize| values[at].clamp(-1.0, 1.0);
    let slopes = Tensor::from_fn(x.device(), x.shape(), slope)?;
    Tensor::custom_op(
        &[x],
        || Tensor::from_fn(x.device(), x.shape(), |at| slope(at) * (values[at] - 0.5 * slope(at))),
        move |output_gradient| Ok(vec![output_gradient.mul(&slopes)?]),
    )
}

fn main() -> Result<()> {
    let device = Device::cpu()?;
    let probe = Tensor::new(&device, &[4], &[-3.0f32, -0.4, 0.7, 2.0])?.variable();
    println!("the rule differs from finite differences by {:.1e}", gradcheck(&[&probe], || huber(&probe))?);

    let x = Tensor::from_fn(&device, &[50, 1], |at| at as f32 / 5.0 - 5.0)?;
    let outliers = Tensor::from_fn(&device, &[50, 1], |at| if at % 10 == 9 { 100.0f32 } else { 0.0 })?;
    let y = x.affine(2.0, 1.0)?.add(&outliers)?;

    let mut parameters = Parameters::new(&device, 0);
    let line = Dense::new(parameters.scope("line"), 1, 1)?;
    let mut optimizer = Optimizer::new(&parameters, OptimizerSettings::default())?;
    for _ in 0..500 {
        optimizer.minimize(&huber(&line.forward(&x)?.sub(&y)?)?.mean_all()?, 0.05)?;
    }
    let (slope, intercept) = (line.weight.to_scalar()?, line.bias.to_scalar()?);
    println!("y = {slope:.2} x + {intercept:.2}; without the outliers it is 2 x + 1");
    assert!((slope - 2.0).abs() < 0.1 && (intercept - 1.0).abs() < 0.2, "the outliers pulled the line away");
    Ok(())
}
