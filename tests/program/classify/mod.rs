//! Training, scoring and using classifiers.

mod models;
mod runs;
mod vector_files;

use refrain::Rng;
use serde_json::Value;

use crate::scratch::{Scratch, number, parse_lines};

const FILLERS: [&str; 8] = ["the", "was", "très", "a", "day", "北京", "and", "it"];

/// A table in which one word of each text gives away its label. Half of the rows are `glad`.
pub fn moods(rows: usize) -> String {
    let (cues, mut rng) = ([("joy", "glad"), ("tears", "sad"), ("🎉", "glad"), ("fury", "cross")], Rng::new(5));
    let row = |row: usize| {
        let mut words: Vec<&str> = (0..2 + rng.below(7)).map(|_| FILLERS[rng.below(FILLERS.len())]).collect();
        words.insert(rng.below(words.len()), cues[row % 4].0);
        format!("{},{}\n", words.join(" "), cues[row % 4].1)
    };
    "text,label\n".to_owned() + &(0..rows).map(row).collect::<String>()
}

/// The words of a command that trains a small `recipe` on `moods.csv`, followed by `more`.
pub fn small(recipe: &str, more: &str) -> String {
    let network = "--precision f32 --set model.hidden=8 --set train.batch_size=16 --set train.learning_rate=0.03 \
        --set train.epochs=3 --set train.patience=0 --set schedule.warmup_steps=0 --set schedule.decay=constant \
        --set model.dropout=0.2 --set model.feature_dropout=0.1";
    let sizes = match recipe {
        "naive-bayes" => String::new(),
        "bow-mlp" => network.into(),
        _ => format!("{network} --set words.embedding=8 --set words.max_tokens=12"),
    };
    format!("train {recipe} --device cpu --threads 1 --data moods.csv {sizes} {more}")
}

fn scratch() -> Scratch {
    let scratch = Scratch::new();
    scratch.write("moods.csv", moods(200));
    scratch
}

/// Each line's probabilities, in the order of the labels' names.
fn probabilities(scratch: &Scratch, arguments: &str) -> Vec<Vec<f64>> {
    let of_line = |line: &Value| line["probabilities"].as_object().unwrap().values().map(number).collect();
    parse_lines(&scratch.ok(&format!("predict {arguments} --json")).out).iter().map(of_line).collect()
}
