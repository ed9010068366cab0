//! `refrain tune`.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use refrain::data::{Parts, ReadEvent, Source};
use refrain::experiment::{Event, Request, Search, SearchEvent, SearchOutcome, Status, tune};
use refrain::{DeviceChoice, DeviceOptions};
use serde_json::Value;

use crate::classify::{moods, small};
use crate::scratch::{FAILURE, Scratch, WRONG_CALL, number, tiny};

fn scratch() -> Scratch {
    let scratch = Scratch::new();
    scratch.write("moods.csv", moods(120));
    scratch
}

fn tuning(training: &str) -> String {
    training.replacen("train", "tune", 1)
}

fn trials(result: &Value) -> &[Value] {
    result["trials"].as_array().unwrap()
}

#[test]
fn each_trial_is_the_run_that_train_would_give_and_only_the_best_is_tested() {
    let scratch = scratch();
    let searches = [
        (small("classify", ""), ["features.max_words=1,2", "words.max_tokens=3,9"]),
        (small("emoji", ""), ["balance.method=none,undersample", "text.drop_stop_words=true,false"]),
        (small("naive-bayes", ""), ["model.alpha=0.1,9", "features.max_words=1,2"]),
        (tiny("--data text.txt"), ["model.cell=gru,lstm", "text.ascii=true,false"]),
    ];
    for (at, (training, over)) in searches.into_iter().enumerate() {
        let result =
            scratch.json(&format!("{} --finish-all --out search-{at} --over {}", tuning(&training), over.join(" ")));
        assert_eq!(trials(&result).len(), 4);
        for (rank, trial) in trials(&result).iter().enumerate() {
            let own = over
                .map(|axis| axis.split('=').next().unwrap())
                .map(|key| format!("--set {key}={}", trial["settings"][key]));
            let alone = scratch.json(&format!("{training} {}", own.join(" ")));
            let alone_summary = scratch.json(&format!("runs {}", alone["run"].as_str().unwrap()));
            assert_eq!(trial["valid"]["loss"], alone_summary["valid"]["loss"], "{own:?}");
            assert!(number(&trial["valid"]["loss"]) >= number(&trials(&result)[0]["valid"]["loss"]));
            assert_eq!((trial["test"].is_null(), trial["run"] == result["run"]), (rank > 0, rank == 0));
            assert!(rank > 0 || result["test"] == alone["test"]);
        }
        assert_eq!(scratch.json(&format!("eval search-{at} --device cpu --threads 1"))["loss"], result["test"]["loss"]);
    }
}

#[test]
fn a_search_reads_its_data_once_stops_poor_trials_and_resumes_to_the_same_end() {
    let scratch = scratch();
    scratch.write(
        "moods.csv",
        moods(120)
            .replace("très", "tres")
            .replace("北京", "Pékin")
            .replace('🎉', "fête")
            .chars()
            .map(|letter| letter as u8)
            .collect::<Vec<_>>(),
    );
    let search = |out: &str| Search {
        request: Request {
            recipe: "bow-mlp".into(),
            settings: ["model.hidden=8", "train.epochs=6", "train.batch_size=32"].map(String::from).into(),
            sources: Parts { train: Some(Source::Path(scratch.path("moods.csv"))), ..Default::default() },
            out: Some(scratch.path(out)),
            resume: true,
            device: DeviceOptions { choice: DeviceChoice::Cpu, threads: Some(1), ..Default::default() },
            ..Default::default()
        },
        over: vec!["train.learning_rate=0.03,0.04,0.05,1e-6,0.06".parse().unwrap()],
        ..Default::default()
    };
    let figures = |outcome: &SearchOutcome| {
        Vec::from_iter(outcome.trials.runs().iter().map(|run| (run.status, run.epochs, run.valid, run.test)))
    };
    let readings = AtomicUsize::new(0);
    let count = |event: SearchEvent| {
        let is_reading = matches!(event, SearchEvent::Trial { event: Event::Reading(ReadEvent::Decoded { .. }), .. });
        readings.fetch_add(is_reading.into(), Relaxed);
    };
    let whole = tune(&search("whole"), &AtomicBool::new(false), &count).unwrap();
    let worst = whole.trials.runs().last().unwrap();
    assert_eq!((readings.into_inner(), worst.status, worst.epochs), (1, Status::Pruned, 2));

    // As after a kill between the poor epoch's checkpoint and its metrics.
    let metrics = std::fs::read_to_string(worst.run.join("metrics.jsonl")).unwrap();
    std::fs::write(worst.run.join("metrics.jsonl"), metrics.lines().next().unwrap()).unwrap();
    for file in [worst.run.join("trial.json"), scratch.path("whole/result.json")] {
        std::fs::remove_file(file).unwrap();
    }
    assert_eq!(figures(&tune(&search("whole"), &AtomicBool::new(false), &|_| ()).unwrap()), figures(&whole));

    let go_on_for_an_epoch = || {
        let stop = AtomicBool::new(false);
        let listen = |event: SearchEvent| {
            stop.fetch_or(
                matches!(event, SearchEvent::Trial { event: Event::Training(refrain::train::Event::Epoch(_)), .. }),
                Relaxed,
            );
        };
        tune(&search("broken"), &stop, &listen)
    };
    assert!((0..9).all(|_| go_on_for_an_epoch().unwrap().best.is_none()));
    scratch.refuses("predict broken joy", FAILURE, "has no winner yet");
    let data = scratch.read("moods.csv");
    scratch.write("moods.csv", moods(121));
    assert!(go_on_for_an_epoch().unwrap_err().to_string().contains("text has changed"));
    scratch.write("moods.csv", data);
    let broken = (0..40).map(|_| go_on_for_an_epoch().unwrap()).find(|outcome| outcome.best.is_some()).unwrap();
    assert_eq!(figures(&broken), figures(&whole));
}

