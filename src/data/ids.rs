//! Token ids in as few bytes as their vocabulary allows.

use std::ops::Range;

/// The token ids of a text: a slice of `u32`, or a mapped file of narrower ones.
#[derive(Clone, Copy, Debug)]
pub struct Ids<'a> {
    bytes: &'a [u8],
    /// 1, 2 or 4 bytes.
    width: usize,
}

impl<'a> Ids<'a> {
    /// The bytes of an id in a vocabulary of this `size`.
    pub(super) fn width_for(size: usize) -> usize {
        [1, 2].into_iter().find(|width| size <= 1 << (8 * width)).unwrap_or(4)
    }

    pub(super) fn pack(ids: Vec<u32>, width: usize) -> Vec<u8> {
        match width {
            1 => ids.iter().map(|&id| id as u8).collect(),
            2 => ids.iter().flat_map(|&id| (id as u16).to_ne_bytes()).collect(),
            _ => bytemuck::cast_slice(&ids).to_vec(),
        }
    }

    /// Some of the ids that [`Self::pack`] has left in `bytes`.
    pub(super) fn packed(bytes: &'a [u8], width: usize, ids: Range<usize>) -> Self {
        Self { bytes: &bytes[ids.start * width..ids.end * width], width }
    }

    /// How many there are.
    pub fn len(&self) -> usize {
        self.bytes.len() / self.width
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    pub(crate) fn at(&self, position: usize) -> u32 {
        match self.width {
            1 => self.bytes[position].into(),
            2 => u16::from_ne_bytes(self.bytes.as_chunks().0[position]).into(),
            _ => u32::from_ne_bytes(self.bytes.as_chunks().0[position]),
        }
    }
}

impl<'a, T: AsRef<[u32]> + ?Sized> From<&'a T> for Ids<'a> {
    fn from(ids: &'a T) -> Self {
        Self { bytes: bytemuck::cast_slice(ids.as_ref()), width: 4 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_id_survives_packing() {
        for (size, width) in [(256, 1), (257, 2), (65_536, 2), (65_537, 4)] {
            let bytes = Ids::pack(vec![7, size - 1, 0], Ids::width_for(size as usize));
            let ids = Ids::packed(&bytes, width, 1..3);
            assert_eq!((bytes.len(), ids.len(), ids.at(0), ids.at(1)), (3 * width, 2, size - 1, 0));
        }
    }
}
