//! Stopping a run and going on with it.

use std::sync::atomic::{AtomicBool, Ordering};

use refrain::data::{Parts, Source};
use refrain::experiment::{Event, Finished, Outcome, Request, train};
use refrain::{DeviceChoice, DeviceOptions};

use crate::scratch::{FAILURE, Scratch, TINY, WRONG_CALL, prose, tiny};

const GO_ON: &str = "train char-lm --out run --resume --device cpu --threads 1";

/// The metrics of each epoch, but for its times.
fn course(scratch: &Scratch, run: &str) -> Vec<serde_json::Value> {
    let mut epochs = scratch.json_lines(&format!("{run}/metrics.jsonl"));
    epochs.iter_mut().for_each(|epoch| epoch.as_object_mut().unwrap().retain(|field, _| !field.contains("second")));
    epochs
}

#[test]
fn a_run_stopped_after_every_step_ends_with_the_same_bits() {
    let scratch = Scratch::new();
    scratch.write("short.txt", prose(6));
    // Validation gets worse, so the best weights are not the latest and the rate is cut.
    scratch.write("backwards.txt", prose(6).chars().rev().collect::<String>());
    let plateau = ["schedule.decay=plateau", "schedule.plateau_epochs=1", "train.epochs=6", "train.learning_rate=0.1"];
    let classic = ["model.predict=last", "model.cell=gru", "train.batch_size=40"];
    for (form, settings) in [&plateau[..], &classic].into_iter().enumerate() {
        let [text, valid] = ["short.txt", "backwards.txt"].map(|name| Some(Source::Path(scratch.path(name))));
        let request = |run: &str| Request {
            recipe: "char-lm".into(),
            settings: TINY.iter().chain(settings).map(ToString::to_string).collect(),
            sources: Parts { train: text.clone(), valid: valid.clone(), test: None },
            out: Some(scratch.path(run)),
            resume: true,
            device: DeviceOptions { choice: DeviceChoice::Cpu, threads: Some(2), ..Default::default() },
            ..Default::default()
        };
        let (whole, broken) = (format!("whole-{form}"), format!("broken-{form}"));
        let result_of = |outcome: Outcome| {
            outcome.result.map(|result| match result {
                Finished::Language(result) => result,
                other => panic!("{other:?}"),
            })
        };
        let expected = result_of(train(&request(&whole), &AtomicBool::new(false), &mut |_| ()).unwrap()).unwrap();
        for steps in 1..=expected.steps {
            let stop = AtomicBool::new(false);
            let mut stop_after_a_step = |event: Event| {
                stop.fetch_or(matches!(event, Event::Training(_)), Ordering::Relaxed);
            };
            let result = result_of(train(&request(&broken), &stop, &mut stop_after_a_step).unwrap());
            assert_eq!(result.map(|result| result.test), (steps == expected.steps).then(|| expected.test.clone()));
        }
        assert!(scratch.same_weights(&whole, &broken) && (form == 1 || expected.best_epoch < expected.epochs));
        assert_eq!(course(&scratch, &whole), course(&scratch, &broken));
    }
}

#[cfg(unix)]
#[test]
fn signals_lose_nothing_and_a_second_writer_is_kept_out() {
    use std::io::{BufRead, BufReader};
    use std::process::{Command, Stdio};

    let scratch = Scratch::new();
    scratch.write("long.txt", prose(600));
    let long = tiny("--data long.txt --set train.batch_size=1 --set model.context=2 --set train.learning_rate=0.001");
    scratch.ok(&format!("{long} --out whole"));
    for (signal, status) in [("-INT", Some(FAILURE)), ("-TERM", Some(FAILURE)), ("-KILL", None)] {
        // It cannot finish while its steps go unread, as they overfill the pipe.
        let mut command = scratch.command(&format!("{long} --out run --resume --step-log /dev/stdout"));
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let mut steps = BufReader::new(child.stdout.take().unwrap()).lines();
        steps.nth(10).unwrap().unwrap();
        scratch.refuses(GO_ON, FAILURE, "another process is training in run");
        assert!(Command::new("kill").args([signal, &child.id().to_string()]).status().unwrap().success());
        steps.for_each(drop);
        let output = child.wait_with_output().unwrap();
        assert_eq!(output.status.code(), status);
        assert_eq!(
            String::from_utf8_lossy(&output.stderr).contains("train run/recipe.toml --out run --resume"),
            status.is_some()
        );
        scratch.ok("generate run --length 5");
    }
    assert!(scratch.ok(&GO_ON.replace("char-lm", "run/recipe.toml")).err.contains("resuming after step"));
    assert!(scratch.same_weights("whole", "run"));
    assert_eq!(course(&scratch, "whole"), course(&scratch, "run"));
}

