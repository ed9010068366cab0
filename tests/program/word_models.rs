//! Language models of words.

use refrain::experiment::Recipe;
use refrain::models::LanguageModel;
use refrain::train::{Batch, Field, Objective, OptimizerSettings, Stepper};
use refrain::{Device, DeviceChoice, DeviceOptions, Job, Precision, Result, Rng};

use crate::replicas::relative_error;
use crate::scratch::{FAILURE, Scratch, WRONG_CALL, number, parse_lines};

/// Small, with every part of `word-lm-large` at work.
pub const LARGE: [&str; 8] = [
    "model.embedding=6",
    "model.hidden=10",
    "model.context=4",
    "model.candidates=7",
    "train.batch_size=6",
    "train.learning_rate=0.03",
    "train.average=0.5",
    "train.epochs=3",
];

/// In each sentence the first word decides the others.
fn fables(lines: usize) -> String {
    let sentences = ["Foxes hunt hens, 12 times.", "Bees make honey!", "Crows (say) caw.", "Crème tastes sweet?"];
    let mut rng = Rng::new(1);
    (0..lines).map(|_| format!("{}\n", sentences[rng.below(sentences.len())])).collect()
}

fn scratch() -> Scratch {
    let scratch = Scratch::new();
    scratch.write("fables.txt", fables(400));
    scratch
}

fn small(more: &str) -> String {
    let sizes = "--set model.hidden=16 --set model.dense=12 --set model.context=6 --set train.batch_size=4";
    format!("train word-lm --device cpu --threads 1 {sizes} --set train.epochs=6 --set train.learning_rate=0.02 {more}")
}

fn large(more: &str) -> String {
    format!("train word-lm-large --device cpu --threads 1 --set {} {more}", LARGE.join(" --set "))
}

fn tokens(scratch: &Scratch, run: &str) -> Vec<String> {
    let stored: serde_json::Value = serde_json::from_slice(&scratch.read(&format!("{run}/vocabulary.json"))).unwrap();
    serde_json::from_value(stored["tokens"].clone()).unwrap()
}

#[test]
fn both_forms_learn_cleaned_words_and_continue_a_prompt() {
    let scratch = scratch();
    for form in ["every", "last"] {
        let result = scratch.json(&small(&format!("--data fables.txt --out {form} --set model.predict={form}")));
        assert!(number(&result["test"]["perplexity"]) < 1.9 && number(&result["test"]["accuracy"]) > 0.65, "{result}");
        assert_eq!(scratch.json(&format!("eval {form} --device cpu --threads 1")), result["test"]);
    }
    let known = tokens(&scratch, "every");
    assert!(known.len() == 14 && known[1..].iter().all(|word| word.chars().all(char::is_lowercase)), "{known:?}");
    let go_on = "generate every --prompt FOXES --length 3 --temperature 0";
    assert_eq!(scratch.json(go_on)["text"], " hunt hens times");
    assert_eq!(scratch.ok(go_on).out, "FOXES hunt hens times\n");
    assert!(scratch.ok("generate every --prompt wolves").err.contains("does not know 1 of the prompt's words"));

    let listed = parse_lines(&scratch.ok("generate every --prompt bees --next 99 --json").out);
    let chances: Vec<f64> = listed.iter().map(|line| number(&line["probability"])).collect();
    assert!(listed[0]["token"] == "make" && chances.len() == 13 && chances.is_sorted_by(|a, b| a >= b));
    assert!(chances[0] > 0.8 && (0.99..=1.0).contains(&chances.iter().sum::<f64>()), "{chances:?}");
    scratch.refuses("generate every --next 0", WRONG_CALL, "--next");
}

#[test]
fn the_large_recipe_keeps_punctuation_and_resumes_bit_for_bit() {
    let scratch = scratch();
    let steady = "--data fables.txt --set model.embedding=16 --set model.hidden=32 \
        --set schedule.decay=constant --set schedule.warmup_steps=0";
    let result = scratch.json(&large(&format!("{steady} --out whole")));
    // Its training loss is among 7 of 21 tokens, yet it learns to tell all of them apart.
    assert!(number(&result["test"]["perplexity"]) < 2.5, "{result}");
    assert_eq!(
        scratch.json("generate whole --prompt Foxes --length 6 --temperature 0")["text"],
        " hunt hens, 0 times."
    );

    scratch.ok(&large(&format!("{steady} --out parts --set train.epochs=1")));
    scratch.ok("train parts/recipe.toml --out parts --resume --set train.epochs=3 --device cpu --threads 1");
    assert!(scratch.same_weights("whole", "parts"));
    scratch.ok(&large(&format!("{steady} --out latest --set train.average=0")));
    assert!(!scratch.same_weights("whole", "latest"));
}

