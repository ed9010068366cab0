//! `refrain train`, `eval` and `recipes`.

use crate::scratch::{FAILURE, Scratch, TINY, WRONG_CALL, number, prose, tiny};

/// Guessing each character by its frequency alone scores about 3.1 on the prose.
const LEARNED: f64 = 1.2;

#[test]
fn a_run_learns_and_a_new_process_gives_its_scores() {
    let scratch = Scratch::new();
    let result = scratch.json(&tiny("--data text.txt --out run"));
    assert!(result["run"] == "run" && result["device"] == "cpu" && number(&result["seconds"]) > 0.0);
    let test = &result["test"];
    assert!(number(&test["loss"]) < LEARNED && number(&test["accuracy"]) > 0.6, "{test}");
    approx::assert_relative_eq!(number(&test["perplexity"]), number(&test["loss"]).exp());

    let characters: Vec<char> = prose(200).chars().collect();
    let last_twentieth = &characters[characters.len() - characters.len().div_ceil(20)..];
    scratch.write("tail.txt", last_twentieth.iter().collect::<String>());
    scratch.remove("text.txt");
    assert_eq!(test["tokens"], last_twentieth.len());
    assert_eq!(scratch.json("eval run --device cpu --threads 1"), *test);
    assert_eq!(scratch.json("eval run --device cpu --threads 1 --data tail.txt"), *test);

    let metrics = scratch.json_lines("run/metrics.jsonl");
    assert_eq!((metrics.len(), &metrics[1]["valid_loss"]), (2, &result["valid"]["loss"]));
    for field in ["train_loss", "train_accuracy", "gradient_norm", "learning_rate", "tokens_per_second"] {
        assert!(number(&metrics[0][field]) > 0.0, "{field}");
    }
}

#[test]
fn every_form_of_the_model_learns_and_generates() {
    let forms = [
        "--set model.cell=gru --set model.mask_per_gate=false",
        "--set model.dense=24 --set model.input_dropout=0 --set model.context=20 --set train.epochs=4",
        "--set model.predict=last --set train.batch_size=50",
        "--set optimizer.algorithm=rmsprop --set optimizer.square_decay=0.9 --set optimizer.weight_decay=0",
    ];
    let scratch = Scratch::new();
    for (index, form) in forms.iter().enumerate() {
        let result = scratch.json(&tiny(&format!("--data text.txt --out {index} {form}")));
        assert!(number(&result["test"]["loss"]) < LEARNED, "{form}: {result}");
        let sample = scratch.ok(&format!("generate {index} --prompt jum --length 2 --temperature 0"));
        assert_eq!(sample.out, "jumps\n", "{form}");
    }
}

#[test]
fn without_data_it_trains_on_its_manual_and_prints_a_sample() {
    let scratch = Scratch::new();
    for run in ["char-lm-1", "char-lm-2"] {
        let printed = scratch.ok(&tiny("--set train.max_steps=3"));
        let (_, sample) = printed.out.split_once("--prompt TEXT\n\n").unwrap();
        assert_eq!(sample.chars().count(), 601);
        assert!(printed.err.contains("epoch 1/1") && !printed.err.contains(['\r', '\x1b']), "{}", printed.err);
        assert!(scratch.read(&format!("runs/{run}/test.txt")).len() > 10_000);
    }
}

#[test]
fn the_seed_decides_every_bit() {
    let scratch = Scratch::trained();
    scratch.ok(&tiny("--data text.txt --out again"));
    scratch.ok(&tiny("--data text.txt --out other --seed 1"));
    assert!(scratch.same_weights("run", "again") && !scratch.same_weights("run", "other"));
}

#[test]
fn given_parts_are_used_whole_and_shape_no_vocabulary() {
    let scratch = Scratch::new();
    scratch.write("valid.txt", "fox fox\n");
    scratch.write("test.txt", "fox ☃☃");
    let result = scratch.json(&tiny("--data text.txt --valid valid.txt --test test.txt"));
    let counts = |part: &str| [&result[part]["tokens"], &result[part]["unknown_tokens"]].map(number);
    assert_eq!([counts("valid"), counts("test")], [[8.0, 0.0], [6.0, 2.0]]);
}

#[test]
fn early_stopping_keeps_and_scores_the_best_epoch() {
    let scratch = Scratch::new();
    // The better it spells the prose, the worse it does on the prose backwards.
    scratch.write("backwards.txt", prose(10).chars().rev().collect::<String>());
    let parts = "--data text.txt --valid backwards.txt --test backwards.txt --out run";
    let result = scratch.json(&tiny(&format!("{parts} --set train.epochs=30 --set train.patience=2")));
    assert_eq!(result["ending"], "stopped-early");
    assert_eq!(number(&result["epochs"]), number(&result["best_epoch"]) + 2.0);
    assert_eq!(result["test"], result["valid"]);
    assert_eq!(scratch.json("eval run --device cpu --threads 1"), result["valid"]);
}

