//! Running one op beside its f64 reference.

use super::gradcheck::spot_check;
use super::random_values;
use super::real::{Array, Ledger};
use super::report::{Comparison, Limits};
use crate::backend::{Device, Precision};
use crate::error::{Result, require};
use crate::rng::Rng;
use crate::tensor::{Gradients, Tensor};

/// In longer sums a small change to one term is lost to rounding.
const MOST_DIFFERENCED: usize = 4096;

type Engine = Box<dyn Fn(&[Tensor]) -> Result<Tensor>>;
type Reference = Box<dyn for<'a> Fn(&[Array<'a>]) -> Array<'a>>;

pub(super) struct OpCase {
    pub name: String,
    shapes: Vec<Vec<usize>>,
    /// Turns a value in `[-1, 1)` into one of the input.
    domain: fn(f32) -> f32,
    has_product: bool,
    smooth: bool,
    engine: Engine,
    reference: Reference,
}

impl OpCase {
    pub fn new(
        op: &str,
        shapes: &[&[usize]],
        engine: impl Fn(&[Tensor]) -> Result<Tensor> + 'static,
        reference: impl for<'a> Fn(&[Array<'a>]) -> Array<'a> + 'static,
    ) -> Self {
        Self {
            name: shapes.iter().fold(op.to_owned(), |name, shape| format!("{name} {shape:?}")),
            shapes: shapes.iter().map(|shape| shape.to_vec()).collect(),
            domain: |value| 2.0 * value,
            has_product: false,
            smooth: true,
            engine: Box::new(engine),
            reference: Box::new(reference),
        }
    }

    pub fn on(self, domain: fn(f32) -> f32) -> Self {
        Self { domain, ..self }
    }

    /// Mixed precision may round its operands.
    pub fn with_product(self) -> Self {
        Self { has_product: true, ..self }
    }

    /// Its inputs lie on kinks or at extremes, where finite differences say nothing.
    pub fn without_differences(self) -> Self {
        Self { smooth: false, ..self }
    }

    pub fn check(&self, device: &Device, limits: Limits, mut rng: Rng) -> Result<Vec<Comparison>> {
        let ledger = Ledger::default();
        let (mut tensors, mut arrays) = (Vec::new(), Vec::new());
        for shape in &self.shapes {
            let values: Vec<f32> = random_values(&mut rng, shape, 1.0).into_iter().map(self.domain).collect();
            tensors.push(Tensor::new(device, shape, &values)?.variable());
            arrays.push(ledger.input(shape, &values));
        }
        let output = (self.engine)(&tensors)?;
        // Mostly positive, so that a gradient of one value is not the remainder of a cancelling sum.
        let flow: Vec<f32> = random_values(&mut rng, output.shape(), 1.0).iter().map(|value| value + 0.5).collect();
        let mut expected = Default::default();
        ledger.differentiate(|| {
            let result = (self.reference)(&arrays);
            expected = (result.shape.clone(), result.values());
            ledger.sum(result.iter().zip(&flow).map(|(value, &flow)| value * f64::from(flow)))
        });
        let (shape, expected) = expected;
        require!(output.shape() == &shape[..], "check", "the result is {:?}, not {shape:?}", output.shape());

        let limit = if self.has_product { limits.product } else { limits.plain };
        let mut comparisons = vec![Comparison::by_element("output", &output.to_vec()?, &expected, limit)];
        // Two halves, to catch a kernel that overwrites a gradient that it should add to.
        let half = Tensor::new(device, &shape, &flow)?.scale(0.5)?;
        let mut gradients = Gradients::default();
        gradients.backpropagate(&[(&output, &half), (&(self.engine)(&tensors)?, &half)])?;
        for (number, (tensor, array)) in tensors.iter().zip(&arrays).enumerate() {
            let ours = gradients.of(tensor)?.to_vec()?;
            comparisons.push(Comparison::by_element(&format!("grad.{number}"), &ours, &array.gradient(), limit));
        }
        if self.smooth
            && tensors.iter().all(|each| each.len() <= MOST_DIFFERENCED)
            && device.precision() == Precision::F32
        {
            comparisons.push(spot_check(&tensors.iter().collect::<Vec<_>>(), &|| (self.engine)(&tensors))?);
        }
        Ok(comparisons)
    }
}
