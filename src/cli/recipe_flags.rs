//! The flags that name a recipe and its data.

use std::ffi::OsString;
use std::path::PathBuf;

use refrain::data::{Parts, Source};
use refrain::experiment::Request;
use refrain::text::Encoding;

use super::column_flags::ColumnFlags;

#[derive(clap::Args)]
pub struct RecipeFlags {
    /// A built-in recipe, such as char-lm or classify, or a TOML file
    pub recipe: PathBuf,
    /// Text or labelled text: a file (also gzipped), a folder or a URL. Without it, train takes refrain's own manual
    #[arg(long, value_name = "PATH")]
    data: Option<OsString>,
    /// The part that picks the best epoch [default: cut from the data]
    #[arg(long, value_name = "PATH")]
    valid: Option<OsString>,
    /// The part that is scored at the end [default: cut from the data]
    #[arg(long, value_name = "PATH")]
    test: Option<OsString>,
    /// The encoding of the data [default: detected]
    #[arg(long, value_name = "NAME")]
    encoding: Option<Encoding>,
    /// Change a setting, such as model.cell=gru; `refrain recipes NAME` shows them all
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// Short for --set train.seed=N
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Short for --set vectors.path=FILE
    #[arg(long, value_name = "FILE")]
    vectors: Option<String>,
    #[command(flatten)]
    columns: ColumnFlags,
}

impl RecipeFlags {
    pub fn request(&self) -> Request {
        let typed = Parts { train: &self.data, valid: &self.valid, test: &self.test };
        let seed = self.seed.map(|seed| format!("train.seed={seed}"));
        let vectors = self.vectors.as_deref().map(|path| format!("vectors.path={}", toml::Value::from(path)));
        Request {
            recipe: self.recipe.clone(),
            settings: self.set.iter().cloned().chain(seed).chain(vectors).collect(),
            sources: typed.map(|&source| source.clone().map(Source::from)),
            encoding: self.encoding,
            columns: self.columns.columns(),
            ..Request::default()
        }
    }
}
