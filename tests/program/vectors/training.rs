//! `refrain train word2vec` and `fasttext`.

use std::sync::atomic::{AtomicBool, Ordering};

use refrain::data::{Parts, Source};
use refrain::experiment::{self, Event, Request, VectorEvent};
use refrain::vectors::{Format, Search, Vectors};
use refrain::{DeviceOptions, Rng};

use crate::inputs::gzip;
use crate::scratch::{FAILURE, Scratch, WRONG_CALL, number, tiny};

const TOPICS: [[&str; 4]; 3] =
    [["kitten", "puppy", "hamster", "pony"], ["crème", "brûlée", "waffle", "scone"], ["привет", "日本語", "😂", "x"]];
const SMALL: &str = "--set model.dimensions=12 --set model.subsample=0";

/// Each line keeps to one topic.
fn topics(lines: usize) -> String {
    let mut rng = Rng::new(2);
    (0..lines).map(|line| [(); 6].map(|()| TOPICS[line % 3][rng.below(4)]).join(" ") + "\n").collect()
}

fn scratch() -> Scratch {
    let scratch = Scratch::new();
    scratch.write("topics.txt", topics(1200));
    scratch
}

#[test]
fn each_model_puts_a_topics_words_together() {
    let scratch = scratch();
    let recipes = [("word2vec", Format::Word2vecBinary), ("fasttext --set subwords.buckets=5000", Format::Fasttext)];
    for ((recipe, format), architecture) in recipes.into_iter().flat_map(|it| [(it, "skip-gram"), (it, "cbow")]) {
        let call =
            format!("train {recipe} {SMALL} --set model.architecture={architecture} --data topics.txt --threads 2");
        let result = scratch.json(&call);
        assert!(result["valid"].is_null() && result["test"].is_null() && result["tokens"] == 7200);
        let run = result["run"].as_str().unwrap();
        let metrics = scratch.json_lines(&format!("{run}/metrics.jsonl"));
        // Knowing nothing costs 6 ln 2.
        assert!(metrics.len() == 5 && (0.5..3.0).contains(&number(&metrics[4]["train_loss"])), "{metrics:?}");

        let vectors = Vectors::open(scratch.path(run).join("vectors.bin")).unwrap();
        assert_eq!((vectors.info().format, vectors.len()), (format, 12));
        let unseen = [("kittens", 0)].into_iter().filter(|_| format == Format::Fasttext);
        for (word, topic) in (0..12).map(|at| (TOPICS[at / 4][at % 4], at / 4)).chain(unseen) {
            let near = Search::direct(&vectors).similar(word, 3).unwrap();
            assert!(near.iter().all(|it| TOPICS[topic].contains(&it.word.as_str())), "{call}: {word} {near:?}");
        }
        assert_eq!(scratch.json(&format!("vectors info {run}"))["dimensions"], 12);
    }
}

#[test]
fn one_thread_repeats_exactly_whatever_form_the_text_has() {
    // Long enough to be read in pieces.
    let (scratch, text) = (Scratch::new(), topics(26_000));
    let (first, second) = text.split_at(topics(100).len());
    scratch.write("plain.txt", &text);
    scratch.write("windows.gz", gzip(&text.replace('\n', "\r\n")));
    scratch.write("utf16.txt", format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>());
    scratch.write("folder/a.txt", first.trim_end());
    scratch.write("folder/b.png", [0; 9]);
    scratch.write("folder/c.gz", gzip(second));
    let vectors = |data: &str| {
        let result = scratch.json(&format!("train word2vec --threads 1 --set train.epochs=1 --data {data}"));
        scratch.read(&format!("{}/vectors.bin", result["run"].as_str().unwrap()))
    };
    let expected = vectors("plain.txt");
    for data in ["windows.gz", "utf16.txt", "folder"] {
        assert!(vectors(data) == expected, "{data}");
    }
    assert!(vectors("plain.txt --seed 1") != expected);

    scratch.write("broken.txt", [text.as_bytes(), b"\xff"].concat());
    assert!(scratch.ok("train word2vec --set train.epochs=1 --data broken.txt").err.contains("not all valid UTF-8"));
}