#[test]
fn steps_can_be_limited_logged_and_profiled() {
    let scratch = Scratch::new();
    let printed = scratch.ok(&tiny("--data text.txt --out run --set train.max_steps=7 --step-log steps --profile"));
    let steps = scratch.json_lines("steps");
    assert_eq!((steps.len(), number(&steps[6]["step"])), (7, 7.0));
    let mean = steps.iter().map(|step| number(&step["loss"])).sum::<f64>() / 7.0;
    approx::assert_relative_eq!(
        mean,
        number(&scratch.json_lines("run/metrics.jsonl")[0]["train_loss"]),
        epsilon = 1e-9
    );
    assert!(printed.err.contains("total ms") && printed.err.contains("cross_entropy"), "{}", printed.err);
}

#[test]
fn a_recipe_file_equals_its_settings_as_flags() {
    let scratch = Scratch::trained();
    scratch.write("dotted.toml", format!("\u{feff}base = 'char-lm'\r\n{}\r\n", TINY.join("\r\n")));
    scratch.write("printed.toml", scratch.ok("recipes dotted.toml").out);
    for (index, recipe) in ["dotted.toml", "printed.toml", "run/recipe.toml"].iter().enumerate() {
        scratch.ok(&format!("train {recipe} --data text.txt --out {index} --device cpu --threads 1"));
        assert!(scratch.same_weights("run", &index.to_string()), "{recipe}");
    }
    assert!(scratch.ok("recipes").out.contains("char-lm-large"));
}

#[test]
fn wrong_settings_are_a_wrong_call() {
    let scratch = Scratch::new();
    scratch.write("typo.toml", "[model]\nhiden = 3");
    scratch.write("broken.toml", "\n[model\n");
    let calls = [
        ("char-lm --set model.hiden=3", "did you mean 'model.hidden'?"),
        ("char-lm --set model.hidden=0", "model.hidden is 0, but must be from 1 to"),
        ("char-lm --set model.hidden=1.5", "must be a whole number"),
        ("char-lm --set model.dropout=1", "model.dropout is 1, but must be from 0 to 0.99"),
        ("char-lm --set model.cell=rnn", "`lstm` or `gru`"),
        ("char-lm --set model.hidden", "is not KEY=VALUE"),
        ("char-lm --device tpu", "unknown device"),
        ("char-lm --threads 0", "--threads"),
        ("char-lm --encoding klingon", "unknown encoding"),
        ("char-lm --resume", "--out"),
        ("charlm", "did you mean 'char-lm'?"),
        ("typo.toml", "typo.toml: unknown setting 'model.hiden'"),
        ("broken.toml", "line 2"),
    ];
    for (call, reason) in calls {
        scratch.refuses(&format!("train {call}"), WRONG_CALL, reason);
    }
    assert!(!scratch.path("runs").exists());
}

#[test]
fn a_model_too_large_for_memory_is_refused_before_it_leaves_a_trace() {
    let scratch = Scratch::new();
    scratch.write("long.txt", "ab\n".repeat(400_000));
    let sizes = [
        "model.hidden=1000000",
        "model.hidden=4294967295 --set model.layers=100",
        "model.embedding=4000000000 --set model.hidden=1000",
        "model.predict=last --set model.context=1000000 --set train.batch_size=1000000",
    ];
    for size in sizes {
        scratch.refuses(&tiny(&format!("--data long.txt --out run --set {size}")), FAILURE, "out of memory on cpu");
    }
    assert!(!scratch.path("run").exists());
}

#[test]
fn a_new_run_replaces_nothing() {
    let scratch = Scratch::trained();
    scratch.write("notes/recipe.toml", "mine");
    scratch.refuses(&tiny("--data text.txt --out run"), WRONG_CALL, "already holds a run");
    scratch.refuses(&tiny("--data text.txt --out run --init run"), WRONG_CALL, "already holds a run");
    scratch.refuses(&tiny("--data text.txt --out notes --resume"), WRONG_CALL, "is not empty");
    scratch.refuses(&tiny("--data text.txt --out text.txt"), WRONG_CALL, "is a file");
    assert_eq!(scratch.read("notes/recipe.toml"), b"mine");
}

#[test]
fn init_goes_on_from_trained_weights_and_learns_new_characters() {
    let scratch = Scratch::trained();
    scratch.write("more.txt", prose(100).replace("lazy", "LAZY"));
    let briefly = "train char-lm --data more.txt --init run --device cpu --set train.max_steps=1";
    let result = scratch.json(&format!("{briefly} --set train.learning_rate=1e-6 --test run/test.txt --out tuned"));
    assert_eq!(result["valid"]["unknown_tokens"], 0);
    assert!(number(&result["test"]["loss"]) < LEARNED + 0.3, "{result}");
    scratch.refuses(&format!("{briefly} --set model.hidden=17"), WRONG_CALL, "model.hidden is 16 in the run, not 17");

    // As after a kill before the first checkpoint: the run still starts from the same weights.
    let weights = scratch.read("tuned/weights.safetensors");
    for name in ["checkpoint.safetensors", "weights.safetensors", "result.json"] {
        scratch.remove(&format!("tuned/{name}"));
    }
    scratch.ok("train char-lm --out tuned --resume --device cpu");
    assert!(scratch.read("tuned/weights.safetensors") == weights);
}