#[test]
fn tokenised_text_is_read_as_it_is() {
    let scratch = Scratch::new();
    scratch.write("train.txt", " mr. <unk> paid $ N \n U.S. bonds fell \n".repeat(9) + " once \n");
    scratch.write("held.txt", " mr. bonds rose \n\n");
    let result = scratch.json(&large("--data train.txt --valid held.txt --test held.txt --out run"));
    assert_eq!(tokens(&scratch, "run"), ["<unk>", "\n", "$", "N", "U.S.", "bonds", "fell", "mr.", "paid", "once"]);
    for scores in [&result["test"], &scratch.json("eval run --device cpu --data held.txt")] {
        assert_eq!((&scores["tokens"], &scores["unknown_tokens"]), (&5.into(), &1.into()));
    }
}

#[test]
fn a_vector_file_seeds_the_embedding_and_is_then_not_needed() {
    let scratch = scratch();
    scratch.write("vectors.txt", "bees 1 2 -2\nhoney -2 -4 4\nwasps 9 9 9\n");
    let still = "--data fables.txt --set train.learning_rate=1e-9 --set train.epochs=1";
    assert!(scratch.ok(&small(&format!("{still} --vectors vectors.txt --out run"))).err.contains("2 of 13 words"));
    let (bytes, known) = (scratch.read("run/weights.safetensors"), tokens(&scratch, "run"));
    let weights = safetensors::SafeTensors::deserialize(&bytes).unwrap();
    let table: Vec<[f32; 3]> = bytemuck::pod_collect_to_vec(weights.tensor("embedding.weight").unwrap().data());
    let [bees, honey] = ["bees", "honey"].map(|word| table[known.iter().position(|own| own == word).unwrap()]);
    let ratios: Vec<f32> = bees.iter().chain(&honey).map(|value| value / bees[0]).collect();
    assert!(relative_error(&ratios, &[1.0, 2.0, -2.0, -2.0, -4.0, 4.0]) < 1e-4, "{ratios:?}");

    let other_width = small(&format!("{still} --vectors vectors.txt --set model.embedding=5"));
    scratch.refuses(&other_width, WRONG_CALL, "model.embedding is 5, but the vectors in vectors.txt have 3");
    scratch.write("vectors.txt", "wasps 9 9 9\n");
    scratch.refuses(&small(&format!("{still} --vectors vectors.txt")), FAILURE, "for none of the text's words");
    scratch.remove("vectors.txt");
    scratch.refuses(&small(&format!("{still} --vectors vectors.txt")), FAILURE, "vectors.txt");
    assert_eq!(scratch.json("train word-lm --out run --resume --set train.epochs=2 --device cpu")["epochs"], 2);
}

#[test]
fn another_run_lends_its_words_and_unusable_text_gets_its_cause() {
    let scratch = scratch();
    scratch.ok(&large("--data fables.txt --out first --set train.max_steps=2"));
    scratch.write("more.txt", "bees sting ".repeat(30));
    scratch.ok(&large("--data more.txt --out second --init first --set train.max_steps=2"));
    assert_eq!(tokens(&scratch, "second"), [tokens(&scratch, "first"), vec!["sting".into()]].concat());
    scratch.refuses("train char-lm --init first --set model.embedding=6", WRONG_CALL, "--init needs");
    scratch.refuses("train char-lm --out first --resume", WRONG_CALL, "--resume");

    scratch.write("numbers.txt", "1 + 2 = 3\n".repeat(50));
    scratch.refuses(&small("--data numbers.txt"), FAILURE, "it leaves 0 words to train on");
    scratch.refuses(&small("--data fables.txt --valid numbers.txt"), FAILURE, "the validation text has no words");
    scratch.refuses(&small("--data fables.txt --set words.min_count=999"), FAILURE, "words.min_count");
    scratch.ok(&small("--data fables.txt --out run --set train.max_steps=1"));
    scratch.refuses("eval run --device cpu --data numbers.txt", FAILURE, "there is no text");
}

