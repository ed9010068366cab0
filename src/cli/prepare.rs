//! `refrain prepare`.

use std::path::PathBuf;

use indicatif::HumanCount;
use refrain::Result;
use refrain::experiment::{PreparedFile, Request, prepare};
use serde_json::json;

use super::flags::ThreadFlag;
use super::output::{print, print_json};
use super::progress::ReadingDisplay;
use super::recipe_flags::RecipeFlags;

#[derive(clap::Args)]
#[command(mut_arg("data", |data| data.required(true)))]
pub struct Args {
    /// A new or empty folder for the parts
    #[arg(long, value_name = "FOLDER")]
    out: PathBuf,
    /// Print the files as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    threads: ThreadFlag,
    #[command(flatten)]
    what: RecipeFlags,
}

pub fn run(args: &Args) -> Result<()> {
    args.threads.start_pool()?;
    let request = Request { out: Some(args.out.clone()), ..args.what.request() };
    let mut display = ReadingDisplay::default();
    let files = prepare(&request, &mut |event| display.hear(event))?;
    if args.json {
        let file = |file: &PreparedFile| json!({"path": file.path.to_string_lossy(), "rows": file.rows});
        return print_json(&json!({"files": files.iter().map(file).collect::<Vec<_>>()}));
    }
    files
        .iter()
        .try_for_each(|file| print(format_args!("{}: {} lines", file.path.display(), HumanCount(file.rows as u64))))
}
