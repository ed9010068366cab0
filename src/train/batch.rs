//! What a training step is given, and what a model does with it.

use std::borrow::Cow;
use std::ops::Range;

use crate::backend::Device;
use crate::backend::comm::Replicas;
use crate::error::{Result, require};
use crate::nn::{Mode, Parameters};
use crate::tensor::{DType, Element, Tensor, element_count};

/// One input of a batch, on the host.
#[derive(Clone, Debug)]
pub struct Field {
    pub(super) layout: FieldLayout,
    pub(super) words: Vec<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct FieldLayout {
    shape: Vec<usize>,
    row_axis: usize,
    dtype: DType,
}

impl Field {
    /// `values` in row-major order; `row_axis` is the axis that counts the examples.
    pub fn new<T: Element>(shape: &[usize], row_axis: usize, values: Vec<T>) -> Result<Self> {
        let fits = row_axis < shape.len() && element_count("field", shape)? == values.len();
        require!(fits, "field", "{} values with row axis {row_axis} do not fit shape {shape:?}", values.len());
        let layout = FieldLayout { shape: shape.to_vec(), row_axis, dtype: T::DTYPE };
        Ok(Self { layout, words: bytemuck::cast_vec(values) })
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.layout.shape
    }

    /// The values, if they are of type `T`.
    pub fn values<T: Element>(&self) -> Option<&[T]> {
        (self.layout.dtype == T::DTYPE).then(|| bytemuck::cast_slice(&self.words))
    }

    pub(crate) fn to_tensor(&self, device: &Device) -> Result<Tensor> {
        let tensor = Tensor::allocate(device, self.shape(), self.layout.dtype)?;
        device.backend().upload(&self.words, tensor.buffer()).map(|()| tensor)
    }

    fn rows(&self, rows: &Range<usize>) -> Self {
        let mut layout = self.layout.clone();
        let inner: usize = layout.shape[layout.row_axis + 1..].iter().product();
        let all_rows = std::mem::replace(&mut layout.shape[layout.row_axis], rows.len());
        let blocks = self.words.chunks((all_rows * inner).max(1));
        Self { layout, words: blocks.flat_map(|block| &block[rows.start * inner..rows.end * inner]).copied().collect() }
    }
}

/// The examples of one step.
#[derive(Clone, Debug)]
pub struct Batch {
    /// The inputs and targets, in the order that the [`Objective`] expects. All have the same number of rows.
    pub fields: Vec<Field>,
    /// How many predictions are scored. The summed loss is divided by it.
    pub targets: usize,
    /// The rows do not continue those of the batch before, so carried state starts from zero.
    pub resets_state: bool,
}

/// One replica's part of a batch.
#[derive(Clone, Debug)]
pub struct Share<'a> {
    /// The rows that [`Replicas::own_rows`] names, with the `targets` of the whole batch.
    pub own: Cow<'a, Batch>,
    /// How many rows the whole batch has.
    pub rows: usize,
}

impl<'a> Share<'a> {
    /// Cuts it from the whole batch.
    pub fn of(batch: Cow<'a, Batch>, replicas: &Replicas) -> Result<Self> {
        let rows = batch.rows()?;
        if replicas.count() == 1 {
            return Ok(Self { own: batch, rows });
        }
        let fields = batch.fields.iter().map(|field| field.rows(&replicas.own_rows(rows))).collect();
        Ok(Self { own: Cow::Owned(Batch { fields, ..*batch }), rows })
    }

    /// Its place in the whole batch.
    pub(super) fn own_rows(&self, replicas: &Replicas) -> Result<Range<usize>> {
        let (given, own) = (self.own.rows()?, replicas.own_rows(self.rows));
        require!(given == own.len(), "step", "{replicas:?} takes {} of {} rows, not {given}", own.len(), self.rows);
        Ok(own)
    }
}

impl Batch {
    fn rows(&self) -> Result<usize> {
        let rows: Vec<usize> = self.fields.iter().map(|field| field.layout.shape[field.layout.row_axis]).collect();
        let agree = !rows.is_empty() && rows.iter().all(|&count| count == rows[0]);
        require!(agree, "batch", "its fields must have one number of rows, not {rows:?}");
        Ok(rows[0])
    }

    pub(super) fn layout(&self) -> Vec<FieldLayout> {
        self.fields.iter().map(|field| field.layout.clone()).collect()
    }
}

/// Device memory for all batches of one layout, filled by a single upload.
pub(super) struct DeviceBatch {
    words: Tensor,
    fields: Vec<(Tensor, usize)>,
}

impl DeviceBatch {
    /// Fields start on multiples of this many words, which keeps wide loads aligned.
    const ALIGNMENT: usize = 16;

    pub fn new(device: &Device, batch: &Batch) -> Result<Self> {
        let padded = |field: &Field| field.words.len().next_multiple_of(Self::ALIGNMENT);
        let words = Tensor::allocate(device, &[batch.fields.iter().map(padded).sum()], DType::U32)?;
        let mut start = 0;
        let fields = batch.fields.iter().map(|field| {
            let (buffer, layout) = (words.buffer().view(start, field.words.len()), &field.layout);
            start += padded(field);
            (Tensor::from_buffer(device, buffer, &layout.shape, layout.dtype), layout.row_axis)
        });
        Ok(Self { fields: fields.collect(), words })
    }

    pub fn load(&self, batch: &Batch) -> Result<()> {
        let mut words = Vec::with_capacity(self.words.len());
        for field in &batch.fields {
            words.extend_from_slice(&field.words);
            words.resize(words.len().next_multiple_of(Self::ALIGNMENT), 0);
        }
        self.words.write(&words)
    }

    pub fn rows(&self, rows: &Range<usize>) -> Result<Vec<Tensor>> {
        self.fields.iter().map(|(field, row_axis)| field.slice(*row_axis, rows.clone())).collect()
    }
}

/// What a model makes of some rows of a batch.
#[derive(Clone, Debug)]
pub struct Outcome {
    /// The loss of each prediction, in any shape.
    pub losses: Tensor,
    /// 1 for each right prediction, in any shape.
    pub hits: Tensor,
    /// The state to carry into the next batch, one `[rows, width]` per [`Objective::state_widths`].
    pub state: Vec<Tensor>,
}

/// A model with its loss.
///
/// [`score`](Objective::score) may be called on any slice of a batch's rows, from several threads, or recorded
/// once and replayed. So it should depend only on its arguments and the parameters, and not read tensors back.
pub trait Objective: Sync {
    /// The tensors to train.
    fn parameters(&self) -> &Parameters;

    /// The width of each piece of state that a row carries from one batch to the next.
    fn state_widths(&self) -> Vec<usize> {
        Vec::new()
    }

    /// Scores the rows in `fields`, starting from their `state`.
    fn score(&self, fields: &[Tensor], state: &[Tensor], mode: &Mode) -> Result<Outcome>;
}

/// Sums over scored predictions.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Totals {
    /// The summed loss, in nats.
    pub loss: f64,
    /// How many predictions were right.
    pub hits: f64,
    /// How many there were.
    pub targets: u64,
}

impl Totals {
    /// The loss per prediction.
    pub fn mean_loss(&self) -> f64 {
        self.loss / self.targets as f64
    }

    /// The share of right predictions.
    pub fn accuracy(&self) -> f64 {
        self.hits / self.targets as f64
    }
}

impl std::ops::AddAssign for Totals {
    fn add_assign(&mut self, other: Self) {
        *self =
            Self { loss: self.loss + other.loss, hits: self.hits + other.hits, targets: self.targets + other.targets };
    }
}
