//! Run folders from other versions, and damaged ones.

use std::fs;
use std::path::Path;

use walkdir::WalkDir;

use crate::scratch::{FAILURE, Scratch, number, parse_lines};

/// A copy of a run in `tests/fixtures/runs/`, which no version may regenerate, as `run`, with the language models' text.
pub fn stored_as(name: &str) -> Scratch {
    let (scratch, fixtures) = (Scratch::new(), Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/runs"));
    scratch.write("text.txt", fs::read(fixtures.join("char-lm-format-1.txt")).unwrap());
    for file in WalkDir::new(fixtures.join(name))
        .into_iter()
        .map(|file| file.unwrap().into_path())
        .filter(|path| path.is_file())
    {
        scratch.write(
            &format!("run/{}", file.strip_prefix(fixtures.join(name)).unwrap().display()),
            fs::read(&file).unwrap(),
        );
    }
    scratch
}

fn stored() -> Scratch {
    stored_as("char-lm-format-1")
}

#[test]
fn a_run_of_words_still_scores_generates_and_resumes() {
    let (scratch, resume) = (stored_as("word-lm-format-1"), "train word-lm-large --out run --resume --data text.txt");
    let (result, scores) = (scratch.json(resume), scratch.json("eval run --device cpu"));
    approx::assert_abs_diff_eq!(number(&scores["loss"]), number(&result["test"]["loss"]), epsilon = 1e-4);
    assert_eq!(scratch.json("generate run --prompt Fox --length 3 --temperature 0")["text"], "\nlazy\n");
    assert_eq!(scratch.json(&format!("{resume} --set train.epochs=4 --device cpu"))["epochs"], 4);
}

#[test]
fn a_run_of_format_1_still_scores_generates_and_resumes() {
    let scratch = stored();
    let result = scratch.json("train char-lm --out run --resume --data text.txt");
    let scores = scratch.json("eval run --device cpu");
    approx::assert_abs_diff_eq!(number(&scores["loss"]), number(&result["test"]["loss"]), epsilon = 1e-4);
    assert_eq!(scratch.json("generate run --prompt brû --length 3 --temperature 0")["text"], "lée");

    let longer = scratch.json("train char-lm --out run --resume --data text.txt --set train.epochs=4 --device cpu");
    assert_eq!(longer["epochs"], 4);
    assert!(number(&longer["valid"]["loss"]) < number(&result["valid"]["loss"]));
}

#[test]
fn runs_of_vectors_still_answer_and_resume() {
    for recipe in ["word2vec", "fasttext"] {
        let scratch = stored_as(&format!("{recipe}-format-1"));
        assert_eq!(scratch.json("vectors get run fox")["vector"].as_array().unwrap().len(), 4);
        assert_eq!(
            scratch.json(&format!("train {recipe} --out run --resume --data text.txt --set train.epochs=3"))["epochs"],
            3
        );
    }
}

#[test]
fn a_search_still_has_its_trials_and_its_winner() {
    let scratch = stored_as("search-format-1");
    let trials = parse_lines(&scratch.ok("runs run --json").out);
    assert_eq!(Vec::from_iter(trials.iter().map(|trial| &trial["status"])), ["finished", "validated"]);
    approx::assert_abs_diff_eq!(
        number(&scratch.json("eval run")["loss"]),
        number(&trials[0]["test"]["loss"]),
        epsilon = 1e-4
    );
    assert_eq!(
        scratch.json("tune run/trial-1/recipe.toml --over model.alpha=1,9 --out run --resume")["best"][0],
        "model.alpha=1"
    );
    scratch.write("run/search.json", "{");
    scratch.refuses("eval run", FAILURE, "search.json is damaged");
}

#[test]
fn a_damaged_file_is_named() {
    let resume = "train char-lm --out run --resume --data text.txt --device cpu";
    let readers = [
        ("run.json", "eval run"),
        ("recipe.toml", "generate run"),
        ("vocabulary.json", "generate run"),
        ("weights.safetensors", "generate run"),
        ("test.txt", "eval run --device cpu"),
        ("result.json", resume),
        ("checkpoint.safetensors", &format!("{resume} --set train.epochs=4")),
    ];
    for (name, call) in readers {
        let (scratch, path) = (stored(), format!("run/{name}"));
        let whole = scratch.read(&path);
        for kept in [0, whole.len() / 2] {
            scratch.write(&path, &whole[..kept]);
            scratch.refuses(call, FAILURE, &format!("{name} is damaged"));
        }
    }
}

#[test]
fn what_is_not_a_usable_run_says_why() {
    let scratch = stored();
    scratch.refuses("eval missing", FAILURE, "cannot open the run missing");
    scratch.refuses("generate text.txt", FAILURE, "text.txt is not a run");
    scratch.replace("run/recipe.toml", "\"lstm\"", "\"gru\"");
    scratch.refuses("generate run", FAILURE, "the run run is damaged");
    scratch.replace("run/run.json", "\"format\": 1", "\"format\": 99");
    scratch.refuses("generate run", FAILURE, "install a newer refrain");
    scratch.refuses("train char-lm --out run --resume", FAILURE, "install a newer refrain");
}
