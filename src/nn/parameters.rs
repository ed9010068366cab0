//! A model's tensors by name.

use std::collections::BTreeMap;
use std::ops::Deref;

use crate::backend::Device;
use crate::error::{Error, Result, require};
use crate::rng::{self, Rng};
use crate::tensor::Tensor;

/// The shape and values of each named tensor, on the host.
pub type Snapshot = BTreeMap<String, (Vec<usize>, Vec<f32>)>;

/// A parameter's first values.
#[derive(Clone, Copy, Debug)]
pub enum Init {
    /// The same value everywhere.
    Constant(f32),
    /// Uniform between minus and plus this bound.
    Uniform(f32),
    /// Normal around 0 with this deviation.
    Normal(f32),
}

/// All tensors of a model: those that are trained, and statistics such as batch norm's.
///
/// First values depend only on the seed and the name, so they are equal on every device.
#[derive(Clone, Debug)]
pub struct Parameters {
    device: Device,
    rng: Rng,
    tensors: Vec<(String, Tensor)>,
    sparse: Vec<String>,
    couples_rows: bool,
}

impl Parameters {
    /// An empty set for layers to add to.
    pub fn new(device: &Device, seed: u64) -> Self {
        Self {
            device: device.clone(),
            rng: Rng::new(seed),
            tensors: Vec::new(),
            sparse: Vec::new(),
            couples_rows: false,
        }
    }

    /// The place for one layer, whose tensors are called `name.weight` and so on. An empty name adds no prefix.
    pub fn scope(&mut self, name: &str) -> Scope<'_> {
        Scope { parameters: self, prefix: if name.is_empty() { String::new() } else { format!("{name}.") } }
    }

    /// Where the tensors live.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Every tensor with its name, in the order of creation.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Tensor)> {
        self.tensors.iter().map(|(name, tensor)| (name.as_str(), tensor))
    }

    /// The tensors that an optimizer changes.
    pub fn trainable(&self) -> impl Iterator<Item = (&str, &Tensor)> {
        self.iter().filter(|(_, tensor)| tensor.tracks_gradient())
    }

    /// Whether the tensor called `name` is a [`sparse_parameter`](Scope::sparse_parameter).
    pub fn is_sparse(&self, name: &str) -> bool {
        self.sparse.iter().any(|own| own == name)
    }

    /// The tensor called `name`.
    pub fn get(&self, name: &str) -> Option<&Tensor> {
        self.iter().find_map(|(own, tensor)| (own == name).then_some(tensor))
    }

    /// How many values are trained.
    pub fn count(&self) -> usize {
        self.trainable().map(|(_, tensor)| tensor.len()).sum()
    }

    /// How many of those are not in sparse tables.
    pub(crate) fn dense_count(&self) -> usize {
        self.trainable().filter(|(name, _)| !self.is_sparse(name)).map(|(_, tensor)| tensor.len()).sum()
    }

    /// Whether a layer mixes the examples of a batch in training, so that the batch cannot be cut into tiles.
    pub fn couples_rows(&self) -> bool {
        self.couples_rows
    }

    /// The same names and values in memory of their own, untracked.
    pub(crate) fn duplicate(&self) -> Result<Self> {
        let copy = |(name, tensor): (&str, &Tensor)| {
            let copy = tensor.sibling(tensor.shape())?;
            copy.assign(tensor).map(|()| (name.to_owned(), copy))
        };
        Ok(Self { tensors: self.iter().map(copy).collect::<Result<_>>()?, ..self.clone() })
    }

    /// Each tensor's shape and values, copied to the host.
    pub fn snapshot(&self) -> Result<Snapshot> {
        self.iter().map(|(name, tensor)| Ok((name.to_owned(), (tensor.shape().to_vec(), tensor.to_vec()?)))).collect()
    }

    /// Overwrites every tensor from a [`snapshot`](Self::snapshot). If names or shapes differ, nothing changes.
    pub fn restore(&self, snapshot: &BTreeMap<String, (Vec<usize>, impl Deref<Target = [f32]>)>) -> Result<()> {
        if let Some(name) = snapshot.keys().find(|name| self.get(name).is_none()) {
            return Err(Error::Data(format!("the weights have a tensor '{name}' that the model lacks")));
        }
        for (name, tensor) in self.iter() {
            match snapshot.get(name) {
                Some((shape, values)) if shape == tensor.shape() && values.len() == tensor.len() => {}
                Some((shape, _)) => {
                    let own = tensor.shape();
                    return Err(Error::Data(format!("'{name}' is {shape:?} in the weights but {own:?} in the model")));
                }
                None => return Err(Error::Data(format!("the weights lack the model's tensor '{name}'"))),
            }
        }
        self.iter().try_for_each(|(name, tensor)| tensor.write(&snapshot[name].1))
    }
}

/// Adds tensors to [`Parameters`] under a common prefix.
#[derive(Debug)]
pub struct Scope<'a> {
    parameters: &'a mut Parameters,
    prefix: String,
}

impl Scope<'_> {
    /// The place for a part of this layer.
    pub fn scope(&mut self, name: &str) -> Scope<'_> {
        Scope { parameters: self.parameters, prefix: format!("{}{name}.", self.prefix) }
    }

    /// Adds a tensor that is trained.
    pub fn parameter(&mut self, name: &str, shape: &[usize], init: Init) -> Result<Tensor> {
        self.add(name, shape, init, Tensor::variable)
    }

    /// Adds a large table of which a step uses few rows. An optimizer passes over each value whose gradient is zero:
    /// it does not move or decay, and keeps its moments.
    pub fn sparse_parameter(&mut self, name: &str, shape: &[usize], init: Init) -> Result<Tensor> {
        let table = self.parameter(name, shape, init)?;
        self.parameters.sparse.push(format!("{}{name}", self.prefix));
        Ok(table)
    }

    /// Adds a tensor that is saved with the model but not trained.
    pub fn statistic(&mut self, name: &str, shape: &[usize], init: Init) -> Result<Tensor> {
        self.add(name, shape, init, Tensor::detach)
    }

    /// Declares that this layer's result for one example depends on the others in the batch.
    pub fn couple_rows(&mut self) {
        self.parameters.couples_rows = true;
    }

    /// A number for [`Noise::for_layer`](crate::ops::Noise::for_layer) that follows from this scope's name.
    pub fn layer_number(&self) -> u64 {
        rng::label(&self.prefix)
    }

    fn add(&mut self, name: &str, shape: &[usize], init: Init, track: fn(&Tensor) -> Tensor) -> Result<Tensor> {
        let name = format!("{}{name}", self.prefix);
        require!(self.parameters.get(&name).is_none(), "parameter", "the name '{name}' is taken");
        let device = &self.parameters.device;
        // Twice over, as the first values pass through the host.
        device.ensure_room(shape.iter().fold(8, |bytes: u64, &dim| bytes.saturating_mul(dim as u64)))?;
        let mut rng = self.parameters.rng.fork(rng::label(&name));
        let tensor = track(&match init {
            Init::Constant(value) => Tensor::full(device, shape, value),
            Init::Uniform(bound) => Tensor::from_fn(device, shape, |_| rng.symmetric(bound)),
            Init::Normal(deviation) => Tensor::from_fn(device, shape, |_| rng.normal() * deviation),
        }?);
        self.parameters.tensors.push((name, tensor.clone()));
        Ok(tensor)
    }
}