#[test]
fn a_kill_between_any_two_files_is_survived() {
    let scratch = Scratch::trained();
    let (weights, metrics) = (scratch.read("run/weights.safetensors"), course(&scratch, "run"));
    let last_written_first = [
        "result.json",
        "report.html",
        "events.out.tfevents.refrain",
        "accuracy.svg",
        "loss.svg",
        "metrics.jsonl",
        "weights.safetensors",
        "checkpoint.safetensors",
        "test.txt",
        "vocabulary.json",
        "recipe.toml",
        "run.json",
    ];
    for (count, unfinished) in last_written_first.iter().enumerate() {
        last_written_first[..=count].iter().for_each(|name| scratch.remove(&format!("run/{name}")));
        let leftover = format!("run/.{unfinished}.a1B2c3");
        scratch.write(&leftover, "half");
        scratch.ok(&tiny("--data text.txt --out run --resume"));
        assert!(
            scratch.read("run/weights.safetensors") == weights && !scratch.path(&leftover).exists(),
            "{unfinished}"
        );
        assert_eq!(course(&scratch, "run"), metrics);
    }
}

#[test]
fn resuming_starts_a_new_run_and_reprints_a_finished_one() {
    let scratch = Scratch::new();
    let call = tiny("--data text.txt --out run --resume --precision mixed");
    let first = scratch.json(&call);
    assert_eq!(scratch.json(&call), first);
    scratch.remove("text.txt");
    assert_eq!(scratch.json(GO_ON), first);
}

#[test]
fn more_epochs_at_a_constant_rate_equal_a_longer_run() {
    let scratch = Scratch::new();
    let constant = tiny("--data text.txt --set schedule.decay=constant --set schedule.warmup_steps=5");
    scratch.ok(&format!("{constant} --out run"));
    scratch.ok(&format!("{GO_ON} --set train.epochs=4"));
    scratch.ok(&format!("{constant} --out longer --set train.epochs=4"));
    assert!(scratch.same_weights("run", "longer"));
    assert_eq!(course(&scratch, "run"), course(&scratch, "longer"));
    let elsewhere = scratch.json("train char-lm --out run --resume --device cpu --threads 2 --set train.epochs=5");
    assert_eq!(elsewhere["epochs"], 5);
}

#[test]
fn changed_settings_or_data_are_refused() {
    let scratch = Scratch::new();
    let result = scratch.json(&tiny("--data text.txt --out run --precision f32"));
    scratch.write("other.txt", prose(201));
    let changes = [
        ("--set model.hidden=17", "model.hidden is 16 in the run, not 17"),
        ("--set train.epochs=1", "train.epochs is 2 in the run, not 1"),
        ("--seed 5", "train.seed"),
        ("--data other.txt", "the training text has changed"),
        ("--data other.txt --set train.epochs=3", "the training text has changed"),
    ];
    for (change, reason) in changes {
        scratch.refuses(&format!("{GO_ON} {change}"), WRONG_CALL, reason);
    }
    scratch.refuses("train char-lm-large --out run --resume", WRONG_CALL, "model.hidden is 16");
    scratch.remove("run/checkpoint.safetensors");
    scratch.refuses(&format!("{GO_ON} --set train.epochs=3"), FAILURE, "has lost its checkpoint");
    assert_eq!(scratch.json(GO_ON), result);
    scratch.replace("run/run.json", "f32", "mixed");
    scratch.refuses(&format!("{GO_ON} --precision f32"), WRONG_CALL, "precision from mixed to f32");
}
