//! Reading text and labelled rows, splitting them, and cutting text into windows.

mod columns;
mod download;
mod labelled;
mod labels;
mod layout;
mod reader;
mod records;
mod side_tables;
mod source;
mod split;
mod stratify;
mod stream;
mod table;
mod text_stream;
mod texts;
mod unpack;
mod windows;

pub use columns::Columns;
pub(crate) use labelled::{Content, parts_in};
pub(crate) use labels::RawRows;
pub use labels::{Labels, Rows};
pub use reader::{MAX_TEXT_BYTES, ReadEvent, Reader};
pub use source::Source;
pub(crate) use source::lasting_path;
pub use split::{Parts, SplitSettings};
pub(crate) use stratify::Copies;
pub use stratify::{Duplicates, LabelledSplit};
pub use texts::Texts;
pub(crate) use unpack::plain_file;
pub use windows::{Predict, Window, Windows};