#[test]
fn a_run_that_is_stopped_after_every_chunk_ends_the_same() {
    let scratch = scratch();
    let request = |out: &str| Request {
        recipe: "fasttext".into(),
        settings: ["subwords.buckets=99", "model.subsample=0.01", "train.epochs=2"].map(Into::into).into(),
        sources: Parts { train: Some(Source::Path(scratch.path("topics.txt"))), ..Parts::default() },
        out: Some(scratch.path(out)),
        resume: true,
        device: DeviceOptions { threads: Some(1), ..DeviceOptions::default() },
        ..Request::default()
    };
    experiment::train(&request("whole"), &AtomicBool::new(false), &mut |_| ()).unwrap();
    let stops = (0..100).take_while(|_| {
        let stop = AtomicBool::new(false);
        let mut listen = |event: Event| {
            stop.fetch_or(matches!(event, Event::Vectors(VectorEvent::Trained { .. })), Ordering::Relaxed);
        };
        experiment::train(&request("broken"), &stop, &mut listen).unwrap().result.is_none()
    });
    assert_eq!(stops.count(), 9);
    assert!(scratch.read("whole/vectors.bin") == scratch.read("broken/vectors.bin"));
}

#[test]
fn resuming_reprints_adds_epochs_and_refuses_changes() {
    let scratch = scratch();
    let first = scratch.json(&format!("train word2vec {SMALL} --data topics.txt --out run"));
    assert_eq!(scratch.json("train run/recipe.toml --out run --resume"), first);
    assert_eq!(scratch.json("train word2vec --out run --resume --set train.epochs=6")["epochs"], 6);
    scratch.refuses("train word2vec --out run", WRONG_CALL, "already holds a run");
    scratch.refuses("train word2vec --out run --resume --set model.window=2", WRONG_CALL, "model.window is 5");
    scratch.refuses("train word2vec --out run --resume --data text.txt", WRONG_CALL, "text has changed");
    scratch.refuses("train fasttext --out run --resume", WRONG_CALL, "kind");
    scratch.refuses(&tiny("--out run --resume"), WRONG_CALL, "kind");
    scratch.refuses("generate run", WRONG_CALL, "holds word vectors");
    scratch.write("run/checkpoint.safetensors", "nonsense");
    scratch.refuses("train word2vec --out run --resume --set train.epochs=7", FAILURE, "is damaged");
    scratch.ok("vectors similar run pony");
}

#[test]
fn what_cannot_be_trained_is_refused() {
    let scratch = scratch();
    scratch.write("short.txt", "one two three");
    scratch.write("binary", [0; 99]);
    let cases = [
        ("word2vec --data short.txt", FAILURE, "model.min_count = 5"),
        ("word2vec --data binary", FAILURE, "is binary"),
        ("word2vec --data nothing.txt", FAILURE, "cannot read nothing.txt"),
        ("word2vec --test topics.txt", WRONG_CALL, "--test"),
        ("word2vec --device cuda", WRONG_CALL, "only on the CPU"),
        ("word2vec --set model.windw=3", WRONG_CALL, "did you mean 'model.window'"),
        ("word2vec --set kind=fasttext", WRONG_CALL, "kind cannot be changed"),
        ("fasttext --set subwords.longest=2", WRONG_CALL, "subwords.longest is 2"),
    ];
    for (call, status, reason) in cases {
        scratch.refuses(&format!("train {call}"), status, reason);
    }
    assert!(!scratch.path("runs").exists());
    scratch.refuses(
        &format!("train word2vec {SMALL} --data topics.txt --set train.learning_rate=100"),
        FAILURE,
        "lower train",
    );
}
