//! Large arrays of a model, which stay in their file once it is stored.

use std::ops::{Deref, Range};
use std::sync::Arc;

use bytemuck::Pod;

use crate::vectors::Mapped;

/// To label one text, a mapped array costs only the pages that it touches.
#[derive(Clone, Debug)]
pub(crate) enum Values<T> {
    Held(Vec<T>),
    /// These bytes are aligned, and hold whole values.
    Mapped(Arc<Mapped>, Range<usize>),
}

impl<T: Pod> Values<T> {
    /// `bytes` lie in `file`, and hold whole values.
    pub fn within(file: &Arc<Mapped>, bytes: &[u8]) -> Self {
        let start = bytes.as_ptr().addr() - file.as_ptr().addr();
        match bytemuck::try_cast_slice::<u8, T>(bytes) {
            Ok(_) => Self::Mapped(file.clone(), start..start + bytes.len()),
            Err(_) => Self::Held(bytemuck::pod_collect_to_vec(bytes)),
        }
    }

    #[inline]
    pub fn make_mut(&mut self) -> &mut [T] {
        match self {
            Self::Held(values) => values,
            Self::Mapped(..) => {
                *self = Self::Held(self.to_vec());
                self.make_mut()
            }
        }
    }
}

impl<T> From<Vec<T>> for Values<T> {
    fn from(values: Vec<T>) -> Self {
        Self::Held(values)
    }
}

impl<T: Pod> Deref for Values<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        match self {
            Self::Held(values) => values,
            Self::Mapped(file, range) => bytemuck::cast_slice(&file[range.clone()]),
        }
    }
}