#[test]
fn a_trial_resumed_after_its_best_epoch_gets_that_epochs_matrix() {
    let scratch = scratch();
    for recipe in ["classify", "bow-mlp"] {
        let flags = "--set train.epochs=6 --set train.patience=0 --over train.learning_rate=0.2,0.3 --resume";
        let words = format!("{} {flags} --out {recipe}-search", tuning(&small(recipe, "")));
        let result = scratch.json(&words);
        let loser = trials(&result)[1]["run"].as_str().unwrap();
        let (plot, verdict) = (format!("{loser}/confusion.svg"), format!("{loser}/trial.json"));
        let unbroken = scratch.read(&plot);
        for file in [&plot, &verdict, &format!("{recipe}-search/result.json")] {
            std::fs::remove_file(scratch.path(file)).unwrap();
        }
        scratch.ok(&words);
        assert!(scratch.read(&plot) == unbroken, "{recipe}");
    }
}

#[test]
fn a_random_search_repeats_and_outlives_a_trial_that_fails() {
    let scratch = scratch();
    let words = tuning(&tiny("--data text.txt --set train.max_steps=3 --out search --resume --trials 6"));
    let words = format!("{words} --over train.learning_rate=log:1e-3..0.1 --over model.hidden=8,8,1000000");
    let first = scratch.ok(&words);
    assert!(
        first.err.contains("failed: out of memory") && first.out.contains("\nbest   train.learning_rate="),
        "{}",
        first.err
    );
    assert_eq!(scratch.ok(&words).out, first.out);
    scratch.refuses(&words.replace("--trials 6", "--trials 7"), WRONG_CALL, "--resume cannot change a search");
    scratch.refuses(&format!("{words} --set model.layers=3"), WRONG_CALL, "model.layers is 2 in the run, not 3");
    scratch.refuses(&words.replace("--resume", ""), WRONG_CALL, "already holds a search");
}

#[test]
fn a_wrong_search_is_refused_and_leaves_nothing() {
    let scratch = scratch();
    let wrong = [
        ("model.hiden=1,2", "did you mean 'model.hidden'"),
        ("model.dropout=0.1,7", "in the trial model.dropout=7"),
        ("model.dropout=0..0.5", "needs --trials"),
        ("model.dropout=log:0..1 --trials 2", "must start above 0"),
        ("model.dropout", "is not KEY=A,B,C"),
        ("model.layers=1 model.layers=2", "names model.layers twice"),
        ("model.layers=1,2 --trials 0", "--trials is 0"),
    ];
    for (over, reason) in wrong {
        scratch.refuses(&format!("tune bow-mlp --data moods.csv --out search --over {over}"), WRONG_CALL, reason);
    }
    scratch.refuses("tune word2vec --over model.window=1,2 --out search", WRONG_CALL, "no validation loss");
    scratch.refuses(
        "tune bow-mlp --data missing.csv --over model.layers=1,2 --out search --device cpu",
        FAILURE,
        "missing.csv",
    );
    assert!(!scratch.path("search").exists());
}

#[test]
#[ignore = "needs four GPUs"]
fn trials_are_spread_on_gpus() {
    let scratch = scratch();
    let words = tuning(&tiny(
        "--data text.txt --precision f32 --set train.max_steps=4 --over train.learning_rate=0.01,0.02,0.03,0.04,0.05",
    ));
    let expected = scratch.json(&words);
    let output = scratch
        .with_shared_kernels(&format!("{} --json", words.replace("--device cpu", "--device cuda:1,2,3")))
        .output()
        .unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("5 trials on 3 GPUs"), "{output:?}");
    let spread: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert!(trials(&spread).len() == 5 && spread["best"] == expected["best"] && spread["device"] == "cuda:1");
    for (ours, theirs) in trials(&spread).iter().zip(trials(&expected)) {
        approx::assert_abs_diff_eq!(number(&ours["valid"]["loss"]), number(&theirs["valid"]["loss"]), epsilon = 1e-4);
    }
}
