//! `refrain export`.

use std::path::PathBuf;

use refrain::Result;
use refrain::experiment::{ExportFormat, export};
use serde_json::json;

use super::output::{print, print_json};

#[derive(clap::Args)]
pub struct Args {
    /// The run's folder
    run: PathBuf,
    /// The format
    #[arg(long)]
    to: ExportFormat,
    /// A new file for the model, or a folder; the vocabulary goes beside it, with .json added to its name
    #[arg(long, value_name = "PATH")]
    out: PathBuf,
    /// Print the paths as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let [model, vocabulary] = export(&args.run, args.to, &args.out)?.map(|path| path.display().to_string());
    match args.json {
        true => print_json(&json!({"model": model, "vocabulary": vocabulary})),
        false => print(format_args!("model       {model}\nvocabulary  {vocabulary}")),
    }
}
