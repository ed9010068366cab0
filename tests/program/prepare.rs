//! `refrain prepare`, and the page of the manual about data.

use serde_json::json;

use crate::scratch::{FAILURE, Scratch, WRONG_CALL, prose};

const DATA: &str = include_str!("../../docs/data.md");

fn reviews() -> Scratch {
    let row = |row: usize| format!("\"=The {} mice,\n<b>went</b> {row}\",{}\n", ["BAD", "Good"][row % 2], row % 2);
    let scratch = Scratch::new();
    scratch.write("reviews.csv", "review,label\n".to_owned() + &(0..100).map(row).collect::<String>());
    scratch
}

#[test]
fn labelled_parts_hold_the_cleaned_and_the_original_text() {
    let (scratch, command) = (reviews(), "prepare classify --data reviews.csv --out parts --set text.lemmas=true");
    let files = [("train", 80), ("valid", 10), ("test", 10)]
        .map(|(part, rows)| json!({"path": format!("parts{}{part}.jsonl", std::path::MAIN_SEPARATOR), "rows": rows}));
    assert_eq!(scratch.json(command), json!({"files": files}));
    let rows = ["train", "valid", "test"].map(|part| scratch.json_lines(&format!("parts/{part}.jsonl"))).concat();
    let row = json!({"text": "= the good mouse , go 7", "label": "1", "original": "=The Good mice,\n<b>went</b> 7"});
    assert!(rows.contains(&row));
    scratch.refuses(command, WRONG_CALL, "parts is not empty");
}

#[test]
fn training_on_the_parts_is_training_on_the_data() {
    let scratch = reviews();
    scratch.ok("prepare naive-bayes --data reviews.csv --seed 3 --out parts");
    let sources = [
        "reviews.csv",
        "parts",
        "parts --text-column original",
        "parts/train.jsonl --valid parts/valid.jsonl --test parts/test.jsonl",
    ];
    let fingerprints = sources.iter().enumerate().map(|(run, data)| {
        scratch.ok(&format!("train naive-bayes --seed 3 --out run{run} --data {data}"));
        serde_json::from_slice::<serde_json::Value>(&scratch.read(&format!("run{run}/run.json"))).unwrap()["sha256"]
            .take()
    });
    let fingerprints: Vec<_> = fingerprints.collect();
    assert!(fingerprints[0].is_object() && fingerprints.iter().all(|each| *each == fingerprints[0]));
}

#[test]
fn plain_text_is_cleaned_and_cut_in_order() {
    let scratch = Scratch::new();
    scratch.write("book.txt", "Crème brûlée\r\n".repeat(200));
    scratch.ok("prepare char-lm --data book.txt --out parts --set text.ascii=true");
    let parts = ["train", "valid", "test"].map(|part| scratch.read(&format!("parts/{part}.txt")));
    assert!(parts.concat() == "Creme brulee\n".repeat(200).as_bytes() && parts.iter().all(|part| !part.is_empty()));
    scratch.ok("prepare word2vec --data book.txt --out words --set text.ascii=true");
    assert_eq!(scratch.read("words/train.txt").trim_ascii_end(), parts.concat().trim_ascii_end());
}

#[test]
fn a_failure_leaves_no_parts() {
    let scratch = reviews();
    for recipe in ["classify", "char-lm", "word2vec"] {
        scratch.refuses(&format!("prepare {recipe} --data absent.csv --out parts"), FAILURE, "cannot read absent.csv");
        assert_eq!(scratch.path("parts").read_dir().map_or(0, Iterator::count), 0);
    }
}

#[test]
fn the_data_page_has_every_key_and_working_commands() {
    let scratch = reviews();
    let mut tables = DATA.split("```").filter_map(|block| block.strip_prefix("csv"));
    ["names.csv", "own.csv"].iter().for_each(|name| scratch.write(name, tables.next().unwrap()));
    scratch.write("book.txt", prose(200));
    scratch.write("words.vec", "1 2\nfox 1 0\n");
    for command in DATA.lines().filter_map(|line| line.strip_prefix("refrain ")) {
        scratch.ok(&command.replace("bench clean", "bench clean --seconds 0.01"));
    }
    let recipe = scratch.json("recipes classify");
    for (table, key, default) in ["text", "data"].iter().flat_map(|&table| {
        recipe[table].as_object().unwrap().iter().map(move |(key, default)| (table, key, default.to_string()))
    }) {
        let row = format!("| `{table}.{key}` | {} |", default.replace("\"\"", "none").replace('"', "`"));
        assert!(DATA.contains(&row), "the page lacks {row}");
    }
    scratch.ok("prepare classify --data reviews.csv --out own --set text.replacements=own.csv");
}
