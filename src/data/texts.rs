//! Many short strings in one buffer.

use rayon::prelude::*;

use crate::text::Cleaner;

/// Less than this is not worth another thread.
const MIN_PIECE_BYTES: usize = 1 << 15;

/// A list of strings that takes two allocations, however many they are.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Texts {
    joined: String,
    ends: Vec<usize>,
}

impl Texts {
    pub(crate) fn with_capacity(texts: usize, bytes: usize) -> Self {
        Self { joined: String::with_capacity(bytes), ends: Vec::with_capacity(texts) }
    }

    /// How many texts there are.
    pub fn len(&self) -> usize {
        self.ends.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    /// The length of all texts together.
    pub fn bytes(&self) -> usize {
        self.joined.len()
    }

    /// The text at `index`, which must be below [`len`](Self::len).
    #[inline]
    pub fn get(&self, index: usize) -> &str {
        &self.joined[index.checked_sub(1).map_or(0, |before| self.ends[before])..self.ends[index]]
    }

    /// The texts, in order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &str> + DoubleEndedIterator + Clone {
        (0..self.len()).map(|index| self.get(index))
    }

    /// Adds a text at the end.
    #[inline]
    pub fn push(&mut self, text: &str) {
        self.joined.push_str(text);
        self.ends.push(self.joined.len());
    }

    pub(crate) fn clear(&mut self) {
        self.joined.clear();
        self.ends.clear();
    }

    /// Each text as its tokens, cleaned on the threads of the current rayon pool.
    pub fn cleaned(&self, cleaner: &Cleaner) -> Self {
        let clean = |rows: std::ops::Range<usize>| {
            let bytes = self.bytes() / self.len().max(1) * rows.len();
            let mut piece = Self::with_capacity(rows.len(), bytes + bytes / 4);
            for row in rows {
                cleaner.clean(self.get(row), &mut piece.joined);
                piece.ends.push(piece.joined.len());
            }
            piece
        };
        let most = self.bytes() / MIN_PIECE_BYTES;
        if most < 2 {
            return clean(0..self.len());
        }
        let count = most.min(rayon::current_num_threads());
        let start = |piece: usize| self.ends.partition_point(|&end| end * count < self.bytes() * piece);
        let end = |piece: usize| if piece + 1 == count { self.len() } else { start(piece + 1) };
        Self::concat((0..count).into_par_iter().map(|piece| clean(start(piece)..end(piece))).collect())
    }

    pub(crate) fn concat(pieces: Vec<Self>) -> Self {
        let mut pieces = pieces.into_iter();
        let mut all = pieces.next().unwrap_or_default();
        all.joined.reserve(pieces.as_slice().iter().map(Self::bytes).sum());
        for piece in pieces {
            all.ends.extend(piece.ends.iter().map(|end| all.joined.len() + end));
            all.joined.push_str(&piece.joined);
        }
        all
    }
}

impl<'a> FromIterator<&'a str> for Texts {
    fn from_iter<I: IntoIterator<Item = &'a str>>(texts: I) -> Self {
        let mut all = Self::default();
        texts.into_iter().for_each(|text| all.push(text));
        all
    }
}
