//! `refrain runs`.

use std::path::PathBuf;

use refrain::Result;
use refrain::experiment::Comparison;

use super::output::{note, print, print_json, print_table};

#[derive(clap::Args)]
pub struct Args {
    /// Runs, searches, or folders that hold them
    #[arg(value_name = "FOLDER", default_value = "runs")]
    folders: Vec<PathBuf>,
    /// Overlay their curves: in an .html page with the table, or in an .svg plot of the validation loss
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// Print one line of JSON a run, with all its settings
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let comparison = Comparison::find(&args.folders, &mut |error| note(format_args!("skipped: {error}")))?;
    args.out.iter().try_for_each(|out| comparison.save(out))?;
    if args.json {
        return comparison.runs().iter().try_for_each(print_json);
    }
    let kinds = comparison.by_kind();
    for (index, (kind, runs)) in kinds.iter().enumerate() {
        if kinds.len() > 1 {
            print(format_args!("{}{kind}:", if index > 0 { "\n" } else { "" }))?;
        }
        print_table(runs.table())?;
    }
    if kinds.is_empty() {
        note("there are no runs there");
    }
    if comparison.runs().len() > 1 && args.out.is_none() {
        note("To overlay their curves, add: --out runs.html");
    }
    Ok(())
}
