//! Resuming classifiers, and opening stored ones.

use approx::assert_abs_diff_eq;

use super::{moods, probabilities, scratch, small};
use crate::scratch::{FAILURE, Scratch, WRONG_CALL, number};
use crate::stored_runs::stored_as;

#[test]
fn a_resumed_run_ends_with_the_bits_of_an_unbroken_one() {
    let scratch = scratch();
    scratch.write("moods.csv", moods(200).replacen("text,label", "p,q", 1));
    let flags = "--set balance.method=smote --set model.batch_norm=true --text-column p --label-column q --seed 4";
    let whole = scratch.json(&small("emoji", &format!("{flags} --out whole")));
    scratch.ok(&small("emoji", &format!("{flags} --out parts --set train.epochs=1")));
    let resumed =
        scratch.json("train parts/recipe.toml --out parts --resume --set train.epochs=3 --threads 1 --device cpu");
    assert!(scratch.same_weights("whole", "parts") && resumed["test"] == whole["test"]);
    assert_eq!(scratch.json("train emoji --out parts --resume"), resumed);

    scratch.replace("moods.csv", "fury", "rage");
    scratch.refuses("train emoji --out parts --resume --set train.epochs=4", WRONG_CALL, "text has changed");
}

#[test]
fn init_keeps_the_words_and_needs_the_same_labels() {
    let scratch = scratch();
    let first = scratch.json(&small("bow-mlp", "--out first"));
    let second = scratch.json("train bow-mlp --data moods.csv --init first --precision f32 --set train.learning_rate=1e-9 --set train.epochs=1");
    assert_abs_diff_eq!(number(&second["test"]["loss"]), number(&first["test"]["loss"]), epsilon = 1e-4);
    scratch.refuses("train classify --data moods.csv --init first", WRONG_CALL, "kind is \"bow-mlp\"");
    scratch.replace("moods.csv", "cross", "angry");
    scratch.refuses("train bow-mlp --data moods.csv --init first", WRONG_CALL, "are for the labels cross, glad, sad");
}

fn stored(recipe: &str) -> Scratch {
    stored_as(&format!("{recipe}-format-1"))
}

#[test]
fn runs_of_format_1_still_score_and_predict() {
    for recipe in ["emoji", "naive-bayes", "bow-mlp", "embedding-mlp"] {
        let scratch = stored(recipe);
        let (result, scores) =
            (scratch.json(&format!("train {recipe} --out run --resume")), scratch.json("eval run --device cpu"));
        assert_abs_diff_eq!(number(&scores["loss"]), number(&result["test"]["loss"]), epsilon = 1e-4);
        assert!(probabilities(&scratch, "run Tears!")[0][2] > 0.5, "{recipe}");
    }
}

#[test]
fn a_damaged_file_or_another_kind_of_run_is_named() {
    for name in ["classifier.json", "features.safetensors", "weights.safetensors", "test.txt"] {
        let (scratch, path) = (stored("emoji"), format!("run/{name}"));
        let whole = scratch.read(&path);
        for kept in [0, whole.len() / 2] {
            scratch.write(&path, &whole[..kept]);
            scratch.refuses("eval run --device cpu", FAILURE, &format!("{name} is damaged"));
        }
    }
    stored("naive-bayes").refuses("generate run", WRONG_CALL, "see `refrain predict`");
    Scratch::trained().refuses("predict run word", WRONG_CALL, "see `refrain generate`");
}

#[test]
fn the_pages_commands_work_and_it_has_every_key() {
    const PAGE: &str = include_str!("../../../docs/classify.md");
    let scratch = Scratch::new();
    scratch.write("reviews.csv", moods(60));
    scratch.write("new.csv", moods(8));
    let usage = PAGE.split("\n## Figures").next().unwrap();
    let commands: Vec<&str> = usage.lines().filter_map(|line| line.strip_prefix("refrain ")).collect();
    assert!(commands.len() >= 6);
    for command in commands {
        let briefly =
            if command.contains("train") && !command.contains("bayes") { "--set train.max_steps=2" } else { "" };
        scratch.ok(&format!("{command} {briefly} --device cpu"));
    }
    let pages = [PAGE, include_str!("../../../docs/data.md"), include_str!("../../../docs/recipes.md")].concat();
    for recipe in ["classify", "naive-bayes"] {
        crate::manual::assert_describes(&pages, &scratch.json(&format!("recipes {recipe}")));
    }
}

#[test]
#[ignore = "needs a CUDA device"]
fn classifiers_follow_the_cpu_on_cuda() {
    let scratch = Scratch::new();
    scratch.write("moods.csv", moods(40));
    let sgd = "--set train.epochs=2 --set train.batch_size=8 --set balance.method=smote --set optimizer.algorithm=sgd \
        --set optimizer.weight_decay=0";
    for (recipe, more) in [("classify", "--set model.linear=false --set model.batch_norm=true"), ("bow-mlp", "")] {
        let train = |device: &str, precision: &str| {
            let words = small(recipe, &format!("{sgd} {more} --out {recipe}-{device}-{precision}"));
            let words = words.replace("--device cpu", &format!("--device {device}"));
            number(
                &scratch.json(&words.replace("--precision f32", &format!("--precision {precision}")))["test"]["loss"],
            )
        };
        let expected = train("cpu", "f32");
        assert_abs_diff_eq!(train("cuda", "f32"), expected, epsilon = 1e-4);
        assert_abs_diff_eq!(train("cuda", "mixed"), expected, epsilon = 5e-2);
        let [cpu, gpu] = ["cpu", "cuda"]
            .map(|on| probabilities(&scratch, &format!("{recipe}-cuda-f32 joy it --device {on}")).concat());
        assert_abs_diff_eq!(cpu[..], gpu[..], epsilon = 1e-5);
    }
}
