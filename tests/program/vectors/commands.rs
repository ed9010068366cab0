//! `refrain vectors`.

use std::sync::atomic::Ordering;

use serde_json::json;

use super::{binary, fixture, royals, text};
use crate::download::{response, serve};
use crate::inputs::gzip;
use crate::scratch::{FAILURE, Scratch, number, parse_lines};

fn scratch() -> Scratch {
    let scratch = Scratch::new();
    scratch.write("royals.bin", binary(&royals(), b""));
    scratch.write("hs.bin", fixture("hs.bin"));
    scratch
}

#[test]
fn info_and_get_print_what_the_file_holds() {
    let scratch = scratch();
    let info =
        json!({"format": "word2vec-binary", "words": 5, "dimensions": 3, "bytes": scratch.read("royals.bin").len()});
    assert_eq!(scratch.json("vectors info royals.bin"), info);
    assert!(scratch.ok("vectors info hs.bin").out.contains("supervised, loss hs, version 12"));

    scratch.write("words.txt", "man\r\n\r\n");
    assert_eq!(
        scratch.ok("vectors get royals.bin café --input words.txt").out,
        "café -1.0 -0.5 0.25\nman 1.0 0.0 0.0\n"
    );
    let unseen = scratch.json("vectors get hs.bin catfish --threads 1");
    assert_eq!((&unseen["in_vocabulary"], unseen["vector"].as_array().unwrap().len()), (&json!(false), 5));
}

#[test]
fn a_missing_word_is_a_failure_that_loses_no_other() {
    let scratch = scratch();
    let output = scratch.command("vectors get royals.bin duke man --json").output().unwrap();
    let lines = parse_lines(str::from_utf8(&output.stdout).unwrap());
    assert_eq!(output.status.code(), Some(FAILURE));
    assert_eq!([&lines[0]["vector"], &lines[1]["vector"]], [&json!(null), &json!([1.0, 0.0, 0.0])]);
    scratch.refuses("vectors similar royals.bin duke", FAILURE, "has no vector for 'duke'");
    scratch.refuses("vectors info nothing.bin", FAILURE, "cannot read nothing.bin");
    scratch.refuses("vectors info .", FAILURE, "is a folder");
    scratch.refuses("vectors classify royals.bin man", FAILURE, "not a supervised");
}

#[test]
fn similar_and_analogy_leave_out_their_own_words() {
    let scratch = scratch();
    assert_eq!(scratch.ok("vectors similar royals.bin king --top 2").out, " 0.7071  man\n 0.5000  Queen\n");
    let answers = parse_lines(&scratch.ok("vectors analogy royals.bin man king woman --json").out);
    assert_eq!(answers.iter().map(|answer| &answer["word"]).collect::<Vec<_>>(), ["Queen", "café"]);
    assert!((number(&answers[0]["similarity"]) - 0.958_56).abs() < 1e-4);
}

#[test]
fn texts_get_vectors_and_labels() {
    let scratch = scratch();
    assert_eq!(scratch.ok("vectors sentence royals.bin Queen duke").out.lines().last(), Some("0.0 0.0 0.0"));
    assert_eq!(scratch.json("vectors classify hs.bin café --top 1")["predictions"][0]["label"], "__label__2");
}

#[test]
fn eval_scores_pairs_and_analogies() {
    let scratch = scratch();
    // The cosines are 0, 0.5, 0.7071 and 0.7071, so their ranks are 1, 2, 3.5 and 3.5.
    scratch.write("pairs.tsv", "man\twoman\t2\nking\tqueen\t1\nman\tking\t3\nman\tking\t9\nman\tduke\t5\n");
    let scores = scratch.json("vectors eval royals.bin pairs.tsv");
    assert!((number(&scores["spearman"]) - 3.5 / 22.5_f64.sqrt()).abs() < 1e-9);
    assert!((number(&scores["pearson"]) - 0.5023).abs() < 1e-4, "{scores}");
    assert_eq!([&scores["scored"], &scores["skipped"]], [4, 1]);
    assert_eq!(scratch.json("vectors eval royals.bin pairs.tsv --case-sensitive")["skipped"], 2);
    scratch.refuses("vectors eval royals.bin pairs.tsv --words 1", FAILURE, "0 of the 5 pairs");

    let questions =
        format!(": a\n{}man king woman café\n: b\nman king duke queen\n", "MAN king woman queen\n".repeat(99));
    scratch.write("questions.gz", gzip(&questions));
    let scores = scratch.json("vectors eval royals.bin questions.gz");
    assert_eq!((&scores["accuracy"], &scores["sections"][1][1]["skipped"]), (&json!(0.99), &json!(1)));
}

#[test]
fn gzip_is_unpacked_once_for_each_state_of_the_file() {
    let scratch = Scratch::new();
    for content in ["a 1 2\n", "a 1 2\nb 3 4\n"] {
        scratch.write("vectors.gz", gzip(content));
        let [first, second] = [(); 2].map(|()| scratch.ok("vectors get vectors.gz a"));
        assert!(first.err.contains("unpacking") && !second.err.contains("unpacking") && second.out == "a 1.0 2.0\n");
    }
    let copies =
        || walkdir::WalkDir::new(scratch.path(".cache")).into_iter().flatten().filter(|it| it.path().is_file());
    assert_eq!(copies().count(), 1);
    scratch.write("vectors.gz", &gzip("a 1 2\n")[..20]);
    scratch.refuses("vectors info vectors.gz", FAILURE, "cannot unpack vectors.gz");
    assert_eq!(copies().count(), 0);
}

#[test]
fn a_url_is_downloaded_once() {
    let (scratch, body) = (Scratch::new(), gzip(str::from_utf8(&text(&royals())).unwrap()));
    let (address, requests) = serve(vec![response("200 OK", body.len(), &body)]);
    for _ in 0..2 {
        assert_eq!(scratch.json(&format!("vectors info http://{address}/royals.vec.gz"))["words"], 5);
    }
    assert_eq!(requests.load(Ordering::SeqCst), 1);
}