/// Enough tokens for the fused loss.
const TOKENS: usize = 523;

/// `word-lm`, and `word-lm-large` with and without a sample.
fn forms() -> [Recipe; 3] {
    let large = Recipe::load("word-lm-large").unwrap().with(&LARGE).unwrap();
    let sizes = ["model.embedding=5", "model.hidden=9", "model.dense=7"];
    [Recipe::load("word-lm").unwrap().with(&sizes).unwrap(), large.with(&["model.candidates=0"]).unwrap(), large]
}

/// Each step's loss, and how far four steps have moved each weight.
fn course(device: &Device, recipe: &Recipe, [steps, rows]: [usize; 2]) -> Result<[Vec<f32>; 2]> {
    let model = LanguageModel::new(device, &recipe.model, TOKENS, 1)?;
    let weights = || Ok(model.parameters().snapshot()?.into_values().flat_map(|(_, values)| values).collect());
    let before: Result<Vec<f32>> = weights();
    let sgd = OptimizerSettings { algorithm: refrain::train::Algorithm::Sgd, momentum: 0.0, ..Default::default() };
    let (mut stepper, mut rng, mut reports) = (Stepper::new(&model, sgd, 2)?, Rng::new(3), Vec::new());
    for step in 0..4 {
        let mut ids = || Field::new(&[steps, rows], 1, (0..steps * rows).map(|_| rng.below(TOKENS) as u32).collect());
        let batch = Batch { fields: vec![ids()?, ids()?], targets: steps * rows, resets_state: step == 0 };
        reports.extend(stepper.step(&batch, step, 0.2)?);
    }
    reports.extend(stepper.finish()?);
    assert!(!stepper.recording_failed() && reports[3].skipped == 0, "{reports:?}");
    let moves = weights()?.iter().zip(before?).map(|(after, before)| after - before).collect();
    Ok([reports.iter().map(|report| report.totals.mean_loss() as f32).collect(), moves])
}

fn open(choice: DeviceChoice, precision: Precision, threads: usize) -> Device {
    Device::open(&DeviceOptions { choice, precision: Some(precision), threads: Some(threads), ..Default::default() })
        .unwrap()
}

/// `devices` train each form together, as one thread of the CPU does.
fn match_one_thread(devices: impl Fn() -> Vec<Device>, shape: [usize; 2], limit: f64) {
    for recipe in forms() {
        let expected = course(&open(DeviceChoice::Cpu, Precision::F32, 1), &recipe, shape).unwrap();
        let (lead, follow) = (
            |device: &Device| course(device, &recipe, shape),
            |device: &Device| course(device, &recipe, shape).map(drop),
        );
        let ours = Job::default().replicate(devices(), lead, follow).unwrap().unwrap();
        let errors = [0, 1].map(|at| relative_error(&ours[at], &expected[at]));
        assert!(errors.iter().all(|&error| error <= limit), "{errors:?} with {:?}", recipe.model);
    }
}

#[test]
fn threads_and_replicas_draw_the_same_masks_and_candidates() {
    let cpu = |threads| open(DeviceChoice::Cpu, Precision::F32, threads);
    match_one_thread(|| vec![cpu(3)], [3, 7], 1e-3);
    match_one_thread(|| vec![cpu(1), cpu(1), cpu(1)], [3, 7], 1e-3);
}

#[test]
#[ignore = "needs a CUDA device"]
fn replayed_steps_on_cuda_follow_the_cpu() {
    let gpus = |count: usize| (0..count).map(|ordinal| open(DeviceChoice::Cuda(ordinal), Precision::F32, 1)).collect();
    match_one_thread(|| gpus(Device::cuda_count().unwrap().min(2)), [3, 7], 1e-3);
    // Enough predictions for the kernels that keep the logits in registers.
    match_one_thread(|| vec![open(DeviceChoice::Cuda(0), Precision::Mixed, 1)], [13, 40], 3e-2);
}
