//! `refrain recipes`.

use std::path::PathBuf;

use refrain::Result;
use refrain::experiment::{AnyRecipe, BUILT_IN_RECIPES};
use serde_json::json;

use super::output::{print, print_json, print_part};

#[derive(clap::Args)]
pub struct Args {
    /// A built-in recipe or a recipe file, to print with all its settings
    name: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result<()> {
    if let Some(name) = &args.name {
        let recipe = AnyRecipe::load(name)?;
        return if args.json { print_json(&recipe) } else { print_part(&recipe.to_toml()) };
    }
    BUILT_IN_RECIPES.iter().try_for_each(|recipe| match args.json {
        true => print_json(&json!({"name": recipe.name, "summary": recipe.summary()})),
        false => print(format_args!("{:<15}{}", recipe.name, recipe.summary())),
    })
}
