//! Recording ops. Each result points to the entry that made it, so a tape lives as long as its tensors.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use super::{DType, InputGradients, Shape, Tensor};
use crate::error::{Result, require};

/// Gets the gradient of each output, `None` where none arrived, and hands gradients to the inputs.
pub(super) type Rule = Box<dyn FnOnce(&[Option<Tensor>], &mut InputGradients) -> Result<()> + Send>;

pub(super) struct Entry {
    /// Rises with time, so an entry's inputs all have lower numbers.
    pub number: u64,
    pub inputs: Vec<Option<(Origin, Shape)>>,
    /// 0 for a variable.
    pub outputs: usize,
    rule: Mutex<Option<Rule>>,
}

impl Entry {
    fn new(inputs: Vec<Option<(Origin, Shape)>>, outputs: usize, rule: Option<Rule>) -> Arc<Self> {
        static NEXT_NUMBER: AtomicU64 = AtomicU64::new(0);
        let number = NEXT_NUMBER.fetch_add(1, Ordering::Relaxed);
        Arc::new(Self { number, inputs, outputs, rule: Mutex::new(rule) })
    }

    pub fn take_rule(&self) -> Option<Rule> {
        self.rule.lock().unwrap_or_else(PoisonError::into_inner).take()
    }
}

impl Drop for Entry {
    // A loop, because recursion would overflow the stack on a long chain of ops.
    fn drop(&mut self) {
        let mut pending = std::mem::take(&mut self.inputs);
        while let Some(input) = pending.pop() {
            if let Some(mut entry) = input.and_then(|(origin, _)| Arc::into_inner(origin.entry)) {
                pending.append(&mut entry.inputs);
            }
        }
    }
}

/// One output of one entry.
#[derive(Clone)]
pub(super) struct Origin {
    pub entry: Arc<Entry>,
    pub output: usize,
}

impl Origin {
    pub fn leaf() -> Self {
        Self { entry: Entry::new(Vec::new(), 0, None), output: 0 }
    }

    pub fn is_leaf(&self) -> bool {
        self.entry.outputs == 0
    }

    pub fn key(&self) -> (u64, usize) {
        (self.entry.number, self.output)
    }
}

thread_local! {
    static RECORDING: Cell<bool> = const { Cell::new(true) };
}

/// Runs `body` without recording ops on this thread, which saves time and memory in inference.
pub fn no_grad<R>(body: impl FnOnce() -> R) -> R {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            RECORDING.set(self.0);
        }
    }
    let _restore = Restore(RECORDING.replace(false));
    body()
}

/// Whether an op on `inputs` goes on the tape.
pub(crate) fn is_recorded(inputs: &[&Tensor]) -> bool {
    RECORDING.get() && inputs.iter().any(|input| input.tracks_gradient())
}

/// Makes `outputs` the results of one tape entry. `rule` should hold only detached tensors.
pub(crate) fn record(
    inputs: &[&Tensor],
    outputs: &mut [Tensor],
    rule: impl FnOnce(&[Option<Tensor>], &mut InputGradients) -> Result<()> + Send + 'static,
) {
    if is_recorded(inputs) {
        let inputs = inputs.iter().map(|input| Some((input.origin.clone()?, input.shape.clone()))).collect();
        let entry = Entry::new(inputs, outputs.len(), Some(Box::new(rule)));
        for (output, tensor) in outputs.iter_mut().enumerate() {
            tensor.origin = Some(Origin { entry: entry.clone(), output });
        }
    }
}

impl Tensor {
    /// [`record`] for an op whose one output is `self`.
    pub(crate) fn recorded(
        mut self,
        inputs: &[&Tensor],
        rule: impl FnOnce(&Tensor, &mut InputGradients) -> Result<()> + Send + 'static,
    ) -> Self {
        record(inputs, std::slice::from_mut(&mut self), |outputs, gradients| {
            outputs[0].as_ref().map_or(Ok(()), |gradient| rule(gradient, gradients))
        });
        self
    }

    /// Adds an op with a backward rule of its own.
    ///
    /// `forward` runs unrecorded and may compute its result in any way. `backward` gets the result's gradient
    /// and returns one gradient per input. Test the pair with [`gradcheck`](crate::gradcheck).
    ///
    /// ```
    /// use refrain::{Device, Result, Tensor};
    ///
    /// fn softplus(x: &Tensor) -> Result<Tensor> {
    ///     let input = x.detach();
    ///     Tensor::custom_op(&[x], || x.exp()?.affine(1.0, 1.0)?.log(), move |dy| Ok(vec![dy.mul(&input.sigmoid()?)?]))
    /// }
    ///
    /// let x = Tensor::zeros(&Device::cpu()?, &[1])?.variable();
    /// assert_eq!(softplus(&x)?.backward()?.of(&x)?.to_scalar()?, 0.5);
    /// # Ok::<(), refrain::Error>(())
    /// ```
    pub fn custom_op(
        inputs: &[&Tensor],
        forward: impl FnOnce() -> Result<Tensor>,
        backward: impl FnOnce(&Tensor) -> Result<Vec<Tensor>> + Send + 'static,
    ) -> Result<Tensor> {
        let output = no_grad(forward)?.detach();
        output.expect("custom_op", DType::F32)?;
        let count = inputs.len();
        Ok(output.recorded(inputs, move |gradient, inputs| {
            let gradients = backward(gradient)?;
            require!(gradients.len() == count, "custom_op", "{} gradients for {count} inputs", gradients.len());
            gradients.into_iter().enumerate().try_for_each(|(input, gradient)| inputs.add(input, || Ok(gradient)))
        }))
    }
}
