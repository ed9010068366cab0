//! The manual's commands and settings are the program's.

use crate::classify::moods;
use crate::scratch::{Scratch, prose};

const GUIDE: &str = include_str!("../../docs/guide.md");
const RECIPES: &str = include_str!("../../docs/recipes.md");
const WORDS: &str = include_str!("../../docs/word-models.md");
const VECTORS: &str = include_str!("../../docs/vectors.md");

#[test]
fn the_guides_commands_work() {
    let scratch = Scratch::new();
    scratch.write("book.txt", prose(20));
    scratch.write("letters.txt", prose(10).to_uppercase());
    let commands: Vec<&str> = GUIDE.lines().filter_map(|line| line.strip_prefix("refrain ")).collect();
    assert!(commands.len() >= 10);
    for command in commands {
        let briefly = if command.starts_with("train") { "--set train.max_steps=2 --set model.hidden=8" } else { "" };
        scratch.ok(&format!("{} {briefly} --device cpu", command.replace("It was", "It")));
    }
}

#[test]
fn the_recipe_page_has_every_key_and_a_working_file() {
    let scratch = Scratch::new();
    scratch.write("example.toml", RECIPES.split("```").find_map(|block| block.strip_prefix("toml")).unwrap());
    let recipe = scratch.json("recipes example.toml");
    assert_eq!(recipe["model"]["cell"], "gru");
    assert_describes(RECIPES, &recipe);
    assert_describes(RECIPES, &scratch.json("recipes word-lm"));
}

#[test]
fn the_word_pages_commands_work() {
    let scratch = Scratch::new();
    scratch.write("book.txt", prose(40));
    scratch.write("vectors.txt", "fox 1 2\n");
    let commands: Vec<&str> = WORDS.lines().filter_map(|line| line.strip_prefix("refrain ")).collect();
    assert!(commands.len() >= 5);
    for command in commands {
        let briefly = if command.starts_with("train") { "--set train.max_steps=2 --set model.hidden=8" } else { "" };
        scratch.ok(&format!("{} {briefly} --device cpu", command.replace("it was", "it")));
    }
}

#[test]
fn the_commands_for_experiments_and_export_work() {
    let scratch = Scratch::new();
    scratch.write("book.txt", prose(40));
    scratch.write("reviews.csv", moods(60));
    let pages = [
        include_str!("../../README.md"),
        include_str!("../../docs/experiments.md"),
        include_str!("../../docs/serving.md"),
    ];
    let blocks = pages.iter().flat_map(|page| page.split("\n## Figures").next().unwrap().split("```"));
    let usage: String = blocks.filter(|block| block.starts_with("sh")).collect();
    let commands = Vec::from_iter(
        usage.lines().filter_map(|line| line.strip_prefix("refrain ")).filter(|line| !line.starts_with("serve")),
    );
    assert!(commands.len() >= 11);
    for command in commands {
        let briefly = if command.starts_with('t') { "--set train.max_steps=2 --device cpu" } else { "" };
        scratch.ok(&format!("{} {briefly}", command.replace("It was", "It")));
    }
    assert!(scratch.ok("completions zsh").out.contains("--finish-all"));
}

pub fn assert_describes(page: &str, recipe: &serde_json::Value) {
    for (section, keys) in recipe.as_object().unwrap() {
        for key in keys.as_object().into_iter().flat_map(|keys| keys.keys()) {
            assert!(page.contains(&format!("| `{section}.{key}` |")), "{section}.{key} is not described");
        }
    }
}

#[test]
fn the_vector_page_has_every_key_and_working_commands() {
    let scratch = Scratch::new();
    scratch.write("book.txt", "the good king is a man\nthe bad queen is a woman\n".repeat(5));
    scratch.write("pairs.tsv", "good\tbad\t1\nman\tking\t5\n");
    let commands: Vec<&str> = VECTORS
        .lines()
        .filter(|line| line.starts_with("refrain train") || line.starts_with("refrain vectors"))
        .collect();
    assert!(commands.len() >= 8);
    for command in commands {
        scratch.ok(&command["refrain ".len()..]);
    }
    assert_describes(VECTORS, &scratch.json("recipes fasttext"));
}
