//! From bytes to token ids: decoding, cleaning and the vocabulary.

mod characters;
mod clean;
mod cleaner;
mod cleaning;
mod counts;
mod decode;
mod lexicon;
mod spacing;
#[cfg(test)]
mod tests;
mod tokenizer;
mod tokens;
mod visible;
mod vocabulary;
mod word_map;

pub use clean::TextSettings;
pub use cleaner::Cleaner;
pub use cleaning::{Cleaning, Numbers};
pub use decode::Encoding;
pub(crate) use decode::{PieceDecoder, decode};
pub(crate) use spacing::Spacing;
pub(crate) use tokenizer::Tokenizer;
pub use tokenizer::{Tokenised, Unit, WordRules};
pub(crate) use tokens::is_unspaced;
pub use visible::visible;
pub use vocabulary::Vocabulary;
